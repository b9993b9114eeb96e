"""From what a caller gives, such as a tensor with labels or a ``DataArray``, to a labelled array."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import xarray as xr
import xxhash
from torch import Tensor

from interp_icl.results import arrays
from interp_icl.results.arrays import PROMPT
from interp_icl.results.labels import as_label
from interp_icl.views.tables import label_text

_DIGESTS = "asked", "digest"


def array(
    values: Any,
    labels: Mapping[str, Iterable[Any]] | Sequence[str] | None,
    facts: dict[str, Any] | None,
    *,
    name: str | None,
    is_rate: bool | None,
    prompts: Any,
    queries: Any,
) -> xr.DataArray:
    """The arguments are those of ``Values``."""
    facts = facts_from_json(facts or {})
    if isinstance(values, xr.DataArray):
        if labels is not None:
            raise ValueError("A DataArray has its own labels, so leave labels out.")
        values, labels, facts = _taken_apart(values)
    numbers = _as_tensor(values)
    count = numbers.shape[-1]
    facts = {"quantity": "value", "is_rate": numbers.dtype == torch.bool} | facts
    if name is not None:
        facts["quantity"] = str(name)
    if is_rate is not None:
        facts["is_rate"] = bool(is_rate)
    if queries is not None:
        facts["query_id"] = (PROMPT, _query_ids(queries, count))
    if prompts is not None:
        facts |= _facts_of_prompts(prompts, count)
    found = arrays.labelled(numbers, _as_mapping(labels, numbers.shape), **facts)
    if _fits_its_rates(found):
        return found
    if is_rate:
        raise ValueError("The values of a rate are from 0 to 1, and these are not. Leave is_rate out.")
    return found.assign_coords(is_rate=False)  # they were rates before some arithmetic of the caller's


def facts_as_json(array: xr.DataArray) -> dict[str, Any]:
    """Each fact as [axes, nested lists]."""
    return {fact: [list(axes), data.tolist()] for fact, (axes, data) in arrays.facts_of(array).items()}


def facts_from_json(facts: Mapping[str, Any]) -> dict[str, Any]:
    return {fact: (tuple(axes), np.array(data)) for fact, (axes, data) in facts.items()}


def _as_tensor(values: Any) -> Tensor:
    try:
        numbers = values.detach().cpu() if isinstance(values, Tensor) else torch.from_numpy(np.array(values))
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(
            f"The values must be a tensor, an array or a DataArray of numbers ({error})."
        ) from None
    if numbers.ndim == 0 or numbers.is_complex():
        raise ValueError("The values must be real numbers, with a last axis that holds the prompts.")
    return numbers if numbers.is_floating_point() or numbers.dtype == torch.bool else numbers.double()


def _as_mapping(labels: Any, shape: Sequence[int]) -> Mapping[str, Iterable[Any]]:
    if isinstance(labels, Mapping):
        return labels
    names = [labels] if isinstance(labels, str) else list(labels or ())
    if len(set(names)) != len(shape) - 1 or len(names) != len(shape) - 1:
        raise ValueError(
            f"The values have the shape {list(shape)}, so they need labels for {len(shape) - 1} axes, as in "
            '{"layer": range(12)}. The last axis holds the prompts, and needs none.'
        )
    return {name: range(size) for name, size in zip(names, shape, strict=False)}


def _taken_apart(array: xr.DataArray) -> tuple[np.ndarray, dict[str, Any], dict[str, Any]]:
    """The values, labels and facts of an array that the caller may have made or changed."""
    if PROMPT not in array.dims:
        raise ValueError(
            f"The DataArray needs an axis named 'prompt', and has {list(array.dims)}. Intervals are over it."
        )
    array = array.transpose(..., PROMPT)
    labels = {str(axis): array[axis].values for axis in array.dims[:-1]}
    facts: dict[str, Any] = arrays.facts_of(array)
    facts.setdefault("quantity", str(array.name or "value"))
    count = array.sizes[PROMPT]
    facts.setdefault("query_id", (PROMPT, _query_ids(array[PROMPT].values, count)))
    in_order = np.array_equal(array[PROMPT].values, np.arange(count))
    if not in_order or "n_prompts" not in facts or array["n_prompts"].max() != count:
        facts = {fact: value for fact, value in facts.items() if fact not in ("n_prompts", *_DIGESTS)}
    return array.values, labels, facts


def _query_ids(queries: Any, count: int) -> np.ndarray:
    """A whole number for each label, which is the same in every result with these labels."""
    labels = [as_label(query) for query in queries]
    if len(labels) != count:
        raise ValueError(f"queries needs one label for each of the {count} prompts, and has {len(labels)}.")
    if all(isinstance(label, int) for label in labels):
        return np.array(labels, dtype=np.int64)
    # The rank keeps the order in which ``interval`` resamples, and the hash tells one text from another.
    texts = [label_text(label) for label in labels]
    ranks = np.unique(texts, return_inverse=True)[1]
    return ranks * 2**32 + [xxhash.xxh32_intdigest(text.encode()) for text in texts]


def _facts_of_prompts(prompts: Any, count: int) -> dict[str, Any]:
    if not (hasattr(prompts, "describe") and hasattr(prompts, "queries")):
        raise ValueError(f"prompts must be Prompts, not a {type(prompts).__name__}.")
    if len(prompts) != count:
        raise ValueError(f"There are {len(prompts)} prompts, but the last axis of the values has {count}.")
    return prompt_facts(prompts.describe(), prompts.queries, count)


def prompt_facts(description: Mapping[str, Any], queries: Tensor | None, count: int) -> dict[str, Any]:
    """What tells which prompts ``count`` values are for, given a result's ``settings["prompts"]``."""
    query_ids = np.arange(count) if queries is None else queries.numpy(force=True).astype(np.int64)
    # A result may keep only some of the prompts that it describes, such as a held-out half.
    subset = (
        "" if description.get("n") == count else f", part {xxhash.xxh3_64_hexdigest(query_ids.tobytes())}"
    )
    digests = {name: f"{description[name]}{subset}" for name in _DIGESTS if description.get(name)}
    return digests | {"query_id": (PROMPT, query_ids)}


def _fits_its_rates(array: xr.DataArray) -> bool:
    subtractions = array["subtractions"].variable
    highest = 2.0 ** np.maximum(subtractions - 1, 0)
    lowest = -highest * (subtractions > 0)
    # The difference between two effects on a rate may be recorded as one change.
    slack = 1e-6 + highest * (subtractions > 0)
    outside = (array.variable < lowest - slack) | (array.variable > highest + slack)
    return not (outside & array["is_rate"].variable).values.any()


def shared_queries(array: xr.DataArray) -> Tensor | None:
    """Each prompt's query, if all cells were measured on the same queries."""
    query_rows = array["query_id"].transpose(..., PROMPT).values.reshape(-1, array.sizes[PROMPT])
    digests = [set(array[name].values.flat) for name in _DIGESTS]
    known = next((found for found in digests if "" not in found), {""})
    if len(known) > 1 or (query_rows != query_rows[0]).any():
        return None
    return torch.tensor(query_rows[0])
