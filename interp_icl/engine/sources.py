"""Values taken from reference prompts, for mean ablation, resampling and patching."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from interp_icl.checks import check_result_size
from interp_icl.engine.edits import Lookup, Source
from interp_icl.engine.placement import Batch, Reads
from interp_icl.engine.runner import Engine
from interp_icl.engine.sites import Place
from interp_icl.prompts.alignment import KINDS, kinds, matching_kinds, matching_tokens
from interp_icl.prompts.core import Prompts


class RoleMeans(Source):
    """Each activation's mean over all reference tokens of the same role."""

    def __init__(self, engine: Engine, reference: Prompts, places: Sequence[Place], needed: Tensor) -> None:
        """``needed`` lists the kinds of token whose means will be asked for."""
        kind = kinds(reference)
        wanted = (torch.isin(kind, needed) | reference.select("last")) & reference.real
        present, counts = kind[wanted].unique(return_counts=True)
        sums: dict[Place, Tensor] = {}

        def summed(batch: Batch, _: Place, rows: Tensor) -> Tensor:
            own = torch.searchsorted(present, kinds(batch.prompts)[batch.select(wanted)])
            total = torch.zeros(len(present), *rows.shape[1:], dtype=torch.float64)
            return total.index_add_(0, own, rows.cpu().double())

        def add(_: Batch, found: dict[Place, Tensor]) -> None:
            for place, own in found.items():
                total = sums.setdefault(place, torch.zeros(KINDS, *own.shape[1:], dtype=torch.float64))
                total[present] += own.cpu() / counts[:, None, None]

        engine.read(reference, Reads(places, wanted, add, summed))
        self.available, self.tables = torch.isin(torch.arange(KINDS), present)[None], sums
        self._identity = reference, wanted, engine.standing

    def identity(self) -> Any:
        return self._identity

    def lookup(self, batch: Prompts, ids: Tensor, needed: Tensor, places: Collection[Place]) -> Lookup:
        return Lookup(self.tables, matching_kinds(batch, self.available, needed))


class Donors(Source):
    """The activations of one reference prompt: prompt ``i`` takes them from ``reference[i % len]``."""

    def __init__(self, engine: Engine, reference: Prompts) -> None:
        self.engine, self.reference = engine.quiet(), reference

    def identity(self) -> Any:
        return self.reference, self.engine.standing

    def lookup(self, batch: Prompts, ids: Tensor, needed: Tensor, places: Collection[Place]) -> Lookup:
        donors = self.reference[ids % len(self.reference)]
        match = matching_tokens(batch, donors, needed)
        wanted = torch.zeros_like(donors.scored)
        wanted[needed.nonzero()[:, 0], match[needed]] = True
        recording = Recording(wanted)
        self.engine.read(donors, Reads(list(places), wanted, recording.store))
        return Lookup(recording.tables, recording.slots.gather(1, match))


class Recording(Source):
    """Keeps what is read at the ``wanted`` tokens, and can put it back at the same tokens.

    Attributes:
        tables: [wanted token, head, width] for each place, in the order of the prompts. With one
            token in each prompt, they can hold any summary of the prompt.
    """

    def __init__(self, wanted: Tensor) -> None:
        self.wanted, self.slots = wanted, (wanted.flatten().cumsum(0) - 1).view_as(wanted)
        self.tables: dict[Place, Tensor] = {}

    def identity(self) -> Any:
        return self.wanted, self.tables

    def store(self, batch: Batch, found: dict[Place, Tensor]) -> None:
        own = self.slots[batch.ids, : batch.width][batch.select(self.wanted)]
        for place, rows in found.items():
            if place not in self.tables:
                self.tables[place] = rows.new_empty(int(self.wanted.sum()), *rows.shape[1:])
            self.tables[place][own] = rows

    def lookup(self, batch: Prompts, ids: Tensor, needed: Tensor, places: Collection[Place]) -> Lookup:
        return Lookup(self.tables, self.slots[ids, : needed.shape[1]])


def activations(engine: Engine, prompts: Prompts, places: Sequence[Place], wanted: Tensor) -> list[Tensor]:
    """For each place, [wanted token, head, width] from one pass."""
    check_result_size(int(wanted.sum()) * len(places) * engine.planner.width)
    recording = Recording(wanted)
    engine.read(prompts, Reads(places, wanted, recording.store))
    return [recording.tables[place] for place in places]
