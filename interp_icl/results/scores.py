"""A metric on each prompt, alone or under several conditions."""

from dataclasses import dataclass
from typing import ClassVar

import pandas as pd
from torch import Tensor

from interp_icl.results.base import Result
from interp_icl.results.statistics import interval, rate_interval
from interp_icl.views import figures

_RATES = ("accuracy", "label_accuracy", "flip rate", "Rec2FTP")


def summarise(values: Tensor, metric: str) -> pd.DataFrame:
    """The mean and its interval for each row of [row, prompt]."""
    low, high = (rate_interval if metric.startswith(_RATES) else interval)(values)
    return pd.DataFrame({"mean": values.double().nanmean(-1), "low": low, "high": high})


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Scores(Result):
    """The metric on each prompt."""

    axes: ClassVar = {"values": ("prompt",)}
    values: Tensor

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
        frame = summarise(self.values[None], self.settings["metric"])
        frame.insert(0, "metric", self.settings["metric"])
        return frame

    def series(self) -> dict[str, Tensor]:
        return {self.settings["metric"]: self.values}

    def plot(self) -> figures.Picture:
        return figures.histogram(self.values.numpy(), (self.mean, *self.interval), self.settings["metric"])


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Comparison(Result):
    """Several measures of several conditions, all on the same queries."""

    axes: ClassVar = {"values": ("measure", "condition", "prompt")}
    values: Tensor
    measures: list[str]
    conditions: list[str]
    heading: str
    explanation: str

    def title(self) -> str:
        return self.heading

    def notes(self) -> list[str]:
        return [self.explanation, *super().notes()]

    def to_frame(self) -> pd.DataFrame:
        frames = [
            summarise(values, measure).assign(measure=measure, condition=self.conditions)
            for measure, values in zip(self.measures, self.values, strict=True)
        ]
        return pd.concat(frames, ignore_index=True)[["measure", "condition", "mean", "low", "high"]]

    def series(self) -> dict[str, Tensor]:
        names = [f"{measure}, {condition}" for measure in self.measures for condition in self.conditions]
        return dict(zip(names, self.values.flatten(0, 1), strict=True))

    def plot(self) -> figures.Picture:
        return figures.whiskers(self.to_frame(), same_scale="method" in self.settings)
