"""Intervals for means over the last axis, which holds prompts. ``docs/statistics.md`` has their coverage.

Prompts that ask the same query are no independent evidence, so the unit of every interval is the query.
"""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, Literal

import numpy as np
import torch
from scipy import stats
from torch import Tensor

CONFIDENCE = 0.95
Scale = Literal["number", "rate", "change in a rate"]
"""A rate is the mean of values from 0 to 1. Both kinds with a rate can be far off when no value varies."""

_TAIL = (1 - CONFIDENCE) / 2
_RESAMPLES = 2000
_ROWS_AT_ONCE = 512
_SKEW_STRETCH = 1.5  # a sample mostly misses the far tail, and so understates its own skew
_LEAST_SPREAD = 0.25  # of the sample's; a resample of equal values has none
_SPANS_THE_MEAN = 16  # from this many queries on, the true mean lies within their range


def interval(values: Any, queries: Any = None) -> tuple[Tensor, Tensor]:
    """The 95% interval ``(low, high)`` of the mean over the last axis, by a studentised bootstrap.

    It is never narrower than Student's interval, unless it reaches the range of the values. The same values
    always give the same interval. A single query, or a NaN, gives NaN.

    Args:
        values: A tensor, an array or a list. Booleans get the exact interval of a rate.
        queries: A label for each entry of the last axis, such as ``prompts.queries``. Entries with the same
            label are resampled together.
    """
    if hasattr(values, "settings"):
        raise ValueError(f"interval takes numbers, not a {type(values).__name__}. Give it result.values.")
    numbers = values.detach().cpu() if isinstance(values, Tensor) else torch.from_numpy(np.array(values))
    if not numbers.ndim or not numbers.shape[-1]:
        raise ValueError(f"An interval needs values along a last axis, not the shape {tuple(numbers.shape)}.")
    if queries is not None:
        queries = torch.from_numpy(np.unique(np.asarray(queries), return_inverse=True)[1])
        if queries.shape != numbers.shape[-1:]:
            raise ValueError(f"queries needs one label for each of the {numbers.shape[-1]} values.")
    return bounds(numbers, queries, "rate" if numbers.dtype == torch.bool else "number")


def bounds(values: Tensor, queries: Tensor | None = None, scale: Scale = "number") -> tuple[Tensor, Tensor]:
    """``interval`` for values on a known scale."""
    values = values.double()
    if scale == "rate":
        return _clopper_pearson(values.mean(-1), _effective_count(values, queries))
    terms = by_query(values, queries)
    if scale == "change in a rate":
        return _bounded_change(terms, _effective_count(values, queries))
    rows = terms.reshape(-1, terms.shape[-1])
    ends = torch.cat([_studentised(part) for part in rows.split(_ROWS_AT_ONCE)])
    low, high = ends.reshape(*terms.shape[:-1], 2).unbind(-1)
    return low, high


def by_query(values: Tensor, queries: Tensor | None) -> Tensor:
    """An independent term for each distinct query, whose mean is that of the values."""
    values = values.double()
    if queries is None or len(queries.unique()) == len(queries):
        return values
    _, owner, counts = queries.unique(return_inverse=True, return_counts=True)
    sums = values.new_zeros(*values.shape[:-1], len(counts)).index_add_(-1, owner, values)
    return ratio_terms(sums, counts.double())


def _effective_count(values: Tensor, queries: Tensor | None) -> float:
    """The number of queries, lowered by Kish's rule where some are asked more often than others."""
    if queries is None:
        return values.shape[-1]
    counts = queries.unique(return_counts=True)[1].double()
    return float(counts.sum().square() / counts.square().sum())


def _clopper_pearson(rate: Tensor, count: float) -> tuple[Tensor, Tensor]:
    hits = rate.clamp(0, 1).numpy() * count
    misses = count - hits
    low = np.where(hits == 0, 0, stats.beta.ppf(_TAIL, hits, misses + 1))
    high = np.where(misses == 0, 1, stats.beta.ppf(1 - _TAIL, hits + 1, misses))
    return torch.from_numpy(low), torch.from_numpy(high)


def _bounded_change(terms: Tensor, count: float) -> tuple[Tensor, Tensor]:
    """Student's interval, widened by the share of queries that could change and yet all be missed."""
    mean = terms.mean(-1)
    n = terms.shape[-1]
    if n < 2:
        return mean * torch.nan, mean * torch.nan
    unseen = 1 - _TAIL ** (1 / count)
    reach = (_student(n) ** 2 * terms.var(-1) / n + unseen**2).sqrt()
    return (mean - reach).clamp(min=-1), (mean + reach).clamp(max=1)


def _resamples(n: int) -> Iterator[Tensor]:
    """Each term's weight in each resample [resample, term], some resamples at a time."""
    generator = torch.Generator().manual_seed(0)
    step = max(1, 2**22 // n)
    for start in range(0, _RESAMPLES, step):
        picks = torch.randint(n, (min(step, _RESAMPLES - start), n), generator=generator)
        shares = torch.full(picks.shape, 1 / n, dtype=torch.float64)
        yield torch.zeros_like(shares).scatter_add_(1, picks, shares)


@lru_cache(maxsize=1)
def _kept_resamples(n: int) -> list[Tensor]:
    return list(_resamples(n))


def _studentised(rows: Tensor) -> Tensor:
    """[row, (low, high)]. All rows get the same resamples, as matrix products."""
    n = rows.shape[1]
    if n < 2:
        return rows.new_full((len(rows), 2), torch.nan)
    mean = rows.mean(1, keepdim=True)
    spread = rows.std(1, keepdim=True)
    standard = (rows - mean) / spread.where(spread > 0, 1)
    parts = []
    for weights in (_kept_resamples if n <= 4096 else _resamples)(n):
        shift = standard @ weights.T
        variance = (standard.square() @ weights.T - shift.square()) * n / (n - 1)
        parts.append(shift * (n / variance.clamp(min=_LEAST_SPREAD**2)).sqrt())
    t_values = torch.cat(parts, 1)
    rank = round(_TAIL * _RESAMPLES)
    # Resamples that overshoot show how far below the sample the true mean may lie, and the reverse.
    reach = torch.stack([side.topk(rank).values[:, -1] for side in (t_values, -t_values)], 1)
    student = _student(n)
    reach = student + _SKEW_STRETCH * (reach - student).clamp(min=0)
    ends = mean + torch.tensor([-1, 1]) * reach * spread / math.sqrt(n)
    if n < _SPANS_THE_MEAN:
        return ends
    return ends.clamp(rows.amin(1, keepdim=True), rows.amax(1, keepdim=True))


def _student(n: int) -> float:
    return float(stats.t.ppf(1 - _TAIL, n - 1))


def student_bounds(values: Tensor) -> tuple[Tensor, Tensor]:
    """Student's interval over the last axis, for a few seeds. They are too few to resample."""
    count, mean = values.shape[-1], values.mean(-1)
    reach = _student(count) * values.std(-1) / math.sqrt(count) if count > 1 else torch.nan
    return mean - reach, mean + reach


def one_draw_reach(draws: Tensor) -> tuple[Tensor, Tensor]:
    """How far below and above the mean of some random draws [..., draw] one more draw may fall.

    This is Student's prediction interval, widened to hold every draw, since a few heads matter far more
    than the rest. One more draw passes the largest of 19 at most one time in 20, whatever their distribution.
    """
    count = draws.shape[-1]
    mean = draws.mean(-1)
    if count < 2:
        return mean * torch.nan, mean * torch.nan
    usual = _student(count) * draws.std(-1) * math.sqrt(1 + 1 / count)
    return usual.maximum(mean - draws.amin(-1)), usual.maximum(draws.amax(-1) - mean)


def excess_bounds(
    values: Tensor, random: Tensor, queries: Tensor | None, scale: Scale
) -> tuple[Tensor, Tensor]:
    """The interval of ``values`` minus a random control [..., draw, prompt], over queries and over draws."""
    excess = values.double() - random.double().mean(-2)
    mean = excess.mean(-1)
    low, high = bounds(excess, queries, scale)
    below, above = one_draw_reach(random.double().mean(-1))
    low = mean - torch.hypot(mean - low, above)
    high = mean + torch.hypot(high - mean, below)
    return (low, high) if scale == "number" else (low.clamp(min=-1), high.clamp(max=1))


def ratio_terms(top: Tensor, bottom: Tensor) -> Tensor:
    """A number for each prompt whose mean is the ratio of two means, and whose interval is that ratio's.

    This is the delta method.
    """
    divisor = bottom.double().mean(-1, keepdim=True)
    ratio = top.double().mean(-1, keepdim=True) / divisor
    return ratio + (top - ratio * bottom) / divisor


def clear_ratio(top: Tensor, bottom: Tensor, queries: Tensor | None) -> Tensor:
    """``ratio_terms``, or NaN where the interval of the divisor includes zero."""
    low, high = bounds(bottom, queries)
    return ratio_terms(top, bottom).where(((low > 0) | (high < 0))[..., None], torch.nan)
