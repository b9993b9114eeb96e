"""The runner behind every analysis: borrow the model, plan, do the pieces, share them, keep the progress."""

from __future__ import annotations

import copy
import functools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Unpack

import torch
from torch import Tensor

from interp_icl import cluster
from interp_icl.checks import check_result_size
from interp_icl.engine.batches import Batch, Reads
from interp_icl.engine.binding import bound
from interp_icl.engine.borrowing import evaluating, has_foreign_hooks
from interp_icl.engine.branching import as_tree, by_version
from interp_icl.engine.calls import RunOptions, present_call
from interp_icl.engine.edits import Edit, Variant, fitted, standing_edits
from interp_icl.engine.fast.selfcheck import fast_path_problem, honours_masks, require_masks
from interp_icl.engine.jobs.dispatch import Piece, Task, dispatch
from interp_icl.engine.jobs.identity import has_function, job_key, program_key
from interp_icl.engine.jobs.planning import Options, Planner
from interp_icl.engine.metrics import Metric
from interp_icl.engine.passes import Passes
from interp_icl.engine.plans import Pass, Plan
from interp_icl.engine.readouts import Readout
from interp_icl.engine.sites import SITES, Place, width_at
from interp_icl.engine.sources import Reader, Recording
from interp_icl.models.anatomy import describe_model, require_bridge, rope_switch, weight_like
from interp_icl.models.memory import prepare_memory
from interp_icl.prompts.core import Prompts, check_context, require_prompts


class Engine:
    """Runs one model for one analysis, and remembers how.

    Attributes:
        standing: The edits of the ``editing`` blocks that were open when it was made.
    """

    def __init__(self, model: Any, **options: Unpack[RunOptions]) -> None:
        require_bridge(model)
        self.model = model
        self.options = Options(**options)
        self.planner = Planner(model, self.options)
        self.modules = list(model.original_model.modules())
        self._call = present_call()
        self._paths: dict[str, None] = {}
        self._runs_references = False
        self.standing: Variant = []
        self._standing_names = [str(edit) for block in standing_edits(model) for edit in block]
        for block in standing_edits(model):  # a block's reference prompts run under the outer blocks only
            self.standing = [*self.standing, *self.bound(None, [block])[0]]

    def describe(self, prompts: Prompts) -> dict[str, Any]:
        """What a result records about the model, the prompts and the way they were run."""
        about: dict[str, Any] = {
            "model": describe_model(self.model),
            "prompts": prompts.describe(),
            "path": "; ".join(self._paths),
        }
        if cluster.size() > 1:
            about["processes"] = cluster.size()
        if self._standing_names:
            about["edits"] = self._standing_names
        return about

    def sweep(self, prompts: Prompts, variants: Sequence[Variant], metric: Metric) -> Tensor:
        """The metric with no variant in row 0, and under each variant after it [1 + variant, prompt]."""
        values: Tensor = self.follow(metric.plan(prompts), prompts, variants)
        return values

    def score_versions(self, versions: Sequence[Prompts], metric: Metric) -> Tensor:
        """The metric [version, prompt] of versions that start alike. Give the longest last."""
        plan = Plan.all_of([metric.plan(version) for version in reversed(versions)])
        return torch.cat(self.follow(plan, versions[-1])[::-1])

    def follow(self, plan: Plan, prompts: Prompts, variants: Sequence[Variant] = ()) -> Any:
        """The value of a plan, whose passes run versions of the prompts that the variants are for."""
        variants = self.bound(prompts, variants)
        merged = self.merged(plan, prompts, [edit for variant in variants for edit in variant])
        values = [self.score(version, fitted(variants, prompts, version), of) for version, of in merged]
        return plan.value_of_merged(values)

    def merged(self, plan: Plan, prompts: Prompts, edits: Sequence[Edit] = ()) -> list[Pass]:
        """The fewest passes that give the values of a plan's, side by side."""
        passes = by_version(plan.passes)
        if len(passes) == 1:
            return passes
        edits = [*self.standing, *edits]
        longest = max((step.prompts for step in passes), key=lambda version: int(version.lengths.max()))
        self.check(prompts, edits)
        is_ordinary = self.obstacle(longest, [], None) is None and rope_switch(self.model) is None
        can_branch = is_ordinary and not any(SITES[edit.site].has_keys and not edit.hides for edit in edits)
        tree = as_tree(passes, edits) if can_branch and honours_masks(self.model) else None
        return passes if tree is None else [tree]

    def score(self, prompts: Prompts, variants: Sequence[Variant], readout: Readout) -> Tensor:
        """As ``sweep``, for a readout, which may give several numbers [1 + variant, prompt, ...]."""
        variants = self.bound(prompts, variants)
        if readout.needs_intact and self.standing:  # intact means without the standing edits too
            combined = [[*self.standing, *variant] for variant in [[], *variants]]
            return self._pass(prompts, [], combined, readout, None)[1:]
        return self._pass(prompts, self.standing, variants, readout, None)

    def read(self, prompts: Prompts, reads: Reads, *, journal: bool = False) -> None:
        """Pass activations to ``reads.receive``, a batch at a time."""
        self._pass(prompts, self.standing, [], None, reads, journal)

    def record(self, prompts: Prompts, places: Sequence[Place], wanted: Tensor) -> list[Tensor]:
        """For each place, [wanted token, head, width] from one pass."""
        check_result_size(int(wanted.sum()) * sum(width_at(self.model, place) for place in places))
        recording = Recording(wanted)
        self.read(prompts, Reads(places, wanted, recording.store))
        return [recording.tables[place] for place in places]

    def score_and_read(self, prompts: Prompts, readout: Readout, reads: Reads) -> Tensor:
        """As ``read``, and give a readout of the same pass [prompt, ...]."""
        return self._pass(prompts, self.standing, [], readout, reads)[0]

    def quiet(self, *edits: Edit) -> Engine:
        """The same engine without a progress bar and with any further edits, for passes in a larger job."""
        other = copy.copy(self)
        other.options = replace(self.options, progress=False)
        other.standing = [*self.standing, *edits]
        return other

    def bound(self, prompts: Prompts | None, variants: Sequence[Variant]) -> Sequence[Variant]:
        """The variants, ready to run on these prompts or on any. A ``Mean`` is computed now."""
        edits = [edit for variant in variants for edit in variant]
        if not any(edit.needs_source for edit in edits):
            return variants
        if prompts is not None:
            self.check(prompts, edits)
        runner = self.quiet()
        runner._runs_references = True
        return bound(self.model, Reader(runner.read, self.standing), variants, prompts, self._call.means)

    def run(
        self,
        prompts: Prompts,
        pieces: Iterable[Piece],
        task: Task,
        about: Any,
        *,
        metric: str | None = "",
        reads: Reads | None = None,
        journal: bool = False,
    ) -> Tensor:
        """Borrow the model, and do the pieces of a job in all processes. Gives its values [row, prompt, ...].

        Args:
            about: With the prompts, tells this job from others.
            metric: The identity of what is measured; None for a function of the caller's.
            journal: Whether to keep the job's progress inside ``resumable``, if it can be told from others.
        """
        with self._borrowed(prompts, []):
            pieces = list(pieces)
            is_hooked = has_foreign_hooks(self.modules)
            calls_function = metric is None or has_function((self.standing, about))

            @functools.cache
            def key() -> str:
                if is_hooked:  # only asked for when work is shared
                    raise ValueError(
                        "Hooks of yours would see only some of the prompts in each process. Use icl.editing "
                        "in their place, or let each process do all of the work inside 'with icl.alone():'."
                    )
                # A function of the caller's can be known only by what it gives.
                trial = Piece(pieces[0].ids[:1], pieces[0].rows)
                gives = task(trial, lambda _: None) if calls_function else None
                read = reads and (reads.places, reads.positions, reads.about, reads.heads)
                return self.key(prompts, about, metric, gives, read)

            def receive(ids: Tensor, kept: dict[Place, Tensor]) -> None:
                assert reads is not None
                device = weight_like(self.model).device
                reads.receive(Batch(prompts, ids), {place: rows.to(device) for place, rows in kept.items()})

            journal = journal and not (is_hooked or calls_function)
            return dispatch(
                pieces, task, len(prompts), key, receive, journal=journal, progress=self.options.progress
            )

    @contextmanager
    def _borrowed(self, prompts: Prompts, edits: Sequence[Edit]) -> Iterator[None]:
        """Check a job and ready the model for it."""
        self.check(prompts, edits)
        standing_edits(self.model, firing=True)
        prepare_memory()
        with evaluating(self.modules):
            require_masks(self.model, prompts)
            yield

    def require_same(self, *about: Any) -> None:
        """For work that is shared outside ``run``: refuse processes that were given different jobs."""
        cluster.require_same(lambda: self.key(*about))

    def key(self, *about: Any) -> str:
        """Equal only for the same model, standing edits and ``about``."""
        return job_key(self._call.weights_key(self.model), program_key(self.model), self.standing, about)

    def note_plain(self, reason: str) -> None:
        """Record that some of the work took no shortcut."""
        self._paths[f"plain, because {reason}"] = None

    def check(self, prompts: Prompts, edits: Sequence[Edit]) -> None:
        """Refuse prompts that do not suit the model, and edits that would not fire."""
        require_prompts("prompts", prompts)
        prompts.origin.check(self.model, prompts)
        check_context(int(prompts.positions[prompts.real].max()) + 1, self.model.cfg.n_ctx)
        first_roles = self._call.first_roles.get(self.model)
        if first_roles is None and not self._runs_references:
            self._call.first_roles[self.model] = prompts.roles
            edits = [*self.standing, *edits]
        else:  # a control or a subset may lack the tokens that a standing edit found in the given prompts
            edits = [edit for edit in edits if edit not in self.standing]
            is_masked = any(edit.has_mask for edit in self.standing)
            if is_masked and (first_roles is None or not torch.equal(prompts.roles, first_roles)):
                raise ValueError(
                    "This analysis also runs prompts other than the given ones, which an edit's position "
                    "mask does not fit. Give the edit's positions as a role, or by another name."
                )
        selecting = {
            where: edit for edit in edits for where in (edit.positions, edit.keys) if where is not None
        }
        for where, edit in selecting.items():
            if not prompts.select(where).any():
                raise ValueError(f"The edit '{edit}' would never fire: these prompts have no such positions.")
        for edit in edits:
            edit.check(self.model)

    def obstacle(self, prompts: Prompts, edits: Sequence[Edit], reads: Reads | None) -> str | None:
        """Check a job, and say why the fast path cannot do it, or None. Results record that."""
        read_sites = {site for site, _ in reads.places} if reads else set()
        takes_apart = reads is not None and reads.takes_attention_apart
        can_mask = not takes_apart and "pattern" not in read_sites
        with self._borrowed(prompts, edits):
            if not self.options.fast:
                reason: str | None = "fast=False was given"
            elif has_foreign_hooks(self.modules):
                reason = "the model has hooks of the caller's"
            elif any(SITES[edit.site].has_keys and not (can_mask and edit.hides) for edit in edits):
                reason = "attention scores or patterns are edited"
            elif "scores" in read_sites:
                reason = "attention scores are read"
            else:
                reason = fast_path_problem(self.model, self.modules, prompts)
        if reason and takes_apart:
            raise ValueError(f"This analysis takes attention apart, which is not possible: {reason}.")
        self._paths[f"plain, because {reason}" if reason else "fast"] = None
        return reason

    def _pass(
        self,
        prompts: Prompts,
        standing: Variant,
        variants: Sequence[Variant],
        readout: Readout | None,
        reads: Reads | None,
        journal: bool = False,
    ) -> Tensor:
        check_result_size(len(variants) * len(prompts))
        edits = [*standing, *(edit for variant in variants for edit in variant)]
        is_fast = self.obstacle(prompts, edits, reads) is None
        passes = Passes(
            self.model, self.modules, self.planner, prompts, standing, variants, readout, reads, is_fast
        )
        return self.run(
            prompts,
            passes.pieces(),
            passes.do,
            (standing, variants),
            metric=readout.identity if readout else "",
            reads=reads,
            journal=journal or bool(variants),
        )
