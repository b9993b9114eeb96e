"""Which tokens of a batch need computing, and attention for many variants of them at once."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from interp_icl.engine.batches import Batch
from interp_icl.engine.edits import Edit
from interp_icl.engine.fast.blocks import Blocks
from interp_icl.engine.plain import additive, within
from interp_icl.engine.values import Source
from interp_icl.models.anatomy import Window
from interp_icl.prompts.core import Prompts

_BLOCK_QUERIES = 128
_MASK_NUMBERS = 2**22
_PACK_TOKENS = 32  # variants share one copy of the untouched keys until they have about this many tokens


Hiding = list[tuple[int | None, Edit]]
"""Edits that hide keys, each with its variant's number, or None for all variants."""


def downstream(prompts: Prompts, touched: Tensor) -> Tensor:
    """The tokens that a change at ``touched`` can reach, through any number of layers [prompt, pos]."""
    if prompts.is_causal or not touched.any():
        return (touched.cumsum(1) > 0) & prompts.real
    index, reached = torch.arange(touched.shape[1]), touched.clone()
    for ids in torch.arange(len(prompts)).split(max(1, _MASK_NUMBERS // len(index) ** 2)):
        sees, new = prompts.sees(ids[:, None, None], index[:, None], index), touched[ids]
        while new.any():
            new = (sees & new[:, None]).any(2) & prompts.real[ids] & ~reached[ids]
            reached[ids] |= new
    return reached


def shared_prefix(batch: Batch, edits: Collection[Edit]) -> int:
    """How many leading tokens have the same activations in all prompts, under each of the edits."""
    prompts = batch.prompts
    if len(prompts) == 1:
        return 0
    alike = prompts.real.all(0) & ~batch.union(
        [edit for edit in edits if isinstance(edit.value, Source)]
    ).any(0)
    chosen = {where for edit in edits for where in (edit.positions, edit.keys) if where is not None}
    selections = [batch.select(where) for where in chosen]
    parts = () if prompts.sides is None else (prompts.sides, prompts.demos)
    for tensor in (prompts.inputs, prompts.positions, *parts, *selections):
        alike &= (tensor == tensor[:1]).all(0).reshape(batch.width, -1).all(1)
    if prompts.reach is not None:  # up to the end of the first branch, a tree is causal
        alike &= torch.arange(batch.width) < prompts.reach[prompts.real].min()
    if prompts.mask is None:
        length = int(alike.cumprod(0).sum())
        shown = prompts.demos >= 0
        looks_ahead = prompts.rule == "prefix" and shown[:, length:].any()  # no other rule does
        return int((~shown[0, :length]).cumprod(0).sum()) if looks_ahead else length
    alike &= (prompts.mask == prompts.mask[:1]).all(0).all(1)
    index = torch.arange(batch.width)
    looks_no_further = (prompts.mask[0] * index).amax(1).cummax(0).values <= index
    return int(((index + 1) * alike.cumprod(0) * looks_no_further).max())


class Layout:
    """The distinct tokens of a batch, as rows: no padding, and the shared prefix only once."""

    def __init__(self, batch: Batch, shared: int) -> None:
        self.batch, self.prompts, self.shared = batch, batch.prompts, shared
        self.distinct = self.prompts.real.clone()
        self.distinct[1:, :shared] = False
        self.tokens = self.distinct.flatten().nonzero()[:, 0]
        self.row = (self.distinct.flatten().cumsum(0) - 1).view_as(self.distinct)
        self.row[:, :shared] = self.row[0, :shared].clone()

    def spread(self, mask: Tensor) -> Tensor:
        """A token of the shared prefix that is marked in one prompt is marked in all."""
        mask = mask.clone()
        mask[:, : self.shared] = mask[:, : self.shared].any(0)
        return mask

    def rows(self, mask: Tensor) -> Tensor:
        """The rows of the marked tokens, ascending."""
        return self.row[self.spread(mask) & self.distinct]


class LayerWork:
    """One layer's work for a variant: keys and values for ``changed`` tokens, outputs for ``wanted`` ones.

    All other tokens keep the keys and values that they have. Only ``known`` ones exist yet; by default all.
    """

    def __init__(self, layout: Layout, changed: Tensor, wanted: Tensor, known: Tensor | None = None) -> None:
        changed, wanted = layout.spread(changed), layout.spread(wanted)
        self.rows, self.out_rows = layout.rows(changed), layout.rows(wanted)
        self.tokens, self.out_tokens = layout.tokens[self.rows], layout.tokens[self.out_rows]
        self.out = None if torch.equal(changed, wanted) else torch.searchsorted(self.rows, self.out_rows)
        real = layout.prompts.real if known is None else known
        in_prefix = torch.arange(changed.shape[1]) < layout.shared
        parts = [(slice(0, 1), in_prefix, in_prefix), (slice(None), ~in_prefix, torch.ones_like(in_prefix))]
        self.segments = [
            _Segment(self, layout, *(m[who] for m in (wanted & asks, real & ~changed & seen, changed & seen)))
            for who, asks, seen in _blocks(layout.prompts, parts, wanted)
            if (wanted[who] & asks).any()
        ]
        self._is_one_rectangle = len(self.segments) == 1 and self.segments[0].is_rectangle

    def release(self) -> None:
        """Let go of this layer's unchanged keys and values."""
        for segment in self.segments:
            segment.held = -1, []

    def narrow(self, tensor: Tensor) -> Tensor:
        """From [variant * changed token, ...] to [variant * wanted token, ...]."""
        if self.out is None:
            return tensor
        return tensor.unflatten(0, (-1, len(self.rows)))[:, self.out].flatten(0, 1)

    def attend(
        self, blocks: Blocks, layer: int, qkv: list[Tensor], unchanged: list[Tensor], hiding: Hiding
    ) -> Tensor:
        """The heads' outputs [variant * wanted token, head, width]."""
        q, k, v = self.narrow(qkv[0]), qkv[1], qkv[2]
        variants = len(q) // len(self.out_rows)
        if self._is_one_rectangle and not hiding and blocks.windows[layer] is None:
            return self.segments[0].attend_in_place(blocks, layer, q, k, v)
        z = v.new_empty(len(q) + 1, q.shape[1], v.shape[2])  # the spare row takes what padding gives
        for segment in self.segments:
            kept = segment.kept_rows.shape[1]
            for first in range(0, variants, segment.pack):
                members = range(first, min(first + segment.pack, variants))
                pack = segment.packed(blocks, layer, len(members))
                if hiding:
                    pack = segment.hidden(pack, members, hiding, q.shape[1])
                queries = pack.queries + first * len(self.out_rows)
                keys, values = (_take(tensor, pack.keys + first * len(self.rows)) for tensor in (k, v))
                if kept:
                    held = [tensor[:, : kept + keys.shape[1]] for tensor in segment.buffers(layer, unchanged)]
                    held[0][:, kept:], held[1][:, kept:] = keys, values
                    keys, values = held
                inputs = [tensor.transpose(1, 2) for tensor in (_take(q, queries), keys, values)]
                mixed = blocks.attend(layer, inputs[0], inputs[1], inputs[2], pack.mask, pack.triangular)
                places = queries.masked_fill(pack.padding, len(q)).flatten()
                z.index_copy_(0, places, mixed.transpose(1, 2).flatten(0, 1))
        return z[:-1]


def _blocks(
    prompts: Prompts, parts: list[tuple[slice, Tensor, Tensor]], wanted: Tensor
) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Cut (prompts, queries, keys) into runs of queries, each with only the keys that its mask shows it."""
    index = torch.arange(wanted.shape[1])
    if prompts.is_causal or prompts.mask is not None or len(index) <= 2 * _BLOCK_QUERIES:
        yield from parts
        return
    for who, asks, seen in parts:
        ids = torch.arange(len(prompts))[who, None, None]
        for run in index[(wanted[who] & asks).any(0)].split(_BLOCK_QUERIES):
            yield who, torch.isin(index, run), seen & prompts.sees(ids, run[:, None], index).any(1).any(0)


def _take(tensor: Tensor, index: Tensor) -> Tensor:
    return tensor.index_select(0, index.flatten().to(tensor.device)).view(*index.shape, *tensor.shape[1:])


class _Pack(NamedTuple):
    """Indices and mask for several variants laid side by side along the sequence axis."""

    queries: Tensor
    padding: Tensor
    keys: Tensor
    mask: Tensor
    triangular: bool


class Listed(NamedTuple):
    """The marked positions of each prompt, padded by repeating the first."""

    at: Tensor
    valid: Tensor

    @classmethod
    def of(cls, mask: Tensor) -> Listed:
        index = (~mask).byte().argsort(dim=1, stable=True)[:, : int(mask.sum(1).max())]
        valid = mask.gather(1, index)
        return cls(index.where(valid, index[:, :1]), valid)


class _Segment:
    """Queries that are padded to one length for attention: the shared prefix, or the rest of each prompt."""

    def __init__(
        self, work: LayerWork, layout: Layout, queries: Tensor, kept: Tensor, changed: Tensor
    ) -> None:
        self.batch, self.prompts = layout.batch, layout.prompts
        self.queries, self.kept, self.changed = (Listed.of(mask) for mask in (queries, kept, changed))
        self.prompt = torch.arange(len(queries))[:, None]

        def locate(listed: Listed, among: Tensor) -> Tensor:
            return torch.searchsorted(among, layout.row[self.prompt, listed.at]).clamp(max=len(among) - 1)

        self.kept_rows = layout.row[self.prompt, self.kept.at]
        self.query_rows, self.key_rows = locate(self.queries, work.out_rows), locate(self.changed, work.rows)
        self.strides = len(work.out_rows), len(work.rows)
        self.pack = max(1, _PACK_TOKENS // self.key_rows.shape[1])
        self.triangular = self.prompts.is_causal and torch.equal(queries, changed) and not kept.any()
        self.is_rectangle = (
            self.triangular and bool(self.changed.valid.all()) and len(work.rows) == changed.sum()
        )
        self._packs: dict[tuple[Window | None, int, bool], _Pack] = {}
        self.held: tuple[int, list[Tensor]] = -1, []

    def buffers(self, layer: int, unchanged: list[Tensor]) -> list[Tensor]:
        """The layer's unchanged keys and values, gathered once, with room after them for one pack's."""
        if self.held[0] != layer:
            room = self.kept_rows.new_zeros(len(self.kept_rows), self.pack * self.key_rows.shape[1])
            self.held = layer, [_take(tensor, torch.cat([self.kept_rows, room], 1)) for tensor in unchanged]
        return self.held[1]

    def attend_in_place(self, blocks: Blocks, layer: int, *qkv: Tensor) -> Tensor:
        """For causal prompts of one length that share nothing, whose rows need no gathering."""
        q, k, v = (part.unflatten(0, (-1, self.key_rows.shape[1])).transpose(1, 2) for part in qkv)
        mask = self.packed(blocks, layer, 1).mask[:1]
        return blocks.attend(layer, q, k, v, mask, True).transpose(1, 2).flatten(0, 1)

    def _sees(self, keys: Listed, window: Window | None, layer: int) -> Tensor:
        allowed = self.prompts.sees(
            self.prompt[:, :, None], self.queries.at[:, :, None], keys.at[:, None], layer
        )
        near = within(window, *(self.prompts.positions[self.prompt, x.at] for x in (self.queries, keys)))
        return allowed & near & keys.valid[:, None]

    def _triangle(self) -> Tensor:
        length = self.key_rows.shape[1]
        return torch.ones(1, length, length, dtype=torch.bool).tril()

    def _mask(self, window: Window | None, layer: int, variant: Tensor) -> Tensor:
        """Each variant sees the unchanged keys, and its own copy of the changed ones."""
        same_variant = (variant == variant.T)[:, None, :, None]
        to_changed = self._sees(self.changed, window, layer)[:, None, :, None] & same_variant
        to_kept = self._sees(self.kept, window, layer).repeat(1, len(variant), 1)
        return torch.cat([to_kept, to_changed.flatten(3).flatten(1, 2)], 2)

    def packed(self, blocks: Blocks, layer: int, count: int) -> _Pack:
        window = blocks.windows[layer]
        key = window, count, layer == 0 and self.prompts.first_layer_differs
        if key not in self._packs:
            variant = torch.arange(count)[:, None]
            triangular = self.triangular and count == 1 and window is None
            mask = self._triangle() if triangular else self._mask(window, layer, variant)
            device = blocks.weight.device  # a pack serves every layer, so its indices move once
            self._packs[key] = _Pack(
                queries=(self.query_rows[:, None] + variant * self.strides[0]).flatten(1).to(device),
                padding=~self.queries.valid.repeat(1, count).to(device),
                keys=(self.key_rows[:, None] + variant * self.strides[1]).flatten(1).to(device),
                mask=additive(mask, blocks.weight).expand(len(self.prompt), -1, -1, -1),
                triangular=triangular,
            )
        return self._packs[key]

    def hidden(self, pack: _Pack, members: range, hiding: Hiding, heads: int) -> _Pack:
        """The pack with more keys masked."""
        apart = any(edit.heads for _, edit in hiding)
        mask = pack.mask.repeat(1, heads if apart else 1, 1, 1)
        columns = torch.cat([self.kept.at, self.changed.at.repeat(1, len(members))], 1)
        for variant, edit in hiding:
            applies = torch.tensor([variant in (None, member) for member in members])
            asks = self.batch.select(edit.positions)[self.prompt, self.queries.at]
            rows = (applies[:, None] & asks[:, None]).flatten(1)
            pairs = rows[:, None, :, None] & self.batch.keys(edit)[self.prompt, columns][:, None, None]
            chosen = list(edit.heads) if edit.heads else slice(None)
            mask[:, chosen] = mask[:, chosen].masked_fill(pairs.to(mask.device), torch.finfo(mask.dtype).min)
        return pack._replace(mask=mask, triangular=False)
