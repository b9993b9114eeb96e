"""Edits are data. The engine decides where in its tensors they land."""

from __future__ import annotations

import functools
import math
import reprlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from interp_icl.checks import one_of, whole_number
from interp_icl.engine.sites import SITES, Place, heads_at, hook_point, is_live
from interp_icl.models.anatomy import require_bridge, uses_softmax
from interp_icl.prompts.core import Positions, Prompts, digest, positions_name


class Lookup(NamedTuple):
    """A value for each token of a batch: ``tables[place][slots[prompt, pos]]`` is [head, width]."""

    tables: dict[Place, Tensor]
    slots: Tensor


class Source(ABC):
    """Values that differ from token to token. They are looked up a batch at a time, to bound memory."""

    @abstractmethod
    def lookup(self, batch: Prompts, ids: Tensor, needed: Tensor, places: Collection[Place]) -> Lookup:
        """The values for the ``needed`` tokens of ``batch``, which is the prompts numbered ``ids``."""

    @abstractmethod
    def identity(self) -> Any:
        """What decides the values, for ``job_key``."""

    def replacing(self, place: Place, slots: Tensor, old: Tensor) -> None:  # noqa: B027
        """Told of the activations [variant, token, head, width] that these slots' values are applied to."""


def _as_value(value: Any) -> float | Tensor | Source:
    """Arrays and lists become tensors, so that an edit is known by all of its numbers."""
    if isinstance(value, Tensor | Source):
        return value
    array = np.array(value)
    if array.dtype.kind not in "biuf":
        raise ValueError(
            f"An edit's value must be a number or an array of numbers, not {reprlib.repr(value)}."
        )
    return torch.from_numpy(array) if array.ndim else float(array)


@dataclass(frozen=True, eq=False)
class Edit:
    """One change to a model's activations.

    Attributes:
        site: ``resid_pre``, ``q``, ``k``, ``v``, ``scores``, ``pattern``, ``z``, ``attn_out``,
            ``mlp_out`` or ``resid_post``. Queries and keys are edited before rotary embedding.
        heads: The heads to change; all by default. At ``k`` and ``v`` they are key-value heads.
        positions: A role, or a boolean mask [prompt, pos].
        operation: ``set``, ``add`` or ``scale``.
        value: A number, or a tensor [width] or [every head of the layer, width].
        keys: At ``scores`` and ``pattern``, the key positions to change. Hidden keys stay hidden.
    """

    site: str
    layer: int
    heads: Sequence[int] | None = None
    positions: Positions = "all"
    operation: str = "set"
    value: float | Tensor | Source = 0.0
    keys: Positions | None = None

    def __post_init__(self) -> None:
        one_of("site", self.site, SITES)
        one_of("operation", self.operation, ("set", "add", "scale"))
        object.__setattr__(self, "value", _as_value(self.value))
        if SITES[self.site].has_keys and not isinstance(self.value, int | float):
            raise ValueError(f"An edit of {self.site} takes a number as its value.")
        if not SITES[self.site].has_keys and self.keys is not None:
            raise ValueError("keys= applies only to edits of scores or pattern.")
        if self.heads is not None and (not isinstance(self.heads, Sequence) or not self.heads):
            raise ValueError(f"heads must be a non-empty list of head numbers, not {self.heads!r}.")

    @property
    def place(self) -> Place:
        return self.site, self.layer

    @property
    def hides(self) -> bool:
        """Whether it takes keys out of a softmax, which is the same as masking them."""
        return self.site == "scores" and self.operation != "scale" and bool(self.value == -math.inf)

    def check(self, model: Any) -> None:
        """Refuse an edit that this model cannot take."""
        whole_number("layer", self.layer, 0, len(model.blocks) - 1)
        hook_point(model, self.place)
        if not is_live(model, self.place):
            raise ValueError(f"TransformerLens ignores edits of {self.site} on {model.cfg.architecture}.")
        if self.hides and not uses_softmax(model):
            raise ValueError("This model's attention has no softmax. To hide keys, set their scores to 0.")
        for head in self.heads or ():
            whole_number(
                f"A head at {self.site} of layer {self.layer}", head, 0, heads_at(model, self.place) - 1
            )

    def __str__(self) -> str:
        heads = "" if self.heads is None else f", heads {list(self.heads)}"
        where = f"at {positions_name(self.positions)} positions"
        where += "" if self.keys is None else f", to {positions_name(self.keys)} keys"
        value = f" ({self.value:g})" if isinstance(self.value, int | float) else ""
        value = f" (tensor {digest(self.value)[:8]})" if isinstance(self.value, Tensor) else value
        return f"{self.operation}{value} {self.site} in layer {self.layer}{heads}, {where}"


Variant = Sequence[Edit]
"""Edits that are made together, in order."""


def fitted(variants: Sequence[Variant], prompts: Prompts, version: Prompts) -> Sequence[Variant]:
    """Edits of ``prompts``, with their masks cut or padded for a version that has other answers."""
    extra = version.roles.shape[1] - prompts.roles.shape[1]
    if not extra:
        return variants

    @functools.cache  # edits that share a mask are run together
    def resized(where: Any) -> Any:
        return F.pad(where, (0, extra)) if isinstance(where, Tensor) else where

    return [
        [replace(e, positions=resized(e.positions), keys=resized(e.keys)) for e in own] for own in variants
    ]


@dataclass
class _Standing:
    model: Any
    edits: Variant
    fired: bool = False


_standing: ContextVar[tuple[_Standing, ...]] = ContextVar("standing_edits", default=())


@contextmanager
def editing(model: Any, *edits: Edit) -> Iterator[None]:
    """Make edits in every analysis of ``model`` inside the block. Blocks nest; outer edits come first.

    Calling the model directly does not go through the engine and is not edited. A block in which no
    analysis ran raises an error, so that this cannot pass unnoticed.
    """
    require_bridge(model)
    for edit in edits:
        edit.check(model)
    entry = _Standing(model, edits)
    token = _standing.set((*_standing.get(), entry))
    try:
        yield
    finally:
        _standing.reset(token)
    if edits and not entry.fired:
        raise RuntimeError(
            f"The edit '{edits[0]}' never fired: no analysis of this model ran inside the block. "
            "Edits apply to icl.evaluate and the other analyses, not to direct calls of the model."
        )


def standing_edits(model: Any, *, firing: bool = False) -> list[Edit]:
    """The edits of all open ``editing`` blocks on this model."""
    entries = [entry for entry in _standing.get() if entry.model is model]
    for entry in entries:
        entry.fired |= firing
    return [edit for entry in entries for edit in entry.edits]
