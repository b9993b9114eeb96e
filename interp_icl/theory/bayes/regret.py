"""Does the cumulative loss stop growing as the context does?"""

from collections.abc import Mapping
from typing import Any, Unpack

import torch
from torch import Tensor
from transformer_lens import TransformerBridge

from interp_icl.checks import whole_number
from interp_icl.engine.calls import RunOptions, analysis
from interp_icl.engine.readouts import EACH_LOGPROB
from interp_icl.engine.runner import Engine
from interp_icl.methods.scoring.regression import learner_curves, training_task
from interp_icl.models.anatomy import describe_model
from interp_icl.prompts.core import MAX_PROMPTS, check_size
from interp_icl.prompts.vectors import RegressionPrompts, numbers
from interp_icl.results.columns import estimate
from interp_icl.results.lines import Lines
from interp_icl.results.report import Report
from interp_icl.results.sentences import direction, ranged, series_text
from interp_icl.theory.bayes.averaging import study_bayes
from interp_icl.theory.bayes.digits import digit_prompts
from interp_icl.theory.bayes.series import example_series

_PLAIN_TASK = {"function": "linear", "noise": 0, "inputs": "isotropic", "scale": 1, "mean": 0, "subspace": 0}


@analysis
def regression_regret(
    model: TransformerBridge, prompts: RegressionPrompts, **options: Unpack[RunOptions]
) -> Lines:
    """The summed error of predicting each point from those before it, beside least squares and zero."""
    counts = range(int(prompts.shots.min()) + 1)
    curves = learner_curves(Engine(model, **options), prompts, ["least-squares", "zero"], shots=counts)
    lines = dict(zip(curves.learners, curves.values.cumsum(1), strict=True))
    notes = ["Predicting zero learns nothing, and grows in a straight line."]
    task = prompts.origin.task
    if task is not None and all(getattr(task, key) == value for key, value in _PLAIN_TASK.items()):
        lines["plateau of least squares"] = torch.full_like(lines["model"], (task.dim + 1) / 2)
        notes.append(
            f"Least squares is exact from {task.dim} examples on, at an expected sum of (d + 1) / 2."
        )
    if fewest := curves.settings["model"].get("training", {}).get("min_shots"):
        notes.append(f"The model was not trained on fewer than {fewest} examples, and pays for that here.")
    return Lines.of(
        lines,
        [count + 1 for count in counts],
        labels=["points predicted", f"cumulative squared error / {curves.settings['error_scale']:g}"],
        heading="Cumulative error",
        explanation=" ".join(notes),
        base="model",
        queries=curves.queries,
        settings=curves.settings,
    )


def _with_controls(series: Any, seed: int) -> dict[str, Tensor]:
    """Each of the named arrays [series, value], and after it independent draws of its values."""
    named = series if isinstance(series, Mapping) else {"series": series}
    given = {name: torch.atleast_2d(numbers(name, values)).double() for name, values in named.items()}
    shapes = {values.shape for values in given.values()}
    if len(shapes) != 1 or len(shapes.pop()) != 2:
        raise ValueError("series must be named arrays [series, value], all of one shape.")
    generator = torch.Generator().manual_seed(seed)
    arrays = {}
    for name, values in given.items():
        picks = torch.randint(values.shape[1], values.shape, generator=generator)
        arrays[name] = values
        arrays[f"{name}, i.i.d."] = values.gather(1, picks)
    return arrays


def _against_controls(lines: dict[str, Tensor]) -> str:
    """From cumulative losses [value, series], in which each kind of series is followed by its control."""
    clauses = []
    for name, control in zip(list(lines)[::2], list(lines)[1::2], strict=True):
        gap, low, high = estimate(lines[name][-1] - lines[control][-1], None)
        clauses.append(f"{direction(low, high)} for {name!r} (difference {ranged(gap, low, high)} nats)")
    return (
        f"Against the same values drawn in no order, the total loss on {len(lines[name])} values is "
        f"{series_text(clauses, ';')}."
    )


@analysis
def series_regret(
    model: TransformerBridge,
    series: Mapping[str, Any] | None = None,
    *,
    n: int = 16,
    length: int = 60,
    decimals: int = 2,
    seed: int = 0,
    **options: Unpack[RunOptions],
) -> Lines:
    """A language model's cumulative negative log-likelihood of functions' values, written as digits.

    Args:
        series: Named arrays [series, value] of one shape. By default ``n`` lines and waves of ``length``.
        decimals: Values are rounded to this many, and are not rescaled.
    """
    engine = Engine(model, **options)
    if series is None:
        n = whole_number("n", n, 1, MAX_PROMPTS)
        length = whole_number("length", length, 2, model.cfg.n_ctx)
        check_size(n, 30 * length)  # three kinds of series, each with its control, at five tokens a value
        series = example_series(n, length, seed)
    arrays = _with_controls(series, seed)
    joined = torch.cat(list(arrays.values()))
    per_line = len(joined) // len(arrays)
    prompts, value_of_token = digit_prompts(model, joined, decimals)
    token_losses = -engine.score(prompts, [], EACH_LOGPROB)[0].double()
    value_losses = torch.zeros_like(joined).scatter_add_(1, value_of_token, token_losses)
    lines = dict(zip(arrays, value_losses.cumsum(1).T.split(per_line, 1), strict=True))
    return Lines.of(
        lines,
        range(1, joined.shape[1] + 1),
        verdict=_against_controls(lines),
        labels=["values predicted", "cumulative negative log-likelihood"],
        heading="Cumulative loss on a function's values",
        explanation="Each control draws independently from its series' own values, so it must keep growing. "
        "This bounds the regret from above; the regret itself needs the model's unknown concepts.",
        settings={"decimals": decimals, "seed": seed} | engine.describe(prompts[-per_line:]),
    )


@analysis
def study_regret(
    model: TransformerBridge,
    *,
    n: int | None = None,
    length: int | None = None,
    seed: int = 0,
    **options: Unpack[RunOptions],
) -> Report:
    """The regret experiment that suits the model, over ``length`` points. ``interp-icl regret`` is this."""
    about: dict[str, Any] = describe_model(model)
    if "task" not in about.get("training", {}):
        sizes: Any = {key: value for key, value in {"n": n, "length": length}.items() if value is not None}
        result = series_regret(model, seed=seed, **sizes, **options)
    else:
        shots = about["training"]["shots"] if length is None else whole_number("length", length, 2) - 1
        prompts = training_task(model).prompts(model, 1024 if n is None else n, shots, seed)
        if prompts.output == "token":
            raise ValueError(
                "For a token task, error_curves and the eval command compare a model with Bayes's rule."
            )
        if prompts.origin.task.function == "concepts":
            return study_bayes(model, prompts, seed, **options)
        result = regression_regret(model, prompts, **options)
    return Report(f"Regret: {about['name']}", {"regret": result}, "regret")
