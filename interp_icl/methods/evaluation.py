"""How well does the model do the task?"""

from typing import Any, Unpack

import torch

from interp_icl.engine.metrics import MetricLike, headline, metric_name
from interp_icl.engine.sweep import Engine, RunOptions
from interp_icl.prompts.core import Prompts, Scheme
from interp_icl.results.scores import Comparison, Scores


def evaluate(
    model: Any,
    prompts: Prompts,
    *,
    metric: MetricLike = None,
    scheme: Scheme | None = None,
    **options: Unpack[RunOptions],
) -> Scores:
    """Score each prompt.

    Args:
        metric: ``logprob`` (of the whole answer; the default for text), ``prob``, ``accuracy`` (every
            answer token is the argmax), ``label_accuracy``, ``logit_diff``, ``kl`` (from the model without
            edits), ``squared_error`` (the default for regression), or a function of one prompt's outputs
            [scored position, output] and targets [scored position].
        scheme: An attention scheme; by default the model's own.
    """
    engine, prompts = Engine(model, **options), prompts.under(scheme)
    values = engine.sweep(prompts, [], metric)[0]
    return Scores(values=values, settings={"metric": metric_name(metric, prompts)} | engine.describe(prompts))


def evaluate_controls(
    model: Any,
    prompts: Prompts,
    *,
    scheme: Scheme | None = None,
    seed: int = 0,
    **options: Unpack[RunOptions],
) -> Comparison:
    """Score the prompts beside their shuffled-label and zero-shot versions."""
    engine, prompts = Engine(model, **options), prompts.under(scheme)
    versions = {"with demonstrations": prompts}
    if prompts.shots.min() >= 2:
        versions["shuffled labels"] = prompts.shuffled(seed)
    if prompts.shots.max() >= 1:
        versions["zero-shot"] = prompts.zero_shot()
    names, metric = headline(prompts)
    return Comparison(
        values=torch.stack([engine.score(version, [], metric)[0].T for version in versions.values()], 1),
        measures=names,
        conditions=list(versions),
        heading="Does the model learn this task in context?",
        explanation="If demonstrations do no better than zero-shot, there is no in-context learning to "
        "explain. If shuffled labels do as well, the model uses their format and not their mapping.",
        settings=engine.describe(prompts),
    )
