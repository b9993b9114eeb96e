"""Per-prompt values as a labelled array that holds all that its intervals need.

The last axis is ``prompt``. Beside its labels an array has the coordinates in ``FACTS``. Each may vary along
any axes, so xarray keeps them right through a selection or a join.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr
from torch import Tensor

from interp_icl.results.labels import Label, as_labels, index_of
from interp_icl.results.statistics import bounds
from interp_icl.views.tables import cell_name

PROMPT = "prompt"
FACTS: dict[str, Any] = {
    "quantity": "",  # what is measured
    "is_rate": False,  # whether that is a rate
    "subtractions": 0,  # 1 for a change in the quantity, 2 for a difference between changes, and so on
    "query_id": -1,  # equal for prompts that ask the same query
    "n_prompts": 0,  # any further places along the last axis are padding
    "asked": "",  # a digest of the queries' text
    "digest": "",  # a digest of the whole prompts
}
"""Each fact, and its value where it is not known."""
_RESERVED = PROMPT, "prompts", "mean", "low", "high", *FACTS


def as_array(values: Tensor) -> np.ndarray:
    """A copy, in a type that NumPy has."""
    wide_enough = values.dtype in (torch.float32, torch.float64)
    return (values if wide_enough else values.float()).numpy(force=True).copy()


def labelled(values: Tensor, labels: Mapping[str, Iterable[Any]], **facts: Any) -> xr.DataArray:
    """An array from values [..., prompt]. A fact is one value, or a pair (axes, values)."""
    for axis in labels:
        check_axis_name(axis)
    indexes = {axis: index_of(axis, as_labels(axis, names)) for axis, names in labels.items()}
    sizes = tuple(map(len, indexes.values()))
    if values.ndim == 0 or values.shape[:-1] != sizes or not values.numel():
        expected = [*(f"{len(index)} for {axis}" for axis, index in indexes.items()), "one or more prompts"]
        raise ValueError(
            f"The values have the shape {list(values.shape)}, and the labels call for "
            f"[{', '.join(expected)}]. Label every axis but the last, which holds the prompts."
        )
    count = values.shape[-1]
    facts = FACTS | {"query_id": (PROMPT, np.arange(count)), "n_prompts": count} | facts
    coordinates = indexes | {PROMPT: np.arange(count)} | facts
    array = xr.DataArray(as_array(values), coordinates, dims=[*labels, PROMPT])
    names = set(quantity_names(array).values.flat)
    return array.rename(names.pop() if len(names) == 1 else None)


def check_axis_name(axis: Any) -> None:
    if not isinstance(axis, str) or not axis:
        raise ValueError(f"The name of an axis is text, not {axis!r}.")
    if axis in _RESERVED:
        raise ValueError(f"An axis cannot be named {axis!r}, which results use. Choose another name.")


def labels_of(array: xr.DataArray) -> dict[str, list[Label]]:
    """The labels of each axis but the prompts'."""
    return {str(axis): array.indexes[axis].tolist() for axis in array.dims if axis != PROMPT}


def facts_of(array: xr.DataArray) -> dict[str, tuple[tuple[Any, ...], np.ndarray]]:
    """Those of the ``FACTS`` that an array has, as ``labelled`` takes them."""
    return {name: (array[name].dims, array[name].values) for name in FACTS if name in array.coords}


def quantity_name(quantity: str, subtractions: int) -> str:
    """What a cell holds, in words."""
    if not subtractions:
        return str(quantity)
    return f"{'difference in ' * (subtractions - 1)}change in {quantity}"


def quantity_names(array: xr.DataArray) -> xr.Variable:
    name_each = np.vectorize(quantity_name, otypes=[object])
    names: xr.Variable = xr.apply_ufunc(name_each, array["quantity"].variable, array["subtractions"].variable)
    return names


def each_cell(array: xr.DataArray, fact: xr.Variable) -> np.ndarray:
    """A fact's value in each cell, flattened. A cell is one label from each axis but the prompts'."""
    sizes = {axis: size for axis, size in array.sizes.items() if axis != PROMPT}
    return fact.set_dims(sizes).transpose(*sizes).values.flatten()


@dataclass(frozen=True)
class Sample:
    """Some cells that are on one scale, and have values [cell, prompt] for the same prompts."""

    cells: list[int]
    values: Tensor
    queries: Tensor
    is_rate: bool
    subtractions: int

    def interval(self) -> tuple[Tensor, Tensor]:
        if not self.is_rate:
            return bounds(self.values, self.queries, "number")
        if not self.subtractions:
            return bounds(self.values, self.queries, "rate")
        # A change in a rate is at most 1 in size, and each further subtraction doubles that.
        reach = self.values.abs().amax(1).ceil().clamp(min=2 ** (self.subtractions - 1))
        low, high = bounds(self.values / reach[:, None], self.queries, "change in a rate")
        return low * reach, high * reach


def samples(array: xr.DataArray) -> Iterator[Sample]:
    """Every cell that has values, grouped so that many are summarised at once. NaN is no value."""
    count = array.sizes[PROMPT]
    values = array.values.reshape(-1, count)
    has_value = ~np.isnan(values)
    query_ids = array["query_id"].variable.transpose(..., PROMPT)
    query_rows = query_ids.values.reshape(-1, count)
    row_numbers = xr.Variable(query_ids.dims[:-1], np.arange(len(query_rows)).reshape(query_ids.shape[:-1]))
    facts = [row_numbers, array["is_rate"].variable, array["subtractions"].variable]
    groups: dict[tuple[Any, ...], list[int]] = {}
    for cell, kind in enumerate(zip(*(each_cell(array, fact) for fact in facts), strict=True)):
        groups.setdefault((*kind, has_value[cell].tobytes()), []).append(cell)
    for (query_row, is_rate, subtractions, _), cells in groups.items():
        known = has_value[cells[0]]
        if known.any():
            yield Sample(
                cells=cells,
                values=torch.tensor(values[np.ix_(cells, known)], dtype=torch.float64),
                queries=torch.tensor(query_rows[query_row, known]),
                is_rate=bool(is_rate),
                subtractions=int(subtractions),
            )


def summarise(array: xr.DataArray) -> xr.Dataset:
    """Each cell's ``quantity``, its ``mean``, ``low`` and ``high``, and the number of its ``prompts``."""
    shape = array.shape[:-1]
    ends = np.full((3, int(np.prod(shape))), np.nan)
    for sample in samples(array):
        ends[:, sample.cells] = torch.stack([sample.values.mean(1), *sample.interval()]).numpy()
    mean, low, high = ends
    columns = {
        "quantity": each_cell(array, quantity_names(array)),
        "mean": mean,
        "low": low,
        "high": high,
        "prompts": (~np.isnan(array.values)).sum(-1),
    }
    axes = array.dims[:-1]
    variables = {name: (axes, np.reshape(column, shape)) for name, column in columns.items()}
    return xr.Dataset(variables, {axis: array.indexes[axis] for axis in axes})


def _rows(summary: xr.Dataset) -> pd.DataFrame:
    """A row for each cell of a summary: its labels, and then its numbers."""
    axes = summary["mean"].dims
    frame = pd.DataFrame({name: column.values.flatten() for name, column in summary.data_vars.items()})
    places = np.indices(summary["mean"].shape).reshape(len(axes), len(frame))
    for column, axis in enumerate(axes):
        frame.insert(column, axis, summary.indexes[axis][places[column]])
    return frame.infer_objects()


def table(array: xr.DataArray) -> pd.DataFrame:
    """A row for each cell: its labels, ``mean``, ``low`` and ``high``."""
    return _rows(summarise(array)).drop(columns=["quantity", "prompts"])


def interval_columns(array: xr.DataArray, name: str) -> pd.DataFrame:
    """A second set of columns for a ``table``, such as ``excess``, ``excess_low`` and ``excess_high``."""
    names = {"mean": name, "low": f"{name}_low", "high": f"{name}_high"}
    return table(array)[list(names)].rename(columns=names)


def counted_table(summary: xr.Dataset) -> pd.DataFrame:
    """The rows that have values, with their ``quantity`` and number of ``prompts`` where those differ."""
    frame = _rows(summary)
    frame = frame[frame["prompts"] > 0]
    repeats_an_axis = any(frame[axis].tolist() == frame["quantity"].tolist() for axis in summary["mean"].dims)
    if repeats_an_axis or frame["quantity"].nunique() <= 1:
        frame = frame.drop(columns="quantity")
    return frame.drop(columns="prompts") if frame["prompts"].nunique() <= 1 else frame


def cell_names(array: xr.DataArray) -> list[str]:
    """A name for each cell, such as ``logprob, layer 3``."""
    labels = labels_of(array)
    cells = (
        {axis: labels[axis][place] for axis, place in zip(labels, places, strict=True)}
        for places in np.ndindex(array.shape[:-1])
    )
    return [cell_name(cell) or str(array.name) for cell in cells]
