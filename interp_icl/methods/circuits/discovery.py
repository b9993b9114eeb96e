"""Find a circuit: rank the edges on some queries, choose a size on others, and measure on the rest."""

from typing import Any, Unpack

import numpy as np
import torch
from torch import Tensor
from transformer_lens import TransformerBridge

from interp_icl.checks import whole_number
from interp_icl.engine import metrics
from interp_icl.engine.calls import RunOptions, analysis
from interp_icl.engine.edges.jobs import EdgeEngine, distance_name
from interp_icl.engine.edges.pairs import Pairs
from interp_icl.engine.edges.search import ITERATIONS, MAX_ITERATIONS, search
from interp_icl.engine.metrics import Metric, MetricLike
from interp_icl.methods.circuits.edges import STEPS, graph_fields, paired, settings_of
from interp_icl.methods.circuits.head_notes import head_notes
from interp_icl.prompts.core import Prompts, Scheme, split_queries
from interp_icl.results.edge_circuits import EdgeCircuit
from interp_icl.results.edges import ROUNDING
from interp_icl.results.mib import MIB_SHARES

_REMOVED = 0.9
_ROUND_SIZES = (10, 20, 50, 100, 200, 500)
_FINER_SIZES = 8
_EFFECT_PROMPTS = 8
_SHOWN_EDGES = 500


@analysis
def find_circuit(
    model: TransformerBridge,
    prompts: Prompts,
    *,
    reference: Prompts | None = None,
    metric: MetricLike = None,
    size: int | None = None,
    by_role: bool = False,
    iterations: int = ITERATIONS,
    exact: int = 500,
    scheme: Scheme | None = None,
    seed: int = 0,
    **options: Unpack[RunOptions],
) -> EdgeCircuit:
    """Search for the edges that keep the model's output, and rank them for every size at once.

    The search sees half of the queries, and all that is reported comes from others.

    Args:
        reference: As for ``score_edges``. It defines the question.
        metric: Of the faithfulness, the effects and EAP-IG. The search itself keeps the KL small.
        size: The number of edges. By default a quarter of the queries choose the smallest circuit that
            removes 90% of the empty circuit's KL.
        by_role: Keep or cut each edge separately at the tokens of each role.
        iterations: The steps of the search, each on a few prompts.
        exact: How many of the circuit's edges, the best first, get their exact effect. Each takes a run.
    """
    pairs = paired(prompts, reference, scheme, seed)
    record = metrics.resolved(metric, pairs.prompts, model)
    iterations = whole_number("iterations", iterations, 0, MAX_ITERATIONS)
    exact = whole_number("exact", exact, 0)
    runner = EdgeEngine(model, pairs, **options)
    edge_count = len(runner.graph)
    if size is not None:
        size = whole_number("size", size, 1, edge_count * (len(pairs.roles) if by_role else 1))
    searched, choosing, held_out = _split(pairs.prompts, seed, chooses=size is None)

    ranking, estimates = search(runner, pairs[searched], record, STEPS, by_role, iterations, seed)
    about: dict[str, Any] = {"searched_on": len(searched), "iterations": iterations, "mib_sizes": not by_role}
    if size is None:
        size = _smallest_size(runner, pairs[choosing], ranking)
        about |= {"removes": _REMOVED, "chosen_on": len(choosing)}

    alone = estimates if by_role else estimates.sum(0)
    rankings = {
        "search": ranking,
        "EAP-IG": alone.abs().flatten().argsort(descending=True, stable=True),
        "random edges": torch.randperm(len(ranking), generator=torch.Generator().manual_seed(seed)),
    }
    reported = pairs[held_out]
    shown = ranking[: max(size, _SHOWN_EDGES)] % edge_count
    measured = _curves(runner, reported, record, rankings, size)
    measured |= _effects(runner, reported, record, ranking, size, exact)
    return EdgeCircuit(
        ranking=ranking % edge_count,
        ranking_roles=ranking // edge_count if by_role else None,
        size=size,
        estimates=estimates.T[shown],
        held_out=held_out,
        queries=reported.prompts.queries,
        settings=settings_of(runner, pairs, record, seed) | about | {"distance": distance_name(prompts)},
        **measured,
        **head_notes(runner, reported, shown, seed),
        **graph_fields(runner, pairs),
    )


def _split(prompts: Prompts, seed: int, chooses: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The numbers of the prompts for the search, for choosing a size, and for the report."""
    if chooses and len(prompts.queries.unique()) < 3:
        raise ValueError("Searching, choosing a size and measuring take at least 3 different queries.")
    searched, others = split_queries(prompts, seed)
    if not chooses:
        return searched, others[:0], others
    choosing, held_out = split_queries(prompts[others], seed)
    return searched, others[choosing], others[held_out]


def _best(runner: EdgeEngine, ranking: Tensor, size: int) -> Tensor:
    """The first edges of a ranking, as a mask [role or 1, edge]."""
    mask = torch.zeros(len(ranking), dtype=torch.bool).index_fill_(0, ranking[:size], True)
    return mask.view(-1, len(runner.graph))


def _smallest_size(runner: EdgeEngine, pairs: Pairs, ranking: Tensor) -> int:
    """Tries sizes that double, and then some between the last that fails and the first that does not."""

    def mean_distances(sizes: list[int]) -> Tensor:
        return runner.distances(pairs, runner.runs([_best(runner, ranking, size) for size in sizes])).mean(1)

    doubling = [0, *(2**power for power in range((len(ranking) - 1).bit_length())), len(ranking)]
    distances = mean_distances(doubling)
    allowed = max((1 - _REMOVED) * float(distances[0]), ROUNDING[distance_name(pairs.prompts)])
    enough = next(size for size, distance in zip(doubling, distances, strict=True) if distance <= allowed)
    if enough == 0:
        return 0
    too_few = doubling[doubling.index(enough) - 1]
    finer = np.unique(np.linspace(too_few, enough, _FINER_SIZES + 1).round()).astype(int).tolist()[1:]
    distances = mean_distances(finer)
    return next(
        (size for size, distance in zip(finer, distances, strict=True) if distance <= allowed), enough
    )


def _curves(
    runner: EdgeEngine, pairs: Pairs, metric: Metric, rankings: dict[str, Tensor], size: int
) -> dict[str, Any]:
    """Each ranking at each size, the two ends of the scale, and the model without the circuit."""
    total = len(rankings["search"])
    wanted = {*_ROUND_SIZES, *(int(share * total) for share in MIB_SHARES)}
    sizes = sorted({size} | {count for count in wanted if 0 < count <= total})
    nothing = _best(runner, rankings["search"], 0)
    removed = [~_best(runner, rankings[name], size) for name in ("search", "random edges")]
    cut_at_sizes = [_best(runner, ranking, count) for ranking in rankings.values() for count in sizes]
    scores, kl = runner.measure(pairs, metric, runner.runs([~nothing, nothing, *removed, *cut_at_sizes]))
    return {
        "intact": scores[0].clone(),
        "empty": scores[1].clone(),
        "empty_kl": kl[1].clone(),
        "removed_scores": scores[2:4].clone(),
        "removed_kl": kl[2:4].clone(),
        "rankings": list(rankings),
        "sizes": torch.tensor(sizes),
        "scores": scores[4:].unflatten(0, (len(rankings), -1)).clone(),
        "kl": kl[4:].unflatten(0, (len(rankings), -1)).clone(),
    }


def _effects(
    runner: EdgeEngine, pairs: Pairs, metric: Metric, ranking: Tensor, size: int, count: int
) -> dict[str, Tensor]:
    cut = ranking[: min(size, count)]
    if not len(cut):
        return {}
    few = pairs.spread(_EFFECT_PROMPTS)
    scores = runner.scores(few, metric, runner.cuts(_best(runner, ranking, size), cut))
    return {"effects": scores[1:] - scores[0], "effect_queries": few.prompts.queries}
