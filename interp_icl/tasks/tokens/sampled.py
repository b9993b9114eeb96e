"""Sequences from a user's own sampler."""

from collections.abc import Callable
from typing import Annotated, Any, ClassVar

import numpy as np
import torch
from pydantic import Field, SkipValidation
from torch import Tensor

from interp_icl.learners import counting
from interp_icl.prompts.core import Role
from interp_icl.prompts.sequences import Pattern, Sequences
from interp_icl.results.curves import LOSS
from interp_icl.settings import Int, settings_class
from interp_icl.tasks import streams
from interp_icl.tasks.tokens.task import Rules, TokenTask, uniform


@settings_class
class SampledSequences(TokenTask):
    """Your own sequences. An example is one token, so they have ``shots + 2`` with the query and its answer.

    Attributes:
        sampler: ``f(rng, n, length)`` gets a NumPy generator, and returns token ids [n, length]. To train on
            only some tokens, it returns those ids and a boolean mask of the same shape.
        vocabulary: The ids are from 0 to one less than this.
    """

    kind: ClassVar[str] = "sampled"
    measure: ClassVar[str] = LOSS
    sampler: SkipValidation[Callable[..., Any]]
    vocabulary: Annotated[Int, Field(ge=2, le=1_000_000)]

    def __post_init__(self) -> None:
        streams.refuse_recorded_sampler("sampler", self.sampler)
        if not callable(self.sampler):
            raise ValueError(f"sampler must be a function f(rng, n, length), not {self.sampler!r}.")

    @property
    def name(self) -> str:
        return streams.sampler_name(self.sampler)

    @property
    def token_count(self) -> int:
        return self.vocabulary

    @property
    def pattern(self) -> Pattern:
        return Pattern((Role.LABEL,), 1, range(self.vocabulary))

    def draw(self, rng: np.random.Generator, n: int, length: int, as_in_training: bool) -> Sequences:
        drawn = self.sampler(rng, n, length)
        tokens, *masks = map(np.asarray, drawn if isinstance(drawn, tuple) else [drawn])
        if tokens.shape != (n, length) or tokens.dtype.kind not in "iu":
            raise ValueError(
                f"The sampler must return integers of shape {(n, length)}, not {tokens.dtype} of "
                f"{tokens.shape}."
            )
        if tokens.min() < 0 or tokens.max() >= self.vocabulary:
            raise ValueError(f"The sampler returned token ids outside 0..{self.vocabulary - 1}.")
        if len(masks) > 1 or any(mask.shape != tokens.shape or mask.dtype != bool for mask in masks):
            raise ValueError(
                f"After its tokens, a sampler may return one boolean mask of shape {(n, length)}."
            )
        trained = torch.from_numpy(masks[0].copy()) if masks else None
        return Sequences(torch.from_numpy(tokens.astype(np.int64)), trained=trained)

    def rules(self, sequences: Sequences, places: Tensor) -> Rules:
        unigram, bigram = (
            rule(sequences.tokens, self.vocabulary)[:, places] for rule in (counting.unigram, counting.bigram)
        )
        return {"uniform": uniform(unigram), "unigram": unigram, "bigram": bigram}

    def errors(self, logprobs: Tensor, sequences: Sequences, places: Tensor) -> Tensor:
        return -logprobs.gather(2, sequences.tokens[:, places + 1, None])[..., 0]
