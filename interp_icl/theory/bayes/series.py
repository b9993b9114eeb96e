"""Functions sampled on an even grid, with values from 0 to 1."""

import torch
from torch import Tensor


def example_series(n: int, length: int, seed: int) -> dict[str, Tensor]:
    """``n`` random functions of each kind [prompt, value]."""
    generator = torch.Generator().manual_seed(seed)
    first, second = torch.rand(2, n, 1, generator=generator, dtype=torch.float64)
    time = torch.arange(length)
    period = 6 + 6 * second
    return {
        "line": 0.1 + 0.2 * first + (0.3 + 0.3 * second) * time / length,
        "periodic wave": 0.5 + 0.4 * (2 * torch.pi * (first + time / period.floor())).sin(),
        "drifting wave": 0.5 + 0.4 * (2 * torch.pi * (first + time / period)).sin(),
    }
