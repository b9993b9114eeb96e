"""A block's MLP as the affine map that it is at one token: its gates and its norm's scale are held."""

from typing import Any

import torch
from torch import Tensor

from interp_icl.engine.borrowing import evaluating, hooked
from interp_icl.models.writes import linearised


def held_mlp(model: Any, layer: int, state: Tensor, changes: Tensor) -> Tensor:
    """The map's output at ``state`` [token, width], then after each change [token, 1 + change, width]."""
    block = model.blocks[layer]
    if model.cfg.attn_only or getattr(block, "ln2", None) is None or model.cfg.parallel_attn_mlp:
        raise ValueError("In this model, no MLP reads its own layer's attention.")
    if not hasattr(block.mlp, "in") or block.mlp.name is None:
        raise ValueError("This model's MLP is a mixture of experts, or cannot be run apart from its block.")
    kept = []

    def keep(linear: Tensor) -> Tensor:
        kept.append(linear)
        return linear

    def gate(active: Tensor) -> Tensor:
        linear = kept[0]
        gates = (active[:, :1] / linear[:, :1]).nan_to_num(0, 0, 0)
        return gates * linear

    with evaluating(list(block.modules())):
        matrix, scale = linearised(block.ln2, state)
        shifts = torch.nn.functional.pad(changes.to(matrix) @ matrix * scale[:, None], (0, 0, 1, 0))
        with hooked({getattr(block.mlp, "in").hook_out: keep, block.mlp.out.hook_in: gate}):
            output: Tensor = block.mlp(block.ln2(state[:, None]) + shifts.to(state))
        post_norm = getattr(block, "ln2_post", None)
        if post_norm is not None:
            matrix, scale = linearised(post_norm, output[:, 0])
            shifts = (output - output[:, :1]).to(matrix) @ matrix * scale[:, None]
            output = post_norm(output[:, :1]) + shifts
    return output * getattr(block, "mlp_contribution_scale", 1.0)
