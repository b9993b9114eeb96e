"""Edits are data. The engine decides where in its tensors they land."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Literal, get_args

import torch
import torch.nn.functional as F
from torch import Tensor

from interp_icl.checks import one_of, whole_number
from interp_icl.engine.sites import SITES, Place, heads_at, hook_point, is_live, neuron_count
from interp_icl.engine.values import From, Mean, Value, as_value, value_name
from interp_icl.models.anatomy import require_bridge, uses_softmax
from interp_icl.prompts.core import Positions, Prompts, digest, positions_name
from interp_icl.prompts.selection import name_or_mask

Operation = Literal["set", "add", "scale"]


@dataclass(frozen=True, eq=False)
class Edit:
    """One change to a model's activations.

    Attributes:
        site: ``resid_pre``, ``q``, ``k``, ``v``, ``scores``, ``pattern``, ``z``, ``attn_out``,
            ``resid_mid``, ``mlp_pre``, ``mlp_post``, ``mlp_out`` or ``resid_post``. Queries and keys are
            edited before rotary embedding.
        heads: The heads to change; all by default. At ``k`` and ``v`` they are key-value heads.
        positions: A name that ``Prompts.select`` takes, or a boolean mask [prompt, pos].
        operation: ``set``, ``add`` or ``scale``.
        value: A number; a tensor [width] or [every head, width], with a first axis of prompts if each has
            its own; ``From(other)``; ``Mean(other)``; or a function of the selected activations [token, ...]
            that treats each token alone.
        keys: At ``scores`` and ``pattern``, the key positions to change. Hidden keys stay hidden.
        neurons: At ``mlp_pre`` and ``mlp_post``, the neurons to change; all by default.
    """

    site: str
    layer: int
    heads: Sequence[int] | None = None
    positions: Positions = "all"
    operation: Operation = "set"
    value: Value = 0.0
    keys: Positions | None = None
    _: KW_ONLY
    neurons: Sequence[int] | None = None

    def __post_init__(self) -> None:
        one_of("site", self.site, SITES)
        one_of("operation", self.operation, get_args(Operation))
        tidied = {
            "layer": whole_number("layer", self.layer, 0),
            "heads": _unit_numbers("heads", self.heads),
            "neurons": _unit_numbers("neurons", self.neurons),
            "positions": name_or_mask(self.positions),
            "keys": None if self.keys is None else name_or_mask(self.keys),
            "value": as_value(self.value),
        }
        vars(self).update(tidied)
        site = SITES[self.site]
        if site.has_keys and not isinstance(self.value, float):
            raise ValueError(f"An edit of {self.site} takes a number as its value.")
        if self.keys is not None and not site.has_keys:
            raise ValueError("keys= applies only to edits of scores or pattern.")
        if self.neurons is not None and site.unit != "neuron":
            raise ValueError("neurons= applies only to edits of mlp_pre or mlp_post.")
        if self.heads is not None and not site.has_heads:
            advice = "Choose its units with neurons=." if site.unit else "One head's output is at the site z."
            raise ValueError(f"{self.site} has no heads. {advice}")

    @property
    def place(self) -> Place:
        return self.site, self.layer

    @property
    def hides(self) -> bool:
        """Whether it takes keys out of a softmax, which is the same as masking them."""
        return self.site == "scores" and self.operation != "scale" and bool(self.value == -math.inf)

    @property
    def has_value_for_each_prompt(self) -> bool:
        if not isinstance(self.value, Tensor):
            return False
        return self.value.ndim > 2 or (
            self.value.ndim == 2 and not SITES[self.site].has_heads and len(self.value) > 1
        )

    @property
    def needs_source(self) -> bool:
        """Whether the engine must ready its value for some prompts before it can be applied."""
        return isinstance(self.value, From | Mean) or self.has_value_for_each_prompt

    @property
    def has_mask(self) -> bool:
        return isinstance(self.positions, Tensor) or isinstance(self.keys, Tensor)

    def check(self, model: Any) -> None:
        """Refuse an edit that this model cannot take."""
        whole_number("layer", self.layer, 0, len(model.blocks) - 1)
        hook_point(model, self.place)
        if not is_live(model, self.place):
            raise ValueError(f"TransformerLens ignores edits of {self.site} on {model.cfg.architecture}.")
        if self.hides and not uses_softmax(model):
            raise ValueError("This model's attention has no softmax. To hide keys, set their scores to 0.")
        if self.heads:
            subject = f"A head at {self.site} of layer {self.layer}"
            whole_number(subject, max(self.heads), 0, heads_at(model, self.place) - 1)
        if self.neurons:
            subject = f"A neuron of layer {self.layer}"
            whole_number(subject, max(self.neurons), 0, neuron_count(model, self.layer) - 1)

    def __str__(self) -> str:
        value = value_name(self.value)
        action = f"{self.operation} ({value})" if value else self.operation
        parts = [f"{action} {self.site} in layer {self.layer}"]
        if self.heads is not None:
            parts.append(f"heads {list(self.heads)}")
        if self.neurons is not None:
            parts.append(f"neurons {list(self.neurons)}")
        parts.append(f"at {positions_name(self.positions)} positions")
        if self.keys is not None:
            parts.append(f"to {positions_name(self.keys)} keys")
        return ", ".join(parts)


def _unit_numbers(name: str, given: Any) -> list[int] | None:
    if given is None:
        return None
    listed = given.tolist() if hasattr(given, "tolist") else given
    try:
        numbers = [operator.index(None if isinstance(unit, bool) else unit) for unit in listed]  # type: ignore[arg-type]
    except TypeError:
        numbers = []
    if not numbers or min(numbers) < 0 or len(set(numbers)) < len(numbers):
        raise ValueError(f"{name} must be a non-empty list of distinct numbers from 0, not {given!r}.")
    return numbers


def stored_edit(fields: dict[str, Any]) -> Edit:
    """From a table of its fields, as in a training config. An infinite value is written as text."""
    if isinstance(fields.get("value"), str):
        fields = fields | {"value": float(fields["value"])}
    try:
        return Edit(**fields)
    except TypeError as error:
        raise ValueError(f"An edit's table does not fit icl.Edit: {error}.") from None


Variant = Sequence[Edit]
"""Edits that are made together, in order."""


def sharing_masks(variants: Sequence[Variant]) -> Sequence[Variant]:
    """The variants with one object for all equal masks, since edits that share theirs are run together."""
    masks: dict[Any, Tensor] = {}

    @functools.cache
    def shared(selection: Any) -> Any:
        is_mask = isinstance(selection, Tensor)
        return masks.setdefault((selection.shape, digest(selection)), selection) if is_mask else selection

    return _with_selections(variants, shared)


def _with_selections(variants: Sequence[Variant], changed: Callable[[Any], Any]) -> Sequence[Variant]:
    def changed_edit(edit: Edit) -> Edit:
        return replace(edit, positions=changed(edit.positions), keys=changed(edit.keys))

    return [[changed_edit(edit) if edit.has_mask else edit for edit in variant] for variant in variants]


def resized(mask: Tensor, version: Prompts) -> Tensor:
    """A mask over some prompts, cut or padded for a version of them that has other answers."""
    return F.pad(mask, (0, version.roles.shape[1] - mask.shape[1]))


def fitted(variants: Sequence[Variant], prompts: Prompts, version: Prompts) -> Sequence[Variant]:
    """Edits of ``prompts``, with their masks ``resized`` for a version."""
    if version is prompts or not any(edit.has_mask for variant in variants for edit in variant):
        return variants
    if not torch.equal(version.last, prompts.last):
        raise ValueError(
            "This metric also runs other queries than the given ones, which an edit's position mask does not "
            "fit. Give the edit's positions as a role, or by another name."
        )

    @functools.cache  # edits that share a mask are run together
    def fitting(selection: Any) -> Any:
        return resized(selection, version) if isinstance(selection, Tensor) else selection

    return _with_selections(variants, fitting)


@dataclass
class _Block:
    model: Any
    edits: Variant
    fired: bool = False


_open_blocks: ContextVar[tuple[_Block, ...]] = ContextVar("editing_blocks", default=())


@contextmanager
def editing(model: Any, *edits: Edit) -> Iterator[None]:
    """Make edits in every analysis of ``model`` inside the block. Blocks nest; outer edits come first.

    Calling the model directly does not go through the engine and is not edited. A block in which no
    analysis ran raises an error, so that this cannot pass unnoticed.
    """
    require_bridge(model)
    for edit in edits:
        if not isinstance(edit, Edit):
            raise ValueError(
                f"editing takes icl.Edit objects, not a {type(edit).__name__}. Unpack a list with *."
            )
        edit.check(model)
    block = _Block(model, edits)
    token = _open_blocks.set((*_open_blocks.get(), block))
    try:
        yield
    finally:
        _open_blocks.reset(token)
    if edits and not block.fired:
        raise RuntimeError(
            f"The edit '{edits[0]}' never fired: no analysis of this model ran inside the block. "
            "Edits apply to icl.evaluate and the other analyses, not to direct calls of the model."
        )


def standing_edits(model: Any, *, firing: bool = False) -> list[Variant]:
    """The edits that a model was trained under, then those of each open ``editing`` block on it."""
    trained = [stored_edit(fields) for fields in getattr(model.cfg, "training_run", {}).get("edits", ())]
    blocks = [block for block in _open_blocks.get() if block.model is model]
    for block in blocks:
        block.fired |= firing
    return [*[trained] * bool(trained), *(block.edits for block in blocks)]
