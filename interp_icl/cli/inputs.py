"""The options that name a model and its prompts, shared by the commands that analyse one."""

import functools
import inspect
import json
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import interp_icl as icl
from interp_icl.cli import common

_READING = ("columns", "header", "sheet")
_LAYOUT = ("shared", "template", "instruction", "chat", "chat_option", "bos")
TASK_OPTIONS = ("task", "shots", "scheme", *_READING, *_LAYOUT)


@dataclass(frozen=True)
class Inputs:
    model: Annotated[str, Option(help="A Hugging Face id, a model folder or a run folder.")]
    task: Annotated[
        str | None,
        Option(metavar="FILE_OR_NAME", help="A file of pairs or a built-in task. A run defaults to its own."),
    ] = None
    n: Annotated[int | None, Option(help="How many prompts.  [default: suits the command]")] = None
    shots: Annotated[int | None, Option(help="Demonstrations.  [default: 10; for a run, its own]")] = None
    shared: Annotated[bool, Option("--shared", help="The same demonstrations in all prompts.")] = False
    template: Annotated[str | None, Option(help=r"The text of a pair.  [default: Q: {x}\nA: {y}\n\n]")] = None
    instruction: Annotated[str | None, Option(help="Text before the demonstrations.")] = None
    chat: Annotated[bool, Option("--chat", help="Use the model's chat template.")] = False
    chat_option: Annotated[
        list[str] | None,
        Option(metavar="NAME=JSON", help="A variable of that template, as enable_thinking=false."),
    ] = None
    bos: Annotated[bool, Option(help="Start with the beginning-of-sequence token.")] = True
    columns: Annotated[
        tuple[str, str] | None,
        Option(metavar="INPUT OUTPUT", help="The columns of every pair file. Join several inputs by commas."),
    ] = None
    header: Annotated[bool, Option(help="Each pair file's first row names its columns.")] = True
    sheet: Annotated[str | None, Option(help="The sheet of every workbook.")] = None
    scheme: common.Scheme = None
    device: common.Device = "cpu"
    device_map: Annotated[
        str | None,
        Option(help="Spread the model with Accelerate: auto, balanced, sequential, or a map as JSON."),
    ] = None
    offload_folder: Annotated[
        Path | None, Option(metavar="DIR", help="For weights that the map puts on disk.")
    ] = None
    dtype: Annotated[str | None, Option(help="float32 (default), bfloat16, float16 or float64.")] = None
    revision: Annotated[str | None, Option(help="A hub branch, tag or commit.")] = None
    step: common.Step = None
    memory_gb: common.Memory = None
    seed: common.Seed = 0
    out: common.Out = None
    overwrite: common.Overwrite = False
    as_json: common.Json = False

    def given(self, *names: str) -> dict[str, Any]:
        """Those of the options that differ from their defaults."""
        return {name: getattr(self, name) for name in names if getattr(self, name) != getattr(Inputs, name)}

    def loaded(self) -> Any:
        return icl.load_model(self.model, **self.loading())

    def loading(self) -> dict[str, Any]:
        """The keywords of ``load_model``."""
        options = self.given("device", "device_map", "offload_folder", "dtype", "revision", "step")
        if self.device_map and self.device_map.lstrip().startswith("{"):
            options["device_map"] = _parsed_json("--device-map", self.device_map)
        return options

    def model_and_tasks(self, *others: str) -> tuple[Any, list[Any], dict[str, Any]]:
        """The model; ``--task`` and any other named tasks; and the keywords for drawing their prompts."""
        from interp_icl.models.checkpoints import is_run, read_about

        reading, drawing = self.given(*_READING), self.given(*_LAYOUT)
        if is_run(folder := Path(self.model).expanduser()) and "task" in read_about(folder)["config"]:
            if unused := reading | drawing:
                raise ValueError(
                    f"The {min(unused)} option is for language models, and {self.model} is a training run."
                )
            model = self.loaded()
            tasks: list[Any] = [icl.training_task(model, name) for name in (self.task, *others)]
            drawing["shots"] = model.cfg.training_run["shots"]
        else:
            # Files first, so that a mistake in one costs no download.
            tasks = _text_tasks(self.task, others, reading)
            model = self.loaded()
            if self.template is not None:  # shells make real line breaks awkward
                drawing["template"] = self.template.replace(r"\n", "\n").replace(r"\t", "\t")
            if entries := [entry.partition("=") for entry in drawing.pop("chat_option", ())]:
                drawing["chat_options"] = {
                    name: _parsed_json("--chat-option", text) for name, _, text in entries
                }
            for task in tasks:
                common.say(task, sys.stderr)
        return model, tasks, drawing | self.given("shots")

    def model_and_prompts(self, *others: str, n: tuple[int, int] | None = None) -> tuple[Any, list[Any]]:
        """The model, and prompts from each task."""
        model, tasks, drawing = self.model_and_tasks(*others)
        return model, self.prompts(model, tasks, drawing, n)

    def prompts(
        self, model: Any, tasks: list[Any], drawing: dict[str, Any], n: tuple[int, int] | None
    ) -> list[Any]:
        """Prompts from each task. ``n`` is the default count for text, and for regression."""
        if n and not self.shared:
            drawing["n"] = n[isinstance(tasks[0], icl.RegressionTask)]
        drawing |= self.given("n")
        # A second task with the same seed could be the same prompts again.
        prompts = [task.prompts(model, seed=self.seed + index, **drawing) for index, task in enumerate(tasks)]
        prompts = [own.under(self.scheme) for own in prompts]
        common.say(prompts[0][0], sys.stderr)
        return prompts


def command(*parts: str, without: tuple[str, ...] = ()) -> Callable[[Callable[..., Any]], Any]:
    """Give a function of ``(inputs, its own options)`` the options of ``Inputs``, and deliver its report.

    Args:
        parts: Every part that the report may have, the main one first.
    """

    def decorate(function: Callable[..., Any]) -> Any:
        shared = [p for p in inspect.signature(Inputs).parameters.values() if p.name not in without]
        own = list(inspect.signature(function).parameters.values())[1:]

        def run(**options: Any) -> None:
            inputs = Inputs(**{parameter.name: options.pop(parameter.name) for parameter in shared})
            job = functools.partial(function, inputs, **options)
            common.deliver(job, parts, inputs.out, inputs.overwrite, inputs.as_json)

        ordered = [p.replace(kind=p.KEYWORD_ONLY) for p in (*shared[:2], *own, *shared[2:])]
        run.__name__, run.__doc__ = function.__name__, function.__doc__
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in ordered}
        vars(run)["__signature__"] = inspect.Signature(ordered)
        return run

    return decorate


def _parsed_json(option: str, text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise ValueError(f"{option} is not valid JSON: {error}.") from None


def parse_heads(text: str) -> list[tuple[int, int]]:
    found = [re.fullmatch(r"L?(\d+)[.H](\d+)", part.strip(), re.IGNORECASE) for part in text.split(",")]
    if not all(found):
        raise ValueError(f"Cannot read {text!r} as heads. Write them as 5.1,7.10 or L5H1,L7H10.")
    return [(int(match[1]), int(match[2])) for match in found if match]


def _text_tasks(name: str | None, others: tuple[str, ...], reading: dict[str, Any]) -> list[Any]:
    """Each reading option holds for every file that it can describe, and must describe at least one."""
    from interp_icl.tasks.files.reading import WORKBOOKS
    from interp_icl.tasks.text import names_a_file

    if name is None:
        raise ValueError(
            "--model is not a regression run, so --task is needed: a file of pairs, or a built-in task."
        )

    def describes(option: str, source: str) -> bool:
        return Path(source).suffix.lower() in WORKBOOKS if option == "sheet" else names_a_file(source)

    sources = [name, *others]
    options = [{key: value for key, value in reading.items() if describes(key, own)} for own in sources]
    for unused in set(reading).difference(*options):  # the reader says why it does not fit
        options[0][unused] = reading[unused]
    further = [_further_task(source, own) for source, own in zip(others, options[1:], strict=True)]
    return [icl.TextTask.named(name, **options[0]), *further]


def _further_task(source: str, reading: dict[str, Any]) -> Any:
    """A file that names its columns input and output is read by those, unless it has the given ones."""
    from interp_icl.tasks.files.reading import has_usual_columns

    sheet = {"sheet": reading["sheet"]} if "sheet" in reading else {}
    if reading == sheet or not has_usual_columns(Path(source), **sheet):
        return icl.TextTask.named(source, **reading)
    if "columns" in reading:
        with suppress(ValueError):
            return icl.TextTask.named(source, **reading)
    return icl.TextTask.named(source, **sheet)
