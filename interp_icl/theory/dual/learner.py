"""Ren and Liu's dual model of an attention head: a linear model that takes one step of gradient descent."""

import torch
from torch import Tensor

_RATE = 0.5  # any rate gives the same step, since the loss divides by it


def trained(features: Tensor, values: Tensor, shown: Tensor) -> tuple[Tensor, Tensor]:
    """The weights [..., feature, width] before and after one autograd step on the self-supervised loss.

    Args:
        features: Each key's, already over the softmax's denominator [..., key, feature].
        values: [..., key, width]
        shown: Which keys are demonstrations [..., key]. The others make up the initial weights.
    """
    initial = features.mT @ (values * ~shown[..., None])
    # The loss -sum(v' W phi(k)) is linear in the weights, so the pairs can be summed first.
    pairs = features.mT @ (values * shown[..., None])
    with torch.enable_grad():
        weights = initial.detach().requires_grad_()
        loss = -weights.flatten().dot(pairs.flatten()) / _RATE
        return initial, initial.sub(torch.autograd.grad(loss, weights)[0], alpha=_RATE)


def random_features(
    query: Tensor, keys: Tensor, visible: Tensor, directions: Tensor
) -> tuple[Tensor, Tensor]:
    """Positive features of ``query`` [..., 1, width] and ``keys``, whose product estimates the softmax.

    The keys' features are over the denominator. Factors that cancel there are taken out, so none overflows.
    """

    def log_features(z: Tensor) -> Tensor:
        return (z @ directions.mT).sub_(z.square().sum(-1, keepdim=True) / 2)

    key_logs = log_features(keys).masked_fill_(~visible[..., None], -torch.inf)
    largest = key_logs.amax(-2, keepdim=True)
    query_features = (log_features(query) + largest).softmax(-1)
    key_features = key_logs.sub_(largest).exp_()
    denominator = (key_features.sum(-2, keepdim=True) * query_features).sum(-1, keepdim=True)
    return query_features, key_features.div_(denominator)
