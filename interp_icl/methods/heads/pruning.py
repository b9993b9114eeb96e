"""How few heads does the model need?"""

from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Unpack

import torch
from transformer_lens import TransformerBridge

from interp_icl.checks import whole_number
from interp_icl.engine.calls import analysis
from interp_icl.engine.edits import Edit, editing
from interp_icl.methods.heads.ablation import MAX_DRAWS, RANDOM_DRAWS, exact_effects
from interp_icl.methods.heads.ablator import AblationOptions, Ablator, ReplacementOptions
from interp_icl.methods.heads.naming import by_layer, checked_heads
from interp_icl.methods.references import Method
from interp_icl.prompts.core import Prompts, split_queries
from interp_icl.results.heads import Head
from interp_icl.results.pruning import HeadShares, Pruning


@analysis
def head_shares(model: TransformerBridge, prompts: Prompts, **options: Unpack[AblationOptions]) -> HeadShares:
    """Each head's share of its layer's summed ablation effects. The options are those of ``ablate_heads``."""
    effects = exact_effects(Ablator.of(model, prompts, **options), checked_heads(model, None))
    return HeadShares(values=effects.values, queries=effects.queries, settings=effects.settings)


@analysis
def without_heads(model: TransformerBridge, heads: Iterable[Head]) -> AbstractContextManager[None]:
    """Zero these heads in every analysis inside the block."""
    return editing(
        model, *(Edit("z", layer, units) for layer, units in by_layer(checked_heads(model, heads)))
    )


@analysis
def keep_heads(
    model: TransformerBridge,
    prompts: Prompts,
    heads: Iterable[Head],
    *,
    draws: int = RANDOM_DRAWS,
    **options: Unpack[AblationOptions],
) -> Pruning:
    """Ablate all heads but these, beside random heads of the same layers. Choose them on other prompts."""
    ablator = Ablator.of(model, prompts, **options)
    return retention(ablator, checked_heads(model, heads), ablator.all_heads, draws)


@analysis
def prune_heads(
    model: TransformerBridge,
    prompts: Prompts,
    keep: int = 1,
    *,
    layers: Iterable[int] | None = None,
    draws: int = RANDOM_DRAWS,
    method: Method = "zero",
    **options: Unpack[ReplacementOptions],
) -> Pruning:
    """Keep the top ``keep`` heads of each of ``layers``, by default all layers but the first.

    Heads are ranked on half of the queries and measured on the other half. Where the first layer is not
    among ``layers``, pruning it alone is a further control. Pruning removes a head, so here ``method`` is
    ``zero`` by default.
    """
    ablator = Ablator.of(model, prompts, method=method, **options)
    keep = whole_number("keep", keep, 1)
    last = len(model.blocks) - 1
    pruned = {whole_number("A layer", i, 0, last) for i in (range(1, last + 1) if layers is None else layers)}
    whole_number("The number of layers to prune", len(pruned), 1)
    ranking, held_out = split_queries(ablator.prompts, ablator.seed)
    measured = [head for head in ablator.all_heads if head[0] in pruned | {0}]
    ranked = exact_effects(ablator.subset(ranking), measured).top(len(measured))
    top = sorted((layer, head) for layer, heads in by_layer(ranked) for head in heads[:keep])
    further = {}
    if 0 not in pruned:
        further["layer 0 pruned instead"] = [head for head in measured if head[0] == 0 and head not in top]
    kept = [head for head in top if head[0] in pruned]
    among = [head for head in measured if head[0] in pruned]
    result = retention(ablator.subset(held_out), kept, among, draws, further)
    return replace(result, settings=result.settings | {"held_out": True})


def random_like(kept: Sequence[Head], among: Sequence[Head], generator: torch.Generator) -> list[Head]:
    """As many heads of each layer, at random."""
    counts = Counter(layer for layer, _ in kept)
    shuffled = [among[i] for i in torch.randperm(len(among), generator=generator)]
    return [(layer, head) for layer, heads in by_layer(shuffled) for head in heads[: counts[layer]]]


def retention(
    ablator: Ablator,
    kept: list[Head],
    among: list[Head],
    draws: int,
    further: dict[str, list[Head]] | None = None,
) -> Pruning:
    """``further`` names other sets of heads to ablate."""
    further = further or {}
    generator = torch.Generator().manual_seed(ablator.seed)
    random = [random_like(kept, among, generator) for _ in range(whole_number("draws", draws, 1, MAX_DRAWS))]
    removed = [[head for head in among if head not in keeping] for keeping in (kept, *random, [])]
    effects = ablator.run([*removed, *further.values()])
    scores = effects.baseline + effects.values
    of_random = scores[1 : 1 + draws]
    return Pruning(
        values=torch.stack([effects.baseline, scores[0], of_random.mean(0), *scores[1 + draws :]]),
        conditions=["all heads", "kept heads", "random heads", "no heads", *further],
        kept=[list(head) for head in kept],
        removed=[list(head) for head in removed[0]],
        random=of_random,
        queries=ablator.prompts.queries,
        settings=effects.settings,
    )
