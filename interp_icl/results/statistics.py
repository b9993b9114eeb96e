"""Intervals and tests over the last axis, which holds prompts. All are seeded by a private generator.

Resamples are applied as matrix products, which keeps a thousand heads and ten thousand prompts cheap.
"""

import math
from collections.abc import Iterator
from functools import lru_cache

import pandas as pd
import torch
from scipy import stats
from torch import Tensor

CONFIDENCE = 0.95
FALSE_DISCOVERY_RATE = 0.05
_BOOTSTRAP_DRAWS = 4000


def _chunks(draws: int, width: int) -> Iterator[int]:
    step = max(1, 2**22 // width)
    return (min(step, draws - start) for start in range(0, draws, step))


def _resamples(n: int) -> Iterator[Tensor]:
    """How often each prompt is picked [draw, prompt], some draws at a time."""
    generator = torch.Generator().manual_seed(0)
    for count in _chunks(_BOOTSTRAP_DRAWS, n):
        picks, ones = (
            torch.randint(n, (count, n), generator=generator),
            torch.ones(count, n, dtype=torch.float64),
        )
        yield torch.zeros_like(ones).scatter_add_(1, picks, ones)


@lru_cache(maxsize=1)
def _kept_resamples(n: int) -> list[Tensor]:
    return list(_resamples(n))


def interval(values: Tensor) -> tuple[Tensor, Tensor]:
    """A bootstrap interval for each mean. All rows get the same resamples; one prompt gives NaN.

    Plain percentiles are too narrow for few prompts, so they are widened by Student's t
    (the expanded percentile interval).
    """
    n = values.shape[-1]
    if n < 2:
        return (torch.full(values.shape[:-1], torch.nan, dtype=torch.float64),) * 2
    rows = values.double()
    means = [rows @ counts.T / n for counts in (_kept_resamples if n <= 2048 else _resamples)(n)]
    tail = stats.norm.cdf(math.sqrt(n / (n - 1)) * stats.t.ppf((1 - CONFIDENCE) / 2, n - 1))
    ordered = torch.cat(means, -1).sort(-1).values
    rank = int(tail * _BOOTSTRAP_DRAWS)
    return ordered[..., rank], ordered[..., -1 - rank]


def with_interval(values: Tensor, name: str, prefix: str = "") -> dict[str, Tensor]:
    """Columns for a table: the means under ``name``, and ``low`` and ``high`` after ``prefix``."""
    low, high = interval(values)
    return {name: values.double().mean(-1), f"{prefix}low": low, f"{prefix}high": high}


def frame_of(columns: dict[str, Tensor]) -> pd.DataFrame:
    return pd.DataFrame({name: column.numpy() for name, column in columns.items()})


def ratio_terms(top: Tensor, bottom: Tensor) -> Tensor:
    """A number for each prompt whose mean is the ratio of two means, and whose interval is that ratio's.

    This is the delta method.
    """
    divisor = bottom.double().mean(-1, keepdim=True)
    ratio = top.double().mean(-1, keepdim=True) / divisor
    return ratio + (top - ratio * bottom) / divisor


def clear_ratio(top: Tensor, bottom: Tensor) -> Tensor:
    """``ratio_terms``, or NaN where the interval of the divisor includes zero."""
    low, high = interval(bottom)
    return ratio_terms(top, bottom).where(((low > 0) | (high < 0))[..., None], torch.nan)


def rate_interval(successes: Tensor) -> tuple[Tensor, Tensor]:
    """The exact (Clopper-Pearson) interval for 0/1 values, NaN aside. A bootstrap has no width at 0 and 1."""
    n, hits, tail = (
        (~successes.isnan()).sum(-1).numpy(),
        successes.double().nansum(-1).numpy(),
        (1 - CONFIDENCE) / 2,
    )
    low = torch.as_tensor(stats.beta.ppf(tail, hits, n - hits + 1))
    high = torch.as_tensor(stats.beta.ppf(1 - tail, hits + 1, n - hits))
    return low.nan_to_num(0.0), high.nan_to_num(1.0)


def p_values(differences: Tensor) -> Tensor:
    """Two-sided sign-flip tests of paired differences [row, prompt].

    There are enough flips for a single row to pass false-discovery control over all of them.
    """
    rows, generator = differences.double(), torch.Generator().manual_seed(0)
    draws = max(20_000, math.ceil(5 * len(rows) / FALSE_DISCOVERY_RATE))
    observed = rows.sum(1, keepdim=True).abs() - 1e-12 * rows.abs().sum(1, keepdim=True)
    hits = rows.new_ones(len(rows))
    for count in _chunks(draws, max(rows.shape)):
        signs = torch.randint(2, (rows.shape[1], count), generator=generator, dtype=rows.dtype) * 2 - 1
        hits += ((rows @ signs).abs() >= observed).sum(1)
    return hits / (draws + 1)


def q_values(p: Tensor) -> Tensor:
    """Benjamini-Hochberg adjusted p-values."""
    return torch.as_tensor(stats.false_discovery_control(p.numpy()))


def prompts_to_pass(tests: int) -> int:
    """The fewest prompts with which one effect among this many can pass false-discovery control."""
    return math.ceil(math.log2(2 * tests / FALSE_DISCOVERY_RATE))
