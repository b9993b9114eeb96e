"""What a model would answer after each of its layers."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pandas as pd
import torch
import xarray as xr
from torch import Tensor

from interp_icl.checks import whole_number
from interp_icl.results import arrays
from interp_icl.results.sentences import direction, number, with_interval
from interp_icl.results.values import PerPrompt
from interp_icl.views import figures, maps
from interp_icl.views.canvas import Canvas
from interp_icl.views.style import name_ticks


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LogitLens(PerPrompt):
    """The metric of each state of the residual stream. Row 0 is the embedding, and row 1 follows layer 0.

    Attributes:
        control: The same on the prompts that ``control_name`` describes, if there are any.
        top, probabilities: The likeliest tokens, as places in ``tokens``, and their probabilities.
    """

    axes: ClassVar = {
        **dict.fromkeys(("values", "control"), ("state", "prompt")),
        **dict.fromkeys(("top", "probabilities"), ("state", "prompt", "rank")),
    }
    values: Tensor
    control: Tensor | None
    control_name: str | None
    top: Tensor
    probabilities: Tensor
    tokens: list[str]

    @property
    def states(self) -> list[str]:
        return ["embedding", *(f"layer {layer}" for layer in range(len(self.values) - 1))]

    @property
    def mean(self) -> Tensor:
        """[state]"""
        return self.values.double().mean(1)

    def top_tokens(self, prompt: int = 0) -> pd.DataFrame:
        """One prompt's likeliest tokens (column) in each state (row)."""
        places = self.top[:, whole_number("prompt", prompt, 0, self.values.shape[1] - 1)]
        names = [[self.tokens[place] for place in row] for row in places.tolist()]
        ranks = pd.RangeIndex(1, places.shape[1] + 1, name="rank")
        return pd.DataFrame(names, pd.Index(self.states, name="state"), ranks)

    def _by_state(self, values: Tensor, subtractions: int = 0) -> xr.DataArray:
        return self._labelled(values, {"state": self.states}, subtractions=subtractions)

    def to_xarray(self) -> xr.DataArray:
        return self._by_state(self.values)

    def title(self) -> str:
        return f"Logit lens: {self.settings['metric']} at {self.settings['positions']} positions"

    def _remarks(self) -> list[str]:
        return [
            "Each state goes through the final norm and the unembedding. A layer may hold the answer in a "
            "form that those cannot read, so a poor score does not show that it is absent: a probe can tell.",
            *super()._remarks(),
        ]

    def findings(self) -> list[str]:
        first, last = (row for _, row in self.to_frame().iloc[[0, -1]].iterrows())
        rise = (
            f"The {self.settings['metric']} goes from {with_interval(first)} at the embedding to "
            f"{with_interval(last)} after the last layer."
        )
        if self.control is None:
            return [rise]
        return [
            f"{rise} The control has {number(last['control'])} there, and the given prompts are "
            f"{direction(last['excess_low'], last['excess_high'])}, by {with_interval(last, 'excess')}."
        ]

    def notes(self) -> list[str]:
        control = f"The control is {self.control_name}, and 'excess' is the mean minus the control."
        return [self._remarks()[0], *[control] * (self.control is not None), *super().notes()]

    def to_frame(self) -> pd.DataFrame:
        frame = arrays.table(self.to_xarray())
        if self.control is not None:
            frame["control"] = self.control.double().mean(1).numpy()
            frame = frame.join(
                arrays.interval_columns(self._by_state(self.values - self.control, 1), "excess")
            )
        if self.tokens:
            commonest = torch.mode(self.top[..., 0], 1).values
            frame["commonest top token"] = [repr(self.tokens[place]) for place in commonest.tolist()]
        return frame

    def draw(self, canvas: Canvas) -> None:
        measured = {"the given prompts": self.values, "control": self.control}
        lines = {
            name: arrays.table(self._by_state(values))[["mean", "low", "high"]].to_numpy()
            for name, values in measured.items()
            if values is not None
        }
        ticks = ["emb.", *map(str, range(len(self.values) - 1))]
        size = (11, max(3.8, 1.2 + 0.17 * len(ticks))) if self.tokens else (7, 3.8)
        curves, *words = canvas.panels(1 + bool(self.tokens), size, titled=True)
        keys = figures.draw_curves(
            curves, np.arange(len(ticks)), lines, "after layer", self.settings["metric"]
        )
        name_ticks(curves.xaxis, ticks, 16)
        curves.legend(keys.values(), keys, frameon=False)
        for axes in words:
            maps.ranked_tokens(
                axes, self.top_tokens().map(repr).to_numpy().tolist(), self.probabilities[:, 0].numpy(), ticks
            )
            axes.set_title("the first prompt's top tokens, shaded by probability", fontsize="medium")
            axes.set_ylabel("after layer")
