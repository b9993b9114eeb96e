"""Pairs of an item and its label, which can be learnt in context or in the weights (Reddy, 2024)."""

from typing import Annotated, Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from interp_icl.prompts.core import Role
from interp_icl.prompts.sequences import Pattern, Sequences
from interp_icl.results.curves import MISSED
from interp_icl.settings import Float, Int, NonNegativeFloat, NonNegativeInt, settings_class
from interp_icl.tasks.tokens.task import Rules, TokenTask, uniform


@settings_class
class ItemLabelPairs(TokenTask):
    """An example is an item's token, then its label's. Item ``i`` has the label ``i % labels``.

    The labels are the first tokens. Then come the items, and then as many that training never shows.

    Attributes:
        burstiness: How often each item of a sequence is shown, the query's among them. With 0, the query's
            item is never shown, so only the weights can know its label.
        bursty: The share of sequences that are like that. In the others, every item is drawn independently.
        zipf: Item ``i`` is drawn in proportion to ``(i + 1) ** -zipf``.
        swapped: Each sequence gives every item another label than its own, so only the context can tell it.
        new_items: Use the items that training never shows. That takes a ``frozen_embedding``.
    """

    kind: ClassVar[str] = "item-label"
    measure: ClassVar[str] = MISSED
    items: Annotated[Int, Field(ge=2, le=100_000)] = 4096
    labels: Annotated[Int, Field(ge=2, le=1000)] = 16
    burstiness: NonNegativeInt = 4
    bursty: Annotated[Float, Field(ge=0, le=1)] = 1.0
    zipf: NonNegativeFloat = 0.0
    swapped: bool = False
    new_items: bool = False

    @property
    def token_count(self) -> int:
        return self.labels + 2 * self.items

    @property
    def pattern(self) -> Pattern:
        return Pattern((Role.INPUT, Role.LABEL), 1, range(self.labels))

    def telling_changes(self) -> dict[str, Any]:
        return {"swapped": True, "burstiness": max(1, self.burstiness), "bursty": 1.0}

    def draw(self, rng: np.random.Generator, n: int, length: int, as_in_training: bool) -> Sequences:
        shots = length // 2 - 1
        weights = np.arange(1, self.items + 1) ** -self.zipf
        items = rng.choice(self.items, (n, shots + 1), p=weights / weights.sum())
        shown, query = items[:, :-1], items[:, -1:]
        if self.burstiness:  # the first of the bursts is the query's
            arranged = rng.permuted(items[:, ::-1][:, np.arange(shots) // self.burstiness], axis=1)
        else:
            arranged = np.where(
                shown == query, (shown + rng.integers(1, self.items, shown.shape)) % self.items, shown
            )
        items[:, :-1] = np.where(rng.random((n, 1)) < self.bursty, arranged, shown)
        labels = (items + self.swapped * rng.integers(1, self.labels, (n, 1))) % self.labels
        tokens = np.stack([self.labels + items + self.new_items * self.items, labels], 2)
        return Sequences(torch.from_numpy(tokens).flatten(1))

    def rules(self, sequences: Sequences, places: Tensor) -> Rules:
        items, labels = sequences.tokens[:, ::2], F.one_hot(sequences.tokens[:, 1::2], self.labels).double()
        asked = sequences.tokens[:, places]
        is_earlier = torch.arange(items.shape[1]) < places[:, None] // 2
        own = F.one_hot((asked - self.labels) % self.labels, self.labels).double()

        def among(examples: Tensor) -> Tensor:
            counts = examples.double() @ labels
            return F.normalize(counts, p=1, dim=2).where(counts.any(2, keepdim=True), uniform(own))

        rules = {
            "uniform": uniform(own),
            "any label shown": among(is_earlier),
            "in weights": uniform(own) if self.new_items else own,
            "in context": among(is_earlier & (asked[..., None] == items[:, None])),
        }
        return {name: F.pad(shares, (0, 2 * self.items)) for name, shares in rules.items()}

    def errors(self, logprobs: Tensor, sequences: Sequences, places: Tensor) -> Tensor:
        return 1 - logprobs.gather(2, sequences.tokens[:, places + 1, None])[..., 0].exp()
