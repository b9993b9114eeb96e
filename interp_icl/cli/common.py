"""Options and output that commands share."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TextIO

from typer import Option

if TYPE_CHECKING:
    from interp_icl.results.report import Report

_SUMMARY_LINES = 33  # with the task, its first prompt and the path, the terminal gets at most 40

Out = Annotated[
    Path | None, Option(metavar="DIR", help="Save the results and report.html here. A stopped sweep goes on.")
]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace the report in --out. Other files stay.")]
Json = Annotated[bool, Option("--json", help="Print every finding, table and note as one JSON object.")]
Device = Annotated[str, Option(help="cpu, cuda, cuda:1, ... Under a launcher, cuda is each process's own.")]
Seed = Annotated[int, Option(help="Seeds the prompts and the controls.")]
Step = Annotated[int | None, Option(help="A kept checkpoint of a run.  [default: its latest]")]
Metric = Annotated[
    str | None,
    Option(
        help="logprob, prob, accuracy, label_accuracy, calibrated_accuracy, logit_diff, kl or squared_error."
        "  [default: suits the task]"
    ),
]
Positions = Annotated[
    str,
    Option(
        help="Where heads are ablated: all, last, query, inputs or labels, or any other name of tokens, "
        "such as instruction, template or labels[0]."
    ),
]
Method = Annotated[str, Option(help="mean, resample or zero.")]
Scheme = Annotated[str | None, Option(help="causal, prefix, bag, invicl, ...  [default: the model's own]")]
Memory = Annotated[
    float | None,
    Option(help="Working memory, above the weights.  [default: 1; on a GPU, half of what is free]"),
]


def choice(text: object) -> Any:
    """An option for a parameter that lists its choices. The function refuses others, and names them."""
    return text


def say(text: object, file: TextIO | None = None) -> None:
    """Print, in the first process only."""
    from interp_icl import cluster

    if cluster.rank() == 0:
        print(text, file=file)


def deliver(
    job: Callable[[], Report], parts: Sequence[str], out: Path | None, overwrite: bool, as_json: bool
) -> None:
    """Check ``out``; make a report, going on from any unfinished sweeps there; then save and print it.

    Args:
        parts: Every part that the report may have, the main one first.
    """
    import interp_icl as icl
    from interp_icl import cluster
    from interp_icl.results import folders

    out = out and out.expanduser()
    with ExitStack() as held:
        if out is not None:
            reservation = folders.reserved(out, folders.report_files(parts[0], parts), overwrite)
            cluster.from_first(lambda: held.enter_context(reservation))
        with icl.resumable(out and out / folders.PROGRESS):
            report = job()
            cluster.from_first(lambda: _publish(report, out, overwrite, as_json))


def _publish(report: Report, out: Path | None, overwrite: bool, as_json: bool) -> None:
    """Saving and printing each happen even if the other fails."""
    try:
        if out is not None:
            report.save(out, overwrite=overwrite)
    finally:
        if as_json:
            print(json.dumps(report.to_dict() | {"out": out and str(out)}))
        else:
            print(report.overview(_SUMMARY_LINES))
    if as_json:
        return
    if out is None:
        print("\nFor the pictures and all tables, add --out DIR. For the numbers alone, add --json.")
    else:
        print(f"\nSaved. Open {out / 'report.html'}")
