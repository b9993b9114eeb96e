"""The generalisation gap of a dual model, from the keys and values of a pool of demonstrations."""

import torch
import torch.nn.functional as F
from torch import Tensor

DRAWS = 200


def gradient_products(keys: Tensor, values: Tensor, demonstration: Tensor, softmax: bool) -> Tensor:
    """The inner products of the demonstrations' gradients, in units of the bound for one of them.

    Args:
        keys, values: [token, width]
        demonstration: Equal for the tokens of one demonstration [token].
    """
    kernel = keys @ keys.T
    if softmax:
        kernel = (kernel - kernel.max()).exp()
    members = F.one_hot(demonstration.unique(return_inverse=True)[1]).double()
    means = F.normalize(members, 1, dim=0)
    unit = values.square().sum(1).max() * (kernel.diagonal() @ means).mean()
    return means.T @ (kernel * (values @ values.T)) @ means / unit


def sampled_gaps(gram: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """The bound, the gap and the excess risk, for samples of ``count`` demonstrations [3, draw]."""
    picks = torch.randint(len(gram), (DRAWS, count), generator=generator)
    sample = gram.new_zeros(DRAWS, len(gram)).scatter_add_(1, picks, gram.new_ones(picks.shape)) / count
    squared_norm = ((sample @ gram) * sample).sum(1)
    overlap = sample @ gram.mean(1)
    gap = (squared_norm - 2 * overlap + gram.mean()).clamp(min=0).sqrt()
    excess = gram.mean().sqrt() - (overlap / squared_norm.sqrt()).nan_to_num()
    return torch.stack([torch.full_like(gap, count**-0.5), gap, excess.clamp(min=0)])
