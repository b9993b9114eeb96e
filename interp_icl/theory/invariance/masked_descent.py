"""Does the linear-attention construction still descend under other masks?"""

from dataclasses import replace

import torch

from interp_icl.checks import positive
from interp_icl.engine.calls import analysis
from interp_icl.learners.catalog import learner
from interp_icl.methods.probes.layers import hidden_states
from interp_icl.methods.scoring.regression import problem
from interp_icl.models.anatomy import describe_model
from interp_icl.prompts.core import Prompts
from interp_icl.prompts.schemes import MASKS
from interp_icl.results.lines import Lines
from interp_icl.tasks.regression import RegressionTask
from interp_icl.theory.descent.constructions import descent_model


def _query_is_no_key(prompts: Prompts) -> Prompts:
    return replace(prompts, mask=prompts.visible() & ~prompts.select("query")[:, None])


@analysis
def descent_under_masks(
    dim: int = 4, shots: int = 20, *, layers: int = 8, rate: float = 0.25, n: int = 256, seed: int = 0
) -> Lines:
    """After each layer of von Oswald's construction, the prediction's distance from as many steps of GD.

    Attention is summed, not averaged, so that a key weighs the same under every mask. The query is no key.
    """
    model = descent_model(dim, layers, positive("rate", rate) / max(1, shots), summed=True)
    prompts = RegressionTask("linear", dim).prompts(model, n, shots, seed)
    xs, ys, query, _ = problem(prompts.origin.examples, shots)
    steps = range(1, layers + 1)
    descents = [learner("gradient-descent", rate, steps=count) for count in steps]
    explicit = torch.cat([descent.predict(xs, ys, query)[..., 0] for descent in descents])
    lines = {}
    for mask in MASKS:
        states = hidden_states(model, prompts.under(mask).under(_query_is_no_key))
        predictions = -states[1:, :, dim]  # the label's slot holds minus the prediction
        lines[mask] = (predictions - explicit).abs()
    return Lines.of(
        lines,
        steps,
        labels=["layers", "distance from gradient descent"],
        heading="The descent construction under each mask",
        explanation="These are written-down weights, so agreement is an identity and no finding about "
        "training.",
        settings={"rate": rate, "model": describe_model(model), "prompts": prompts.describe()},
    )
