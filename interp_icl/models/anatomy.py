"""Where things are in a bridged model."""

from operator import attrgetter
from typing import Any

import torch
from transformer_lens import TransformerBridge
from transformers import PretrainedConfig

from interp_icl.models.checkpoints import weight_sample
from interp_icl.models.pretrained import require_decoder

# In the order in which a block reaches them. ``hook_resid_mid`` is absent on purpose: it is the input of
# the MLP's norm, so an edit there misses the residual stream. Add to ``attn_out`` instead.
SITES = {
    "resid_pre": "hook_in",
    "q": "attn.hook_q",
    "k": "attn.hook_k",
    "v": "attn.hook_v",
    "scores": "attn.hook_attn_scores",
    "pattern": "attn.hook_pattern",
    "z": "attn.hook_z",
    "attn_out": "hook_attn_out",
    "mlp_out": "hook_mlp_out",
    "resid_post": "hook_out",
}
PAIR_SITES = ("scores", "pattern")  # indexed by a query and a key position

Place = tuple[str, int]
"""A site and a layer."""


def require_bridge(model: Any) -> None:
    """Refuse anything but a bridged decoder."""
    if not isinstance(model, TransformerBridge):
        raise ValueError(f"Expected a TransformerBridge, not {type(model).__name__}. Use icl.load_model.")
    if (config := hf_config(model)) is not None:
        require_decoder(config)


def hf_config(model: Any) -> Any:
    """The Hugging Face config, or None for another kind of model."""
    config = getattr(model.original_model, "config", None)
    return config if isinstance(config, PretrainedConfig) else None


def hook_point(model: Any, place: Place) -> torch.nn.Module:
    """The hook point of a site in a layer."""
    site, layer = place
    block = model.blocks[layer]
    try:
        point = attrgetter(SITES[site])(block)
    except AttributeError:
        raise ValueError(f"Layer {layer} of this model has no {site!r} site.") from None
    return point


def is_live(model: Any, place: Place) -> bool:
    """False where TransformerLens only reports a value afterwards, so that an edit would be ignored."""
    site, layer = place
    name = SITES[site].removeprefix("attn.")
    return site not in PAIR_SITES or not model.blocks[layer].attn.hook_fires_post_hoc(name)


def uses_softmax(model: Any) -> bool:
    return getattr(getattr(model.original_model, "shape", None), "attention", "softmax") == "softmax"


def head_counts(model: Any) -> list[int]:
    """The number of attention heads in each layer."""
    return [units(model, ("z", layer)) for layer in range(len(model.blocks))]


def units(model: Any, place: Place) -> int:
    """How many heads a site has: key-value heads at k and v, and 1 outside attention."""
    site, layer = place
    if not SITES[site].startswith("attn."):
        return 1
    attention = getattr(model.blocks[layer], "attn", None)
    if attention is None:
        return 0
    heads = getattr(attention.original_component, "n_heads", model.cfg.n_heads)
    return (site in ("k", "v") and model.cfg.n_key_value_heads) or heads


def windows(model: Any) -> list[int | None]:
    """For each layer, how many positions back a token can see, itself included; None is no limit."""
    config = hf_config(model)
    window = getattr(config, "sliding_window", None)
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * len(model.blocks)
    return [window if kind == "sliding_attention" else None for kind in kinds]


def output_count(model: Any) -> int:
    """How many numbers the model gives at each token."""
    return len(model.unembed.original_component.weight)


def weight_like(model: Any) -> torch.Tensor:
    """A weight, for its device and dtype."""
    weight: torch.Tensor = next(model.original_model.parameters())
    return weight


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
    return weight_sample(model.original_model.parameters())


def has_weights(model: Any, sample: torch.Tensor, dtype: str) -> bool:
    """Whether a fingerprint that was taken in ``dtype`` is this model's, at the coarser precision."""
    own = fingerprint(model)
    step = max(torch.finfo(kind).eps for kind in (getattr(torch, dtype), weight_like(model).dtype))
    return own.shape == sample.shape and torch.allclose(own, sample, rtol=step, atol=1e-7)
