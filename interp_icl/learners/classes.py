"""Learners that choose a class. Their arguments are as in ``nonlinear``, with class numbers as labels."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

_MOST_STEPS = 50
_STEP_SIZES = 1, 0.5, 0.25, 0.05, 0
_SETTLED = 1e-10


def commonest(xs: Tensor, ys: Tensor, queries: Tensor, _: object) -> Tensor:
    """The label that most examples have."""
    return ys.mode(1).values[None, :, None].expand(1, *queries.shape[:2])


def logistic(xs: Tensor, ys: Tensor, queries: Tensor, alphas: Sequence[float]) -> Tensor:
    """Multinomial logistic regression on the inputs and a constant, among the classes that a prompt shows."""
    features, asked = (F.pad(points, (0, 1), value=1) for points in (xs, queries))
    labels = F.one_hot(ys.long()).to(xs)
    absent = labels.amax(1, keepdim=True).log()
    weights = xs.new_zeros(len(xs), features.shape[2], labels.shape[2])
    chosen = {}
    for alpha in sorted(alphas, reverse=True):  # each fit starts from the last
        weights = _fitted(features, labels, absent, weights, alpha)
        chosen[alpha] = (asked @ weights + absent).argmax(2).to(xs)
    return torch.stack([chosen[alpha] for alpha in alphas])


def _fitted(features: Tensor, labels: Tensor, absent: Tensor, weights: Tensor, alpha: float) -> Tensor:
    """Newton's method on the summed log-loss plus ``alpha |W|^2 / 2`` [prompt, feature, class]."""
    sizes = features.new_tensor(_STEP_SIZES)[:, None, None, None]
    ridge = alpha * torch.eye(weights[0].numel(), dtype=weights.dtype)
    for _ in range(_MOST_STEPS):
        shares = (features @ weights + absent).softmax(2)
        gradient = features.mT @ (shares - labels) + alpha * weights
        spread = torch.diag_embed(shares) - shares[..., None] * shares[..., None, :]
        hessian = torch.einsum("pnij,pncd->picjd", features[..., None] * features[..., None, :], spread)
        step = torch.linalg.solve(hessian.flatten(1, 2).flatten(2) + ridge, gradient.flatten(1)).view_as(
            weights
        )
        if (step * gradient).sum((1, 2)).max() < _SETTLED:
            break
        tried = weights - sizes * step
        logits = features @ tried
        log_loss = (logits + absent).logsumexp(3) - (logits * labels).sum(3)
        losses = log_loss.sum(2) + alpha / 2 * tried.square().sum((2, 3))
        weights = tried[losses.argmin(0), torch.arange(len(weights))]
    return weights
