"""A task as one vector."""
