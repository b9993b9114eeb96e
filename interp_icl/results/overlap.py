"""How many edges two circuits share, beside how many chance would give them."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from scipy import stats
from torch import Tensor

from interp_icl.results.graph import Graph
from interp_icl.results.statistics import CONFIDENCE

_NEGLIGIBLE = 1e-9


@dataclass(frozen=True)
class Chance:
    """The count that random circuits share on average, and the range that holds 95% of such counts."""

    mean: float
    low: int
    high: int


@dataclass(frozen=True)
class Overlap:
    """Two circuits' sizes and what they share.

    Attributes:
        jaccard: The shared edges, over those in either circuit. NaN if both are empty.
        chance: For circuits of these sizes that are drawn among all edges.
        chance_within_nodes: For circuits that are each drawn among the edges between their own nodes.
    """

    first: int
    second: int
    shared: int
    jaccard: float
    chance: Chance
    chance_within_nodes: Chance


def edge_overlap(graph: Graph, first_names: Iterable[str], second_names: Iterable[str]) -> Overlap:
    """An edge counts once, at whichever roles a circuit has it."""
    first = _mask(graph, first_names)
    second = _mask(graph, second_names)
    shared = int((first & second).sum())
    either = int((first | second).sum())
    everywhere = torch.ones_like(first)
    return Overlap(
        first=int(first.sum()),
        second=int(second.sum()),
        shared=shared,
        jaccard=shared / either if either else torch.nan,
        chance=_chance(first, everywhere, second, everywhere),
        chance_within_nodes=_chance(first, _among_nodes(graph, first), second, _among_nodes(graph, second)),
    )


def _mask(graph: Graph, names: Iterable[str]) -> Tensor:
    edges = graph.numbers(name.partition("@")[0] for name in names)
    return torch.zeros(len(graph), dtype=torch.bool).index_fill_(0, edges, True)


def _among_nodes(graph: Graph, circuit: Tensor) -> Tensor:
    """Which edges join two of a circuit's nodes [edge]."""
    readers, writers = graph.ends.T
    nodes = torch.stack([writers, graph.node_of_reader[readers]], 1)
    return torch.isin(nodes, nodes[circuit].unique()).all(1)


def _chance(first: Tensor, first_pool: Tensor, second: Tensor, second_pool: Tensor) -> Chance:
    """Each circuit is drawn anew from its pool. All four are masks [edge].

    The first puts a hypergeometric number of its edges where the pools meet, and the second hits a
    hypergeometric number of those.
    """
    first_size, second_size = int(first.sum()), int(second.sum())
    first_choices, second_choices = int(first_pool.sum()), int(second_pool.sum())
    common = int((first_pool & second_pool).sum())
    if not common or not first_size or not second_size:
        return Chance(0.0, 0, 0)
    in_common = np.arange(min(common, first_size) + 1)
    weights = np.exp(stats.hypergeom.logpmf(in_common, first_choices, common, first_size))
    counts = np.arange(min(common, first_size, second_size) + 1)
    shares = sum(
        weights[placed] * np.exp(stats.hypergeom.logpmf(counts, second_choices, placed, second_size))
        for placed in in_common[weights > _NEGLIGIBLE]
    )
    tail = (1 - CONFIDENCE) / 2
    low, high = np.searchsorted(np.cumsum(shares), [tail, 1 - tail]).tolist()
    return Chance(common * first_size / first_choices * second_size / second_choices, low, high)
