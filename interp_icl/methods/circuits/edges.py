"""Score every edge of a model, and run any set of edges exactly."""

from collections.abc import Iterable
from typing import Any, Unpack

import torch
from torch import Tensor
from transformer_lens import TransformerBridge

from interp_icl.engine import metrics
from interp_icl.engine.calls import RunOptions, analysis
from interp_icl.engine.edges.jobs import EdgeEngine
from interp_icl.engine.edges.pairs import Pairs
from interp_icl.engine.metrics import Metric, MetricLike
from interp_icl.methods.references import lined_up_reference
from interp_icl.prompts.core import Prompts, Scheme
from interp_icl.results.edge_circuits import EdgeCircuit
from interp_icl.results.edges import EdgeScores
from interp_icl.results.graph import Graph
from interp_icl.results.scores import Scores

STEPS = 5


@analysis
def score_edges(
    model: TransformerBridge,
    prompts: Prompts,
    *,
    reference: Prompts | None = None,
    metric: MetricLike = None,
    steps: int = STEPS,
    scheme: Scheme | None = None,
    seed: int = 0,
    **options: Unpack[RunOptions],
) -> EdgeScores:
    """Estimate the effect of cutting each edge alone (EAP-IG), in all and by the role of the token.

    Args:
        reference: A version of each prompt whose tokens line up with it. A cut edge carries its value from
            that run. By default ``prompts.aligned_random_labels(seed)``.
        steps: How many gradients are taken on the way from the reference's embedding to the intact one.
    """
    pairs = paired(prompts, reference, scheme, seed)
    record = metrics.resolved(metric, pairs.prompts, model)
    runner = EdgeEngine(model, pairs, **options)
    estimates = runner.estimates(pairs, record, steps)
    groups = estimates.terms.shape[1]
    over = {"over": f"{groups} groups of {len(pairs)} prompts"} if groups < len(pairs) else {}
    return EdgeScores(
        values=estimates.terms,
        by_role=estimates.by_role,
        settings=settings_of(runner, pairs, record, seed) | {"steps": steps} | over,
        **graph_fields(runner, pairs),
    )


@analysis
def evaluate_circuit(
    model: TransformerBridge,
    prompts: Prompts,
    edges: EdgeCircuit | Iterable[str],
    *,
    reference: Prompts | None = None,
    metric: MetricLike = None,
    scheme: Scheme | None = None,
    seed: int = 0,
    **options: Unpack[RunOptions],
) -> Scores:
    """Score each prompt with only these edges. Every other edge carries its value from the reference run.

    Args:
        edges: Names such as ``a9.h9->a11.h10<q>`` and ``m0->logits``. One that ends in a role, as in
            ``m0->logits@last``, is in the circuit only at those tokens.
        metric: As for ``ablate_heads``. ``kl`` is measured from the intact model.
    """
    pairs = paired(prompts, reference, scheme, seed)
    record = metrics.resolved(metric, pairs.prompts, model)
    runner = EdgeEngine(model, pairs, **options)
    mask = mask_of(runner.graph, pairs.roles, names_of(edges))
    [values] = runner.scores(pairs, record, runner.runs([mask]))
    settings = settings_of(runner, pairs, record, seed) | {"edges": int(mask.any(0).sum())}
    return Scores(values=values, queries=pairs.prompts.queries, settings=settings)


def paired(prompts: Prompts, reference: Prompts | None, scheme: Scheme | None, seed: int) -> Pairs:
    prompts = prompts.under(scheme)
    return Pairs(prompts, lined_up_reference(prompts, reference, seed))


def names_of(circuit: EdgeCircuit | Iterable[str]) -> list[str]:
    if isinstance(circuit, EdgeCircuit):
        return circuit.edges
    names: list[Any] = (
        list(circuit) if isinstance(circuit, Iterable) and not isinstance(circuit, str) else [None]
    )
    if not all(isinstance(name, str) for name in names):
        raise ValueError("A circuit is a result of find_circuit, or a list of names such as ['m0->logits'].")
    return names


def mask_of(graph: Graph, roles: list[str], names: list[str]) -> Tensor:
    """Which edges are named [role or 1, edge]."""
    parts = [name.partition("@") for name in names]
    numbers = graph.numbers(edge for edge, _, _ in parts)
    named_roles = [role for _, _, role in parts]
    if unknown := set(named_roles) - {"", *roles}:
        raise ValueError(
            f"No token of the role {min(unknown)!r} can differ from the reference run. The roles of these "
            f"prompts are: {', '.join(roles)}."
        )
    mask = torch.zeros(len(roles) if any(named_roles) else 1, len(graph), dtype=torch.bool)
    for row, role in zip(mask, roles, strict=False):
        row[numbers[torch.tensor([named in ("", role) for named in named_roles], dtype=torch.bool)]] = True
    return mask


def settings_of(runner: EdgeEngine, pairs: Pairs, metric: Metric, seed: int) -> dict[str, Any]:
    about = {"reference": pairs.reference.describe(), "seed": seed, "path": "graph of edges"}
    return metric.settings() | runner.engine.describe(pairs.prompts) | about


def graph_fields(runner: EdgeEngine, pairs: Pairs) -> dict[str, Any]:
    """Those of every result about edges."""
    graph = runner.graph
    return {
        "heads": list(graph.heads),
        "has_mlps": graph.has_mlps,
        "is_parallel": graph.is_parallel,
        "width": runner.engine.model.cfg.d_model,
        "roles": pairs.roles,
    }
