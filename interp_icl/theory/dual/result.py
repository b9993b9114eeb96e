"""A dual model's prediction, and its parts."""

from dataclasses import dataclass
from typing import ClassVar

import pandas as pd
import torch
from torch import Tensor

from interp_icl.results.base import Result
from interp_icl.results.columns import frame_of
from interp_icl.results.heads import head_name
from interp_icl.views import figures


def relative(difference: Tensor, reference: Tensor) -> Tensor:
    """One norm over another, along the last axis. Zero over zero is zero."""
    size = difference.double().norm(dim=-1)
    return (size / reference.double().norm(dim=-1)).where(size != 0, 0)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class DualModel(Result):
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

    def notes(self) -> list[str]:
        count, error = self.settings["features"], f"the largest relative error is {self.error.max():.1e}"
        return [
            f"With {count} random features, {error}. That measures the approximation of the softmax."
            if count
            else f"With the exact kernel, {error}. That is an identity, and no evidence of learning.",
            "'update' is the norm of the demonstrations' part, over the sum of the two parts' norms. 'shift' "
            "is the initial part's distance from the zero-shot output, over the sum of their norms.",
            *super().notes(),
        ]

    def _measures(self) -> dict[str, Tensor]:
        """[group, prompt], where a group is a head or, if there are several layers, their mean in a layer."""
        parts = {
            "update": (self.updates.sum(2), self.updates.sum(2), self.initial),
            "shift": (self.initial - self.zero_shot, self.initial, self.zero_shot),
        }
        found = {name: 1 / (1 / relative(a, b) + 1 / relative(a, c)) for name, (a, b, c) in parts.items()}
        layer = torch.tensor(self.heads)[:, 0]
        group = layer.unique(return_inverse=True)[1] if len(layer.unique()) > 1 else torch.arange(len(layer))
        members = torch.nn.functional.one_hot(group).double().T
        return {
            k: members @ v.T / members.sum(1)[:, None] for k, v in ({"error": self.error} | found).items()
        }

    def to_frame(self) -> pd.DataFrame:
        measures, layers = self._measures(), sorted({layer for layer, _ in self.heads})
        columns = {"error": measures.pop("error").mean(1)}
        for name, values in measures.items():
            columns |= self.summary.level(values, name, f"{name}_")
        frame = frame_of(columns)
        if len(layers) > 1 or self.settings["through_mlp"]:
            frame.insert(0, "layer", layers)
        else:
            frame.insert(0, "head", [head_name((layer, head)) for layer, head in self.heads])
        return frame

    def plot(self) -> figures.Picture:
        frame = self.to_frame()
        lines = {
            name: frame[[name, f"{name}_low", f"{name}_high"]].to_numpy() for name in ("update", "shift")
        }
        ticks = [str(name) for name in frame.iloc[:, 0]]
        return figures.curves(frame.index.to_numpy(), lines, frame.columns[0], "share", ticks=ticks)
