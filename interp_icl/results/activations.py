"""Activations, or gradients, at some tokens of some layers."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Literal

import numpy as np
import pandas as pd
import torch
import xarray as xr
from torch import Tensor

from interp_icl.results.arrays import as_array
from interp_icl.results.base import Result
from interp_icl.results.labels import places_of
from interp_icl.views import figures
from interp_icl.views.canvas import Canvas

_MOST_LAYERS_SHOWN = 7


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Activations(Result):
    """What a site holds at each selected token, or the metric's gradient with respect to that.

    Attributes:
        values: At a site with heads this is [layer, token, head, width], or for attention
            [layer, token, head, key].
        prompt, position: Where each token is.
        role: What each token is, as a ``Role``, which is a place in ``role_names``.
        tokens: Each token's text.
    """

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

    def __post_init__(self) -> None:
        last = "key" if "pattern" in self.site or "scores" in self.site else "width"
        self._name_axes(values=("layer", "token", *["head"] * (self.values.ndim > 3), last))

    def _token_table(self) -> pd.DataFrame:
        roles = [self.role_names[role] for role in self.role.tolist()]
        places = {"prompt": self.prompt.numpy(), "position": self.position.numpy()}
        return pd.DataFrame(places | {"role": roles, "token": self.tokens})

    def to_xarray(self) -> xr.DataArray:
        """A copy of the values. Along ``token`` are the coordinates prompt, position, role and text."""
        columns = self._token_table().rename(columns={"token": "text"})
        along_tokens = {name: ("token", column.to_numpy()) for name, column in columns.items()}
        coordinates = {"layer": self.layers, **along_tokens}
        return xr.DataArray(as_array(self.values), coordinates, dims=self.axes["values"], name=self.site)

    def sel(
        self, *, layer: Any = None, prompt: Any = None, position: Any = None, role: Any = None
    ) -> Activations:
        """Keep some layers and tokens. Each keyword takes one label or a list, and no axis is dropped."""
        layers = np.atleast_1d(places_of("layer", self.layers if layer is None else layer, self.layers))
        table = self._token_table()
        kept = np.ones(len(table), bool)
        for column, choice in {"prompt": prompt, "position": position, "role": role}.items():
            if choice is not None:
                labels = sorted(table[column].unique().tolist())
                chosen = np.array(labels)[np.atleast_1d(places_of(column, choice, labels))]
                kept &= table[column].isin(chosen).to_numpy()
        if not kept.any():
            raise ValueError("No token has that prompt, position and role together.")
        tokens = torch.from_numpy(kept)
        return replace(
            self,
            values=self.values[layers.tolist()][:, tokens],
            layers=[self.layers[place] for place in layers],
            prompt=self.prompt[tokens],
            position=self.position[tokens],
            role=self.role[tokens],
            tokens=table["token"][kept].tolist(),
        )

    def title(self) -> str:
        of_metric = (
            f" of {self.settings['metric']}" if self.kind == "gradients" and "metric" in self.settings else ""
        )
        return f"{self.kind.capitalize()}{of_metric} at {self.site}"

    def notes(self) -> list[str]:
        sizes = zip(self.axes["values"], self.values.shape, strict=True)
        shape = ", ".join(f"{axis}: {size:,}" for axis, size in sizes)
        return [
            f"values is [{shape}], from {len(self.prompt.unique()):,} prompts.",
            "The table sums up the Euclidean norms of the tokens' vectors. to_frame() has each token's.",
            *self.optimizer_notes(),
        ]

    @cached_property
    def _norms(self) -> Tensor:
        """[layer, token], a layer at a time to spare memory. Keys that are masked out count as zero."""
        vectors = (layer.flatten(1).double().nan_to_num(torch.nan, torch.inf, 0) for layer in self.values)
        return torch.stack([layer.norm(dim=1) for layer in vectors])

    def to_frame(self) -> pd.DataFrame:
        """A row for each layer and token."""
        frame = pd.DataFrame({"layer": self.layers}).merge(self._token_table(), how="cross")
        return frame.assign(norm=self._norms.flatten().numpy())

    def _by_layer_and_role(self) -> pd.DataFrame:
        norms = self.to_frame().groupby(["layer", "role"], sort=False)["norm"]
        return norms.agg(tokens="size", mean="mean", least="min", greatest="max").reset_index()

    def shown(self) -> pd.DataFrame:
        """The norms by role, in a few evenly spaced layers."""
        places = np.linspace(0, len(self.layers) - 1, _MOST_LAYERS_SHOWN).round().astype(int)
        summary = self._by_layer_and_role().rename(columns={"mean": "mean norm"})
        return summary[summary["layer"].isin(np.array(self.layers)[places])]

    def draw(self, canvas: Canvas) -> None:
        summary = self._by_layer_and_role().sort_values("layer", kind="stable")
        summary = summary.assign(low=summary["mean"], high=summary["mean"])
        label = f"mean norm of {self.kind} at {self.site}"
        if len(self.layers) == 1:
            rows = summary.assign(condition=summary["role"], measure=f"{label}, layer {self.layers[0]}")
            figures.whiskers(canvas, rows, same_scale=False, zero=True)
            return
        least, greatest = summary["mean"].min(), summary["mean"].max()
        far_apart = 0 < 30 * least < greatest < np.inf  # as the first token's norm often is from the others'
        log_range = (least / 1.5, greatest * 1.5) if far_apart else None
        lines = figures.lines_of(summary, "role")
        figures.curves(canvas, np.sort(self.layers), lines, "layer", label, log_range=log_range)
