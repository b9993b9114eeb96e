"""Write api.md and cli.md from the code. A test fails when they are out of date."""

import dataclasses
import inspect
import re
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from typer.main import get_command

import interp_icl as icl
from interp_icl.cli.app import app

LINE_WIDTH = 120


@dataclasses.dataclass(frozen=True)
class Topic:
    """A section of a page.

    Attributes:
        about: One sentence, with a link to the manual.
        packages: The folders or modules of ``interp_icl`` whose public names belong here.
        names: Commands, or names that belong here although their package does not.
    """

    title: str
    about: str
    packages: Sequence[str] = ()
    names: Sequence[str] = ()


API_OPENING = """# API reference

This page lists every public name, for looking things up. All are in `interp_icl`, which the manual imports
as `icl`, and `help(icl.NAME)` gives the details of each."""

MAIN_NAMES = {
    "load_model": ("Opens a Hugging Face model, a local folder or a training run.", "models.md"),
    "TextTask": ("Holds input-output pairs, and draws few-shot prompts from them.", "prompts.md"),
    "Contrast": ("Holds your own clean and corrupted texts, and makes prompts of both.", "contrasts.md"),
    "RegressionTask": ("Draws functions for a small model to learn in context.", "regression.md"),
    "train": ("Trains a small in-context learner, or fine-tunes a language model.", "training.md"),
    "evaluate_controls": ("Says whether the model learns from the demonstrations.", "statistics.md"),
    "ablate_heads": ("Measures the effect of ablating each attention head alone.", "ablation.md"),
    "find_circuit": ("Searches for the edges between heads and MLPs that do a task.", "edge-circuits.md"),
    "probe_layers": ("Fits a linear probe to each layer, and scores it on held-out prompts.", "probes.md"),
    "concept_vector": ("Extracts a vector that stands in for the demonstrations.", "concepts.md"),
    "Edit": ("Describes one change to the model's activations.", "engine.md"),
    "sweep": ("Measures the effect of each of your own edits.", "own-analysis.md"),
    "activations": ("Reads the model's activations at the tokens that you choose.", "own-analysis.md"),
    "join": ("Puts the results of several tasks, models or seeds side by side.", "results.md"),
    "load_result": ("Opens a result that you or a command saved.", "results.md"),
}

API_CONVENTIONS = """In the tables below, square brackets name the axes of a tensor, and `**options` stands
for [the options that every analysis takes](engine.md#options-of-every-analysis). Each topic lists its classes
of result last. Every result has `findings()`, `to_frame()`, `plot(ax=None)`, `notes()`, `to_csv(path)`,
`save(path)`, `settings` and [`queries`](statistics.md#intervals). Those with a value for each prompt can
also be [selected from, subtracted and joined](results.md)."""

API_TOPICS = [
    Topic(
        "Models",
        "These [load a model](models.md), build a small one, and check what works on an architecture.",
        packages=["models", "overviews.support"],
        names=["Support"],
    ),
    Topic(
        "Tasks and prompts",
        "A task is a source of examples, and [prompts](prompts.md) are the model inputs drawn from it.",
        packages=["tasks", "prompts"],
    ),
    Topic(
        "Scoring",
        "These measure how well a model does a task, such as [few-shot classification](few-shot.md) or "
        "[regression](regression.md), beside controls and classical learners.",
        packages=["methods.scoring", "learners"],
        names=["Scores", "Controls", "Classification", "ErrorCurves", "ShotCurves", "RuleDistances"],
    ),
    Topic(
        "Heads",
        "These find which attention heads matter by [ablating them](ablation.md), and show where they look.",
        packages=["methods.heads", "results.heads", "results.head_kinds", "results.pruning"],
        names=["Attention", "HeadScores"],
    ),
    Topic(
        "Circuits",
        "These show how the parts of a model work together, by [a search over edges](edge-circuits.md) or by "
        "[patching and cutting paths](circuits.md).",
        packages=["methods.circuits", "results.mib"],
        names=["Circuit", "EdgeCircuit", "EdgeScores", "CircuitComparison", "Formation", "Saliency"],
    ),
    Topic(
        "Probes",
        "These ask what can be read from hidden states, by [linear probes](probes.md) or by "
        "[the logit lens](information-flow.md).",
        packages=["methods.probes", "results.probes", "results.lens"],
    ),
    Topic(
        "Vectors",
        "A [concept vector](concepts.md) is one vector that makes a model do a task with no demonstrations.",
        packages=["methods.vectors"],
    ),
    Topic(
        "Training",
        "These [train small models](training.md), alone or in [grids of runs](grids.md), and open the runs.",
        packages=["training", "overviews.demo"],
        names=["TrainingCurve", "RunGrid"],
    ),
    Topic(
        "Theory: Bayesian averaging",
        "These test [the account of in-context learning as Bayesian model averaging](bayes.md).",
        packages=["theory.bayes"],
    ),
    Topic(
        "Theory: the dual model",
        "These rebuild an attention head as one step of gradient descent on [a dual model](dual-model.md).",
        packages=["theory.dual"],
    ),
    Topic(
        "Theory: explicit descent",
        "These [compare in-context learning with gradient descent](gradient-descent.md) and fine-tuning.",
        packages=["theory.descent"],
        names=["LayerFits"],
    ),
    Topic(
        "Theory: training a deep network in context",
        "These build a transformer whose forward pass [trains a deep network](deep-descent.md).",
        packages=["theory.deep_descent"],
    ),
    Topic(
        "Theory: heads in sparse regression",
        "These ask whether [only the first layer needs many heads](sparse-regression.md).",
        packages=["theory.sparse"],
    ),
    Topic(
        "Theory: order invariance",
        "These measure how [the order of the demonstrations](invariance.md) changes a model's output.",
        packages=["theory.invariance"],
    ),
    Topic(
        "Your own analyses",
        "With these you [edit and read activations yourself](own-analysis.md), define a metric, and "
        "[manage long jobs](scale.md).",
        packages=["engine", "cluster"],
        names=["Activations", "Sweep"],
    ),
    Topic(
        "Results",
        "These are the kinds of result that many analyses share, and the tools to "
        "[combine, report and open results](results.md).",
        packages=["results", "stored"],
    ),
]

CLI_OPENING = """# Command reference

This page lists every command with its options. Run one as `interp-icl COMMAND`, or as
`python -m interp_icl COMMAND`.

A command prints [a summary of its findings](results.md#reports). `--out DIR` saves the results and a page
with their pictures, and `--json` prints every finding, table and note. Progress goes to stderr. Bad input
ends in one message there, and exit status 1."""

SHARED_OPTIONS = Topic("Shared options", "Many commands take these options. Each command says which of them.")

CLI_TOPICS = [
    Topic(
        "Getting started",
        "These try the package out, and [check what works on your model](models.md#a-new-architecture).",
        names=["demo", "check"],
    ),
    Topic(
        "Studying a task",
        "These score a model on a task, and then [look for how it does the task](investigation.md).",
        names=["eval", "ablate", "circuits", "probe", "concept"],
    ),
    Topic(
        "Training",
        "These [train models](training.md), one at a time or in [grids of runs](grids.md).",
        names=["train", "grid"],
    ),
    Topic(
        "Testing a theory",
        "These test [the Bayesian account](bayes.md), [the dual model](dual-model.md), "
        "[explicit descent](gradient-descent.md) and [order invariance](invariance.md).",
        names=["regret", "dual", "gradients", "invariance"],
    ),
]

ENGINE_OPTIONS = {"memory_gb", "batch_size", "fast", "progress"}
CLASSES_WITH_SETTINGS = {"Edit", "Metric", "RegressionTask"}  # besides every ...Config
CLASSES_WITH_METHODS = {
    "TextTask",
    "Contrast",
    "Sweep",
    "RegressionTask",
    "ConceptVector",
    "Report",
    "Run",
    "Prompts",
}
INTERNAL_PREFIXES = (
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


def row(*cells: str) -> str:
    escaped = [cell.replace("|", "&#124;") for cell in cells]
    return f"| {' | '.join(escaped)} |"


def table_head(*columns: str) -> str:
    return f"\n{row(*columns)}\n{'|---' * len(columns)}|"


def wrapped(text: str) -> str:
    return textwrap.fill(text, LINE_WIDTH, break_long_words=False, break_on_hyphens=False)


def link_to_heading(heading: str) -> str:
    anchor = re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-")
    return f"[{heading}](#{anchor})"


def section_opening(topic: Topic) -> str:
    return f"\n## {topic.title}\n\n{wrapped(topic.about)}"


def summary(thing: Any) -> str:
    """The first line of a docstring."""
    docstring = inspect.getdoc(thing) or ""
    return docstring.partition("\n")[0].replace("``", "`")


def signature(name: str, function: Any) -> str:
    """A call without annotations, in which the engine's options are folded into ``**options``."""
    parameters = dict(inspect.signature(function).parameters)
    parameters.pop("self", None)
    if set(parameters) >= ENGINE_OPTIONS:
        parameters = {key: parameter for key, parameter in parameters.items() if key not in ENGINE_OPTIONS}
        parameters["options"] = inspect.Parameter("options", inspect.Parameter.VAR_KEYWORD)
    bare = [parameter.replace(annotation=parameter.empty) for parameter in parameters.values()]
    return f"`{name}{inspect.Signature(bare)}`"


def listed_fields(name: str, cls: type) -> list[str]:
    """A result's tensors with their axes, or the fields of a class that holds settings."""
    if name.endswith("Config") or name in CLASSES_WITH_SETTINGS:
        return [f"`{field.name}`" for field in dataclasses.fields(cls) if not field.name.startswith("_")]
    axes = getattr(cls, "axes", {})
    return [f"`{field}` [{', '.join(axes[field])}]" for field in axes if field != "queries"]


def method_rows(name: str, cls: type) -> Iterator[str]:
    for member in vars(cls):
        method = getattr(cls, member)
        is_documented = inspect.isroutine(method) and callable(method) and method.__doc__
        if is_documented and not member.startswith(INTERNAL_PREFIXES):
            yield row(signature(f"{name}.{member}", method), summary(method))


def name_rows(name: str) -> Iterator[str]:
    thing = getattr(icl, name)
    if inspect.isfunction(thing):
        yield row(signature(name, thing), summary(thing))
        return
    purpose = summary(thing)
    if fields := listed_fields(name, thing):
        purpose += f" It has {', '.join(fields)}."
    yield row(f"`{name}`", purpose)
    if name in CLASSES_WITH_METHODS:
        yield from method_rows(name, thing)


def topic_of(name: str) -> Topic:
    """The topic that lists a name, or else the first one that has its package."""
    for topic in API_TOPICS:
        if name in topic.names:
            return topic
    module = getattr(icl, name).__module__
    for topic in API_TOPICS:
        if any(f"{module}.".startswith(f"interp_icl.{package}.") for package in topic.packages):
            return topic
    raise ValueError(f"Add the package of {module} to one of the API_TOPICS.")


def reading_order(name: str) -> tuple[bool, bool, str]:
    """The main names come first and classes of result last. Names of one module stay together."""
    thing = getattr(icl, name)
    is_result = inspect.isclass(thing) and issubclass(thing, icl.Result)
    return is_result, name not in MAIN_NAMES, thing.__module__


def api() -> Iterator[str]:
    yield API_OPENING
    yield f"\n## The {len(MAIN_NAMES)} names that cover most work"
    yield table_head("Name", "What it does", "Manual")
    for name, (purpose, file) in MAIN_NAMES.items():
        yield row(f"`{name}`", purpose, f"[{file}]({file})")

    yield "\n## Contents\n"
    for topic in API_TOPICS:
        yield f"- {link_to_heading(topic.title)}"
    yield f"\n{API_CONVENTIONS}"

    for topic in API_TOPICS:
        yield section_opening(topic)
        yield table_head("Name", "Purpose")
        names = [name for name in icl.__all__ if topic_of(name) is topic]
        for name in sorted(names, key=reading_order):
            yield from name_rows(name)


def option_row(parameter: Any) -> str:
    meaning, _, stated_default = (parameter.help or "").partition("  [default: ")
    if parameter.required:
        default = "required"
    elif stated_default:
        default = stated_default.removesuffix("]")
    elif parameter.default is None or parameter.default is False:
        default = ""
    else:
        default = str(parameter.default)
    flags = " / ".join(parameter.opts + parameter.secondary_opts)
    return row(f"`{flags}`", f"`{default}`" if "{" in default else default, meaning)


def option_flags(command: Any) -> dict[str, str]:
    """For each option's row in a table, its first flag. Options are the same if their rows are."""
    return {option_row(parameter): parameter.opts[0] for parameter in command.params}


def shared_sentence(options: dict[str, str], shared: dict[str, str]) -> str:
    """Which of the shared options a command takes, in the shorter of two ways."""
    taken = [f"`{flag}`" for line, flag in shared.items() if line in options]
    left_out = [f"`{flag}`" for line, flag in shared.items() if line not in options]
    if not left_out:
        return "It takes the shared options."
    if len(taken) < len(left_out):
        return f"It takes the shared {', '.join(taken)}."
    return f"It takes the shared options except {', '.join(left_out)}."


def command_section(name: str, command: Any, shared: dict[str, str]) -> Iterator[str]:
    options = option_flags(command)
    yield f"\n### {name}\n"
    yield wrapped(f"{command.help} {shared_sentence(options, shared)}")
    if own_rows := [line for line in options if line not in shared]:
        yield table_head("Option", "Default", "Meaning")
        yield from own_rows


def cli() -> Iterator[str]:
    commands: Any = get_command(app).commands  # type: ignore[attr-defined]
    listed = {name for topic in CLI_TOPICS for name in topic.names}
    if unlisted := set(commands) - listed:
        raise ValueError(f"Add {sorted(unlisted)} to one of the CLI_TOPICS.")
    of_ablate = option_flags(commands["ablate"])
    shared = {line: flag for line, flag in option_flags(commands["dual"]).items() if line in of_ablate}

    yield CLI_OPENING
    yield "\n## Contents\n"
    for topic in CLI_TOPICS:
        links = ", ".join(map(link_to_heading, topic.names))
        yield f"- {link_to_heading(topic.title)}: {links}"
    yield f"- {link_to_heading(SHARED_OPTIONS.title)}, such as `--model`, `--task` and `--out`"

    for topic in CLI_TOPICS:
        yield section_opening(topic)
        for name in topic.names:
            yield from command_section(name, commands[name], shared)

    yield section_opening(SHARED_OPTIONS)
    yield table_head("Option", "Default", "Meaning")
    yield from shared


PAGES = {"api.md": api, "cli.md": cli}

if __name__ == "__main__":
    for page, lines in PAGES.items():
        Path(__file__).with_name(page).write_text("\n".join(lines()) + "\n", encoding="utf-8")
