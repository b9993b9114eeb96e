"""Several versions of each prompt as one tree of tokens, in which what they share stands only once.

A tree is laid out branch after branch. Each token sees those on its way from the root, and has the position
that it had in its version, so it has the activations that it had there.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from interp_icl.prompts.core import Prompts


class Tree(NamedTuple):
    """The joined prompts, and for each version the places of its tokens in them [prompt, pos]."""

    prompts: Prompts
    places: list[Tensor]


def joined(versions: Sequence[Prompts], *, same_roles: bool) -> Tree:
    """Each causal version branches off the one before it. The first gives the tree its origin and its last.

    Args:
        same_roles: Whether equal tokens are shared only if their roles are equal too.
    """
    trunk = versions[0]
    places = [torch.arange(trunk.roles.shape[1]).expand_as(trunk.roles)]
    ends = [trunk.lengths]
    for earlier, version in pairwise(versions):
        fork = _common_length(earlier, version, same_roles)[:, None]
        index = torch.arange(version.roles.shape[1])
        inherited = places[-1][:, index.clamp(max=earlier.roles.shape[1] - 1)]
        places.append(inherited.where(index < fork, ends[-1][:, None] + index - fork))
        ends.append(ends[-1] + version.lengths - fork[:, 0])
    shape = len(trunk), int(ends[-1].max())
    tensors = {
        name: getattr(trunk, name).new_zeros(*shape, *getattr(trunk, name).shape[2:])
        for name in ("inputs", "roles", "demos", "targets", "positions")
    }
    tensors["demos"] -= 1
    scored = torch.zeros(shape, dtype=torch.bool)
    reach = torch.zeros(shape, dtype=torch.long)
    for version, place, end in reversed(list(zip(versions, places, ends, strict=True))):
        prompt = version.real.nonzero()[:, 0]
        cells = prompt, place[version.real]
        for name, tensor in tensors.items():
            tensor[cells] = getattr(version, name)[version.real]
        scored[cells] |= version.scored[version.real]
        reach[cells] = reach[cells].maximum(end[prompt])
    return Tree(replace(trunk, **tensors, scored=scored, reach=reach), places)


def _common_length(first: Prompts, second: Prompts, same_roles: bool) -> Tensor:
    """How many tokens each prompt of one set starts with that the other's has too [prompt]."""
    width = min(first.roles.shape[1], second.roles.shape[1])
    same = first.real[:, :width] & second.real[:, :width]
    for name in ("inputs", "positions", *["roles"] * same_roles):
        equal = getattr(first, name)[:, :width] == getattr(second, name)[:, :width]
        same &= equal.reshape(len(first), width, -1).all(2)
    return same.cumprod(1).sum(1)
