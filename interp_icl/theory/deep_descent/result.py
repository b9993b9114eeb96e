"""Gradient descent as a constructed transformer ran it, beside autograd."""

from dataclasses import dataclass
from itertools import pairwise
from typing import ClassVar

import pandas as pd
import torch
from torch import Tensor

from interp_icl.results.base import Result
from interp_icl.results.columns import evenly_spaced, frame_of
from interp_icl.views import figures
from interp_icl.views.canvas import Canvas


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Simulation(Result):
    """The network's weights, flattened, at the start and after each step.

    Attributes:
        reference: The same from autograd.
        predictions: The trained network's outputs for the queries, as the transformer computed them.
    """

    axes: ClassVar = dict.fromkeys(("trajectory", "reference"), ("step", "weight")) | {
        "predictions": ("query", "output")
    }
    trajectory: Tensor
    reference: Tensor
    predictions: Tensor

    @property
    def weights(self) -> list[Tensor]:
        """The updated matrices."""
        shapes = [(outputs, inputs) for inputs, outputs in pairwise(self.settings["widths"])]
        parts = self.trajectory[-1].split([outputs * inputs for outputs, inputs in shapes])
        return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]

    @property
    def errors(self) -> Tensor:
        """The largest distance of a weight from autograd's, after each step."""
        return (self.trajectory - self.reference).abs().amax(1)[1:]

    def title(self) -> str:
        shape = "-".join(map(str, self.settings["widths"]))
        return f"A transformer's gradient descent on a {shape} {self.settings['activation']} network"

    def findings(self) -> list[str]:
        end = self.to_frame().iloc[-1]
        return [
            f"After step {end['step']:.0f}, the transformer's weights are within {end['error']:.1e} of "
            f"autograd's, which have moved by up to {end['moved']:.1e}."
        ]

    def notes(self) -> list[str]:
        return [
            "'error' is the largest distance of a weight from autograd's, and 'moved' is what doing nothing "
            f"would score. The activation is approximated to {self.settings['approximation']:.1e}. This "
            "tests a construction: it shows what a transformer can do, not what a trained one does."
        ]

    def to_frame(self) -> pd.DataFrame:
        moved = (self.reference - self.reference[0]).abs().amax(1)[1:]
        return frame_of({"step": torch.arange(len(moved)) + 1, "error": self.errors, "moved": moved})

    def shown(self) -> pd.DataFrame:
        return evenly_spaced(self.to_frame())

    def draw(self, canvas: Canvas) -> None:
        frame = self.to_frame()
        lines = {name: frame[[name] * 3].to_numpy() for name in ("error", "moved")}
        limits = max(frame["error"].min(), 1e-17) / 10, max(frame["moved"].max(), 1e-16) * 10
        figures.curves(
            canvas, frame["step"].to_numpy(), lines, "step", "largest in a weight", log_range=limits
        )
