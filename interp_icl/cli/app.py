"""The ``interp-icl`` command. Nothing here imports torch until a command runs."""

import functools
import gc
import importlib
import io
import os
import sys
from collections.abc import Callable
from typing import Any

import typer

from interp_icl.cli.ablate import ablate
from interp_icl.cli.check import check
from interp_icl.cli.circuits import circuits
from interp_icl.cli.concepts import concept, regret
from interp_icl.cli.descent import dual, gradients
from interp_icl.cli.evaluate import evaluate
from interp_icl.cli.invariance import invariance
from interp_icl.cli.probe import probe
from interp_icl.cli.training import demo, grid, train

app = typer.Typer(
    add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)


def _loading_first(command: Callable[..., None]) -> Callable[..., None]:
    """Importing makes a million lasting objects. Keeping the collector away from them saves seconds."""

    @functools.wraps(command)
    def run(**options: Any) -> None:
        if "transformer_lens" not in sys.modules:
            gc.disable()
            importlib.import_module("interp_icl.methods.scoring.evaluation")
            gc.freeze()
            gc.enable()
        command(**options)

    return run


for _command in (
    demo,
    train,
    grid,
    evaluate,
    ablate,
    probe,
    circuits,
    concept,
    regret,
    dual,
    gradients,
    invariance,
    check,
):
    app.command()(_loading_first(_command))


@app.callback()
def _about() -> None:
    """See how transformers learn in context."""


def main(arguments: list[str] | None = None) -> None:
    """Run a command. Bad input ends in one message on stderr and exit status 1."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    for stream in (sys.stdout, sys.stderr):  # on Windows, a pipe takes the code page by default
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        app(arguments, prog_name="interp-icl")
    except (ValueError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(1)
