"""Borrow the caller's model, and give it back as it was, whatever happens in between."""

import inspect
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformer_lens.hook_points import HookPoint
from transformers.activations import GELUActivation, NewGELUActivation
from transformers.pytorch_utils import Conv1D

from interp_icl.engine.sites import SITES, Place
from interp_icl.models.kernels import frozen_linear, linear

Forwards = Mapping[nn.Module, Callable[..., Any]]
_GELU_FORMS = {NewGELUActivation: "tanh", GELUActivation: "none"}


@contextmanager
def own_precision() -> Iterator[None]:
    """Leave any autocast of the caller's. A model is analysed in the dtype that its results record."""
    with ExitStack() as stack:
        for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps", "xpu")):
            stack.enter_context(torch.autocast(kind, enabled=False))
        yield


@contextmanager
def evaluating(modules: list[nn.Module]) -> Iterator[None]:
    """Switch off dropout and gradients."""
    training = [module for module in modules if module.training]
    try:
        for module in training:
            vars(module)["training"] = False
        with torch.inference_mode(False), torch.no_grad(), own_precision():
            yield
    finally:
        for module in training:
            vars(module)["training"] = True


@contextmanager
def replaced(forwards: Forwards) -> Iterator[None]:
    """Stand in for the ``forward`` of some modules."""
    originals = {module: vars(module).get("forward") for module in forwards}
    try:
        for module, forward in forwards.items():
            vars(module)["forward"] = forward
        yield
    finally:
        for module, previous in originals.items():
            vars(module).pop("forward", None)
            if previous is not None:
                vars(module)["forward"] = previous


@contextmanager
def hooked(hooks: Mapping[nn.Module, Callable[[Tensor], Tensor]]) -> Iterator[None]:
    """Pass the output of some hook points through functions, after any hooks of the caller's."""
    ours = {point: partial(_call, function) for point, function in hooks.items()}
    # Some hook points, such as Granite's attn_out, are passed by unless they report that they have hooks.
    unaware = [point for point in ours if "has_hooks" not in vars(point)]
    try:
        for point in unaware:
            vars(point)["has_hooks"] = lambda *_, **__: True
        for point, hook in ours.items():
            point.register_forward_hook(hook)
        yield
    finally:
        for point in unaware:
            vars(point).pop("has_hooks", None)
        # Found by identity, not by handle: an interrupt may come before a handle has been stored.
        for point, hook in ours.items():
            for key in [key for key, found in point._forward_hooks.items() if found is hook]:
                del point._forward_hooks[key]


@contextmanager
def unhooked(modules: list[nn.Module]) -> Iterator[None]:
    """Put the caller's TransformerLens hooks aside, for a pass that is no part of their analysis."""
    put_aside = {point: point._forward_hooks for point in modules if isinstance(point, HookPoint)}
    try:
        for point in put_aside:
            point._forward_hooks = OrderedDict()
        yield
    finally:
        for point, hooks in put_aside.items():
            point._forward_hooks = hooks


def _call(function: Callable[[Tensor], Tensor], _module: nn.Module, _args: Any, output: Tensor) -> Tensor:
    return function(output)


def has_foreign_hooks(modules: list[nn.Module]) -> bool:
    """Whether the caller has attached hooks, which expect ordinary [prompt, position] tensors."""
    everywhere = torch.nn.modules.module
    return bool(everywhere._global_forward_hooks or everywhere._global_forward_pre_hooks) or not all(
        _is_the_librarys(module, hook)
        for module in modules
        for hook in (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    )


def _is_the_librarys(module: nn.Module, hook: Any) -> bool:
    """Whether TransformerLens or Hugging Face attached a hook as part of the model itself."""
    if not isinstance(module, HookPoint):
        author = str(getattr(getattr(hook, "func", hook), "__module__", ""))
        return author.startswith(("transformer_lens.model_bridge.generalized_components", "transformers."))
    wrapped = inspect.getclosurevars(hook).nonlocals.get("hook") if inspect.isfunction(hook) else None
    return getattr(wrapped, "__module__", None) == "transformer_lens.model_bridge.component_setup"


def faster_forwards(modules: list[nn.Module], training: bool = False) -> Forwards:
    """Faster code for the same functions. Weights get a gradient only in ``training``."""
    forwards: dict[nn.Module, Callable[..., Any]] = {}
    for module in modules:
        if "forward" in vars(module):  # already wrapped, for example to offload its weights
            continue
        if type(module) in (nn.Linear, Conv1D):
            forwards[module] = partial(_linear, linear if training else frozen_linear, module)
        elif type(module) is NewGELUActivation:
            forwards[module] = partial(F.gelu, approximate="tanh")
    return forwards


def fused_forwards(modules: list[nn.Module], places: Iterable[Place] = ()) -> Forwards:
    """As ``faster_forwards``, and also merge steps. That skips hook points, but none of ``places``."""
    may_fuse_mlps = all(SITES[site].survives_fusing for site, _ in places)
    forwards = dict(faster_forwards(modules))
    for module in modules:
        inner = module._modules.get("_original_component")
        if inner is None or "forward" in vars(inner):
            continue
        if type(inner) is nn.LayerNorm:
            forwards[module] = inner.forward
        elif type(inner).__name__ in ("LlamaRMSNorm", "MistralRMSNorm", "Qwen2RMSNorm", "Qwen3RMSNorm"):
            forwards[module] = partial(_rms_norm, inner)
        elif may_fuse_mlps and type(inner).__name__ in ("GPT2MLP", "GPTJMLP", "GPTNeoXMLP"):
            first, activation = getattr(module, "in").original_component, inner.get_submodule("act")
            if first in forwards and (form := _GELU_FORMS.get(type(activation))):
                forwards |= {
                    first: partial(_linear, partial(frozen_linear, gelu=form), first),
                    activation: lambda x: x,
                }
    return forwards


def _linear(kernel: Callable[..., Tensor], layer: Any, x: Tensor) -> Tensor:
    return kernel(x, layer.weight.T if type(layer) is Conv1D else layer.weight, layer.bias)


def _rms_norm(norm: Any, x: Tensor) -> Tensor:
    """With one new tensor, where the original makes three."""
    if x.dtype != torch.float32:
        return norm(x)
    square = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square() / x.shape[-1]
    return (x * square.add_(norm.variance_epsilon).rsqrt_()).mul_(norm.weight.detach())
