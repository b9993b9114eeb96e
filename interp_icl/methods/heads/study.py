"""The whole head-ablation job, with its controls, as one report."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Unpack

import torch
from transformer_lens import TransformerBridge

from interp_icl.checks import whole_number
from interp_icl.engine.calls import analysis
from interp_icl.methods.heads import ablation
from interp_icl.methods.heads.ablator import AblationOptions, Ablator
from interp_icl.methods.heads.attention import attention_patterns
from interp_icl.methods.heads.naming import checked_heads
from interp_icl.methods.scoring.evaluation import evaluate_controls
from interp_icl.prompts.core import Prompts
from interp_icl.results.base import Result
from interp_icl.results.heads import GroupEffects, Head, HeadEffects, TopHeadsCurve, head_name
from interp_icl.results.report import Report
from interp_icl.results.scores import Comparison, Controls

_HEADS_SHOWN = 6


@analysis
def study_heads(
    model: TransformerBridge,
    prompts: Prompts,
    *,
    heads: Iterable[Head] | None = None,
    groups: Mapping[str, Iterable[Head]] | None = None,
    top: int = 10,
    estimate: bool = False,
    **options: Unpack[AblationOptions],
) -> Report:
    """Ablate heads, and run the controls that make the effects readable. ``interp-icl ablate`` is this.

    Args:
        top: How many of the top heads to follow up on held-out queries; 0 for none.
        estimate: Use ``estimate_heads`` in place of ``ablate_heads``.
    """
    ablator = Ablator.of(model, prompts, **options)
    prompts = ablator.prompts
    chosen = checked_heads(model, heads)
    top = whole_number("top", top, 0)
    named = ablation.checked_groups(model, groups) if groups else None
    if estimate:
        effects = ablation.estimated_effects(ablator, chosen, top)
    else:
        effects = ablation.exact_effects(ablator, chosen)
    results: dict[str, Result] = {
        "controls": controls_for(ablator, options.get("reference")),
        "heads": effects,
    }
    if top and len(prompts.queries.unique()) > 1:
        results["top_heads"] = curve = ablation.top_heads_curve(ablator, effects, top, ablation.RANDOM_DRAWS)
        if prompts.shots.min() > 0 and len(curve.held_out) > 1 and isinstance(ablator.positions, str):
            results["specificity"] = _specificity(ablator.subset(curve.held_out), curve, effects)
    if named:
        results["groups"] = GroupEffects(**ablation.group_effects(ablator, named, ablation.RANDOM_DRAWS))
    results["attention"] = attention_patterns(model, prompts, effects.top(_HEADS_SHOWN), **ablator.options)
    task = prompts.settings.get("task", "the given prompts")
    return Report(f"Head ablation: {model.cfg.model_name} on {task}", results, "heads")


def controls_for(ablator: Ablator, reference: Prompts | None) -> Controls:
    """How well the model does. Prompts that show no task stand beside a reference that pairs with them."""
    prompts = ablator.prompts
    is_contrast = reference is not None and not prompts.shots.any() and len(reference) == len(prompts)
    beside = reference if is_contrast else None
    return evaluate_controls(ablator.model, prompts, reference=beside, seed=ablator.seed, **ablator.options)


def _specificity(ablator: Ablator, curve: TopHeadsCurve, effects: HeadEffects) -> Comparison:
    """Do the top heads matter more when the demonstrations show the task than when they do not?"""
    singles = [[head] for head in curve.heads]
    if effects.estimate:
        with_task = ablator.run(singles).values
    else:
        with_task = torch.stack([effects.values[head][curve.held_out] for head in curve.heads])
    # Another seed than the default reference's, or resampling would put back the very same values.
    without = replace(ablator, prompts=ablator.prompts.random_labels(ablator.seed + 1)).run(singles)
    return Comparison(
        values=torch.stack([with_task, without.values, with_task - without.values]),
        measures=["effect", "effect with random labels", "difference"],
        conditions=[head_name(head) for head in curve.heads],
        heading="Are the top heads specific to the task?",
        explanation="Each top head alone, on the held-out queries. A head that matters as much when the "
        "labels are random is needed for the answer, but is not reading the task from the demonstrations.",
        queries=ablator.prompts.queries,
        settings=curve.settings,
    )
