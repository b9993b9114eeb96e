"""The effect of each of a user's own edits."""

from dataclasses import dataclass
from typing import Any, ClassVar

import pandas as pd
from torch import Tensor

from interp_icl.checks import whole_number
from interp_icl.results.base import Result
from interp_icl.results.columns import frame_of
from interp_icl.results.labels import Label, as_labels, label_text, place_of
from interp_icl.views import figures


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Sweep(Result):
    """The metric under each variant, minus the metric intact."""

    axes: ClassVar = {"values": ("variant", "prompt"), "baseline": ("prompt",)}
    values: Tensor
    baseline: Tensor
    variants: list[Label]

    def __post_init__(self) -> None:
        object.__setattr__(self, "variants", as_labels("variant", self.variants))

    def __getitem__(self, variant: Any) -> Tensor:
        return self.values[place_of("variant", variant, self.variants)]

    @property
    def mean(self) -> Tensor:
        return self.values.nanmean(-1)

    def top(self, k: int = 10) -> list[Label]:
        means = self.values.flatten(1).nanmean(1)
        order = means.argsort(descending=self.settings["lower_is_better"], stable=True)
        return [self.variants[place] for place in order[: whole_number("k", k, 0)]]

    def title(self) -> str:
        return "Effect of each variant"

    def to_frame(self) -> pd.DataFrame:
        values = self.values if self.values.ndim == 2 else self.values.nanmean(1)
        frame = frame_of(self.summary.change(values, "effect"))
        frame.insert(0, "variant", [label_text(variant) for variant in self.variants])
        return frame

    def plot(self) -> figures.Picture:
        frame = self.to_frame().head(20).rename(columns={"variant": "condition", "effect": "mean"})
        return figures.whiskers(frame.assign(measure=self.settings["metric"]), same_scale=True)
