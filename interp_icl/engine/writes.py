"""What heads write into the residual stream, checked against what the model's attention really gives."""

from typing import Any

import torch
from torch import Tensor

from interp_icl.engine.borrowing import evaluating, unhooked
from interp_icl.engine.readouts import widen
from interp_icl.models.anatomy import UnsupportedError, hf_config, weight_like
from interp_icl.models.weights import affine_map
from interp_icl.models.writes import linearised

_SUM_TOLERANCE = {True: 1e-3, False: 5e-2}  # by whether the model computes in float32 or better


def head_writes(model: Any, layer: int, z: Tensor, attn_out: Tensor, parts: Tensor | None = None) -> Tensor:
    """Each head's addition to the residual stream [token, head, width], from all heads' ``z``.

    The output bias is no head's. A norm after attention is applied at each token's own scale.

    Args:
        attn_out: What the layer's attention added [token, 1, width], which the heads must account for.
        parts: Give the additions of these [token, part, head, d_head] instead, at the same scale.
    """
    if not getattr(hf_config(model), "do_layer_norm_before", True):
        raise UnsupportedError(
            "This model normalises its residual stream, so a head adds no fixed part to it."
        )
    block, like = model.blocks[layer], weight_like(model)
    norm, factor = norm_after_attention(block), getattr(block, "residual_contribution_scale", 1.0)
    with evaluating(modules := list(block.modules())), unhooked(modules):
        weight, bias = affine_map(block.attn.o, like)
        matrix = widen(weight.to(z.device)).T.unflatten(0, z.shape[1:])
        writes = torch.einsum("t...hd,hdm->t...hm", (z if parts is None else parts).to(matrix), matrix)
        total = torch.einsum("thd,hdm->tm", z.to(matrix), matrix) + (0 if bias is None else bias.to(matrix))
        if norm is not None:
            through, scale = linearised(norm, total.to(like.dtype))
            writes = writes @ through * scale.view(-1, *[1] * (writes.ndim - 1))
            total = norm(total.to(like.dtype)[None])[0].to(total)
    require_sum(
        factor * total, attn_out[:, 0], model, f"The heads of layer {layer} do not add up to its attention"
    )
    return factor * writes


def require_sum(total: Tensor, actual: Tensor, model: Any, problem: str) -> None:
    """Refuse a model, or edits, under which some parts do not account for the whole."""
    exact = weight_like(model).element_size() >= 4 and not getattr(
        model.original_model, "is_quantized", False
    )
    if (total - actual).norm() > _SUM_TOLERANCE[exact] * widen(actual).norm():
        raise UnsupportedError(f"{problem}, in this architecture or under the open edits and hooks.")


def norm_after_attention(block: Any) -> Any:
    """The norm whose output the block calls its attention's, as in Gemma and OLMo 2; or None."""
    owner = block.hook_aliases.get("hook_attn_out", "attn").split(".")[0]
    return None if owner == "attn" else getattr(block, owner)
