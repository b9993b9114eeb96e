"""Some prompts of a job, and what is to be read from them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from interp_icl.engine.edits import Edit
from interp_icl.engine.sites import Place
from interp_icl.engine.values import Lookup, Source
from interp_icl.prompts.core import Positions, Prompts


class Batch:
    """Some prompts of a job. A *token* is numbered ``prompt * width + position`` within the batch."""

    def __init__(self, prompts: Prompts, ids: Tensor) -> None:
        self.ids, self.prompts = ids, prompts[ids]
        self.width = self.prompts.roles.shape[1]
        self.most_scored = prompts.most_scored
        self._selections: dict[Any, Tensor] = {}

    def select(self, positions: Positions) -> Tensor:
        """The mask [prompt, pos] for a role, or for a mask over all of the job's prompts."""
        if positions not in self._selections:
            in_batch = positions.cpu()[self.ids, : self.width] if isinstance(positions, Tensor) else positions
            self._selections[positions] = self.prompts.select(in_batch)
        return self._selections[positions]

    def keys(self, edit: Edit) -> Tensor:
        """The keys that an edit of scores or pattern touches [prompt, pos]."""
        return self.select("all" if edit.keys is None else edit.keys)

    def union(self, edits: Collection[Edit]) -> Tensor:
        """The tokens that any of the edits touches [prompt, pos]."""
        touched = torch.zeros_like(self.prompts.scored)
        for positions in {id(edit.positions): edit.positions for edit in edits}.values():
            touched |= self.select(positions)
        return touched

    def lookups(self, edits: Collection[Edit]) -> dict[Source, Lookup]:
        """Fetch the values that these edits take from sources."""
        users: dict[Source, list[Edit]] = defaultdict(list)
        for edit in edits:
            if isinstance(edit.value, Source):
                users[edit.value].append(edit)
        return {
            source: source.lookup(self.prompts, self.ids, self.union(using), {edit.place for edit in using})
            for source, using in users.items()
        }


@dataclass(frozen=True)
class Reads:
    """Activations to keep from the run without variants.

    Attributes:
        receive: Called for each batch, in every process, with [selected token, head, width] for each place.
        summarise: Shrinks each of those first, as soon as it is read and in the process that read it.
            It gets a pattern a few heads at a time, and keeps them on axis 1.
        watch: Gets each layer's ``Attending``. What it names is received as a site of that layer.
        attention: Gets each layer's ``Attending``, and gives the outputs of its heads.
        about: Any settings of these functions, on which all processes must agree.
        heads: For each layer, the heads whose pattern is read; by default all.
    """

    places: Sequence[Place]
    positions: Positions
    receive: Callable[[Batch, dict[Place, Tensor]], None]
    summarise: Callable[[Batch, Place, Tensor], Tensor] | None = None
    watch: Callable[[Any], dict[str, Tensor]] | None = None
    attention: Callable[[Any], Tensor] | None = None
    about: Any = None
    heads: dict[int, list[int]] | None = None

    @property
    def takes_attention_apart(self) -> bool:
        return bool(self.watch or self.attention)
