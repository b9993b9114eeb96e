"""Per-prompt values, and the intervals, tables and files that derive from them."""

from interp_icl.results import attention, circuits, curves, grids, heads, lines, probes, pruning, scores

# Importing them lets load_result find their classes.
__all__ = ["attention", "circuits", "curves", "grids", "heads", "lines", "probes", "pruning", "scores"]
