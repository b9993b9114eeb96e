"""Does a model that was trained on a finite family of concepts average over them as Bayes would?"""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Unpack

import torch
from torch import Tensor
from transformer_lens import TransformerBridge

from interp_icl.engine.calls import RunOptions, analysis
from interp_icl.engine.readouts import EACH_OUTPUT
from interp_icl.engine.runner import Engine
from interp_icl.methods.probes.layers import probe_layers
from interp_icl.methods.probes.targets import exact_bayes
from interp_icl.methods.scoring.wrong_labels import wrong_labels
from interp_icl.models.loading import load_model
from interp_icl.prompts.vectors import RegressionPrompts
from interp_icl.results.base import Result
from interp_icl.results.lines import Lines
from interp_icl.results.report import Report
from interp_icl.training.loop import train
from interp_icl.training.run import read_config

_EXACT = "exact averaging"
_BLIND = "ignoring the examples"


def _predictions(engine: Engine, prompts: RegressionPrompts) -> dict[str, Tensor]:
    """Log-probabilities for each point from those before it [prompt, point, class]."""
    exact = exact_bayes(prompts)
    points = prompts.origin.shots + 1
    logits = torch.cat([engine.score(part, [], EACH_OUTPUT)[0] for part in prompts.growing(range(points))], 1)
    return {
        "model": logits[:, :points].double().log_softmax(2),
        _EXACT: exact.predictive[:, :points].log(),
        _BLIND: prompts.origin.task.probabilities(prompts.xs[:, :points]).mean(2).log(),
    }


@analysis
def bayes_kl(model: TransformerBridge, prompts: RegressionPrompts, **options: Unpack[RunOptions]) -> Lines:
    """KL(exact predictor || model) against the number of examples, on prompts of a ``concepts`` task."""
    engine = Engine(model, **options)
    return _kl(engine, prompts, _predictions(engine, prompts))


def _kl(engine: Engine, prompts: RegressionPrompts, predictions: dict[str, Tensor]) -> Lines:
    exact = predictions[_EXACT]
    lines = {}
    for name in ("model", _BLIND):
        terms = exact.exp() * (exact - predictions[name])
        lines[name] = terms.where(exact.isfinite(), 0).sum(2).T
    return Lines.of(
        lines,
        range(exact.shape[1]),
        labels=["examples", "KL in nats"],
        heading="Distance from exact Bayesian model averaging",
        explanation="The KL divergence of each prediction from the exact posterior predictive. The control "
        "averages the concepts by their prior.",
        base="model",
        settings=engine.describe(prompts),
    )


@analysis
def bayes_regret(
    model: TransformerBridge, prompts: RegressionPrompts, **options: Unpack[RunOptions]
) -> Lines:
    """Cumulative log-loss on the observed labels, less that of the best concept in hindsight."""
    engine = Engine(model, **options)
    return _regret(engine, prompts, _predictions(engine, prompts))


def _regret(engine: Engine, prompts: RegressionPrompts, predictions: dict[str, Tensor]) -> Lines:
    points = prompts.origin.shots + 1
    labels = prompts.ys[:, :points, None]
    best_loss = exact_bayes(prompts).best_loss[:, :points]
    lines = {}
    for name, logprobs in predictions.items():
        losses = -logprobs.gather(2, labels)[..., 0]
        lines[name] = (losses.cumsum(1) - best_loss).T
    bound = math.log(prompts.origin.task.pool)
    share_above = float((lines["model"][-1] > bound).double().mean())
    return Lines.of(
        lines | {"bound": torch.full_like(best_loss.T, bound)},
        range(1, points + 1),
        labels=["labels predicted", "cumulative regret in nats"],
        heading="Regret against the best concept in hindsight",
        explanation="Exact averaging stays under the bound, the log of the number of concepts, on every "
        f"prompt: that is an identity. The model ends above it on {share_above:.0%} of them.",
        base="model",
        settings=engine.describe(prompts),
    )


@analysis
def study_bayes(
    model: TransformerBridge, prompts: RegressionPrompts, seed: int = 0, **options: Unpack[RunOptions]
) -> Report:
    """Regret, KL, probes for the posterior and wrong labels, on prompts of a ``concepts`` task."""
    engine = Engine(model, **options)
    predictions = _predictions(engine, prompts)
    early = prompts.first(min(3, prompts.origin.shots))
    results: dict[str, Result] = {
        "regret": _regret(engine, prompts, predictions),
        "kl": _kl(engine, prompts, predictions),
        "posterior": probe_layers(model, early, "posterior", untrained=True, seed=seed, **options),
    }
    if prompts.origin.task.noise:  # without noise, no concept allows a wrong label
        results["wrong_labels"] = wrong_labels(model, prompts, seed=seed, **options)
    return Report(f"{model.cfg.model_name} against Bayesian model averaging", results, "regret")


@analysis
def pretraining_error(
    folder: str | os.PathLike[str],
    config: Any = "concepts",
    *,
    depths: Sequence[int] = (1, 2, 4),
    steps: Sequence[int] = (100, 400, 1600),
    n: int = 1024,
    device: str = "cpu",
    progress: bool = True,
) -> Lines:
    """Train a model for each depth and length of training, and give its mean KL from the exact predictor.

    The runs are kept in ``folder``, and resumed. Each has its own full schedule.
    """
    config = read_config(config)
    if config.task.function != "concepts" or not depths or not steps:
        raise ValueError("This takes a config with a 'concepts' task, and at least one depth and length.")
    steps = sorted(steps)
    lines = {}
    for depth in depths:
        points = []
        for count in steps:
            changed = config.changed(steps=count, model={"layers": depth})
            run = train(
                changed, Path(folder, f"{depth}-{count}"), resume=True, device=device, progress=progress
            )
            model = load_model(run, device=device)
            kl = bayes_kl(model, config.task.prompts(model, n, config.shots, config.seed))
            points.append(kl["model"].mean(0))
        lines[f"depth {depth}"] = torch.stack(points)
    return Lines.of(
        lines | {_BLIND: kl[_BLIND].mean(0).expand(len(steps), -1)},
        [count * config.batch_size for count in steps],
        labels=["training prompts", "KL in nats"],
        heading="Pretraining error against depth and data",
        explanation="KL from the exact predictor, averaged over the number of examples. Each point is one "
        "run that sees every prompt once, so more data is also more steps.",
        log=True,
        settings=kl.settings,
    )
