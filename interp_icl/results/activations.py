"""Activations, or gradients, at some tokens of some layers."""

from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np
import pandas as pd
from torch import Tensor

from interp_icl.results.base import Result
from interp_icl.views import figures


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Activations(Result):
    """What a site holds at each selected token."""

    axes: ClassVar = {"values": ("layer", "token", "width")} | dict.fromkeys(
        ("prompt", "position", "role"), ("token",)
    )
    values: Tensor
    site: str
    layers: list[int]
    prompt: Tensor
    position: Tensor
    role: Tensor
    role_names: list[str]
    tokens: list[str]
    kind: Literal["activations", "gradients"] = "activations"

    def title(self) -> str:
        return f"{self.kind.capitalize()} at {self.site}"

    def to_frame(self) -> pd.DataFrame:
        tokens = pd.DataFrame(
            {
                "prompt": self.prompt.numpy(),
                "position": self.position.numpy(),
                "role": np.array(self.role_names)[self.role.numpy()],
                "token": self.tokens,
            }
        )
        frame = pd.DataFrame({"layer": self.layers}).merge(tokens, how="cross")
        return frame.assign(norm=self.values.flatten(2).float().norm(dim=2).flatten().numpy())

    def shown(self) -> pd.DataFrame:
        return self.to_frame().groupby(["layer", "role"], sort=False)["norm"].mean().reset_index()

    def plot(self) -> figures.Picture:
        lines = {str(role): part[["norm"] * 3].to_numpy() for role, part in self.shown().groupby("role")}
        return figures.curves(np.array(self.layers), lines, "layer", "mean norm")
