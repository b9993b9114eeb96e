"""Per-prompt values, and the intervals, tables and files that derive from them."""
