"""Results that hold a value for each prompt, and the general one that they combine into."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr
from torch import Tensor

from interp_icl.results import arrays, combining, given
from interp_icl.results.arrays import PROMPT
from interp_icl.results.base import Result, interval_note
from interp_icl.results.columns import evenly_spaced
from interp_icl.results.labels import Label, choice_text
from interp_icl.results.statistics import CONFIDENCE
from interp_icl.views import summaries
from interp_icl.views.canvas import Canvas
from interp_icl.views.tables import label_text

_MOST_SHOWN = 30
_FEW_CURVES = 8
_HELPFUL_SIGN = "helpful_sign"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class PerPrompt(Result):
    """A result that can be selected from, subtracted and joined. All of that rests on ``to_xarray``."""

    @abstractmethod
    def to_xarray(self) -> xr.DataArray:
        """A copy of the per-prompt values, with labelled axes. The last axis is ``prompt``."""

    def _labelled(self, values: Tensor, labels: Mapping[str, Any], **facts: Any) -> xr.DataArray:
        """Values on this result's prompts. Unless ``facts`` say otherwise, they are of its metric."""
        metric = {"quantity": self.settings.get("metric", "value"), "is_rate": self.summary.is_rate}
        prompts = given.prompt_facts(self.settings.get("prompts", {}), self.queries, values.shape[-1])
        return arrays.labelled(values, labels, **metric | prompts | facts)

    def _quantity_of(self, measure: str) -> tuple[str, int]:
        """A measure's quantity and subtractions. If the metric is a rate, the measure is a change in it."""
        quantity = measure.removeprefix("change in ")
        is_change = quantity != measure or self.summary.is_rate
        metric = self.settings.get("metric", quantity)
        return quantity if metric in quantity else f"{quantity} ({metric})", int(is_change)

    def _remarks(self) -> list[str]:
        """The notes that also hold for any part of the values."""
        return self.caveats()

    def _heatmap(self) -> Sequence[str]:
        """The two axes, if any, that are best seen as a heatmap."""
        return ()

    def _helpful_sign(self) -> int:
        """The sign of a value whose part helps the model, or 0 if values are neither good nor bad."""
        return int(self.settings.get(_HELPFUL_SIGN, 0))

    def _derived(self, array: xr.DataArray, heading: str) -> Values:
        heatmap = self._heatmap() if set(self._heatmap()) <= set(array.dims) else ()
        settings = self.settings | ({_HELPFUL_SIGN: sign} if (sign := self._helpful_sign()) else {})
        return Values(array, heading=heading, remarks=self._remarks(), heatmap=heatmap, settings=settings)

    def to_values(self) -> Values:
        """The per-prompt values as the general result, without any control."""
        return self._derived(self.to_xarray(), self.title())

    def sel(self, **labels: Any) -> Values:
        """Select by label, as in ``sel(layer=3, head=[0, 1])``. One label drops its axis; a list keeps it."""
        whole = self.to_values()
        chosen = ", ".join(f"{axis} {choice_text(choice)}" for axis, choice in labels.items())
        heading = f"{whole.title()} ({chosen})" if chosen else whole.title()
        return whole._derived(combining.select(whole._array, labels), heading)

    def __sub__(self, other: Any) -> Any:
        """The paired difference, as ``Values``. Both must have the same metric on the same queries."""
        if not isinstance(other, PerPrompt):
            return NotImplemented
        parts: dict[Label, Values] = {"first": self.to_values(), "second": other.to_values()}
        first, second = parts.values()
        gaps, remarks = combining.subtract(first._array, second._array)
        titles = dict.fromkeys([first.title(), second.title()])
        about_parts = _remarks_of(parts, in_all="both: ")  # what a sign means there, it does not mean here
        return Values(
            gaps,
            heading=f"Paired difference: {' minus '.join(titles)}",
            remarks=["Each value is the first minus the second on one query.", *remarks, *about_parts],
            heatmap=first.heatmap or second.heatmap,
            settings={key: value for key, value in _settings_of(parts).items() if key != _HELPFUL_SIGN},
        )

    def series(self) -> dict[str, Tensor]:
        array = self.to_values()._array
        rows = torch.tensor(array.values).reshape(-1, array.sizes[PROMPT])
        return dict(zip(arrays.cell_names(array), rows, strict=True))

    def rate_series(self) -> list[str]:
        array = self.to_values()._array
        are_rates = arrays.each_cell(array, array["is_rate"].variable & (array["subtractions"].variable == 0))
        return [name for name, is_rate in zip(arrays.cell_names(array), are_rates, strict=True) if is_rate]


@dataclass(frozen=True, eq=False, repr=False, init=False)
class Values(PerPrompt):
    """Per-prompt values along labelled axes, with a table, intervals and a picture. NaN is no value.

    Args:
        values: A tensor or an array whose last axis holds the prompts, or a ``DataArray`` with an axis
            named ``prompt``.
        labels: For a tensor, the labels of each other axis, as in ``{"layer": range(12)}``, or just their
            names, to number them from 0.
        name: What is measured. Only results with the same name can be subtracted.
        is_rate: Whether the values are from 0 to 1 and get the interval of a rate. Booleans do by default.
        prompts: The prompts that were measured. Repeated queries then count once, and a subtraction can
            check that it is paired.
        queries: Without ``prompts``, a label for each prompt that is equal where the query is.
        heading, remarks: The title, and notes to print below the table.
        heatmap: Two axes to draw as a heatmap. By default the picture is chosen by the labels.
        facts: What a saved result knows of its values, as in the coordinates of ``to_xarray``.
    """

    values: Tensor
    labels: dict[str, list[Label]]
    heading: str
    remarks: list[str]
    heatmap: list[str]
    facts: dict[str, Any]

    def __init__(
        self,
        values: Any,
        labels: Mapping[str, Iterable[Any]] | Sequence[str] | None = None,
        *,
        name: str | None = None,
        is_rate: bool | None = None,
        prompts: Any = None,
        queries: Any = None,
        heading: str | None = None,
        remarks: Sequence[str] = (),
        heatmap: Sequence[str] = (),
        settings: dict[str, Any] | None = None,
        facts: dict[str, Any] | None = None,
    ) -> None:
        array = given.array(
            values, labels, facts, name=name, is_rate=is_rate, prompts=prompts, queries=queries
        )
        labels = arrays.labels_of(array)
        if heatmap and (len(heatmap) != 2 or len(set(heatmap) & set(labels)) != 2):
            raise ValueError(f"heatmap names two of the axes {list(labels)}, not {heatmap!r}.")
        vars(self).update(
            axes={"values": array.dims, "queries": (PROMPT,)},
            values=torch.from_numpy(array.values),
            labels=labels,
            heading=heading or str(array.name or "Values"),
            remarks=[remarks] if isinstance(remarks, str) else list(remarks),
            heatmap=list(heatmap),
            facts=given.facts_as_json(array),
            queries=given.shared_queries(array),
            settings=({} if prompts is None else {"prompts": prompts.describe()}) | (settings or {}),
        )

    @cached_property
    def _array(self) -> xr.DataArray:
        return arrays.labelled(self.values, self.labels, **given.facts_from_json(self.facts))

    @cached_property
    def _summary(self) -> xr.Dataset:
        return arrays.summarise(self._array)

    @property
    def mean(self) -> Tensor:
        """The mean over the prompts that have a value."""
        return self.values.double().nanmean(-1)

    @property
    def interval(self) -> tuple[Tensor, Tensor]:
        """The 95% interval ``(low, high)`` of each mean."""
        return torch.tensor(self._summary["low"].values), torch.tensor(self._summary["high"].values)

    def to_xarray(self) -> xr.DataArray:
        return self._array.copy()

    def to_values(self) -> Values:
        return self

    def _remarks(self) -> list[str]:
        unsaid = [note for note in self.caveats() if not any(note in remark for remark in self.remarks)]
        return [*self.remarks, *unsaid]

    def _heatmap(self) -> Sequence[str]:
        return self.heatmap

    def series(self) -> dict[str, Tensor]:
        if self.queries is None:
            raise ValueError("The parts of this result have different prompts. Choose one with sel.")
        return super().series()

    def title(self) -> str:
        return self.heading

    def notes(self) -> list[str]:
        notes = [*self._remarks(), self._interval_note()]
        rows = len(self.to_frame())
        if rows <= _MOST_SHOWN:
            return notes
        if self._is_a_few_curves:
            return [*notes, f"The table lists some of {rows:,} rows. to_frame() has them all."]
        largest = f"The table lists the largest of {rows:,} rows, and picking extremes overstates them."
        return [*notes, f"{largest} to_frame() has them all."]

    @property
    def _is_a_few_curves(self) -> bool:
        """Whether these are a metric's several numbers, such as a loss at each position, in a few rows."""
        return "number" in self.labels and self.mean.numel() <= _FEW_CURVES * len(self.labels["number"])

    def _interval_note(self) -> str:
        has_value = ~self.values.isnan().reshape(-1, self.values.shape[-1])
        in_use = has_value.any(0)
        same_in_each_row = (has_value[has_value.any(1)] == in_use).all()
        if self.queries is None or not same_in_each_row:
            return (
                f"Intervals are {CONFIDENCE:.0%}, over each row's own prompts. A repeated query counts once."
            )
        over = self.settings.get("over") or f"{int(in_use.sum())} prompts"
        return interval_note(over, self.queries[in_use])

    def to_frame(self) -> pd.DataFrame:
        """A row for each cell that has values: its labels, its mean and that mean's interval."""
        return arrays.counted_table(self._summary).reset_index(drop=True)

    def shown(self) -> pd.DataFrame:
        frame = self.to_frame()
        if len(frame) <= _MOST_SHOWN:
            return frame
        if self._is_a_few_curves:
            numbers = evenly_spaced(frame[["number"]].drop_duplicates())["number"]
            return frame[frame["number"].isin(numbers)]
        by_size = frame.sort_values("mean", key=np.abs, ascending=False, kind="stable")
        quantities = pd.Series(self._summary["quantity"].values[self._summary["prompts"].values > 0])
        if quantities.nunique() == 1:
            return by_size.head(10)
        return by_size.groupby(quantities).head(5).sort_index()

    def draw(self, canvas: Canvas) -> None:
        summaries.draw(canvas, self._summary, self.heatmap, self._helpful_sign())


def join(results: Mapping[Any, PerPrompt], axis: str) -> Values:
    """Put results side by side along a new axis, as in ``join({"gpt2": a, "smol": b}, "model")``.

    The parts need the same axes. Their labels, prompts and metrics may differ, and each keeps its intervals.
    """
    if not isinstance(results, Mapping) or not results:
        raise ValueError('join takes a dict from names to results, as in join({"a": a, "b": b}, "model").')
    for name, result in results.items():
        if not isinstance(result, PerPrompt):
            raise ValueError(
                f"{name!r} is a {type(result).__name__}, which has no per-prompt values to join. "
                "Take one part of a report, or put your own numbers into icl.Values."
            )
    parts = {name: result.to_values() for name, result in results.items()}
    array = combining.stack({name: part._array for name, part in parts.items()}, axis)
    titles = {part.title() for part in parts.values()}
    subject = titles.pop() if len(titles) == 1 else array.name or "Results"
    unpaired = "The parts are not compared with each other here. Subtract two for their paired difference."
    return Values(
        array,
        heading=f"{subject}, by {axis}",
        remarks=[unpaired, *_remarks_of(parts)],
        heatmap=next(iter(parts.values())).heatmap,
        settings=_settings_of(parts),
    )


def _remarks_of(parts: Mapping[Label, Values], in_all: str = "") -> list[str]:
    """Each part's remarks once. One that not all parts have starts with the names of those that do."""
    owners: dict[str, list[str]] = {}
    for name, part in parts.items():
        for remark in part._remarks():
            owners.setdefault(remark, []).append(label_text(name))
    return [
        in_all + remark if len(names) == len(parts) else f"{', '.join(names)}: {remark}"
        for remark, names in owners.items()
    ]


def _settings_of(parts: Mapping[Label, Values]) -> dict[str, Any]:
    """The settings on which all parts agree, and under ``parts`` those of each."""
    by_name = {label_text(name): part.settings for name, part in parts.items()}
    first, *others = by_name.values()

    def all_agree(key: str) -> bool:
        return all(repr(settings.get(key)) == repr(first[key]) for settings in others)

    return {key: first[key] for key in first if all_agree(key)} | {"parts": by_name}
