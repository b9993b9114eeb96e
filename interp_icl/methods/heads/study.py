"""The whole head-ablation job, with its controls, as one report."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, Unpack

import torch
from transformer_lens import TransformerBridge

from interp_icl.checks import whole_number
from interp_icl.engine.calls import RunOptions, analysis
from interp_icl.methods.heads import ablation
from interp_icl.methods.heads.ablator import Ablator, checked_heads
from interp_icl.methods.heads.attention import attention_patterns
from interp_icl.methods.scoring.evaluation import evaluate_controls
from interp_icl.prompts.core import Prompts
from interp_icl.results.base import Result
from interp_icl.results.heads import GroupEffects, Head, TopHeadsCurve, head_name
from interp_icl.results.report import Report
from interp_icl.results.scores import Comparison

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
    **options: Unpack[ablation.AblationOptions],
) -> Report:
    """Ablate heads, and run the controls that make the effects readable. ``interp-icl ablate`` is this.

    Args:
        top: How many of the top heads to follow up on held-out queries; 0 for none.
        estimate: Use ``estimate_heads`` in place of ``ablate_heads``.
    """
    setup = ablation.ablator(model, prompts, options)
    chosen, top = checked_heads(model, heads), whole_number("top", top, 0)
    named = ablation.checked_groups(model, groups) if groups else None
    run: Any = {key: value for key, value in options.items() if key in RunOptions.__annotations__}
    effects = (
        ablation.estimated_effects(setup, chosen, top) if estimate else ablation.exact_effects(setup, chosen)
    )
    results: dict[str, Result] = {
        "controls": evaluate_controls(model, setup.prompts, seed=setup.seed, **run),
        "heads": effects,
    }
    if top and len(prompts.queries.unique()) > 1:
        results["top_heads"] = curve = ablation.top_heads_curve(setup, effects, top, ablation.RANDOM_DRAWS)
        if prompts.shots.min() > 0 and len(curve.held_out) > 1 and isinstance(setup.positions, str):
            results["specificity"] = _specificity(setup.subset(curve.held_out), curve)
    if named:
        results["groups"] = GroupEffects(**ablation.group_effects(setup, named, ablation.RANDOM_DRAWS))
    results["attention"] = attention_patterns(model, setup.prompts, effects.top(_HEADS_SHOWN), **run)
    task = prompts.settings.get("task", "the given prompts")
    return Report(f"Head ablation: {effects.settings['model']['name']} on {task}", results, "heads")


def _specificity(setup: Ablator, curve: TopHeadsCurve) -> Comparison:
    """Do the top heads matter more when the demonstrations show the task than when they do not?"""
    singles = [[head] for head in curve.heads]
    _, with_task = setup.run(singles)
    # Another seed than the default reference's, or resampling would put back the very same values.
    _, without = replace(setup, prompts=setup.prompts.random_labels(setup.seed + 1)).run(singles)
    return Comparison(
        values=torch.stack([with_task, without, with_task - without]),
        measures=["effect", "effect with random labels", "difference"],
        conditions=[head_name(head) for head in curve.heads],
        heading="Are the top heads specific to the task?",
        explanation="Each top head alone, on the held-out queries. A head that matters as much when the "
        "labels are random is needed for the answer, but is not reading the task from the demonstrations.",
        queries=setup.prompts.queries,
        settings=setup.settings(),
    )
