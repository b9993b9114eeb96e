"""Heads as ``(layer, head)``: checking, grouping and laying out."""

import operator
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from interp_icl.models.anatomy import head_counts
from interp_icl.results.heads import Head


def checked_heads(model: Any, heads: Iterable[Head] | None) -> list[Head]:
    """The given heads without repeats, or all of the model's."""
    counts = head_counts(model)
    if heads is None:
        return [(layer, head) for layer, count in enumerate(counts) for head in range(count)]
    try:
        chosen = list(dict.fromkeys((operator.index(layer), operator.index(head)) for layer, head in heads))
    except (TypeError, ValueError):
        raise ValueError(f"Heads are given as a list of (layer, head), not as {heads!r}.") from None
    if not chosen:
        raise ValueError("The list of heads is empty.")
    for layer, head in chosen:
        if not 0 <= layer < len(counts):
            raise ValueError(f"Unknown head ({layer}, {head}): the model has layers 0 to {len(counts) - 1}.")
        if not 0 <= head < counts[layer]:
            raise ValueError(
                f"Unknown head ({layer}, {head}): that layer has heads 0 to {counts[layer] - 1}."
            )
    return chosen


def by_layer(heads: Iterable[Head]) -> list[tuple[int, list[int]]]:
    """Each layer with its heads, in their order."""
    layers = defaultdict(list)
    for layer, head in heads:
        layers[layer].append(head)
    return list(layers.items())


def head_grid(model: Any, heads: Sequence[Head], effects: Tensor) -> Tensor:
    """Spread [head, prompt] out to [layer, head, prompt], with NaN elsewhere."""
    counts = head_counts(model)
    values = effects.new_full((len(counts), max(counts), effects.shape[1]), torch.nan)
    values[[layer for layer, _ in heads], [head for _, head in heads]] = effects
    return values
