"""A small transformer that reads vectors or tokens. This is the bare network; ``adapter`` bridges it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from interp_icl.models.small_config import ModelConfig
from interp_icl.prompts.layouts import recognised

Hook = Callable[[Tensor], Tensor]
Angles = tuple[Tensor, Tensor]
"""The cosines and sines of a rotary embedding [prompt, token, head width]."""
_ROTARY_BASE = 1000
_CACHED_SCORES = 2**20


class Needed(NamedTuple):
    """The positions whose outputs a block must give, and those that any token can see."""

    outputs: Tensor | slice = slice(None)
    keys: slice = slice(None)


EVERYTHING = Needed()


class Attention(nn.Module):
    def __init__(self, config: ModelConfig, layer: int) -> None:
        super().__init__()
        self.kind = config.attention
        self.layer_idx = layer
        self.n_heads, self.head_dim = config.head_shapes()[layer]
        inner = self.n_heads * self.head_dim
        self.q, self.k, self.v = (nn.Linear(config.width, inner) for _ in range(3))
        self.o = nn.Linear(inner, config.width)
        self.summed = config.summed
        self.variant = config.variant
        self.strength = config.strength
        if self.variant == "augmented":
            self.augment = nn.ModuleList(MLP(self.head_dim, 1) for _ in "kv")

    @property
    def needs_whole_prompt(self) -> bool:
        """Whether queries and keys must be the same tokens."""
        return self.variant not in ("plain", "augmented")

    def forward(
        self,
        x: Tensor,
        mask: Tensor | None,
        cache: Any,
        angles: Angles | None,
        hooks: tuple[Hook, Hook] | None = None,
        needed: Needed = EVERYTHING,
    ) -> tuple[Tensor]:
        """Returns a tuple, as Hugging Face's attention does."""
        asking, seen = x[:, needed.outputs], x[:, needed.keys]
        q, k, v = (
            part(tokens).unflatten(-1, (self.n_heads, -1)).transpose(1, 2)
            for part, tokens in ((self.q, asking), (self.k, seen), (self.v, seen))
        )
        if needed is not EVERYTHING:
            causal = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device).tril()
            mask = (causal if mask is None else mask)[..., needed.outputs, needed.keys]
        if self.variant == "augmented":
            k = k + self.augment[0](k)
            v = v + self.augment[1](v)
        if angles is not None:
            q = rotated(q, *(part[:, None, needed.outputs] for part in angles))
            k = rotated(k, *(part[:, None, needed.keys] for part in angles))
        if cache is not None:
            k, v = cache.update(k, v, self.layer_idx)
        output = self.o(self.mix(q, k, v, mask, hooks).transpose(1, 2).flatten(2))
        if not torch.is_grad_enabled():  # the fused kernel may drop NaN scores, which gradients still show
            output = output + (0 * q.amax() + 0 * k.amax())
        return (output,)

    def mix(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, hooks: tuple[Hook, Hook] | None = None
    ) -> Tensor:
        """Attention on [prompt, head, token, width]. ``mask`` is True where visible; None is causal."""
        if self.kind == "softmax" and hooks is None and not self.needs_whole_prompt:
            if self.training and q.is_cpu and q[..., 0].numel() * k.shape[2] <= _CACHED_SCORES:
                return _short_attention(q, k, v, mask)
            return F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None)
        if mask is None:
            mask = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device).tril()
        pattern = self.pattern(q, k, mask, hooks and hooks[0])
        if self.needs_whole_prompt:
            itself = torch.eye(q.shape[2], dtype=torch.bool, device=q.device)
            if self.variant == "negative":
                others = mask & ~itself
                lowest = (q @ k.mT).masked_fill(~others, torch.inf).topk(min(3, len(itself)), largest=False)
                chosen = torch.zeros_like(pattern).scatter_(3, lowest.indices, 1) * others
                v = v - self.strength * chosen @ v / chosen.sum(3, keepdim=True).clamp(min=1)
            else:
                amount = 1 if self.variant == "diagonal" else pattern
                pattern = pattern - self.strength * itself.to(q) * amount
        return (hooks[1](pattern) if hooks else pattern) @ v

    def pattern(self, q: Tensor, k: Tensor, mask: Tensor, on_scores: Hook | None = None) -> Tensor:
        scores = q @ k.mT
        scale = self.head_dim**-0.5
        if self.kind == "softmax":
            scores = (on_scores or _same)((scores * scale).masked_fill(~mask, -torch.inf))
            blind = scores.isneginf().all(-1, keepdim=True)  # with no keys, zero, as in the fused kernel
            return scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0)
        weights = mask.to(q.dtype) / (1 if self.summed else mask.sum(-1, keepdim=True).clamp(min=1))
        if on_scores:
            scores = on_scores(scores * scale)
        else:  # the weights are fewer
            weights = weights * scale
        return (scores.relu() if self.kind == "relu" else scores) * weights


def _short_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    """Softmax attention, spelt out. While its scores fit in the cache, it trains faster than when fused."""
    if mask is None:
        mask = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool).tril()
    if mask.numel() > q.shape[2] * k.shape[2] or not mask.any(-1).all():  # or a token has no keys
        return F.scaled_dot_product_attention(q, k, v, mask)
    hidden = mask.view(mask.shape[-2:]).to(q.dtype).log()
    scores = torch.baddbmm(hidden, q.flatten(0, 1), k.flatten(0, 1).mT, alpha=q.shape[3] ** -0.5)
    return (scores.softmax(2) @ v.flatten(0, 1)).unflatten(0, q.shape[:2])


def rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotary embedding of as many leading coordinates as there are angles, in Hugging Face's order."""
    first, second, rest = x.split([cos.shape[-1] // 2, cos.shape[-1] // 2, x.shape[-1] - cos.shape[-1]], -1)
    turned = (x[..., : cos.shape[-1]] * cos).addcmul(torch.cat([-second, first], -1), sin)
    return torch.cat([turned, rest], -1) if rest.shape[-1] else turned


def _same(x: Tensor) -> Tensor:
    return x


def _norm(config: ModelConfig) -> nn.Module:
    return nn.LayerNorm(config.width) if config.norm else nn.Identity()


class MLP(nn.Module):
    def __init__(self, width: int, multiple: int) -> None:
        super().__init__()
        self.up = nn.Linear(width, multiple * width)
        self.down = nn.Linear(multiple * width, width)

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.down(F.gelu(self.up(x)))
        return output


class Block(nn.Module):
    def __init__(self, config: ModelConfig, layer: int) -> None:
        super().__init__()
        self.ln1 = _norm(config)
        self.attn = Attention(config, layer)
        self.mlp: nn.Module | None = None
        if config.mlp:
            self.mid = nn.Identity()
            self.ln2 = _norm(config)
            self.mlp = MLP(config.width, config.mlp)

    def forward(
        self,
        x: Tensor,
        mask: Tensor | None,
        cache: Any,
        position_embeddings: Angles | None = None,
        **only: Needed,
    ) -> Tensor:
        """Only a bare network takes ``needed=``, since hooks expect every position."""
        attended = self.attn(self.ln1(x), mask, cache, position_embeddings, **only)[0]
        x = x[:, only.get("needed", EVERYTHING).outputs] + attended
        if self.mlp is None:
            return x
        x = self.mid(x)  # a hook point on the residual stream itself
        return x + self.mlp(self.ln2(x))


class SmallTransformer(nn.Module):
    """Maps tokens ``(x, y, 1 if the token holds a label else 0)`` to a prediction at every position.

    With a ``vocabulary``, it maps token ids to the logits of the next token, and ``dim`` has no effect.
    """

    def __init__(self, config: ModelConfig, dim: int, seed: int = 0) -> None:
        super().__init__()
        config.check_weights(dim)
        self.shape = config
        self.dim = dim
        self.reader = None if config.vocabulary else config.reader(dim)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            self.read_in = (
                nn.Embedding(config.vocabulary, config.width)
                if config.vocabulary
                else nn.Linear(dim + config.outputs + 1, config.width)
            )
            self.places = nn.Embedding(config.positions, config.width) if config.positions else None
            self.layers = nn.ModuleList(Block(config, layer) for layer in range(config.layers))
            self.ln_out = _norm(config)
            self.read_out = nn.Linear(config.width, config.outputs)
            for name, module in self.named_modules():
                if isinstance(module, nn.Linear):
                    writes = name.endswith((".o", ".down", "read_out"))
                    gain = 0.5 / math.sqrt(2 * config.layers) if writes else 1.0
                    nn.init.normal_(
                        module.weight, std=config.init_scale * gain / math.sqrt(module.in_features)
                    )
                    nn.init.zeros_(module.bias)
            if self.places is not None:
                nn.init.normal_(
                    self.places.weight, std=config.init_scale * (1.0 if config.vocabulary else 0.1)
                )
            if config.vocabulary:
                nn.init.normal_(self.read_in.weight, std=config.init_scale)
        self.float()

    def prune(self, heads: Iterable[tuple[int, int]]) -> None:
        """Zero the output weights of some heads, and their gradients."""
        for layer, head in heads:
            attention: Any = self.layers[layer].attn
            for tensor in (attention.o.weight.data, attention.o.weight.grad):
                if tensor is not None:
                    tensor.unflatten(1, (attention.n_heads, -1))[:, head] = 0

    def forward(
        self,
        inputs_embeds: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        past_key_values: Any = None,
        logits_to_keep: Tensor | None = None,
        use_cache: bool = False,
        output_attentions: bool = False,
        input_ids: Tensor | None = None,
        lean: bool = False,
    ) -> Tensor:
        """Called as a Hugging Face model is, so that one engine runs both; the two flags have no effect.

        ``attention_mask`` is [prompt, 1, query, key], either boolean with True for visible or additive; or
        [prompt, key] for padding. The model's own scheme gives what is left out. To run causally whatever
        the scheme, give both a padding mask and ``position_ids``. ``lean`` computes only what the kept logits
        need, and is for a network with no bridge.
        """
        inputs = input_ids if inputs_embeds is None else inputs_embeds
        assert inputs is not None
        if inputs.is_floating_point() != (self.reader is not None):
            raise ValueError(
                f"This model reads {'vectors' if self.reader else 'token ids'}, not {inputs.dtype}."
            )
        mask = first_mask = visibility(attention_mask)
        complete = attention_mask is not None and position_ids is not None
        if not complete and past_key_values is None and self.reader is not None:
            first_mask, mask, position_ids = self._default_scheme(inputs, attention_mask, position_ids)
        x = self.read_in(inputs)
        positions = torch.arange(x.shape[1], device=x.device)[None] if position_ids is None else position_ids
        if self.places is not None:
            x = x + self.places(positions.expand(len(x), -1))
        angles = self._angles(positions, x) if self.shape.rotary else None
        kept = slice(None) if logits_to_keep is None else logits_to_keep
        needs = self._needs(mask, kept) if lean else {}
        for layer, block in enumerate(self.layers):
            only = {"needed": needs[layer]} if layer in needs else {}
            x = block(x, mask if layer else first_mask, past_key_values, position_embeddings=angles, **only)
        output: Tensor = self.read_out(self.ln_out(x if needs else x[:, kept]))
        return output

    def _needs(self, mask: Tensor | None, kept: Tensor | slice) -> dict[int, Needed]:
        """For the layers that can leave tokens out: the last, and all if no token sees the final ones."""
        attention: Any = self.layers[0].attn
        if attention.needs_whole_prompt:
            return {}
        keys = slice(None)
        if mask is not None and mask[..., 0].any() and not mask[..., -1].any():
            keys = slice(int(mask.flatten(0, 2).any(0).nonzero().max()) + 1)
        earlier = range(len(self.layers) - 1) if keys.stop else ()
        return dict.fromkeys(earlier, Needed(keys=keys)) | {len(self.layers) - 1: Needed(kept, keys)}

    def _angles(self, positions: Tensor, like: Tensor) -> Angles:
        _, width = self.shape.head_shapes()[0]
        wide = torch.promote_types(like.dtype, torch.float32)
        speeds = _ROTARY_BASE ** -(torch.arange(0, width, 2, dtype=wide, device=like.device) / width)
        angles = positions[..., None] * speeds.repeat(2)
        return angles.cos().to(like), angles.sin().to(like)

    def _default_scheme(
        self, inputs: Tensor, given: Tensor | None, positions: Tensor | None
    ) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        """The first layer's mask, the other layers' mask and the positions, where the caller gave none."""
        assert self.reader is not None
        full = given is not None and given.ndim != 2
        like = None if full and self.places is None else recognised(self.reader, inputs)
        length = inputs.shape[1]
        if like is not None and positions is None:
            positions = like.positions[:, :length].to(inputs.device)
        if like is None or full or like.is_causal:
            return visibility(given), visibility(given), positions
        padding = True if given is None else given.bool()[:, None, None]
        first, later = (
            like.visible(layer=i)[:, None, :length, :length].to(inputs.device) & padding for i in (0, 1)
        )
        return first, later, positions


def visibility(mask: Tensor | None) -> Tensor | None:
    """Any of the accepted masks as booleans [prompt, 1, query, key], or None if it is plainly causal."""
    if mask is None or (mask.ndim == 2 and bool(mask.all())):
        return None
    if mask.ndim == 2:
        return mask.bool()[:, None, None].expand(-1, 1, mask.shape[1], -1).tril()
    if mask.ndim != 4:
        raise ValueError(
            f"attention_mask must be [prompt, key] or [prompt, 1, query, key], not {mask.ndim}D."
        )
    return mask == 0 if mask.is_floating_point() else mask.bool()
