"""Which attention heads do the in-context learning?"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Unpack

import torch
from transformer_lens import TransformerBridge

from interp_icl.checks import whole_number
from interp_icl.engine.calls import analysis
from interp_icl.engine.edges.pairs import require_lined_up
from interp_icl.engine.gradients import Way, first_order, steps_toward_intact
from interp_icl.engine.runner import Engine
from interp_icl.methods.heads.ablator import AblationOptions, Ablator
from interp_icl.methods.heads.naming import checked_heads, head_grid
from interp_icl.methods.references import lined_up_reference
from interp_icl.models.agreement import TOLERANCE
from interp_icl.models.anatomy import weight_like
from interp_icl.prompts.core import Prompts, split_queries
from interp_icl.results.heads import GroupEffects, Head, HeadEffects, TopHeadsCurve, most_harmful

RANDOM_DRAWS = 19
"""The fewest among which a random set is the most extreme only one time in 20."""
MAX_DRAWS = 10_000


@analysis
def ablate_heads(
    model: TransformerBridge,
    prompts: Prompts,
    *,
    heads: Iterable[Head] | None = None,
    **options: Unpack[AblationOptions],
) -> HeadEffects:
    """Ablate each head alone, exactly. An effect is the metric ablated minus the metric intact.

    Heads that back each other up show little effect alone; ``ablate_groups`` finds those.

    Args:
        heads: ``[(layer, head), ...]``; all by default. The others are NaN in the result.
        method: What replaces a head's output: its ``mean`` over the reference tokens of the same role,
            its value on one reference prompt (``resample``), or ``zero``.
        positions: A name that ``Prompts.select`` takes, such as ``last`` or ``labels``, or a mask.
        metric: As for ``evaluate``, but the default for prompts with foils or few answers is ``logit_diff``.
        reference: By default ``prompts.random_labels(seed)``. A head's mean over the task itself, even
            with shuffled labels, still carries the task, and would hide the heads that matter. Prompts
            without demonstrations are their own reference.
        smallest_effect: The size that an effect must clearly pass to be significant; by default the metric's.
    """
    return exact_effects(Ablator.of(model, prompts, **options), checked_heads(model, heads))


@analysis
def estimate_heads(
    model: TransformerBridge,
    prompts: Prompts,
    *,
    heads: Iterable[Head] | None = None,
    check: int = 10,
    steps: int | None = None,
    **options: Unpack[AblationOptions],
) -> HeadEffects:
    """Estimate ``ablate_heads`` from one backward pass (attribution patching).

    The estimate is linear, so it can miss or misjudge a head with a large effect. The ``check`` heads
    that it ranks highest are also ablated exactly, and stored in ``checked``.

    Args:
        steps: In place of the gradient at the intact run, average this many as ``score_edges`` does. A given
            reference must then line up with the prompts.
    """
    ablator = Ablator.of(model, prompts, **options)
    way = None
    if steps is not None:
        start = lined_up_reference(ablator.prompts, options.get("reference"), ablator.seed)
        require_lined_up(ablator.prompts, start)
        way = Way(start, steps_toward_intact(steps))
    return estimated_effects(ablator, checked_heads(model, heads), whole_number("check", check, 0), way)


@analysis
def ablate_groups(
    model: TransformerBridge,
    prompts: Prompts,
    groups: Mapping[str, Iterable[Head]],
    *,
    draws: int = RANDOM_DRAWS,
    **options: Unpack[AblationOptions],
) -> GroupEffects:
    """Ablate each named group of heads together, beside ``draws`` random groups of the same size."""
    ablator = Ablator.of(model, prompts, **options)
    return GroupEffects(**group_effects(ablator, checked_groups(model, groups), draws))


@analysis
def ablate_top_heads(
    model: TransformerBridge,
    prompts: Prompts,
    k: int = 10,
    *,
    effects: HeadEffects | None = None,
    draws: int = RANDOM_DRAWS,
    **options: Unpack[AblationOptions],
) -> TopHeadsCurve:
    """Ablate the top 1, 2, ..., k heads together, beside as many random heads.

    Heads are ranked on half of the queries and measured on the other half.

    Args:
        effects: The single-head effects for these prompts and settings, to save computing them again.
    """
    ablator = Ablator.of(model, prompts, **options)
    if effects is not None:
        _require_same_ablation(ablator, effects)
    return top_heads_curve(ablator, effects, k, draws)


def _require_same_ablation(ablator: Ablator, effects: HeadEffects) -> None:
    """Refuse effects of another job. Settings cannot tell two functions apart, so some are measured again."""
    if not isinstance(effects, HeadEffects):
        raise ValueError(f"effects= takes the result of ablate_heads, not a {type(effects).__name__}.")
    wanted = ablator.settings(Engine(ablator.model).describe(ablator.prompts))
    given = effects.settings
    for key in ("method", "positions", "metric", "lower_is_better", "model", "edits"):
        if wanted.get(key) != given.get(key):
            raise ValueError(f"effects= was made with {key} {given.get(key)!r}, not {wanted.get(key)!r}.")
    for key in ("prompts", "reference"):
        if any(
            (wanted[key] or {}).get(part) != (given[key] or {}).get(part) for part in ("digest", "scheme")
        ):
            raise ValueError(f"effects= was made with {key} {given[key]!r}, not {wanted[key]!r}.")
    if given.get("weights", wanted["weights"]) != wanted["weights"]:
        raise ValueError("effects= was made with other weights than this model has.")
    [top] = effects.top(1)
    again = ablator.run([[top]])
    exact = effects.values if effects.checked is None else effects.checked
    measured = torch.stack([again.baseline, again.values[0]])
    stored = torch.stack([effects.baseline, exact[top]])
    gaps = (measured - stored).nan_to_num().abs()  # an estimate's top head may have no exact effect
    rounding = 0 if ablator.metric.identity is None else 1e-5
    if gaps.mean() > TOLERANCE[weight_like(ablator.model).dtype] * measured.abs().mean() + rounding:
        raise ValueError(
            f"effects= was made with another metric function, or other hooks: measured again, its values "
            f"differ by up to {gaps.max():.2g}."
        )


def checked_groups(model: TransformerBridge, groups: Mapping[str, Iterable[Head]]) -> dict[str, list[Head]]:
    if not isinstance(groups, Mapping) or not groups:
        raise ValueError("groups must be a non-empty dict of names and lists of (layer, head).")
    return {str(name): checked_heads(model, heads) for name, heads in groups.items()}


def exact_effects(ablator: Ablator, heads: Sequence[Head]) -> HeadEffects:
    effects = ablator.run([[head] for head in heads])
    return HeadEffects(
        values=head_grid(ablator.model, heads, effects.values),
        baseline=effects.baseline,
        queries=ablator.prompts.queries,
        settings=effects.settings,
    )


def estimated_effects(
    ablator: Ablator, heads: Sequence[Head], check: int, way: Way | None = None
) -> HeadEffects:
    engine = Engine(ablator.model, **ablator.options)
    layers = {layer for layer, _ in heads}
    covered = [head for head in ablator.all_heads if head[0] in layers]
    rows = first_order(engine, ablator.prompts, ablator.edits(covered), ablator.metric, way)
    estimates = rows[1:] - rows[0]
    values = head_grid(ablator.model, heads, estimates[[covered.index(head) for head in heads]])
    top = most_harmful(values, bool(ablator.metric.lower_is_better))[:check]
    return HeadEffects(
        values=values,
        baseline=rows[0].clone(),
        checked=exact_effects(ablator, top).values if top else torch.full_like(values, torch.nan),
        queries=ablator.prompts.queries,
        settings=ablator.settings(engine.describe(ablator.prompts))
        | {"estimate": "first order"}
        | ({"steps": len(way.shares)} if way else {}),
    )


def group_effects(ablator: Ablator, groups: dict[str, list[Head]], draws: int) -> dict[str, Any]:
    """The fields of ``GroupEffects``."""
    everyone = ablator.all_heads
    generator = torch.Generator().manual_seed(ablator.seed)
    draws = whole_number("draws", draws, 1, MAX_DRAWS)
    orders = [torch.randperm(len(everyone), generator=generator) for _ in range(draws)]
    random = [[everyone[i] for i in order[: len(heads)]] for heads in groups.values() for order in orders]
    effects = ablator.run([*groups.values(), *random])
    return {
        "values": effects.values[: len(groups)],
        "random": effects.values[len(groups) :].unflatten(0, (len(groups), draws)),
        "baseline": effects.baseline,
        "queries": ablator.prompts.queries,
        "groups": {name: [list(head) for head in heads] for name, heads in groups.items()},
        "settings": effects.settings,
    }


def top_heads_curve(ablator: Ablator, effects: HeadEffects | None, k: int, draws: int) -> TopHeadsCurve:
    k = whole_number("k", k, 1)
    ranking, held_out = split_queries(ablator.prompts, ablator.seed)
    if effects is None:
        effects = exact_effects(ablator.subset(ranking), ablator.all_heads)
    else:
        effects = replace(effects, values=effects.values[..., ranking], queries=None)
    top = effects.top(k)
    groups = {f"top {count}": top[:count] for count in range(1, len(top) + 1)}
    return TopHeadsCurve(**group_effects(ablator.subset(held_out), groups, draws), held_out=held_out)
