"""Circuits of edges from made-up numbers, shaped like GPT-2's for indirect objects."""

import torch

import interp_icl as icl
from interp_icl.results.graph import Graph
from interp_icl.results.mib import MIB_SHARES

ROLES = ["changed", "text", "last"]
KNOWN = {
    "a9.h9->logits": ("last", -1.6),
    "input->m0": ("changed", -1.4),
    "a10.h7->logits": ("last", 1.1),
    "a5.h5->a8.h6<v>": ("changed", -0.9),
    "a8.h6->a9.h9<q>": ("last", -0.8),
    "m0->a5.h5<q>": ("changed", -0.6),
    "a3.h0->a5.h5<q>": ("changed", -0.5),
    "m0->a3.h0<q>": ("changed", -0.5),
    "a9.h9->a10.h7<q>": ("last", 0.4),
    "m0->a9.h9<k>": ("text", -0.3),
}
SETTINGS = {"metric": "logit_diff", "lower_is_better": False, "is_rate": False, "model": {"name": "made up"}}


def shape_of(graph):
    return {"heads": list(graph.heads), "has_mlps": graph.has_mlps, "is_parallel": False, "width": 64}


def effects_by_role(graph, generator):
    """[role, edge]. A few heads and all MLPs matter, the early ones at early roles."""
    readers, writers = graph.ends.T
    reading = graph.node_of_reader[readers]
    weights = torch.rand(len(graph.nodes), generator=generator) ** 5
    weights[[".h" not in node for node in graph.nodes]] = 0.75
    noise = torch.randn(len(graph), generator=generator)
    sizes = 0.04 * weights[writers] * weights[reading] * (noise - 0.8) * noise.abs()
    depth = graph.layer_of_node[writers] / len(graph.heads) + 0.1 * torch.randn(
        len(graph), generator=generator
    )
    roles = torch.bucketize(depth, torch.tensor([0.45, 0.55]))
    roles[reading == len(graph.nodes) - 1] = 2
    effects = sizes * (0.05 + (roles == torch.arange(3)[:, None]))
    if graph.heads == (12,) * 12:
        for edge, (role, effect) in zip(graph.numbers(KNOWN), KNOWN.values(), strict=True):
            effects[ROLES.index(role), edge] = effect
    return effects


def scores(heads=(12,) * 12):
    generator = torch.Generator().manual_seed(0)
    graph = Graph(heads)
    by_role = effects_by_role(graph, generator)
    noise = 0.3 * torch.randn(len(graph), 8, generator=generator)
    values = by_role.sum(0)[:, None] * (1 + noise - noise.mean(1, keepdim=True))
    settings = SETTINGS | {"steps": 5, "over": "8 groups of queries"}
    return icl.EdgeScores(values=values, by_role=by_role, roles=ROLES, settings=settings, **shape_of(graph))


def circuit(heads=(12,) * 12, size=200, prompts=24):
    generator = torch.Generator().manual_seed(0)
    graph = Graph(heads)
    by_role = effects_by_role(graph, generator)
    ranking = by_role.sum(0).abs().argsort(descending=True)
    estimates = by_role.T[ranking[:2000]]
    mib_sizes = {int(share * len(graph)) for share in MIB_SHARES}
    sizes = torch.tensor(sorted(mib_sizes | {size} | {n for n in (10, 20, 50, 100, 500) if n < len(graph)}))
    halfway = torch.tensor([30, 250, 20_000])[:, None]
    left = (halfway / (halfway + sizes) * (1 - sizes / len(graph)))[..., None]
    empty_kl = 0.5 + torch.rand(prompts, generator=generator)
    intact = 3 + torch.randn(prompts, generator=generator)
    empty = torch.randn(prompts, generator=generator)
    left = left * (0.7 + 0.6 * torch.rand(3, len(sizes), prompts, generator=generator))
    shown_heads = [[layer, head] for layer, count in enumerate(heads) for head in range(count)]
    tokens = ["Then", ",", " Aaron", " and", " Amber", " met", ".", " Aaron", " gave", " it", " to"]
    attention = 3 * torch.randn(len(shown_heads), len(tokens), len(tokens), generator=generator)
    later = torch.ones(len(tokens), len(tokens)).triu(1).bool()
    search = {"searched_on": 96, "mib_sizes": True}
    return icl.EdgeCircuit(
        ranking=ranking,
        size=size,
        sizes=sizes,
        rankings=["search", "EAP-IG", "random edges"],
        kl=empty_kl * left,
        scores=intact + (empty - intact) * left,
        intact=intact,
        held_out=torch.arange(prompts),
        empty=empty,
        empty_kl=empty_kl,
        removed_kl=empty_kl * torch.tensor([[0.9], [0.01]]),
        removed_scores=intact + (empty - intact) * torch.tensor([[0.95], [0.01]]),
        effects=estimates[:size].sum(1, keepdim=True) * (1 + torch.randn(size, 8, generator=generator)),
        effect_queries=torch.arange(8),
        estimates=estimates,
        roles=ROLES,
        shown_heads=shown_heads,
        kinds=[{(5, 5): ["induction"], (4, 11): ["previous token"]}.get(tuple(at), []) for at in shown_heads],
        promoted=[[" Amber", " Aaron"] if at == [9, 9] else [] for at in shown_heads],
        patterns=attention.masked_fill(later, -torch.inf).softmax(-1),
        tokens=tokens,
        queries=torch.arange(prompts),
        settings=SETTINGS | {"distance": "KL"} | search,
        **shape_of(graph),
    )
