"""Per-prompt values, and the intervals, tables and files that derive from them."""

from interp_icl.results import attention, curves, heads, scores

__all__ = ["attention", "curves", "heads", "scores"]  # importing them lets load_result find their classes
