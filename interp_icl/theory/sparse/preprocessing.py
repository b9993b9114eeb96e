"""Does the first layer turn inputs into features on which gradient descent does better? (P-probing)"""

from collections.abc import Sequence
from typing import Unpack

import torch
from transformer_lens import TransformerBridge

from interp_icl.checks import whole_number
from interp_icl.engine.calls import RunOptions, analysis
from interp_icl.engine.runner import Engine
from interp_icl.engine.sources import activations
from interp_icl.learners import linear
from interp_icl.learners.catalog import learner
from interp_icl.prompts.core import split_queries
from interp_icl.prompts.vectors import RegressionPrompts, numeric
from interp_icl.results.scores import Comparison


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
    places, queries = [("resid_pre", layer), ("resid_post", layer)], prompts.select("query")
    before, after = activations(engine, prompts, places, queries)
    [blind] = activations(engine, prompts.shuffled(seed), places[1:], queries)
    scale = linear.averaging(prompts.xs[:, :shots], prompts.ys[:, :shots])[0, :, None]
    features = {
        f"states after layer {layer}": after,
        f"states before layer {layer}": before,
        "states after it, with shuffled labels": blind,
        "the inputs x": asked.xs,
        "x times its mean of y x": asked.xs * scale,
    }
    tuning, scored = split_queries(prompts, seed)
    values = torch.empty(len(steps), len(features), len(scored), dtype=torch.float64)
    for column, found in enumerate(features.values()):
        own = found.cpu().double().reshape(*asked.ys.shape, -1)
        own = own - own[tuning].mean((0, 1))
        parts = own[:, :-1], asked.ys[:, :-1], own[:, -1:], asked.noiseless[:, -1:]
        for row, count in enumerate(steps):
            descent = learner("gradient-descent", steps=count, relative=True).tuned(
                *(part[tuning] for part in parts)
            )[0]
            xs, ys, query, target = (part[scored] for part in parts)
            values[row, column] = (descent.predict(xs, ys, query)[0] - target).square()[:, 0]
    divisor = prompts.origin.task.error_scale if prompts.origin.task else 1
    return Comparison(
        values=values / divisor,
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
