"""Several settings, each trained with the same seeds."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from interp_icl.results.base import Result
from interp_icl.results.labels import place_of
from interp_icl.results.sentences import against_base
from interp_icl.results.statistics import CONFIDENCE, student_bounds
from interp_icl.views import figures
from interp_icl.views.canvas import Canvas

VALIDATION = "validation error"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class RunGrid(Result):
    """What each run ended with. Intervals are over seeds, and the first setting is the base.

    Attributes:
        values: The first measure is the final validation error. A run that diverged has NaN.
        curves, steps: The validation error at each step that any run logged, or NaN.
        folders: Each run's folder [setting][seed].
    """

    axes: ClassVar = {
        "values": ("measure", "setting", "seed"),
        "curves": ("setting", "step", "seed"),
        "steps": ("step",),
    }
    values: Tensor
    curves: Tensor
    steps: Tensor
    measures: list[str]
    names: list[str]
    seeds: list[int]
    folders: list[list[str]]

    def runs(self, setting: str) -> list[Path]:
        """A setting's run folders, seed by seed. ``load_model`` and ``Run`` open them."""
        return [Path(folder) for folder in self.folders[place_of("setting", setting, self.names)]]

    def value(self, setting: str, measure: str = VALIDATION) -> Tensor:
        """[seed]"""
        return self.values[
            place_of("measure", measure, self.measures), place_of("setting", setting, self.names)
        ]

    def difference(self, first: str, second: str, measure: str = VALIDATION) -> tuple[float, float, float]:
        """One setting minus another, seed by seed, as (mean, low, high)."""
        mean, low, high = _summary(self.value(first, measure) - self.value(second, measure)).tolist()
        return mean, low, high

    def title(self) -> str:
        return f"{len(self.names)} settings, {len(self.seeds)} seeds each"

    def findings(self) -> list[str]:
        first, *others = (
            against_base(f"Over seeds, the {measure}", rows.set_index("setting"), self.names[0])
            for measure, rows in self.to_frame().groupby("measure", sort=False)
        )
        return [" ".join([first, *self._divergences()]), *others]

    def _divergences(self) -> list[str]:
        diverged = [
            f"{self.names[setting]!r} with seed {self.seeds[seed]}"
            for setting, seed in self.values[0].isnan().nonzero().tolist()
        ]
        note = f"These runs diverged, so their settings have no mean: {', '.join(diverged)}."
        return [note] if diverged else []

    def notes(self) -> list[str]:
        notes = self._divergences()
        if len(self.names) > 1:
            notes.append(
                f"'difference' is each setting minus {self.names[0]!r}, seed by seed. A seed decides the "
                "initial weights, the training data and the validation prompts. Compare by that interval."
            )
        if len(self.seeds) == 1:
            return [*notes, "One seed gives no interval."]
        return [*notes, f"Intervals are Student's, {CONFIDENCE:.0%}, over {len(self.seeds)} seeds."]

    def to_frame(self) -> pd.DataFrame:
        gaps = self.values - self.values[:, :1]
        gaps[:, 0] = torch.nan
        numbers = np.concatenate([_summary(self.values), _summary(gaps)], -1).reshape(-1, 6)
        columns = ["mean", "low", "high", "difference", "difference_low", "difference_high"]
        index = pd.MultiIndex.from_product([self.measures, self.names], names=["measure", "setting"])
        return pd.DataFrame(numbers, index, columns).reset_index()

    def draw(self, canvas: Canvas) -> None:
        curves = dict(zip(self.names, self.curves.numpy(), strict=True))
        figures.runs(canvas, self.steps.numpy(), curves, self.to_frame(), VALIDATION)


def _summary(values: Tensor) -> np.ndarray:
    """[..., (mean, low, high)]"""
    return torch.stack([values.mean(-1), *student_bounds(values)], -1).numpy()
