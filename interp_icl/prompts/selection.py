"""Tokens by name. A name means the same in a prompt's controls, whatever their lengths."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from interp_icl.prompts.roles import Role

if TYPE_CHECKING:
    from interp_icl.prompts.core import Prompts

Positions = str | Role | Tensor
"""A name such as ``labels``, ``labels[0]`` or ``inputs.last+last``; a role; or a mask [prompt, pos]."""

ROLE_NAMES = {
    Role.BOS: "bos",
    Role.TEXT: "text",
    Role.TEMPLATE: "template",
    Role.INPUT: "inputs",
    Role.LABEL: "labels",
    Role.QUERY_TEMPLATE: "query_template",
    Role.QUERY_INPUT: "query_input",
    Role.ANSWER: "answer",
}
_DEMONSTRATION = [Role.TEMPLATE, Role.INPUT, Role.LABEL]
_ROLES = {name: [role] for role, name in ROLE_NAMES.items()} | {
    "all": list(ROLE_NAMES),
    "instruction": [Role.TEXT],
    "demonstrations": _DEMONSTRATION,
    "query": [Role.QUERY_TEMPLATE, Role.QUERY_INPUT, Role.ANSWER],
}
NAMES = ("last", *_ROLES, "before_labels")
_NUMBERED = ("demonstrations", "template", "inputs", "labels", "before_labels")
_TERM = re.compile(r"\s*(?P<name>\w+)(?:\[(?P<number>-?\d{1,9})\])?(?P<end>\.last)?\s*")


def name_or_mask(positions: Any) -> str | Tensor:
    """A role as its name. Anything that cannot select tokens is refused."""
    if isinstance(positions, Role) and positions in ROLE_NAMES:
        return ROLE_NAMES[positions]
    if isinstance(positions, str | Tensor):
        return positions
    raise ValueError(
        f"positions must be a name such as 'last' or 'labels', or a boolean tensor [prompt, position], "
        f"not {positions!r}. Join names with a plus, as in 'labels+last'."
    )


def selected(prompts: Prompts, positions: Positions) -> Tensor:
    """The tokens that ``positions`` stands for, as a mask [prompt, pos]."""
    given = name_or_mask(positions)
    if isinstance(given, str):
        first, *others = (_term(prompts, term) for term in given.split("+"))
        return torch.stack([first, *others]).any(0) if others else first
    if given.dtype != torch.bool or given.shape != prompts.roles.shape:
        raise ValueError(
            f"A position mask must be boolean with shape {tuple(prompts.roles.shape)} "
            f"(prompt, position), not {given.dtype} with shape {tuple(given.shape)}."
        )
    return given.cpu() & prompts.real


def _term(prompts: Prompts, term: str) -> Tensor:
    parts = _TERM.fullmatch(term)
    if parts is None or parts["name"] not in (*NAMES, *prompts.origin.span_names):
        raise ValueError(
            f"Unknown positions {term!r}. Choose from: {', '.join([*NAMES, *prompts.origin.span_names])}. "
            "'labels[0]' is one demonstration's label, and 'labels.last' the last token of each label."
        )
    tokens = _named(prompts, parts["name"])
    if parts["number"] is not None:
        if parts["name"] not in _NUMBERED:
            raise ValueError(f"In {term!r}, a demonstration's number can follow only {', '.join(_NUMBERED)}.")
        number = int(parts["number"])
        tokens = tokens & (prompts.demos == (number if number >= 0 else prompts.shots[:, None] + number))
    return _ends(prompts, tokens) if parts["end"] else tokens


def _named(prompts: Prompts, name: str) -> Tensor:
    if name == "last":
        return prompts.last_tokens()
    if name == "before_labels":
        return prompts.predicting()
    if name in _ROLES:
        lowest, highest = min(_ROLES[name]), max(_ROLES[name])  # the roles of a name follow each other
        return (prompts.roles >= lowest) & (prompts.roles <= highest)
    return prompts.origin.span(name, prompts.roles.shape[1])


def _ends(prompts: Prompts, tokens: Tensor) -> Tensor:
    """The last token of each run of marked ones. A run stops where its demonstration does."""
    goes_on = tokens.roll(-1, 1) & (prompts.demos == prompts.demos.roll(-1, 1))
    goes_on[:, -1] = False
    return tokens & ~goes_on
