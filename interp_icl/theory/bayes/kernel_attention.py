"""Does kernel-ridge attention approach a constant times softmax attention?"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from scipy.special import ive

from interp_icl.checks import one_of, positive, whole_number
from interp_icl.engine.calls import analysis
from interp_icl.prompts.core import MAX_PROMPTS
from interp_icl.results.lines import Lines

MAX_KEYS = 10_000
_QUERIES = 100


@analysis
def kernel_ridge_attention(
    dim: int = 2,
    *,
    keys: str = "sphere",
    values: str = "linear",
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
    one_of("keys", keys, ("sphere", "gaussian"))
    one_of("values", values, ("linear", "quadratic"))
    dim, beta, ridge = whole_number("dim", dim, 2, MAX_KEYS), positive("beta", beta), positive("ridge", ridge)
    if ridge < 1e-9:
        raise ValueError(f"ridge must be at least 1e-9 for the kernel to be invertible, not {ridge:g}.")
    counts = sorted({whole_number("Each of lengths", length, 1, MAX_KEYS) for length in lengths})
    whole_number("The number of lengths", len(counts), 1)
    generator = torch.Generator().manual_seed(whole_number("seed", seed, 0))
    found = torch.empty(2, len(counts), whole_number("n", n, 1, MAX_PROMPTS), dtype=torch.float64)
    for context in range(n):
        drawn = torch.randn(1 + _QUERIES + counts[-1], dim, generator=generator, dtype=torch.float64)
        w, q, k = drawn.split([1, _QUERIES, counts[-1]])
        w, q, k = F.normalize(w)[0], F.normalize(q), F.normalize(k) if keys == "sphere" else k
        v = k @ w + (values == "quadratic") * (k @ w) ** 2
        gram, cross = ((-beta / 2 * torch.cdist(rows, k) ** 2).exp() for rows in (k, q))
        root = torch.linalg.cholesky(gram + ridge * torch.eye(len(k)))  # its corners serve the shorter ones
        for index, t in enumerate(counts):
            kernel = cross[:, :t] @ torch.cholesky_solve(v[:t, None], root[:t, :t])[:, 0]
            softmax = (beta * q @ k[:t].T).softmax(1) @ v[:t]
            slope = kernel @ softmax / (softmax @ softmax)
            found[:, index, context] = torch.stack([slope, (kernel - slope * softmax).norm() / kernel.norm()])
    limit = ive(dim / 2 - 1, beta) / ive(dim / 2, beta) if keys == "sphere" else 1 / beta
    return Lines.of(
        {
            "fitted constant": found[0],
            "its limit for linear values": torch.full_like(found[0], limit),
            "share left unexplained": found[1],
        },
        counts,
        labels=["keys", "value"],
        heading=f"Kernel-ridge against softmax attention: {keys} keys in {dim} dimensions, {values} values",
        explanation="The claim holds only if the unexplained share of the output's norm goes to zero.",
        settings={"beta": beta, "ridge": ridge, "seed": seed, "model": {}, "over": f"{n} contexts"},
    )
