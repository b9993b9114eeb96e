"""Plain SGD, AdamW, or Muon for the blocks' matrices with AdamW for the rest."""

import math
import re
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from interp_icl.training.config import OptimizerConfig

_IN_A_BLOCK = re.compile(r"\.\d+\.")


def orthogonalised(matrices: Tensor, steps: int = 5) -> Tensor:
    """Push the singular values of [matrix, rows, columns] towards 1, by Jordan's Newton-Schulz iteration."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if tall else matrices
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(steps):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x.mT if tall else x


class Muon(torch.optim.Optimizer):
    """``torch.optim.Muon`` with ``match_rms_adamw``, but in float32 and batched over matrices of one shape.

    PyTorch's own goes matrix by matrix in bfloat16, which on a CPU costs more than a small model's step.
    """

    def __init__(self, matrices: list[nn.Parameter], lr: float, momentum: float, weight_decay: float) -> None:
        shapes = defaultdict(list)
        for matrix in matrices:
            shapes[tuple(sorted(matrix.shape))].append(matrix)
        settings = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay}
        super().__init__([{"params": group} for group in shapes.values()], settings)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            weights = group["params"]
            grads = [weight.grad for weight in group["params"]]
            for weight in weights:
                if not self.state[weight]:
                    self.state[weight]["momentum"] = torch.zeros_like(weight)
            momenta = [self.state[weight]["momentum"] for weight in weights]
            torch._foreach_lerp_(momenta, grads, 1 - group["momentum"])
            nesterov = torch._foreach_lerp(grads, momenta, group["momentum"])
            updates = orthogonalised(torch.stack([_wide(matrix) for matrix in nesterov]))
            if group["weight_decay"]:
                torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
            size = group["lr"] * 0.2 * updates.shape[2] ** 0.5
            torch._foreach_add_([_wide(weight) for weight in weights], updates.unbind(), alpha=-size)


def _wide(matrix: Tensor) -> Tensor:
    return matrix.T if matrix.shape[0] > matrix.shape[1] else matrix


class Optimizers:
    """The optimisers of one network, with a state that is a flat dict of tensors."""

    def __init__(self, network: nn.Module, config: OptimizerConfig) -> None:
        self.names: dict[Any, str] = {
            weight: name for name, weight in network.named_parameters() if weight.requires_grad
        }
        self.weights = list(self.names)
        self.clip = config.clip
        matrices = []
        others = []
        for weight, name in self.names.items():
            if weight.ndim == 2 and _IN_A_BLOCK.search(name):
                matrices.append(weight)
            else:
                others.append(weight)
        groups: list[dict[str, Any]] = [{"params": others, "weight_decay": 0.0}]
        self.parts: list[torch.optim.Optimizer] = []
        if config.name == "muon":
            self.parts.append(Muon(matrices, config.lr, config.momentum, config.weight_decay))
        else:
            groups.append({"params": matrices, "weight_decay": config.weight_decay})
        if config.name == "sgd":
            self.parts.append(torch.optim.SGD(groups, config.lr, fused=True))
        else:
            self.parts.append(torch.optim.AdamW(groups, config.lr, betas=(0.9, config.beta2), fused=True))

    def step(self, lr: float) -> bool:
        """Update and clear the gradients. If they are not finite, only clear them and return False."""
        grads = [weight.grad for weight in self.weights if weight.grad is not None]
        norm = float(torch.stack(torch._foreach_norm(grads)).norm())
        is_finite = math.isfinite(norm)
        if self.clip and norm > self.clip:
            torch._foreach_mul_(grads, self.clip / norm)
        for part in self.parts if is_finite else ():
            for group in part.param_groups:
                group["lr"] = lr
            part.step()
        for weight in self.weights:
            weight.grad = None
        return is_finite

    def state(self) -> dict[str, Tensor]:
        return {
            f"{self.names[weight]}/{key}": value
            for part in self.parts
            for weight, buffers in part.state.items()
            for key, value in buffers.items()
        }

    def load(self, state: dict[str, Tensor]) -> None:
        """Restore ``state()``. It is empty before the first step."""
        if not state:
            return
        for part in self.parts:
            keys = {Muon: ["momentum"], torch.optim.AdamW: ["step", "exp_avg", "exp_avg_sq"]}.get(
                type(part), []
            )
            for weight in (weight for group in part.param_groups for weight in group["params"]):
                for key in keys:
                    if (name := f"{self.names[weight]}/{key}") not in state:
                        raise ValueError(f"The checkpoint lacks the optimiser state {name!r}.")
                    part.state[weight][key] = state[name].to(weight.device)
