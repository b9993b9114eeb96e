"""``interp-icl train`` and ``interp-icl demo``"""

import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import interp_icl as icl
from interp_icl.cli import common
from interp_icl.cli.evaluate import error_parts

_PRESETS = sorted(path.stem for path in Path(__file__).parent.parent.glob("training/presets/*.toml"))
Steps = Annotated[int | None, Option(help="How many steps in all.")]
ConfigFile = Annotated[Path | None, Argument(metavar="[CONFIG.toml]", help="Settings, in place of a preset.")]
Preset = Annotated[str | None, Option(help=f"One of: {', '.join(_PRESETS)}.")]


def train(
    out: Annotated[Path, Option(metavar="RUN", help="The run folder. A run is never overwritten.")],
    config: ConfigFile = None,
    preset: Preset = None,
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
    settings = _config(config, preset)
    if settings is None and (start_from is not None or resume):
        settings = icl.Run(start_from or out).config
    if settings is None:
        raise ValueError("Say what to train: --preset NAME, a config file, --from RUN or --resume.")
    changes = {"steps": steps, "seed": seed, "checkpoint_every": checkpoint_every}
    settings = settings.changed(**{key: value for key, value in changes.items() if value is not None})
    try:
        run = icl.train(settings, out, resume=resume, start_from=start_from, device=device)
    except KeyboardInterrupt as stop:
        common.say(stop, sys.stderr)
        raise
    _deliver(f"Run {run.path.resolve().name}", "training", run.curve(), run.path, as_json)


def grid(
    out: Annotated[Path, Option(metavar="DIR", help="Holds the runs and the report. A second call goes on.")],
    config: ConfigFile = None,
    preset: Preset = None,
    vary: Annotated[
        list[str] | None,
        Option(metavar="KEY=VALUE,...", help="Such as model.layers=1,2. With several, every combination."),
    ] = None,
    seeds: Annotated[int, Option(help="How many seeds each setting gets.")] = 3,
    steps: Steps = None,
    workers: Annotated[int | None, Option(help="Runs at once.  [default: one for each core]")] = None,
    device: common.Device = "cpu",
    as_json: common.Json = False,
) -> None:
    """Train several settings with several seeds, and compare them seed by seed."""
    settings = _config(config, preset)
    if settings is None:
        raise ValueError("Say what to train: --preset NAME, or a config file.")
    varied = dict(map(_varied, vary or []))
    if len(varied) < len(vary or []):
        raise ValueError("Give each key to --vary once, with commas between its values.")
    settings = settings if steps is None else settings.changed(steps=steps)
    found = icl.train_grid(settings, varied or None, out=out, seeds=seeds, workers=workers, device=device)
    _deliver(f"Grid {out.resolve().name}", "grid", found, out.expanduser(), as_json)


def _config(file: Path | None, preset: str | None) -> Any:
    if file is not None and preset is not None:
        raise ValueError('Give a config file or --preset, not both. A file can start with preset = "NAME".')
    if file is not None:
        return icl.read_config(file)
    return None if preset is None else icl.TrainConfig.preset(common.choice(preset))


def _varied(text: str) -> tuple[str, list[str]]:
    """The config turns each value into its setting's type."""
    key, _, values = text.partition("=")
    listed = [value.strip() for value in values.split(",")]
    if not key.strip() or not all(listed):
        raise ValueError(f"Cannot read --vary {text!r}. Write it as model.layers=1,2.")
    return key.strip(), listed


def _deliver(title: str, part: str, result: "icl.Result", folder: Path, as_json: bool) -> None:
    """Save a report in the folder of its runs, unless it would replace anything but an earlier one."""
    from interp_icl import cluster
    from interp_icl.results import folders

    def holds_other_work() -> bool:
        files = folders.report_files(part, [])
        other_result = folders.saved_kind(folder) not in (None, type(result).__name__)
        other_parts = folders.earlier_files(folder) - set(files)
        return bool(other_result or other_parts or folders.foreign_files(folder, files))

    if taken := cluster.from_first(holds_other_work):
        common.say(f"{folder} holds other results, which stay. The {part} report is not saved.", sys.stderr)
    common.deliver(
        lambda: icl.Report(title, {part: result}, part), [part], None if taken else folder, True, as_json
    )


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
    """Train a small model, evaluate it, ablate its heads and find its circuit. Nothing is downloaded."""
    from interp_icl import cluster
    from interp_icl.results import folders

    config = icl.TrainConfig.preset("linear-5d", seed=seed, **({} if steps is None else {"steps": steps}))
    out = out.expanduser()
    stopped = [path.name for path in out.glob("[!.]*")] == ["run"]
    cluster.from_first(lambda: folders.check_free(out, (), overwrite or stopped))
    parts = [
        "heads",
        "training",
        *error_parts(),
        "controls",
        "top_heads",
        "specificity",
        "attention",
        "circuit",
    ]
    common.deliver(lambda: icl.demo(out / "run", config, device=device), parts, out, True, as_json)
