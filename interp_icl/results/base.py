"""What every result can do: tabulate, draw, display, save and load."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, ClassVar

import pandas as pd
import torch
from torch import Tensor

from interp_icl import cluster
from interp_icl.checks import one_of
from interp_icl.results import folders, storage
from interp_icl.results.columns import Summary
from interp_icl.results.statistics import CONFIDENCE
from interp_icl.views.figures import Picture
from interp_icl.views.pages import Section, fragment
from interp_icl.views.tables import as_text, write_csv


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Result(ABC):
    """Detached CPU tensors with named axes, and the settings that made them.

    Attributes:
        queries: Equal for prompts that ask the same query [prompt]. Intervals count those as one.
    """

    axes: ClassVar[dict[str, tuple[str, ...]]] = {}
    settings: dict[str, Any]
    queries: Tensor | None = None

    def __init_subclass__(cls) -> None:
        cls.axes = cls.axes | {"queries": ("prompt",)}

    @property
    def summary(self) -> Summary:
        """What gives the means and intervals of this result's metric."""
        return Summary(self.queries, bool(self.settings.get("is_rate")))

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
        if self.queries is not None and (distinct := len(self.queries.unique())) < len(self.queries):
            over = f"the {distinct} distinct queries of {over}"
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
        raise ValueError(f"A {type(self).__name__} has no single quantities to compare or to follow.")

    def rate_series(self) -> list[str]:
        """Those of the ``series`` that are rates."""
        return []

    def difference(self, first: str, second: str) -> tuple[float, float, float]:
        """One of the ``series`` minus another on the same prompts, as (mean, low, high)."""
        series = self.series()
        for name in (first, second):
            one_of("quantity", name, series)
        summary = Summary(self.queries, {first, second} <= set(self.rate_series()))
        draws = self.random_draws()
        base, other = (first, second) if second in draws else (second, first)
        pair = torch.stack([series[base], series[other]])
        columns = summary.differences(pair, 0, {1: draws[other]} if other in draws else None)
        mean, low, high = (float(column[1]) for column in columns.values())
        return (mean, low, high) if other == first else (-mean, -high, -low)

    def random_draws(self) -> dict[str, Tensor]:
        """For each of the ``series`` that is a mean over random draws, those draws [draw, prompt]."""
        return {}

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
        """Write a folder that ``load_result`` opens. ``overwrite`` replaces a result or a report there."""
        if self.written_here:
            with folders.staged(Path(path).expanduser(), folders.RESULT_FILES, overwrite) as folder:
                self.write(folder)

    def write(self, folder: Path) -> None:
        """Write the files, with no check of what the folder holds."""
        own = {field.name: getattr(self, field.name) for field in fields(self)}
        tensors = {name: value for name, value in own.items() if isinstance(value, Tensor)}
        rest = {name: value for name, value in own.items() if name not in tensors}
        storage.write_result(
            folder, tensors, {"kind": type(self).__name__, "axes": self.axes, "fields": rest}
        )

    def __repr__(self) -> str:
        return "\n".join([self.title(), as_text(self.shown()), *self.notes()])

    def _repr_html_(self) -> str:
        return fragment([self.section()])
