"""What the picture of a circuit says about each of its heads."""

from typing import Any

import torch
from torch import Tensor

from interp_icl.engine.edges.jobs import EdgeEngine
from interp_icl.engine.edges.pairs import Pairs
from interp_icl.methods.heads.attention import attention_patterns
from interp_icl.methods.heads.scores import score_heads
from interp_icl.results.heads import Head

_KINDS = {"previous token": "previous token", "induction": "induction", "labels": "label reader"}
_LEAST_SHARE = 0.3
_OVER_EVEN = 2
_SCORED_PROMPTS = 4
_PROMOTED = 5
_LEAST_GAIN = 0.1  # in logits
_MOST_WEIGHTS = 2**22  # of attention, in all


def head_notes(runner: EdgeEngine, pairs: Pairs, edges: Tensor, seed: int) -> dict[str, Any]:
    """The fields of an ``EdgeCircuit`` about the heads of these edges. The first pair is the example."""
    graph, model, example = runner.graph, runner.engine.model, pairs.spread(1)
    readers, writers = graph.ends[edges].T
    in_order = torch.column_stack([writers, graph.node_of_reader[readers]]).flatten().tolist()
    nodes = [node for node in dict.fromkeys(in_order) if ".h" in graph.nodes[node]]
    layers = graph.layer_of_node[nodes].tolist()
    heads = [(layer, node - graph.first_node(layer)) for layer, node in zip(layers, nodes, strict=True)]
    tokens = example.prompts.token_names()
    options: Any = vars(runner.engine.options) | {"progress": False}
    patterns = None
    if 0 < len(heads) * len(tokens) ** 2 <= _MOST_WEIGHTS:
        patterns = attention_patterns(model, example.prompts, heads, **options).patterns
    scores = score_heads(model, pairs.spread(_SCORED_PROMPTS).prompts, seed=seed, **options)
    return {
        "shown_heads": [list(head) for head in heads],
        "kinds": [_kinds(scores, head) for head in heads],
        "promoted": _promoted(runner, example, torch.tensor(nodes, dtype=torch.long)),
        "patterns": patterns,
        "tokens": tokens,
    }


def _kinds(scores: Any, head: Head) -> list[str]:
    """The patterns that take much of a head's attention, and far more than even attention would give them."""
    shares, even = (part[:, head[0], head[1]].nanmean(-1) for part in (scores.values, scores.control))
    is_marked = dict(
        zip(scores.measures, (shares >= _LEAST_SHARE) & (shares >= _OVER_EVEN * even), strict=True)
    )
    return [kind for measure, kind in _KINDS.items() if is_marked[measure]]


def _promoted(runner: EdgeEngine, example: Pairs, nodes: Tensor) -> list[list[str]]:
    """The tokens whose logits each head raises most, by writing what it does and not its reference value."""
    tokenizer = runner.engine.model.tokenizer
    if example.prompts.output != "token" or tokenizer is None:
        return [[] for _ in nodes]
    raised = runner.direct_effects(example, nodes)[:, : len(tokenizer)]
    gains, tokens = (raised - raised.mean(1, keepdim=True)).topk(min(_PROMOTED, raised.shape[1]))
    return [
        [tokenizer.decode([token]) for token in of_head[gain > _LEAST_GAIN].tolist()]
        for gain, of_head in zip(gains, tokens, strict=True)
    ]
