"""How does a small model's error compare with that of classical learners, in and out of distribution?"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Unpack

import torch
from torch import Tensor
from transformer_lens import TransformerBridge

from interp_icl.checks import whole_number
from interp_icl.engine.calls import RunOptions, analysis
from interp_icl.engine.readouts import EACH_MISS, EACH_SQUARED_ERROR
from interp_icl.engine.runner import Engine
from interp_icl.learners.catalog import Learner, LearnerName, learner
from interp_icl.models.anatomy import describe_model
from interp_icl.progress import progress_bar
from interp_icl.prompts.core import Prompts, Scheme
from interp_icl.prompts.vectors import Examples, Reader, RegressionPrompts, reader_of
from interp_icl.results.base import Result
from interp_icl.results.curves import ERROR_RATE, ErrorCurves
from interp_icl.results.report import Report
from interp_icl.tasks.functions import FunctionName
from interp_icl.tasks.regression import RegressionTask
from interp_icl.tasks.tokens.kinds import token_task

TUNING_PROMPTS = 256
_MOST_POINTS = 11


class Problem(NamedTuple):
    """Examples to learn from, and a query with its noiseless target."""

    xs: Tensor
    ys: Tensor
    query: Tensor
    target: Tensor


class _Curve(NamedTuple):
    """A learner's errors [count, prompt], its setting at each count, and its final error in tuning."""

    errors: Tensor
    settings: list[Any]
    tuning_error: float | None


def learner_curves(
    engine: Engine,
    prompts: Prompts,
    learners: Sequence[LearnerName | Learner] | None,
    tuning: RegressionPrompts | None = None,
    shots: Sequence[int] | None = None,
) -> ErrorCurves:
    """``error_curves`` for a small model."""
    if not isinstance(prompts, RegressionPrompts):
        raise ValueError("Classical learners take prompts of vectors.")
    are_classes = prompts.output == "class"
    task = prompts.origin.task
    most = prompts.origin.shots
    counts = checked_counts(shots, most)
    practice = tuning_examples(prompts, tuning)
    chosen = resolved(_suited(task, practice, are_classes) if learners is None else learners)
    if unfit := [method.name for method in chosen if method.classifies != are_classes]:
        raise ValueError(
            f"The learner {unfit[0]!r} does not predict {'classes' if are_classes else 'numbers'}."
        )
    if practice is None:
        chosen = [tuned(method, None, most) for method in chosen]

    readout = EACH_MISS if are_classes else EACH_SQUARED_ERROR
    parts = [engine.score(part, [], readout)[0] for part in prompts.growing(counts)]
    model_errors = torch.cat(parts, 1).T[: len(counts)].double()
    with progress_bar(len(chosen) * len(counts), engine.options.progress) as bar:
        curves = {
            method.name: _curve(method, prompts.origin.examples, practice, counts, bar.update)
            for method in chosen
        }
    tuning_errors = {
        name: curve.tuning_error for name, curve in curves.items() if curve.tuning_error is not None
    }
    scale = task.error_scale if task and not are_classes else 1
    return ErrorCurves(
        values=torch.stack([model_errors, *(curve.errors for curve in curves.values())]) / scale,
        shots=torch.tensor(counts),
        learners=["model", *curves],
        chosen={name: curve.settings for name, curve in curves.items()},
        best=min(tuning_errors, key=tuning_errors.__getitem__, default=None),
        condition=task.name if task else "the given prompts",
        queries=prompts.queries,
        settings={"error_scale": scale}
        | ({"measure": ERROR_RATE} if are_classes else {})
        | engine.describe(prompts),
    )


def checked_counts(shots: Sequence[int] | None, most: int) -> list[int]:
    """The numbers of examples on a curve, in order. By default they are evenly spaced."""
    spaced = evenly_spaced(range(most + 1)) if shots is None else shots
    counts = sorted({whole_number("Each of shots", count, 0, most) for count in spaced})
    whole_number("The number of points on the curve", len(counts), 1)
    return counts


def evenly_spaced(counts: Sequence[int]) -> list[int]:
    """Up to eleven of some numbers of examples, with the first and the last among them."""
    if not counts:
        return []
    places = torch.linspace(0, len(counts) - 1, _MOST_POINTS).round().long().unique()
    return [counts[place] for place in places.tolist()]


def _curve(
    method: Learner,
    examples: Examples,
    practice: Examples | None,
    counts: list[int],
    advance: Callable[[], Any],
) -> _Curve:
    errors = []
    settings = []
    tuning_error = None
    for count in counts:
        fixed = method
        if practice is not None and (len(method.settings) > 1 or count == counts[-1]):
            fixed, tuning_error = method.tuned(*problem(practice, count))
        errors.append(fixed.errors(*problem(examples, count))[0, :, 0])
        settings.append(fixed.settings[0] if count else None)
        advance()
    return _Curve(torch.stack(errors), settings, tuning_error)


def resolved(learners: Sequence[str | Learner]) -> list[Learner]:
    listed: Sequence[Any] = [learners] if isinstance(learners, str | Learner) else learners
    chosen = [given if isinstance(given, Learner) else learner(given) for given in listed]
    names = [method.name for method in chosen]
    if len(set(names)) < len(names):
        raise ValueError(f"Learners need distinct names, not {names}. Rename one with dataclasses.replace.")
    return chosen


def tuned(method: Learner, practice: Examples | None, shots: int) -> Learner:
    """The learner with a single setting."""
    if len(method.settings) == 1:
        return method
    if practice is None:
        raise ValueError(
            f"{method.name} has a setting to choose. Pass tuning= prompts, or fix it with icl.learner."
        )
    fixed, _ = method.tuned(*problem(practice, shots))
    return fixed


def problem(examples: Examples, count: int, point: int | None = None) -> Problem:
    """The first ``count`` examples, and the input and target of another point: by default the next."""
    shown = examples.points(slice(count))
    asked = examples.points([count if point is None else point])
    return Problem(shown.xs, shown.ys, asked.xs, asked.noiseless)


def tuning_examples(
    prompts: RegressionPrompts, tuning: RegressionPrompts | None, n: int = TUNING_PROMPTS
) -> Examples | None:
    """Those of ``tuning``, or else fresh ones of the prompts' task if they have one."""
    task = prompts.origin.task
    points = prompts.origin.shots + 1
    if tuning is None:
        if task is None:
            return None
        # The best setting for a pool may not be that for new tasks.
        seen = prompts.settings.get("seen", False)
        return task.sample(n, points, prompts.settings["seed"], stream="tuning", seen=seen)
    dim = prompts.xs.shape[2]
    if tuning.xs.shape[1] < points or tuning.xs.shape[2] != dim:
        raise ValueError(f"The tuning prompts need {points} points of {dim} dimensions.")
    together = torch.cat([_distinct_rows(prompts, points), _distinct_rows(tuning, points)])
    if len(together.unique(dim=0)) < len(together):
        raise ValueError("Some tuning prompts are among those being scored. Tune on separate ones.")
    return tuning.origin.examples


def _distinct_rows(prompts: RegressionPrompts, points: int) -> Tensor:
    rows = torch.cat([prompts.xs[:, :points].flatten(1), prompts.ys[:, :points]], 1)
    return rows.double().unique(dim=0)


def _suited(
    task: RegressionTask | None, practice: Examples | None, are_classes: bool
) -> list[LearnerName | Learner]:
    of_pool = [task.pool_learner()] if task is not None and task.pool else []
    if are_classes:
        return [*of_pool, learner("logistic", 1.0 if practice is None else None), "commonest"]
    if practice is None:
        return ["zero", "least-squares", "averaging"]
    extra: list[LearnerName | Learner] = ["tree"]
    if task is not None and task.function in ("linear", "sparse"):
        extra = ["lasso", "gradient-descent", "averaging"]
    elif task is not None and task.function == "relu-network":
        extra = [learner("network", hidden=task.hidden, layers=task.layers)]
    return ["least-squares", "ridge", *extra, "neighbours", "zero", *of_pool]


def training_task(model: TransformerBridge, function: FunctionName | None = None) -> Any:
    """The task that a model was trained on, or that regression task with another family of functions."""
    run = describe_model(model).get("training")
    if run is None or "task" not in run:
        raise ValueError("This model was not trained here on a task of its own, so a task must be given.")
    settings = run["task"]
    if "kind" in settings:
        if function is not None:
            raise ValueError(f"This model reads tokens, and {function!r} names a family of functions.")
        return token_task(settings)
    if function not in (None, settings["function"]):
        settings = settings | {"function": function, "pool": 0, "weight_mean": 0}
    return RegressionTask(**settings)


@analysis
def study_regression(
    model: TransformerBridge,
    task: RegressionTask | None = None,
    *,
    n: int = 1024,
    shots: int | None = None,
    seed: int = 0,
    shifts: Mapping[str, Mapping[str, Any]] | None = None,
    learners: Sequence[LearnerName | Learner] | None = None,
    scheme: Scheme | None = None,
    **options: Unpack[RunOptions],
) -> Report:
    """Error curves in and out of distribution. ``interp-icl eval`` is this.

    Args:
        task, shots: By default those of the model's training.
        shifts: Named changes to the task, to ``shots``, or ``{"seen": True}`` for the training pool. By
            default: larger inputs, a subspace, another mean, and twice the examples if they fit.
        learners: As for ``error_curves``. They are tuned anew under each shift.
    """
    reader = reader_of(model)
    about = describe_model(model)
    task = training_task(model) if task is None else task
    if not isinstance(task, RegressionTask):
        raise ValueError(
            f"task must be a RegressionTask, not a {type(task).__name__}. For prompts, use error_curves."
        )
    if shots is None:
        shots = about.get("training", {}).get("shots", 2 * task.dim)
    if shifts is None:
        shifts = _usual_shifts(task, shots, reader)
    conditions = {}
    for name, shift in {"in distribution": {}, **shifts}.items():
        changes = dict(shift)
        shifted_shots = changes.pop("shots", shots)
        seen = changes.pop("seen", False)
        conditions[name] = task.shifted(**changes).prompts(model, n, shifted_shots, seed, seen=seen)
    results: dict[str, Result] = {}
    for index, (name, prompts) in enumerate(conditions.items()):
        curves = learner_curves(Engine(model, **options), prompts.under(scheme), learners)
        results[f"shift_{index}" if index else "errors"] = replace(curves, condition=name)
    return Report(f"{about['name']} on {task.name}, {task.dim} dimensions", results, "errors")


def _usual_shifts(task: RegressionTask, shots: int, reader: Reader) -> dict[str, dict[str, Any]]:
    shifts = {"inputs doubled": {"scale": 2 * task.scale}, "mean moved by 1": {"mean": task.mean + 1}}
    if task.dim > 1:
        shifts["half the dimensions"] = {"subspace": task.dim // 2}
    if 2 * shots * reader.tokens_per_example < reader.n_ctx:
        shifts["twice the examples"] = {"shots": 2 * shots}
    if task.pool:
        shifts["functions seen in training"] = {"seen": True}
    return shifts
