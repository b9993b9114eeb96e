"""Do two ways of running a model give the same outputs?"""

import torch
from torch import Tensor

TOLERANCE = {torch.float64: 1e-5, torch.float32: 1e-3, torch.float16: 2e-2, torch.bfloat16: 1e-1}
"""The ``distance`` that rounding may cause, by the model's dtype."""


def distance(found: Tensor, expected: Tensor) -> float:
    """How far apart two outputs are, relative to their spread. It is infinite if only one has a NaN."""
    if not torch.equal(found.isnan(), expected.isnan()):
        return torch.inf
    found = found.double().nan_to_num()
    expected = expected.double().nan_to_num()
    if expected.shape[-1] > 1:  # logits mean the same after a shift
        found = found - found.mean()
        expected = expected - expected.mean()
    return float((found - expected).norm() / expected.norm().clamp(min=1))
