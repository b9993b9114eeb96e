"""The ``interp-icl`` command. Nothing here imports torch until a command runs."""

import os
import sys

import typer

from interp_icl.cli.ablate import ablate
from interp_icl.cli.check import check
from interp_icl.cli.circuits import circuits
from interp_icl.cli.concepts import concept, regret
from interp_icl.cli.descent import dual, gradients
from interp_icl.cli.evaluate import evaluate
from interp_icl.cli.invariance import invariance
from interp_icl.cli.probe import probe
from interp_icl.cli.training import demo, train

app = typer.Typer(
    add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)
app.command()(demo)
app.command()(train)
app.command("eval")(evaluate)
app.command()(ablate)
app.command()(probe)
app.command()(circuits)
app.command()(concept)
app.command()(regret)
app.command()(dual)
app.command()(gradients)
app.command()(invariance)
app.command()(check)


@app.callback()
def _about() -> None:
    """See how transformers learn in context."""


def main(arguments: list[str] | None = None) -> None:
    """Run a command. Bad input ends in one message on stderr and exit status 1."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    try:
        app(arguments, prog_name="interp-icl")
    except (ValueError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(1)
