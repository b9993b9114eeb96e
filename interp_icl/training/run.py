"""A run folder: claiming it, and reading it back."""

from __future__ import annotations

import json
import os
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

LOG = "metrics.jsonl"
_LOCK = ".lock"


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
    def config(self) -> TrainConfig:
        return from_dict(TrainConfig, self.about()["config"], checkpoints.ABOUT)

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
        return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []

    def curve(self) -> TrainingCurve:
        """The validation error against the step, as a result."""
        log, config = self.log(), self.about()["config"]
        columns: dict[str, Any] = {name: torch.tensor(log[name].to_numpy()) for name in TrainingCurve.axes}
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


def require_same(saved: dict[str, Any], given: dict[str, Any], why: str, prefix: str = "") -> None:
    """Name the first setting that differs."""
    for key, old in saved.items():
        if isinstance(old, dict):
            require_same(old, given[key], why, f"{prefix}{key}.")
        elif old != given[key]:
            raise ValueError(f"{why}: {prefix}{key} was {old!r}, and is now {given[key]!r}.")
