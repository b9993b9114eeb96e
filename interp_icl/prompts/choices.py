"""The answers that a prompt chooses among: a task's few labels, or an answer and its foil."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

MAX_CHOICES = 64
_FEW = 20
_INPUTS_PER_ANSWER = 1.5

Spelling = list[int]
"""An answer's tokens."""


def are_few(answers: int, inputs: int | None = None) -> bool:
    """Whether a task's distinct answers are labels of classes: few, and shared by its distinct ``inputs``."""
    return 2 <= answers <= _FEW and (inputs is None or inputs >= _INPUTS_PER_ANSWER * answers)


def spellings(prompts: Any) -> list[Spelling]:
    """The scored tokens of each prompt."""
    counts = prompts.scored.sum(1).tolist()
    return [tokens.tolist() for tokens in prompts.targets[prompts.scored].split(counts)]


def _starts(short: Spelling, long: Spelling) -> bool:
    return len(short) < len(long) and long[: len(short)] == short


def _without(logprobs: Tensor, share: Tensor) -> Tensor:
    """The log-probabilities with a share of each probability taken off."""
    return logprobs + torch.log1p(-share.clamp(max=1 - torch.finfo(logprobs.dtype).eps))


def _fork(right: list[Spelling], wrong: list[Spelling]) -> tuple[int, list[int]]:
    offered = [*right, *wrong]
    deepest = min(map(len, offered)) - 1
    depth = 0
    while depth < deepest and len({tokens[depth] for tokens in offered}) == 1:
        depth += 1
    return depth, sorted({tokens[depth] for tokens in wrong} - {tokens[depth] for tokens in right})


@dataclass(frozen=True, kw_only=True)
class Rivalry(ABC):
    """What the metrics that compare a right answer with wrong ones need.

    Attributes:
        versions: Gives the prompts with each choice as their answer. None if one token tells them all apart.
    """

    versions: Callable[[], Sequence[Any]] | None = None

    @property
    @abstractmethod
    def differ_at_once(self) -> bool:
        """Whether their first tokens tell the answers apart."""

    @abstractmethod
    def first_margins(self, logits_of: Callable[[Tensor], Tensor], ids: Tensor) -> Tensor:
        """Margins [variant, prompt] for the prompts ``ids``, from the logits of the choices' first tokens."""

    @abstractmethod
    def whole_margins(self, logprobs: Tensor) -> Tensor:
        """The same from the log-probability of each version [variant, prompt, version].

        The answer "1" does not count the outputs that go on to a rival "10".
        """

    @abstractmethod
    def fork(self, prompt: int) -> tuple[int, list[int]]:
        """How many tokens a prompt's choices all start with, and the wrong ones' tokens that come next."""


@dataclass(frozen=True)
class Choices(Rivalry):
    """The same few answers for all prompts of a task.

    Attributes:
        names, spelt: The text and the tokens of each choice.
        right: Which choices are right [prompt, choice].
        rivals: Which of the others belong to each prompt's task [prompt, choice].
    """

    names: list[str]
    spelt: list[Spelling]
    right: Tensor
    rivals: Tensor

    @property
    def first_tokens(self) -> Tensor:
        return torch.tensor([tokens[0] for tokens in self.spelt])

    @property
    def differ_at_once(self) -> bool:
        return len(self.first_tokens.unique()) == len(self.spelt)

    @property
    def offered(self) -> Tensor:
        """The choices of each prompt's task [prompt, choice]."""
        return self.right | self.rivals

    def margins(self, scores: Tensor, ids: Tensor | slice) -> Tensor:
        """The best right choice's score minus the best rival's, from ``scores`` [variant, prompt, choice]."""

        def best(among: Tensor) -> Tensor:
            return scores.masked_fill(~among[ids].to(scores.device), -torch.inf).amax(-1)

        return best(self.right) - best(self.rivals)

    def first_margins(self, logits_of: Callable[[Tensor], Tensor], ids: Tensor) -> Tensor:
        return self.margins(logits_of(self.first_tokens), ids)

    def whole_margins(self, logprobs: Tensor) -> Tensor:
        return self.margins(self.exclusive(logprobs), slice(None))

    def exclusive(self, logprobs: Tensor) -> Tensor:
        """The choices' log-probabilities [..., choice], each without the longer choices that it begins."""
        continued = torch.zeros_like(logprobs)
        for long, tokens in enumerate(self.spelt):
            if starts := [index for index, start in enumerate(self.spelt) if _starts(start, tokens)]:
                short = max(starts, key=lambda index: len(self.spelt[index]))
                continued[..., short] += (logprobs[..., long] - logprobs[..., short]).exp()
        return _without(logprobs, continued)

    def fork(self, prompt: int) -> tuple[int, list[int]]:
        def marked(among: Tensor) -> list[Spelling]:
            return [self.spelt[index] for index in among[prompt].nonzero()[:, 0].tolist()]

        return _fork(marked(self.right), marked(self.rivals))


@dataclass(frozen=True)
class Foils(Rivalry):
    """One wrong answer for each prompt."""

    pairs: list[tuple[Spelling, Spelling]]

    @classmethod
    def of(cls, answered: Any, foiled: Any) -> Foils:
        """From the same prompts with their answers, and with their foils in place of those."""
        pairs = list(zip(spellings(answered), spellings(foiled), strict=True))
        for index, (answer, foil) in enumerate(pairs):
            if answer == foil:
                raise ValueError(f"The foil of prompt {index} has the same tokens as its answer.")
            contexts = [version.inputs[index, : version.last[index] + 1] for version in (answered, foiled)]
            if not torch.equal(*contexts):
                raise ValueError(
                    f"In prompt {index}, the answer or the foil merges with the text before it, so the two "
                    "would be scored at different tokens. Start both with a space."
                )
        is_one_token = answered.most_scored == foiled.most_scored == 1
        return cls(pairs, versions=None if is_one_token else lambda: [answered, foiled])

    @property
    def differ_at_once(self) -> bool:
        return all(answer[0] != foil[0] for answer, foil in self.pairs)

    def first_margins(self, logits_of: Callable[[Tensor], Tensor], ids: Tensor) -> Tensor:
        firsts = torch.tensor([[tokens[0] for tokens in self.pairs[index]] for index in ids.tolist()])
        distinct, columns = firsts.unique(return_inverse=True)
        both = logits_of(distinct)[:, torch.arange(len(ids))[:, None], columns]
        return both[..., 0] - both[..., 1]

    def whole_margins(self, logprobs: Tensor) -> Tensor:
        is_continued = torch.tensor([[_starts(*pair), _starts(*pair[::-1])] for pair in self.pairs])
        share = (logprobs.flip(-1) - logprobs).masked_fill(~is_continued, -torch.inf).exp()
        both = _without(logprobs, share)
        return both[..., 0] - both[..., 1]

    def fork(self, prompt: int) -> tuple[int, list[int]]:
        answer, foil = self.pairs[prompt]
        if _starts(answer, foil) or _starts(foil, answer):
            raise ValueError(
                f"In prompt {prompt}, one of the answer and the foil begins the other, so no one token tells "
                "them apart. Use metric='logprob'."
            )
        return _fork([answer], [foil])


def checked_foils(foils: Any, count: int) -> tuple[str, ...] | None:
    """Refuse anything but one text for each of ``count`` prompts."""
    if foils is None:
        return None
    listed = () if isinstance(foils, str) else tuple(foils)
    if len(listed) != count or not all(isinstance(foil, str) and foil.strip() for foil in listed):
        raise ValueError(f"foils must be a list of one non-empty string for each of the {count} prompts.")
    return listed


class Alternatives(NamedTuple):
    """The prompts with each of their right answers in turn, and which of those count [prompt, version]."""

    versions: Sequence[Any]
    counts: Tensor

    @classmethod
    def of(cls, versions: Sequence[Any]) -> Alternatives:
        """An answer does not count if it repeats or continues another, whose probability includes it."""

        def counting(answers: Sequence[Spelling]) -> list[bool]:
            return [
                answers.index(answer) == rank and not any(_starts(other, answer) for other in answers)
                for rank, answer in enumerate(answers)
            ]

        by_prompt = zip(*map(spellings, versions), strict=True)
        return cls(versions, torch.tensor([counting(answers) for answers in by_prompt]))
