"""Do induction heads or function-vector heads carry in-context learning?"""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Unpack

import torch
from transformer_lens import TransformerBridge

from interp_icl.checks import positive
from interp_icl.engine import metrics
from interp_icl.engine.calls import RunOptions, analysis
from interp_icl.engine.metrics import MetricLike
from interp_icl.engine.runner import Engine
from interp_icl.methods.heads.ablation import RANDOM_DRAWS, group_effects
from interp_icl.methods.heads.ablator import Ablator
from interp_icl.methods.heads.function_vectors import function_vector_scores
from interp_icl.methods.heads.naming import checked_heads
from interp_icl.methods.heads.scores import induction_shares
from interp_icl.methods.references import Method
from interp_icl.methods.scoring import long_context
from interp_icl.methods.scoring.evaluation import evaluate_controls
from interp_icl.prompts.core import Prompts
from interp_icl.results.base import Result
from interp_icl.results.head_kinds import ONLY, HeadKinds, KindEffects
from interp_icl.results.heads import Head
from interp_icl.results.report import Report

_EXCLUDED_SHARE = 0.02
_REPEATING_PROMPTS = 32


@analysis
def study_head_kinds(
    model: TransformerBridge,
    prompts: Prompts,
    *,
    texts: str | Iterable[str] | None = None,
    passages: int = 32,
    share: float = 0.05,
    method: Method = "mean",
    metric: MetricLike = None,
    reference: Prompts | None = None,
    draws: int = RANDOM_DRAWS,
    seed: int = 0,
    **options: Unpack[RunOptions],
) -> Report:
    """Rank induction and function-vector heads, and ablate each kind (Yin and Steinhardt, 2025).

    Heads are ranked on half of the tasks of ``mixed_prompts``, or on half of one task's queries. On the other
    half they are ablated at the last token, beside random heads.

    Args:
        texts: Natural text. On ``passages`` of it, the same heads are ablated at all tokens, and the effect
            on ``icl_score`` is measured. Means are then over those passages.
        share: Each kind is this share of all heads.
        method, reference: As for ``ablate_heads``.
        metric: By default the accuracy, among the tasks' labels if they are few.
    """
    engine = Engine(model, **options)
    total = len(checked_heads(model, None))
    if positive("share", share) > 0.5:
        raise ValueError(f"share must be at most 0.5, or random heads would be no control. It is {share}.")
    span = long_context.Span()
    tokens = None if texts is None else long_context.passages(model, texts, span, passages, seed)
    ranking, held_out = _split(prompts, seed)
    metric = metrics.headline(held_out) if metric is None else metric
    ablators = {
        "few_shot": Ablator.of(
            model,
            held_out,
            positions="last",
            method=method,
            metric=metric,
            reference=reference,
            seed=seed,
            **options,
        )
    }
    if tokens is not None:
        scored = long_context.scored_passages(model, tokens, span)
        ablators["icl_score"] = Ablator.of(
            model, scored, method=method, metric=long_context.ICL_SCORE, seed=seed, **options
        )
    scores = function_vector_scores(model, ranking, seed=seed, **options)
    kinds = HeadKinds(
        induction=induction_shares(engine, prompts[:_REPEATING_PROMPTS], seed)[0, 0].mean(-1),
        function_vector=scores.merit,
        count=math.ceil(share * total),
        settings={"seed": seed} | engine.describe(ranking),
    )
    excluded = math.ceil(_EXCLUDED_SHARE * total)
    results: dict[str, Result] = {
        "controls": evaluate_controls(model, held_out, seed=seed, **options),
        "function_vector": scores,
        "overlap": kinds,
    }
    for part, ablator in ablators.items():
        fields = group_effects(ablator, _groups(kinds, excluded), draws)
        fields["settings"] |= {"excluded": excluded, "ranked on": ranking.describe()}
        results[part] = KindEffects(**fields)
    return Report(f"Kinds of head in {model.cfg.model_name}", results, "few_shot")


def _split(prompts: Prompts, seed: int) -> tuple[Prompts, Prompts]:
    """The prompts that rank the heads, and those that they are ablated on."""
    mixed = prompts.origin.mixed_tasks()
    if mixed is None or len(mixed[0].unique()) < 2:
        return prompts.halves(seed)
    tasks, names = mixed
    present = tasks.unique()
    order = torch.randperm(len(present), generator=torch.Generator().manual_seed(seed))
    ranks = torch.isin(tasks, present[order[: len(present) // 2]])

    def of_tasks(chosen: torch.Tensor) -> Prompts:
        part = prompts[chosen.nonzero()[:, 0]]
        task = " + ".join(names[task] for task in tasks[chosen].unique().tolist())
        return replace(part, settings=part.settings | {"task": task})

    return of_tasks(ranks), of_tasks(~ranks)


def _groups(kinds: HeadKinds, excluded: int) -> dict[str, list[Head]]:
    rankings = kinds.rankings
    groups = {kind: heads[: kinds.count] for kind, heads in rankings.items()}
    for (kind, heads), others in zip(rankings.items(), reversed(rankings.values()), strict=True):
        groups[kind + ONLY] = [head for head in heads if head not in others[:excluded]][: kinds.count]
    return groups
