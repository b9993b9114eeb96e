"""Reduce a Hugging Face model, as people have it, to a text decoder that can be bridged."""

import copy
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM, PreTrainedModel


def sharing_copy(source: nn.Module) -> Any:
    """A copy with new parameter objects over the same storage, so a cast or a move spares the caller's."""
    shared: dict[int, Any] = {
        id(weight): torch.Tensor._make_subclass(type(weight), weight.data, weight.requires_grad)
        for weight in source.parameters()
    }
    for module in source.modules():  # offloaded weights are only ever read
        hook = getattr(module, "_hf_hook", None)
        for part in getattr(hook, "hooks", [hook]):
            for store in (getattr(part, "weights_map", None), getattr(part, "tied_params_map", None)):
                if store is not None:
                    shared[id(store)] = store
    twin = copy.deepcopy(source, shared)
    for weight in source.parameters():  # a quantised weight has its scales there, and may rearrange them
        vars(shared[id(weight)]).update(copy.deepcopy(vars(weight), shared))
    return twin


def without_peft(model: Any) -> Any:
    """The base model, with its active adapters folded into weights of its own where that loses nothing.

    In half precision, quantised or offloaded, they stay as they are, and run as part of their layers.
    """
    if not getattr(model, "peft_config", None):
        return model
    from peft.tuners.tuners_utils import BaseTunerLayer

    if any(config.is_prompt_learning for config in model.peft_config.values()):
        raise ValueError("This adapter adds learnt tokens to every prompt, which is not supported. LoRA is.")
    model = model.get_base_model() if hasattr(model, "get_base_model") else model
    for name, layer in list(model.named_modules()):
        if not isinstance(layer, BaseTunerLayer):
            continue
        base = layer.get_base_layer()
        if all(map(_merges_exactly, base.parameters())):
            for key, weight in list(base.named_parameters(recurse=False)):
                setattr(base, key, nn.Parameter(weight.data.clone(), weight.requires_grad))
            if layer.disable_adapters and layer.merged:
                layer.unmerge()
            elif not layer.disable_adapters and not layer.merged:
                try:
                    layer.merge()
                except RuntimeError as error:
                    raise ValueError(f"The adapter on {name} is not supported: {error}") from error
            model.set_submodule(name, base)
    return model


def _merges_exactly(weight: torch.Tensor) -> bool:
    return weight.dtype in (torch.float32, torch.float64) and not weight.is_meta


def text_decoder(model: Any) -> Any:
    """A multimodal model's language model, with the same modules; any other model as it is."""
    config = model.config.get_text_config()
    if config is model.config:
        return model
    with torch.device("meta"):
        text = AutoModelForCausalLM.from_config(config)
    inner = next(name for name, module in text.named_children() if isinstance(module, PreTrainedModel))
    kind = type(getattr(text, inner))
    setattr(text, inner, next(module for module in model.modules() if type(module) is kind))
    text.set_output_embeddings(model.get_output_embeddings())
    text.generation_config = model.generation_config
    if any(weight.is_meta for weight in text.parameters()) and not hasattr(model, "hf_device_map"):
        raise ValueError(f"The language model inside this {type(model).__name__} cannot be taken out of it.")
    return text
