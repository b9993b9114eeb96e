"""What does it cost if some of the demonstrations have a wrong label?"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Unpack, cast

import torch
from torch import Tensor
from transformer_lens import TransformerBridge

from interp_icl.checks import whole_number
from interp_icl.engine import metrics
from interp_icl.engine.calls import RunOptions, analysis
from interp_icl.engine.metrics import Metric, MetricLike
from interp_icl.engine.readouts import rescored
from interp_icl.engine.runner import Engine
from interp_icl.methods.probes.targets import exact_bayes
from interp_icl.methods.scoring.evaluation import commonest_line
from interp_icl.methods.scoring.rescoring import as_logits, metric_settings, one_pass_readout
from interp_icl.prompts.core import Prompts
from interp_icl.prompts.vectors import RegressionPrompts
from interp_icl.results.columns import estimate
from interp_icl.results.lines import Lines
from interp_icl.results.scores import ZERO_SHOT
from interp_icl.results.sentences import number, ranged

_ALL_RIGHT = "all labels right"


@analysis
def wrong_labels(
    model: TransformerBridge,
    prompts: Prompts,
    shares: Sequence[float] = (0, 0.25, 0.5, 0.75, 1),
    *,
    metric: MetricLike = None,
    seed: int = 0,
    **options: Unpack[RunOptions],
) -> Lines:
    """The score on the true answers, when a share of the demonstrations has a wrong label.

    In text, a wrong label is another of the task's. In a ``concepts`` task it is the other label of its pair,
    and the exact predictor is scored too, from its log-probabilities.

    Args:
        metric: By default the accuracy, among a text task's labels if they are few.
    """
    engine = Engine(model, **options)
    if not len(shares) or not all(0 <= share <= 1 for share in shares):
        raise ValueError(f"shares must be numbers from 0 to 1, not {shares!r}.")
    counts = sorted({round(share * int(prompts.shots.min())) for share in shares})
    is_text = prompts.output == "token"
    if not is_text:
        exact_bayes(prompts)  # refuses other tasks
    usual = metrics.headline(prompts) if is_text else metrics.ACCURACY
    record = metrics.resolved(usual if metric is None else metric, prompts, model)
    if is_text:
        return _in_text(engine, prompts, counts, record, seed)
    return _in_concepts(engine, cast(RegressionPrompts, prompts), counts, record, seed)


def _in_text(engine: Engine, prompts: Prompts, counts: list[int], metric: Metric, seed: int) -> Lines:
    shots = whole_number("The number of demonstrations in each prompt", int(prompts.shots.min()), 1)
    metrics.require_level(metric)
    all_right = engine.sweep(prompts, [], metric)
    scores = [
        engine.sweep(prompts.partly_wrong(count / shots, seed), [], metric) if count else all_right
        for count in counts
    ]
    lines = {
        "some labels wrong": torch.cat(scores),
        _ALL_RIGHT: all_right.expand(len(counts), -1),
        ZERO_SHOT: engine.sweep(prompts.zero_shot(), [], metric).expand(len(counts), -1),
    } | commonest_line(prompts, metric, len(counts))
    return Lines.of(
        lines,
        [count / shots for count in counts],
        labels=["share of labels wrong", metric.name],
        rates=list(lines) if metric.rate else [],
        base=_ALL_RIGHT,
        heading="What do wrong labels cost?",
        explanation="Queries are scored on their true answers. A model that follows its demonstrations gets "
        "worse as more labels are wrong. One that only recognises the task stays level.",
        queries=prompts.queries,
        settings={"seed": seed} | metric_settings(metric) | engine.describe(prompts),
    )


def _flipped(prompts: RegressionPrompts, wrong: Tensor) -> Any:
    """The prompts with noiseless labels, except the other label of its pair at ``wrong`` [prompt, shot]."""
    origin = prompts.origin
    examples = origin.examples.points(slice(origin.shots + 1))
    labels = examples.noiseless.clone()
    labels[:, :-1] ^= wrong.long()  # the labels of a pair differ in their last bit
    return prompts.arrange(replace(origin, examples=replace(examples, ys=labels)).build())


def _in_concepts(
    engine: Engine, prompts: RegressionPrompts, counts: list[int], metric: Metric, seed: int
) -> Lines:
    shots = prompts.origin.shots
    rank = torch.rand(len(prompts), shots, generator=torch.Generator().manual_seed(seed)).argsort(1)
    true_concept = prompts.parameters["task"][:, None]
    columns = []
    for count in counts:
        flipped = _flipped(prompts, rank < count)
        readout = one_pass_readout(metric, flipped, "the exact predictor")
        exact = exact_bayes(flipped)
        model_score = engine.score(flipped, [], readout)[0]
        exact_score = rescored(readout, flipped, as_logits(exact.predictive[:, -1:]))
        posterior = exact.posterior[:, -1].gather(1, true_concept)[:, 0]
        columns.append(torch.stack([model_score, exact_score, posterior]))
    scores = [f"model's {metric.name}", f"exact {metric.name}"]
    names = [*scores, "exact posterior of the true concept"]
    model_score, exact_score, _ = columns[-1].double()
    gap = ranged(*estimate(model_score - exact_score, None))
    twins = "with" if prompts.origin.task.mirrored else "without"
    return Lines.of(
        dict(zip(names, torch.stack(columns, 1), strict=True)),
        [count / max(1, shots) for count in counts],
        labels=["share of labels flipped", "probability" if metric.rate else f"{metric.name} or probability"],
        rates=scores if metric.rate else [],
        base=scores[0],
        verdict=f"With {counts[-1]} of {shots} labels flipped, the model's {metric.name} is "
        f"{number(float(model_score.mean()))}. Less that of exact averaging, it is {gap}.",
        heading=f"Wrong labels, {twins} flipped concepts in the prior",
        explanation="Labels are flipped from their noiseless values. The true concept survives that only if "
        "no other concept explains the flipped labels better.",
        settings={"seed": seed} | metric_settings(metric) | engine.describe(prompts),
    )
