"""Write api.md and cli.md from the code. A test fails when they are out of date."""

import dataclasses
import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from typer.main import get_command

import interp_icl as icl
from interp_icl.cli.app import app

SECTIONS = {
    "Models": ("models",),
    "Tasks and prompts": ("tasks", "prompts"),
    "Analyses": ("methods", "theory", "overviews"),
    "Your own questions, edits, metrics and processes": ("engine", "cluster"),
    "Training and learners": ("training", "learners"),
    "Results": ("results", "stored"),
}
ENGINE_OPTIONS = {"memory_gb", "batch_size", "fast", "progress"}
INTERNAL = (
    "_",
    "sees",
    "predicting",
    "in_order",
    "other_orders",
    "token_at",
    "arrange",
    "describe",
    "rows",
    "corrupted",
    "numbered",
    "attending_as",
    "last_tokens",
)
API = """# API reference

Every name is in `interp_icl`, and `help(name)` has its details. `**options` of an analysis are
[those of the engine](engine.md#options-of-every-analysis). Every result has `to_frame()`, `plot(ax=None)`,
`notes()`, `to_csv(path)`, `save(path)`, `settings` and [`queries`](statistics.md#intervals). Those with a
value for each prompt can also be [selected from, subtracted and joined](results.md)."""
CLI = """# Command reference

`python -m interp_icl` is the same as `interp-icl`. Progress goes to stderr. Bad input ends in one message
there, and exit status 1."""


def row(*cells: str) -> str:
    return f"| {' | '.join(cell.replace('|', '&#124;') for cell in cells)} |"


def table(*names: str) -> str:
    return f"\n{row(*names)}\n{'|---' * len(names)}|"


def summary(thing: Any) -> str:
    return (inspect.getdoc(thing) or "").partition("\n")[0].replace("``", "`")


def call(name: str, function: Any) -> str:
    parameters = dict(inspect.signature(function).parameters)
    parameters.pop("self", None)
    if set(parameters) >= ENGINE_OPTIONS:
        parameters = {key: parameter for key, parameter in parameters.items() if key not in ENGINE_OPTIONS}
        parameters["options"] = inspect.Parameter("options", inspect.Parameter.VAR_KEYWORD)
    return f"`{name}{inspect.Signature([p.replace(annotation=p.empty) for p in parameters.values()])}`"


def entries(name: str, thing: Any) -> Iterator[str]:
    if inspect.isfunction(thing):
        yield row(call(name, thing), summary(thing))
        return
    axes = getattr(thing, "axes", {})
    tensors = [f"`{field}` [{', '.join(axes[field])}]" for field in axes if field != "queries"]
    settings = dataclasses.is_dataclass(thing) and (
        name.endswith("Config") or name in ("Edit", "Metric", "RegressionTask")
    )
    names = [field.name for field in dataclasses.fields(thing)] if settings else []
    fields = [f"`{field}`" for field in names if not field.startswith("_")]
    listed = ", ".join(tensors or fields)
    yield row(f"`{name}`", summary(thing) + f" It has {listed}." * bool(listed))
    if name in (
        "TextTask",
        "Contrast",
        "Sweep",
        "RegressionTask",
        "ConceptVector",
        "Report",
        "Run",
        "Prompts",
    ):
        for member in vars(thing):
            own = getattr(thing, member)
            if not member.startswith(INTERNAL) and inspect.isroutine(own) and callable(own) and own.__doc__:
                yield row(call(f"{name}.{member}", own), summary(own))


def api() -> Iterator[str]:
    yield API
    public = {name: getattr(icl, name) for name in icl.__all__}
    for title, packages in SECTIONS.items():
        yield f"\n## {title}\n{table('Name', 'Purpose')}"
        for name, thing in sorted(public.items(), key=lambda entry: entry[1].__module__):
            if thing.__module__.split(".")[1] in packages:
                yield from entries(name, thing)


def option(parameter: Any) -> str:
    text, _, stated = (parameter.help or "").partition("  [default: ")
    flag = parameter.default is None or parameter.default is False
    default = "required" if parameter.required else stated[:-1] or ("" if flag else str(parameter.default))
    names = " / ".join(parameter.opts + parameter.secondary_opts)
    return row(f"`{names}`", f"`{default}`" if "{" in default else default, text)


def cli() -> Iterator[str]:
    commands: Any = get_command(app).commands  # type: ignore[attr-defined]
    rows = {name: {option(p): p.opts[0] for p in own.params} for name, own in commands.items()}
    shared = {line: flag for line, flag in rows["dual"].items() if line in rows["ablate"]}
    yield f"{CLI}\n\n## Shared options\n{table('Option', 'Default', 'Meaning')}"
    yield from shared
    for name, own in rows.items():
        taken, left = (
            [f"`{shared[line]}`" for line in shared if (line in own) == yes] for yes in (True, False)
        )
        if len(taken) < len(left):
            which = f"the shared {', '.join(taken)}"
        else:
            which = "the shared options" + f" except {', '.join(left)}" * bool(left)
        yield f"\n## {name}\n\n{commands[name].help}\nIt takes {which}."
        if lines := [line for line in own if line not in shared]:
            yield "\n".join([table("Option", "Default", "Meaning"), *lines])


PAGES = {"api.md": api, "cli.md": cli}

if __name__ == "__main__":
    for page, lines in PAGES.items():
        Path(__file__).with_name(page).write_text("\n".join(lines()) + "\n", encoding="utf-8")
