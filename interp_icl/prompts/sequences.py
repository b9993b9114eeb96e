"""Prompts of a token task: examples of one length, then a query, then the token to predict."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from interp_icl.prompts import corruption
from interp_icl.prompts.core import Prompts, Role
from interp_icl.prompts.origin import Item, Origin
from interp_icl.prompts.tokens import TokenOrigin


@dataclass(frozen=True)
class Sequences:
    """Token ids [prompt, place], and what each sequence was drawn from [prompt, ...].

    Attributes:
        trained: Which tokens a sampler wants in the loss [prompt, place], if it says so.
    """

    tokens: Tensor
    parameters: dict[str, Tensor] = field(default_factory=dict)
    trained: Tensor | None = None

    def subset(self, index: list[int]) -> Sequences:
        parameters = {name: values[index] for name, values in self.parameters.items()}
        return Sequences(
            self.tokens[index], parameters, None if self.trained is None else self.trained[index]
        )


@dataclass(frozen=True)
class Pattern:
    """The roles of one example's tokens, the length of a query, and the tokens that a label can be."""

    roles: tuple[Role, ...]
    query: int
    labels: range

    @property
    def is_stream(self) -> bool:
        """Whether each token is a label of those before it, so that examples have no inputs of their own."""
        return Role.INPUT not in self.roles

    def asking(self, shots: int) -> int:
        """The place at which the answer is predicted after so many examples."""
        return shots * len(self.roles) + self.query - 1

    def length(self, shots: int) -> int:
        """Of a whole sequence, with its answer."""
        return self.asking(shots) + 2


@dataclass(frozen=True)
class SequenceOrigin(TokenOrigin):
    """The sequences behind some prompts, and the task that drew them.

    Attributes:
        drawn, numbers: The tokens as they were drawn, and each prompt's place then. Controls keep both.
    """

    task: Any
    sequences: Sequences
    drawn: Tensor
    numbers: Tensor

    @classmethod
    def of(cls, task: Any, sequences: Sequences) -> SequenceOrigin:
        return cls(None, task, sequences, sequences.tokens, torch.arange(len(sequences.tokens)))

    @property
    def shots(self) -> int:
        pattern: Pattern = self.task.pattern
        return (self.sequences.tokens.shape[1] - pattern.length(0)) // len(pattern.roles)

    def build(self, scored_places: Sequence[int] | None = None) -> Prompts:
        """By default only the final token is scored."""
        tokens, pattern, shots = self.sequences.tokens, self.task.pattern, self.shots
        count, width = len(tokens), tokens.shape[1] - 1
        index = torch.arange(width)
        roles = torch.tensor([*pattern.roles * shots, *[Role.QUERY_INPUT] * pattern.query], dtype=torch.int8)
        demos = (index // len(pattern.roles)).masked_fill(roles == Role.QUERY_INPUT, -1)
        scored = torch.zeros(width, dtype=torch.bool)
        scored[[-1] if scored_places is None else list(scored_places)] = True
        return Prompts(
            inputs=tokens[:, :-1].contiguous(),
            roles=roles.expand(count, -1),
            demos=demos.int().expand(count, -1),
            last=torch.full((count,), width - 1),
            scored=scored.expand(count, -1),
            targets=tokens[:, 1:].contiguous(),
            positions=index.expand(count, -1),
            queries=self.numbers,
            origin=self,
        )

    def _of_tokens(self, tokens: Tensor) -> Prompts:
        return replace(self, sequences=Sequences(tokens, self.sequences.parameters)).build()

    def _examples_and_ending(self) -> tuple[Tensor, Tensor]:
        """[prompt, example, token], and the query with its answer [prompt, token]."""
        tokens, size = self.sequences.tokens, len(self.task.pattern.roles)
        shown, ending = tokens.tensor_split([self.shots * size], 1)
        return shown.reshape(len(tokens), self.shots, size), ending

    def _showing(self, examples: Tensor) -> Prompts:
        return self._of_tokens(torch.cat([examples.flatten(1), self._examples_and_ending()[1]], 1))

    def subset(self, index: list[int]) -> Origin:
        sequences = self.sequences.subset(index)
        return replace(self, sequences=sequences, drawn=self.drawn[index], numbers=self.numbers[index])

    def control(self, kind: str, seed: int) -> Prompts:
        """Shuffling a stream keeps how common each token is, and loses what follows what."""
        pattern, examples = self.task.pattern, self._examples_and_ending()[0].clone()
        is_label = torch.tensor(pattern.roles) == Role.LABEL
        right = examples[:, :, is_label].flatten(1) - pattern.labels.start
        generator = torch.Generator().manual_seed(seed + (kind == corruption.RESHUFFLED))
        if kind in (corruption.RANDOM, corruption.ALIGNED, corruption.DRAWN):
            labels = torch.randint(len(pattern.labels), right.shape, generator=generator)
        elif pattern.is_stream and kind != corruption.WRONG:
            labels = right.gather(1, torch.rand(right.shape, generator=generator).argsort(1))
        else:
            labels = corruption.corrupted_classes(kind, right, len(pattern.labels), seed)
        examples[:, :, is_label] = labels.view_as(examples[:, :, is_label]) + pattern.labels.start
        stayed = int((labels == right).sum()) / max(1, right.numel())
        return replace(self._showing(examples), settings={"labels_right": stayed})

    def cut(self, shots: int, ask_next: bool) -> Prompts:
        """A stream keeps the examples next to its query, since its first ones do not lead up to it."""
        pattern, (examples, _) = self.task.pattern, self._examples_and_ending()
        if ask_next:
            return self._of_tokens(self.sequences.tokens[:, : pattern.length(shots)])
        return self._showing(examples[:, self.shots - shots :] if pattern.is_stream else examples[:, :shots])

    def reordered(self, order: list[int]) -> Prompts:
        return self._showing(self._examples_and_ending()[0][:, order])

    def contents(self, prompts: Prompts) -> list[Item]:
        examples, endings = (part.tolist() for part in self._examples_and_ending())
        label = max(place for place, role in enumerate(self.task.pattern.roles) if role == Role.LABEL)
        return [
            Item(
                tuple((tuple(tokens[:label]), tokens[label]) for tokens in shown),
                tuple(ending[:-1]),
                ending[-1],
            )
            for shown, ending in zip(examples, endings, strict=True)
        ]

    def questions(self, prompts: Prompts) -> list[bytes]:
        return [tokens.tobytes() for tokens in self.drawn.numpy()]

    def task_ids(self) -> Tensor | None:
        return self.sequences.parameters.get("task")

    def repeating(self, model: Any, like: Prompts, seed: int) -> tuple[Prompts, Tensor]:
        """These prompts repeat their tokens already."""
        return like, like.real if self.task.pattern.is_stream else like.select("inputs+query")
