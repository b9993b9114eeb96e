"""Make a small transformer a real ``TransformerBridge``."""

import copy
from typing import Any

import torch
from torch import Tensor
from transformer_lens import TransformerBridge, TransformerBridgeConfig
from transformer_lens.factories.architecture_adapter_factory import ArchitectureAdapterFactory
from transformer_lens.model_bridge import generalized_components as parts
from transformer_lens.model_bridge.architecture_adapter import ArchitectureAdapter
from transformer_lens.model_bridge.sources import build_bridge_from_module

from interp_icl.checks import whole_number
from interp_icl.models.small import Angles, SmallTransformer
from interp_icl.models.small_config import ModelConfig
from interp_icl.settings import from_dict

_ARCHITECTURE = "InterpICLSmallTransformer"


class _LiveAttention(parts.AttentionBridge):
    """Scores and pattern can be edited, and are only spelt out when something is hooked to them."""

    def forward(self, x: Tensor, mask: Tensor | None, cache: Any, angles: Angles | None) -> tuple[Tensor]:
        points = self.hook_attn_scores, self.hook_pattern
        watched = any(
            point._forward_hooks or point._forward_pre_hooks or point._backward_hooks for point in points
        )
        [output] = self.original_component(self.hook_in(x), mask, cache, angles, points if watched else None)
        return (self.hook_out(output),)

    def hook_fires_post_hoc(self, hook_label: str) -> bool:
        return False


class _Adapter(ArchitectureAdapter):
    def __init__(self, cfg: Any) -> None:
        super().__init__(cfg)

        def norm(name: str) -> Any:
            return parts.NormalizationBridge(name=name, config=self.cfg, use_native_layernorm_autograd=True)

        projections = {name: parts.LinearBridge(name=name) for name in "qkvo"}
        inside = {"ln1": norm("ln1"), "attn": _LiveAttention("attn", self.cfg, submodules=projections)}
        if not cfg.attn_only:
            linears = {"in": parts.LinearBridge(name="up"), "out": parts.LinearBridge(name="down")}
            inside |= {"mid": parts.LinearBridge(name="mid"), "ln2": norm("ln2")}
            inside["mlp"] = parts.MLPBridge(name="mlp", config=self.cfg, submodules=linears)
        blocks = parts.BlockBridge(name="layers", config=self.cfg, submodules=inside)
        aliases = blocks.hook_aliases | {"hook_resid_mid": "mid.hook_out"}
        absent = ("hook_resid_mid", "hook_mlp_out") if cfg.attn_only else ()
        blocks.hook_aliases = {name: target for name, target in aliases.items() if name not in absent}
        self.component_mapping = {
            "embed": parts.EmbeddingBridge(name="read_in"),
            "blocks": blocks,
            "ln_final": norm("ln_out"),
            "unembed": parts.UnembeddingBridge(name="read_out"),
        }

    def prepare_model(self, model: Any) -> None:
        if model.places is not None:
            self.component_mapping["pos_embed"] = parts.EmbeddingBridge(name="places")


def bridged(network: SmallTransformer, name: str) -> TransformerBridge:
    """Bridge a network, in place and in evaluation mode."""
    ArchitectureAdapterFactory.register_adapter(_ARCHITECTURE, _Adapter)
    shape = network.shape
    heads, head_width = max(shape.head_shapes())
    config = TransformerBridgeConfig(
        d_model=shape.width,
        d_head=head_width,
        n_heads=heads,
        n_layers=shape.layers,
        n_ctx=shape.n_ctx,
        d_vocab=shape.outputs,
        d_mlp=shape.mlp * shape.width or None,
        act_fn="gelu",
        attn_only=not shape.mlp,
        normalization_type="LN" if shape.norm else None,
    )
    with torch.random.fork_rng(devices=[]):
        model = build_bridge_from_module(network, _ARCHITECTURE, tl_config=config, model_name=name)
    for block, head_shape in zip(model.blocks, shape.head_shapes(), strict=True):
        if head_shape != (heads, head_width):  # TransformerLens splits hooks and weights by one shared config
            block.attn.config = copy.copy(model.cfg)
            block.attn.config.n_heads, block.attn.config.d_head = head_shape
            block.attn._setup_qkv_hook_reshaping()
    # TransformerLens's weight processing is made for language models: centring one output would zero it.
    vars(model)["process_weights"] = _keep_weights
    return model.eval()


def _keep_weights(*_: Any, **__: Any) -> None:
    return None


@torch.inference_mode(False)
def small_model(dim: int | None = None, *, seed: int = 0, **shape: Any) -> TransformerBridge:
    """An untrained small model for inputs of ``dim`` dimensions, or for a ``vocabulary`` of tokens.

    ``shape`` takes ``ModelConfig``'s fields.
    """
    config = from_dict(ModelConfig, shape, "the model's settings")
    if config.vocabulary and dim is not None:
        raise ValueError("Give dim for a model that reads vectors, or vocabulary= for one that reads tokens.")
    network = SmallTransformer(
        config, 0 if config.vocabulary else whole_number("dim", dim, 1), whole_number("seed", seed, 0)
    )
    return bridged(network, "untrained small model")
