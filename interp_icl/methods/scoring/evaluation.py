"""How well does the model do the task?"""

from typing import Any, Unpack

import torch
from torch import Tensor
from transformer_lens import TransformerBridge

from interp_icl.engine import metrics
from interp_icl.engine.calls import RunOptions, analysis
from interp_icl.engine.metrics import MetricLike
from interp_icl.engine.plans import Plan
from interp_icl.engine.runner import Engine
from interp_icl.methods import references
from interp_icl.prompts.answers import best_constant
from interp_icl.prompts.core import Prompts, Scheme
from interp_icl.results.scores import (
    COMMONEST,
    SHOWN,
    SHUFFLED,
    WRONG,
    ZERO_SHOT,
    Controls,
    Scores,
)


@analysis
def evaluate(
    model: TransformerBridge,
    prompts: Prompts,
    *,
    metric: MetricLike = None,
    scheme: Scheme | None = None,
    **options: Unpack[RunOptions],
) -> Scores:
    """Score each prompt. The table of mixed prompts has a row for each task.

    Args:
        metric: ``logprob`` (of the whole answer; the default for text), ``prob``, ``accuracy`` (every
            answer token is the argmax), ``label_accuracy``, ``calibrated_accuracy``, ``logit_diff``, ``kl``
            (from the model without edits), ``token_logprob`` (one number for each scored token),
            ``squared_error`` (the default for regression), a ``Metric``, or a function of one prompt's
            outputs [scored position, output] and targets [scored position] that gives one number or a row.
        scheme: An attention scheme; by default the model's own.
    """
    engine = Engine(model, **options)
    prompts = prompts.under(scheme)
    record = metrics.resolved(
        metrics.fit(prompts) if metric is None else metric, prompts, model, several=True
    )
    values = engine.sweep(prompts, [], record)[0]
    by_task: Any = dict(zip(("tasks", "task_names"), prompts.origin.mixed_tasks() or (), strict=False))
    settings = record.settings() | engine.describe(prompts)
    return Scores(values=values, queries=prompts.queries, settings=settings, **by_task)


@analysis
def evaluate_controls(
    model: TransformerBridge,
    prompts: Prompts,
    *,
    metric: MetricLike = None,
    reference: Prompts | None = None,
    scheme: Scheme | None = None,
    seed: int = 0,
    **options: Unpack[RunOptions],
) -> Controls:
    """Score the prompts beside wrong labels and no demonstrations, and say whether the model learns.

    A task with few answers is judged by the choice among them, beside always giving the commonest one.

    Args:
        metric: The measure that the verdict rests on, before the usual ones.
        reference: A corrupted version of each prompt, as one more control. It is scored on the same answer.
    """
    engine = Engine(model, **options)
    prompts = prompts.under(scheme)
    versions = {SHOWN: prompts}
    about: dict[str, Any] = {"seed": seed}
    explanation = []
    if prompts.shots.min() >= 1:
        name = SHUFFLED if prompts.shots.min() > 1 else WRONG
        versions[name] = references.with_wrong_labels(prompts, seed)
        about["labels_right"] = versions[name].settings["labels_right"]
        explanation.append(f"In the row {name!r}, {about['labels_right']:.0%} of the labels stayed right.")
    if prompts.shots.max() >= 1:
        versions[ZERO_SHOT] = prompts.zero_shot()
    if reference is not None:
        versions["reference"] = references.corrupted_run(prompts, reference, seed)
    measures = [metrics.fit(prompts), metrics.correctness(prompts)]
    if prompts.origin.has_rivals:
        measures = [metrics.LABEL_ACCURACY, metrics.LOGIT_DIFF, *measures]
        explanation.append(
            "label_accuracy and logit_diff compare the task's answers with each other. The other measures "
            "score the whole vocabulary, so they also rise when the model learns only the kind of answer."
        )
    if metric is not None:
        measures.insert(0, metrics.resolved(metric, prompts, model))
    metrics.require_level(measures[0])
    measures = list({measure.identity: measure for measure in measures}.values())
    scores = {name: _scores(engine, version, measures) for name, version in versions.items()}
    if (commonest := commonest_answer(prompts)) is not None:
        is_accuracy = torch.tensor([measure.is_accuracy for measure in measures])
        scores[COMMONEST] = commonest.where(is_accuracy[:, None], torch.nan)
    return Controls(
        values=torch.stack(list(scores.values()), 1),
        measures=[measure.name for measure in measures],
        conditions=list(scores),
        rates=[measure.name for measure in measures if measure.rate],
        base=SHOWN,
        heading="Does the model learn this task in context?"
        if prompts.shots.any()
        else "How well does the model do?",
        explanation=" ".join([f"The verdict rests on {measures[0].name}.", *explanation]),
        queries=prompts.queries,
        settings={"lower_is_better": measures[0].lower_is_better} | about | engine.describe(prompts),
    )


def _scores(engine: Engine, prompts: Prompts, measures: list[metrics.Metric]) -> Tensor:
    """[measure, prompt]. The margin among the choices is measured only once."""
    measured = list(measures)
    if has_margin := metrics.LOGIT_DIFF in measures and metrics.LABEL_ACCURACY in measures:
        measured.remove(metrics.LABEL_ACCURACY)
    plan = Plan.all_of([measure.plan(prompts) for measure in measured])
    values = dict(zip(measured, engine.follow(plan, prompts), strict=True))
    if has_margin:
        values[metrics.LABEL_ACCURACY] = metrics.LABEL_ACCURACY.function(values[metrics.LOGIT_DIFF])
    return torch.cat([values[measure] for measure in measures])


def commonest_answer(prompts: Prompts) -> Tensor | None:
    """Where the commonest answer is right, if answers repeat enough for it to be a rival."""
    if prompts.output == "number":
        return None
    right = best_constant(prompts)
    repeated = len(prompts.queries[right > 0].unique()) > 2
    return right if prompts.origin.has_few_answers or repeated else None


def commonest_line(prompts: Prompts, metric: metrics.Metric, points: int) -> dict[str, Tensor]:
    """That answer as a level line [point, prompt], under its name, if the metric can score it."""
    commonest = commonest_answer(prompts) if metric.is_accuracy else None
    return {} if commonest is None else {COMMONEST: commonest.expand(points, -1)}
