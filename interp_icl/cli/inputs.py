"""The options that name a model and its prompts, shared by the commands that analyse one."""

import functools
import inspect
import json
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from typer import Option

import interp_icl as icl
from interp_icl.cli import common

_READING = ("columns", "header", "sheet")
_FORMAT = ("shared", "sets", "balanced", "template", "instruction", "chat", "chat_option")
_LAYOUT = (*_FORMAT, "bos")
_OF_DEMONSTRATIONS = ("shots", "scheme", "relabel", *_FORMAT)
TASK_OPTIONS = ("task", "shots", "scheme", "relabel", *_READING, *_LAYOUT)
_TAKE_CONTRASTS = ("ablate", "circuits", "probe")
_PART_OF_A_DEMONSTRATION = re.compile("demonstrations|template|inputs|labels")


class Counts(NamedTuple):
    """A command's default number of prompts."""

    text: int
    regression: int


@dataclass(frozen=True)
class Inputs:
    """The name of a command, and its shared options."""

    command: str
    model: Annotated[str, Option(help="A Hugging Face id, a model folder or a run folder.")]
    task: Annotated[
        str | None,
        Option(
            metavar="FILE_OR_NAME",
            help="A file of pairs or a built-in task; for ablate, circuits and probe, also a file of "
            "clean and corrupted texts. A run defaults to its own.",
        ),
    ] = None
    n: Annotated[int | None, Option(help="How many prompts.  [default: suits the command]")] = None
    shots: Annotated[int | None, Option(help="Demonstrations.  [default: 10; for a run, its own]")] = None
    shared: Annotated[bool, Option("--shared", help="The same demonstrations in all prompts.")] = False
    sets: Annotated[int | None, Option(help="Ask the same queries after this many shared sets.")] = None
    balanced: Annotated[bool, Option("--balanced", help="Show every label equally often.")] = False
    relabel: Annotated[
        str | None,
        Option(help="New labels for --task: symbols, which mean nothing by themselves, or flipped."),
    ] = None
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
    separator: Annotated[
        str | None,
        Option(help=r"Between a clean or corrupted text and its answer, as '' or '\n'.  [default: a space]"),
    ] = None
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

    @property
    def names_a_small_model(self) -> bool:
        """Whether ``--model`` is a run that has a task of its own."""
        from interp_icl.models.checkpoints import is_run, read_about

        folder = Path(self.model).expanduser()
        return is_run(folder) and "task" in read_about(folder)["config"]

    def loaded(self) -> Any:
        return icl.load_model(self.model, **self.loading())

    def loading(self) -> dict[str, Any]:
        """The keywords of ``load_model``."""
        options = self.given("device", "device_map", "offload_folder", "dtype", "revision", "step")
        if self.device_map and self.device_map.lstrip().startswith("{"):
            options["device_map"] = _parsed_json("--device-map", self.device_map)
        return options

    def model_and_tasks(
        self, *others: str, need_pairs: Mapping[str, Any] | None = None
    ) -> tuple[Any, list[Any], dict[str, Any]]:
        """The model; ``--task`` and any other named tasks; and the keywords for drawing their prompts.

        Args:
            need_pairs: The command's options that a contrast cannot take, each with whether it was given.
        """
        if self.names_a_small_model:
            return self._run_and_tasks(others)
        tasks = self._language_tasks(others, need_pairs or {})  # first, so that a mistake costs no download
        drawing = self._layout()
        model = self.loaded()
        for task in tasks:
            common.say(task, sys.stderr)
        return model, tasks, drawing

    def _run_and_tasks(self, others: tuple[str, ...]) -> tuple[Any, list[Any], dict[str, Any]]:
        if unused := self.given(*_READING, *_LAYOUT, "separator", "relabel"):
            raise ValueError(
                f"The {min(unused)} option is for language models, and {self.model} is a training run."
            )
        model = self.loaded()
        tasks = [icl.training_task(model, common.choice(name)) for name in (self.task, *others)]
        return model, tasks, {"shots": model.cfg.training_run["shots"]} | self.given("shots")

    def _language_tasks(self, others: tuple[str, ...], need_pairs: Mapping[str, Any]) -> list[Any]:
        from interp_icl.cli.tasks import text_tasks
        from interp_icl.tasks.files.contrasts import holds_contrast

        if self.task is None:
            raise ValueError(
                "--model is not a small model's run, so --task is needed: a file of pairs, or a built-in "
                "task."
            )
        try:
            tasks = text_tasks([self.task, *others], self.given(*_READING))
        except ValueError:
            if self.columns or not holds_contrast(Path(self.task), self.sheet):
                raise
            return [self._contrast(self.task, need_pairs)]
        if self.separator is not None:
            raise ValueError(
                f"--separator is for a file of clean and corrupted texts, and {self.task} is read as pairs. "
                "The text between an input and its output is set by --template."
            )
        if self.relabel is not None:
            tasks[0] = tasks[0].relabelled(common.choice(self.relabel), self.seed)
        return tasks

    def _contrast(self, path: str, need_pairs: Mapping[str, Any]) -> Any:
        from interp_icl.tasks.contrast import Contrast

        about = f"{path} holds clean and corrupted texts"
        if self.command not in _TAKE_CONTRASTS:
            raise ValueError(
                f"The {self.command} command needs demonstrations, and {about}. "
                f"The commands that take such a file are: {', '.join(_TAKE_CONTRASTS)}."
            )
        flags = {f"--{name.replace('_', '-')}": True for name in self.given(*_OF_DEMONSTRATIONS)}
        flags["--no-header"] = not self.header
        for flag, is_given in (flags | dict(need_pairs)).items():
            if is_given:
                raise ValueError(f"{flag} is for a task of pairs, and {about}. Leave that option out.")
        separator = self.separator and _unescaped(self.separator)
        return Contrast.from_file(path, self.sheet, separator=separator)

    def _layout(self) -> dict[str, Any]:
        layout = self.given(*_LAYOUT, "shots")
        if "template" in layout:
            layout["template"] = _unescaped(layout["template"])
        if entries := [entry.partition("=") for entry in layout.pop("chat_option", ())]:
            layout["chat_options"] = {name: _parsed_json("--chat-option", text) for name, _, text in entries}
        return layout

    def model_and_prompts(
        self, *others: str, n: Counts | None = None, need_pairs: Mapping[str, Any] | None = None
    ) -> tuple[Any, list[Any]]:
        """The model, and prompts from each task."""
        model, tasks, drawing = self.model_and_tasks(*others, need_pairs=need_pairs)
        return model, self.prompts(model, tasks, drawing, n)

    def model_prompts_and_reference(
        self, reference: str | None, positions: str, n: Counts | None = None
    ) -> tuple[Any, Any, Any]:
        """The reference is drawn from ``--reference``, or is a contrast's corrupted texts, or is None."""
        others = [reference] if reference else []
        need_pairs = {"--reference": reference} | positions_option(positions)
        model, [prompts, *rest] = self.model_and_prompts(*others, n=n, need_pairs=need_pairs)
        return model, prompts, rest[0] if rest else None

    def prompts(self, model: Any, tasks: list[Any], drawing: dict[str, Any], n: Counts | None) -> list[Any]:
        """Prompts from each task. A contrast gives its clean prompts, and its corrupted ones or None."""
        from interp_icl.tasks.contrast import Contrast

        if isinstance(contrast := tasks[0], Contrast):
            count = self.n
            if count is None and n:
                count = min(n.text, len(set(contrast.rows)))
            prompts: list[Any] = list(contrast.prompts(model, count, self.seed, self.bos))
        else:
            if n and not (self.shared or self.sets):
                drawing["n"] = n.regression if model.tokenizer is None else n.text
            drawing |= self.given("n")
            # A second task with the same seed could be the same prompts again.
            prompts = [
                task.prompts(model, seed=seed, **drawing).under(self.scheme)
                for seed, task in enumerate(tasks, self.seed)
            ]
        common.say(prompts[0][0], sys.stderr)
        return prompts


Decorator = Callable[[Callable[..., Any]], Any]


def command(*parts: str, without: tuple[str, ...] = ()) -> Decorator:
    """As ``with_inputs``, for a function that gives a report, which is then delivered.

    Args:
        parts: Every part that the report may have, the main one first.
    """

    def decorate(function: Callable[..., Any]) -> Any:
        @functools.wraps(function)
        def delivering(inputs: Inputs, **options: Any) -> None:
            job = functools.partial(function, inputs, **options)
            common.deliver(job, parts, inputs.out, inputs.overwrite, inputs.as_json)

        return with_inputs(function.__name__, without)(delivering)

    return decorate


def with_inputs(name: str, without: tuple[str, ...] = ()) -> Decorator:
    """Give a function of ``(inputs, its own options)`` the options of ``Inputs`` that it lacks."""

    def decorate(function: Callable[..., Any]) -> Any:
        own = _options(function)
        left_out = {
            *without,
            *(option.name for option in own),
            *["separator"] * (name not in _TAKE_CONTRASTS),
        }
        shared = [option for option in _options(Inputs) if option.name not in left_out]

        def run(**options: Any) -> None:
            given = {option.name: options.pop(option.name) for option in shared}
            function(Inputs(name, given.pop("model", ""), **given), **options)

        ordered = sorted([*own, *shared], key=lambda option: option.name not in ("model", "task"))
        run.__name__ = name
        run.__doc__ = function.__doc__
        run.__annotations__ = {option.name: option.annotation for option in ordered}
        vars(run)["__signature__"] = inspect.Signature(ordered)
        return run

    return decorate


def _options(function: Callable[..., Any]) -> list[inspect.Parameter]:
    """All parameters but the first, as keywords."""
    _, *parameters = inspect.signature(function).parameters.values()
    return [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters]


def positions_option(positions: str) -> dict[str, bool]:
    """``--positions`` as an entry of ``need_pairs``."""
    return {f"--positions {positions}": _PART_OF_A_DEMONSTRATION.search(positions) is not None}


def _unescaped(text: str) -> str:
    """Shells make real line breaks awkward."""
    return text.replace(r"\n", "\n").replace(r"\t", "\t")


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
