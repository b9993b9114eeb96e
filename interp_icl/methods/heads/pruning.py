"""How few heads does the model need?"""

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, Unpack

import torch
from transformer_lens import TransformerBridge

from interp_icl.checks import whole_number
from interp_icl.engine.calls import RunOptions, analysis
from interp_icl.engine.edits import Edit, editing
from interp_icl.engine.runner import Engine
from interp_icl.methods.heads import ablation
from interp_icl.methods.heads.ablation import MAX_DRAWS, RANDOM_DRAWS, AblationOptions
from interp_icl.methods.heads.ablator import Ablator, by_layer, checked_heads
from interp_icl.methods.probes.layers import probe_layers
from interp_icl.models.loading import load_model
from interp_icl.prompts.core import Prompts, split_queries
from interp_icl.results.base import Result
from interp_icl.results.heads import Head
from interp_icl.results.probes import ProbeMap
from interp_icl.results.pruning import HeadShares, Pruning
from interp_icl.results.report import Report
from interp_icl.training.loop import train
from interp_icl.training.run import Run


@analysis
def head_shares(model: TransformerBridge, prompts: Prompts, **options: Unpack[AblationOptions]) -> HeadShares:
    """Each head's share of its layer's summed ablation effects. The options are those of ``ablate_heads``."""
    effects = ablation.exact_effects(ablation.ablator(model, prompts, options), checked_heads(model, None))
    return HeadShares(values=effects.values, queries=effects.queries, settings=effects.settings)


@analysis
def without_heads(model: TransformerBridge, heads: Iterable[Head]) -> AbstractContextManager[None]:
    """Zero these heads in every analysis inside the block."""
    return editing(model, *(Edit("z", layer, own) for layer, own in by_layer(checked_heads(model, heads))))


@analysis
def keep_heads(
    model: TransformerBridge,
    prompts: Prompts,
    heads: Iterable[Head],
    *,
    draws: int = RANDOM_DRAWS,
    **options: Unpack[AblationOptions],
) -> Pruning:
    """Ablate all heads but these, beside random heads of the same layers. Choose them on other prompts."""
    setup = ablation.ablator(model, prompts, options)
    return retention(setup, checked_heads(model, heads), checked_heads(model, None), draws)


@analysis
def prune_heads(
    model: TransformerBridge,
    prompts: Prompts,
    keep: int = 1,
    *,
    layers: Iterable[int] | None = None,
    draws: int = RANDOM_DRAWS,
    **options: Unpack[AblationOptions],
) -> Pruning:
    """Keep the top ``keep`` heads of each of ``layers``, by default all layers but the first.

    Heads are ranked on half of the queries and measured on the other half. Where the first layer is not
    among ``layers``, pruning it alone is a further control. Pruning removes a head, so here ``method`` is
    ``zero`` by default.
    """
    options.setdefault("method", "zero")
    setup, everyone = ablation.ablator(model, prompts, options), checked_heads(model, None)
    last, keep = len(model.blocks) - 1, whole_number("keep", keep, 1)
    chosen = {whole_number("A layer", i, 0, last) for i in (range(1, last + 1) if layers is None else layers)}
    whole_number("The number of layers to prune", len(chosen), 1)
    ranking, held_out = split_queries(setup.prompts, setup.seed)
    measured = [head for head in everyone if head[0] in chosen | {0}]
    ranked = ablation.exact_effects(setup.subset(ranking), measured).top(len(measured))
    top = [(layer, head) for layer, own in by_layer(ranked) for head in own[:keep]]
    extra = (
        {} if 0 in chosen else {"layer 0 pruned instead": [h for h in everyone if not h[0] and h not in top]}
    )
    kept, among = ([head for head in heads if head[0] in chosen] for heads in (sorted(top), everyone))
    result = retention(setup.subset(held_out), kept, among, draws, extra)
    return replace(result, settings=result.settings | {"held_out": True})


def random_like(kept: Sequence[Head], among: Sequence[Head], generator: torch.Generator) -> list[Head]:
    """As many heads of each layer, at random."""
    counts = Counter(layer for layer, _ in kept)
    shuffled = [among[i] for i in torch.randperm(len(among), generator=generator)]
    return [(layer, head) for layer, own in by_layer(shuffled) for head in own[: counts[layer]]]


def retention(
    setup: Ablator,
    kept: list[Head],
    among: list[Head],
    draws: int,
    extra: dict[str, list[Head]] | None = None,
) -> Pruning:
    """``extra`` names further sets of heads to ablate."""
    generator = torch.Generator().manual_seed(setup.seed)
    random = [random_like(kept, among, generator) for _ in range(whole_number("draws", draws, 1, MAX_DRAWS))]
    removed = [[head for head in among if head not in keeping] for keeping in (kept, *random, [])]
    baseline, effects = setup.run([*removed, *(extra or {}).values()])
    rows = [baseline * 0, effects[0], effects[1 : 1 + draws].mean(0), *effects[1 + draws :]]
    return Pruning(
        values=baseline + torch.stack(rows),
        conditions=["all heads", "kept heads", "random heads", "no heads", *(extra or {})],
        kept=[list(head) for head in kept],
        removed=[list(head) for head in removed[0]],
        random=baseline + effects[1 : 1 + draws],
        queries=setup.prompts.queries,
        settings=setup.settings(),
    )


def fine_tune_pruned(
    run: str | os.PathLike[str],
    heads: Iterable[Sequence[int]],
    steps: int,
    out: str | os.PathLike[str],
    **options: Any,
) -> Run:
    """Continue a run for ``steps`` more, at half its rate, as a new run in which ``heads`` stay removed.

    The options are those of ``train``. A run already in ``out`` is resumed.
    """
    config = Run(run).config
    changes = {
        "pruned": sorted({*config.pruned, *map(tuple, heads)}),
        "optimizer": {"lr": config.optimizer.lr / 2},
    }
    longer = config.changed(steps=config.steps + whole_number("steps", steps, 1), **changes)
    return train(longer, out, start_from=run, resume=True, **options)


@analysis
def study_pruning(
    model: TransformerBridge,
    prompts: Prompts,
    keep: int = 1,
    *,
    layers: Iterable[int] | None = None,
    others: dict[str, Any] | None = None,
    seed: int = 0,
    **options: Unpack[RunOptions],
) -> Report:
    """Head shares, pruning, and probes for the answer in the full, pruned and randomly pruned model.

    Args:
        others: More models or runs to probe, by name, such as a fine-tuned one and one with a single head.
    """
    pruning = prune_heads(model, prompts, keep, layers=layers, seed=seed, **options)
    among = [(layer, head) for layer, head in pruning.kept + pruning.removed]
    random = random_like(pruning.heads, among, torch.Generator().manual_seed(seed))
    # The probes' own split must not meet the prompts on which the heads were ranked.
    fresh = prompts.halves(seed)[1]
    probes = {"full": probe_layers(model, fresh, seed=seed, **options)}
    for name, kept in {"pruned": pruning.heads, "randomly pruned": random}.items():
        if removed := [head for head in among if head not in kept]:
            with without_heads(model, removed):
                probes[name] = probe_layers(model, fresh, seed=seed, **options)
    for name, other in (others or {}).items():
        probes[name] = probe_layers(
            other if hasattr(other, "cfg") else load_model(other), fresh, seed=seed, **options
        )
    results: dict[str, Result] = {
        "shares": head_shares(model, prompts, method="zero", **options),
        "pruning": pruning,
        "probes": ProbeMap.of(probes, "model"),
    }
    return Report(f"Pruning {Engine(model).describe(prompts)['model']['name']}", results, "pruning")
