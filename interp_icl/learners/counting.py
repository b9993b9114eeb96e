"""Rules that predict the next token from those so far.

Each takes ``tokens`` [prompt, place], and gives a distribution after each place [prompt, place, token].
"""

import torch
import torch.nn.functional as F
from torch import Tensor


def unigram(tokens: Tensor, size: int) -> Tensor:
    """How often each token has occurred, plus one."""
    return F.normalize(F.one_hot(tokens, size).cumsum(1).double() + 1, p=1, dim=2)


def bigram(tokens: Tensor, size: int, prior: float = 1.0) -> Tensor:
    """How often each token has followed the present one, plus ``prior``."""
    counts = torch.full((*tokens.shape, size), prior, dtype=torch.float64)
    for place in range(1, tokens.shape[1]):
        is_same = tokens[:, :place] == tokens[:, place, None]
        counts[:, place].scatter_add_(1, tokens[:, 1 : place + 1], is_same.double())
    return F.normalize(counts, p=1, dim=2)


def posterior(likelihoods: Tensor) -> Tensor:
    """From a uniform prior, and each source's probability of each token [prompt, place, source]."""
    return likelihoods.clamp(min=torch.finfo(likelihoods.dtype).tiny).log().cumsum(1).softmax(2)
