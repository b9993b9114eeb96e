"""Which attention heads matter, and where they look."""
