"""The one sweep behind every analysis: prompts under many variants, each a list of edits."""

from __future__ import annotations

import copy
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypedDict, Unpack

import torch
from torch import Tensor

from interp_icl.engine.borrowing import (
    evaluating,
    faster_forwards,
    fused_forwards,
    has_foreign_hooks,
    replaced,
)
from interp_icl.engine.edits import Edit, Variant, standing_edits
from interp_icl.engine.fast import entry, run_fast
from interp_icl.engine.metrics import Metric, MetricLike, Scored, measure
from interp_icl.engine.placement import Batch, Editor, Reads
from interp_icl.engine.plain import run_plain
from interp_icl.engine.planning import Options, Planner
from interp_icl.engine.selfcheck import fast_path_problem, require_masks
from interp_icl.models.anatomy import PAIR_SITES, check_model, describe_model, weight_like
from interp_icl.models.memory import prepare_memory, release_memory
from interp_icl.progress import progress_bar
from interp_icl.prompts.core import Prompts, check_context


class RunOptions(TypedDict, total=False):
    """The keywords of ``Options``."""

    memory_gb: float
    batch_size: int | None
    fast: bool
    progress: bool


class Engine:
    """Runs one model for one analysis, and remembers how.

    Attributes:
        standing: The edits of the ``editing`` blocks that were open when it was made.
    """

    def __init__(self, model: Any, **options: Unpack[RunOptions]) -> None:
        check_model(model)
        if unknown := set(options) - set(RunOptions.__annotations__):
            raise TypeError(f"Unknown option {min(unknown)!r}.")
        self.model, self.options = model, Options(**options)
        self.planner = Planner(model, self.options)
        self.standing = standing_edits(model)
        self.modules = list(model.original_model.modules())
        self._paths: dict[str, None] = {}
        self._first_roles: Tensor | None = None

    def describe(self, prompts: Prompts) -> dict[str, Any]:
        """What a result records about the model, the prompts and the way they were run."""
        about = {
            "model": describe_model(self.model),
            "prompts": prompts.describe(),
            "path": "; ".join(self._paths),
        }
        return about | ({"edits": [str(edit) for edit in self.standing]} if self.standing else {})

    def sweep(self, prompts: Prompts, variants: Sequence[Variant], metric: MetricLike) -> Tensor:
        """The metric with no variant in row 0, and under each variant after it [1 + variant, prompt]."""
        return measure(lambda version, direct: self.score(version, variants, direct), prompts, metric)

    def score(self, prompts: Prompts, variants: Sequence[Variant], metric: Metric) -> Tensor:
        """As ``sweep``, for a metric that may give several numbers [1 + variant, prompt, ...]."""
        if metric.needs_intact and self.standing:  # intact means without the standing edits too
            combined = [[*self.standing, *variant] for variant in [[], *variants]]
            return self._run(prompts, [], combined, metric, None)[1:]
        return self._run(prompts, self.standing, variants, metric, None)

    def read(self, prompts: Prompts, reads: Reads) -> None:
        """Pass activations to ``reads.receive``, a batch at a time."""
        self._run(prompts, self.standing, [], None, reads)

    def run_once(self, prompts: Prompts, edits: Variant, metric: Metric | None, reads: Reads) -> Tensor:
        """Read under further edits, and give the metric of the same pass [1, prompt, ...]."""
        return self._run(prompts, [*self.standing, *edits], [], metric, reads)

    def quiet(self, *edits: Edit) -> Engine:
        """The same engine without a progress bar and with any further edits, for passes in a larger job."""
        other = copy.copy(self)
        other.options, other.standing = replace(self.options, progress=False), [*self.standing, *edits]
        return other

    @contextmanager
    def borrowed(self, prompts: Prompts, edits: Sequence[Edit]) -> Iterator[Callable[[float], None]]:
        """Check a job and ready the model for it. Yields a function that counts finished prompts."""
        self.check(prompts, edits)
        standing_edits(self.model, firing=True)
        prepare_memory()
        with progress_bar(len(prompts), self.options.progress) as bar, evaluating(self.modules):
            require_masks(self.model, prompts)
            yield lambda done: bar.update(min(done, len(prompts) - bar.n))

    def note_plain(self, reason: str) -> None:
        """Record that some of the work took no shortcut."""
        self._paths[f"plain, because {reason}"] = None

    def check(self, prompts: Prompts, edits: Sequence[Edit]) -> None:
        """Refuse prompts that do not suit the model, and edits that would not fire."""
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

    def _obstacle(self, prompts: Prompts, sites: set[str]) -> str | None:
        if not self.options.fast:
            return "fast=False was given"
        if has_foreign_hooks(self.modules):
            return "the model has hooks of the caller's"
        if not sites.isdisjoint(PAIR_SITES):
            return "attention scores or patterns are edited or read"
        return fast_path_problem(self.model, self.modules, prompts)

    def _run(
        self,
        prompts: Prompts,
        standing: Variant,
        variants: Sequence[Variant],
        metric: Metric | None,
        reads: Reads | None,
    ) -> Tensor:
        order = sorted(range(len(variants)), key=lambda index: entry(variants[index]))
        variants = [variants[index] for index in order]
        edits = [*standing, *(edit for variant in variants for edit in variant)]
        values, device, planner = torch.empty(0), weight_like(self.model).device, self.planner
        with self.borrowed(prompts, edits) as advance:
            sites = {edit.site for edit in edits if not edit.hides}
            sites |= {site for site, _ in (reads.places if reads else ())}
            obstacle = self._obstacle(prompts, sites)
            if reads and reads.attention and (obstacle or any(edit.hides for edit in edits)):
                reason = obstacle or "attention scores are edited"
                raise ValueError(f"This analysis takes attention apart, which is not possible: {reason}.")
            if obstacle is None:
                self._paths["fast"] = None
                forwards = fused_forwards(self.modules)
                jobs = planner.fast(prompts, standing, variants, reads)
            else:
                self.note_plain(obstacle)
                forwards = faster_forwards(self.modules)
                jobs = ((ids, range(len(variants))) for ids in planner.plain(prompts, 1, reads))
            released = time.monotonic()
            for ids, part in jobs:
                batch = Batch(prompts, ids)
                editor = Editor(self.model, batch, standing, variants[part.start : part.stop], reads)
                share = len(ids) * (len(part) / len(variants) if variants else 1)

                def step(fraction: float, share: float = share) -> None:
                    advance(fraction * share)

                sizes = {"chunk_rows": planner.chunk_rows, "output_rows": planner.output_rows}
                run = (
                    run_plain(editor, step)
                    if obstacle
                    else run_fast(editor, step, **sizes, score=bool(metric))
                )
                scored = Scored(batch, device)
                with replaced(forwards):
                    for indices, outputs in run:
                        if metric is None:
                            continue
                        if indices == [-1]:
                            scored.intact = outputs
                        found = metric.compute(outputs, scored).cpu()
                        if not values.numel():
                            values = found.new_empty(1 + len(variants), len(prompts), *found.shape[2:])
                        rows = [0 if index < 0 else 1 + order[part.start + index] for index in indices]
                        values[torch.tensor(rows)[:, None], ids] = found
                editor.finish()
                if time.monotonic() - released > 1:  # it costs a few percent of a second to get it again
                    release_memory()
                    released = time.monotonic()
        if values.isnan().any():
            raise ValueError(
                "The metric is NaN for some prompts. The model may overflow in its dtype, "
                "or an edit may leave a token with nothing to attend to."
            )
        return values
