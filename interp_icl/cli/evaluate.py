"""``interp-icl eval``"""

from collections.abc import Sequence, Sized
from dataclasses import replace
from typing import Annotated, Any

from typer import Option

import interp_icl as icl
from interp_icl.cli import common
from interp_icl.cli.inputs import Inputs, with_inputs

_USUAL_SHIFTS = 5
_OF_TEXT = "errors", "classes"


@with_inputs("eval")
def evaluate(
    inputs: Inputs,
    model: Annotated[
        list[str],
        Option(help="A run folder, a Hugging Face id or a model folder. Language models may repeat."),
    ],
    task: Annotated[
        list[str] | None,
        Option(
            metavar="FILE_OR_NAME",
            help="A file of pairs or a built-in task, which may repeat. For a run, another function family.",
        ),
    ] = None,
    shift: Annotated[
        list[str] | None,
        Option(
            metavar="KEY=VALUE,...",
            help="For a run: in place of the usual shifts, such as scale=3 or noise=1,shots=30; or none.",
        ),
    ] = None,
    learner: Annotated[
        list[str] | None, Option(metavar="NAME", help="For a run: in place of the usual classical learners.")
    ] = None,
    metric: common.Metric = None,
) -> None:
    """Score a model against the number of examples: a run beside classical learners, and a language model
    with true, random and symbol labels."""
    tasks = list(dict.fromkeys(task or []))
    each = [replace(inputs, model=name, task=tasks[0] if tasks else None) for name in dict.fromkeys(model)]
    delivery = inputs.out, inputs.overwrite, inputs.as_json
    if inputs.relabel is not None and len(tasks) > 1:
        raise ValueError("--relabel takes one --task at a time.")
    if not any(one.names_a_small_model for one in each):
        if shift or learner:
            raise ValueError(f"--shift and --learner are for a training run, and {model[0]} is not one.")
        numbered = [f"{part}_{index + 1}" for index in range(len(each) * len(tasks)) for part in _OF_TEXT]
        common.deliver(lambda: _of_language_models(each, tasks, metric), [*_OF_TEXT, *numbered], *delivery)
        return
    if len(each) > 1 or len(tasks) > 1 or metric:
        raise ValueError(
            "A training run is evaluated alone: with one --model, at most one --task, no --metric."
        )
    shifts = {text: _changes(text) for text in shift if text != "none"} if shift else None
    common.deliver(lambda: _of_run(each[0], shifts, learner), [*error_parts(shifts), "rules"], *delivery)


def _of_run(inputs: Inputs, shifts: dict[str, Any] | None, learners: list[str] | None) -> "icl.Report":
    model, [task], drawing = inputs.model_and_tasks()
    if isinstance(task, icl.TokenTask):
        if learners:
            raise ValueError("--learner is for regression. A token task is compared with its exact rules.")
        return _of_token_task(inputs, model, task, drawing["shots"], shifts or {})
    return icl.study_regression(
        model,
        task,
        shots=drawing["shots"],
        shifts=shifts,
        learners=common.choice(learners or None),
        **inputs.given("n", "seed", "scheme", "memory_gb"),
    )


def _of_token_task(inputs: Inputs, model: Any, task: Any, shots: int, shifts: dict[str, Any]) -> "icl.Report":
    def drawn(shots: int = shots, seen: bool = False, **changes: Any) -> Any:
        prompts = task.shifted(**changes).prompts(model, shots=shots, seen=seen, **inputs.given("n", "seed"))
        return prompts.under(inputs.scheme)

    options = inputs.given("memory_gb")
    results: dict[str, Any] = {
        "errors": icl.error_curves(model, drawn(), **options),
        "rules": icl.rule_distances(model, drawn(**task.telling_changes()), **options),
    }
    for number, (name, changes) in enumerate(shifts.items(), 1):
        curves: Any = icl.error_curves(model, drawn(**changes), **options)
        results[f"shift_{number}"] = replace(curves, condition=name)
    return icl.Report(f"{model.cfg.model_name} on {task.name}", results, "errors")


def _of_language_models(each: Sequence[Inputs], names: Sequence[str], metric: str | None) -> "icl.Report":
    found = {inputs.model: _of_language_model(inputs, names, metric) for inputs in each}
    title = f"{', '.join(found)} on {', '.join(names)}"
    cases = {
        f"{model} on {task}": parts for model, of_tasks in found.items() for task, parts in of_tasks.items()
    }
    if len(cases) == 1:
        return icl.Report(title, cases[title], "errors")
    by_model = {
        model: icl.join({task: parts["errors"] for task, parts in of_tasks.items()}, "task")
        for model, of_tasks in found.items()
    }
    results = {"errors": icl.join(by_model, "model")}
    for number, (case, parts) in enumerate(cases.items(), 1):
        results |= {
            f"{name}_{number}": replace(part, heading=f"{case}: {part.heading}")
            for name, part in parts.items()
        }
    leading = [name for name in results if name.startswith("errors")]
    return icl.Report(title, dict(results), "errors", leading)


def _of_language_model(inputs: Inputs, names: Sequence[str], metric: str | None) -> dict[str, dict[str, Any]]:
    """The parts of each task's report. Only one model is in memory at a time."""
    model, tasks, drawing = inputs.model_and_tasks(*names[1:])
    options = inputs.given("memory_gb")
    found: dict[str, dict[str, Any]] = {}
    for name, task in zip(names, tasks, strict=True):
        [prompts] = inputs.prompts(model, [task], drawing, None)
        found[name] = {"errors": icl.error_curves(model, prompts, metric=metric, seed=inputs.seed, **options)}
        if prompts.origin.has_few_answers:
            found[name]["classes"] = icl.classify(model, prompts, **options)
    return found


def error_parts(shifts: Sized | None = None) -> list[str]:
    """The parts that ``study_regression`` may give."""
    count = _USUAL_SHIFTS if shifts is None else len(shifts)
    return ["errors", *(f"shift_{index + 1}" for index in range(count))]


def _changes(text: str) -> dict[str, str | int]:
    entries = [entry.strip().partition("=") for entry in text.split(",")]
    if not all(key and value for key, _, value in entries):
        raise ValueError(f"Cannot read the shift {text!r}. Write it as scale=3, or as noise=1,shots=30.")
    return {key: _setting(value) for key, _, value in entries}


def _setting(text: str) -> str | int:
    if text.isdecimal():
        return int(text)
    return {"true": True, "false": False}.get(text.lower(), text)
