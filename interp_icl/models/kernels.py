"""A float32 matrix product that is fast on every x86 CPU.

PyTorch sends float32 products to MKL, which leaves half of an AMD processor's vector width unused.
oneDNN also ships inside PyTorch, uses all of it, and computes in the same precision.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_AVAILABLE = (
    torch.backends.mkldnn.is_available()
    and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    and hasattr(torch.ops.mkldnn, "_linear_pointwise")
)
_MIN_PRODUCTS = 2**22  # below this many multiplications, oneDNN's set-up costs more than it saves


def _product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not weight.T.is_contiguous():  # any other stride would select oneDNN's slow reference code
        weight = weight.contiguous()
    result: Tensor = torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, bias, "none", [], "")
    return result


class _FrozenLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.weight = weight
        return _product(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return frozen_linear(grad, ctx.weight.T), None, None


def frozen_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """``F.linear`` with gradients for ``x`` only."""
    weight, bias = weight.detach(), None if bias is None else bias.detach()
    suits = x.is_cpu and x.dtype == weight.dtype == torch.float32 and x.numel() * len(weight) >= _MIN_PRODUCTS
    if not (_AVAILABLE and suits):
        return F.linear(x, weight, bias)
    return _FrozenLinear.apply(x, weight, bias) if x.requires_grad else _product(x, weight, bias)
