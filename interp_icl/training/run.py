"""A run folder: claiming it, and reading it back."""

from __future__ import annotations

import json
import os
import reprlib
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from filelock import FileLock, Timeout

from interp_icl.models import checkpoints
from interp_icl.results.curves import TrainingCurve
from interp_icl.settings import from_dict
from interp_icl.training.config import TrainConfig
from interp_icl.training.fine_tuning import FineTuneConfig

LOG = "metrics.jsonl"
_LOCK = ".lock"


def read_config(source: Any) -> Any:
    """A config from itself, a dict, a TOML file or a preset's name. A ``base`` key means fine-tuning."""
    if isinstance(source, TrainConfig | FineTuneConfig):
        return source
    if isinstance(source, dict):
        if "base" not in source:
            return TrainConfig.of(source)
        settings = dict(source)
        optimizer = settings.pop("optimizer", {})  # changes to fine-tuning's defaults, not to the usual ones
        return from_dict(FineTuneConfig, settings, "the config").changed(optimizer=optimizer)
    if not isinstance(source, str | os.PathLike):
        raise ValueError(
            f"The config must be a table of settings, a TOML file or a preset's name, not {source!r}."
        )
    if isinstance(source, str) and not Path(source).suffix:
        return TrainConfig.of({"preset": source})
    try:
        return read_config(tomllib.loads(Path(source).expanduser().read_text(encoding="utf-8-sig")))
    except ValueError as error:
        raise ValueError(f"Cannot read {source}: {error}") from None


@dataclass(frozen=True)
class Run:
    """A run folder. ``icl.load_model(run)`` opens its model."""

    path: Path

    def __init__(self, path: str | os.PathLike[str]) -> None:
        object.__setattr__(self, "path", Path(path).expanduser())

    def __fspath__(self) -> str:
        return str(self.path)

    def about(self) -> dict[str, Any]:
        """The stored config, and the step and the parent run that this one started from."""
        return checkpoints.read_about(self.path)

    @property
    def config(self) -> Any:
        """A ``TrainConfig`` or a ``FineTuneConfig``."""
        return read_config(self.about()["config"])

    @property
    def checkpoints(self) -> list[int]:
        """The steps that ``load_model(run, step=...)`` can open."""
        return checkpoints.kept_steps(self.path)

    def log(self) -> pd.DataFrame:
        """The metrics: step, training seconds, learning rate, training loss, and validation error."""
        return pd.DataFrame(self.rows())

    def rows(self) -> list[dict[str, Any]]:
        """The log's complete lines. A kill may have cut the last one short."""
        path = self.path / LOG
        if not path.exists():
            return []
        *lines, _ = path.read_text(encoding="utf-8").split("\n")
        return [json.loads(line) for line in lines]

    def curve(self) -> TrainingCurve:
        """The validation error against the step, as a result."""
        log = self.log()
        config = self.about()["config"]
        if "tasks" in config:
            config["tasks"] = list(config["tasks"])
        columns: dict[str, Any] = {name: torch.tensor(log[name].to_numpy()) for name in TrainingCurve.columns}
        return TrainingCurve(**columns, settings={"model": {"name": self.path.name, "training": config}})


@contextmanager
def claimed(folder: Path, resume: bool) -> Iterator[None]:
    """Hold a folder for one trainer. The operating system lets go of it if the process dies."""

    def check() -> None:
        if checkpoints.is_run(folder):
            if not resume:
                raise FileExistsError(
                    f"{folder} already holds a run. Resume it (--resume), or choose another folder."
                )
        elif folder.is_symlink() and not folder.exists():
            raise FileExistsError(f"{folder} is a link that leads nowhere. Choose another folder.")
        elif folder.is_file() or any(
            path.name not in (_LOCK, f".{checkpoints.ABOUT}.partial") for path in folder.glob("*")
        ):
            raise FileExistsError(f"{folder} already exists and is not a run. Choose another folder.")

    check()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / _LOCK).acquire(blocking=False)
    except Timeout:
        raise FileExistsError(f"Another trainer is using {folder}.") from None
    with lock:
        check()  # another trainer may have come and gone in between
        yield


def with_later_settings(saved: dict[str, Any]) -> dict[str, Any]:
    """A stored config, with the default of every setting that was added after it was written."""
    usual = TrainConfig().to_dict()
    if "base" in saved:
        return {"log_checkpoints": usual["log_checkpoints"]} | saved
    sections = ["model", "optimizer", *["task"] * ("kind" not in saved["task"])]
    return usual | saved | {section: usual[section] | saved[section] for section in sections}


def require_same(saved: dict[str, Any], given: dict[str, Any], why: str, prefix: str = "") -> None:
    """Name the first setting that differs."""
    for key, old in saved.items():
        new = given.get(key)
        if isinstance(old, dict) and isinstance(new, dict) and (key != "tasks" or old.keys() == new.keys()):
            require_same(old, new, why, f"{prefix}{key}.")
        elif old != new:
            raise ValueError(f"{why}: {prefix}{key} was {reprlib.repr(old)}, and is now {reprlib.repr(new)}.")
