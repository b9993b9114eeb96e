"""Cut a job into pieces that fit a memory budget."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from interp_icl import cluster
from interp_icl.checks import positive, whole_number
from interp_icl.engine.batches import Batch, Reads
from interp_icl.engine.edits import Variant
from interp_icl.engine.fast.packing import downstream
from interp_icl.engine.sites import SITES, Place, width_at
from interp_icl.engine.values import Source
from interp_icl.models.anatomy import rope_switch, weight_like
from interp_icl.prompts.core import Prompts

_MOST_HELD = 64
_CACHE_BYTES = 24 * 2**20  # the widest tensor of a chunk; a CPU slows down when it leaves the cache


@dataclass(frozen=True)
class Options:
    """How to run. Every analysis takes these as keywords. They change results by float noise at most.

    Attributes:
        memory_gb: The working memory to plan for, above the weights: by default 1, or on a GPU half of
            what is free. One prompt always runs whole.
        batch_size: The most prompts to run at once.
        fast: False runs one ordinary forward pass for each variant.
        progress: Show a progress bar on stderr when a job takes more than two seconds.
    """

    memory_gb: float | None = None
    batch_size: int | None = None
    fast: bool = True
    progress: bool = True

    def __post_init__(self) -> None:
        if self.memory_gb is not None:
            positive("memory_gb", self.memory_gb)
        if self.batch_size is not None:
            whole_number("batch_size", self.batch_size, 1)


def _usual_bytes(device: torch.device) -> float:
    """All processes must cut a job alike, so they take the least of theirs."""
    if device.type != "cuda":
        return 1e9
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return min(cluster.from_each(lambda: torch.cuda.mem_get_info(device)[0] + cached)) / 2


class Planner:
    """Estimates memory from the model's shapes."""

    def __init__(self, model: Any, options: Options) -> None:
        cfg, weight = model.cfg, weight_like(model)
        self.model, self.cfg, self.options = model, cfg, options
        self.item = max(4, weight.element_size())
        self.budget = _usual_bytes(weight.device) if options.memory_gb is None else options.memory_gb * 1e9
        self.rope_switch = rope_switch(model)
        self.width = max(cfg.d_model, cfg.n_heads * cfg.d_head)
        widest = max(cfg.d_mlp or 0, 4 * self.width)
        self.token_bytes = self.item * (12 * self.width + 4 * widest)  # inside one block
        self.output_bytes = 4 * self.item * max(1, cfg.d_vocab)
        affordable = max(1, int(self.budget / 8 / self.token_bytes))
        cached = max(512, _CACHE_BYTES // (self.item * widest))
        self.chunk_rows = min(affordable, cached) if weight.is_cpu else affordable
        self.output_rows = max(1, min(self.chunk_rows, int(self.budget / 2 / self.output_bytes)))

    def fast(
        self, prompts: Prompts, standing: Variant, variants: Sequence[Variant], reads: Reads | None
    ) -> Iterator[tuple[Tensor, range]]:
        """Batches of prompts, each with a range of variants."""
        whole = Batch(prompts, torch.arange(len(prompts)))
        edits = [edit for variant in variants for edit in variant]
        looked_up = [edit for edit in (*standing, *edits) if isinstance(edit.value, Source)]
        group, prefix = _prefix_groups(whole.prompts, whole.union(looked_up))
        unshared = whole.prompts.real & ~prefix
        changed = downstream(whole.prompts, whole.union(edits)) | whole.prompts.scored
        lengths = prompts.lengths
        rows = unshared.sum(1)
        changed_rows = (changed & unshared).sum(1) if variants else torch.zeros_like(rows)
        kept = whole.union(looked_up).sum(1) * self._numbers({edit.place for edit in looked_up}, lengths)
        asking = rows.clamp(min=32)
        if reads:
            read = whole.select(reads.positions).sum(1)
            kept += read * (self.width if reads.summarise else self._numbers(reads.places, lengths))
            asking = lengths if reads.attention else asking.maximum(read)
        attention = lengths * (6 * self.width + 4 * self.cfg.n_heads * asking)
        states = self.width * changed_rows * len(variants)
        memory = rows * self.token_bytes + self.item * (attention + 2 * kept + states)
        limits = [
            (memory, self.budget / 2),
            (rows, 1.2 * self.chunk_rows),
            (changed_rows, self.chunk_rows),
            (prompts.scored.sum(1), self.output_rows),
        ]
        for ids in self.batches(prompts, limits, group):
            tokens = int((changed & unshared)[ids].sum() + (changed & prefix)[ids[0]].sum())
            step = max(1, int(self.budget / 2 / (tokens * self.width * self.item)))
            for start in range(0, max(1, len(variants)), step):
                yield ids, range(start, min(start + step, len(variants)))

    def _numbers(self, places: Collection[Place], lengths: Tensor) -> Tensor:
        """How many numbers one token has at all of these places [prompt]."""
        with_keys = sum(SITES[site].has_keys for site, _ in places)
        widths = sum(width_at(self.model, place) for place in places if not SITES[place[0]].has_keys)
        return widths + with_keys * self.cfg.n_heads * lengths

    def plain(
        self, prompts: Prompts, layers_kept: int, reads: Reads | None, unembedded: int = 1
    ) -> Iterator[Tensor]:
        """Batches for ordinary passes that hold the insides of ``layers_kept`` blocks at once.

        Args:
            unembedded: How many states of each scored token are unembedded.
        """
        lengths = prompts.lengths
        streams = lengths * self.item * self.width * self.cfg.n_layers
        memory = layers_kept * self._in_one_block(lengths) + streams
        if reads and not reads.summarise:
            memory += lengths * self.item * self._numbers(reads.places, lengths)
        # Every prompt is unembedded at each position where any prompt of its batch is scored.
        memory += lengths.clamp(max=int(prompts.scored.any(0).sum())) * self.output_bytes * unembedded
        limits = [(memory, self.budget), (lengths, 2 * self.chunk_rows)]
        return self.batches(prompts, limits)

    def _in_one_block(self, lengths: Tensor) -> Tensor:
        """The most bytes that an ordinary pass through a block holds [prompt]."""
        return lengths * self.token_bytes + 4 * self.item * self.cfg.n_heads * lengths**2

    def keeps_all_blocks(self, prompts: Prompts) -> bool:
        """Whether a backward pass fits if each block's insides are kept. It saves about half of them."""
        return bool(self.cfg.n_layers * self._in_one_block(prompts.lengths).sum() / 2 <= self.budget)

    def holding_outputs(self, prompts: Prompts, copies: int) -> list[Tensor]:
        """Runs of prompts of which that many copies of all outputs fit in half of the budget."""
        each = copies * prompts.most_scored * self.item * max(1, self.cfg.d_vocab)
        return list(torch.arange(len(prompts)).split(max(1, min(_MOST_HELD, int(self.budget / 2 / each)))))

    def decoding(self, prompts: Prompts) -> Iterator[Tensor]:
        """Batches that hold every layer's keys and values. Each new token reads all weights once a batch."""
        lengths, heads = prompts.lengths, self.cfg.n_key_value_heads or self.cfg.n_heads
        held = self.item * (2 * self.cfg.n_layers * heads * self.cfg.d_head + 2 * lengths)
        return self.batches(prompts, [(lengths * (self.token_bytes + held), self.budget)])

    def batches(
        self, prompts: Prompts, limits: list[tuple[Tensor, float]], group: Tensor | None = None
    ) -> Iterator[Tensor]:
        """Runs of similar length within one group, as even as the limits on their summed costs allow.

        The last group is cut so that every process has as many batches.
        """
        lengths = prompts.lengths
        group = torch.zeros_like(lengths) if group is None else group
        if self.rope_switch is not None:  # a long prompt would change the frequencies of its short neighbours
            group = 2 * group + ((prompts.positions * prompts.real).amax(1) >= self.rope_switch)
        limits = [*limits, (torch.ones_like(lengths), self.options.batch_size or len(lengths))]
        order = (group * (lengths.max() + 1) + lengths).argsort(stable=True)
        share = torch.stack([cost.double() / limit for cost, limit in limits]).amax(0)
        groups = order.split(group[order].unique_consecutive(return_counts=True)[1].tolist())
        made = 0
        for members in groups:
            is_last_group = members is groups[-1]
            costs = share[members].cumsum(0)
            while len(members):
                spent = costs[-len(members)] - share[members[0]]
                fitting = int(torch.searchsorted(costs[-len(members) :], spent + 1 + 1e-9, right=True))
                count = math.ceil(len(members) / max(1, fitting))
                if is_last_group:
                    count += -(made + count) % cluster.size()
                size = math.ceil(len(members) / count)
                yield members[:size]
                members = members[size:]
                made += 1


def _prefix_groups(prompts: Prompts, unsharable: Tensor) -> tuple[Tensor, Tensor]:
    """Group the prompts that agree up to their query, and mark the tokens that a group computes once.

    This only guides batching; what a batch really shares is checked exactly when it runs.
    """
    prefix = prompts.real & ((prompts.select("query") | unsharable).cumsum(1) == 0)
    if prompts.mask is not None:
        prefix &= ~(prompts.mask & ~prefix[:, None] & prefix[:, :, None]).any(2).any(1, keepdim=True)
    inputs = prompts.inputs.reshape(*prefix.shape, -1)
    weights = torch.rand(inputs.shape[1:], generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    _, group, size = (
        ((inputs * weights).sum(2) * prefix).sum(1).unique(return_inverse=True, return_counts=True)
    )
    grouped = size[group] >= 4
    return (group + 1) * grouped, prefix & grouped[:, None]
