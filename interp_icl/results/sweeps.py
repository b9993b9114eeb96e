"""The effect of each of a user's own edits."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch
import xarray as xr
from torch import Tensor

from interp_icl.checks import check_result_size, whole_number
from interp_icl.results import arrays, significance
from interp_icl.results.labels import Label, as_label, as_labels, in_order, place_of
from interp_icl.results.sentences import counted, number, with_interval
from interp_icl.results.values import PerPrompt, Values
from interp_icl.views import summaries
from interp_icl.views.canvas import Canvas
from interp_icl.views.tables import label_text

_MOST_SHOWN = 30
_NO_CONTROL = "No control was run. To see what an arbitrary edit does, add random ones of the same size."


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Sweep(PerPrompt):
    """The effect of each variant of a sweep. A variant is a list of edits that are made together.

    Attributes:
        values: The metric under the variant, minus the metric intact. If the metric gives several numbers
            this is [variant, number, prompt], with NaN where a prompt has fewer.
        baseline: The metric intact.
        variants: The keys of the dict that was swept, in its order.
    """

    axes: ClassVar = {"values": ("variant", "prompt"), "baseline": ("prompt",)}
    values: Tensor
    baseline: Tensor
    variants: list[Label]

    def __post_init__(self) -> None:
        vars(self)["variants"] = as_labels("variant", self.variants)
        if self._numbers():
            self._name_axes(values=("variant", "number", "prompt"), baseline=("number", "prompt"))

    def _numbers(self) -> dict[str, range]:
        return {"number": range(self.values.shape[1])} if self.values.ndim > 2 else {}

    def __getitem__(self, variant: Any) -> Tensor:
        """One variant's effects [prompt], or [number, prompt]."""
        place = self._places.get(as_label(variant))
        return self.values[place_of("variant", variant, self.variants) if place is None else place]

    @cached_property
    def _places(self) -> dict[Label, int]:
        return {variant: place for place, variant in enumerate(self.variants)}

    def __iter__(self) -> Iterator[Label]:
        return iter(self.variants)

    def __len__(self) -> int:
        return len(self.variants)

    @property
    def mean(self) -> Tensor:
        """The mean effect [variant], or [variant, number]."""
        return self.values.nanmean(-1)

    @property
    def interval(self) -> tuple[Tensor, Tensor]:
        """The 95% interval ``(low, high)`` of each mean."""
        return self.to_values().interval

    @property
    def smallest_effect(self) -> float:
        """The size that an effect must clearly pass to be ``significant``."""
        return significance.smallest_effect(self.settings, self.values)

    def top(self, k: int = 10) -> list[Label]:
        """The keys of the ``k`` variants that hurt most. Several numbers are averaged."""
        means = self.values.double().flatten(1).nanmean(1)
        harm = means if self.settings["lower_is_better"] else -means
        order = harm.nan_to_num(-torch.inf).argsort(descending=True, stable=True)
        return [self.variants[place] for place in order[: whole_number("k", k, 0)].tolist()]

    def grid(self, *names: str, **labels: Iterable[Any]) -> Values:
        """Lay the variants out along several axes. A cell that has no variant is NaN.

        ``grid("layer", "head")`` names the parts of keys such as ``(3, 7)``. For any other keys,
        ``grid(layer=range(12), head=range(12))`` is filled in the dict's order, the last axis fastest.
        """
        if bool(names) == bool(labels):
            raise ValueError(
                'Either name the parts of the keys, as in grid("layer", "head"), or give the labels of '
                "each axis, as in grid(layer=range(12), head=range(12))."
            )
        if len({*names, *labels, *self._numbers()}) < len(names or labels) + len(self._numbers()):
            raise ValueError(f"The axes need different names, not {[*names, *labels, *self._numbers()]}.")
        if names:
            cells = self._keys_as_cells(names)
            axes = {name: in_order(cell[part] for cell in cells) for part, name in enumerate(names)}
        else:
            axes = {name: as_labels(name, given) for name, given in labels.items()}
            cells = self._cells_in(axes)
        shape = [*map(len, axes.values()), *self.values.shape[1:]]
        check_result_size(math.prod(shape))
        values = self.values.new_full(shape, torch.nan)
        values[_places(cells, axes)] = self.values
        array = self._labelled(values, axes | self._numbers(), subtractions=1)
        return Values(
            array,
            heading=f"Effect of each {' and '.join(axes)} on {self.settings['metric']}",
            remarks=self._remarks(),
            heatmap=list(axes)[-2:] if len(axes) > 1 else [],
            settings=self.settings,
        )

    def _keys_as_cells(self, names: Sequence[str]) -> list[tuple[Label, ...]]:
        cells = [key if isinstance(key, tuple) else (key,) for key in self.variants]
        for key, cell in zip(self.variants, cells, strict=True):
            if len(cell) != len(names):
                raise ValueError(
                    f"The key {key!r} is no tuple of {', '.join(names)}. To fill a grid in the dict's order, "
                    "give each axis its labels, as in grid(layer=range(12), head=range(12))."
                )
        return cells

    def _cells_in(self, axes: dict[str, list[Label]]) -> list[tuple[Label, ...]]:
        """Keys that name their cells go there, whatever their order."""
        are_cells = all(isinstance(key, tuple) and len(key) == len(axes) for key in self.variants)
        are_labels = len(axes) == 1 and set(self.variants) <= set(*axes.values())
        if are_cells or are_labels:
            return self._keys_as_cells(list(axes))
        cells = math.prod(map(len, axes.values()))
        if cells != len(self.variants):
            raise ValueError(
                f"That grid has {cells:,} cells, and the sweep has {len(self.variants):,} variants."
            )
        return list(itertools.product(*axes.values()))

    def to_xarray(self) -> xr.DataArray:
        return self._labelled(self.values, {"variant": self.variants} | self._numbers(), subtractions=1)

    def title(self) -> str:
        return f"Effect of each variant on {self.settings['metric']}"

    def _remarks(self) -> list[str]:
        return [self._sign_note(), _NO_CONTROL, *super()._remarks()]

    def _sign_note(self) -> str:
        sign = "positive" if self.settings["lower_is_better"] else "negative"
        return f"An effect is {self.settings['metric']} edited minus intact: {sign} means that the edit hurt."

    def findings(self) -> list[str]:
        frame = self._frame
        if self._numbers() or len(frame) < 2:
            return []
        largest = frame.loc[frame["effect"].abs().idxmax()]
        finding = (
            f"Of {counted(len(frame), 'variant')}, {frame['significant'].sum() or 'none'} clearly changed "
            f"{self.settings['metric']} by more than {self.smallest_effect:.2g}. The largest change is "
            f"{with_interval(largest, 'effect')}, under {label_text(largest['variant'])!r}, and the median "
            f"is {number(frame['effect'].median())}."
        )
        return [" ".join([finding, *self._power_notes("variants")])]

    def _power_notes(self, what: str) -> list[str]:
        queries = self.values.shape[-1] if self.queries is None else len(self.queries.unique())
        return significance.power_notes(len(self._frame), what, queries)

    def notes(self) -> list[str]:
        passed = self._frame["significant"]
        what = "effects" if self._numbers() else "variants"
        notes = [self._sign_note(), _NO_CONTROL, significance.note(passed, what, self.smallest_effect)]
        if len(passed) > _MOST_SHOWN:
            notes.append("The table lists the most harmful, and picking extremes overstates them.")
        if "prompts" in self._frame:
            notes.append("Each row is over the prompts that have its number, which 'prompts' counts.")
        return [*notes, *super().notes(), *self._power_notes(what)]

    @cached_property
    def _summary(self) -> xr.Dataset:
        return arrays.summarise(self.to_xarray())

    @cached_property
    def _frame(self) -> pd.DataFrame:
        array = self.to_xarray()
        p = torch.ones(array.size // array.sizes[arrays.PROMPT], dtype=torch.float64)
        smallest = self.smallest_effect
        for sample in arrays.samples(array):
            p[sample.cells] = significance.p_values_by_query(sample.values, sample.queries, smallest)
        frame = arrays.counted_table(self._summary)
        tests = significance.controlled(p[frame.index.tolist()])
        frame = frame.assign(**{name: column.numpy() for name, column in tests.items()})
        return frame.rename(columns={"mean": "effect"}).reset_index(drop=True)

    def to_frame(self) -> pd.DataFrame:
        """A row for each variant, in the dict's order."""
        return self._frame.copy()

    def shown(self) -> pd.DataFrame:
        if len(self._frame) <= _MOST_SHOWN:
            return self.to_frame()
        hurts_if_lower = not self.settings["lower_is_better"]
        return self._frame.sort_values("effect", ascending=hurts_if_lower, kind="stable").head(10)

    def draw(self, canvas: Canvas) -> None:
        summaries.draw(canvas, self._summary)


def _places(cells: Sequence[tuple[Label, ...]], axes: dict[str, list[Label]]) -> tuple[np.ndarray, ...]:
    """For each axis, each cell's place along it."""
    places = []
    for part, (name, labels) in enumerate(axes.items()):
        known = {label: place for place, label in enumerate(labels)}
        outside = next((cell for cell in cells if cell[part] not in known), None)
        if outside is not None:
            raise ValueError(f"The key {outside!r} has a {name} that is not among the grid's labels.")
        places.append(np.array([known[cell[part]] for cell in cells]))
    return tuple(places)
