"""Path patching: the effect of one head on another, through no third head."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from interp_icl.engine.edits import Edit
from interp_icl.engine.metrics import Metric
from interp_icl.engine.packing import downstream
from interp_icl.engine.placement import Reads
from interp_icl.engine.sources import Recording
from interp_icl.engine.sweep import Engine
from interp_icl.models.anatomy import head_counts
from interp_icl.prompts.core import Prompts

Head = tuple[int, int]
Path = tuple[Head, Head | None]
"""A sender, and a receiver in a later layer. None is the model's output."""


def prompts_at_once(engine: Engine, prompts: Prompts, paths: Sequence[Path]) -> int:
    """How many prompts' recordings fit in half of the memory budget."""
    layers = len({(sender, receiver[0]) for sender, receiver in paths if receiver}) + len(engine.model.blocks)
    each = layers * int(prompts.lengths.max()) * engine.planner.width * engine.planner.item
    return max(1, int(engine.planner.budget / 2 / each))


def patch_paths(
    engine: Engine, prompts: Prompts, paths: Sequence[Path], ablation: Callable[[Head], Edit], metric: Metric
) -> Tensor:
    """The metric intact in row 0, and with each path cut after it [1 + path, prompt, ...].

    One pass for each sender ablates it while every other head is held at its intact output, and notes what
    each receiver would have given. MLPs are recomputed, so they are part of a path. Then each receiver alone
    takes that output, in an otherwise ordinary pass.
    """
    if metric.needs_intact:
        raise ValueError(f"Path patching does not take the metric {metric.name}.")
    senders = list(dict.fromkeys(sender for sender, _ in paths))
    reach = downstream(prompts, prompts.select(ablation(senders[0]).positions))
    layers = [layer for layer, count in enumerate(head_counts(engine.model)) if count]
    intact, direct, noted = Recording(reach), {}, {sender: Recording(reach) for sender in senders}
    engine.read(prompts, Reads([("z", layer) for layer in layers], reach, intact.store))
    for sender in senders:
        held = [Edit("z", layer, None, reach, "set", intact) for layer in layers if layer > sender[0]]
        places = list({("z", receiver[0]) for own, receiver in paths if own == sender and receiver})
        reads = Reads(places, reach, noted[sender].store, unedited=True)
        direct[sender] = engine.run_once(prompts, [ablation(sender), *held], metric, reads)[0]
    inner = [[Edit("z", to[0], [to[1]], reach, "set", noted[sender])] for sender, to in paths if to]
    rows = iter(engine.score(prompts, inner, metric))
    return torch.stack([next(rows), *(next(rows) if to else direct[sender] for sender, to in paths)])
