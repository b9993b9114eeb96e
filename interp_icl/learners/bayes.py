"""Exact Bayesian model averaging over a finite family of concepts, from a uniform prior."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_LEAST_NOISE = 1e-5


class Averaging(NamedTuple):
    """At each point, from the points before it.

    Attributes:
        posterior: [prompt, point, concept]
        predictive: [prompt, point, class]
        best_loss: The least cumulative log-loss of any one concept, this point included [prompt, point].
    """

    posterior: Tensor
    predictive: Tensor
    best_loss: Tensor


def average(probabilities: Tensor, labels: Tensor) -> Averaging:
    """From each concept's probabilities [prompt, point, concept, class] and the labels [prompt, point]."""
    totals = _log_likelihoods(probabilities, labels).cumsum(1)
    posterior = _posterior(F.pad(totals, (0, 0, 1, -1)))
    return Averaging(posterior, (posterior[:, :, None] @ probabilities)[:, :, 0], -totals.amax(2))


def predictive(shown: Tensor, labels: Tensor, asked: Tensor) -> Tensor:
    """The distribution [prompt, query, class] after all examples. Probabilities are as for ``average``."""
    return torch.einsum("pm,pqmc->pqc", _posterior(_log_likelihoods(shown, labels).sum(1)), asked)


def posterior_mean(shown: Tensor, ys: Tensor, asked: Tensor, noise: float) -> Tensor:
    """From each function's values [prompt, point, function], under Gaussian noise [prompt, query].

    With no noise, this is the limit: the function that fits best.
    """
    squares = (shown - ys[..., None]).square().sum(1)
    weights = (-squares / (2 * max(noise, _LEAST_NOISE) ** 2)).softmax(1)
    return torch.einsum("pm,pqm->pq", weights, asked)


def _log_likelihoods(probabilities: Tensor, labels: Tensor) -> Tensor:
    index = labels[:, :, None, None].expand(*probabilities.shape[:3], 1)
    return probabilities.gather(3, index)[..., 0].log()


def _posterior(log_likelihoods: Tensor) -> Tensor:
    posterior = log_likelihoods.softmax(-1)
    if posterior.isnan().any():
        raise ValueError("Some labels are impossible under every concept. Give the task some noise.")
    return posterior
