"""What every result can do: tabulate, draw, display, save and load."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, TypeVar, overload

import pandas as pd
import torch
from matplotlib.axes import Axes
from torch import Tensor

from interp_icl import cluster
from interp_icl.checks import one_of
from interp_icl.results import folders, kinds, storage
from interp_icl.results.columns import Summary
from interp_icl.results.statistics import CONFIDENCE
from interp_icl.views import figures
from interp_icl.views.canvas import Canvas, Picture, drawn
from interp_icl.views.pages import Section, Visual, fragment
from interp_icl.views.tables import as_text, visible, write_csv

GivenAxes = TypeVar("GivenAxes", bound=Axes | Iterable[Axes])


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Result(ABC):
    """Detached CPU tensors with named axes, and the settings that made them.

    A result of your own is a subclass with ``@dataclass(frozen=True)``, its fields and ``to_frame``.

    Attributes:
        queries: Equal for prompts that ask the same query [prompt]. Intervals count those as one.
    """

    axes: ClassVar[dict[str, tuple[str, ...]]] = {}
    settings: dict[str, Any] = field(default_factory=dict)
    queries: Tensor | None = None

    def __init_subclass__(cls) -> None:
        cls.axes = cls.axes | {"queries": ("prompt",)}
        cls.__repr__ = cls.__repr__  # type: ignore[method-assign]  # or @dataclass would write its own
        kinds.register(cls)

    def _name_axes(self, **axes: tuple[str, ...]) -> None:
        """For tensors whose axes are not the same in every result of a class."""
        vars(self)["axes"] = self.axes | axes

    @property
    def summary(self) -> Summary:
        """What gives the means and intervals of this result's metric."""
        return Summary(self.queries, bool(self.settings.get("is_rate")))

    @abstractmethod
    def to_frame(self) -> pd.DataFrame:
        """A table of means and intervals."""

    def shown(self) -> pd.DataFrame:
        """The part of the table that is printed."""
        return self.to_frame()

    def title(self) -> str:
        """What this is, in a line."""
        return type(self).__name__

    def findings(self) -> list[str]:
        """What was found, in plain sentences with intervals and controls. A report opens with the first."""
        return []

    def _further_notes(self, findings: list[str]) -> list[str]:
        return [note for note in self.notes() if not any(note in finding for finding in findings)]

    def notes(self) -> list[str]:
        """What a reader needs to know to read the numbers rightly."""
        over = self.settings.get("over")
        if not over and "n" in self._described("prompts"):
            over = f"{self.settings['prompts']['n']} prompts"
        return [interval_note(over, self.queries), *self.caveats()] if over else self.caveats()

    def caveats(self) -> list[str]:
        """What the numbers are conditional on."""
        shared = (
            "The prompts share their demonstrations. Intervals are conditional on that one set of "
            "demonstrations, and do not show how much another set would change the result."
        )
        prompts = self._described("prompts")
        if sets := prompts.get("sets"):
            shared = f"Intervals are over queries, and are conditional on the {sets} sets of demonstrations."
        return [shared] * bool(prompts.get("shared") or sets) + self.optimizer_notes()

    def optimizer_notes(self) -> list[str]:
        """For a model trained here, the optimiser, since it may change the mechanism that is learnt."""
        run = self._described("model").get("training")
        if not run:
            return []
        scale = run.get("model", {}).get("init_scale", 1)
        start = f", from initial weights of {scale:g} times the usual size" if scale != 1 else ""
        edited = ", under edits that hold in every analysis of it" if run.get("edits") else ""
        return [f"The model was trained with {run['optimizer']['name']}{start}{edited}."]

    def _described(self, subject: str) -> dict[str, Any]:
        """What the settings say of the model or the prompts. A user's own may just name them."""
        description = self.settings.get(subject)
        return description if isinstance(description, dict) else {}

    def _held_out_notes(self) -> list[str]:
        return ["Heads were chosen on other queries than these."] if self.settings.get("held_out") else []

    @overload
    def plot(self, ax: None = None) -> Picture: ...

    @overload
    def plot(self, ax: GivenAxes) -> GivenAxes: ...

    def plot(self, ax: Any = None) -> Any:
        """Draw on a new figure, which is not registered with pyplot, or on ``ax``. Returns the one used.

        A picture with several panels takes one ``Axes`` for each, or divides a single one among them.
        """
        return drawn(self.draw, ax)

    def draw(self, canvas: Canvas) -> None:
        """Draw on ``canvas.axes()``. By default this shows the printed table."""
        figures.table(canvas, self.shown())

    def section(self) -> Section:
        """This result as part of a page."""
        findings = self.findings()
        return Section(self.title(), self._further_notes(findings), self._visual(), self.shown(), findings)

    def _visual(self) -> Visual:
        """What a page shows, which may be interactive."""
        return self.plot()

    def series(self) -> dict[str, Tensor]:
        """Named values [prompt], whose means can be followed over training."""
        raise ValueError(f"A {type(self).__name__} has no single quantities to compare or to follow.")

    def rate_series(self) -> list[str]:
        """Those of the ``series`` that are rates."""
        return []

    def random_draws(self) -> dict[str, Tensor]:
        """For each of the ``series`` that is a mean over random draws, those draws [draw, prompt]."""
        return {}

    def difference(self, first: str, second: str) -> tuple[float, float, float]:
        """One of the ``series`` minus another on the same prompts, as (mean, low, high)."""
        series = self.series()
        for name in (first, second):
            one_of("quantity", name, series)
        draws = self.random_draws()
        if second in draws and first not in draws:
            mean, low, high = self.difference(second, first)
            return -mean, -high, -low
        pair = torch.stack([series[second], series[first]])
        known = ~pair.isnan().any(0)
        if not known.any():
            return torch.nan, torch.nan, torch.nan
        queries = None if self.queries is None else self.queries[known]
        summary = Summary(queries, is_rate={first, second} <= set(self.rate_series()))
        first_draws = {1: draws[first][:, known]} if first in draws else None
        mean, low, high = (
            float(column[1]) for column in summary.differences(pair[:, known], 0, first_draws).values()
        )
        return mean, low, high

    def _beats(self, first: str, second: str) -> bool:
        """Whether one of the ``series`` is clearly better than another."""
        _, low, high = self.difference(first, second)
        return high < 0 if self.settings.get("lower_is_better") else low > 0

    @property
    def _sign_of_better(self) -> int:
        """The sign of a change in the metric that improves it."""
        return -1 if self.settings["lower_is_better"] else 1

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
        tensors, plain_fields = kinds.packed(self)
        description = {"kind": kinds.name_of(type(self)), "axes": self.axes, "fields": plain_fields}
        storage.write_result(folder, tensors, description)

    def __repr__(self) -> str:
        findings = self.findings()
        rows = self.shown()
        table = [as_text(rows)] if len(rows) else []
        return "\n".join([self.title(), *map(visible, findings), *table, *self._further_notes(findings)])

    def _repr_html_(self) -> str:
        return fragment([self.section()])


def interval_note(over: str, queries: Tensor | None) -> str:
    """Says what the intervals are over, such as ``64 prompts``."""
    if queries is not None and len(queries.unique()) < len(queries):
        over = f"the {len(queries.unique())} distinct queries of {over}"
    return f"Intervals are {CONFIDENCE:.0%}, over {over}."
