"""Does a model whose later layers keep one head each still hold the answer, and can it be trained back?"""

import os
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, Unpack

import torch
from transformer_lens import TransformerBridge

from interp_icl.checks import whole_number
from interp_icl.engine.calls import RunOptions, analysis
from interp_icl.engine.metrics import MetricLike
from interp_icl.methods.heads.pruning import head_shares, prune_heads, random_like, without_heads
from interp_icl.methods.probes.layers import probe_layers
from interp_icl.models.loading import load_model
from interp_icl.prompts.core import Prompts
from interp_icl.results.base import Result
from interp_icl.results.probes import ProbeMap
from interp_icl.results.report import Report
from interp_icl.training.loop import train
from interp_icl.training.run import Run


@analysis
def fine_tune_pruned(
    run: str | os.PathLike[str],
    heads: Iterable[Sequence[int]],
    steps: int,
    out: str | os.PathLike[str],
    *,
    device: str = "cpu",
    progress: bool = True,
) -> Run:
    """Continue a run for ``steps`` more, at half its rate, as a new run in which ``heads`` stay removed.

    A run already in ``out`` is resumed.
    """
    config = Run(run).config
    changes = {
        "pruned": sorted({*config.pruned, *map(tuple, heads)}),
        "optimizer": {"lr": config.optimizer.lr / 2},
    }
    longer = config.changed(steps=config.steps + whole_number("steps", steps, 1), **changes)
    return train(longer, out, start_from=run, resume=True, device=device, progress=progress)


@analysis
def study_pruning(
    model: TransformerBridge,
    prompts: Prompts,
    keep: int = 1,
    *,
    layers: Iterable[int] | None = None,
    others: dict[str, Any] | None = None,
    metric: MetricLike = None,
    seed: int = 0,
    **options: Unpack[RunOptions],
) -> Report:
    """Head shares, pruning, and probes for the answer in the full, pruned and randomly pruned model.

    Args:
        others: More models or runs to probe, by name, such as a fine-tuned one and one with a single head.
    """
    pruning = prune_heads(model, prompts, keep, layers=layers, metric=metric, seed=seed, **options)
    among = [(layer, head) for layer, head in pruning.kept + pruning.removed]
    random = random_like(pruning.heads, among, torch.Generator().manual_seed(seed))
    # The probes' own split must not meet the prompts on which the heads were ranked.
    probe = partial(probe_layers, prompts=prompts.halves(seed)[1], seed=seed, **options)
    probes = {"full": probe(model)}
    for name, kept in {"pruned": pruning.heads, "randomly pruned": random}.items():
        if removed := [head for head in among if head not in kept]:
            with without_heads(model, removed):
                probes[name] = probe(model)
    for name, other in (others or {}).items():
        probes[name] = probe(other if isinstance(other, TransformerBridge) else load_model(other))
    results: dict[str, Result] = {
        "shares": head_shares(model, prompts, method="zero", metric=metric, **options),
        "pruning": pruning,
        "probes": ProbeMap.of(probes, "model"),
    }
    return Report(f"Pruning {model.cfg.model_name}", results, "pruning")
