"""Compare circuits: the edges that they share, and how each does on one task."""

from collections.abc import Iterable, Mapping
from typing import Unpack

import torch
from torch import Tensor
from transformer_lens import TransformerBridge

from interp_icl.engine import metrics
from interp_icl.engine.calls import RunOptions, analysis
from interp_icl.engine.edges.jobs import EdgeEngine, distance_name
from interp_icl.engine.metrics import MetricLike
from interp_icl.methods.circuits.edges import graph_fields, mask_of, names_of, paired, settings_of
from interp_icl.prompts.core import Prompts, Scheme
from interp_icl.results.edge_circuits import EdgeCircuit
from interp_icl.results.edge_comparisons import CircuitComparison


@analysis
def compare_circuits(
    model: TransformerBridge,
    prompts: Prompts,
    circuits: Mapping[str, EdgeCircuit | Iterable[str]],
    *,
    reference: Prompts | None = None,
    metric: MetricLike = None,
    scheme: Scheme | None = None,
    seed: int = 0,
    **options: Unpack[RunOptions],
) -> CircuitComparison:
    """Run named circuits on these prompts beside random edges, and count the edges that they share.

    Args:
        circuits: Results of ``find_circuit``, or lists of edges. If a result was found with these very
            prompts, only those that it held out are used.
    """
    if not isinstance(circuits, Mapping) or not circuits:
        raise ValueError("circuits must be a non-empty dict from names to circuits or to lists of edges.")
    pairs = paired(prompts, reference, scheme, seed)
    pairs = pairs[_unseen(pairs.prompts, circuits.values())]
    record = metrics.resolved(metric, pairs.prompts, model)
    runner = EdgeEngine(model, pairs, **options)
    edges = {str(name): names_of(circuit) for name, circuit in circuits.items()}
    masks = [mask_of(runner.graph, pairs.roles, names) for names in edges.values()]
    generator = torch.Generator().manual_seed(seed)
    random = {
        f"{int(mask.sum())} random edges{' by role' * (len(mask) > 1)}": _shuffled(mask, generator)
        for mask in masks
    }
    masks += random.values()
    nothing = torch.zeros_like(masks[0])
    scores, kl = runner.measure(pairs, record, runner.runs([~nothing, nothing, *masks]))
    return CircuitComparison(
        circuits=edges,
        runs=[*edges, *random],
        sizes=[int(mask.sum()) for mask in masks],
        intact=scores[0].clone(),
        empty=scores[1].clone(),
        empty_kl=kl[1].clone(),
        scores=scores[2:].clone(),
        kl=kl[2:].clone(),
        queries=pairs.prompts.queries,
        settings=settings_of(runner, pairs, record, seed) | {"distance": distance_name(prompts)},
        **graph_fields(runner, pairs),
    )


def _shuffled(mask: Tensor, generator: torch.Generator) -> Tensor:
    return mask.flatten()[torch.randperm(mask.numel(), generator=generator)].view_as(mask)


def _unseen(prompts: Prompts, circuits: Iterable[object]) -> Tensor:
    """The numbers of the prompts that no search among these used."""
    unseen, digest = torch.arange(len(prompts)), prompts.describe()["digest"]
    for circuit in circuits:
        if isinstance(circuit, EdgeCircuit) and circuit.settings["prompts"]["digest"] == digest:
            unseen = unseen[torch.isin(unseen, circuit.held_out)]
    if not len(unseen):
        raise ValueError("Each of these prompts was used to find one of the circuits. Give fresh prompts.")
    return unseen
