"""Match the tokens of prompts with those of reference prompts by role, whatever their lengths."""

import torch
from torch import Tensor

from interp_icl.prompts.core import Prompts
from interp_icl.prompts.roles import Role, Side

LAST = len(Role)
"""The kind of the last token before the answer. Every other token's kind is its role."""

KINDS = 2 * (LAST + 1)
"""The tokens of InvICL's first copy have kinds of their own."""


def kinds(prompts: Prompts) -> Tensor:
    """The kind of each token [prompt, pos]."""
    kind = prompts.roles.long().masked_fill(prompts.select("last"), LAST)
    return kind if prompts.sides is None else kind + (prompts.sides == Side.COPY) * (LAST + 1)


def matching_kinds(prompts: Prompts, available: Tensor, needed: Tensor) -> Tensor:
    """For each token, the kind of reference token that stands in for it [prompt, pos].

    Args:
        available: Which kinds the reference has [prompt or 1, kind].
        needed: The tokens that must find a match [prompt, pos].
    """
    kind = kinds(prompts)
    available = available.expand(len(kind), -1)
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

    The match has the same kind and demonstration, and the same distance from the end of that span
    (from its start, in an answer). A shorter span repeats its outermost token. A donor with fewer
    demonstrations repeats them.
    """
    donor_kind = kinds(donors)
    available = torch.zeros(len(donors), KINDS, dtype=torch.bool).scatter_(1, donor_kind, True)
    kind = matching_kinds(prompts, available, needed)
    demo = prompts.demos.long()
    demo = torch.where(demo < 0, demo, demo % donors.shots.clamp(min=1)[:, None])

    def same_span(other_kind: Tensor, other_demo: Tensor, own_kind: Tensor, own_demo: Tensor) -> Tensor:
        return (own_kind[:, :, None] == other_kind[:, None]) & (own_demo[:, :, None] == other_demo[:, None])

    siblings = same_span(kinds(prompts), prompts.demos, kinds(prompts), prompts.demos)
    span = same_span(donor_kind, donors.demos, kind, demo)
    # A demonstration can lack a kind that others have, such as a template token merged into its label.
    span = torch.where(span.any(2, keepdim=True), span, kind[:, :, None] == donor_kind[:, None])
    size = span.sum(2)
    rank = torch.where(kind == Role.ANSWER, siblings.tril().sum(2), size - siblings.triu(1).sum(2))
    rank = rank.minimum(size).clamp(min=1)
    return (span & (span.cumsum(2, dtype=torch.int32) == rank[:, :, None])).byte().argmax(2)
