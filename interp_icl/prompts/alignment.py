"""Match the tokens of prompts with those of reference prompts by role, whatever their lengths."""

from collections.abc import Sequence

import torch
from torch import Tensor

from interp_icl.prompts.core import Prompts
from interp_icl.prompts.roles import Role, Side

LAST = len(Role)
"""The kind of the last token before the answer. Every other token's kind is its role."""

_FIRST_SPAN = 2 * (LAST + 1)
"""The tokens of InvICL's first copy have kinds of their own, and after them come the named spans."""


def kind_count(spans: Sequence[str]) -> int:
    return _FIRST_SPAN + len(spans)


def widest_first(prompts: Prompts) -> list[str]:
    """The prompts' spans, in the order in which a token inside several of them goes to the narrowest."""
    return sorted(prompts.origin.span_names, key=lambda name: (-int(prompts.select(name).sum()), name))


def kinds(prompts: Prompts, spans: Sequence[str] = ()) -> Tensor:
    """The kind of each token [prompt, pos]. Each of ``spans`` that the prompts have is a kind."""
    kind = prompts.roles.long()
    for number, name in enumerate(spans):
        if name in prompts.origin.span_names:
            kind = kind.masked_fill(prompts.select(name), _FIRST_SPAN + number)
    kind = kind.masked_fill(prompts.select("last"), LAST)
    return kind if prompts.sides is None else kind + (prompts.sides == Side.COPY) * (LAST + 1)


def matching_kinds(prompts: Prompts, available: Tensor, needed: Tensor, spans: Sequence[str]) -> Tensor:
    """For each token, the kind of reference token that stands in for it [prompt, pos].

    Args:
        available: Which kinds the reference has [prompt or 1, kind].
        needed: The tokens that must find a match [prompt, pos].
    """
    kind = kinds(prompts, spans)
    available = available.expand(len(kind), -1)
    kind = kind.where(available.gather(1, kind), kinds(prompts))  # a span may be only the last token
    # A reference with a shorter query or answer may lack these; its last token is the nearest thing.
    kind = kind.masked_fill(~available.gather(1, kind) & prompts.select("query"), LAST)
    missing = needed & ~available.gather(1, kind)
    if missing.any():
        name = Role(int(prompts.roles[missing][0])).name.lower()
        raise ValueError(
            f"The reference prompts have no {name} tokens to stand in for those being ablated. "
            "Use reference prompts of the same form, or positions='last' or 'query'."
        )
    return kind


def matching_tokens(prompts: Prompts, donors: Prompts, needed: Tensor) -> Tensor:
    """For each token, the position in its prompt's donor that stands in for it [prompt, pos].

    The match has the same kind and demonstration, and the same distance from the end of that run of tokens
    (from its start, in an answer). A shorter run repeats its outermost token. A donor with fewer
    demonstrations repeats them.
    """
    spans = [name for name in widest_first(donors) if name in prompts.origin.span_names]
    given_kind, donor_kind = kinds(prompts, spans), kinds(donors, spans)
    available = torch.zeros(len(donors), kind_count(spans), dtype=torch.bool).scatter_(1, donor_kind, True)
    kind = matching_kinds(prompts, available, needed, spans)
    demo = prompts.demos.long()
    demo = torch.where(demo < 0, demo, demo % donors.shots.clamp(min=1)[:, None])

    stretch = _stretches(prompts, spans)
    siblings = (
        _equal(given_kind, given_kind) & _equal(prompts.demos, prompts.demos) & _equal(stretch, stretch)
    )
    same_kind = _equal(kind, donor_kind)
    run = same_kind & _equal(demo, donors.demos) & _equal(stretch, _stretches(donors, spans))
    # A demonstration can lack a kind that others have, such as a template token merged into its label.
    run = torch.where(run.any(2, keepdim=True), run, same_kind)
    size = run.sum(2)
    rank = torch.where(kind == Role.ANSWER, siblings.tril().sum(2), size - siblings.triu(1).sum(2))
    rank = rank.minimum(size).clamp(min=1)
    return (run & (run.cumsum(2, dtype=torch.int32) == rank[:, :, None])).byte().argmax(2)


def _stretches(prompts: Prompts, spans: Sequence[str]) -> Tensor:
    """How many of the spans have begun at each token [prompt, pos]. Text is matched within such a stretch."""
    begun = [prompts.select(name).cumsum(1).clamp(max=1) for name in spans]
    return sum(begun, torch.zeros_like(prompts.demos, dtype=torch.long))


def _equal(rows: Tensor, columns: Tensor) -> Tensor:
    """[prompt, row, column]"""
    return rows[:, :, None] == columns[:, None]
