"""A transformer that trains a deep network in its context."""
