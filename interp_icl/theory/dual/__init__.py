"""Attention as a step of gradient descent on a dual model."""
