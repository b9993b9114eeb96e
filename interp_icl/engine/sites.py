"""The places in a block at which activations can be read and edited, and all that is known of each."""

from dataclasses import dataclass
from operator import attrgetter
from typing import Any, Literal

from torch import nn

from interp_icl.models.anatomy import UnsupportedError, head_count, hf_config

SiteName = Literal[
    "resid_pre",
    "q",
    "k",
    "v",
    "scores",
    "pattern",
    "z",
    "attn_out",
    "resid_mid",
    "mlp_pre",
    "mlp_post",
    "mlp_out",
    "resid_post",
]
Place = tuple[str, int]
"""A site's name and a layer."""


@dataclass(frozen=True)
class Site:
    """One kind of activation.

    Attributes:
        hook: The path from a block to the hook point that reaches it.
        changes_attention: Whether an edit there changes what the heads of its own layer give.
        unit: What ``heads=`` or ``neurons=`` counts there.
        has_keys: Whether it is indexed by a key position too.
        is_hooked_when_packed: False where the fast path reaches it without the hook point.
        survives_fusing: False where fusing an MLP's first product with its activation skips it.
        adds_block_input: Whether it is the hook point's value plus the block's input.
    """

    hook: str
    changes_attention: bool = False
    unit: Literal["head", "key-value head", "neuron"] | None = None
    has_keys: bool = False
    is_hooked_when_packed: bool = True
    survives_fusing: bool = True
    adds_block_input: bool = False

    @property
    def has_heads(self) -> bool:
        return self.unit in ("head", "key-value head")


SITES: dict[str, Site] = {
    "resid_pre": Site("hook_in", changes_attention=True, is_hooked_when_packed=False),
    "q": Site("attn.hook_q", changes_attention=True, unit="head"),
    "k": Site("attn.hook_k", changes_attention=True, unit="key-value head"),
    "v": Site("attn.hook_v", changes_attention=True, unit="key-value head"),
    "scores": Site(
        "attn.hook_attn_scores",
        changes_attention=True,
        unit="head",
        has_keys=True,
        is_hooked_when_packed=False,
    ),
    "pattern": Site(
        "attn.hook_pattern", changes_attention=True, unit="head", has_keys=True, is_hooked_when_packed=False
    ),
    "z": Site("attn.hook_z", unit="head"),
    "attn_out": Site("hook_attn_out"),
    # TransformerLens's hook_resid_mid is the input of the MLP's norm, so an edit there misses the stream.
    "resid_mid": Site("hook_attn_out", adds_block_input=True),
    "mlp_pre": Site("mlp.hook_pre", unit="neuron", survives_fusing=False),
    "mlp_post": Site("mlp.hook_post", unit="neuron"),
    "mlp_out": Site("hook_mlp_out"),
    "resid_post": Site("hook_out"),
}
"""In the order in which a block reaches them."""


def hook_point(model: Any, place: Place) -> nn.Module:
    """The hook point of a site in a layer."""
    name, layer = place
    block = model.blocks[layer]
    try:
        point: nn.Module = attrgetter(SITES[name].hook)(block)
    except AttributeError:
        raise UnsupportedError(f"Layer {layer} of this model has no {name!r} site.") from None
    if SITES[name].unit == "neuron" and _last_projection(block) is None:
        raise UnsupportedError(f"Layer {layer} has a mixture of experts, and so no one set of neurons.")
    if SITES[name].adds_block_input and not _has_middle(model, block):
        raise UnsupportedError(
            f"Layer {layer} of this model has no residual stream between its attention and its MLP: they run "
            "side by side, or the stream is normalised. Use resid_pre, attn_out or resid_post."
        )
    return point


def _has_middle(model: Any, block: Any) -> bool:
    is_sequential = "hook_resid_mid" in block.hook_aliases and not model.cfg.parallel_attn_mlp
    only_adds = getattr(hf_config(model), "do_layer_norm_before", True) and not hasattr(block, "mamba")
    return bool(model.cfg.attn_only or (is_sequential and only_adds))


def _last_projection(block: Any) -> Any:
    """The linear layer that reads an MLP's neurons, or None."""
    owner, _, hook = block.mlp.hook_aliases.get("hook_post", "").rpartition(".")
    return attrgetter(owner)(block.mlp) if owner and hook == "hook_in" else None


def layers_with(model: Any, site: str) -> list[int]:
    """The layers that have a site. If none has, the error says why."""
    layers, refusal = [], None
    for layer in range(len(model.blocks)):
        try:
            hook_point(model, (site, layer))
            layers.append(layer)
        except UnsupportedError as error:
            refusal = refusal or error
    if refusal and not layers:
        raise refusal
    return layers


def is_live(model: Any, place: Place) -> bool:
    """False where TransformerLens only reports a value afterwards, so that an edit would be ignored."""
    name, layer = place
    label = SITES[name].hook.removeprefix("attn.")
    return not SITES[name].has_keys or not model.blocks[layer].attn.hook_fires_post_hoc(label)


def heads_at(model: Any, place: Place) -> int:
    """How many heads a site has: key-value heads at k and v, and 1 outside attention."""
    name, layer = place
    if not SITES[name].has_heads:
        return 1
    is_grouped = SITES[name].unit == "key-value head" and model.cfg.n_key_value_heads
    return int(model.cfg.n_key_value_heads) if is_grouped else head_count(model, layer)


def neuron_count(model: Any, layer: int) -> int:
    """How many neurons a layer's MLP has."""
    linear = _last_projection(model.blocks[layer]).original_component
    return int(getattr(linear, "in_features", None) or linear.weight.shape[0])  # Conv1D is transposed


def width_at(model: Any, place: Place) -> int:
    """About how many numbers one token has at a site that has no keys."""
    name, layer = place
    if SITES[name].unit == "neuron":
        return neuron_count(model, layer)
    return int(heads_at(model, place) * model.cfg.d_head if SITES[name].has_heads else model.cfg.d_model)
