"""Learnt embeddings for the query's template tokens."""

from collections.abc import Collection, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from interp_icl.engine.edits import Edit
from interp_icl.engine.gradients import Slopes, backward
from interp_icl.engine.jobs.dispatch import Found
from interp_icl.engine.metrics import fit
from interp_icl.engine.readouts import LOGPROB
from interp_icl.engine.runner import Engine
from interp_icl.engine.sites import Place
from interp_icl.engine.values import Lookup, Source
from interp_icl.prompts.core import Prompts, Role

EMBEDDING: Place = ("resid_pre", 0)
_BATCH = 32
_RATE = 0.1  # of the embeddings' own size


def _slots(prompts: Prompts) -> Tensor:
    """Number the last token 1, and the query's template tokens back from there. The rest are 0."""
    soft = (prompts.roles == Role.QUERY_TEMPLATE) | prompts.select("last")
    return soft.flip(1).cumsum(1).flip(1) * soft


class SoftTokens(Source):
    """Offsets [slot, width] for the embeddings of those tokens."""

    def __init__(self, offsets: Tensor) -> None:
        self.table = F.pad(offsets, (0, 0, 1, 0))[:, None]

    def identity(self) -> Any:
        return self.table

    def lookup(self, batch: Prompts, ids: Tensor, needed: Tensor, places: Collection[Place]) -> Lookup:
        slots = _slots(batch)
        return Lookup({EMBEDDING: self.table}, slots.where(slots < len(self.table), 0))

    def edit(self) -> Edit:
        return Edit(*EMBEDDING, positions="query", operation="add", value=self)


def learn_soft_tokens(engine: Engine, prompts: Prompts, seed: int) -> Iterator[Tensor]:
    """Improve the prompts' fit with Adam, and yield the offsets after each step."""
    [embedded] = engine.record(prompts, [EMBEDDING], _slots(prompts) > 0)
    metric = fit(prompts)
    readout = metric.readout(prompts) or LOGPROB  # of several right answers, the first is learnt
    offsets = torch.zeros(int(_slots(prompts).max()), embedded.shape[2])
    adam = torch.optim.Adam(
        [offsets], _RATE * float(embedded.float().std()), maximize=not metric.lower_is_better
    )
    generator = torch.Generator().manual_seed(seed)

    def by_slot(slopes: Slopes) -> Found:
        members = F.one_hot(_slots(slopes.batch.prompts), len(offsets) + 1)[..., 1:]
        return Found((members.to(offsets).mT @ slopes.gradients[EMBEDDING].to(offsets))[None])

    while True:
        some = prompts[torch.randperm(len(prompts), generator=generator)[:_BATCH]]
        edited = engine.quiet(SoftTokens(offsets).edit())
        offsets.grad = backward(edited, some, [EMBEDDING], readout, by_slot)[0].mean(0)
        adam.step()
        yield offsets.clone()
