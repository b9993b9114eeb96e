"""``interp-icl train`` and ``interp-icl demo``"""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import interp_icl as icl
from interp_icl.cli import common
from interp_icl.cli.evaluate import error_parts

_PRESETS = sorted(path.stem for path in Path(__file__).parent.parent.glob("training/presets/*.toml"))
Steps = Annotated[int | None, Option(help="How many steps in all.")]


def train(
    out: Annotated[Path, Option(metavar="RUN", help="The run folder. A run is never overwritten.")],
    config: Annotated[
        Path | None, Argument(metavar="[CONFIG.toml]", help="Settings, in place of a preset.")
    ] = None,
    preset: Annotated[str | None, Option(help=f"One of: {', '.join(_PRESETS)}.")] = None,
    steps: Steps = None,
    seed: Annotated[int | None, Option(help="Seeds the weights and the training data.")] = None,
    checkpoint_every: Annotated[
        int | None, Option(metavar="N", help="Keep the weights every N steps.")
    ] = None,
    resume: Annotated[bool, Option("--resume", help="Go on with the run in --out.")] = False,
    start_from: Annotated[
        Path | None, Option("--from", metavar="RUN", help="Continue that run as a new, longer one.")
    ] = None,
    device: common.Device = "cpu",
    as_json: common.Json = False,
) -> None:
    """Train a small in-context learner, or fine-tune a language model under a scheme."""
    if config is not None and preset is not None:
        raise ValueError('Give a config file or --preset, not both. A file can start with preset = "NAME".')
    if config is not None:
        settings = icl.read_config(config)
    elif preset is not None:
        settings = icl.TrainConfig.preset(common.choice(preset))
    elif start_from is not None or resume:
        settings = icl.Run(start_from or out).config
    else:
        raise ValueError("Say what to train: --preset NAME, a config file, --from RUN or --resume.")
    changes = {"steps": steps, "seed": seed, "checkpoint_every": checkpoint_every}
    settings = settings.changed(**{key: value for key, value in changes.items() if value is not None})
    try:
        run = icl.train(settings, out, resume=resume, start_from=start_from, device=device)
    except KeyboardInterrupt as stop:
        common.say(stop, sys.stderr)
        raise
    report = icl.Report(f"Run {run.path.resolve().name}", {"training": run.curve()}, "training")
    taken = _holds_other_work(run.path)
    if taken:
        common.say(
            f"{run.path} holds other results, which stay. The training report is not saved.", sys.stderr
        )
    common.deliver(lambda: report, ["training"], None if taken else run.path, True, as_json)


def _holds_other_work(folder: Path) -> bool:
    """Whether saving the training report there would replace anything but an earlier one."""
    from interp_icl import cluster
    from interp_icl.results import folders

    def look() -> bool:
        files = folders.report_files("training", [])
        other_result = folders.saved_kind(folder) not in (None, "TrainingCurve")
        other_parts = folders.earlier_files(folder) - set(files)
        return bool(other_result or other_parts or folders.foreign_files(folder, files))

    return cluster.from_first(look)


def demo(
    out: Annotated[
        Path, Option(metavar="DIR", help="Save the run, the results and report.html here.")
    ] = Path("out/demo"),
    steps: Steps = None,
    seed: common.Seed = 0,
    device: common.Device = "cpu",
    overwrite: common.Overwrite = False,
    as_json: common.Json = False,
) -> None:
    """Train a small model, evaluate it and ablate its heads. Nothing is downloaded."""
    from interp_icl import cluster
    from interp_icl.results import folders

    config = icl.TrainConfig.preset("linear-5d", seed=seed, **({} if steps is None else {"steps": steps}))
    out = out.expanduser()
    stopped = [path.name for path in out.glob("[!.]*")] == ["run"]
    cluster.from_first(lambda: folders.check_free(out, (), overwrite or stopped))
    parts = ["heads", "training", *error_parts(), "controls", "top_heads", "specificity", "attention"]
    common.deliver(lambda: icl.demo(out / "run", config, device=device), parts, out, True, as_json)
