"""Path patching: the effect of one head on another, through no third head."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from interp_icl.engine.edits import Edit, Lookup, Source
from interp_icl.engine.fast.packing import downstream
from interp_icl.engine.placement import Reads
from interp_icl.engine.readouts import Readout
from interp_icl.engine.runner import Engine
from interp_icl.engine.sites import Place
from interp_icl.engine.sources import Recording
from interp_icl.models.anatomy import head_counts
from interp_icl.prompts.core import Prompts

Head = tuple[int, int]
Path = tuple[Head, Head | None]
"""A sender, and a receiver in a later layer. None is the model's output."""


class _Holding(Source):
    """Gives the intact outputs, and notes those that they replace at some places."""

    def __init__(self, intact: Recording, places: Collection[Place]) -> None:
        self.intact, self.noted = intact, Recording(intact.wanted)
        self.noted.tables = {place: intact.tables[place].clone() for place in places}

    def identity(self) -> Any:
        return self.intact

    def lookup(self, batch: Prompts, ids: Tensor, needed: Tensor, places: Collection[Place]) -> Lookup:
        return self.intact.lookup(batch, ids, needed, places)

    def replacing(self, place: Place, slots: Tensor, old: Tensor) -> None:
        if place in self.noted.tables:
            self.noted.tables[place][slots] = old[0].to(self.noted.tables[place].device)


def batches(engine: Engine, prompts: Prompts, paths: Sequence[Path], reach: Tensor) -> list[Tensor]:
    """Sets of prompts whose recordings, at the tokens ``reach``, fit in half of the memory budget."""
    layers = len({(sender, receiver[0]) for sender, receiver in paths if receiver}) + len(engine.model.blocks)
    planner = engine.planner
    each = downstream(prompts, reach).sum(1) * layers * planner.width * planner.item
    return list(planner.batches(prompts, [(each, planner.budget / 2)]))


def patch_paths(
    engine: Engine,
    prompts: Prompts,
    paths: Sequence[Path],
    ablation: Callable[[Head], Edit],
    readout: Readout,
) -> Tensor:
    """The readout intact in row 0, and with each path cut after it [1 + path, prompt, ...].

    One sweep ablates each sender while every other head is held at its intact output, and notes what each
    receiver would have given. MLPs are recomputed, so they are part of a path. Then each receiver alone
    takes that output, in an otherwise ordinary pass. The notes stay in this process, so run it alone.
    """
    senders = list(dict.fromkeys(sender for sender, _ in paths))
    reach = downstream(prompts, prompts.select(ablation(senders[0]).positions))
    layers, intact = (
        [layer for layer, count in enumerate(head_counts(engine.model)) if count],
        Recording(reach),
    )
    engine.read(prompts, Reads([("z", layer) for layer in layers], reach, intact.store))
    holding = {
        sender: _Holding(intact, {("z", to[0]) for own, to in paths if own == sender and to})
        for sender in senders
    }
    held = [
        [
            ablation(sender),
            *(Edit("z", layer, None, reach, "set", own) for layer in layers if layer > sender[0]),
        ]
        for sender, own in holding.items()
    ]
    first = engine.score(prompts, held, readout)
    direct = dict(zip(senders, first[1:], strict=True))
    inner = [[Edit("z", to[0], [to[1]], reach, "set", holding[sender].noted)] for sender, to in paths if to]
    rows = iter(engine.score(prompts, inner, readout)[1:] if inner else ())
    return torch.stack([first[0], *(next(rows) if to else direct[sender] for sender, to in paths)])
