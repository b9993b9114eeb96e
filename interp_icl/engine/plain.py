"""The plain way: one ordinary forward pass of the whole model for each variant."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from interp_icl.engine.borrowing import hooked, replaced
from interp_icl.engine.placement import Editor
from interp_icl.engine.readouts import Outputs
from interp_icl.models.anatomy import Window, hf_config, weight_like, windows
from interp_icl.models.kernels import wide_linear
from interp_icl.models.weights import affine_map
from interp_icl.prompts.core import Prompts


def run_plain(editor: Editor, advance: Callable[[float], None]) -> Iterator[tuple[list[int], Outputs]]:
    """Yield the outputs with no variant, numbered -1, and then those of each variant."""
    count = len(editor.variants)
    for index in range(-1, count):
        outputs = forward(editor, None if index < 0 else range(index, index + 1))
        advance(1 / (count + 1))
        yield [index], outputs


def forward(editor: Editor, variant: range | None) -> Outputs:
    """Run the batch under one variant, or none."""
    editor.focus(variant, torch.arange(editor.batch.prompts.roles.numel()))
    with hooked(editor.hooks()):
        return Outputs.of(scored_logits(editor.model, editor.batch.prompts)[None])


def scored_logits(model: Any, prompts: Prompts) -> Tensor:
    """[scored token, output], unembedding only the positions at which some prompt is scored."""
    weight, columns = weight_like(model), prompts.scored.any(0).nonzero()[:, 0]
    with first_layer_masked(model.blocks[0], prompts), _unrounded_logits(model):
        result = model.original_model(
            **model_inputs(prompts.inputs, prompts.positions, weight),
            attention_mask=_mask(model, prompts, weight),
            logits_to_keep=columns.to(weight.device),
            use_cache=False,
        )
    logits: Tensor = getattr(result, "logits", result)
    if logits.shape[1] != len(columns):  # some architectures ignore logits_to_keep
        logits = logits[:, columns]
    return logits[prompts.scored[:, columns]].to(weight.device)


def _unrounded_logits(model: Any) -> AbstractContextManager[None]:
    """In half precision, logits near 100 have steps of up to 0.5, so they are computed in float32."""
    like = weight_like(model)
    if like.element_size() >= 4:
        return nullcontext()
    weight, bias = affine_map(model.unembed, like)
    return replaced({model.unembed.original_component: partial(wide_linear, weight=weight, bias=bias)})


def first_layer_masked(block: torch.nn.Module, prompts: Prompts) -> AbstractContextManager[None]:
    """A model takes one mask for all layers. Where the first has its own, narrow the one that it is given."""
    if not prompts.first_layer_differs:
        return nullcontext()
    hidden = ~_visible(prompts, 0)[:, None]
    original = block.forward

    def narrow(mask: Tensor) -> Tensor:
        if mask.ndim != 4:
            return mask
        return mask.masked_fill(
            hidden.to(mask.device), 0 if mask.dtype == torch.bool else torch.finfo(mask.dtype).min
        )

    def narrowed(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = tree_map_only(Tensor, narrow, (args, kwargs))
        return original(*args, **kwargs)

    return replaced({block: narrowed})


def _visible(prompts: Prompts, layer: int | None = None) -> Tensor:
    """Padding sees everything: in half precision, a row with no keys would be NaN, and spread."""
    return prompts.visible(layer=layer) | ~prompts.real[:, :, None]


def model_inputs(inputs: Tensor, positions: Tensor, weight: Tensor) -> dict[str, Any]:
    """The keyword arguments that give tokens or vectors to a model."""
    given = {"inputs_embeds": inputs.to(weight)} if inputs.is_floating_point() else {"input_ids": inputs}
    arguments = {name: t.to(weight.device) for name, t in (given | {"position_ids": positions}).items()}
    return arguments | {"output_attentions": False}


def within(window: Window | None, query_positions: Tensor, key_positions: Tensor) -> Tensor:
    """Which keys lie inside a window [..., query, key]."""
    if window is None:
        return torch.ones((), dtype=torch.bool)
    queries, keys = query_positions[..., :, None], key_positions[..., None, :]
    if window.chunked:
        return queries // window.size == keys // window.size
    return (queries - keys).abs() < window.size


def additive(mask: Tensor, weight: Tensor) -> Tensor:
    """The only form of 4D mask that every architecture honours [prompt, 1, query, key]."""
    zeros = weight.new_zeros(mask.shape)
    return zeros.masked_fill_(~mask.to(weight.device), torch.finfo(weight.dtype).min)[:, None]


def _mask(model: Any, prompts: Prompts, weight: Tensor) -> Any:
    if prompts.is_causal:
        # Padding is on the right, so causality hides it. Without any mask, Hugging Face would take
        # repeated position ids for the start of a new sequence.
        return torch.ones_like(prompts.roles, dtype=torch.long, device=weight.device)
    # A 4D mask replaces the model's own, sliding window included.
    limits, visible = windows(model), _visible(prompts)
    masks = {
        w: additive(visible & within(w, prompts.positions, prompts.positions), weight) for w in set(limits)
    }
    if len(masks) == 1:
        return masks[limits[0]]
    return {kind: masks[limit] for kind, limit in zip(hf_config(model).layer_types, limits, strict=True)}
