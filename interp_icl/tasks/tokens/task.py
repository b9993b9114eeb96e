"""What all token tasks share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from interp_icl.checks import check_limit, whole_number
from interp_icl.prompts.core import MAX_PROMPTS, Prompts, check_context, check_size
from interp_icl.prompts.sequences import Pattern, SequenceOrigin, Sequences
from interp_icl.results.curves import EXCESS_LOSS
from interp_icl.settings import from_dict
from interp_icl.tasks import streams
from interp_icl.tasks.streams import Stream

MAX_NUMBERS = 500_000_000
Rules = dict[str, Tensor]
"""For each rule's name, its distribution of the next token [prompt, place, token]."""


class TokenTask(ABC):
    """A distribution over sequences of tokens. Its subclasses are the tasks."""

    kind: ClassVar[str]
    measure: ClassVar[str] = EXCESS_LOSS

    @property
    @abstractmethod
    def token_count(self) -> int:
        """The size of the vocabulary."""

    @property
    @abstractmethod
    def pattern(self) -> Pattern: ...

    @abstractmethod
    def draw(self, rng: np.random.Generator, n: int, length: int, as_in_training: bool) -> Sequences: ...

    @abstractmethod
    def rules(self, sequences: Sequences, places: Tensor) -> Rules:
        """The exact rules' predictions after the tokens at these places, from the simplest rule on."""

    @abstractmethod
    def errors(self, logprobs: Tensor, sequences: Sequences, places: Tensor) -> Tensor:
        """The ``measure`` [prompt, place] of such predictions, which are given as log-probabilities."""

    @property
    def name(self) -> str:
        return self.kind

    @property
    def numbers_per_token(self) -> int:
        """About how many numbers drawing or predicting one token holds."""
        return self.token_count

    def telling_changes(self) -> dict[str, Any]:
        """The changes to the task under which its rules differ from each other."""
        return {}

    def to_dict(self) -> dict[str, Any]:
        """The settings as JSON data. A sampler is recorded by its name only."""
        return {"kind": self.kind} | streams.recorded(self)

    def shifted(self, **changes: Any) -> Self:
        """The task with other settings."""
        return from_dict(type(self), streams.settings_of(self) | changes, "the task")

    def sample(
        self,
        n: int,
        shots: int,
        seed: int = 0,
        *,
        stream: Stream = "evaluation",
        step: int = 0,
        seen: bool = False,
    ) -> Sequences:
        """Draw ``n`` sequences of ``shots`` examples, a query and its answer, from one of the streams."""
        length = self.pattern.length(whole_number("shots", shots, 0))
        check_size(whole_number("n", n, 1, MAX_PROMPTS), length)
        if seen not in (True, False):
            raise ValueError(f"seen must be true or false, not {seen!r}.")
        as_in_training = seen or stream in ("training", "validation")
        return self.draw(streams.generator(stream, seed, step), n, length, as_in_training)

    def prompts(
        self, model: Any, n: int = 256, shots: int | None = None, seed: int = 0, *, seen: bool = False
    ) -> Prompts:
        """Prompts that ask for the token after ``shots`` examples and a query.

        Args:
            shots: By default as many as the model was trained with, or else 10.
            seen: Draw as training does, which for Markov chains is from the pool.
        """
        if model.tokenizer is not None or getattr(model.original_model, "reader", None) is not None:
            raise ValueError("A token task needs a small model with a vocabulary, such as one trained on it.")
        if model.cfg.d_vocab != self.token_count:
            raise ValueError(
                f"This task has {self.token_count} tokens, and the model has {model.cfg.d_vocab}."
            )
        if shots is None:
            shots = getattr(model.cfg, "training_run", {}).get("shots", 10)
        check_context(self.pattern.asking(whole_number("shots", shots, 0)) + 1, model.cfg.n_ctx)
        prompts = SequenceOrigin.of(self, self.sample(n, shots, seed, seen=seen)).build()
        about = {"task": self.name, "seed": int(seed), "seen": bool(seen), "distribution": self.to_dict()}
        return replace(prompts, settings=about)


def check_numbers(count: int) -> None:
    check_limit("numbers", count, MAX_NUMBERS, "Use fewer prompts or a smaller task.")


def choose(rng: np.random.Generator, cumulative: np.ndarray) -> np.ndarray:
    """One outcome for each row of cumulative probabilities [prompt, outcome]."""
    return (rng.random((len(cumulative), 1)) > cumulative[:, :-1]).sum(1)


def uniform(like: Tensor) -> Tensor:
    return torch.full_like(like, 1 / like.shape[-1])


def divergence(probabilities: Tensor, logprobs: Tensor) -> Tensor:
    """The KL divergence of a prediction from a distribution, over their last axis."""
    return (probabilities * (probabilities.log() - logprobs)).where(probabilities > 0, 0).sum(-1)
