"""Wrong labels for demonstrations. Labels may repeat, so a mere permutation is not enough."""

import random
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from interp_icl.checks import whole_number

Label = TypeVar("Label", bound=Hashable)
Draw = Callable[[Collection[Label | None]], Label | None]
"""Gives a label of the task that is none of the given ones, or None if there is no such label."""

SHUFFLED, RESHUFFLED, RANDOM, WRONG = "shuffled labels", "reshuffled labels", "random labels", "wrong labels"
ALIGNED = "random labels of the same lengths"
DRAWN = "labels drawn at random"
_TRIES = 8


def drawing(labels: Sequence[Label], rng: random.Random) -> Draw[Label]:
    """Draws from distinct ``labels``."""

    def draw(taken: Collection[Label | None]) -> Label | None:
        candidates = rng.sample(labels, min(len(labels), len(taken) + 1))
        return next((label for label in candidates if label not in taken), None)

    return draw


def at_chance(right: list[Label], rng: random.Random) -> list[Label]:
    """The labels in any order. With few labels, only this drops the mapping and keeps how common each is."""
    return rng.sample(right, len(right))


def corrupted(
    kind: str, right: list[Label], rng: random.Random, draw: Draw[Label], answer: Label | None = None
) -> list[Label | None]:
    """Wrong labels for a control of this kind. None stands where the task has no wrong label to give.

    ``RESHUFFLED`` labels differ from the ``SHUFFLED`` ones, and bring in no new label that is the ``answer``.
    """
    if kind == WRONG:
        return [draw([label]) for label in right]
    if len(right) < 2:
        raise ValueError(f"Shuffling labels takes at least 2 demonstrations, and a prompt has {len(right)}.")
    first = _shuffled(right, rng, draw)
    if kind == SHUFFLED:
        return first
    for _ in range(_TRIES):
        if (again := _shuffled(right, rng, draw)) != first:
            return again
    return [draw([label, wrong, answer]) for label, wrong in zip(right, first, strict=True)]


def _shuffled(right: list[Label], rng: random.Random, draw: Draw[Label]) -> list[Label | None]:
    """No label stays right. They are moved as far as that is possible, and the rest are drawn."""
    order = list(range(len(right)))
    while any(source == place for place, source in enumerate(order)):
        rng.shuffle(order)
    labels: list[Label | None] = [right[source] for source in order]
    exhausted = set()
    for place, label in enumerate(right):
        if labels[place] != label:
            continue
        partners = () if label in exhausted else (i for i in order if label not in (right[i], labels[i]))
        if (partner := next(iter(partners), None)) is None:
            exhausted.add(label)
            labels[place] = draw([label])
        else:
            labels[place], labels[partner] = labels[partner], label
    return labels


def corrupted_numbers(kind: str, right: Tensor, seed: int) -> Tensor:
    """A control's numeric labels [prompt, example]."""
    generator, shots = torch.Generator().manual_seed(seed), right.shape[1]
    if kind in (SHUFFLED, RESHUFFLED):
        whole_number("The number of examples to shuffle", shots, 2)
    step = {SHUFFLED: 1, RESHUFFLED: 2}.get(kind, shots)
    if step >= shots:
        return _borrowed(right, generator)
    cycle = torch.rand(right.shape, generator=generator).argsort(1)
    return right.scatter(1, cycle, right.gather(1, cycle.roll(step, 1)))


def _borrowed(right: Tensor, generator: torch.Generator) -> Tensor:
    """Labels of other prompts: of the right size, and unrelated to these inputs."""
    if len(right) == 1:
        return torch.randn(right.shape, generator=generator).to(right) * right.square().mean().sqrt()
    other = torch.arange(len(right))[:, None] + torch.randint(1, len(right), right.shape, generator=generator)
    return right.gather(0, other % len(right))


def corrupted_classes(kind: str, right: Tensor, classes: int, seed: int) -> Tensor:
    """A control's class numbers [prompt, example]. Wrong ones are those of the same prompt, if it has any."""
    if kind in (RANDOM, ALIGNED):
        return torch.randint(classes, right.shape, generator=torch.Generator().manual_seed(seed))
    rows = []
    for index, labels in enumerate(right.tolist()):
        rng, used = random.Random(f"{seed} {index}"), sorted(set(labels))
        draw = drawing(used if len(used) > 1 else range(classes), rng)
        rows.append(at_chance(labels, rng) if kind == RESHUFFLED else corrupted(kind, labels, rng, draw))
    return torch.tensor(rows, dtype=torch.long)
