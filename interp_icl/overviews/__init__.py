"""Jobs that draw on every other layer: the demo, and the check of a new model."""
