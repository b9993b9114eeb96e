"""A float32 matrix product that is fast on every x86 CPU.

PyTorch sends float32 products to MKL, which does not use AVX-512 on an AMD processor. oneDNN also ships
inside PyTorch, does use it, and computes in the same precision. Without AVX-512, MKL is the faster one.
The choice rests on the processor and not on a timing, so that a resumed run rounds as it did before.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_USES_ONEDNN = (
    torch.backends.mkldnn.is_available()
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
    and hasattr(torch.ops.mkldnn, "_linear_pointwise")
)
_MIN_PRODUCTS = 2**22  # below this many multiplications, oneDNN's set-up costs more than it saves
_REORDER_ROWS = 600  # from this many rows on, a copy of the weight in blocked order pays for itself
_WIDENED_ROWS = 8192
_LARGE_WEIGHT = 2**17  # but not for a smaller weight
_WIDE_WEIGHT = 96  # the gradient of a narrower one gains less than the transposed copy that it takes


def _product(x: Tensor, weight: Tensor, bias: Tensor | None, gelu: str | None = None) -> Tensor:
    if not weight.T.is_contiguous():  # any other stride would select oneDNN's slow reference code
        weight = weight.contiguous()
    if (rows := x.numel() // x.shape[-1]) >= _REORDER_ROWS and weight.numel() >= _LARGE_WEIGHT:
        weight = torch.ops.mkldnn._reorder_linear_weight(weight, rows)
    after: tuple[Any, ...] = ("none", [], "") if gelu is None else ("gelu", [], gelu)
    result: Tensor = torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, bias, *after)
    return result


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return _product(x, weight.detach(), None if bias is None else bias.detach())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needed = ctx.needs_input_grad
        rows = grad.flatten(0, -2)
        product = frozen_linear if min(weight.shape) >= _WIDE_WEIGHT else F.linear
        return (
            frozen_linear(grad, weight.T) if needed[0] else None,
            product(x.detach().flatten(0, -2).T, rows.T).T if needed[1] else None,
            rows.sum(0) if needed[2] else None,
        )


def _suits(x: Tensor, weight: Tensor) -> bool:
    large = x.numel() * len(weight) >= _MIN_PRODUCTS
    return _USES_ONEDNN and large and x.is_cpu and x.dtype == weight.dtype == torch.float32


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """``F.linear``, with all of its gradients."""
    y: Tensor = (_Linear.apply if _suits(x, weight) else F.linear)(x, weight, bias)
    return y


def frozen_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, gelu: str | None = None) -> Tensor:
    """``F.linear`` with gradients for ``x`` only. ``gelu`` (``none`` or ``tanh``) adds that form of GELU."""
    weight = weight.detach()
    bias = None if bias is None else bias.detach()
    if _suits(x, weight) and not x.requires_grad:
        return _product(x, weight, bias, gelu)
    y = linear(x, weight, bias)
    return y if gelu is None else F.gelu(y, approximate=gelu)


def wide_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """``frozen_linear`` in float32 at least, on the weight's device. Half weights are widened in parts."""
    if weight.element_size() >= 4:
        return frozen_linear(x.to(weight), weight, bias)
    wide = x.to(weight.device, torch.float32)
    y = torch.cat([frozen_linear(wide, part.float()) for part in weight.split(_WIDENED_ROWS)], -1)
    return y if bias is None else y + bias.detach()
