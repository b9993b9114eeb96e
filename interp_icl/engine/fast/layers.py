"""The fast way: all variants go through the layers together, each joining where its first edit is.

An edit changes nothing below its layer, and nothing at tokens that cannot see it. So the prompts are run
once, and a variant recomputes only the tokens that it can change, over that run's keys and values. Only
one layer's keys and values exist at a time.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from interp_icl.engine.borrowing import hooked
from interp_icl.engine.edits import Variant
from interp_icl.engine.fast.attending import Attending
from interp_icl.engine.fast.blocks import Blocks, unembed
from interp_icl.engine.fast.packing import LayerWork, Layout, downstream, shared_prefix
from interp_icl.engine.finite import require_finite
from interp_icl.engine.placement import Editor
from interp_icl.engine.readouts import Outputs
from interp_icl.engine.sites import SITES


def _entry(variant: Variant) -> tuple[int, bool]:
    """Where a variant first differs: the layer, and whether that layer's attention is still intact."""
    return min((edit.layer, not SITES[edit.site].changes_attention) for edit in variant)


def _touches(variant: Variant) -> frozenset[Any]:
    return frozenset(edit.positions for edit in variant)  # a mask is known by its identity


def running_order(variants: Sequence[Variant]) -> list[int]:
    """Variants that touch the same tokens together, and within those the earliest to join first."""
    seen: dict[frozenset[Any], int] = {}
    keys = [(seen.setdefault(_touches(variant), len(seen)), _entry(variant)) for variant in variants]
    return sorted(range(len(variants)), key=keys.__getitem__)


class _Attended(NamedTuple):
    hidden: Tensor
    z: Tensor
    keys_and_values: list[Tensor]


class Layers:
    """Takes some ``rows`` of a layout through the two halves of a block, under an editor's edits."""

    def __init__(self, editor: Editor, layout: Layout, inputs: Tensor, rows: Tensor) -> None:
        self.editor, self.layout, self.rows = editor, layout, rows
        tokens = layout.tokens[rows]
        self.blocks = Blocks(
            editor.model, inputs.flatten(0, 1)[tokens], layout.prompts.positions.flatten()[tokens]
        )

    def _index(self, rows: Tensor, focus: range | None) -> Tensor:
        return torch.searchsorted(self.rows, rows).repeat(len(focus or [0]))

    def attend(
        self, work: LayerWork, layer: int, hidden: Tensor, focus: range | None, kept: list[Tensor]
    ) -> _Attended:
        """``kept`` holds the keys and values of the tokens that ``work`` does not change."""
        editor = self.editor
        editor.focus(focus, work.tokens)
        hidden = editor.visit(("resid_pre", layer), hidden)
        qkv = self.blocks.project(layer, hidden, self._index(work.rows, focus))
        if focus is None:  # on short prompts, the fused attention kernel takes NaN scores for hidden ones
            for part in qkv[:2]:
                require_finite(part, f"The queries or keys of layer {layer}")
        z = work.attend(self.blocks, layer, qkv, kept, editor.due(("scores", layer)))
        if focus is None and (reads := editor.reads):
            attending = Attending(self.blocks, self.layout, layer, qkv)
            if ("pattern", layer) in reads.places:
                editor.keep_pattern(layer, attending.patterns_at(editor.batch.select(reads.positions)))
            if reads.watch:
                require_finite(qkv[2], f"The values of layer {layer}")
                editor.kept |= {(name, layer): found for name, found in reads.watch(attending).items()}
            if reads.attention:
                z = reads.attention(attending).transpose(1, 2).flatten(0, 1)[work.out_tokens].to(z)
        return _Attended(work.narrow(hidden), z, qkv[1:])

    def finish(self, work: LayerWork, layer: int, hidden: Tensor, z: Tensor, focus: range | None) -> Tensor:
        self.editor.focus(focus, work.out_tokens)
        return self.blocks.finish(layer, hidden, z, self._index(work.out_rows, focus))


def _chunks(stop: int, rows: int, limit: int) -> list[range]:
    count = -(-stop // max(1, limit // rows))
    return [range(a, b) for a, b in pairwise(stop * index // max(1, count) for index in range(count + 1))]


class _Cohort:
    """Consecutive variants that change the same tokens, and the states of those tokens under each."""

    def __init__(self, layers: Layers, members: list[int]) -> None:
        self.layers, self.first = layers, members[0]
        editor, layout = layers.editor, layers.layout
        prompts, embedded = layout.prompts, layers.blocks.embedded
        changed = downstream(prompts, layout.batch.union(editor.variants[self.first])) | prompts.scored
        self.work = LayerWork(layout, changed, changed), LayerWork(layout, changed, prompts.scored)
        self.entries = [_entry(editor.variants[member]) for member in members]
        self.states = embedded.new_empty(len(members), len(self.work[0].rows), embedded.shape[1])

    def cost(self, layer: int) -> int:
        return self.states.shape[1] * bisect_left(self.entries, (layer + 1, False))

    def _numbered(self, chunk: range) -> range:
        return range(self.first + chunk.start, self.first + chunk.stop)

    def step(
        self, layer: int, final: bool, hidden: Tensor, intact: _Attended, base: LayerWork, chunk_rows: int
    ) -> None:
        """Pass one layer, whose input was ``hidden`` in the run without variants."""
        work, states = self.work[final], self.states
        joined, early, late = (bisect_left(self.entries, (layer, stage)) for stage in (0, 1, 2))
        states[joined:early] = hidden[work.rows]
        size = len(work.out_rows)
        intact_rows = torch.searchsorted(base.out_rows, work.out_rows)
        for chunk in _chunks(late, states.shape[1], chunk_rows):
            # Variants up to `early` need their own attention; the rest start from the intact heads.
            full = range(chunk.start, min(chunk.stop, early))
            fresh = intact_rows.repeat(len(chunk) - len(full))
            inputs, z = intact.hidden[fresh], intact.z[fresh]
            if full:
                state = states[full.start : full.stop].flatten(0, 1)
                edited = self.layers.attend(work, layer, state, self._numbered(full), intact.keys_and_values)
                inputs = torch.cat([edited.hidden, inputs]) if len(fresh) else edited.hidden
                z = torch.cat([edited.z, z]) if len(fresh) else edited.z
            output = self.layers.finish(work, layer, inputs, z, self._numbered(chunk))
            states[chunk.start : chunk.stop, :size] = output.unflatten(0, (-1, size))
        work.release()

    def outputs(self, rows: Tensor, output_rows: int) -> Iterator[tuple[list[int], Outputs]]:
        scored = torch.searchsorted(self.work[1].out_rows, rows)
        for chunk in _chunks(len(self.states), len(scored), output_rows):
            states = self.states[chunk.start : chunk.stop, scored]
            yield list(self._numbered(chunk)), unembed(self.layers.editor.model, states)


def run_fast(
    editor: Editor, advance: Callable[[float], None], *, chunk_rows: int, output_rows: int, score: bool = True
) -> Iterator[tuple[list[int], Outputs]]:
    """Yield the outputs with no variant, numbered -1, and then those of the variants.

    Args:
        editor: Its variants must be in ``running_order``.
        chunk_rows: How many tokens go through a block at once.
        output_rows: How many are unembedded at once.
        score: False to stop after the last layer that is read, and yield nothing.
    """
    batch, variants, reads = editor.batch, editor.variants, editor.reads
    prompts = batch.prompts
    layout = Layout(batch, shared_prefix(batch, editor.all_edits))
    layers = Layers(editor, layout, prompts.inputs, torch.arange(len(layout.tokens)))
    depth = len(editor.model.blocks) if score or not reads else max(layer for _, layer in reads.places) + 1
    wanted = prompts.scored
    if reads and any(site != "pattern" for site, _ in reads.places):
        wanted = wanted | batch.select(reads.positions)
        editor.read_tokens = layout.tokens[layout.row.flatten()[editor.read_tokens]]
    # In the last layer, only the tokens that are scored or read need an output.
    base_work = LayerWork(layout, prompts.real, prompts.real), LayerWork(layout, prompts.real, wanted)
    runs = groupby(range(len(variants)), lambda index: _touches(variants[index]))
    cohorts = [_Cohort(layers, list(members)) for _, members in runs]
    hidden = layers.blocks.embedded
    cost = [len(hidden) + sum(cohort.cost(layer) for cohort in cohorts) for layer in range(depth)]

    with hooked(editor.hooks(packed=True)):
        for layer in range(depth):
            final = layer == depth - 1
            base = base_work[final]
            intact = layers.attend(base, layer, hidden, None, [])
            for cohort in cohorts:
                cohort.step(layer, final, hidden, intact, base, chunk_rows)
            hidden = layers.finish(base, layer, intact.hidden, intact.z, None)
            advance(cost[layer] / sum(cost))
    if not score:
        editor.places = {place for place in editor.places if place[1] < depth}
        return
    scored_rows = layout.row[prompts.scored]
    yield [-1], unembed(editor.model, hidden[torch.searchsorted(base_work[1].out_rows, scored_rows)][None])
    for cohort in cohorts:
        yield from cohort.outputs(scored_rows, output_rows)
