"""What every result can do: tabulate, draw, display, save and load."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, ClassVar

import pandas as pd
from torch import Tensor

from interp_icl import cluster
from interp_icl.results import storage
from interp_icl.results.statistics import CONFIDENCE
from interp_icl.views.figures import Picture
from interp_icl.views.pages import Section, fragment
from interp_icl.views.tables import as_text, write_csv


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Result(ABC):
    """Detached CPU tensors with named axes, and the settings that made them."""

    axes: ClassVar[dict[str, tuple[str, ...]]]
    settings: dict[str, Any]

    @abstractmethod
    def to_frame(self) -> pd.DataFrame:
        """A table of means and intervals."""

    @abstractmethod
    def plot(self) -> Picture:
        """A matplotlib figure. It is not registered with pyplot."""

    @abstractmethod
    def title(self) -> str:
        """What this is, in a line."""

    def notes(self) -> list[str]:
        """What a reader needs to know to read the numbers rightly."""
        prompts = self.settings.get("prompts", {})
        over = self.settings.get("over") or f"{prompts['n']} prompts"
        note = f"Intervals are {CONFIDENCE:.0%}, over {over}"
        if prompts.get("shared"):
            note += (
                " that share their demonstrations. They are conditional on that one set of demonstrations,"
                " and do not show how much another set would change the result"
            )
        return [f"{note}.", *self.optimizer_notes()]

    def optimizer_notes(self) -> list[str]:
        """For a model trained here, the optimiser, since it may change the mechanism that is learnt."""
        run = self.settings["model"].get("training")
        return [f"The model was trained with {run['optimizer']['name']}."] if run else []

    def shown(self) -> pd.DataFrame:
        """The part of the table that is printed."""
        return self.to_frame()

    def series(self) -> dict[str, Tensor]:
        """Named values [prompt], whose means can be followed over training."""
        raise ValueError(f"A {type(self).__name__} has no single quantities to follow over training.")

    def section(self) -> Section:
        """This result as part of a page."""
        return Section(self.title(), self.notes(), self.plot(), self.shown())

    @property
    def written_here(self) -> bool:
        """Of the processes that made a result together, only the first writes it."""
        return cluster.rank() == 0 or "processes" not in self.settings

    def to_csv(self, path: str | Path) -> None:
        """Write the table. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
        if self.written_here:
            write_csv(self.to_frame(), Path(path))

    def save(self, path: str | Path, *, overwrite: bool = False) -> None:
        """Write a folder that ``load_result`` opens."""
        if self.written_here:
            with storage.staged(Path(path), overwrite) as folder:
                self.write(folder)

    def write(self, folder: Path) -> None:
        """Write the files, with no check of what the folder holds."""
        own = {field.name: getattr(self, field.name) for field in fields(self)}
        tensors = {name: value for name, value in own.items() if isinstance(value, Tensor)}
        rest = {name: value for name, value in own.items() if name not in tensors}
        storage.write(
            folder, "result", tensors, {"kind": type(self).__name__, "axes": self.axes, "fields": rest}
        )

    def __repr__(self) -> str:
        return "\n".join([self.title(), as_text(self.shown()), *self.notes()])

    def _repr_html_(self) -> str:
        return fragment([self.section()])
