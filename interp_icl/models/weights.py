"""Read a model's weights, whether they are plain, adapted, quantised or offloaded."""

from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from accelerate.utils import align_module_device, has_offloaded_params
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D


def _present(module: nn.Module) -> Any:
    return align_module_device(module) if has_offloaded_params(module) else nullcontext()


def each_weight(network: nn.Module) -> Iterator[Tensor]:
    """The values of ``network.parameters()``. Offloaded ones are fetched a module at a time."""
    seen: dict[int, Tensor] = {}  # held, so that no id is used again
    for module in network.modules():
        fresh = [name for name, weight in module.named_parameters(recurse=False) if id(weight) not in seen]
        if not fresh:
            continue
        seen |= {id(weight): weight for weight in module.parameters(recurse=False)}
        with _present(module):
            values = [getattr(module, name).data for name in fresh]
        yield from values


def affine_map(bridge: Any, like: Tensor) -> tuple[Tensor, Tensor | None]:
    """The weight [output, input] and the bias that a bridged linear layer really applies.

    Anything but a plain layer is run on a basis, which counts its adapters and undoes its quantisation.
    """
    layer = bridge.original_component
    if type(layer) in (nn.Linear, Conv1D):
        with _present(layer):
            weight = layer.weight.data
            bias = None if layer.bias is None else layer.bias.data
        return weight.T if type(layer) is Conv1D else weight, bias
    basis = F.pad(torch.eye(layer.in_features, dtype=like.dtype, device=like.device), (0, 0, 0, 1))
    with torch.no_grad():
        mapped = layer(basis[None])[0]
    return (mapped[:-1] - mapped[-1]).T, mapped[-1]
