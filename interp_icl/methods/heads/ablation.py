"""Which attention heads do the in-context learning?"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Unpack

import torch
from transformer_lens import TransformerBridge

from interp_icl.checks import whole_number
from interp_icl.engine.calls import RunOptions, analysis
from interp_icl.engine.gradients import first_order
from interp_icl.engine.metrics import MetricLike
from interp_icl.engine.runner import Engine
from interp_icl.methods.heads.ablator import Ablator, checked_heads, head_grid
from interp_icl.models.agreement import TOLERANCE
from interp_icl.models.anatomy import weight_like
from interp_icl.prompts.core import Positions, Prompts, Scheme, split_queries
from interp_icl.results.heads import GroupEffects, Head, HeadEffects, TopHeadsCurve, most_harmful

RANDOM_DRAWS = 19
"""The fewest among which a random set is the most extreme only one time in 20."""
MAX_DRAWS = 10_000


class AblationOptions(RunOptions, total=False):
    """The keywords of ``ablate_heads``, apart from ``heads``."""

    method: str
    positions: Positions
    metric: MetricLike
    reference: Prompts | None
    scheme: Scheme | None
    seed: int
    smallest_effect: float | None


def ablator(model: TransformerBridge, prompts: Prompts, options: AblationOptions) -> Ablator:
    """Set up the ablation that the keywords describe."""
    run: Any = dict(options)
    own = {
        key: run.pop(key)
        for key in options
        if key in AblationOptions.__annotations__.keys() - RunOptions.__annotations__
    }
    return Ablator.create(Engine(model, **run), prompts, **own)


@analysis
def ablate_heads(
    model: TransformerBridge,
    prompts: Prompts,
    *,
    method: str = "mean",
    positions: Positions = "all",
    metric: MetricLike = None,
    heads: Iterable[Head] | None = None,
    reference: Prompts | None = None,
    scheme: Scheme | None = None,
    seed: int = 0,
    smallest_effect: float | None = None,
    **options: Unpack[RunOptions],
) -> HeadEffects:
    """Ablate each head alone, exactly. An effect is the metric ablated minus the metric intact.

    Heads that back each other up show little effect alone; ``ablate_groups`` finds those.

    Args:
        method: What replaces a head's output: its ``mean`` over the reference tokens of the same role,
            its value on one reference prompt (``resample``), or ``zero``.
        positions: ``all``, ``last``, ``query``, ``inputs``, ``labels``, or a mask [prompt, pos].
        metric: As for ``evaluate``, but the default for a task with few answers is ``logit_diff``.
        heads: ``[(layer, head), ...]``; all by default. The others are NaN in the result.
        reference: By default ``prompts.random_labels(seed)``. A head's mean over the task itself, even
            with shuffled labels, still carries the task, and would hide the heads that matter. Prompts
            without demonstrations are their own reference.
        smallest_effect: The size that an effect must clearly pass to be significant; by default the metric's.
    """
    engine = Engine(model, **options)
    chosen = checked_heads(model, heads)
    setup = Ablator.create(
        engine, prompts, method, positions, metric, reference, scheme, seed, smallest_effect=smallest_effect
    )
    return exact_effects(setup, chosen)


@analysis
def estimate_heads(
    model: TransformerBridge,
    prompts: Prompts,
    *,
    heads: Iterable[Head] | None = None,
    check: int = 10,
    **options: Unpack[AblationOptions],
) -> HeadEffects:
    """Estimate ``ablate_heads`` from one backward pass (attribution patching).

    The estimate is linear, so it can miss or misjudge a head with a large effect. The ``check`` heads
    that it ranks highest are also ablated exactly, and stored in ``checked``.
    """
    setup = ablator(model, prompts, options)
    return estimated_effects(setup, checked_heads(model, heads), whole_number("check", check, 0))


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
    setup = ablator(model, prompts, options)
    return GroupEffects(**group_effects(setup, checked_groups(model, groups), draws))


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
    setup = ablator(model, prompts, options)
    if effects is not None:
        _require_same_ablation(setup, effects)
    return top_heads_curve(setup, effects, k, draws)


def _require_same_ablation(setup: Ablator, effects: HeadEffects) -> None:
    """Refuse effects of another job. Settings cannot tell two functions apart, so some are measured again."""
    if not isinstance(effects, HeadEffects):
        raise ValueError(f"effects= takes the result of ablate_heads, not a {type(effects).__name__}.")
    own, given = setup.settings(), effects.settings
    for key in ("method", "positions", "metric", "lower_is_better", "model", "edits"):
        if own.get(key) != given.get(key):
            raise ValueError(f"effects= was made with {key} {given.get(key)!r}, not {own.get(key)!r}.")
    for key in ("prompts", "reference"):
        if any((own[key] or {}).get(part) != (given[key] or {}).get(part) for part in ("digest", "scheme")):
            raise ValueError(f"effects= was made with {key} {given[key]!r}, not {own[key]!r}.")
    if given.get("weights", own["weights"]) != own["weights"]:
        raise ValueError("effects= was made with other weights than this model has.")
    [top] = effects.top(1)
    baseline, [effect] = setup.run([[top]])
    stored = effects.values if effects.checked is None else effects.checked
    found, expected = torch.stack([baseline, effect]), torch.stack([effects.baseline, stored[top]])
    gaps = (found - expected).nan_to_num().abs()  # an estimate's top head may have no exact effect
    tolerance = TOLERANCE[weight_like(setup.engine.model).dtype]
    if gaps.mean() > tolerance * found.abs().mean() + 1e-5 * (setup.metric.identity is not None):
        raise ValueError(
            f"effects= was made with another metric function, or other hooks: measured again, its values "
            f"differ by up to {gaps.max():.2g}."
        )


def checked_groups(model: TransformerBridge, groups: Mapping[str, Iterable[Head]]) -> dict[str, list[Head]]:
    if not isinstance(groups, Mapping) or not groups:
        raise ValueError("groups must be a non-empty dict of names and lists of (layer, head).")
    return {str(name): checked_heads(model, heads) for name, heads in groups.items()}


def exact_effects(setup: Ablator, heads: Sequence[Head]) -> HeadEffects:
    baseline, effects = setup.run([[head] for head in heads])
    return HeadEffects(
        values=head_grid(setup.engine.model, heads, effects),
        baseline=baseline,
        queries=setup.prompts.queries,
        settings=setup.settings(),
    )


def estimated_effects(setup: Ablator, heads: Sequence[Head], check: int) -> HeadEffects:
    layers = {layer for layer, _ in heads}
    covered = [head for head in checked_heads(setup.engine.model, None) if head[0] in layers]
    rows = first_order(setup.engine, setup.prompts, setup.edits(covered), setup.metric)
    values = head_grid(
        setup.engine.model, heads, (rows[1:] - rows[0])[[covered.index(head) for head in heads]]
    )
    top = most_harmful(values, bool(setup.metric.lower_is_better))[:check]
    checked = exact_effects(setup, top).values if top else torch.full_like(values, torch.nan)
    settings = setup.settings() | {"estimate": "first order"}
    return HeadEffects(
        values=values,
        baseline=rows[0].clone(),
        checked=checked,
        queries=setup.prompts.queries,
        settings=settings,
    )


def group_effects(setup: Ablator, groups: dict[str, list[Head]], draws: int) -> dict[str, Any]:
    """The fields of ``GroupEffects``."""
    everyone, generator = checked_heads(setup.engine.model, None), torch.Generator().manual_seed(setup.seed)
    orders = [
        torch.randperm(len(everyone), generator=generator)
        for _ in range(whole_number("draws", draws, 1, MAX_DRAWS))
    ]
    random = [[everyone[i] for i in order[: len(heads)]] for heads in groups.values() for order in orders]
    baseline, effects = setup.run([*groups.values(), *random])
    return {
        "values": effects[: len(groups)],
        "random": effects[len(groups) :].unflatten(0, (len(groups), draws)),
        "baseline": baseline,
        "queries": setup.prompts.queries,
        "groups": {name: [list(head) for head in heads] for name, heads in groups.items()},
        "settings": setup.settings(),
    }


def top_heads_curve(setup: Ablator, effects: HeadEffects | None, k: int, draws: int) -> TopHeadsCurve:
    k = whole_number("k", k, 1)
    ranking, held_out = split_queries(setup.prompts, setup.seed)
    if effects is None:
        effects = exact_effects(setup.subset(ranking), checked_heads(setup.engine.model, None))
    else:
        effects = replace(effects, values=effects.values[..., ranking], queries=None)
    top = effects.top(k)
    groups = {f"top {count}": top[:count] for count in range(1, len(top) + 1)}
    return TopHeadsCurve(**group_effects(setup.subset(held_out), groups, draws), held_out=held_out)
