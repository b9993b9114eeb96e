"""Does the order of the demonstrations matter?"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Unpack

import torch
from torch import Tensor
from transformer_lens import TransformerBridge

from interp_icl.checks import whole_number
from interp_icl.engine.calls import RunOptions, analysis
from interp_icl.engine.edits import Edit
from interp_icl.engine.metrics import correctness, resolved
from interp_icl.engine.readouts import (
    ACCURACY,
    EACH_CHANGE,
    EACH_OUTPUT,
    LARGEST_OUTPUT,
    SQUARED_ERROR,
    rescored,
)
from interp_icl.engine.runner import Engine
from interp_icl.models.anatomy import describe_model, has_experts, weight_like
from interp_icl.progress import progress_bar
from interp_icl.prompts.core import Prompts, Scheme
from interp_icl.prompts.schemes import MASKS
from interp_icl.results.base import Result
from interp_icl.results.lines import Lines
from interp_icl.results.report import Report
from interp_icl.results.scores import Comparison

CHANGE = "largest output change"
_ROUNDING = {torch.float64: 1e-6, torch.float32: 3e-4}  # of the largest output
_RATES = "flip rate", "accuracy", "accuracy, averaged over orders"
_ROUTED_SHARE = 0.03  # of that rounding, for a change in which tokens go through an expert together
_COPIES = 10  # of the outputs, while orders are compared
MAX_ORDERS = 1000
_CHECKED_PROMPTS, _CHECKED_SHOTS = 4, 4


def _versions(
    model: TransformerBridge, prompts: Prompts, schemes: Sequence[Scheme] | Scheme | None
) -> dict[str, Prompts]:
    """The same tokens under each scheme."""
    if prompts.shots.min() < 2 or prompts.shots.max() > prompts.shots.min():
        raise ValueError("Every prompt needs the same number of demonstrations, and at least 2.")
    if schemes is None:
        own = prompts.schemes or "training" in describe_model(model)
        chosen: Sequence[Scheme | None] = [None] if own else MASKS
    else:
        chosen = schemes if isinstance(schemes, Sequence) and not isinstance(schemes, str) else [schemes]
    whole_number("The number of schemes", len(chosen), 1)
    versions = [prompts.place_free().under(scheme) for scheme in chosen]
    return {own.scheme: own for own in versions}


def _orders(engine: Engine, prompts: Prompts, others: list[list[int]]) -> tuple[dict[str, Tensor], Tensor]:
    """Each measure [prompt], and the score in each order [order, prompt]."""
    numbers, metric = prompts.output == "number", correctness(prompts)
    score = partial(rescored, SQUARED_ERROR if numbers else ACCURACY, prompts)

    def outputs_of(own: Prompts) -> Tensor:
        found = engine.score(own, [], EACH_OUTPUT)[0]
        return found if numbers else found.log_softmax(2)

    first = outputs_of(prompts)
    total, scores, changes, flips = first.clone() if numbers else first.exp(), [score(first)], [], []
    for order in others:
        outputs = outputs_of(prompts.reordered(order))
        total += outputs if numbers else outputs.exp()
        scores.append(score(outputs))
        changes.append((outputs - first).abs().amax((1, 2)))
        flips.append((outputs.argmax(2) != first.argmax(2)).any(1).to(outputs))
    name, each = metric.name, torch.stack(scores)
    measures = {} if numbers else {"flip rate": torch.stack(flips).mean(0)}
    measures |= {CHANGE: torch.stack(changes).amax(0), name: each.mean(0), f"spread of {name}": each.std(0)}
    return measures | {f"{name}, averaged over orders": score(total / len(each))}, each


@analysis
def order_sensitivity(
    model: TransformerBridge,
    prompts: Prompts,
    schemes: Sequence[Scheme] | Scheme | None = None,
    *,
    orders: int = 6,
    seed: int = 0,
    **options: Unpack[RunOptions],
) -> Comparison:
    """How the output changes over ``orders`` orders of the demonstrations, the given one first.

    Args:
        schemes: By default the prompts' own or a trained run's own, else causal, prefix, bag and invicl.
    """
    engine, orders = Engine(model, **options), whole_number("orders", orders, 2, MAX_ORDERS)
    versions, columns, ranges = _versions(model, prompts, schemes), [], []
    others = prompts.other_orders(orders - 1, seed)
    orders = len(others) + 1
    with progress_bar(len(versions) * len(prompts), engine.options.progress) as bar:
        for name, own in versions.items():
            parts = []
            for ids in engine.planner.holding_outputs(own, _COPIES):
                parts.append(_orders(engine.quiet(), own[ids], others))
                bar.update(len(ids))
            columns.append(torch.cat([torch.stack(list(measures.values())) for measures, _ in parts], 1))
            means = torch.cat([each for _, each in parts], 1).mean(1)
            ranges.append(f"{means.min():.3g} to {means.max():.3g} under {name}")
    return Comparison(
        values=torch.stack(columns, 1),
        measures=list(parts[0][0]),
        conditions=list(versions),
        rates=[] if prompts.output == "number" else list(_RATES),
        base=next(iter(versions)),
        queries=prompts.queries,
        heading="Does the order of the demonstrations matter?",
        explanation="A flip is another most likely token anywhere in the answer. Changes are in any token's "
        "log-probability, or in the prediction. A spread is one prompt's standard deviation over orders. "
        f"Averaging over the {orders} orders is the training-free baseline. The mean score of an order runs "
        f"from {'; '.join(ranges)}.",
        settings={"orders": orders, "seed": seed} | engine.describe(prompts),
    )


def _label_edits(prompts: Prompts, factor: float) -> list[list[Edit]]:
    labels, shots = prompts.select("labels"), int(prompts.shots.min())
    return [
        [Edit("resid_pre", 0, None, labels & (prompts.demos == i), "scale", factor)] for i in range(shots)
    ]


@analysis
def scheme_properties(
    model: TransformerBridge,
    prompts: Prompts,
    schemes: Sequence[Scheme] | Scheme | None = None,
    *,
    seed: int = 0,
    **options: Unpack[RunOptions],
) -> Comparison:
    """Measure invariance, label leakage and interdependence, with ordinary forward passes.

    Each label's embedding is negated in turn, to see which demonstrations' predictions change at all.
    """
    plain: Any = options | {"fast": False}
    engine, columns, verdicts = Engine(model, **plain), [], []
    versions = _versions(model, prompts, schemes)
    for name, own in versions.items():
        others, batches = own.other_orders(3, seed), engine.planner.holding_outputs(own, _COPIES)
        order = torch.cat([_orders(engine, own[ids], others)[0][CHANGE] for ids in batches])
        noise = _ROUNDING.get(weight_like(model).dtype, 0) * float(
            engine.score(own, [], LARGEST_OUTPUT).max()
        )
        moved = engine.score(replace(own, scored=own.predicting()), _label_edits(own, -1), EACH_CHANGE)[1:]
        if has_experts(model):  # elsewhere, a token that is not reached keeps every bit
            moved = moved.where(moved > _ROUTED_SHARE * noise, 0)
        itself, shots = moved.diagonal(dim1=0, dim2=2), len(moved)
        share = ((moved > 0).sum((0, 2)) - (itself > 0).sum(1)) / (shots * (shots - 1))
        columns.append(torch.stack([order, itself.amax(1), share.to(order)]))
        holds = {
            "invariant": order.max() < noise,
            "free of leaks": not itself.any(),
            "interdependent": share.min() == 1,
        }
        verdicts.append(
            f"{name} is {', is '.join(word if true else f'not {word}' for word, true in holds.items())}."
        )
    verdict = f"{' '.join(verdicts)} Changes under about {noise:.0e} count as rounding."
    if weight_like(model).dtype not in _ROUNDING:
        verdict = "Half precision hides small effects and makes others, so there is no verdict. Use float32."
    return Comparison(
        values=torch.stack(columns, 1),
        measures=[CHANGE, "a label's effect on its own prediction", "share of pairs that interact"],
        conditions=list(versions),
        heading="Invariance, leakage and interdependence",
        explanation=f"{verdict} These properties follow from the mask and the positions, for any weights. "
        "Some leaks take three layers to appear, and a token that holds both x and y always leaks.",
        queries=prompts.queries,
        settings={"seed": seed} | engine.describe(prompts),
    )


@analysis
def position_effects(
    model: TransformerBridge,
    prompts: Prompts,
    schemes: Sequence[Scheme] | Scheme | None = None,
    **options: Unpack[RunOptions],
) -> Lines:
    """The change in the default metric from blanking the label at each place in the prompt."""
    engine, lines, metric = Engine(model, **options), {}, resolved(None, prompts, model)
    for name, own in _versions(model, prompts, schemes).items():
        rows = engine.sweep(own, _label_edits(own, 0), metric)
        lines[name] = rows[1:] - rows[0]
    return Lines.of(
        lines,
        range(1, len(rows)),
        labels=["place of the demonstration", f"change in {metric.name}"],
        heading="The effect of a demonstration's place",
        explanation="One label's embedding is set to zero. If demonstrations are drawn at random for each "
        "prompt, an invariant scheme gives a flat line, up to sampling noise.",
        base=next(iter(lines)),
        queries=prompts.queries,
        settings=engine.describe(prompts),
    )


@analysis
def study_invariance(
    model: TransformerBridge,
    prompts: Prompts,
    schemes: Sequence[Scheme] | Scheme | None = None,
    *,
    orders: int = 6,
    seed: int = 0,
    **options: Unpack[RunOptions],
) -> Report:
    """Order sensitivity, the three properties and the effect of place. ``interp-icl invariance`` is this."""
    prompts.other_orders(1)  # refuses too few demonstrations
    few = prompts[:_CHECKED_PROMPTS].first(min(_CHECKED_SHOTS, int(prompts.shots.min())))
    properties = scheme_properties(model, few, schemes, seed=seed, **options)  # refuses a model early
    results: dict[str, Result] = {
        "orders": order_sensitivity(model, prompts, schemes, orders=orders, seed=seed, **options),
        "properties": properties,
        "places": position_effects(model, prompts, schemes, **options),
    }
    return Report(f"Order invariance: {model.cfg.model_name}", results, "orders")
