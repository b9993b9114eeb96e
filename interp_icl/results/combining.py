"""Select from labelled arrays, subtract them and stack them. Axes always meet by name and by label."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr

from interp_icl.results.arrays import (
    FACTS,
    PROMPT,
    check_axis_name,
    facts_of,
    labelled,
    labels_of,
    quantity_name,
)
from interp_icl.results.labels import Label, as_labels, index_of, listed, places_of, union

_STACKED = "prompts"  # no axis can have this name
_JOIN = 'To see them side by side, use icl.join({"first": a, "second": b}, "result").'


def select(array: xr.DataArray, wanted: Mapping[str, Any]) -> xr.DataArray:
    """One label drops its axis. A list, a range or a slice of labels keeps it."""
    labels = labels_of(array)
    for axis, choice in wanted.items():
        if axis == PROMPT:
            raise ValueError("sel does not choose prompts. Run the analysis on prompts[...] instead.")
        if axis not in labels:
            raise ValueError(f"There is no axis {axis!r}. This result has {_axes_text(array)}.")
        places = places_of(axis, choice, labels[axis])
        array = array.isel({axis: places})
        if isinstance(places, int):
            array = array.drop_vars(axis)
    return array.isel({PROMPT: slice(max(1, int(array["n_prompts"].max())))})


def _axes_text(array: xr.DataArray) -> str:
    axes = list(labels_of(array))
    return f"the ax{'i' if len(axes) == 1 else 'e'}s {', '.join(axes)}" if axes else "only prompts"


def minus(first: xr.DataArray, second: xr.DataArray) -> xr.DataArray:
    """The difference on each prompt, for arrays that are known to be aligned and paired."""
    fuller = max(first, second, key=np.ndim)
    gaps = (first.variable.astype(float) - second.variable).transpose(*fuller.dims)
    facts: dict[str, Any] = facts_of(first)
    facts["subtractions"] = first["subtractions"].variable + 1
    facts["is_rate"] = first["is_rate"].variable | second["is_rate"].variable
    return labelled(torch.from_numpy(gaps.values), labels_of(fuller), **facts)


def minus_base(array: xr.DataArray, axis: str, base: Label) -> xr.DataArray:
    """Each cell minus the one that has the label ``base`` along an axis, which itself gets NaN."""
    gaps = minus(array, select(array, {axis: base}))
    gaps[{axis: places_of(axis, base, labels_of(gaps)[axis])}] = np.nan
    return gaps


def subtract(first: xr.DataArray, second: xr.DataArray) -> tuple[xr.DataArray, list[str]]:
    """The paired difference in the cells that both have, and remarks on what was left out or assumed."""
    first_labels, second_labels = labels_of(first), labels_of(second)
    if not (first_labels.keys() <= second_labels.keys() or second_labels.keys() <= first_labels.keys()):
        raise ValueError(
            f"These results do not line up: the first has {_axes_text(first)}, and the second has "
            f"{_axes_text(second)}. Use sel to drop an axis."
        )
    remarks = []
    for axis in (axis for axis in first_labels if axis in second_labels):
        in_second = set(second_labels[axis])
        shared = [label for label in first_labels[axis] if label in in_second]
        if not shared:
            raise ValueError(
                f"These results have no {axis} in common: the first has {listed(first_labels[axis])}, and "
                f"the second has {listed(second_labels[axis])}. Use sel to choose one from each. {_JOIN}"
            )
        in_both = set(shared)
        left_out = [label for label in first_labels[axis] + second_labels[axis] if label not in in_both]
        if left_out:
            remarks.append(f"Left out, since only one result has it: {axis} {listed(left_out)}.")
        first = select(first, {axis: shared})
        second = select(second, {axis: shared})
    if not _check_paired(first, second):
        remarks.append("Nothing records which prompts one of them had, so they were paired in their order.")
    count = min(first.sizes[PROMPT], second.sizes[PROMPT])  # the rest is padding, or in unshared cells
    return minus(first[..., :count], second[..., :count]), remarks


def _check_paired(first: xr.DataArray, second: xr.DataArray) -> bool:
    """Refuse cells that differ in quantity or in queries. Return whether digests confirmed the queries."""
    in_both = first.variable.notnull().any(PROMPT) & second.variable.notnull().any(PROMPT)
    fact_axes = {axis for array in (first, second) for fact in FACTS for axis in array[fact].dims}
    in_both = in_both.any([axis for axis in in_both.dims if axis not in fact_axes])
    if not in_both.values.any():
        raise ValueError(f"No cell has values in both of these results. {_JOIN}")
    confirmed = []
    for places in np.argwhere(in_both.values):
        cell = dict(zip(in_both.dims, places, strict=True))
        first_facts, second_facts = _facts_at(first, cell), _facts_at(second, cell)
        _check_same_quantity(first_facts, second_facts)
        confirmed.append(_check_same_queries(first_facts, second_facts))
    return all(confirmed)


def _facts_at(array: xr.DataArray, cell: Mapping[Any, int]) -> dict[str, Any]:
    return {fact: array[fact].variable.isel(cell, missing_dims="ignore").values.tolist() for fact in FACTS}


def _check_same_quantity(first: dict[str, Any], second: dict[str, Any]) -> None:
    names = [quantity_name(facts["quantity"], facts["subtractions"]) for facts in (first, second)]
    if names[0] != names[1]:
        raise ValueError(f"These results have different metrics: {names[0]!r} and {names[1]!r}. {_JOIN}")
    if first["is_rate"] != second["is_rate"]:
        raise ValueError(f"These results have different metrics: only one {names[0]!r} is a rate. {_JOIN}")


def _check_same_queries(first: dict[str, Any], second: dict[str, Any]) -> bool:
    def unpaired(cause: str) -> ValueError:
        return ValueError(f"These results are not paired, so they cannot be subtracted: {cause}. {_JOIN}")

    count = first["n_prompts"]
    if count != second["n_prompts"]:
        raise unpaired(f"the first has {count} prompts, and the second has {second['n_prompts']}")
    digest = next((name for name in ("asked", "digest") if first[name] and second[name]), None)
    if digest and first[digest] != second[digest]:
        raise unpaired("they were not measured on the same queries in the same order")
    queries = [np.array(facts["query_id"][:count]) for facts in (first, second)]
    if digest:  # the queries are the same, however each side numbers them
        queries = [pd.factorize(numbers)[0] for numbers in queries]
    if not np.array_equal(queries[0], queries[1]):
        raise unpaired("their `queries` differ")
    return digest is not None


def stack(parts: Mapping[Any, xr.DataArray], axis: str) -> xr.DataArray:
    """The arrays along a new first axis, with NaN wherever a part lacks a label or has fewer prompts."""
    check_axis_name(axis)
    names = as_labels(axis, parts)
    arrays = list(parts.values())
    _check_same_axes(names, arrays)
    axes = list(labels_of(arrays[0]))
    if axis in axes:
        raise ValueError(f"These results already have an axis {axis!r}. Choose another name for the new one.")
    labels = {name: union([labels_of(array)[name] for array in arrays]) for name in axes}
    indexes = {name: index_of(name, labels[name]) for name in axes}
    indexes[PROMPT] = pd.RangeIndex(max(array.sizes[PROMPT] for array in arrays))
    padded = [
        array.to_dataset(name=_STACKED).reindex(indexes, fill_value=FACTS | {_STACKED: np.nan})
        for array in arrays
    ]
    stacked = xr.concat(padded, axis, data_vars="all", coords="different", compat="equals", join="override")
    values = stacked[_STACKED].transpose(axis, *axes, PROMPT)
    return labelled(torch.from_numpy(values.values), {axis: names} | labels, **facts_of(values))


def _check_same_axes(names: Sequence[Label], arrays: Sequence[xr.DataArray]) -> None:
    for name, array in zip(names, arrays, strict=True):
        if set(array.dims) != set(arrays[0].dims):
            raise ValueError(
                f"The parts of a join need the same axes, but {names[0]!r} has {_axes_text(arrays[0])}, and "
                f"{name!r} has {_axes_text(array)}. Use sel to drop an axis."
            )
