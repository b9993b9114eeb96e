"""What heads write into the residual stream, and how the output reads it."""

from typing import Any

import torch
from torch import Tensor, nn


def linearised(norm: Any, total: Tensor) -> tuple[Tensor, Tensor]:
    """A matrix and a scale [token, 1] for which ``norm(total) = scale * total @ matrix + bias``.

    Any norm has that form, and its Jacobian at zero is a multiple of the matrix. So any kind will do.
    """
    module: nn.Module = getattr(norm, "original_component", norm)
    wide = torch.promote_types(total.dtype, torch.float32)
    with torch.inference_mode(False), torch.enable_grad():
        zeros = torch.zeros(2 * total.shape[1:], dtype=total.dtype, device=total.device, requires_grad=True)
        at_zero = module(zeros)
        matrix = torch.autograd.grad(at_zero.diagonal().sum(), zeros)[0].T.to(wide)
    normed, linear = (module(total) - at_zero[0]).to(wide), total.to(wide) @ matrix
    return matrix, ((normed * linear).sum(1) / linear.square().sum(1).clamp(min=1e-30))[:, None]


@torch.no_grad()
def read_through(norm: Any, total: Tensor, directions: Tensor) -> Tensor:
    """Directions after a norm as directions before it [token, width], at the scale that ``total`` gives."""
    if norm is None:
        return directions
    matrix, scale = linearised(norm, total)
    return directions.to(matrix) @ matrix.T * scale


@torch.no_grad()
def head_writes(model: Any, layer: int, z: Tensor, parts: Tensor | None = None) -> Tensor:
    """Each head's addition to the residual stream [token, head, width], from all heads' ``z``.

    The output bias is no head's. A norm after attention (Gemma) is applied at each token's own scale. Given
    ``parts`` [token, part, head, d_head], it gives their additions at that scale.
    """
    attention, norm = model.blocks[layer].attn, getattr(model.blocks[layer], "ln1_post", None)
    weight = attention.W_O.to(torch.promote_types(z.dtype, torch.float32))
    writes = torch.einsum("t...hd,hdm->t...hm", (z if parts is None else parts).to(weight), weight)
    if norm is None:
        return writes
    total = torch.einsum("thd,hdm->tm", z.to(weight), weight) + (
        0 if attention.b_O is None else attention.b_O
    )
    matrix, scale = linearised(norm, total.to(z.dtype))
    return writes @ matrix * scale.view(-1, *[1] * (writes.ndim - 1))


@torch.no_grad()
def output_rows(model: Any, outputs: Tensor) -> Tensor:
    """The unembedding's rows for some outputs [..., width], less the mean row, which moves no probability."""
    weight: Tensor = model.unembed.original_component.weight
    wide = torch.promote_types(weight.dtype, torch.float32)
    rows = weight[outputs.to(weight.device)].to(wide)
    return rows if len(weight) == 1 else rows - weight.mean(0, dtype=wide)


@torch.no_grad()
def top_tokens(model: Any, state: Tensor, k: int) -> list[str]:
    """The most probable tokens if ``state`` [width] were the final residual stream."""
    if model.tokenizer is None:
        raise ValueError("This model has no vocabulary to decode to.")
    unembed = model.unembed.original_component
    logits = unembed(model.ln_final(state.to(unembed.weight)[None, None]))[0, 0, : len(model.tokenizer)]
    return [model.tokenizer.decode([token]) for token in logits.topk(min(k, len(logits))).indices.tolist()]
