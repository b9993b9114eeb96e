"""The fast way: all variants go through the layers together, each joining where its first edit is.

An edit changes nothing below its layer, and nothing at tokens that cannot see it. So the prompts are run
once, and a variant recomputes only the tokens that it can change, over that run's keys and values. Only
one layer's keys and values exist at a time.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from interp_icl.engine.attending import Attending
from interp_icl.engine.blocks import Blocks, unembed
from interp_icl.engine.borrowing import hooked
from interp_icl.engine.edits import Variant
from interp_icl.engine.metrics import Outputs
from interp_icl.engine.packing import Layout, Work, downstream, shared_prefix
from interp_icl.engine.placement import Editor


def entry(variant: Variant) -> tuple[int, bool]:
    """Where a variant first differs: the layer, and whether that layer's attention is still intact."""
    return min((edit.layer, edit.site not in ("resid_pre", "q", "k", "v", "scores")) for edit in variant)


class _Attended(NamedTuple):
    hidden: Tensor
    z: Tensor
    keys_and_values: list[Tensor]


def run_fast(
    editor: Editor, advance: Callable[[float], None], *, chunk_rows: int, output_rows: int, score: bool = True
) -> Iterator[tuple[list[int], Outputs]]:
    """Yield the outputs with no variant, numbered -1, and then those of the variants.

    Args:
        editor: Its variants must be sorted by ``entry``.
        chunk_rows: How many tokens go through a block at once.
        output_rows: How many are unembedded at once.
        score: False to stop after the last layer that is read, and yield nothing.
    """
    batch, prompts, variants, reads = editor.batch, editor.batch.prompts, editor.variants, editor.reads
    layout = Layout(batch, shared_prefix(batch, editor.all_edits))
    blocks = Blocks(editor.model, prompts.inputs[layout.distinct], prompts.positions[layout.distinct])
    depth = len(blocks.blocks) if score or not reads else max(layer for _, layer in reads.places) + 1
    wanted = prompts.scored
    if reads:
        wanted = wanted | batch.select(reads.positions)
        editor.read_tokens = layout.tokens[layout.row.flatten()[editor.read_tokens]]
    changed = downstream(prompts, batch.union([e for v in variants for e in v])) | prompts.scored
    # In the last layer, only the tokens that are scored or read need an output.
    base_work = Work(layout, prompts.real, prompts.real), Work(layout, prompts.real, wanted)
    variant_work = Work(layout, changed, changed), Work(layout, changed, prompts.scored)

    def attend(work: Work, layer: int, hidden: Tensor, who: range | None, kept: list[Tensor]) -> _Attended:
        editor.focus(who, work.tokens)
        hidden = editor.visit(("resid_pre", layer), hidden)
        qkv = blocks.project(layer, hidden, work.rows.repeat(len(who or [0])))
        z = work.attend(blocks, layer, qkv, kept, editor.due(("scores", layer)))
        if who is None and reads and reads.attention:
            other = reads.attention(Attending(blocks, layout, layer, qkv))
            z = z if other is None else other.transpose(1, 2).flatten(0, 1)[work.out_tokens].to(z)
        return _Attended(work.narrow(hidden), z, qkv[1:])

    def finish(work: Work, layer: int, hidden: Tensor, z: Tensor, who: range | None) -> Tensor:
        editor.focus(who, work.out_tokens)
        return blocks.finish(layer, hidden, z, work.out_rows.repeat(len(who or [0])))

    def chunks(start: int, stop: int, rows: int, limit: int) -> list[range]:
        count = -(-(stop - start) // max(1, limit // rows))
        edges = [start + (stop - start) * index // max(1, count) for index in range(count + 1)]
        return [range(a, b) for a, b in pairwise(edges)]

    entries = [entry(variant) for variant in variants]
    hidden = blocks.embedded
    states = hidden.new_empty(len(variants), len(variant_work[0].rows), hidden.shape[1])
    cost = [
        len(hidden) + states.shape[1] * bisect_left(entries, (layer + 1, False)) for layer in range(depth)
    ]
    with hooked(editor.hooks(skip=["resid_pre", "scores"])):
        for layer in range(depth):
            base, work = base_work[layer == depth - 1], variant_work[layer == depth - 1]
            joined, early, late = (bisect_left(entries, (layer, stage)) for stage in (0, 1, 2))
            states[joined:early] = hidden[work.rows]
            intact = attend(base, layer, hidden, None, [])
            hidden = finish(base, layer, intact.hidden, intact.z, None)
            size = len(work.out_rows)
            own = torch.searchsorted(base.out_rows, work.out_rows)
            for who in chunks(0, late, states.shape[1], chunk_rows):
                # Variants up to `early` need their own attention; the rest start from the intact heads.
                full = range(who.start, min(who.stop, early))
                fresh = own.repeat(len(who) - len(full))
                inputs, z = intact.hidden[fresh], intact.z[fresh]
                if full:
                    state = states[full.start : full.stop].flatten(0, 1)
                    mine = attend(work, layer, state, full, intact.keys_and_values)
                    inputs, z = (
                        torch.cat(p) if len(fresh) else p[0] for p in ((mine.hidden, inputs), (mine.z, z))
                    )
                states[who.start : who.stop, :size] = finish(work, layer, inputs, z, who).unflatten(
                    0, (-1, size)
                )
            advance(cost[layer] / sum(cost))
    if not score:
        editor.places = {place for place in editor.places if place[1] < depth}
        return
    scored_rows = layout.row[prompts.scored]
    yield [-1], unembed(editor.model, hidden[torch.searchsorted(base_work[1].out_rows, scored_rows)][None])
    own = torch.searchsorted(variant_work[1].out_rows, scored_rows)
    for who in chunks(0, len(variants), len(own), output_rows):
        yield list(who), unembed(editor.model, states[who.start : who.stop, own])
