"""A dual model's prediction, and its parts."""

from dataclasses import dataclass
from typing import ClassVar

import pandas as pd
import torch
import xarray as xr
from torch import Tensor

from interp_icl.results import arrays, combining
from interp_icl.results.columns import estimate
from interp_icl.results.heads import head_name
from interp_icl.results.labels import Label, in_order
from interp_icl.results.sentences import ranged
from interp_icl.results.values import PerPrompt
from interp_icl.views import figures
from interp_icl.views.canvas import Canvas

_MEASURES = (
    "'update' is the norm of the demonstrations' part, over the sum of the two parts' norms. 'shift' "
    "is the initial part's distance from the zero-shot output, over the sum of their norms."
)


def relative(difference: Tensor, reference: Tensor) -> Tensor:
    """One norm over another, along the last axis. Zero over zero is zero."""
    size = difference.double().norm(dim=-1)
    return (size / reference.double().norm(dim=-1)).where(size != 0, 0)


def _share(vector: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """A vector's norm over the sum of two others'."""
    return 1 / (1 / relative(vector, first) + 1 / relative(vector, second))


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class DualModel(PerPrompt):
    """Each head's dual model, at the last token. Through an MLP, a layer's heads count as one, numbered -1.

    Attributes:
        output: The prediction after one step.
        actual: The model's own output.
        kernel: Attention under the dual model's kernel, computed directly.
        initial: The prediction before the step.
        updates: What each demonstration's gradient adds to it.
        zero_shot: The model's own output with no demonstrations.
        heads: The ``[layer, head]`` of each.
    """

    axes: ClassVar = dict.fromkeys(
        ("output", "actual", "kernel", "initial", "zero_shot"), ("prompt", "head", "width")
    ) | {"updates": ("prompt", "head", "demonstration", "width")}
    output: Tensor
    actual: Tensor
    kernel: Tensor
    initial: Tensor
    updates: Tensor
    zero_shot: Tensor
    heads: list[list[int]]

    @property
    def error(self) -> Tensor:
        """The prediction's distance from the model's own output, over that output's norm [prompt, head]."""
        return relative(self.output - self.actual, self.actual)

    def title(self) -> str:
        through = ", through the MLP" * self.settings["through_mlp"]
        return f"The dual model of {self.settings['model']['name']}{through}"

    def findings(self) -> list[str]:
        shares = torch.tensor(self.to_xarray().sel(measure="update").values).mean(0)
        update = ranged(*estimate(shares, self.queries))
        return [
            f"{self.notes()[0]} On average, the step on the demonstrations makes up {update} of an output."
        ]

    def notes(self) -> list[str]:
        features = self.settings["features"]
        error = f"the largest relative error is {self.error.max():.1e}"
        return [
            f"With {features} random features, {error}. That measures the approximation of the softmax."
            if features
            else f"With the exact kernel, {error}. That is an identity, and no evidence of learning.",
            _MEASURES,
            *super().notes(),
        ]

    def _remarks(self) -> list[str]:
        return [_MEASURES, *super()._remarks()]

    def _groups(self) -> tuple[str, list[Label]]:
        """What a row of the table is, and each head's row: its layer if there are several, or else itself."""
        layers: list[Label] = [layer for layer, _ in self.heads]
        if len(set(layers)) > 1 or self.settings["through_mlp"]:
            return "layer", layers
        return "head", [head_name((layer, head)) for layer, head in self.heads]

    def to_xarray(self) -> xr.DataArray:
        """The error, update and shift of each head or, for several layers, their means in each layer."""
        update = self.updates.sum(2)
        measures = {
            "error": self.error,
            "update": _share(update, update, self.initial),
            "shift": _share(self.initial - self.zero_shot, self.initial, self.zero_shot),
        }
        by_head = torch.stack(list(measures.values()))
        axis, group_of_head = self._groups()
        groups = in_order(group_of_head)
        means = [by_head[..., [row == group for row in group_of_head]].mean(-1) for group in groups]
        labels = {"measure": list(measures), axis: groups}
        return self._labelled(torch.stack(means, 1), labels, quantity=("measure", list(measures)))

    def to_frame(self) -> pd.DataFrame:
        measures = self.to_xarray()
        errors = arrays.table(combining.select(measures, {"measure": "error"}))
        frame = errors.drop(columns=["low", "high"]).rename(columns={"mean": "error"})
        for name in ("update", "shift"):
            frame = frame.join(arrays.interval_columns(combining.select(measures, {"measure": name}), name))
        return frame

    def draw(self, canvas: Canvas) -> None:
        frame = self.to_frame()
        lines = {
            name: frame[[name, f"{name}_low", f"{name}_high"]].to_numpy() for name in ("update", "shift")
        }
        axis = frame.columns[0]
        figures.curves(canvas, frame.index.to_numpy(), lines, axis, "share", ticks=list(frame[axis].map(str)))
