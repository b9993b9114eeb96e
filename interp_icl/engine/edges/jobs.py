"""Score edges and run circuits on many pairs, as jobs of the engine."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any, NamedTuple, Unpack

import torch
from torch import Tensor

from interp_icl import cluster
from interp_icl.checks import check_limit
from interp_icl.engine import readouts
from interp_icl.engine.borrowing import evaluating, fused_forwards, has_foreign_hooks, replaced
from interp_icl.engine.calls import RunOptions
from interp_icl.engine.edges.network import Network
from interp_icl.engine.edges.pairs import PairBatch, Pairs
from interp_icl.engine.edges.running import Circuit, Run
from interp_icl.engine.edges.scoring import token_scores, writers_changes
from interp_icl.engine.finite import require_finite
from interp_icl.engine.gradients import require_smooth, weighted_passes
from interp_icl.engine.jobs.dispatch import Found, Piece
from interp_icl.engine.metrics import KL, Metric
from interp_icl.engine.plain import scored_logits
from interp_icl.engine.readouts import Readout
from interp_icl.engine.runner import Engine
from interp_icl.models.agreement import TOLERANCE, distance
from interp_icl.models.anatomy import UnsupportedError, weight_like
from interp_icl.progress import progress_bar
from interp_icl.prompts.core import Prompts
from interp_icl.results.statistics import ratio_terms

MAX_EDGES = 3_000_000
MAX_GROUPS = 32
_ROWS = 320  # live tokens in a batch: enough for fast products, and few enough for the cache


class Estimates(NamedTuple):
    """Each edge's effect as independent terms whose mean it is [edge, group], and by role [role, edge]."""

    terms: Tensor
    by_role: Tensor


class Runs(NamedTuple):
    """Some runs of the graph: what gives their final streams on a batch, and what tells them from others."""

    finals: Callable[[PairBatch], Iterator[Tensor]]
    number: int
    about: Any


def distance_from_intact(prompts: Prompts) -> Readout:
    """What a circuit should keep small."""
    return readouts.SQUARED_DISTANCE if prompts.output == "number" else readouts.KL


def distance_name(prompts: Prompts) -> str:
    return "squared distance" if prompts.output == "number" else "KL"


class EdgeEngine:
    """Runs one model as a graph, after testing on one pair that the graph is that model."""

    def __init__(self, model: Any, pairs: Pairs, **options: Unpack[RunOptions]) -> None:
        self.engine = engine = Engine(model, **options)
        if engine.standing or has_foreign_hooks(engine.modules):
            raise ValueError(
                "Circuits are run on the model as it is, not under hooks or edits, be they from icl.editing "
                "or from its training."
            )
        for prompts in (pairs.prompts, pairs.reference):
            engine.check(prompts, [])
        with self.ready():
            self.network = Network(model)
            self.graph = self.network.graph
            check_limit("edges", len(self.graph), MAX_EDGES, "Use a smaller model, or patch_paths.")
            self._require_faithful(pairs[pairs.prompts.lengths.argmax()[None]])

    @contextmanager
    def ready(self) -> Iterator[None]:
        with evaluating(self.engine.modules), replaced(fused_forwards(self.engine.modules)):
            yield

    def _require_faithful(self, pair: Pairs) -> None:
        model, name = self.engine.model, self.engine.model.cfg.architecture
        expected = [scored_logits(model, side) for side in (pair.reference, pair.prompts)]
        require_finite(torch.cat(expected), "The model's outputs")
        try:
            batch = PairBatch(self.network, pair, torch.tensor([0]))
            finals = [
                Run(batch, self.circuit(torch.full((1, len(self.graph)), on))).final for on in (0.0, 1.0)
            ]
        except (RuntimeError, TypeError, ValueError, AttributeError) as error:
            raise UnsupportedError(
                f"{name} cannot be run as a graph of edges ({error}). Use patch_paths."
            ) from error
        gap = max(
            distance(self.network.outputs(final).whole[0], logits)
            for final, logits in zip(finals, expected, strict=True)
        )
        if not gap <= TOLERANCE[weight_like(model).dtype]:
            raise UnsupportedError(
                f"Run as a graph of edges, {name} differs from its own forward pass by {gap:.1e} (relative), "
                "so its circuits would be wrong. Use patch_paths."
            )

    def circuit(self, weights: Tensor) -> Circuit:
        """From a weight for each edge [role or 1, edge]."""
        return Circuit.of(self.graph, weights, weight_like(self.engine.model))

    def reference_bytes(self, pairs: Pairs) -> Tensor:
        """What a ``PairBatch`` keeps [prompt]."""
        planner = self.engine.planner
        states = (pairs.live.sum(1) + 2 * pairs.prompts.lengths) * planner.width * len(self.graph.heads)
        return planner.item * states + pairs.prompts.scored.sum(1) * planner.output_bytes // 4

    def batches(self, pairs: Pairs) -> list[Tensor]:
        """A backward pass holds about half of each block's insides, and a run every writer's change."""
        planner, lengths = self.engine.planner, pairs.prompts.lengths
        insides = len(self.graph.heads) * planner.token_bytes // 2
        changes = len(self.graph.writers) * planner.width * planner.item
        memory = (
            lengths * insides
            + pairs.live.sum(1) * changes
            + pairs.prompts.scored.sum(1) * planner.output_bytes
        )
        on_cpu = [(pairs.live.sum(1), _ROWS)] if weight_like(self.engine.model).is_cpu else []
        return list(
            planner.batches(pairs.prompts, [(memory + self.reference_bytes(pairs), planner.budget), *on_cpu])
        )

    def estimates(self, pairs: Pairs, metric: Metric, steps: int) -> Estimates:
        """EAP-IG. Prompts are summed in a few groups of queries, so that memory does not grow with them."""
        if metric.identity != KL.identity:  # its gradient is zero only at the intact run, which is no step
            require_smooth(metric)
        passes = weighted_passes(self.engine, pairs.prompts, metric)
        group = pairs.prompts.queries.unique(return_inverse=True)[1] % MAX_GROUPS
        counts = group.bincount()
        sums = torch.zeros(len(counts) + len(pairs.roles), len(self.graph), dtype=torch.float64)
        versions = [(pairs.answered_as(version), readout, factors) for version, readout, factors in passes]
        parts = [(*version, ids) for version in versions for ids in self.batches(version[0])]

        def summed(part: tuple[Pairs, Readout, Tensor, Tensor]) -> Tensor:
            version, readout, factors, ids = part
            batch = PairBatch(self.network, version, ids)
            kinds = torch.stack(
                [group[ids][batch.rows.tokens // batch.batch.width], len(counts) + batch.role]
            )
            members = torch.zeros(len(sums), len(batch.role)).scatter_(0, kinds, 1).to(batch.change)
            by_node = token_scores(batch, readout, factors[ids], steps)
            return torch.cat([members[:, rows] @ scores for rows, scores in by_node], 1).cpu()

        self.engine.require_same(pairs.prompts, pairs.reference, steps)
        with self.ready(), progress_bar(len(parts), self.engine.options.progress) as bar:
            for _, of_part in cluster.spread(parts, summed):
                sums = sums + of_part
                bar.update()
        require_finite(sums, "The gradients")
        terms = ratio_terms(sums[: len(counts)].T, counts.double())
        dtype = weight_like(self.engine.model).dtype
        return Estimates(terms.to(dtype), (sums[len(counts) :] / len(pairs)).to(dtype))

    def runs(self, masks: Sequence[Tensor]) -> Runs:
        """Of circuits that are each a mask [role or 1, edge]."""

        def finals(batch: PairBatch) -> Iterator[Tensor]:
            for mask in masks:
                yield batch.intact_final if mask.all() else Run(batch, self.circuit(mask)).final

        return Runs(finals, len(masks), masks)

    def direct_effects(self, pair: Pairs, writers: Tensor) -> Tensor:
        """What each writer's change adds to the outputs at one pair's first scored token [writer, output]."""
        with self.ready():
            batch = PairBatch(self.network, pair, torch.tensor([0]))
            changes = writers_changes(batch)[batch.rows.scored][0, writers]
            intact = batch.intact_final[:1]
            outputs = self.network.outputs(torch.cat([intact, intact - changes])).whole[0]
        return (outputs[0] - outputs[1:]).cpu()

    def cuts(self, mask: Tensor, places: Tensor) -> Runs:
        """Of a circuit, and then of it without each edge at these ``places`` in the flattened mask."""
        roles, edges = places // len(self.graph), places % len(self.graph)
        cut = torch.column_stack([roles, self.graph.ends[edges]]).tolist()

        def finals(batch: PairBatch) -> Iterator[Tensor]:
            run = Run(batch, self.circuit(mask))
            yield run.final
            yield from (run.without(*edge) for edge in cut)

        return Runs(finals, 1 + len(cut), (mask, places))

    def measure(self, pairs: Pairs, metric: Metric, runs: Runs) -> tuple[Tensor, Tensor]:
        """The metric and the distance from the intact model, each [run, prompt]."""
        if (readout := metric.readout(pairs.prompts)) is None:
            return self.scores(pairs, metric, runs), self.distances(pairs, runs)
        scores, distances = self._read(pairs, [readout, distance_from_intact(pairs.prompts)], runs)
        return scores, distances

    def distances(self, pairs: Pairs, runs: Runs) -> Tensor:
        return self._read(pairs, [distance_from_intact(pairs.prompts)], runs)[0]

    def scores(self, pairs: Pairs, metric: Metric, runs: Runs) -> Tensor:
        def run(version: Prompts, readout: Readout) -> Tensor:
            return self._read(pairs.answered_as(version), [readout], runs)[0]

        return metric.measure(run, pairs.prompts)

    def _read(self, pairs: Pairs, wanted: Sequence[Readout], runs: Runs) -> Sequence[Tensor]:
        readout = readouts.together(wanted)
        rows_at_once = self.engine.planner.output_rows // 2

        def read(piece: Piece, advance: Callable[[float], None]) -> Found:
            with self.ready():
                batch = PairBatch(self.network, pairs, piece.ids)
                finals, values = runs.finals(batch), []
                while some := list(islice(finals, max(1, rows_at_once // len(batch.final)))):
                    values.append(batch.measured(readout, torch.stack(some)).cpu())
                    advance(len(some) / runs.number)
            require_finite(torch.cat(values), "The metric's values")
            return Found(torch.cat(values))

        pieces = [Piece(ids, torch.arange(runs.number)) for ids in self.batches(pairs)]
        job = "circuits", pairs.reference, pairs.roles, runs.about
        values = self.engine.run(pairs.prompts, pieces, read, job, metric=readout.identity, journal=True)
        return values.unbind(-1)
