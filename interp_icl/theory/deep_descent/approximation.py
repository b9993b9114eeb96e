"""A function of one number as a sum of ReLUs."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from interp_icl.checks import positive, whole_number


class ReluSum(NamedTuple):
    """The sum of ``weight * relu(slope * z + offset)``, and its largest measured error where it is valid."""

    weight: Tensor
    slope: Tensor
    offset: Tensor
    error: float = 0.0

    def __call__(self, z: Tensor) -> Tensor:
        return (z[..., None] * self.slope + self.offset).relu() @ self.weight


def sum_of_relus(function: Callable[[Tensor], Tensor], limit: float = 10.0, segments: int = 320) -> ReluSum:
    """Interpolate at evenly spaced knots from ``-limit`` to ``limit``. The error is measured between them."""
    limit = positive("limit", limit)
    segments = whole_number("segments", segments, 1, 5000)
    knots = torch.linspace(-limit, limit, segments + 1, dtype=torch.float64)
    values = function(knots)
    zero = knots.new_zeros(1)
    bends = (values.diff() / knots.diff()).diff(prepend=zero, append=zero)
    terms = ReluSum(  # a constant, and then a term that bends at each knot
        weight=torch.cat([values[:1], bends]),
        slope=torch.cat([zero, torch.ones_like(knots)]),
        offset=torch.cat([zero + 1, -knots]),
    )
    grid = torch.linspace(-limit, limit, 8 * segments + 1, dtype=torch.float64)
    error = max(float((terms(z) - function(z)).abs().max()) for z in grid.split(1024))
    return terms._replace(error=error)
