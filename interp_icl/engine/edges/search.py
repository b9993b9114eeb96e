"""Learn one ranking of edges under which the best few, and the best many, all keep the intact output.

Every edge has a weight, which starts at the log of its EAP-IG score's size. A step takes a size, and lets
each edge through by a sigmoid of its weight, shifted so that those shares add up to that size. It runs this
soft circuit exactly, and moves the weights down the gradient of its log distance from the intact model.
"""

import math
from collections.abc import Iterator

import numpy as np
import torch
from scipy.optimize import brentq
from torch import Tensor

from interp_icl import cluster
from interp_icl.engine.edges.jobs import EdgeEngine, distance_from_intact
from interp_icl.engine.edges.pairs import PairBatch, Pairs
from interp_icl.engine.edges.running import Run
from interp_icl.engine.finite import require_finite
from interp_icl.engine.jobs.journal import Snapshot
from interp_icl.engine.metrics import Metric
from interp_icl.progress import progress_bar
from interp_icl.results.graph import Graph

ITERATIONS = 150
MAX_ITERATIONS = 1_000_000
_SCORED_PAIRS = 32
_RATE = 0.25  # constant for half of the steps, and then falling to zero
_BETAS = 0.7, 0.9
_EPSILON = 1e-3  # a large epsilon keeps edges with tiny gradients from drifting
_TEMPERATURE = 0.5
_LEAST_START = 1e-6  # of the largest score, so that an edge without a score can still rise
_LEAST_SHARE = 0.01  # below this an edge is cut, so that its nodes need not be computed
_STEP_WORK = 1.6e8  # live tokens x layers x width squared: four short pairs on GPT-2
_FEWEST_PAIRS, _MOST_PAIRS = 2, 16
_GOLDEN = (5**0.5 - 1) / 2


def search(
    runner: EdgeEngine, pairs: Pairs, metric: Metric, steps: int, by_role: bool, iterations: int, seed: int
) -> tuple[Tensor, Tensor]:
    """A ranking of the places in a mask [role or 1, edge], and its start: EAP-IG's effects [role, edge]."""
    about = pairs.prompts, pairs.reference, pairs.roles, metric.identity, steps, by_role, iterations, seed
    runner.engine.require_same(*about)
    key = None if metric.identity is None else lambda: runner.engine.key(*about)
    snapshot = cluster.from_first(lambda: Snapshot(key))
    state = cluster.from_first(snapshot.earlier)
    if not state:
        estimates = runner.estimates(pairs.spread(_SCORED_PAIRS), metric, steps).by_role
        sizes = (estimates if by_role else estimates.sum(0, keepdim=True)).abs()
        relative = (sizes / sizes.max()).nan_to_num().clamp(min=_LEAST_START)
        state = {"estimates": estimates, "weights": relative.log(), "done": torch.tensor(0)}
    with runner.ready():
        weights = cluster.from_first(lambda: _descend(runner, pairs, state, snapshot, iterations, seed))
    return connected_ranking(runner.graph, weights), state["estimates"]


def _descend(
    runner: EdgeEngine, pairs: Pairs, state: dict[str, Tensor], snapshot: Snapshot, iterations: int, seed: int
) -> Tensor:
    weights, done = state["weights"].clone(), int(state["done"])
    adam = torch.optim.Adam([weights], betas=_BETAS, eps=_EPSILON)
    adam.state[weights] = {
        name: state[name].clone() for name in state.keys() - {"estimates", "weights", "done"}
    }
    batches = _Batches(runner, pairs, seed)
    with progress_bar(iterations, runner.engine.options.progress, done) as bar:
        for step in range(done, iterations):
            shares = _shares(weights, _size_at(step, len(runner.graph)))
            slopes = _log_distance_slopes(
                runner, batches.of_step(step), shares.where(shares > _LEAST_SHARE, 0)
            )
            give = shares * (1 - shares)
            price = (slopes * give).sum() / give.sum().clamp(
                min=1e-30
            )  # what one gains, the others must lose
            weights.grad = give.sqrt() * (slopes - price)  # the root lets edges far from the margin move too
            adam.param_groups[0]["lr"] = _RATE * min(1, 2 * (1 - step / iterations))
            adam.step()
            progress = {"weights": weights, "done": torch.tensor(step + 1), **adam.state[weights]}
            snapshot.keep(state | progress, is_final=step + 1 == iterations)
            bar.update()
    return weights


def _size_at(step: int, edges: int) -> float:
    """Sizes are spread evenly in their log, and any few steps in a row cover the range."""
    smallest = max(1, edges / 1000)
    largest = min(0.8 * edges, max(2000, edges / 16))
    return float(smallest * (largest / smallest) ** (step * _GOLDEN % 1))


def _shares(weights: Tensor, size: float) -> Tensor:
    """Sigmoids of the weights that add up to ``size``."""
    scaled = weights / _TEMPERATURE

    def excess(shift: float) -> float:
        return math.log((scaled - shift).sigmoid().sum() / size)

    return (scaled - brentq(excess, scaled.min() - 20, scaled.max() + 20, xtol=1e-4)).sigmoid()


def _log_distance_slopes(runner: EdgeEngine, batches: Iterator[PairBatch], shares: Tensor) -> Tensor:
    """With respect to the share of each edge [role or 1, edge]."""
    circuit, slopes, total = runner.circuit(shares), torch.zeros_like(shares), 0.0
    for batch in batches:
        run = Run(batch, circuit, differentiable=True)
        with torch.enable_grad():
            distance = batch.measured(distance_from_intact(batch.batch.prompts), run.final).sum()
        slopes += run.edge_gradients(distance).to(slopes)
        total += distance.item()
    require_finite(slopes, "The gradients")
    return slopes / total if total > 0 else torch.zeros_like(slopes)


class _Batches:
    """The pairs of each step. Their reference runs are kept, as far as half of the memory budget goes."""

    def __init__(self, runner: EdgeEngine, pairs: Pairs, seed: int) -> None:
        self.runner, self.pairs, self.seed = runner, pairs, seed
        planner = runner.engine.planner
        work = float(pairs.live.sum()) / len(pairs) * len(runner.graph.heads) * planner.width**2
        in_step = min(max(round(_STEP_WORK / work), _FEWEST_PAIRS), _MOST_PAIRS)
        self.groups = pairs.prompts.lengths.argsort(stable=True).tensor_split(math.ceil(len(pairs) / in_step))
        sizes = runner.reference_bytes(pairs)
        self._fits = torch.stack([sizes[ids].sum() for ids in self.groups]).cumsum(0) <= planner.budget / 2
        self._kept: dict[int, list[PairBatch]] = {}

    def of_step(self, step: int) -> Iterator[PairBatch]:
        epoch, place = divmod(step, len(self.groups))
        group = int(np.random.default_rng([self.seed, epoch]).permutation(len(self.groups))[place])
        if group in self._kept:
            return iter(self._kept[group])
        ids, network = self.groups[group], self.runner.network
        made = (PairBatch(network, self.pairs, ids[part]) for part in self.runner.batches(self.pairs[ids]))
        return iter(self._kept.setdefault(group, list(made))) if self._fits[group] else made


def connected_ranking(graph: Graph, weights: Tensor) -> Tensor:
    """The places in ``weights`` [role or 1, edge], flattened, with the best first.

    An edge does nothing until heavier or equal edges join it to the input and to the logits, so it ranks no
    higher than the weakest link of its best such path.
    """
    readers, writers = graph.ends.T
    reading = graph.node_of_reader[readers]
    count = len(graph.nodes)
    links = weights.new_full((count * count,), -torch.inf)
    links = links.scatter_reduce_(0, reading * count + writers, weights.amax(0), "amax").view(count, count)
    from_input, to_logits = weights.new_full((2, count), -torch.inf)
    from_input[0] = to_logits[-1] = torch.inf
    for node in range(1, count):
        from_input[node] = torch.minimum(links[node], from_input).max()
    for node in reversed(range(count - 1)):
        to_logits[node] = torch.minimum(links[:, node], to_logits).max()
    usable = torch.minimum(weights, torch.minimum(from_input[writers], to_logits[reading]))
    by_weight = weights.flatten().argsort(descending=True, stable=True)
    return by_weight[usable.flatten()[by_weight].argsort(descending=True, stable=True)]
