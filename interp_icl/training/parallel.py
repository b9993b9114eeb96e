"""Data parallelism. Every process draws the whole batch, and takes the gradient on its own part of it."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from interp_icl import cluster
from interp_icl.prompts.core import Prompts


class _Loss(nn.Module):
    """This process's term of the batch's mean loss. The mean of the terms is that loss."""

    def __init__(self, objective: Any) -> None:
        super().__init__()
        self.network = objective.network
        self.losses = objective.losses

    def forward(self, batch: Prompts) -> Tensor:
        count = cluster.size()
        part = batch if count == 1 else batch[cluster.rank() :: count]
        loss: Tensor = self.losses(part).mean() * (len(part) * count / len(batch))
        return loss


def shared_loss(objective: Any, device: torch.device) -> nn.Module:
    """A module from a batch to a loss, whose backward pass leaves the whole batch's gradient everywhere."""
    if cluster.size() == 1:
        return _Loss(objective)
    connection = cluster.group()  # a GPU's gradients go through Accelerate's own backend
    with cluster.communicating():
        return DistributedDataParallel(
            _Loss(objective),
            process_group=connection if device.type == "cpu" else None,
            broadcast_buffers=False,
            gradient_as_bucket_view=True,
        )
