"""Does the order of the demonstrations matter?"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Unpack

import torch
from torch import Tensor
from transformer_lens import TransformerBridge

from interp_icl.checks import whole_number
from interp_icl.engine.calls import RunOptions, analysis
from interp_icl.engine.edits import Edit
from interp_icl.engine.metrics import MetricLike, correctness, resolved
from interp_icl.engine.readouts import EACH_CHANGE
from interp_icl.engine.runner import Engine
from interp_icl.methods.scoring.rescoring import metric_settings
from interp_icl.models.anatomy import describe_model, has_experts, weight_like
from interp_icl.progress import progress_bar
from interp_icl.prompts.core import Prompts, Scheme
from interp_icl.prompts.schemes import MASKS
from interp_icl.results.base import Result
from interp_icl.results.lines import Lines
from interp_icl.results.report import Report
from interp_icl.results.scores import Comparison
from interp_icl.theory.invariance.reordering import over_orders

MAX_ORDERS = 1000
_CHANGE = "largest output change"
_ROUNDING = {torch.float64: 1e-6, torch.float32: 3e-4}  # of the largest output
_ROUTED_SHARE = 0.03  # of that rounding, for a change in which tokens go through an expert together
_CHECKED_PROMPTS = 4
_CHECKED_SHOTS = 4

Schemes = Sequence[Scheme] | Scheme | None


def _versions(model: TransformerBridge, prompts: Prompts, schemes: Schemes) -> dict[str, Prompts]:
    """The same tokens under each scheme."""
    if prompts.shots.min() < 2 or prompts.shots.max() > prompts.shots.min():
        raise ValueError("Every prompt needs the same number of demonstrations, and at least 2.")
    if schemes is None:
        has_scheme = prompts.schemes or "training" in describe_model(model)
        chosen: Sequence[Scheme | None] = [None] if has_scheme else MASKS
    else:
        chosen = schemes if isinstance(schemes, Sequence) and not isinstance(schemes, str) else [schemes]
    whole_number("The number of schemes", len(chosen), 1)
    versions = [prompts.place_free().under(scheme) for scheme in chosen]
    return {version.scheme: version for version in versions}


@analysis
def order_sensitivity(
    model: TransformerBridge,
    prompts: Prompts,
    schemes: Schemes = None,
    *,
    orders: int = 6,
    metric: MetricLike = None,
    seed: int = 0,
    **options: Unpack[RunOptions],
) -> Comparison:
    """How the output changes over ``orders`` orders of the demonstrations, the given one first.

    Args:
        schemes: By default the prompts' own or a trained run's own, else causal, prefix, bag and invicl.
        metric: The score that is averaged and spread; by default accuracy, or squared error for numbers.
    """
    engine = Engine(model, **options)
    orders = whole_number("orders", orders, 2, MAX_ORDERS)
    versions = _versions(model, prompts, schemes)
    other_orders = prompts.other_orders(orders - 1, seed)
    orders = 1 + len(other_orders)
    given = None if metric is None else resolved(metric, prompts, model)
    metric = given or correctness(prompts)
    averaged = f"{metric.name}, averaged over orders"
    columns, ranges = [], []
    with progress_bar(len(versions) * len(prompts), engine.options.progress) as bar:
        for name, version in versions.items():
            compared = over_orders(engine.quiet(), version, other_orders, given, bar.update)
            measures = {
                "flip rate": compared.flip_rate,
                _CHANGE: compared.largest_change,
                metric.name: compared.scores.mean(0),
                f"spread of {metric.name}": compared.scores.std(0),
                averaged: compared.score_of_average,
            }
            if prompts.output == "number":
                del measures["flip rate"]
            columns.append(torch.stack(list(measures.values())))
            means = compared.scores.mean(1)
            ranges.append(f"{means.min():.3g} to {means.max():.3g} under {name}")
    rates = ("flip rate", metric.name, averaged) if metric.rate else ("flip rate",)
    return Comparison(
        values=torch.stack(columns, 1),
        measures=list(measures),
        conditions=list(versions),
        rates=[name for name in rates if name in measures],
        base=next(iter(versions)),
        queries=prompts.queries,
        heading="Does the order of the demonstrations matter?",
        explanation="A flip is another most likely token anywhere in the answer. Changes are in any token's "
        "log-probability, or in the prediction. A spread is one prompt's standard deviation over orders. "
        f"Averaging over the {orders} orders is the training-free baseline. The mean score of an order runs "
        f"from {'; '.join(ranges)}.",
        settings={"orders": orders, "seed": seed} | metric_settings(metric) | engine.describe(prompts),
    )


def _label_edits(prompts: Prompts, factor: float) -> list[list[Edit]]:
    """For each demonstration, an edit that scales its label's embedding."""
    labels = [f"labels[{index}]" for index in range(int(prompts.shots.min()))]
    return [[Edit("resid_pre", 0, positions=label, operation="scale", value=factor)] for label in labels]


def _label_effects(engine: Engine, prompts: Prompts, rounding: float) -> tuple[Tensor, Tensor]:
    """A label's largest effect on its own prediction, and the share of other ones that it moves [prompt]."""
    predicting = replace(prompts, scored=prompts.predicting())
    # [label, prompt, prediction]
    moved = engine.score(predicting, _label_edits(prompts, -1), EACH_CHANGE)[1:]
    if has_experts(engine.model):  # elsewhere, a token that is not reached keeps every bit
        moved = moved.where(moved > _ROUTED_SHARE * rounding, 0)
    leaks = moved.diagonal(dim1=0, dim2=2)
    interacting = moved.count_nonzero((0, 2)) - leaks.count_nonzero(1)
    shots = len(moved)
    return leaks.amax(1), (interacting / (shots * (shots - 1))).to(moved)


@analysis
def scheme_properties(
    model: TransformerBridge,
    prompts: Prompts,
    schemes: Schemes = None,
    *,
    seed: int = 0,
    **options: Unpack[RunOptions],
) -> Comparison:
    """Measure invariance, label leakage and interdependence, with ordinary forward passes.

    Each label's embedding is negated in turn, to see which demonstrations' predictions change at all.
    """
    plain: Any = options | {"fast": False}
    engine = Engine(model, **plain)
    versions = _versions(model, prompts, schemes)
    dtype = weight_like(model).dtype
    columns, verdicts = [], []
    for name, version in versions.items():
        compared = over_orders(engine, version, version.other_orders(3, seed))
        change = compared.largest_change
        rounding = _ROUNDING.get(dtype, 0) * float(compared.largest_output.max())
        leak, interacting = _label_effects(engine, version, rounding)
        columns.append(torch.stack([change, leak, interacting]))
        properties = {
            "invariant": change.max() < rounding,
            "free of leaks": not leak.any(),
            "interdependent": interacting.min() == 1,
        }
        clauses = [f"is {word}" if holds else f"is not {word}" for word, holds in properties.items()]
        verdicts.append(f"{name} {', '.join(clauses)}.")
    verdict = f"{' '.join(verdicts)} Changes under about {rounding:.0e} count as rounding."
    if dtype not in _ROUNDING:
        verdict = "Half precision hides small effects and makes others, so there is no verdict. Use float32."
    return Comparison(
        values=torch.stack(columns, 1),
        measures=[_CHANGE, "a label's effect on its own prediction", "share of pairs that interact"],
        conditions=list(versions),
        heading="Invariance, leakage and interdependence",
        verdict=f"{verdict} These properties follow from the mask and the positions, for any weights.",
        explanation="Some leaks take three layers to appear, and a token with both x and y always leaks.",
        queries=prompts.queries,
        settings={"seed": seed} | engine.describe(prompts),
    )


@analysis
def position_effects(
    model: TransformerBridge,
    prompts: Prompts,
    schemes: Schemes = None,
    *,
    metric: MetricLike = None,
    **options: Unpack[RunOptions],
) -> Lines:
    """The change in the metric from blanking the label at each place in the prompt."""
    engine = Engine(model, **options)
    metric = resolved(metric, prompts, model)
    lines = {}
    for name, version in _versions(model, prompts, schemes).items():
        scores = engine.sweep(version, _label_edits(version, 0), metric)
        lines[name] = scores[1:] - scores[0]
    return Lines.of(
        lines,
        range(1, len(scores)),
        labels=["place of the demonstration", f"change in {metric.name}"],
        heading="The effect of a demonstration's place",
        explanation="One label's embedding is set to zero. If demonstrations are drawn at random for each "
        "prompt, an invariant scheme gives a flat line, up to sampling noise.",
        base=next(iter(lines)),
        queries=prompts.queries,
        settings=metric.settings() | engine.describe(prompts),
    )


@analysis
def study_invariance(
    model: TransformerBridge,
    prompts: Prompts,
    schemes: Schemes = None,
    *,
    orders: int = 6,
    metric: MetricLike = None,
    seed: int = 0,
    **options: Unpack[RunOptions],
) -> Report:
    """Order sensitivity, the three properties and the effect of place. ``interp-icl invariance`` is this."""
    prompts.other_orders(1)  # refuses too few demonstrations
    few = prompts[:_CHECKED_PROMPTS].first(min(_CHECKED_SHOTS, int(prompts.shots.min())))
    properties = scheme_properties(model, few, schemes, seed=seed, **options)  # refuses a model early
    results: dict[str, Result] = {
        "orders": order_sensitivity(
            model, prompts, schemes, orders=orders, metric=metric, seed=seed, **options
        ),
        "properties": properties,
        "places": position_effects(model, prompts, schemes, metric=metric, **options),
    }
    return Report(f"Order invariance: {model.cfg.model_name}", results, "orders", ("orders", "properties"))
