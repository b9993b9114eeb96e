"""How the parts of a model work together."""
