"""What an edit can put in: numbers, other prompts' activations, or what a function gives."""

from __future__ import annotations

import reprlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from interp_icl.engine.sites import Place
from interp_icl.prompts.core import Prompts, digest, require_prompts


@dataclass(frozen=True)
class _Reference:
    reference: Prompts

    def __post_init__(self) -> None:
        require_prompts(f"The argument of {type(self).__name__}", self.reference)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self.reference)} prompts, {digest(self.reference.inputs)[:8]})"


class From(_Reference):
    """An edit's value: prompt ``i`` takes the activation that ``reference[i]`` has at the matching token.

    Tokens match by role, demonstration and named span. Within those they are counted from the end, so the
    two prompts may differ in length. A single reference prompt serves all.
    """


class Mean(_Reference):
    """An edit's value: the mean activation over all tokens of ``reference`` with the same role or span."""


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


Value = float | Tensor | From | Mean | Callable[[Tensor], Tensor] | Source


def as_value(value: Any) -> Value:
    """Arrays and lists become tensors, so that an edit is known by all of its numbers."""
    if isinstance(value, Tensor | From | Mean | Source) or callable(value):
        return value
    if isinstance(value, Prompts):
        raise ValueError("To take an edit's value from other prompts, give icl.From(them) or icl.Mean(them).")
    array = np.array(value)
    if array.dtype.kind not in "biuf":
        raise ValueError(
            "An edit's value must be a number, an array of numbers, icl.From(...), icl.Mean(...) or a "
            f"function, not {reprlib.repr(value)}."
        )
    return torch.from_numpy(array) if array.ndim else float(array)


def value_name(value: Value) -> str:
    """How a result records a value, or nothing for one of the package's own sources."""
    if isinstance(value, float):
        return f"{value:g}"
    if isinstance(value, Tensor):
        return f"tensor {digest(value)[:8]}"
    if callable(value):
        return f"function {getattr(value, '__name__', type(value).__name__)}"
    return "" if isinstance(value, Source) else repr(value)
