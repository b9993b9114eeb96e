"""Schemes: functions from prompts to prompts that set what each token sees, and its position.

The named masks are rules over each token's side and demonstration, so prompts store no square matrix.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from interp_icl.checks import one_of
from interp_icl.prompts.roles import Side

if TYPE_CHECKING:
    from interp_icl.prompts.core import Prompts

MAX_TOKENS = 8192
MASKS = ("causal", "prefix", "bag", "invicl")


def rule_sees(prompts: Prompts, prompt: Tensor, asking: Tensor, asked: Tensor, layer: int | None) -> Tensor:
    """``Prompts.sees`` under a named mask. Within a part, and within a demonstration, tokens are causal."""
    assert prompts.sides is not None
    side, key_side = prompts.sides[prompt, asking], prompts.sides[prompt, asked]
    same_demo = prompts.demos[prompt, asking] == prompts.demos[prompt, asked]
    # Several queries of one prompt share a position, and do not see each other.
    earlier = (prompts.positions[prompt, asked] < prompts.positions[prompt, asking]) | (asked == asking)
    visible = (same_demo & (side == key_side) & earlier) | (key_side == Side.START) & (side > Side.START)
    reads, context = side == Side.CONTEXT, key_side == Side.CONTEXT
    visible |= (side == Side.QUERY) & context
    if prompts.rule == "causal":
        visible |= reads & context & (asked < asking)
    elif prompts.rule == "invicl":
        visible |= reads & (key_side == Side.COPY) & ~same_demo
    elif prompts.rule == "prefix" and not (layer == 0 and prompts.first_layer_differs):
        visible |= reads & context
    return visible


def causal(prompts: Prompts) -> Prompts:
    """The scheme in which every token sees itself and all earlier tokens."""
    if prompts.rule == "invicl":
        prompts = kept_tokens(prompts, prompts.real & (prompts.sides != Side.COPY), None)
    return replace(prompts, rule=None, sides=None).in_order()


def context(prompts: Prompts) -> Prompts:
    """The scheme in which every token sees all of the examples, and nothing else."""
    if prompts.output == "token":
        raise ValueError(
            "The context scheme hides a query from itself, so it is for regression prompts only."
        )
    prompts = causal(prompts)
    keys = prompts.real & ~prompts.select("query")
    return replace(prompts, mask=keys[:, None].expand(-1, keys.shape[1], -1))


@dataclass(frozen=True)
class BlockScheme:
    """One of ``MASKS``. With ``symmetric`` positions every demonstration starts at the same one."""

    mask: str
    symmetric: bool

    @property
    def __name__(self) -> str:
        usual = self.symmetric == (self.mask != "causal")
        return self.mask if usual else f"{self.mask}/{'symmetric' if self.symmetric else 'sequential'}"

    def __call__(self, prompts: Prompts) -> Prompts:
        prompts = causal(prompts.place_free())
        shown, asks = prompts.demos >= 0, prompts.select("query") | ~prompts.real
        sides = (shown * Side.CONTEXT + asks * Side.QUERY).to(torch.int8)
        length = int((prompts.lengths + shown.sum(1) * (self.mask == "invicl")).max())
        if length > MAX_TOKENS:
            raise ValueError(
                f"Under {self.mask} a prompt has {length:,} tokens. The limit is {MAX_TOKENS:,}."
            )
        positions = _symmetric(prompts, sides) if self.symmetric else prompts.positions
        prompts = replace(prompts, mask=None, rule=self.mask, sides=sides, positions=positions)
        if self.mask != "invicl":
            return prompts
        both = torch.cat([sides.where(~shown, Side.COPY), sides], 1)
        prompts = kept_tokens(prompts, torch.cat([~asks, prompts.real & (sides > Side.START)], 1), both)
        assert prompts.sides is not None
        shift = (prompts.sides > Side.COPY) * shown.sum(1, keepdim=True) * (not self.symmetric)
        scored = prompts.scored & (prompts.sides != Side.COPY)
        return replace(prompts, positions=(prompts.positions + shift) * prompts.real, scored=scored)


def _symmetric(prompts: Prompts, sides: Tensor) -> Tensor:
    """The query starts after the longest demonstration."""
    begins = (sides != sides.roll(1, 1)) | (prompts.demos != prompts.demos.roll(1, 1))
    first = (begins * torch.arange(sides.shape[1])).cummax(1).values
    inside = prompts.positions - prompts.positions.gather(1, first)
    start = (sides == Side.START).sum(1, keepdim=True)
    longest = ((inside + 1) * (sides == Side.CONTEXT)).amax(1, keepdim=True)
    return (inside + start * (sides > Side.START) + longest * (sides == Side.QUERY)) * prompts.real


def kept_tokens(prompts: Prompts, keep: Tensor, sides: Tensor | None) -> Prompts:
    """The marked tokens of the prompts written out once or twice [prompt, copies * pos]."""
    width, lengths = prompts.roles.shape[1], keep.sum(1, keepdim=True)
    order = (~keep).byte().argsort(dim=1, stable=True)[:, : int(lengths.max())]
    real, row = torch.arange(order.shape[1]) < lengths, torch.arange(len(prompts))[:, None]
    taken = {name: getattr(prompts, name)[row, order % width] for name in ("inputs", "targets", "positions")}
    return replace(
        prompts,
        **taken,
        roles=prompts.roles[row, order % width] * real,
        scored=prompts.scored[row, order % width] & real,
        demos=prompts.demos[row, order % width].where(real, -1),
        last=keep.cumsum(1)[row[:, 0], prompts.last + keep.shape[1] - width] - 1,
        sides=None if sides is None else sides.gather(1, order).where(real, Side.QUERY),
    )


_BLOCK_SCHEMES = [BlockScheme(mask, symmetric) for mask in MASKS for symmetric in (True, False)]
SCHEMES: dict[str, Callable[[Prompts], Prompts]] = {
    **{scheme.__name__: scheme for scheme in _BLOCK_SCHEMES},
    "causal": causal,
    "context": context,
}


def named_scheme(name: str) -> Callable[[Prompts], Prompts]:
    one_of("scheme", name, SCHEMES)
    return SCHEMES[name]
