"""Does kernel-ridge attention approach a constant times softmax attention?"""

from collections.abc import Sequence
from typing import Literal, get_args

import torch
import torch.nn.functional as F
from scipy.special import ive
from torch import Tensor

from interp_icl.checks import one_of, positive, whole_number
from interp_icl.engine.calls import analysis
from interp_icl.prompts.core import MAX_PROMPTS
from interp_icl.results.lines import Lines

MAX_KEYS = 10_000
_QUERIES = 100

Keys = Literal["sphere", "gaussian"]
Values = Literal["linear", "quadratic"]


def _fits(q: Tensor, k: Tensor, v: Tensor, counts: list[int], beta: float, ridge: float) -> Tensor:
    """With the first ``count`` keys, the slope and the share that it leaves unexplained [2, count]."""
    gram, cross = ((-beta / 2 * torch.cdist(rows, k) ** 2).exp() for rows in (k, q))
    root = torch.linalg.cholesky(gram + ridge * torch.eye(len(k)))  # its corners serve the shorter ones
    fits = []
    for count in counts:
        kernel = cross[:, :count] @ torch.cholesky_solve(v[:count, None], root[:count, :count])[:, 0]
        softmax = (beta * q @ k[:count].T).softmax(1) @ v[:count]
        slope = kernel @ softmax / (softmax @ softmax)
        unexplained = (kernel - slope * softmax).norm() / kernel.norm()
        fits.append(torch.stack([slope, unexplained]))
    return torch.stack(fits, 1)


@analysis
def kernel_ridge_attention(
    dim: int = 2,
    *,
    keys: Keys = "sphere",
    values: Values = "linear",
    lengths: Sequence[int] = (20, 60, 200, 600, 1500),
    beta: float = 1.0,
    ridge: float = 0.01,
    n: int = 16,
    seed: int = 0,
) -> Lines:
    """Fit one slope from softmax attention's outputs to kernel ridge regression's, over 100 unit queries.

    Args:
        keys: ``sphere`` (uniform, of unit length) or ``gaussian``.
        values: ``linear``, ``u = w.key``, or ``quadratic``, ``u + u^2``.
        beta: Scores are ``beta q.k``, and the kernel is ``exp(-beta |a - b|^2 / 2)``.
        n: Independent contexts.
    """
    one_of("keys", keys, get_args(Keys))
    one_of("values", values, get_args(Values))
    dim = whole_number("dim", dim, 2, MAX_KEYS)
    beta = positive("beta", beta)
    ridge = positive("ridge", ridge)
    if ridge < 1e-9:
        raise ValueError(f"ridge must be at least 1e-9 for the kernel to be invertible, not {ridge:g}.")
    counts = sorted({whole_number("Each of lengths", length, 1, MAX_KEYS) for length in lengths})
    whole_number("The number of lengths", len(counts), 1)
    generator = torch.Generator().manual_seed(seed)
    fits = []
    for _ in range(whole_number("n", n, 1, MAX_PROMPTS)):
        drawn = torch.randn(1 + _QUERIES + counts[-1], dim, generator=generator, dtype=torch.float64)
        w, q, k = drawn.split([1, _QUERIES, counts[-1]])
        k = F.normalize(k) if keys == "sphere" else k
        u = k @ F.normalize(w)[0]
        v = u + u**2 if values == "quadratic" else u
        fits.append(_fits(F.normalize(q), k, v, counts, beta, ridge))
    slopes, unexplained = torch.stack(fits, 2)
    limit = ive(dim / 2 - 1, beta) / ive(dim / 2, beta) if keys == "sphere" else 1 / beta
    return Lines.of(
        {
            "fitted constant": slopes,
            "its limit for linear values": torch.full_like(slopes, limit),
            "share left unexplained": unexplained,
        },
        counts,
        labels=["keys", "value"],
        heading=f"Kernel-ridge against softmax attention: {keys} keys in {dim} dimensions, {values} values",
        explanation="The claim holds only if the unexplained share of the output's norm goes to zero.",
        settings={"beta": beta, "ridge": ridge, "seed": seed, "model": {}, "over": f"{n} contexts"},
    )
