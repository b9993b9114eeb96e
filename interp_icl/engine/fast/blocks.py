"""Run a model's own blocks on a flat list of tokens, with attention taken out of them.

Apart from attention, a block treats each token alone. So it is cut in two: ``project`` runs it up to the
first product of queries and keys, and ``finish`` runs it from the heads' outputs on. Norms, rotary
embeddings, MLPs and residual wiring stay the model's own code, and the engine is free to choose which
tokens exist and what each attends to.
"""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers import DynamicCache

from interp_icl.engine.borrowing import replaced
from interp_icl.engine.plain import model_inputs
from interp_icl.engine.readouts import Outputs, widen
from interp_icl.models.anatomy import weight_like, windows
from interp_icl.models.kernels import wide_linear
from interp_icl.models.small import Attention
from interp_icl.models.weights import affine_map

_BLOCK_BYTES = 2**21  # logits computed at once on a CPU, to stay in its cache


class _Stop(Exception):
    """Leaves the model's code early, carrying what was wanted from it."""


class _Tripwire(Tensor):
    """Stands for the keys. Multiplying by it reveals the queries as the model would use them."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in ("matmul", "__matmul__", "scaled_dot_product_attention"):
            raise _Stop(args[0])
        return super().__torch_function__(func, types, args, kwargs)


class _Interceptor(DynamicCache):
    """A key-value cache that stores nothing: it notes what a layer gives it and answers with a tripwire."""

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        self.noted = keys, values
        return keys[:, :, :1].as_subclass(_Tripwire), values[:, :, :1]


class Blocks:
    """A model's layers, set up for one list of tokens. ``rows`` arguments index that list."""

    def __init__(self, model: Any, inputs: Tensor, positions: Tensor) -> None:
        self.model, self.blocks, self.windows = model, list(model.blocks), windows(model)
        self.weight = weight_like(model)
        self._cache, self._count = _Interceptor(), len(inputs)
        self._calls: list[tuple[tuple[Any, ...], dict[str, Any]]] = []

        def record(hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            if not self._calls:
                self.embedded = hidden[:, 0]
            self._calls.append((args, kwargs))
            if len(self._calls) == len(self.blocks):
                raise _Stop
            return self.embedded[:, None]

        # Each token goes in as a sequence of its own, so that the model builds no large mask.
        with replaced(dict.fromkeys(self.blocks, record)), suppress(_Stop):
            arguments = model_inputs(inputs[:, None], positions[:, None], self.weight)
            model.original_model(**arguments, past_key_values=self._cache, use_cache=True)

    def arguments(self, layer: int, rows: Tensor) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """What the model passes to a block besides the hidden states, such as rotary angles."""

        def gather(tensor: Tensor) -> Tensor:
            per_token = tensor.shape[:2] == (self._count, 1) and tensor.ndim < 4
            return tensor[:, 0].index_select(0, rows.to(tensor.device))[None] if per_token else tensor

        gathered: tuple[tuple[Any, ...], dict[str, Any]] = tree_map_only(Tensor, gather, self._calls[layer])
        return gathered

    def project(self, layer: int, hidden: Tensor, rows: Tensor) -> list[Tensor]:
        """Queries, keys and values, each [token, head, width]."""
        args, kwargs = self.arguments(layer, rows)
        try:
            self.blocks[layer](hidden[None], *args, **kwargs)
        except _Stop as stop:
            return [part[0].transpose(0, 1).to(hidden) for part in (stop.args[0], *self._cache.noted)]
        raise RuntimeError(f"layer {layer} has no attention that uses a key-value cache")

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, triangular: bool) -> Tensor:
        """Attention on [group, head, token, width], under an additive mask."""
        attention, groups = self.blocks[layer].attn.original_component, q.shape[1] // k.shape[1]
        if isinstance(attention, Attention):
            if attention.needs_whole_prompt:
                raise ValueError(f"{attention.variant} attention cannot be packed")
            return attention.mix(q, k, v, None if triangular else mask == 0)
        if any(getattr(attention, name, None) is not None for name in ("attn_logit_softcapping", "sinks")):
            pattern = self.pattern(layer, q, k.repeat_interleave(groups, 1), mask == 0)
            return pattern.to(v) @ v.repeat_interleave(groups, 1)
        scale = self.scale(layer, q)
        return F.scaled_dot_product_attention(
            q, k, v, None if triangular else mask, is_causal=triangular, scale=scale, enable_gqa=groups > 1
        )

    def scale(self, layer: int, q: Tensor) -> float:
        attention = self.blocks[layer].attn.original_component
        if type(attention).__name__ == "OPTAttention":  # it has scaled its queries already
            return 1.0
        return float(getattr(attention, "scaling", q.shape[-1] ** -0.5))

    def pattern(
        self, layer: int, q: Tensor, k: Tensor, visible: Tensor, heads: Tensor | slice = slice(None)
    ) -> Tensor:
        """The attention weights, spelt out. ``heads`` says which ones ``q`` and ``k`` hold."""
        attention = self.blocks[layer].attn.original_component
        if isinstance(attention, Attention):
            return attention.pattern(q, k, visible)
        scores = widen(q @ k.mT).mul_(self.scale(layer, q))
        if (cap := getattr(attention, "attn_logit_softcapping", None)) is not None:
            scores.div_(cap).tanh_().mul_(cap)
        scores.masked_fill_(~visible, torch.finfo(scores.dtype).min)
        if (sinks := getattr(attention, "sinks", None)) is None:
            return torch.softmax(scores, -1, out=scores)
        # A sink is one more score of each head, which takes weight and has no value.
        total = torch.logaddexp(scores.logsumexp(-1, keepdim=True), sinks[heads, None, None].to(scores))
        return scores.sub_(total).exp_()

    def finish(self, layer: int, hidden: Tensor, z: Tensor, rows: Tensor) -> Tensor:
        """The block's output [token, width], given its input and its heads' outputs."""
        block = self.blocks[layer]
        attention = block.attn
        args, kwargs = self.arguments(layer, rows)

        def attended(*given: Any, **named: Any) -> tuple[Tensor, None]:
            device = (given[0] if given else named["hidden_states"]).device  # the block's own
            return attention.hook_out(attention.o(z.flatten(1)[None].to(device))), None

        with replaced({attention: attended}):
            output = block(hidden[None], *args, **kwargs)
        state: Tensor = output[0] if isinstance(output, tuple) else output
        return state[0].to(hidden.device)


def unembed(model: Any, hidden: Tensor, whole: bool = False) -> Outputs:
    """The outputs for final residuals [variant, token, width]."""
    if (norm := getattr(model, "ln_final", None)) is not None:
        hidden = norm(hidden)
    like = weight_like(model)
    weight, bias = affine_map(model.unembed, like)

    def part(tokens: slice | Tensor, columns: slice | Tensor) -> Tensor:
        logits = wide_linear(hidden[:, tokens], weight[columns], None if bias is None else bias[columns])
        transformed: Tensor = model.adapter.apply_output_logits_transform(logits)
        return transformed.to(like.device)

    block = max(1024, _BLOCK_BYTES // (4 * hidden[..., 0].numel()) // 64 * 64)
    return Outputs(part, hidden.shape[1], len(weight), block if hidden.is_cpu and not whole else len(weight))
