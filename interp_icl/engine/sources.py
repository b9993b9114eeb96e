"""The sources behind ``From``, ``Mean`` and values for each prompt, and recordings of activations."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from interp_icl.engine.batches import Batch, Reads
from interp_icl.engine.sites import Place
from interp_icl.engine.values import Lookup, Source
from interp_icl.prompts.alignment import kind_count, kinds, matching_kinds, matching_tokens, widest_first
from interp_icl.prompts.core import Prompts, Role
from interp_icl.prompts.tokens import continued_as


class Reader(NamedTuple):
    """Runs reference prompts. ``edits`` are those that it runs them under."""

    read: Callable[[Prompts, Reads], None]
    edits: Sequence[Any]


class RoleMeans(Source):
    """Each activation's mean over all reference tokens of the same role, or of the same span."""

    def __init__(self, reader: Reader, reference: Prompts, places: Sequence[Place], needed: Tensor) -> None:
        """``needed`` says which kinds of token will be asked for [kind]."""
        self.spans, self.needed = widest_first(reference), needed
        self._has_schemes = bool(reference.schemes)
        by_role, by_span = kinds(reference), kinds(reference, self.spans)
        wanted = (needed[by_role] | needed[by_span] | reference.select("last")) & reference.real
        present = torch.cat([by_role[wanted], by_span[wanted]]).unique()

        def members(roles: Tensor, spans: Tensor) -> Tensor:
            """Which tokens count toward each mean [present kind, token]."""
            return ((roles == present[:, None]) | (spans == present[:, None])).double()

        def summed(batch: Batch, _: Place, rows: Tensor) -> Tensor:
            read = batch.select(wanted)
            counted = members(kinds(batch.prompts)[read], kinds(batch.prompts, self.spans)[read])
            return torch.tensordot(counted, rows.cpu().double(), 1)

        def add(_: Batch, sums: dict[Place, Tensor]) -> None:
            for place, total in sums.items():
                blank = torch.zeros(len(needed), *total.shape[1:], dtype=torch.float64)
                self.tables.setdefault(place, blank)[present] += total.cpu() / counts[:, None, None]

        in_span = by_span != by_role
        counts = torch.cat([by_role[wanted], by_span[wanted & in_span]]).bincount()[present]
        self.tables: dict[Place, Tensor] = {}
        self.available = torch.isin(torch.arange(len(needed)), present)[None]
        self._identity = reference, reader.edits
        reader.read(reference, Reads(places, wanted, add, summed))

    @staticmethod
    def kinds_needed(reference: Prompts, prompts: Prompts | None, selected: Tensor | None) -> Tensor:
        """The kinds that stand in for some tokens of the prompts, or for any token of any prompts [kind]."""
        spans = widest_first(reference)
        every = torch.arange(kind_count(spans))
        if prompts is None:
            return every >= 0
        used = torch.cat([kinds(prompts)[selected], kinds(prompts, spans)[selected]]).unique()
        return torch.isin(every, used) | (every == Role.ANSWER)  # for a foil that is longer

    def covers(self, places: Collection[Place], needed: Tensor) -> bool:
        return set(places) <= set(self.tables) and not (needed & ~self.needed).any()

    def identity(self) -> Any:
        return self._identity

    def lookup(self, batch: Prompts, ids: Tensor, needed: Tensor, places: Collection[Place]) -> Lookup:
        if batch.schemes and not self._has_schemes:
            raise ValueError(
                f"These prompts run under the {batch.scheme} scheme, and those of an open edit's Mean do "
                "not. Give it other.under(scheme)."
            )
        return Lookup(self.tables, matching_kinds(batch, self.available, needed, self.spans))


class Pairing(NamedTuple):
    """Which of ``size`` values each prompt takes.

    In a sweep, that goes by the prompt's place. A standing edit also meets subsets and controls of the
    prompts, so there it goes by their numbering.
    """

    size: int
    by_numbering: bool

    def require(self, total: int | None) -> None:
        if self.size > 1 and total != self.size:
            run = "prompts of its own making" if total is None else f"{total} prompts"
            raise ValueError(
                f"An edit has a value for each of {self.size} prompts, but the analysis runs {run}."
            )

    def rows(self, batch: Prompts, ids: Tensor) -> Tensor:
        if self.size == 1 or not self.by_numbering:
            return ids % self.size
        self.require(batch.numbering.total if batch.numbering else None)
        assert batch.numbering is not None
        return batch.numbering.numbers


class Donors(Source):
    """The activations of one reference prompt for each prompt."""

    def __init__(self, reader: Reader, reference: Prompts, pairing: Pairing) -> None:
        self.reader, self.reference, self.pairing = reader, reference, pairing

    def identity(self) -> Any:
        return self.reference, self.reader.edits

    def lookup(self, batch: Prompts, ids: Tensor, needed: Tensor, places: Collection[Place]) -> Lookup:
        if not needed.any():
            return Lookup({}, needed.long())
        donors = self.reference[self.pairing.rows(batch, ids)].attending_as(batch)
        if (needed & batch.select("answer")).any():  # or a foil would get the states of the right answer
            donors = continued_as(donors, batch)
        match = matching_tokens(batch, donors, needed)
        wanted = torch.zeros_like(donors.scored)
        wanted[needed.nonzero()[:, 0], match[needed]] = True
        recording = Recording(wanted)
        self.reader.read(donors, Reads(sorted(places), wanted, recording.store))
        return Lookup(recording.tables, recording.slots.gather(1, match))


class EachPrompt(Source):
    """A given value for each prompt [prompt, width] or [prompt, head, width], the same at all its tokens."""

    def __init__(self, values: Tensor, pairing: Pairing) -> None:
        if values.ndim > 3:
            raise ValueError(
                f"An edit's value has at most the axes [prompt, head, width], not {values.ndim}."
            )
        self.table = values[:, None] if values.ndim == 2 else values
        self.pairing = pairing

    def identity(self) -> Any:
        return self.table

    def lookup(self, batch: Prompts, ids: Tensor, needed: Tensor, places: Collection[Place]) -> Lookup:
        slots = self.pairing.rows(batch, ids)[:, None].expand_as(needed)
        return Lookup(dict.fromkeys(places, self.table), slots)


class Recording(Source):
    """Keeps what is read at the ``wanted`` tokens, and can put it back at the same tokens.

    Attributes:
        tables: [wanted token, head, width] for each place, in the order of the prompts. With one
            token in each prompt, they can hold any summary of the prompt.
    """

    def __init__(self, wanted: Tensor) -> None:
        self.wanted = wanted
        self.slots = (wanted.flatten().cumsum(0) - 1).view_as(wanted)
        self.tables: dict[Place, Tensor] = {}

    def identity(self) -> Any:
        return self.wanted, self.tables

    def store(self, batch: Batch, read: dict[Place, Tensor]) -> None:
        slots = self.slots[batch.ids, : batch.width][batch.select(self.wanted)]
        for place, rows in read.items():
            if place not in self.tables:
                self.tables[place] = rows.new_empty(int(self.wanted.sum()), *rows.shape[1:])
            self.tables[place][slots] = rows

    def lookup(self, batch: Prompts, ids: Tensor, needed: Tensor, places: Collection[Place]) -> Lookup:
        return Lookup(self.tables, self.slots[ids, : needed.shape[1]])
