"""Read the states that probes are fitted to."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from interp_icl.engine.readouts import widen
from interp_icl.engine.runner import Engine
from interp_icl.methods.probes.sights import Sight
from interp_icl.results.heads import Head, head_name


def row_names(layers: int, heads: Sequence[Head] | None) -> list[str]:
    if heads is None:
        return ["embedding", *(f"layer {layer}" for layer in range(layers))]
    return ["embedding", *map(head_name, heads)]


def states_at(engine: Engine, sights: Sequence[Sight], heads: Sequence[Head] | None) -> Tensor:
    """[sight, row, prompt, width] from one pass. The sights share their prompts, and are in order."""
    prompts = sights[0].prompts
    if heads is None:
        outputs = [("resid_post", layer, 0) for layer in range(len(engine.model.blocks))]
    else:
        outputs = [("z", layer, head) for layer, head in heads]
    sources = [("resid_pre", 0, 0), *outputs]
    tokens = torch.stack([sight.token for sight in sights]).any(0)
    tables = engine.record(prompts, [(site, layer) for site, layer, _ in sources], tokens)
    rows = [widen(table[:, unit].cpu()) for table, (_, _, unit) in zip(tables, sources, strict=True)]
    width = max(row.shape[1] for row in rows)
    states = torch.stack([F.pad(row, (0, width - row.shape[1])) for row in rows])
    return states.unflatten(1, (len(prompts), len(sights))).permute(2, 0, 1, 3)
