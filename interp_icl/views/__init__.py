"""Figures and pages: arrays in, pictures out."""
