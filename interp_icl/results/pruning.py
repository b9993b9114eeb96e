"""Each head's share of its layer, and what is left of a model without some heads."""

import itertools
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import pandas as pd
import xarray as xr
from torch import Tensor

from interp_icl.results.columns import Summary, difference_note, frame_of
from interp_icl.results.heads import Head, head_labels, head_name
from interp_icl.results.sentences import against_base
from interp_icl.results.statistics import clear_ratio
from interp_icl.results.values import PerPrompt, Values
from interp_icl.views import figures, maps
from interp_icl.views.canvas import Canvas

_ALL, _KEPT, _RANDOM, _NONE = range(4)
"""The first conditions of a ``Pruning``."""


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class HeadShares(PerPrompt):
    """Each head's effect over the sum of its layer's effects. ``values`` is as in ``HeadEffects``."""

    axes: ClassVar = {"values": ("layer", "head", "prompt")}
    values: Tensor

    @cached_property
    def _terms(self) -> Tensor:
        return clear_ratio(self.values, self.values.nansum(1, keepdim=True), self.queries)

    @property
    def shares(self) -> Tensor:
        """[layer, head]. A layer's sum to 1, or are NaN if the interval of its total includes zero."""
        return self._terms.mean(-1)

    def title(self) -> str:
        return "Each head's share of its layer's effect"

    def notes(self) -> list[str]:
        return [
            f"An effect is {self.settings['metric']} under {self.settings['method']} ablation minus intact. "
            "A layer whose total is within noise has no shares. 'even' is the share if all heads mattered "
            "alike. The table lists each layer's leading head.",
            *super().notes(),
        ]

    def to_xarray(self) -> xr.DataArray:
        """The effects, as in ``values``."""
        return self._labelled(self.values, head_labels(self.values), subtractions=1)

    def to_values(self) -> Values:
        return self._derived(self.to_xarray(), f"Effect of each head: {self.settings['method']} ablation")

    def to_frame(self) -> pd.DataFrame:
        present = ~self.values[..., 0].isnan()
        layer, head = present.nonzero().T
        columns = {"layer": layer, "head": head}
        columns |= self.summary.change(self.values[present], "effect", "effect_")
        columns |= Summary(self.queries).level(self._terms[present], "share")
        columns["even"] = 1 / present.sum(1)[layer]
        return frame_of(columns)

    def shown(self) -> pd.DataFrame:
        leaders_first = self.to_frame().sort_values(["layer", "share"], ascending=[True, False])
        return leaders_first.groupby("layer").head(1)

    def series(self) -> dict[str, Tensor]:
        heads = itertools.product(*head_labels(self.values).values())
        return {head_name((layer, head)): self._terms[layer, head] for layer, head in heads}

    def draw(self, canvas: Canvas) -> None:
        rows, columns = ([str(number) for number in range(size)] for size in self.shares.shape)
        maps.heatmaps(
            canvas, self.shares[None].numpy(), ["share of the layer"], rows, columns, ["layer", "head"]
        )


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Pruning(PerPrompt):
    """The metric when, in some layers, only the kept heads work.

    Attributes:
        values: The conditions are: all heads, the kept heads, as many random heads of each layer (the mean
            over draws), no head of those layers, and any further ones.
        kept, removed: The heads of those layers, as ``[layer, head]``.
        random: The metric under each draw of random heads.
    """

    axes: ClassVar = {"values": ("condition", "prompt"), "random": ("draw", "prompt")}
    values: Tensor
    conditions: list[str]
    kept: list[list[int]]
    removed: list[list[int]]
    random: Tensor | None = None

    @property
    def heads(self) -> list[Head]:
        """The kept heads."""
        return [(layer, head) for layer, head in self.kept]

    @property
    def retained(self) -> Tensor:
        """Where each condition lies between no heads, 0, and all heads, 1. NaN if those two are alike."""
        return self._terms().mean(-1)

    def _terms(self) -> Tensor:
        above_none = self.values - self.values[_NONE]
        return clear_ratio(above_none, above_none[_ALL], self.queries)

    def title(self) -> str:
        return f"Keeping {len(self.kept)} of {len(self.kept) + len(self.removed)} heads"

    def findings(self) -> list[str]:
        metric = self.settings["metric"]
        rows = self.to_frame().set_index("condition")
        return [against_base(f"{self.title()}, the {metric}", rows, self.conditions[_KEPT], metric)]

    def notes(self) -> list[str]:
        return [
            f"Kept: {', '.join(map(head_name, self.heads))}. The others get {self.settings['method']} "
            f"ablation at {self.settings['positions']} positions; MLPs and any other layers stay. 'retained' "
            "is 0 with none of these heads and 1 with all.",
            difference_note(self.conditions[_KEPT]),
            "The random row is conditional on its draws"
            + ("." if self.random is None else ", but its difference counts the variation between them."),
            *self._held_out_notes(),
            *super().notes(),
        ]

    def to_frame(self) -> pd.DataFrame:
        columns = self.summary.level(self.values, "mean")
        columns |= Summary(self.queries).level(self._terms(), "retained", "retained_")
        draws = None if self.random is None else {_RANDOM: self.random}
        columns |= self.summary.differences(self.values, _KEPT, draws)
        frame = frame_of(columns)
        frame.insert(0, "condition", self.conditions)
        return frame.rename(columns={"mean": self.settings["metric"]})

    def to_xarray(self) -> xr.DataArray:
        return self._labelled(self.values, {"condition": self.conditions})

    def _remarks(self) -> list[str]:
        return ["The random row is conditional on its draws.", *super()._remarks()]

    def random_draws(self) -> dict[str, Tensor]:
        return {} if self.random is None else {self.conditions[_RANDOM]: self.random}

    def draw(self, canvas: Canvas) -> None:
        metric = self.settings["metric"]
        frame = self.to_frame().rename(columns={metric: "mean"}).assign(measure=metric)
        figures.whiskers(canvas, frame, same_scale=False, base=self.conditions[_KEPT])
