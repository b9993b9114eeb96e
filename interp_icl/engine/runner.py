"""The one sweep behind every analysis: prompts under many variants, each a list of edits."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Unpack

import torch
from torch import Tensor

from interp_icl import cluster
from interp_icl.checks import check_result_size
from interp_icl.engine.borrowing import (
    evaluating,
    faster_forwards,
    fused_forwards,
    has_foreign_hooks,
    replaced,
)
from interp_icl.engine.calls import RunOptions
from interp_icl.engine.edits import Edit, Variant, fitted, standing_edits
from interp_icl.engine.fast.layers import run_fast, running_order
from interp_icl.engine.fast.selfcheck import fast_path_problem, require_masks
from interp_icl.engine.finite import require_finite
from interp_icl.engine.jobs.dispatch import Found, Piece, Work, dispatch
from interp_icl.engine.jobs.identity import job_key, program_key, weights_key
from interp_icl.engine.jobs.planning import Options, Planner
from interp_icl.engine.metrics import Metric
from interp_icl.engine.placement import Batch, Editor, Reads
from interp_icl.engine.plain import run_plain
from interp_icl.engine.readouts import Readout, Scored
from interp_icl.engine.sites import SITES, Place
from interp_icl.models.anatomy import describe_model, require_bridge, weight_like
from interp_icl.models.memory import prepare_memory
from interp_icl.prompts.core import Prompts, check_context, require_prompts

_PLAIN_VARIANTS = 64  # in one piece, so that a stopped sweep loses little


class Engine:
    """Runs one model for one analysis, and remembers how.

    Attributes:
        standing: The edits of the ``editing`` blocks that were open when it was made.
    """

    def __init__(self, model: Any, **options: Unpack[RunOptions]) -> None:
        require_bridge(model)
        if unknown := set(options) - set(RunOptions.__annotations__):
            raise TypeError(f"Unknown option {min(unknown)!r}.")
        self.model, self.options = model, Options(**options)
        self.planner = Planner(model, self.options)
        self.standing = standing_edits(model)
        self.modules = list(model.original_model.modules())
        self._paths: dict[str, None] = {}
        self._first_roles: Tensor | None = None
        self.weights_key = functools.cache(functools.partial(weights_key, model))

    def describe(self, prompts: Prompts) -> dict[str, Any]:
        """What a result records about the model, the prompts and the way they were run."""
        about: dict[str, Any] = {
            "model": describe_model(self.model),
            "prompts": prompts.describe(),
            "path": "; ".join(self._paths),
        }
        if cluster.size() > 1:
            about["processes"] = cluster.size()
        return about | ({"edits": [str(edit) for edit in self.standing]} if self.standing else {})

    def sweep(self, prompts: Prompts, variants: Sequence[Variant], metric: Metric) -> Tensor:
        """The metric with no variant in row 0, and under each variant after it [1 + variant, prompt]."""

        def run(version: Prompts, readout: Readout) -> Tensor:
            return self.score(version, fitted(variants, prompts, version), readout)

        return metric.measure(run, prompts)

    def score(self, prompts: Prompts, variants: Sequence[Variant], readout: Readout) -> Tensor:
        """As ``sweep``, for a readout, which may give several numbers [1 + variant, prompt, ...]."""
        if readout.needs_intact and self.standing:  # intact means without the standing edits too
            combined = [[*self.standing, *variant] for variant in [[], *variants]]
            return self._run(prompts, [], combined, readout, None)[1:]
        return self._run(prompts, self.standing, variants, readout, None)

    def read(self, prompts: Prompts, reads: Reads) -> None:
        """Pass activations to ``reads.receive``, a batch at a time."""
        self._run(prompts, self.standing, [], None, reads)

    def score_and_read(self, prompts: Prompts, readout: Readout, reads: Reads) -> Tensor:
        """As ``read``, and give a readout of the same pass [prompt, ...]."""
        return self._run(prompts, self.standing, [], readout, reads)[0]

    def quiet(self, *edits: Edit) -> Engine:
        """The same engine without a progress bar and with any further edits, for passes in a larger job."""
        other = copy.copy(self)
        other.options, other.standing = replace(self.options, progress=False), [*self.standing, *edits]
        return other

    @contextmanager
    def borrowed(self, prompts: Prompts, edits: Sequence[Edit]) -> Iterator[None]:
        """Check a job and ready the model for it."""
        self.check(prompts, edits)
        standing_edits(self.model, firing=True)
        prepare_memory()
        with evaluating(self.modules):
            require_masks(self.model, prompts)
            yield

    def dispatch(
        self,
        prompts: Prompts,
        pieces: Iterable[Piece],
        work: Work,
        about: Any,
        *,
        metric: str | None = "",
        reads: Reads | None = None,
        journal: bool = False,
    ) -> Tensor:
        """The values [row, prompt, ...] of ``work``, which ``about`` tells from other work.

        Args:
            metric: The identity of what is measured; None for a function of the caller's.
        """
        pieces, hooks, shared = list(pieces), has_foreign_hooks(self.modules), cluster.size() > 1
        device, read = (
            weight_like(self.model).device,
            reads and (reads.places, reads.positions, reads.about, reads.heads),
        )

        @functools.cache
        def key() -> str:
            if hooks:  # only asked for when work is shared
                raise ValueError(
                    "Hooks of yours would see only some of the prompts in each process. Use icl.editing in "
                    "their place, or let each process do all of the work inside 'with icl.alone():'."
                )
            # A function of the caller's can be known only by what it gives.
            trial = Piece(pieces[0].ids[:1], pieces[0].rows)
            gives = work(trial, lambda _: None).values if metric is None else None
            model = self.weights_key(), program_key(self.model)
            return job_key(model, prompts, self.standing, about, metric, gives, read)

        def receive(ids: Tensor, kept: dict[Place, Tensor]) -> None:
            assert reads is not None
            reads.receive(
                Batch(prompts, ids), {p: own.to(device) for p, own in kept.items()} if shared else kept
            )

        journal = journal and not hooks and metric is not None
        return dispatch(
            pieces, work, len(prompts), key, receive, journal=journal, progress=self.options.progress
        )

    def note_plain(self, reason: str) -> None:
        """Record that some of the work took no shortcut."""
        self._paths[f"plain, because {reason}"] = None

    def check(self, prompts: Prompts, edits: Sequence[Edit]) -> None:
        """Refuse prompts that do not suit the model, and edits that would not fire."""
        require_prompts("prompts", prompts)
        prompts.origin.check(self.model, prompts)
        check_context(int(prompts.positions[prompts.real].max()) + 1, self.model.cfg.n_ctx)
        if self._first_roles is None:
            self._first_roles, edits = prompts.roles, [*self.standing, *edits]
        else:  # a control or a subset may lack the tokens that a standing edit found in the given prompts
            edits = [edit for edit in edits if edit not in self.standing]
            masked = any(isinstance(w, Tensor) for e in self.standing for w in (e.positions, e.keys))
            if masked and not torch.equal(prompts.roles, self._first_roles):
                raise ValueError(
                    "This analysis also runs prompts other than the given ones, which an edit's position "
                    "mask does not fit. Give the edit's positions as a role."
                )
        selecting = {id(where): (where, edit) for edit in edits for where in (edit.positions, edit.keys)}
        for where, edit in selecting.values():
            if where is not None and not prompts.select(where).any():
                raise ValueError(f"The edit '{edit}' would never fire: these prompts have no such positions.")
        for edit in edits:
            edit.check(self.model)

    def obstacle(self, prompts: Prompts, edits: Sequence[Edit], reads: Reads | None) -> str | None:
        """Why the fast path cannot do a job, or None. Results record it."""
        read = {site for site, _ in reads.places} if reads else set()
        apart = reads is not None and reads.takes_attention_apart
        if not self.options.fast:
            reason: str | None = "fast=False was given"
        elif has_foreign_hooks(self.modules):
            reason = "the model has hooks of the caller's"
        elif any(SITES[e.site].has_keys and (apart or "pattern" in read or not e.hides) for e in edits):
            reason = "attention scores or patterns are edited"
        elif "scores" in read:
            reason = "attention scores are read"
        else:
            reason = fast_path_problem(self.model, self.modules, prompts)
        if reason and apart:
            raise ValueError(f"This analysis takes attention apart, which is not possible: {reason}.")
        self._paths[f"plain, because {reason}" if reason else "fast"] = None
        return reason

    def _run(
        self,
        prompts: Prompts,
        standing: Variant,
        variants: Sequence[Variant],
        readout: Readout | None,
        reads: Reads | None,
    ) -> Tensor:
        check_result_size(len(variants) * len(prompts))
        order, planner, device = running_order(variants), self.planner, weight_like(self.model).device
        edits = [*standing, *(edit for variant in variants for edit in variant)]

        def work(piece: Piece, advance: Callable[[float], None]) -> Found:
            batch, own = Batch(prompts, piece.ids), [variants[row - 1] for row in piece.rows[1:].tolist()]
            editor, scored = Editor(self.model, batch, standing, own, reads), Scored(batch, device)
            sizes = {"chunk_rows": planner.chunk_rows, "output_rows": planner.output_rows}
            run = (
                run_plain(editor, advance)
                if plain
                else run_fast(editor, advance, **sizes, score=bool(readout))
            )
            found = [] if readout else [torch.zeros(1, len(piece.ids))]
            with replaced(forwards):
                for indices, outputs in run:
                    if indices == [-1]:
                        scored.intact = outputs
                    if readout:
                        found.append(readout.compute(outputs, scored))
            values = torch.cat(found).cpu()  # once, since a GPU must be waited for
            require_finite(values, "The metric's values")
            return Found(values, editor.finish())

        with self.borrowed(prompts, edits):
            plain = self.obstacle(prompts, edits, reads)
            forwards = (faster_forwards if plain else fused_forwards)(self.modules)
            if plain:
                parts = [range(i, i + _PLAIN_VARIANTS) for i in range(0, len(order) or 1, _PLAIN_VARIANTS)]
                jobs = [(ids, part) for ids in planner.plain(prompts, 1, reads) for part in parts]
            else:
                jobs = list(planner.fast(prompts, standing, [variants[i] for i in order], reads))
            # The processes do a round of pieces at a time, so those of one round should cost alike.
            jobs.sort(key=lambda job: job[1].start * (cluster.size() > 1))
            rows = torch.tensor([-1, *order]) + 1
            pieces = [Piece(ids, torch.cat([rows[:1], rows[1:][p.start : p.stop]])) for ids, p in jobs]
            about, name = (standing, variants), readout.identity if readout else ""
            return self.dispatch(prompts, pieces, work, about, metric=name, reads=reads, journal=bool(order))
