"""Which attention heads do the in-context learning?"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Unpack

import torch

from interp_icl.checks import whole_number
from interp_icl.engine.gradients import first_order
from interp_icl.engine.metrics import MetricLike
from interp_icl.engine.sweep import Engine, RunOptions
from interp_icl.methods.ablator import Ablator, checked_heads, head_grid
from interp_icl.prompts.core import Positions, Prompts, Scheme, split_queries
from interp_icl.results.heads import GroupEffects, Head, HeadEffects, TopHeadsCurve, most_harmful

RANDOM_DRAWS = 5


class AblationOptions(RunOptions, total=False):
    """The keywords of ``ablate_heads``, apart from ``heads``."""

    method: str
    positions: Positions
    metric: MetricLike
    reference: Prompts | None
    scheme: Scheme | None
    seed: int


def ablator(model: Any, prompts: Prompts, options: AblationOptions) -> Ablator:
    """Set up the ablation that the keywords describe."""
    run: Any = dict(options)
    own = {
        key: run.pop(key)
        for key in options
        if key in AblationOptions.__annotations__.keys() - RunOptions.__annotations__
    }
    return Ablator.create(Engine(model, **run), prompts, **own)


def ablate_heads(
    model: Any,
    prompts: Prompts,
    *,
    method: str = "zero",
    positions: Positions = "all",
    metric: MetricLike = None,
    heads: Iterable[Head] | None = None,
    reference: Prompts | None = None,
    scheme: Scheme | None = None,
    seed: int = 0,
    **options: Unpack[RunOptions],
) -> HeadEffects:
    """Ablate each head alone, exactly. An effect is the metric ablated minus the metric intact.

    Heads that back each other up show little effect alone; ``ablate_groups`` finds those.

    Args:
        method: What replaces a head's output: ``zero``, its ``mean`` over the reference tokens of the
            same role, or its value on one reference prompt (``resample``).
        positions: ``all``, ``last``, ``query``, ``inputs``, ``labels``, or a mask [prompt, pos].
        metric: As for ``evaluate``.
        heads: ``[(layer, head), ...]``; all by default. The others are NaN in the result.
        reference: By default ``prompts.random_labels(seed)``. A head's mean over the task itself, even
            with shuffled labels, still carries the task, and would hide the heads that matter.
    """
    engine = Engine(model, **options)
    chosen = checked_heads(model, heads)
    return exact_effects(
        Ablator.create(engine, prompts, method, positions, metric, reference, scheme, seed), chosen
    )


def estimate_heads(
    model: Any,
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


def ablate_groups(
    model: Any,
    prompts: Prompts,
    groups: Mapping[str, Iterable[Head]],
    *,
    draws: int = RANDOM_DRAWS,
    **options: Unpack[AblationOptions],
) -> GroupEffects:
    """Ablate each named group of heads together, beside ``draws`` random groups of the same size."""
    setup = ablator(model, prompts, options)
    return GroupEffects(**group_effects(setup, checked_groups(model, groups), draws))


def ablate_top_heads(
    model: Any,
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
        own = setup.settings()
        for key in ("method", "positions", "metric", "reference", "model", "prompts", "edits"):
            if own.get(key) != effects.settings.get(key):
                raise ValueError(
                    f"effects= was made with {key} {effects.settings.get(key)!r}, not {own.get(key)!r}."
                )
    return top_heads_curve(setup, effects, k, draws)


def checked_groups(model: Any, groups: Mapping[str, Iterable[Head]]) -> dict[str, list[Head]]:
    if not isinstance(groups, Mapping) or not groups:
        raise ValueError("groups must be a non-empty dict of names and lists of (layer, head).")
    return {str(name): checked_heads(model, heads) for name, heads in groups.items()}


def exact_effects(setup: Ablator, heads: Sequence[Head]) -> HeadEffects:
    baseline, effects = setup.run([[head] for head in heads])
    return HeadEffects(
        values=head_grid(setup.engine.model, heads, effects), baseline=baseline, settings=setup.settings()
    )


def estimated_effects(setup: Ablator, heads: Sequence[Head], check: int) -> HeadEffects:
    layers = {layer for layer, _ in heads}
    covered = [head for head in checked_heads(setup.engine.model, None) if head[0] in layers]
    rows = first_order(setup.engine, setup.prompts, setup.edits(covered), setup.metric)
    values = head_grid(
        setup.engine.model, heads, (rows[1:] - rows[0])[[covered.index(head) for head in heads]]
    )
    top = most_harmful(values, setup.settings()["lower_is_better"])[:check]
    checked = exact_effects(setup, top).values if top else torch.full_like(values, torch.nan)
    settings = setup.settings() | {"estimate": "first order"}
    return HeadEffects(values=values, baseline=rows[0].clone(), checked=checked, settings=settings)


def group_effects(setup: Ablator, groups: dict[str, list[Head]], draws: int) -> dict[str, Any]:
    """The fields of ``GroupEffects``."""
    everyone, generator = checked_heads(setup.engine.model, None), torch.Generator().manual_seed(setup.seed)
    orders = [
        torch.randperm(len(everyone), generator=generator) for _ in range(whole_number("draws", draws, 1))
    ]
    random = [[everyone[i] for i in order[: len(heads)]] for heads in groups.values() for order in orders]
    baseline, effects = setup.run([*groups.values(), *random])
    return {
        "values": effects[: len(groups)],
        "random": effects[len(groups) :].unflatten(0, (len(groups), draws)),
        "baseline": baseline,
        "groups": {name: [list(head) for head in heads] for name, heads in groups.items()},
        "settings": setup.settings(),
    }


def top_heads_curve(setup: Ablator, effects: HeadEffects | None, k: int, draws: int) -> TopHeadsCurve:
    k = whole_number("k", k, 1)
    ranking, held_out = split_queries(setup.prompts, setup.seed)
    if effects is None:
        effects = exact_effects(setup.subset(ranking), checked_heads(setup.engine.model, None))
    else:
        effects = replace(effects, values=effects.values[..., ranking])
    top = effects.top(k)
    groups = {f"top {count}": top[:count] for count in range(1, len(top) + 1)}
    return TopHeadsCurve(**group_effects(setup.subset(held_out), groups, draws), held_out=held_out)
