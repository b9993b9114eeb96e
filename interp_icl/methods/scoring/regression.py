"""How does a small model's error compare with that of classical learners, in and out of distribution?"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Unpack

import torch
from torch import Tensor
from transformer_lens import TransformerBridge

from interp_icl.checks import whole_number
from interp_icl.engine.calls import RunOptions, analysis
from interp_icl.engine.readouts import EACH_SQUARED_ERROR
from interp_icl.engine.runner import Engine
from interp_icl.learners.catalog import Learner, learner
from interp_icl.models.anatomy import describe_model
from interp_icl.progress import progress_bar
from interp_icl.prompts.core import Scheme
from interp_icl.prompts.vectors import Examples, RegressionPrompts, numeric, reader_of
from interp_icl.results.base import Result
from interp_icl.results.curves import ErrorCurves
from interp_icl.results.report import Report
from interp_icl.tasks.regression import RegressionTask

TUNING_PROMPTS = 256
_MOST_POINTS = 11


@analysis
def error_curves(
    model: TransformerBridge,
    prompts: RegressionPrompts,
    *,
    learners: Sequence[str | Learner] | None = None,
    tuning: RegressionPrompts | None = None,
    shots: Sequence[int] | None = None,
    scheme: Scheme | None = None,
    **options: Unpack[RunOptions],
) -> ErrorCurves:
    """The error of predicting each prompt's point ``k`` from its first ``k``, for the model and for learners.

    Args:
        learners: Names, or results of ``icl.learner``. By default those that suit the task.
        tuning: Other prompts, on which each learner's setting is chosen for each ``k``. By default they
            are drawn from a separate stream of the prompts' task, and from its pool if they are.
            Your own arrays have no task: without
            ``tuning``, only learners with nothing to tune can be used.
        shots: The values of ``k``; by default up to eleven, evenly spaced.
    """
    engine = Engine(model, **options)
    prompts = numeric(prompts.under(scheme), "An error curve")
    task, most = prompts.origin.task, prompts.origin.shots
    spaced = torch.linspace(0, most, _MOST_POINTS).round().long().tolist() if shots is None else shots
    counts = sorted({whole_number("Each of shots", count, 0, most) for count in spaced})
    whole_number("The number of points on the curve", len(counts), 1)
    practice = tuning_examples(prompts, tuning)
    chosen = resolved(_suited(task, practice) if learners is None else learners)
    names = [each.name for each in chosen]
    if practice is None:
        chosen = [tuned(each, None, most) for each in chosen]

    own = torch.cat([engine.score(part, [], EACH_SQUARED_ERROR)[0] for part in prompts.growing(counts)], 1)
    rows = [own.T[: len(counts)].double()]
    settings: dict[str, list[Any]] = {}
    practice_errors: dict[str, float] = {}
    with progress_bar(len(chosen) * len(counts), engine.options.progress) as bar:
        for each in chosen:
            errors, settings[each.name] = [], []
            for count in counts:
                fixed = each
                if practice is not None and (len(each.settings) > 1 or count == counts[-1]):
                    fixed, practice_errors[each.name] = each.tuned(*problem(practice, count))
                xs, ys, query, target = problem(prompts.origin.examples, count)
                errors.append((fixed.predict(xs, ys, query)[0] - target).square()[:, 0])
                settings[each.name].append(fixed.settings[0] if count else None)
                bar.update()
            rows.append(torch.stack(errors))
    scale = task.error_scale if task else 1
    return ErrorCurves(
        values=torch.stack(rows) / scale,
        shots=torch.tensor(counts),
        learners=["model", *names],
        chosen=settings,
        best=min(practice_errors, key=practice_errors.__getitem__, default=None),
        condition=task.name if task else "the given prompts",
        queries=prompts.queries,
        settings={"error_scale": scale} | engine.describe(prompts),
    )


def resolved(learners: Sequence[str | Learner]) -> list[Learner]:
    listed = [learners] if isinstance(learners, str | Learner) else learners
    chosen = [each if isinstance(each, Learner) else learner(each) for each in listed]
    if len(set(names := [each.name for each in chosen])) < len(names):
        raise ValueError(f"Learners need distinct names, not {names}. Rename one with dataclasses.replace.")
    return chosen


def tuned(each: Learner, practice: Examples | None, shots: int) -> Learner:
    """The learner with a single setting."""
    if len(each.settings) == 1:
        return each
    if practice is None:
        raise ValueError(
            f"{each.name} has a setting to choose. Pass tuning= prompts, or fix it with icl.learner."
        )
    return each.tuned(*problem(practice, shots))[0]


def problem(
    examples: Examples, count: int, point: int | None = None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The first ``count`` examples, and the input and target of another point: by default the next."""
    shown, asked = examples.points(slice(count)), examples.points([count if point is None else point])
    return shown.xs, shown.ys, asked.xs, asked.noiseless


def tuning_examples(
    prompts: RegressionPrompts, tuning: RegressionPrompts | None, n: int = TUNING_PROMPTS
) -> Examples | None:
    task, points = prompts.origin.task, prompts.origin.shots + 1
    if tuning is None:
        seen = prompts.settings.get(
            "seen", False
        )  # the best setting for a pool may not be that for new tasks
        return task.sample(n, points, prompts.settings["seed"], stream="tuning", seen=seen) if task else None
    if tuning.xs.shape[1] < points or tuning.xs.shape[2] != prompts.xs.shape[2]:
        raise ValueError(f"The tuning prompts need {points} points of {prompts.xs.shape[2]} dimensions.")
    rows = [
        torch.cat([p.xs[:, :points].flatten(1), p.ys[:, :points]], 1).double().unique(dim=0)
        for p in (prompts, tuning)
    ]
    if len(torch.cat(rows).unique(dim=0)) < sum(map(len, rows)):
        raise ValueError("Some tuning prompts are among those being scored. Tune on separate ones.")
    return tuning.origin.examples


def _suited(task: RegressionTask | None, practice: Examples | None) -> list[str | Learner]:
    if practice is None:
        return ["zero", "least-squares", "averaging"]
    extra: list[str | Learner] = ["tree"]
    if task is not None and task.function in ("linear", "sparse"):
        extra = ["lasso", "gradient-descent", "averaging"]
    elif task is not None and task.function == "relu-network":
        extra = [learner("network", hidden=task.hidden, layers=task.layers)]
    return ["least-squares", "ridge", *extra, "neighbours", "zero"]


def training_task(model: TransformerBridge, function: str | None = None) -> RegressionTask:
    """The task that a model was trained on, or that task with another family of functions."""
    run = describe_model(model).get("training")
    if run is None or "task" not in run:
        raise ValueError("This model was not trained here on a regression task, so a task must be given.")
    return RegressionTask(
        **run["task"]
        | ({"function": function, "pool": 0} if function not in (None, run["task"]["function"]) else {})
    )


@analysis
def study_regression(
    model: TransformerBridge,
    task: RegressionTask | None = None,
    *,
    n: int = 1024,
    shots: int | None = None,
    seed: int = 0,
    shifts: Mapping[str, Mapping[str, Any]] | None = None,
    learners: Sequence[str | Learner] | None = None,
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
    reader, run = reader_of(model), describe_model(model).get("training", {})
    task = training_task(model) if task is None else task
    if not isinstance(task, RegressionTask):
        raise ValueError(
            f"task must be a RegressionTask, not a {type(task).__name__}. For prompts, use error_curves."
        )
    shots = run.get("shots", 2 * task.dim) if shots is None else shots
    if shifts is None:
        shifts = {"inputs doubled": {"scale": 2 * task.scale}, "mean moved by 1": {"mean": task.mean + 1}}
        if task.dim > 1:
            shifts["half the dimensions"] = {"subspace": task.dim // 2}
        if 2 * shots * reader.tokens_per_example < reader.n_ctx:
            shifts["twice the examples"] = {"shots": 2 * shots}
        if task.pool:
            shifts["functions seen in training"] = {"seen": True}
    conditions = {}
    for name, changes in {"in distribution": {}, **shifts}.items():
        own = dict(changes)
        layout = {"shots": own.pop("shots", shots), "seen": own.pop("seen", False)}
        conditions[name] = task.shifted(**own).prompts(model, n, seed=seed, **layout)
    results: dict[str, Result] = {}
    for index, (name, prompts) in enumerate(conditions.items()):
        curves = error_curves(model, prompts, learners=learners, scheme=scheme, **options)
        results[f"shift_{index}" if index else "errors"] = replace(curves, condition=name)
    return Report(f"{describe_model(model)['name']} on {task.name}, {task.dim} dimensions", results, "errors")
