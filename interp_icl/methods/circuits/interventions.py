"""Interventions by layer: MLP ablation, attention knockout and activation patching."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Unpack

import torch
from torch import Tensor
from transformer_lens import TransformerBridge

from interp_icl.checks import one_of
from interp_icl.engine.calls import RunOptions, analysis
from interp_icl.engine.edits import Edit
from interp_icl.engine.metrics import Metric, MetricLike, resolved
from interp_icl.engine.runner import Engine
from interp_icl.engine.sources import Donors
from interp_icl.methods.heads.ablator import Ablator, checked_heads, head_grid
from interp_icl.models.anatomy import uses_softmax
from interp_icl.prompts.core import POSITIONS, Prompts, Scheme, positions_name
from interp_icl.prompts.corruption import RESHUFFLED
from interp_icl.results.grids import Grid

_UNRELATED = "the same change on prompts with random labels"


def _effects(engine: Engine, prompts: Prompts, columns: Sequence[Sequence[Edit]], metric: Metric) -> Tensor:
    """Each edit alone [1, layer, column, prompt]."""
    rows = engine.sweep(prompts, [[edit] for layer in zip(*columns, strict=True) for edit in layer], metric)
    return (rows[1:] - rows[0]).unflatten(0, (1, -1, len(columns)))


def _layer_grid(
    engine: Engine, prompts: Prompts, metric: Metric, about: dict[str, Any], **fields: Any
) -> Grid:
    return Grid(
        measures=[f"change in {metric.name}"],
        rows=[str(layer) for layer in range(len(engine.model.blocks))],
        queries=prompts.queries,
        settings=about | metric.settings() | engine.describe(prompts),
        **fields,
    )


def _roles(positions: str | Sequence[str]) -> list[str]:
    roles = [positions] if isinstance(positions, str) else list(positions)
    for role in roles or [""]:
        one_of("positions", role, POSITIONS)
    return roles


@analysis
def ablate_mlps(
    model: TransformerBridge,
    prompts: Prompts,
    *,
    positions: str | Sequence[str] = ("last",),
    method: str = "mean",
    metric: MetricLike = None,
    reference: Prompts | None = None,
    scheme: Scheme | None = None,
    seed: int = 0,
    **options: Unpack[RunOptions],
) -> Grid:
    """Ablate each layer's MLP at each of the ``positions``. Other options are as for ``ablate_heads``."""
    engine, roles = Engine(model, **options), _roles(positions)
    setups = [
        Ablator.create(engine, prompts, method, role, metric, reference, scheme, seed, "mlp_out")
        for role in roles
    ]
    prompts, metric, layers = setups[0].prompts, setups[0].metric, range(len(model.blocks))
    columns = [[Edit("mlp_out", i, None, own.positions, "set", own.value) for i in layers] for own in setups]
    return _layer_grid(
        engine,
        prompts,
        metric,
        {key: setups[0].settings()[key] for key in ("method", "reference", "seed")},
        values=_effects(engine, prompts, columns, metric),
        control=_effects(engine, prompts.random_labels(seed + 1), columns, metric),
        control_name=_UNRELATED,
        columns=roles,
        names=["layer", "positions"],
        heading=f"Effect of each MLP: {method} ablation",
        explanation="The metric ablated, minus the metric intact.",
    )


@analysis
def knock_out(
    model: TransformerBridge,
    prompts: Prompts,
    pairs: Sequence[tuple[str, str]] = (("query", "labels"), ("query", "inputs")),
    *,
    metric: MetricLike = None,
    scheme: Scheme | None = None,
    seed: int = 0,
    **options: Unpack[RunOptions],
) -> Grid:
    """In each layer alone, keep tokens of one role from attending to those of another, in all heads.

    A softmax spreads the freed attention over the other keys. Linear and ReLU attention lose those terms.

    Args:
        pairs: ``(the role that attends, the role that is hidden from it)``.
    """
    engine, prompts = Engine(model, **options), prompts.under(scheme)
    metric = resolved(metric, prompts, model)
    if not pairs or any(isinstance(pair, str) or len(_roles(pair)) != 2 for pair in pairs):
        raise ValueError(f"pairs must be a list such as [('query', 'labels')], not {pairs!r}.")
    value, layers = -torch.inf if uses_softmax(model) else 0.0, range(len(model.blocks))
    columns = [[Edit("scores", i, None, asks, "set", value, keys) for i in layers] for asks, keys in pairs]
    return _layer_grid(
        engine,
        prompts,
        metric,
        {"seed": seed},
        values=_effects(engine, prompts, columns, metric),
        control=_effects(engine, prompts.random_labels(seed), columns, metric),
        control_name=_UNRELATED,
        columns=[f"{asks} to {keys}" for asks, keys in pairs],
        names=["layer", "attention"],
        heading="Attention knockout",
        explanation="The metric with that attention blocked in one layer, minus the metric intact. Other "
        "layers can make up for one, so a small effect does not show that the route is unused.",
    )


def _patched(shuffled: Prompts) -> str:
    right = shuffled.settings["labels_right"]
    return (
        f"The metric patched, minus the metric with shuffled labels, of which {right:.0%} stayed right. "
        "Shuffling can also change how common each label is, so only the excess is due to the mapping."
    )


def _control_name(unmapped: Prompts) -> str:
    right = unmapped.settings["labels_right"]
    return f"patching from other labels that carry no mapping ({right:.0%} of them are right by chance)"


@analysis
def patch_layers(
    model: TransformerBridge,
    prompts: Prompts,
    *,
    positions: str | Sequence[str] = ("labels", "query", "last"),
    metric: MetricLike = None,
    scheme: Scheme | None = None,
    seed: int = 0,
    **options: Unpack[RunOptions],
) -> Grid:
    """Run the prompts with shuffled labels, and put back the intact residual stream after one layer."""
    engine, prompts, roles = Engine(model, **options), prompts.under(scheme), _roles(positions)
    shuffled, layers, found = prompts.shuffled(seed), range(len(model.blocks)), []
    engine.check(prompts, [])
    metric, unmapped = resolved(metric, prompts, model), prompts.corrupted(RESHUFFLED, seed)
    for donors in (Donors(engine, prompts), Donors(engine, unmapped)):
        columns = [[Edit("resid_post", i, None, role, "set", donors) for i in layers] for role in roles]
        found.append(_effects(engine, shuffled, columns, metric))
    return _layer_grid(
        engine,
        prompts,
        metric,
        {"seed": seed, "labels_right": shuffled.settings["labels_right"]},
        values=found[0],
        control=found[1],
        control_name=_control_name(unmapped),
        columns=roles,
        names=["layer", "positions"],
        heading="Patching intact states into prompts with shuffled labels",
        explanation=f"{_patched(shuffled)} Patching the query after the final layer restores all of the "
        "difference: that is an identity, not a finding.",
    )


@analysis
def patch_heads(
    model: TransformerBridge,
    prompts: Prompts,
    *,
    positions: str = "last",
    metric: MetricLike = None,
    scheme: Scheme | None = None,
    seed: int = 0,
    **options: Unpack[RunOptions],
) -> Grid:
    """Run the prompts with shuffled labels, and put back one head's intact output."""
    engine, prompts, heads = Engine(model, **options), prompts.under(scheme), checked_heads(model, None)
    engine.check(prompts, [])
    shuffled, unmapped = prompts.shuffled(seed), prompts.corrupted(RESHUFFLED, seed)
    setup = Ablator.create(engine, shuffled, "resample", positions, metric, prompts, None, seed)
    values, control = (
        head_grid(model, heads, own.run([[head] for head in heads])[1])[None]
        for own in (setup, replace(setup, value=Donors(engine, unmapped)))
    )
    return _layer_grid(
        engine,
        prompts,
        setup.metric,
        {
            "positions": positions_name(positions),
            "seed": seed,
            "labels_right": shuffled.settings["labels_right"],
        },
        values=values,
        control=control,
        control_name=_control_name(unmapped),
        columns=[str(head) for head in range(values.shape[2])],
        names=["layer", "head"],
        heading="Patching intact heads into prompts with shuffled labels",
        explanation=_patched(shuffled),
    )
