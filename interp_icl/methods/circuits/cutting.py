"""Path patching: the effect of one head on another, through no third head."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from interp_icl.engine.batches import Reads
from interp_icl.engine.edits import Edit
from interp_icl.engine.fast.packing import downstream
from interp_icl.engine.readouts import Readout
from interp_icl.engine.runner import Engine
from interp_icl.engine.sites import Place
from interp_icl.engine.sources import Recording
from interp_icl.engine.values import Lookup, Source
from interp_icl.models.anatomy import attention_layers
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
    memory = downstream(prompts, reach).sum(1) * layers * planner.width * planner.item
    return list(planner.batches(prompts, [(memory, planner.budget / 2)]))


def cut_paths(
    engine: Engine,
    prompts: Prompts,
    paths: Sequence[Path],
    ablations: Mapping[Head, Edit],
    readout: Readout,
) -> Tensor:
    """The readout intact in row 0, and with each path cut after it [1 + path, prompt, ...].

    One sweep ablates each sender while every other head is held at its intact output, and notes what each
    receiver would have given. MLPs are recomputed, so they are part of a path. Then each receiver alone
    takes that output, in an otherwise ordinary pass. The notes stay in this process, so run it alone.
    """
    senders = list(dict.fromkeys(sender for sender, _ in paths))
    reach = downstream(prompts, prompts.select(ablations[senders[0]].positions))
    layers = attention_layers(engine.model)
    intact = Recording(reach)
    engine.read(prompts, Reads([("z", layer) for layer in layers], reach, intact.store))
    inner = [(sender, receiver) for sender, receiver in paths if receiver]
    holding = {
        sender: _Holding(intact, {("z", receiver[0]) for start, receiver in inner if start == sender})
        for sender in senders
    }

    def cut_from_all(sender: Head) -> list[Edit]:
        later = [layer for layer in layers if layer > sender[0]]
        return [
            ablations[sender],
            *(Edit("z", layer, positions=reach, value=holding[sender]) for layer in later),
        ]

    baseline, *direct = engine.score(prompts, [cut_from_all(sender) for sender in senders], readout)
    scores: dict[Path, Tensor] = {(sender, None): row for sender, row in zip(senders, direct, strict=True)}
    if inner:
        received = [
            [Edit("z", layer, [head], reach, value=holding[sender].noted)] for sender, (layer, head) in inner
        ]
        scores |= dict(zip(inner, engine.score(prompts, received, readout)[1:], strict=True))
    return torch.stack([baseline, *(scores[path] for path in paths)])
