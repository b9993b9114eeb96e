"""How norms and the unembedding read the residual stream."""

from typing import Any

import torch
from torch import Tensor, nn

from interp_icl.models.anatomy import weight_like
from interp_icl.models.weights import affine_map


def linearised(norm: Any, total: Tensor) -> tuple[Tensor, Tensor]:
    """A matrix and a scale [token, 1] for which ``norm(total) = scale * total @ matrix + bias``.

    Any norm has that form, and its Jacobian at zero is a multiple of the matrix. So any kind will do.
    """
    module: nn.Module = getattr(norm, "original_component", norm)
    wide = torch.promote_types(total.dtype, torch.float32)
    with torch.inference_mode(False), torch.enable_grad():
        zeros = torch.zeros(2 * total.shape[1:], dtype=total.dtype, device=total.device, requires_grad=True)
        at_zero = module(zeros).to(total.device)
        matrix = torch.autograd.grad(at_zero.diagonal().sum(), zeros)[0].T.to(wide)
    normed = (module(total).to(total.device) - at_zero[0]).to(wide)
    linear = total.to(wide) @ matrix
    return matrix, ((normed * linear).sum(1) / linear.square().sum(1).clamp(min=1e-30))[:, None]


@torch.no_grad()
def read_through(norm: Any, total: Tensor, directions: Tensor) -> Tensor:
    """Directions after a norm as directions before it [token, width], at the scale that ``total`` gives."""
    if norm is None:
        return directions
    matrix, scale = linearised(norm, total)
    return directions.to(matrix) @ matrix.T * scale


@torch.no_grad()
def output_rows(model: Any, outputs: Tensor) -> Tensor:
    """The unembedding's rows for some outputs [..., width], less the mean row, which moves no probability."""
    like = weight_like(model)
    weight, _ = affine_map(model.unembed, like)
    wide = torch.promote_types(weight.dtype, torch.float32)
    rows = weight[outputs.to(weight.device)].to(wide)
    centred = rows if len(weight) == 1 else rows - weight.mean(0, dtype=wide)
    scaled: Tensor = centred.to(like.device) * model.adapter.output_logits_scale()
    return scaled


@torch.no_grad()
def top_tokens(model: Any, state: Tensor, k: int) -> list[str]:
    """The most probable tokens if ``state`` [width] were the final residual stream."""
    if model.tokenizer is None:
        raise ValueError("This model has no vocabulary to decode to.")
    normed = model.ln_final(state.to(weight_like(model))[None, None])
    logits = model.unembed.original_component(normed)[0, 0, : len(model.tokenizer)]
    return [model.tokenizer.decode([token]) for token in logits.topk(min(k, len(logits))).indices.tolist()]
