"""How well a model does a task, and what it writes."""
