"""How does the score change with the number of demonstrations?"""

from collections.abc import Callable, Mapping, Sequence
from typing import Unpack

import torch
from torch import Tensor
from transformer_lens import TransformerBridge

from interp_icl.checks import whole_number
from interp_icl.engine import metrics
from interp_icl.engine.calls import RunOptions, analysis
from interp_icl.engine.metrics import Metric, MetricLike
from interp_icl.engine.runner import Engine
from interp_icl.learners.catalog import Learner, LearnerName
from interp_icl.methods.scoring.evaluation import commonest_line
from interp_icl.methods.scoring.regression import checked_counts, learner_curves
from interp_icl.methods.scoring.rescoring import metric_settings
from interp_icl.methods.scoring.rules import rule_curves
from interp_icl.progress import progress_bar
from interp_icl.prompts.core import Prompts, Scheme
from interp_icl.prompts.sequences import SequenceOrigin
from interp_icl.prompts.vectors import RegressionPrompts
from interp_icl.results.curves import ErrorCurves
from interp_icl.results.shots import DRAWN, SYMBOLS, TRUE_LABELS, ShotCurves

_PROMPTS_AT_ONCE = 256  # each has a version for every number of shots and every label


@analysis
def error_curves(
    model: TransformerBridge,
    prompts: Prompts,
    *,
    learners: Sequence[LearnerName | Learner] | None = None,
    tuning: RegressionPrompts | None = None,
    shots: Sequence[int] | None = None,
    metric: MetricLike = None,
    scheme: Scheme | None = None,
    seed: int = 0,
    **options: Unpack[RunOptions],
) -> ErrorCurves | ShotCurves:
    """The score after each number ``k`` of demonstrations.

    For a small model, it is the error of predicting each prompt's point ``k`` from its first ``k``, beside
    classical learners or a token task's exact rules. For a language model, it is the query's score after the
    first ``k`` demonstrations, with true labels, with labels drawn at random and, if the labels are few, with
    symbols in their place.

    Args:
        learners: For a small model: names, or results of ``icl.learner``. By default those that suit the
            task.
        tuning: Other prompts, on which each learner's setting is chosen for each ``k``. By default they
            are drawn from a separate stream of the prompts' task, and from its pool if they are. Your own
            arrays have no task: without ``tuning``, only learners with nothing to tune can be used.
        shots: The values of ``k``. By default up to eleven evenly spaced ones or, for text, 0, 1, 2, 4, ...
        metric: For text; by default the accuracy, among the task's labels if they are few.
    """
    engine = Engine(model, **options)
    prompts = prompts.under(scheme)
    has_rules = isinstance(prompts.origin, SequenceOrigin)
    if (has_rules or prompts.output != "token") and metric is not None:
        raise ValueError(
            "A small model and its rivals are compared by their task's error. metric= is for text."
        )
    if prompts.output != "token":
        return learner_curves(engine, prompts, learners, tuning, shots)
    if learners is not None or tuning is not None:
        raise ValueError(
            "learners= and tuning= are for small models of vectors, and these prompts hold tokens."
        )
    if has_rules:
        return rule_curves(engine, prompts, shots)
    record = metrics.resolved(metrics.headline(prompts) if metric is None else metric, prompts, model)
    return _shot_curves(engine, prompts, shots, record, seed)


def _shot_curves(
    engine: Engine, prompts: Prompts, shots: Sequence[int] | None, metric: Metric, seed: int
) -> ShotCurves:
    most = whole_number("The number of demonstrations in each prompt", int(prompts.shots.min()), 1)
    doubling = [0, *(2**power for power in range(most.bit_length())), most]
    counts = checked_counts(doubling if shots is None else shots, most)
    whole_number("The largest of shots", counts[-1], 1)
    labellings: dict[str, Callable[[Prompts], Prompts]] = {
        TRUE_LABELS: lambda part: part,
        DRAWN: lambda part: part.drawn_labels(seed),
    }
    if prompts.origin.has_few_answers:
        labellings[SYMBOLS] = lambda part: part.with_symbols(seed)
    lines = _lines(engine, prompts, labellings, counts, metric) | commonest_line(prompts, metric, len(counts))
    return ShotCurves.of(
        lines,
        counts,
        labels=["shots", metric.name],
        rates=list(lines) if metric.rate else [],
        base=TRUE_LABELS,
        heading="The score against the number of demonstrations",
        explanation="Labels drawn at random show the format and the possible answers, but no mapping. A "
        "model that does well with them recognises a task that it already knows."
        + " Symbols mean nothing, so only a model that learns the mapping does well with them."
        * (SYMBOLS in lines),
        queries=prompts.queries,
        settings={"seed": seed} | metric_settings(metric) | engine.describe(prompts),
    )


def _lines(
    engine: Engine,
    prompts: Prompts,
    labellings: Mapping[str, Callable[[Prompts], Prompts]],
    counts: Sequence[int],
    metric: Metric,
) -> dict[str, Tensor]:
    """Each labelling's scores [count, prompt]. One pass serves all counts."""
    engine.check(prompts, [])
    metrics.require_level(metric)
    parts: dict[str, list[Tensor]] = {name: [] for name in labellings}
    with progress_bar(len(prompts) * len(labellings), engine.options.progress) as bar:
        for ids in torch.arange(len(prompts)).split(_PROMPTS_AT_ONCE):
            versions = {name: relabel(prompts[ids]) for name, relabel in labellings.items()}
            for name, version in versions.items():
                parts[name].append(engine.quiet().score_versions(list(map(version.first, counts)), metric))
                bar.update(len(ids))
    return {name: torch.cat(scores, 1) for name, scores in parts.items()}
