"""Where things are in a bridged model."""

from operator import attrgetter
from typing import Any, NamedTuple

import torch
from transformer_lens import TransformerBridge
from transformers import PretrainedConfig

from interp_icl.models.checkpoints import weight_sample
from interp_icl.models.pretrained import require_decoder
from interp_icl.models.weights import each_weight


class UnsupportedError(ValueError):
    """The model's architecture does not allow an analysis."""


class Window(NamedTuple):
    """A token sees this many positions, itself included: those before it or, if ``chunked``, of its chunk."""

    size: int
    chunked: bool = False


def require_bridge(model: Any) -> None:
    """Refuse anything but a bridged decoder."""
    if not isinstance(model, TransformerBridge):
        raise ValueError(f"Expected a TransformerBridge, not {type(model).__name__}. Use icl.load_model.")
    if (config := hf_config(model)) is not None:
        require_decoder(config)


def hf_config(model: Any) -> Any:
    """The Hugging Face config of the language model, or None for another kind of model."""
    config = getattr(model.original_model, "config", None)
    return config.get_text_config() if isinstance(config, PretrainedConfig) else None


def projection(model: Any, place: tuple[str, int]) -> Any:
    """The linear layer that gives a layer's ``q``, ``k`` or ``v``."""
    site, layer = place
    try:
        return attrgetter(f"attn.{site}")(model.blocks[layer])
    except AttributeError:
        raise UnsupportedError(f"Layer {layer} of this model has no single matrix for {site!r}.") from None


def uses_softmax(model: Any) -> bool:
    return getattr(getattr(model.original_model, "shape", None), "attention", "softmax") == "softmax"


def head_counts(model: Any) -> list[int]:
    """The number of attention heads in each layer."""
    return [head_count(model, layer) for layer in range(len(model.blocks))]


def attention_layers(model: Any) -> list[int]:
    """The layers that have heads. In a hybrid model, the others mix tokens in another way."""
    layers = [layer for layer, count in enumerate(head_counts(model)) if count]
    if not layers:
        raise ValueError(f"{model.cfg.architecture} has no attention heads that TransformerLens can reach.")
    return layers


def head_count(model: Any, layer: int) -> int:
    """The number of attention heads in a layer."""
    attention = getattr(model.blocks[layer], "attn", None)
    return 0 if attention is None else getattr(attention.original_component, "n_heads", model.cfg.n_heads)


def windows(model: Any) -> list[Window | None]:
    """For each layer, how far a token can see; None is no limit."""
    config, limits = hf_config(model), {}
    if size := getattr(config, "sliding_window", None):
        limits["sliding_attention"] = Window(size)
    if size := getattr(config, "attention_chunk_size", None):
        limits["chunked_attention"] = Window(size, chunked=True)
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * len(model.blocks)
    return [limits.get(kind) for kind in kinds]


def rope_switch(model: Any) -> int | None:
    """Under LongRoPE, the length past which a whole batch gets other frequencies."""
    rope = getattr(hf_config(model), "rope_parameters", None) or {}
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else None


def has_experts(model: Any) -> bool:
    """Whether tokens are routed to experts, whose rounding then depends on the other tokens of a batch."""
    return any(name.endswith("experts") for name, _ in model.original_model.named_modules())


def stop_tokens(model: Any) -> list[int]:
    """The tokens with which the model ends a text or a turn."""
    stops: list[int] = []
    for owner in (model.tokenizer, getattr(model.original_model, "generation_config", None)):
        ends = getattr(owner, "eos_token_id", None)
        stops += [ends] if isinstance(ends, int) else ends or []
    return stops


def output_count(model: Any) -> int:
    """How many numbers the model gives at each token."""
    return int(model.cfg.d_vocab)


def home_device(network: torch.nn.Module) -> torch.device:
    """Where inputs go: the device of the first weight, or the one that Accelerate brings it to."""
    for module in network.modules():
        for weight in module.parameters(recurse=False):
            return torch.device(module._hf_hook.execution_device) if weight.is_meta else weight.device  # type: ignore[union-attr, arg-type]
    return torch.device("cpu")


def weight_like(model: Any) -> torch.Tensor:
    """An empty tensor on the model's first device, in the dtype that it computes in."""
    network = model.original_model
    dtype = next(weight.dtype for weight in network.parameters() if weight.is_floating_point())
    return torch.empty(0, dtype=dtype, device=home_device(network))


def describe_model(model: Any) -> dict[str, Any]:
    """What a result records about the model."""
    weight = weight_like(model)
    about = {"name": model.cfg.model_name, "dtype": str(weight.dtype)[6:], "device": str(weight.device)}
    if model.compatibility_mode:  # its weights are rewritten, which changes what a head's output is
        about["compatibility_mode"] = True
    if revision := getattr(model.cfg, "revision", None):
        about["revision"] = revision
    if training := getattr(model.cfg, "training_run", None):
        about["training"] = training
    return about


def fingerprint(model: Any) -> torch.Tensor:
    """Some entries of every parameter."""
    return weight_sample(each_weight(model.original_model))


def has_weights(model: Any, sample: torch.Tensor, dtype: str) -> bool:
    """Whether a fingerprint that was taken in ``dtype`` is this model's, at the coarser precision."""
    present = fingerprint(model)
    step = max(torch.finfo(kind).eps for kind in (getattr(torch, dtype), weight_like(model).dtype))
    return present.shape == sample.shape and torch.allclose(present, sample, rtol=step, atol=1e-7)
