"""Transformers whose weights are written down, so that their circuit is known."""

from typing import Any

import torch
from transformer_lens import TransformerBridge

from interp_icl.checks import positive, whole_number
from interp_icl.models.adapter import bridged
from interp_icl.models.small import ModelConfig, SmallTransformer


@torch.inference_mode(False)
@torch.no_grad()
def preprocessing_model(dim: int, steps: int, rate: float) -> TransformerBridge:
    """A float64 linear-attention model that computes ``icl.learner("preprocessed", rate, steps=steps)``.

    The residual stream is ``[x, e, z]``, and ``e`` starts as the label. In layer 0, head ``j`` writes
    ``z_j = x_j * mean(x_j y)``: one head cannot, since it weighs a key alike for all coordinates. Each later
    layer has one head, which takes a gradient step on the residuals ``e``. The query's is minus the answer.
    """
    dim, steps = whole_number("dim", dim, 1), whole_number("steps", steps, 1)
    rate = positive("rate", rate)
    shape = ModelConfig(
        width=2 * dim + 1,
        layers=1 + steps,
        heads=(dim, *[1] * steps),
        head_width=(1, *[dim] * steps),
        attention="linear",
        mlp=0,
        norm=False,
        layout="merged",
        scheme="context",
    )
    network: Any = SmallTransformer(shape, dim).double()
    for weight in network.parameters():
        weight.zero_()
    x, e, z, eye = slice(dim), dim, slice(dim + 1, None), torch.eye(dim, dtype=torch.float64)
    network.read_in.weight[x, x], network.read_in.weight[e, dim], network.read_out.weight[0, e] = eye, 1, -1
    first, *later = (block.attn for block in network.layers)
    first.q.weight[:, x], first.k.weight[:, e], first.v.weight[:, x], first.o.weight[z] = eye, 1, eye, eye
    for attention in later:
        attention.q.weight[:, z], attention.k.weight[:, z] = eye * dim**0.5, eye  # scores are over sqrt(dim)
        attention.v.weight[0, e], attention.o.weight[e, 0] = 1, -rate
    return bridged(network, f"preprocess-then-optimize, {steps} steps at rate {rate:g}")
