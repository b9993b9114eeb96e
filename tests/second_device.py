"""A stand-in for a GPU. Its tensors compute on the CPU, but refuse to meet CPU tensors as a GPU's do.

A device can only be registered for a whole process, so this runs as a program.
"""

import pytest
import tiny
import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from methods.test_every_analysis import OPTIONS
from methods.test_every_analysis import run as run_analysis
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

import interp_icl as icl

_setup_privateuseone_for_python_backend("second")
torch.second.get_rng_state = torch.second.set_rng_state = lambda *_: None
torch.accelerator.empty_cache = lambda: None
DEVICE = torch.device("second:0")
ON_ONE_DEVICE = "evaluate_circuit", "find_circuit"
aten = torch.ops.aten
_TAKE_CPU_INDICES = (
    aten.index.Tensor,
    aten.index_put_.default,
    aten.index_put.default,
    aten._index_put_impl_.default,
)


class There(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held):
        tensor = cls._make_wrapper_subclass(
            cls, held.shape, held.stride(), held.storage_offset(), dtype=held.dtype, device=DEVICE
        )
        tensor.held = held
        return tensor

    def as_subclass(self, cls):
        return self.held.as_subclass(cls)

    def tolist(self):
        return self.held.tolist()

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return run(func, args, kwargs or {})


def run(func, args, kwargs):
    tensors = [own for own in tree_leaves((args, kwargs)) if isinstance(own, torch.Tensor)]
    there = any(isinstance(own, There) for own in tensors)
    target = kwargs.get("device")
    if not there and target != DEVICE and getattr(target, "type", None) != DEVICE.type:
        return func(*args, **kwargs)
    compared = [args[0], *args[2:3]] if func in _TAKE_CPU_INDICES else tensors
    if (
        there
        and func != aten.copy_.default
        and any(not isinstance(own, There) and own.ndim for own in compared)
    ):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {func}")
    plain_args, plain_kwargs = tree_map_only(There, lambda own: own.held, (args, kwargs))
    result = func(*plain_args, **plain_kwargs | ({} if target is None else {"device": "cpu"}))
    if func._schema.is_mutable:
        return kwargs.get("out", args[0])
    if target is not None and target.type != DEVICE.type:
        return result
    wrapped = tree_map_only(torch.Tensor, There, result)
    return return_and_correct_aliasing(func, args, kwargs, wrapped) if there else wrapped


class Present(TorchDispatchMode):
    """Inside this, tensors can be moved to the device and made on it."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return run(func, args, kwargs or {})


def move(module):
    for own in module.modules():
        for name, weight in own.named_parameters(recurse=False):
            own._parameters[name] = (
                weight if isinstance(weight, There) else torch.nn.Parameter(There(weight.data))
            )
        for name, buffer in own.named_buffers(recurse=False):
            own._buffers[name] = buffer if isinstance(buffer, There) else There(buffer)


def results(model, without=()):
    names = [name for name in OPTIONS if name not in without]
    found = {name: run_analysis(name, model, 12 if "probe" in name else 3) for name in names}
    return found | {
        "vector": icl.concept_vector(model, icl.TextTask.builtin("antonym"), shots=2, n=4, heads=1, layer=1)
    }


def compare(found, expected):
    if isinstance(expected, icl.Report):
        for name, part in expected.results.items():
            compare(found[name], part)
    elif isinstance(expected, icl.Result):
        assert found.settings["path"] == expected.settings["path"], found.settings["path"]
        for name in expected.axes:
            compare(getattr(found, name), getattr(expected, name))
    elif isinstance(expected, torch.Tensor):
        assert found.is_cpu
        tiny.close(found, expected, 2e-3)
    else:
        assert found == expected


def main():
    """Every analysis must give the CPU's values: with the whole model there, and with its later layers."""
    models = [icl.load_model(tiny.hf_model("llama"), tokenizer=tiny.tokenizer()) for _ in range(3)]
    expected, whole, split = results(models[0]), models[1], models[2]
    with Present():
        move(whole.original_model)
        for part in (*split.blocks[1:], split.ln_final, split.unembed):
            move(part.original_component)
            add_hook_to_module(part.original_component, AlignDevicesHook(DEVICE, skip_keys="past_key_values"))
        for name in ON_ONE_DEVICE:
            with pytest.raises(ValueError, match="on one device"):
                run_analysis(name, split, 3)
        for model, without in ((whole, ()), (split, ON_ONE_DEVICE)):
            for name, found in results(model, without).items():
                print(name)
                compare(found, expected[name])
    print("all agree")


if __name__ == "__main__":
    main()
