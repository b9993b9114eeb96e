"""Transformers whose weights are written down, so that their circuit is known."""

from typing import Any

import torch
from torch import Tensor
from transformer_lens import TransformerBridge

from interp_icl.checks import positive, whole_number
from interp_icl.learners.linear import zfb_preconditioner
from interp_icl.models.adapter import bridged
from interp_icl.models.small import SmallTransformer
from interp_icl.models.small_config import ModelConfig

MAX_DIM = 4096


def _blank(dim: int, width: int, **shape: Any) -> Any:
    """Empty linear attention, on a stream that starts ``x, y``. The output is minus ``y``'s slot."""
    fixed: Any = {"attention": "linear", "mlp": 0, "norm": False, "layout": "merged", "scheme": "context"}
    network = SmallTransformer(ModelConfig(width=width, **fixed, **shape), dim).double()
    for weight in network.parameters():
        weight.zero_()
    network.read_in.weight[: dim + 1, : dim + 1] = torch.eye(dim + 1)
    network.read_out.weight[0, dim] = -1
    return network


def _descending(preconditioner: Tensor, steps: int, gamma: float, summed: bool) -> Any:
    dim = len(preconditioner)
    network = _blank(dim, dim + 1, layers=steps, heads=1, head_width=dim + 1, summed=summed)
    for attention in (block.attn for block in network.layers):
        attention.q.weight[:dim, :dim] = preconditioner * (dim + 1) ** 0.5  # scores are over that root
        attention.k.weight[:dim, :dim] = torch.eye(dim)
        attention.v.weight.copy_(torch.eye(dim + 1))
        attention.o.weight.diagonal()[:dim] = -gamma
        attention.o.weight[dim, dim] = -1
    return network


@torch.inference_mode(False)
@torch.no_grad()
def descent_model(
    dim: int, steps: int, rate: float, *, gamma: float = 0.0, summed: bool = False
) -> TransformerBridge:
    """Von Oswald et al.'s construction in float64: each layer is a step of GD or, with ``gamma``, of GD++.

    Args:
        summed: Sum over the examples, in the loss and in attention, in place of averaging.
    """
    dim = whole_number("dim", dim, 1, MAX_DIM)
    steps = whole_number("steps", steps, 1)
    rate = positive("rate", rate)
    network = _descending(rate * torch.eye(dim, dtype=torch.float64), steps, gamma / rate, summed)
    return bridged(network, f"gradient descent, {steps} steps at rate {rate:g}")


@torch.inference_mode(False)
@torch.no_grad()
def zfb_model(covariance: Any, length: int) -> TransformerBridge:
    """The layer that Zhang, Frei and Bartlett show training to reach, on prompts of ``length`` examples."""
    network = _descending(zfb_preconditioner(covariance, length), steps=1, gamma=0.0, summed=False)
    return bridged(network, f"Zhang-Frei-Bartlett optimum for {length} examples")


@torch.inference_mode(False)
@torch.no_grad()
def preprocessing_model(dim: int, steps: int, rate: float) -> TransformerBridge:
    """A float64 linear-attention model that computes ``icl.learner("preprocessed", rate, steps=steps)``.

    The residual stream is ``[x, e, z]``, and ``e`` starts as the label. In layer 0, head ``j`` writes
    ``z_j = x_j * mean(x_j y)``: one head cannot, since it weighs a key alike for all coordinates. Each later
    layer has one head, which takes a gradient step on the residuals ``e``. The query's is minus the answer.
    """
    dim = whole_number("dim", dim, 1, MAX_DIM)
    steps = whole_number("steps", steps, 1)
    rate = positive("rate", rate)
    network = _blank(
        dim, 2 * dim + 1, layers=1 + steps, heads=(dim, *[1] * steps), head_width=(1, *[dim] * steps)
    )
    x, e, z = slice(dim), dim, slice(dim + 1, None)
    identity = torch.eye(dim, dtype=torch.float64)
    first, *later = (block.attn for block in network.layers)
    first.q.weight[:, x] = identity
    first.k.weight[:, e] = 1
    first.v.weight[:, x] = identity
    first.o.weight[z] = identity
    for attention in later:
        attention.q.weight[:, z] = identity * dim**0.5  # scores are over that root
        attention.k.weight[:, z] = identity
        attention.v.weight[0, e] = 1
        attention.o.weight[e, 0] = -rate
    return bridged(network, f"preprocess-then-optimize, {steps} steps at rate {rate:g}")
