"""Score several versions of the same prompts in one pass, computing the start that they share only once."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from interp_icl.engine.borrowing import has_foreign_hooks
from interp_icl.engine.fast.selfcheck import honours_masks
from interp_icl.engine.metrics import correctness
from interp_icl.engine.readouts import EACH_MISS, EACH_SQUARED_ERROR
from interp_icl.engine.runner import Engine
from interp_icl.models.anatomy import rope_switch
from interp_icl.prompts.core import Prompts

_MASK_NUMBERS = 2**26


def score_versions(engine: Engine, versions: Sequence[Prompts]) -> Tensor:
    """Accuracy, or squared error, of each version [version, prompt]. Give the longest one last."""
    numbers, width = versions[0].output == "number", 2 * versions[-1].roles.shape[1]
    watched = engine.standing or not engine.options.fast or has_foreign_hooks(engine.modules)
    several = versions[0].origin.alternatives() is not None or rope_switch(engine.model) is not None
    apart = watched or several or not all(own.is_causal for own in versions)
    if apart or len(versions[0]) * width**2 > _MASK_NUMBERS or not honours_masks(engine.model):
        return torch.cat([engine.sweep(own, [], correctness(own)) for own in versions])
    joined, branch = _joined(versions)
    each = engine.score(joined, [], EACH_SQUARED_ERROR if numbers else EACH_MISS)[0]
    counts = joined.scored.sum(1, keepdim=True)
    cells = branch[joined.scored], joined.scored.nonzero()[:, 0]
    totals = each.new_zeros(len(versions), len(joined))
    totals.index_put_(cells, each[torch.arange(each.shape[1]) < counts], accumulate=True)
    return (
        totals / torch.stack([own.scored.sum(1) for own in versions]) if numbers else (totals == 0).to(totals)
    )


def _joined(versions: Sequence[Prompts]) -> tuple[Prompts, Tensor]:
    """The last version, then what each other one does not share with it; and each token's version."""
    trunk, parts = versions[-1], []
    for number, own in reversed(list(enumerate(versions))):
        width = min(own.roles.shape[1], trunk.roles.shape[1])
        same = (own.inputs[:, :width] == trunk.inputs[:, :width]).reshape(len(own), width, -1).all(2)
        fork = (
            (same & trunk.real[:, :width]).cumprod(1).sum(1).minimum(own.last * (own is not trunk))[:, None]
        )
        tokens = {
            name: getattr(own, name)
            for name in ("inputs", "roles", "demos", "scored", "targets", "positions")
        }
        keep = own.real & (torch.arange(own.roles.shape[1]) >= fork)
        parts.append(
            tokens | {"keep": keep, "fork": fork.expand_as(keep), "branch": torch.full(keep.shape, number)}
        )
    every = {name: torch.cat([part[name] for part in parts], 1) for name in parts[0]}
    order = (~every["keep"]).byte().argsort(dim=1, stable=True)[:, : int(every["keep"].sum(1).max())]
    kept = {name: tensor[torch.arange(len(trunk))[:, None], order] for name, tensor in every.items()}
    real, fork, branch = (kept.pop(name) for name in ("keep", "fork", "branch"))
    kept |= {"roles": kept["roles"] * real, "scored": kept["scored"] & real}
    index, own_branch = torch.arange(order.shape[1]), branch[:, :, None] == branch[:, None]
    mask = (index < fork[:, :, None]) | (own_branch & (index <= index[:, None]))
    return replace(trunk, **kept, mask=mask), branch  # type: ignore[arg-type]
