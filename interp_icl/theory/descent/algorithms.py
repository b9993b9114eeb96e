"""Which explicit algorithm does a small model resemble?"""

from collections.abc import Sequence
from typing import Unpack

import torch
import torch.nn.functional as F
from torch import Tensor
from transformer_lens import TransformerBridge

from interp_icl.checks import whole_number
from interp_icl.engine.calls import RunOptions, analysis
from interp_icl.engine.gradients import query_sensitivities
from interp_icl.engine.runner import Engine
from interp_icl.learners.catalog import Learner, learner
from interp_icl.methods.probes.layers import read_answers
from interp_icl.methods.scoring.regression import problem, resolved, tuned, tuning_examples
from interp_icl.models.anatomy import describe_model
from interp_icl.models.loading import untrained_like
from interp_icl.prompts.vectors import RegressionPrompts, numeric
from interp_icl.results.columns import estimate
from interp_icl.results.grids import LayerFits
from interp_icl.results.scores import Comparison
from interp_icl.results.sentences import ranged

_TUNING_PROMPTS = 4096  # with few, the best rate for many steps diverges on some other prompt
_COVARIANCE_SAMPLE = 200, 500

_Fit = tuple[Tensor, Tensor]
"""Predictions [prompt], and their gradients with respect to the query [prompt, dim]."""


def _algorithms(
    model: TransformerBridge,
    prompts: RegressionPrompts,
    given: Sequence[str | Learner] | None,
    tuning: RegressionPrompts | None,
    steps: list[int],
) -> list[Learner]:
    """Each tuned for its own error, on other tasks."""
    shots = prompts.origin.shots
    task = prompts.origin.task
    practice = tuning_examples(prompts, tuning, _TUNING_PROMPTS)
    if given is None:
        usual: list[str | Learner] = [learner("gradient-descent", steps=count) for count in steps]
        usual += [learner("gd++", steps=count) for count in steps if count > 1]
        if practice is not None:
            sample = task.sample(*_COVARIANCE_SAMPLE, stream="tuning") if task else practice
            xs = sample.xs.flatten(0, 1)
            length = describe_model(model).get("training", {}).get("shots", shots)
            usual.append(learner("zfb", covariance=xs.T @ xs / len(xs), length=length))
        given = [*usual, "ridge", "least-squares"]
    whole_number("The number of learners", len(given), 1)
    return [tuned(algorithm, practice, shots) for algorithm in resolved(given)]


def _linear_fit(algorithm: Learner, prompts: RegressionPrompts) -> _Fit:
    """The weight vector is what the algorithm predicts for the unit vectors."""
    xs, ys, query, _ = problem(prompts.origin.examples, prompts.origin.shots)
    unit_vectors = torch.eye(xs.shape[2]).expand(len(xs), -1, -1)
    predicted = algorithm.predict(xs, ys, torch.cat([query, unit_vectors], 1))[0]
    prediction, weights = predicted[:, 0], predicted[:, 1:]
    if not torch.allclose(prediction, (weights * query[:, 0]).sum(1), rtol=1e-4, atol=1e-6):
        raise ValueError(f"{algorithm.name} is not linear in the query, so it has no weight vector.")
    return prediction, weights


def _compared(first: _Fit, second: _Fit) -> Tensor:
    """[measure, prompt]"""
    (prediction, slope), (other_prediction, other_slope) = first, second
    cosine = F.cosine_similarity(slope, other_slope)
    return torch.stack([(prediction - other_prediction).abs(), cosine, (slope - other_slope).norm(dim=1)])


def _nearest(conditions: dict[str, Tensor], queries: Tensor) -> str:
    """By the distance between predictions. The last condition is the untrained model."""
    *algorithms, control = conditions
    distances = {name: measures[0] for name, measures in conditions.items()}
    first, *others = sorted(algorithms, key=lambda name: float(distances[name].mean()))

    def mean(values: Tensor) -> str:
        return ranged(*estimate(values, queries))

    sentences = [f"The model's predictions are nearest to those of {first!r}, at {mean(distances[first])}."]
    if others:
        lead = mean(distances[others[0]] - distances[first])
        sentences.append(f"The next, {others[0]!r}, is further by {lead}.")
    return " ".join([*sentences, f"The row {control!r} has {mean(distances[control])}."])


@analysis
def compare_algorithms(
    model: TransformerBridge,
    prompts: RegressionPrompts,
    learners: Sequence[str | Learner] | None = None,
    *,
    tuning: RegressionPrompts | None = None,
    seed: int = 0,
    **options: Unpack[RunOptions],
) -> Comparison:
    """Compare predictions, and their gradients with respect to the query, with those of linear learners.

    Args:
        learners: By default GD and GD++ with one step, one per layer and four per layer; the optimum of
            Zhang, Frei and Bartlett; ridge; and least squares.
        tuning: As for ``error_curves``.
    """
    engine = Engine(model, **options)
    prompts = numeric(prompts, "A comparison with algorithms", one_query=True)
    depth = len(model.blocks)
    algorithms = _algorithms(model, prompts, learners, tuning, sorted({1, depth, 4 * depth}))
    fits = {algorithm.name: _linear_fit(algorithm, prompts) for algorithm in algorithms}
    trained = query_sensitivities(engine, prompts)
    untrained = query_sensitivities(Engine(untrained_like(model, seed), **options), prompts)
    base = algorithms[0].name
    conditions = {name: _compared(trained, fit) for name, fit in fits.items()}
    conditions[f"untrained model, {base}"] = _compared(untrained, fits[base])
    chosen = {algorithm.name: algorithm.settings[0] for algorithm in algorithms}
    return Comparison(
        values=torch.stack(list(conditions.values()), 1),
        verdict=_nearest(conditions, prompts.queries),
        measures=["prediction distance", "sensitivity cosine", "sensitivity distance"],
        conditions=list(conditions),
        base=base,
        queries=prompts.queries,
        heading="The model against explicit algorithms",
        explanation="A sensitivity is the prediction's gradient with respect to the query. Each algorithm is "
        "tuned for its own error on other tasks. All good learners resemble each other, so look for the "
        "nearest.",
        settings={"chosen": chosen} | engine.describe(prompts),
    )


@analysis
def match_layers(
    model: TransformerBridge,
    prompts: RegressionPrompts,
    learners: Sequence[str | Learner] | None = None,
    *,
    tuning: RegressionPrompts | None = None,
    seed: int = 0,
    **options: Unpack[RunOptions],
) -> LayerFits:
    """Read a prediction from each layer with a probe, and measure its distance from each algorithm's.

    By default the algorithms are those of ``compare_algorithms``, with 1, 2, 3, 4, 8 and 16 steps.
    """
    engine = Engine(model, **options)
    prompts = numeric(prompts, "Matching layers", one_query=True)
    algorithms = _algorithms(model, prompts, learners, tuning, [1, 2, 3, 4, 8, 16])
    xs, ys, query, target = problem(prompts.origin.examples, prompts.origin.shots)
    predictions = torch.cat([algorithm.predict(xs, ys, query)[..., 0] for algorithm in algorithms])

    def distances(runner: Engine) -> tuple[Tensor, Tensor]:
        """On the prompts that the probes hold out [1, layer, algorithm, prompt], and which those are."""
        probes, guesses = read_answers(runner, prompts, seed)
        held = probes.groups >= 0
        by_layer = guesses[1:, None, :, 0]
        # A probe undoes any shrinkage, and so would pass for a later step unless the algorithms get that too.
        fitted = predictions[:, ~held]
        scale = (fitted @ target[~held].double() / fitted.square().sum(1, keepdim=True)).nan_to_num()
        return (by_layer - scale * predictions).square()[None, ..., held], held

    values, held = distances(engine)
    control, _ = distances(Engine(untrained_like(model, seed), **options))
    half = values.shape[-1] // 2
    about = engine.describe(prompts)
    return LayerFits(
        values=values[..., half:],
        control=control[..., half:],
        queries=prompts.queries[held][half:],
        best=values[0, ..., :half].mean(-1).argmin(1),
        control_name="the same for an untrained model",
        measures=["squared distance"],
        rows=[str(layer) for layer in range(values.shape[1])],
        columns=[algorithm.name for algorithm in algorithms],
        names=["layer", "algorithm"],
        heading="Which algorithm fits each layer?",
        explanation="Probes for the answer, and a scale for each algorithm, are fitted on some prompts, the "
        "nearest algorithm is picked on others, and distances are measured on a third set. Nearest does not "
        "mean that the model runs it.",
        settings=about | {"over": f"{values.shape[-1] - half} held-out prompts", "seed": seed},
    )
