"""The answers that a prompt chooses among."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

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
        correct: Which choice is right [prompt].
        offered: Which choices belong to each prompt's task [prompt, choice].
        versions: Gives the prompts with each choice as their answer. None if one token tells them all apart.
    """

    spelt: list[list[int]]
    correct: Tensor
    offered: Tensor
    versions: Callable[[], Sequence[Any]] | None = None

    @property
    def first_tokens(self) -> Tensor:
        return torch.tensor([tokens[0] for tokens in self.spelt])

    def margins(self, scores: Tensor, ids: Tensor | slice) -> Tensor:
        """The right choice's score minus the best other's, from ``scores`` [variant, prompt, choice]."""
        right = torch.nn.functional.one_hot(self.correct[ids], len(self.spelt)).bool().to(scores.device)
        rivals = self.offered[ids].to(scores.device) & ~right
        return scores[:, right] - scores.masked_fill(~rivals, -torch.inf).amax(-1)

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
        right = self.spelt[int(self.correct[prompt])]
        offered = [self.spelt[index] for index in self.offered[prompt].nonzero()[:, 0].tolist()]
        depth, deepest = 0, min(map(len, offered)) - 1
        while depth < deepest and len({tokens[depth] for tokens in offered}) == 1:
            depth += 1
        return depth, sorted({tokens[depth] for tokens in offered} - {right[depth]})
