"""Exact Bayesian model averaging over a finite family of concepts, from a uniform prior."""

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor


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
    index = labels[:, :, None, None].expand(*probabilities.shape[:3], 1)
    totals = probabilities.gather(3, index)[..., 0].log().cumsum(1)
    posterior = F.pad(totals, (0, 0, 1, -1)).softmax(2)
    if posterior.isnan().any():
        raise ValueError("Some labels are impossible under every concept. Give the task some noise.")
    return Averaging(posterior, (posterior[:, :, None] @ probabilities)[:, :, 0], -totals.amax(2))
