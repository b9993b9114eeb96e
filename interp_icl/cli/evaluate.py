"""``interp-icl eval``"""

from collections.abc import Sized
from pathlib import Path
from typing import Annotated

from typer import Option

import interp_icl as icl
from interp_icl.cli import common

_USUAL_SHIFTS = 5


def evaluate(
    model: Annotated[str, Option(metavar="RUN", help="A run folder.")],
    task: Annotated[str | None, Option(help="Another function family.  [default: the model's own]")] = None,
    n: Annotated[int, Option(help="How many prompts.")] = 1024,
    shots: Annotated[int | None, Option(help="The most examples.  [default: as in training]")] = None,
    shift: Annotated[
        list[str] | None,
        Option(
            metavar="KEY=VALUE,...",
            help="In place of the usual shifts, such as scale=3 or noise=1,shots=30; or none.",
        ),
    ] = None,
    learner: Annotated[
        list[str] | None, Option(metavar="NAME", help="In place of the usual classical learners.")
    ] = None,
    scheme: common.Scheme = None,
    step: common.Step = None,
    seed: common.Seed = 0,
    device: common.Device = "cpu",
    out: common.Out = None,
    overwrite: common.Overwrite = False,
    as_json: common.Json = False,
) -> None:
    """Compare a trained model with classical learners, in and out of distribution."""
    shifts = {text: _changes(text) for text in shift if text != "none"} if shift else None

    def report() -> icl.Report:
        icl.Run(Path(model)).about()  # refuses a language model before it is downloaded
        loaded = icl.load_model(model, device=device, step=step)
        return icl.study_regression(
            loaded,
            icl.training_task(loaded, common.choice(task)),
            n=n,
            shots=shots,
            seed=seed,
            shifts=shifts,
            learners=common.choice(learner or None),
            scheme=scheme,
        )

    common.deliver(report, error_parts(shifts), out, overwrite, as_json)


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
