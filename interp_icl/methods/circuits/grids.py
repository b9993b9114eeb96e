"""Sweeps over layers, laid out as a ``Grid`` beside their control."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from interp_icl.prompts.core import Positions, Role, positions_name
from interp_icl.results.grids import Grid
from interp_icl.results.sweeps import Sweep

UNRELATED = "the same change on prompts with random labels"


def named_selections(positions: Positions | Sequence[Positions]) -> dict[str, Positions]:
    """One selection of tokens or several, by the names that results give them."""
    listed = [positions] if isinstance(positions, str | Role | Tensor) else list(positions)
    if not listed:
        raise ValueError("positions must name at least one kind of token.")
    return {positions_name(selection): selection for selection in listed}


def layer_grid(
    rows: Sequence[object],
    effects: Sweep,
    control: Sweep | None,
    about: dict[str, Any],
    *,
    restores: bool = False,
    **fields: Any,
) -> Grid:
    """From sweeps whose variants are named ``(row number, column)``. Cells without a variant are NaN.

    Args:
        restores: Whether the variants put a part back, where others take one away.
    """
    names: Any = effects.variants
    columns = list(dict.fromkeys(column for _, column in names))

    def laid_out(swept: Sweep) -> Tensor:
        cells = swept.values.new_full((1, len(rows), len(columns), swept.values.shape[1]), torch.nan)
        cells[0, [row for row, _ in names], [columns.index(column) for _, column in names]] = swept.values
        return cells

    if control is None:
        fields["control_name"] = None
    return Grid(
        values=laid_out(effects),
        control=None if control is None else laid_out(control),
        measures=[f"change in {effects.settings['metric']}"],
        helpful_sign=-1 if restores == effects.settings["lower_is_better"] else 1,
        rows=list(map(str, rows)),
        columns=list(map(str, columns)),
        queries=effects.queries,
        settings=about | effects.settings,
        **fields,
    )
