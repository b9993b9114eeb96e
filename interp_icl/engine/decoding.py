"""Greedy generation under edits. Each layer's keys and values are kept, so a new token costs one token."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from interp_icl.engine.batches import Batch
from interp_icl.engine.borrowing import fused_forwards, hooked, replaced
from interp_icl.engine.fast.blocks import unembed
from interp_icl.engine.fast.layers import Layers
from interp_icl.engine.fast.packing import LayerWork, Layout, shared_prefix
from interp_icl.engine.jobs.dispatch import Found, Piece
from interp_icl.engine.placement import Editor
from interp_icl.engine.readouts import NEXT_TOKEN, largest
from interp_icl.engine.runner import Engine
from interp_icl.engine.sources import Donors
from interp_icl.models.anatomy import rope_switch
from interp_icl.prompts.core import Prompts
from interp_icl.prompts.schemes import SCHEMES
from interp_icl.prompts.tokens import continued


def generated(engine: Engine, prompts: Prompts, count: int) -> Tensor:
    """The next ``count`` tokens of each prompt [prompt, token]."""
    whole = continued(prompts, torch.zeros(len(prompts), count - 1, dtype=torch.long))
    # Under a scheme of the caller's, a new token might change the earlier ones.
    named = all(scheme in SCHEMES.values() for scheme in prompts.schemes)

    def decode(piece: Piece, advance: Callable[[float], None]) -> Found:
        editor = Editor(engine.model, Batch(whole, piece.ids), engine.standing, [], None)
        with replaced(fused_forwards(engine.modules, editor.places)), hooked(editor.hooks(packed=True)):
            tokens = _decoded(editor, count, advance)
        editor.finish()
        return Found(tokens[None])

    new_tokens = whole.select("answer")
    # A donor is fed the same new tokens, and those are not known ahead.
    follows_donor = any(
        isinstance(edit.value, Donors) and (whole.select(edit.positions) & new_tokens).any()
        for edit in engine.standing
    )
    can_cache = named and not follows_donor and rope_switch(engine.model) is None
    if can_cache and engine.obstacle(whole, engine.standing, None) is None:
        return engine.run(whole, map(Piece, engine.planner.decoding(whole)), decode, "generation")[0]
    engine.check(whole, [])
    new = torch.empty(len(prompts), 0, dtype=torch.long)
    for _ in range(count):
        new = torch.cat([new, engine.score(continued(prompts, new), [], NEXT_TOKEN).T], 1)
    return new


def _decoded(editor: Editor, count: int, advance: Callable[[float], None]) -> Tensor:
    """The batch's prompts end in ``count - 1`` placeholders, which are filled in one by one."""
    batch, prompts = editor.batch, editor.batch.prompts
    depth = len(editor.model.blocks)
    layout = Layout(batch, min(shared_prefix(batch, editor.all_edits), int(prompts.last.min())))
    after = (torch.arange(batch.width) - prompts.last[:, None]).where(prompts.real, count)
    inputs, tokens = prompts.inputs.clone(), []
    cache: list[Any] = [[] for _ in range(depth)]
    for step in range(count):
        new, known = after.clamp(min=0) == step, after <= step
        works = LayerWork(layout, new, new, known), LayerWork(layout, new, after == step, known)
        layers = Layers(editor, layout, inputs, works[0].rows)
        hidden = layers.blocks.embedded
        for layer in range(depth):
            work = works[layer == depth - 1]
            found = layers.attend(work, layer, hidden, None, cache[layer])
            if not step:
                cache[layer] = [t.new_zeros(len(layout.tokens), *t.shape[1:]) for t in found.keys_and_values]
            for held, fresh in zip(cache[layer], found.keys_and_values, strict=True):
                held[work.rows] = fresh
            hidden = layers.finish(work, layer, found.hidden, found.z, None)
        tokens.append(largest(unembed(editor.model, hidden[None]))[1][0].cpu())
        if step + 1 < count:
            inputs[after == step + 1] = tokens[-1]
        advance(1 / count)
    return torch.stack(tokens, 1)
