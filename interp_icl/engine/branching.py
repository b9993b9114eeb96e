"""Score several versions of the same prompts in one pass, computing the start that they share only once."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from interp_icl.engine.borrowing import has_foreign_hooks
from interp_icl.engine.fast.selfcheck import honours_masks
from interp_icl.engine.metrics import Metric, correctness
from interp_icl.engine.readouts import EACH_MISS, EACH_SQUARED_ERROR
from interp_icl.engine.runner import Engine
from interp_icl.models.anatomy import rope_switch
from interp_icl.prompts.core import Prompts

_MASK_NUMBERS = 2**26


def score_versions(engine: Engine, versions: Sequence[Prompts], metric: Metric | None = None) -> Tensor:
    """A metric of each version [version, prompt], by default their ``correctness``. Give the longest last."""
    usual = correctness(versions[0])
    metric = metric or usual
    if metric.identity != usual.identity or not _can_join(engine, versions):
        return torch.cat([engine.sweep(version, [], metric) for version in versions])
    is_numeric = versions[0].output == "number"
    joined, branch = _joined(versions)
    errors = engine.score(joined, [], EACH_SQUARED_ERROR if is_numeric else EACH_MISS)[0]
    is_real = torch.arange(errors.shape[1]) < joined.scored.sum(1, keepdim=True)
    cells = branch[joined.scored], joined.scored.nonzero()[:, 0]
    totals = errors.new_zeros(len(versions), len(joined)).index_put_(cells, errors[is_real], accumulate=True)
    if is_numeric:
        return totals / torch.stack([version.scored.sum(1) for version in versions])
    return (totals == 0).to(totals)


def _can_join(engine: Engine, versions: Sequence[Prompts]) -> bool:
    is_watched = engine.standing or not engine.options.fast or has_foreign_hooks(engine.modules)
    if is_watched or versions[0].origin.alternatives() is not None or rope_switch(engine.model) is not None:
        return False
    mask_size = len(versions[0]) * (2 * versions[-1].roles.shape[1]) ** 2
    is_causal = all(version.is_causal for version in versions)
    return is_causal and mask_size <= _MASK_NUMBERS and honours_masks(engine.model)


def _joined(versions: Sequence[Prompts]) -> tuple[Prompts, Tensor]:
    """The last version, then what each other one does not share with it; and each token's version."""
    trunk = versions[-1]
    parts = [_branch(version, trunk, number) for number, version in reversed(list(enumerate(versions)))]
    every = {name: torch.cat([part[name] for part in parts], 1) for name in parts[0]}
    order = (~every["keep"]).byte().argsort(dim=1, stable=True)[:, : int(every["keep"].sum(1).max())]
    kept = {name: tensor[torch.arange(len(trunk))[:, None], order] for name, tensor in every.items()}
    real, fork, branch = (kept.pop(name) for name in ("keep", "fork", "branch"))
    kept |= {"roles": kept["roles"] * real, "scored": kept["scored"] & real}
    index = torch.arange(order.shape[1])
    same_branch = branch[:, :, None] == branch[:, None]
    mask = (index < fork[:, :, None]) | (same_branch & (index <= index[:, None]))
    return replace(trunk, **kept, mask=mask), branch  # type: ignore[arg-type]


def _branch(version: Prompts, trunk: Prompts, number: int) -> dict[str, Tensor]:
    """A version's tokens, with where it leaves the trunk and which of its tokens come after that."""
    width = min(version.roles.shape[1], trunk.roles.shape[1])
    same = (version.inputs[:, :width] == trunk.inputs[:, :width]).reshape(len(version), width, -1).all(2)
    shared = (same & trunk.real[:, :width]).cumprod(1).sum(1)
    fork = torch.zeros_like(shared) if version is trunk else shared.minimum(version.last)
    keep = version.real & (torch.arange(version.roles.shape[1]) >= fork[:, None])
    names = "inputs", "roles", "demos", "scored", "targets", "positions"
    place = {"keep": keep, "fork": fork[:, None].expand_as(keep), "branch": torch.full(keep.shape, number)}
    return {name: getattr(version, name) for name in names} | place
