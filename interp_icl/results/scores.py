"""A metric on each prompt, alone or under several conditions."""

from dataclasses import dataclass, field
from typing import ClassVar

import pandas as pd
import torch
from torch import Tensor

from interp_icl.results.base import Result
from interp_icl.results.columns import Summary, difference_note, frame_of
from interp_icl.views import figures

SHOWN, SHUFFLED, ZERO_SHOT = "with demonstrations", "shuffled labels", "zero-shot"
WRONG, COMMONEST = "wrong label", "commonest answer"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Scores(Result):
    """The metric on each prompt."""

    axes: ClassVar = {"values": ("prompt",), "tasks": ("prompt",)}
    values: Tensor
    tasks: Tensor | None = None
    task_names: list[str] = field(default_factory=list)

    @property
    def mean(self) -> float:
        return float(self.values.double().mean())

    @property
    def interval(self) -> tuple[float, float]:
        row = self.to_frame().iloc[0]
        return float(row["low"]), float(row["high"])

    def title(self) -> str:
        return f"{self.settings['metric']} of {self.settings['model']['name']}"

    def to_frame(self) -> pd.DataFrame:
        frame = frame_of(self.summary.level(self.values, "mean"))
        frame.insert(0, "metric", self.settings["metric"])
        return frame

    def series(self) -> dict[str, Tensor]:
        return {self.settings["metric"]: self.values}

    def rate_series(self) -> list[str]:
        return list(self.series()) if self.summary.is_rate else []

    def plot(self) -> figures.Picture:
        return figures.histogram(self.values.numpy(), (self.mean, *self.interval), self.settings["metric"])


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Comparison(Result):
    """Several measures of several conditions, all on the same queries.

    Attributes:
        values: NaN where a measure has no meaning for a prompt.
        rates: The measures that are rates.
        base: The condition that the others are compared with, if any.
    """

    axes: ClassVar = {"values": ("measure", "condition", "prompt")}
    values: Tensor
    measures: list[str]
    conditions: list[str]
    heading: str
    explanation: str
    rates: list[str] = field(default_factory=list)
    base: str | None = None

    def title(self) -> str:
        return self.heading

    def notes(self) -> list[str]:
        paired = [difference_note(str(self.base))] if self._compares else []
        return [self.explanation, *paired, *super().notes()]

    @property
    def _compares(self) -> bool:
        return self.base is not None and len(self.conditions) > 1

    def _summary_where(self, measure: str, known: Tensor) -> Summary:
        return Summary(None if self.queries is None else self.queries[known], measure in self.rates)

    def _row(self, measure: str, condition: str) -> pd.DataFrame:
        values = dict(zip(self.conditions, self.values[self.measures.index(measure)], strict=True))
        own = values[condition]
        known = _known(own)
        if self.summary.is_rate:  # the settings name the metric of a table of effects
            columns = self.summary.change(own, "mean")
        else:
            columns = self._summary_where(measure, known).level(own[known], "mean")
        if self._compares:
            gap = own * torch.nan if condition == self.base else own.double() - values[str(self.base)]
            known = _known(gap)
            columns |= self._summary_where(measure, known).change(gap[known], "difference", "difference_")
        return frame_of(columns)

    def to_frame(self) -> pd.DataFrame:
        cells = [(measure, condition) for measure in self.measures for condition in self.conditions]
        frame = pd.concat([self._row(*cell) for cell in cells], ignore_index=True)
        return pd.DataFrame(cells, columns=["measure", "condition"]).join(frame)

    def series(self) -> dict[str, Tensor]:
        names = [f"{measure}, {condition}" for measure in self.measures for condition in self.conditions]
        return dict(zip(names, self.values.flatten(0, 1), strict=True))

    def rate_series(self) -> list[str]:
        return [f"{measure}, {condition}" for measure in self.rates for condition in self.conditions]

    def plot(self) -> figures.Picture:
        return figures.whiskers(self.to_frame(), same_scale="method" in self.settings, base=self.base)


def _known(values: Tensor) -> Tensor:
    """The prompts that have a value or, if none has, all of them, which gives NaN."""
    missing = values.isnan()
    return missing if missing.all() else ~missing


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Controls(Comparison):
    """Scores with demonstrations beside their controls, and a verdict that rests on the first measure."""

    def _beats(self, control: str) -> bool:
        measure = self.measures[0]
        if control == COMMONEST and measure not in self.rates:
            measure = self.rates[0]
        _, low, high = self.difference(f"{measure}, {SHOWN}", f"{measure}, {control}")
        return high < 0 if self.settings["lower_is_better"] else low > 0

    def _doubt(self) -> str | None:
        if ZERO_SHOT not in self.conditions:
            return "These prompts have no demonstrations to learn from."
        unbeaten = [control for control in self.conditions[1:] if not self._beats(control)]
        if COMMONEST in unbeaten:
            return "No sign of learning: the model does not clearly beat always giving the commonest answer."
        if ZERO_SHOT in unbeaten:
            return (
                "No sign of learning: the model does not clearly do better with demonstrations than without."
            )
        if not {SHUFFLED, WRONG} & set(self.conditions):
            return "Demonstrations help. Some prompts have none, so wrong labels could not be tried."
        if unbeaten:
            return (
                "Demonstrations help, but not clearly more than with wrong labels: the model may use only "
                "their format and the kind of answer."
            )
        return None

    @property
    def learns(self) -> bool:
        """Whether the demonstrations clearly beat every control."""
        return self._doubt() is None

    def notes(self) -> list[str]:
        verdict = (
            self._doubt() or "The model learns from the demonstrations: they clearly beat every control."
        )
        return [verdict, *super().notes()]

    def shown(self) -> pd.DataFrame:
        return self.to_frame().dropna(subset="mean")
