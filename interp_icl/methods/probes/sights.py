"""Which token of each prompt a probe reads, and which query and answer go with that token."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from interp_icl.checks import whole_number
from interp_icl.prompts.core import Positions, Prompts, positions_name
from interp_icl.prompts.roles import Role
from interp_icl.prompts.selection import name_or_mask

_TOKENS = {"last": "the last token", "inputs": "the input", "labels": "the label"}


@dataclass(frozen=True)
class Sight:
    """One token of each prompt.

    Attributes:
        token: A mask [prompt, pos].
        demonstration: The one in which the token lies, if that is the same in every prompt.
    """

    prompts: Prompts
    token: Tensor
    name: str
    demonstration: int | None = None

    @cached_property
    def asked(self) -> Prompts:
        """The prompts whose query and answer go with the token. Its demonstration counts as the query."""
        return self.prompts if self.demonstration is None else self.prompts.asking(self.demonstration)

    @property
    def follows_its_examples(self) -> bool:
        """Whether the token has seen just the examples of ``asked``."""
        if self.demonstration is None:
            return bool((self.prompts.roles[self.token] >= Role.QUERY_TEMPLATE).all())
        return self.prompts.scheme.startswith("causal")


def token_name(positions: Positions) -> str:
    name = positions_name(positions)
    if isinstance(positions, Tensor):
        return f"the last token that is {name}"
    return _TOKENS.get(name, f"the last token of {name}")


def sight_of(prompts: Prompts, positions: Positions, example: int | None) -> Sight:
    """The last selected token of each prompt, after ``example`` demonstrations if that is given."""
    positions = name_or_mask(positions)
    token = _last_selected(prompts, positions)
    demonstrations = prompts.demos[token]
    if example is None and isinstance(positions, str) and positions in ("inputs", "labels"):
        example = int(prompts.shots.min()) - 1
    if (demonstrations >= 0).all():
        if example is None and len(demonstrations.unique()) == 1:
            example = int(demonstrations[0])
        if example is not None:
            return _in_demonstration(prompts, positions, example)
    if example is None:
        return Sight(prompts, token, token_name(positions))
    shorter = _first(prompts, example)
    if isinstance(positions, Tensor):
        token = _carried(token, prompts, shorter)
    else:
        token = _last_selected(shorter, positions)
    return Sight(shorter, token, f"{token_name(positions)} after {example} examples")


def possible_examples(prompts: Prompts, positions: Positions) -> list[int]:
    """The values of ``example`` that ``sight_of`` can take."""
    shots = int(prompts.shots.min())
    if (prompts.demos[_last_selected(prompts, positions)] < 0).any():
        return list(range(shots + 1))
    selected = prompts.select(positions)
    return [example for example in range(shots) if (selected & (prompts.demos == example)).any(1).all()]


def _last_selected(prompts: Prompts, positions: Positions, example: int | None = None) -> Tensor:
    selected = prompts.select(positions)
    if example is not None:
        selected = selected & (prompts.demos == example)
    if lacking := (~selected.any(1)).nonzero().flatten().tolist():
        what = "The mask" if isinstance(positions, Tensor) else f"positions={name_or_mask(positions)!r}"
        where = "" if example is None else f"example {example} of "
        raise ValueError(f"{what} selects no token in {where}prompt {lacking[0]}. Each prompt needs one.")
    index = torch.arange(selected.shape[1])
    return index == (selected * index).amax(1, keepdim=True)


def _in_demonstration(prompts: Prompts, positions: Positions, example: int) -> Sight:
    example = whole_number("example", example, 0, int(prompts.shots.min()) - 1)
    name = f"{token_name(positions)} of example {example}"
    if prompts.scheme != "causal":
        sees_its_label = prompts.scheme.startswith(("prefix", "context"))
        leak = "its own label included" if sees_its_label else "in any place"
        name += f" (it sees what {prompts.scheme} lets it, {leak})"
    return Sight(prompts, _last_selected(prompts, positions, example), name, example)


def _first(prompts: Prompts, example: int) -> Prompts:
    example = whole_number("example", example, 0, int(prompts.shots.min()))
    return prompts.first(example) if prompts.shots.any() else prompts


def _carried(token: Tensor, prompts: Prompts, shorter: Prompts) -> Tensor:
    """The same token in the prompts with fewer demonstrations. Those of the query move up with its end."""
    place = token.nonzero()[:, 1]
    in_query = prompts.roles[token] >= Role.QUERY_TEMPLATE
    place = torch.where(in_query, place - prompts.last + shorter.last, place)
    carried = torch.arange(shorter.roles.shape[1]) == place[:, None]
    if (prompts.demos[token] >= 0).any() or not torch.equal(shorter.inputs[carried], prompts.inputs[token]):
        raise ValueError(
            "With fewer examples, some prompts lack the last token of that mask. Let it end in a "
            "demonstration in every prompt or in none, or select the tokens by name."
        )
    return carried
