"""The pieces of a sweep, and the forward passes that do one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import nn

from interp_icl import cluster
from interp_icl.engine.batches import Batch, Reads
from interp_icl.engine.borrowing import Forwards, faster_forwards, fused_forwards, replaced
from interp_icl.engine.edits import Variant
from interp_icl.engine.fast.layers import run_fast, running_order
from interp_icl.engine.finite import require_finite
from interp_icl.engine.jobs.dispatch import Found, Piece
from interp_icl.engine.jobs.planning import Planner
from interp_icl.engine.placement import Editor
from interp_icl.engine.plain import run_plain
from interp_icl.engine.readouts import Readout, Scored
from interp_icl.models.anatomy import weight_like
from interp_icl.prompts.core import Prompts

_PLAIN_VARIANTS = 64  # in one piece, so that a stopped sweep loses little


@dataclass(frozen=True)
class Passes:
    """Prompts under variants. Row 0 of the values is for no variant, and every piece gives it."""

    model: Any
    modules: list[nn.Module]
    planner: Planner
    prompts: Prompts
    standing: Variant
    variants: Sequence[Variant]
    readout: Readout | None
    reads: Reads | None
    is_fast: bool

    def pieces(self) -> list[Piece]:
        order = running_order(self.variants)
        if self.is_fast:
            ordered = [self.variants[index] for index in order]
            parts = list(self.planner.fast(self.prompts, self.standing, ordered, self.reads))
        else:
            starts = range(0, len(order) or 1, _PLAIN_VARIANTS)
            batches = self.planner.plain(self.prompts, 1, self.reads)
            parts = [(ids, range(start, start + _PLAIN_VARIANTS)) for ids in batches for start in starts]
        if cluster.size() > 1:  # the processes do a round of pieces at a time, so those should cost alike
            parts.sort(key=lambda part: part[1].start)
        rows = [index + 1 for index in order]
        return [Piece(ids, torch.tensor([0, *rows[some.start : some.stop]])) for ids, some in parts]

    @cached_property
    def _forwards(self) -> Forwards:
        if not self.is_fast:
            return faster_forwards(self.modules)
        edited = [edit.place for variant in (self.standing, *self.variants) for edit in variant]
        return fused_forwards(self.modules, [*edited, *(self.reads.places if self.reads else ())])

    def do(self, piece: Piece, advance: Callable[[float], None]) -> Found:
        batch = Batch(self.prompts, piece.ids)
        variants = [self.variants[row - 1] for row in piece.rows[1:].tolist()]
        editor = Editor(self.model, batch, self.standing, variants, self.reads)
        scored = Scored(batch, weight_like(self.model).device)
        if self.is_fast:
            sizes = {"chunk_rows": self.planner.chunk_rows, "output_rows": self.planner.output_rows}
            run = run_fast(editor, advance, **sizes, score=self.readout is not None)
        else:
            run = run_plain(editor, advance)
        parts = [] if self.readout else [torch.zeros(1, len(piece.ids))]
        with replaced(self._forwards):
            for indices, outputs in run:
                if indices == [-1]:
                    scored.intact = outputs
                if self.readout:
                    parts.append(self.readout.compute(outputs, scored))
        values = torch.cat(parts).cpu()  # once, since a GPU must be waited for
        if self.readout and not self.readout.is_padded:
            require_finite(values, "The metric's values")
        return Found(values, editor.finish())
