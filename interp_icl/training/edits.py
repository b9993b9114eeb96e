"""Edits that hold throughout a run, as data that its config can store."""

import math
from typing import Any

from torch import Tensor

from interp_icl.engine.edits import Edit, stored_edit


def as_stored(edits: Any) -> tuple[dict[str, Any], ...]:
    """From ``Edit`` objects, or from tables of their fields."""
    if not isinstance(edits, list | tuple) or not all(isinstance(edit, Edit | dict) for edit in edits):
        raise ValueError("edits must be a list of icl.Edit objects, or of tables of their fields.")
    return tuple(_fields(stored_edit(edit) if isinstance(edit, dict) else edit) for edit in edits)


def _fields(edit: Edit) -> dict[str, Any]:
    value = edit.value
    if edit.has_mask or edit.needs_source or not isinstance(value, float | Tensor):
        raise ValueError(
            f"A run cannot store the edit '{edit}'. Name its positions, and give as its value a number or "
            "one vector for all prompts."
        )
    if isinstance(value, Tensor):
        return vars(edit) | {"value": value.tolist()}
    return vars(edit) | {"value": value if math.isfinite(value) else str(value)}  # JSON has no infinity
