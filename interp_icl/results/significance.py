"""Which of many effects clearly pass a smallest effect of interest?"""

import math
from collections.abc import Collection
from typing import Any

import torch
from scipy import stats
from torch import Tensor

from interp_icl.results.statistics import by_query

FALSE_DISCOVERY_RATE = 0.05
_UNSEEN_REACH = 3.0
_SHARE_OF_LARGEST = 0.05
_HALVINGS = 50


def smallest_effect(settings: dict[str, Any], effects: Tensor) -> float:
    """The one that a result states. A metric with no known units gets a share of the largest mean effect."""
    if (stated := settings.get("smallest_effect")) is not None:
        return float(stated)
    means = effects.double().nanmean(-1).nan_to_num(0, 0, 0)
    return _SHARE_OF_LARGEST * float(means.abs().max())


def significance(effects: Tensor, queries: Tensor | None, smallest: float) -> dict[str, Tensor]:
    """The columns ``p``, ``q`` and ``significant`` for effects [row, prompt]."""
    return controlled(p_values_by_query(effects, queries, smallest))


def controlled(p: Tensor) -> dict[str, Tensor]:
    """Those columns from ``p``, under Benjamini and Hochberg's control of false discoveries."""
    q = torch.as_tensor(stats.false_discovery_control(p.numpy()))
    return {"p": p, "q": q, "significant": q <= FALSE_DISCOVERY_RATE}


def p_values_by_query(effects: Tensor, queries: Tensor | None, smallest: float) -> Tensor:
    """``p_values`` for effects [row, prompt]. An infinite effect has no test, and gets 1."""
    return p_values(by_query(effects, queries), smallest).nan_to_num(1)


def p_values(terms: Tensor, smallest: float) -> Tensor:
    """Two-sided tests that the mean of each row [row, query] is at most ``smallest`` in size.

    Effects have long tails, and a sample that misses the tail looks clear. So this is a Bayesian bootstrap
    with one more query, which goes against the effect by three times as much as any that was seen (after
    Gaffke's bound). It never claims more than Student's test does, nor than a sign test could.
    """
    n = terms.shape[1]
    if n < 2:
        return terms.new_ones(len(terms))
    margins = terms * terms.mean(1, keepdim=True).sign() - smallest
    mean = margins.mean(1)
    unseen = mean + _UNSEEN_REACH * (margins.amin(1) - mean)
    resampled = _chance_of_no_margin(torch.column_stack([margins, unseen]))
    student = torch.as_tensor(stats.t.sf((mean / margins.std(1) * math.sqrt(n)).numpy(), n - 1))
    return (2 * resampled.maximum(student)).clamp(2.0 ** (1 - n), 1).where(mean > 0, 1)


def _chance_of_no_margin(margins: Tensor) -> Tensor:
    """The chance that a row's sum under exponential weights is negative, by the saddlepoint method.

    A thousand heads need chances near 1e-5, which drawing the weights would take long to resolve.
    """
    worst = margins.amin(1, keepdim=True)
    low = 1 / worst
    high = torch.zeros_like(worst)
    for _ in range(_HALVINGS):
        saddle = (low + high) / 2
        tilted = margins / (1 - saddle * margins)
        past = tilted.sum(1, keepdim=True) > 0
        low = low.where(past, saddle)
        high = saddle.where(past, high)
    root = (2 * torch.log1p(-saddle * margins).sum(1)).sqrt()
    curvature = -saddle[:, 0] * tilted.norm(dim=1)
    chance = torch.special.ndtr(-root - (curvature / root).log() / root)
    near_the_middle = ~(root > 0.01)  # where the formula divides by zero
    return chance.masked_fill(near_the_middle, 0.5).masked_fill(worst[:, 0] >= 0, 0)


def queries_to_pass(tests: int) -> int:
    """The fewest queries with which one effect among this many can pass false-discovery control."""
    return math.ceil(math.log2(2 * tests / FALSE_DISCOVERY_RATE))


def note(passed: Collection[bool], what: str, smallest: float) -> str:
    """Says how many of some tests passed, and what that means."""
    return (
        f"{sum(passed):,} of {len(passed):,} {what} are significant: their effect is clearly larger in size "
        f"than {smallest:.2g}, under false-discovery control at {FALSE_DISCOVERY_RATE:.0%}."
    )


def power_notes(tests: int, what: str, queries: int) -> list[str]:
    """A warning if there are too few distinct queries for a single effect to pass."""
    needed = queries_to_pass(tests)
    if queries >= needed:
        return []
    return [f"Too few prompts: among {tests:,} {what}, one needs {needed} distinct queries to pass."]
