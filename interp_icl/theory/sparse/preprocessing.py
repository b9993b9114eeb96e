"""Does the first layer turn inputs into features on which gradient descent does better? (P-probing)"""

from collections.abc import Sequence
from typing import Unpack

import torch
from torch import Tensor
from transformer_lens import TransformerBridge

from interp_icl.checks import whole_number
from interp_icl.engine.calls import RunOptions, analysis
from interp_icl.engine.runner import Engine
from interp_icl.learners import linear
from interp_icl.learners.catalog import learner
from interp_icl.prompts.core import split_queries
from interp_icl.prompts.vectors import Examples, RegressionPrompts, numeric
from interp_icl.results.scores import Comparison


def _errors(
    features: Tensor, asked: Examples, steps: Sequence[int], tuning: Tensor, scored: Tensor
) -> Tensor:
    """The squared error on the last query, of descent on the other queries' features [steps, prompt]."""
    features = features.cpu().double().reshape(*asked.ys.shape, -1)
    features = features - features[tuning].mean((0, 1))
    problem = features[:, :-1], asked.ys[:, :-1], features[:, -1:], asked.noiseless[:, -1:]
    practice = [part[tuning] for part in problem]
    xs, ys, query, target = (part[scored] for part in problem)
    errors = []
    for count in steps:
        descent, _ = learner("gradient-descent", steps=count, relative=True).tuned(*practice)
        errors.append((descent.predict(xs, ys, query)[0] - target).square()[:, 0])
    return torch.stack(errors)


@analysis
def p_probe(
    model: TransformerBridge,
    prompts: RegressionPrompts,
    *,
    layer: int = 0,
    steps: Sequence[int] = (4, 64),
    seed: int = 0,
    **options: Unpack[RunOptions],
) -> Comparison:
    """Within each prompt, run gradient descent on the states of all queries but one, and test on that one.

    The prompts need several queries, as from ``task.prompts(model, queries=11)``. Query tokens hold no
    label, so none can leak. Each kind of feature is centred and given its own rate, relative to a prompt's
    curvature, on half of the prompts. It is scored on the other half.
    """
    engine = Engine(model, **options)
    prompts = numeric(prompts, "P-probing")
    shots = whole_number("The number of examples", prompts.origin.shots, 2)
    asked = prompts.origin.examples.points(slice(shots, None))
    whole_number("The number of queries in each prompt (queries=)", asked.xs.shape[1], 3)
    layer = whole_number("layer", layer, 0, len(model.blocks) - 1)
    whole_number("The number of values in steps", len(steps), 1)
    places = [("resid_pre", layer), ("resid_post", layer)]
    queries = prompts.select("query")
    before, after = engine.record(prompts, places, queries)
    [shuffled] = engine.record(prompts.shuffled(seed), places[1:], queries)
    scale = linear.averaging(prompts.xs[:, :shots], prompts.ys[:, :shots])[0, :, None]
    features = {
        f"states after layer {layer}": after,
        f"states before layer {layer}": before,
        "states after it, with shuffled labels": shuffled,
        "the inputs x": asked.xs,
        "x times its mean of y x": asked.xs * scale,
    }
    tuning, scored = split_queries(prompts, seed)
    errors = [_errors(kind, asked, steps, tuning, scored) for kind in features.values()]
    divisor = prompts.origin.task.error_scale if prompts.origin.task else 1
    return Comparison(
        values=torch.stack(errors, 1) / divisor,
        measures=[f"error after {count} steps" for count in steps],
        conditions=list(features),
        base=next(iter(features)),
        queries=prompts.queries[scored],
        heading="P-probing: gradient descent on the queries' states",
        explanation=f"Error is squared, over {divisor:g}. States after the layer have seen {shots} examples "
        "that the states before it have not, so any use of them lowers the error. That alone does not show "
        "that the layer rescales features.",
        settings=engine.describe(prompts[scored]),
    )
