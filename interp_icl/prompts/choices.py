"""The answers that a prompt chooses among."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

MAX_CHOICES = 64
_FEW = 20
_INPUTS_PER_ANSWER = 1.5


def are_few(answers: int, inputs: int | None = None) -> bool:
    """Whether a task's distinct answers are labels of classes: few, and shared by its distinct ``inputs``."""
    return 2 <= answers <= _FEW and (inputs is None or inputs >= _INPUTS_PER_ANSWER * answers)


@dataclass(frozen=True)
class Choices:
    """What the metrics that compare given answers need.

    Attributes:
        spelt: The tokens of each choice.
        right: Which choices are right [prompt, choice].
        rivals: Which of the others belong to each prompt's task [prompt, choice].
        versions: Gives the prompts with each choice as their answer. None if one token tells them all apart.
    """

    spelt: list[list[int]]
    right: Tensor
    rivals: Tensor
    versions: Callable[[], Sequence[Any]] | None = None

    @property
    def first_tokens(self) -> Tensor:
        return torch.tensor([tokens[0] for tokens in self.spelt])

    def margins(self, scores: Tensor, ids: Tensor | slice) -> Tensor:
        """The best right choice's score minus the best rival's, from ``scores`` [variant, prompt, choice]."""

        def best(among: Tensor) -> Tensor:
            return scores.masked_fill(~among[ids].to(scores.device), -torch.inf).amax(-1)

        return best(self.right) - best(self.rivals)

    def apart(self, logprobs: Tensor) -> Tensor:
        """Log-probabilities [..., choice] in which "1" no longer counts the outputs that go on to "10"."""
        continued = torch.zeros_like(logprobs)
        for long, tokens in enumerate(self.spelt):
            starts = [
                i for i, own in enumerate(self.spelt) if len(own) < len(tokens) and own == tokens[: len(own)]
            ]
            if starts:
                short = max(starts, key=lambda index: len(self.spelt[index]))
                continued[..., short] += (logprobs[..., long] - logprobs[..., short]).exp()
        return logprobs + torch.log1p(-continued.clamp(max=1 - torch.finfo(logprobs.dtype).eps))

    def fork(self, prompt: int) -> tuple[int, list[int]]:
        """How many tokens a prompt's choices all start with, and the wrong ones' tokens that come next."""
        right, rivals = (
            [self.spelt[i] for i in own[prompt].nonzero()[:, 0].tolist()] for own in (self.right, self.rivals)
        )
        offered = [*right, *rivals]
        depth, deepest = 0, min(map(len, offered)) - 1
        while depth < deepest and len({tokens[depth] for tokens in offered}) == 1:
            depth += 1
        return depth, sorted({tokens[depth] for tokens in rivals} - {tokens[depth] for tokens in right})


class Alternatives(NamedTuple):
    """The prompts with each of their right answers in turn, and which of those count [prompt, version]."""

    versions: Sequence[Any]
    counts: Tensor

    @classmethod
    def of(cls, versions: Sequence[Any]) -> Alternatives:
        """An answer does not count if it repeats or continues another, whose probability includes it."""
        counts = []
        for index in range(len(versions[0])):
            spelt = [own.targets[index][own.scored[index]].tolist() for own in versions]
            continues = [
                any(len(start) < len(own) and own[: len(start)] == start for start in spelt) for own in spelt
            ]
            counts.append(
                [not continues[rank] and spelt.index(own) == rank for rank, own in enumerate(spelt)]
            )
        return cls(versions, torch.tensor(counts))
