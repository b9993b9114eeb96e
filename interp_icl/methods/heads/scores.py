"""Summaries of where heads look, over many prompts."""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import Unpack

import torch
from torch import Tensor
from transformer_lens import TransformerBridge

from interp_icl.checks import one_of
from interp_icl.engine.calls import RunOptions, analysis
from interp_icl.engine.placement import Batch, Reads
from interp_icl.engine.runner import Engine
from interp_icl.engine.sites import Place
from interp_icl.engine.sources import Recording
from interp_icl.methods.heads.ablator import checked_heads
from interp_icl.models.anatomy import head_counts
from interp_icl.prompts.core import Positions, Prompts, Role, Scheme
from interp_icl.results.grids import Grid
from interp_icl.results.heads import Head, head_name

_EVEN = "attention spread evenly over the visible tokens"
_SIGNED = "Weights that are not a softmax count by their size, over the sum of sizes in their row."
_ROLES = {
    "BOS": [Role.BOS],
    "text": [Role.TEXT],
    "template": [Role.TEMPLATE],
    "inputs": [Role.INPUT],
    "labels": [Role.LABEL],
    "query": [Role.QUERY_TEMPLATE, Role.QUERY_INPUT, Role.ANSWER],
}


def _mass(
    engine: Engine,
    prompts: Prompts,
    layers: Sequence[int],
    askers: Tensor,
    pairs: Callable[[Batch], Sequence[Tensor]],
) -> tuple[Tensor, Tensor]:
    """The mean share of attention on some pairs of tokens [set, layer, head, prompt]; and if it were even.

    ``pairs`` gives a mask [prompt, query pos, key pos] for each set. Only ``askers`` that have a pair count.
    """
    counts, found = head_counts(engine.model), Recording(prompts.token_at("last"))

    @lru_cache(maxsize=1)
    def keys_of(batch: Batch) -> Tensor:
        asking, shape = batch.select(askers), (len(batch.ids), batch.width, batch.width)
        return torch.stack([mask.expand(shape)[asking] for mask in pairs(batch)], 2).float()

    def mean_share(batch: Batch, weights: Tensor) -> Tensor:
        """From [asking token, head, key] to [prompt, head, set]."""
        asking, keys = batch.select(askers), keys_of(batch).to(weights.device)
        shares = weights @ keys / weights.sum(2, keepdim=True).clamp(min=1e-30)
        sums, tokens = (
            torch.zeros(len(asking), *part.shape[1:]).index_add_(0, asking.nonzero()[:, 0], part.cpu())
            for part in (shares, keys.amax(1, keepdim=True))
        )
        return sums / tokens

    @lru_cache(maxsize=2)
    def even_share(batch: Batch, first_layer: bool) -> Tensor:
        visible = batch.prompts.visible(layer=0 if first_layer else 1)
        return mean_share(batch, visible[batch.select(askers)][:, None].float())

    def average(batch: Batch, place: Place, weights: Tensor) -> Tensor:
        """[prompt, head, (the head's own, even attention), set]"""
        own = mean_share(batch, weights.float().abs())
        return torch.stack([own, even_share(batch, place[1] == 0).expand_as(own)], 2)

    places = [("pattern", layer) for layer in dict.fromkeys(layers) if counts[layer]]
    engine.read(prompts, Reads(places, askers, found.store, average))
    sets = found.tables[places[0]].shape[3]
    both = torch.full((2, sets, len(counts), max(counts), len(prompts)), torch.nan)
    for (_, layer), table in found.tables.items():
        both[:, :, layer, : counts[layer]] = table.cpu().permute(2, 3, 1, 0)
    return both[0], both[1]


@analysis
def score_heads(
    model: TransformerBridge,
    prompts: Prompts,
    *,
    scheme: Scheme | None = None,
    seed: int = 0,
    **options: Unpack[RunOptions],
) -> Grid:
    """Score every head [measure, layer, head] by the share of its attention that has a known pattern.

    ``previous token`` and ``sink`` (the first token) are means over all later tokens, and ``labels`` is from
    the last token. ``induction`` is measured on as many other prompts: causal random tokens twice over, where
    it is the attention on the token after the first occurrence; for regression, a query that repeats an
    example.
    """
    engine, prompts = Engine(model, **options), prompts.under(scheme)
    layers = range(len(model.blocks))
    repeating, source = prompts.origin.repeating(model, prompts, seed)

    def patterns(batch: Batch) -> list[Tensor]:
        index = torch.arange(batch.width)
        labels = batch.select("last")[:, :, None] & batch.select("labels")[:, None]
        later = index[:, None] > 1  # for token 1, the previous token is the sink
        return [(index[:, None] == index + 1) & later, labels, (index == 0) & later]

    def copies(batch: Batch) -> list[Tensor]:
        return [source[batch.ids, : batch.width, None] == torch.arange(batch.width)]

    own = _mass(engine, prompts, layers, prompts.real, patterns)
    induction = _mass(engine, repeating, layers, source >= 0, copies)
    values, control = (torch.cat([a[:1], b, a[1:]]) for a, b in zip(own, induction, strict=True))
    return Grid(
        values=values,
        control=control,
        control_name=_EVEN,
        measures=["previous token", "induction", "labels", "sink"],
        rows=[str(layer) for layer in layers],
        columns=[str(head) for head in range(values.shape[2])],
        names=["layer", "head"],
        heading="Heads with known patterns",
        explanation="The share of each head's attention on the previous token; on the token that followed an "
        "earlier occurrence, in prompts that repeat themselves; from the last token on the labels; and on "
        f"the first token. A pattern does not show that the head matters. {_SIGNED}",
        queries=prompts.queries,
        settings=engine.describe(prompts),
    )


@analysis
def attention_shares(
    model: TransformerBridge,
    prompts: Prompts,
    heads: Iterable[Head],
    *,
    by: str = "role",
    positions: Positions = "last",
    scheme: Scheme | None = None,
    **options: Unpack[RunOptions],
) -> Grid:
    """The attention of ``heads`` from ``positions``, summed ``by`` ``role`` or ``demonstration``."""
    engine, prompts, chosen = Engine(model, **options), prompts.under(scheme), checked_heads(model, heads)
    one_of("by", by, ("role", "demonstration"))
    if by == "role":
        spans = {name: torch.isin(prompts.roles, torch.tensor(roles)) for name, roles in _ROLES.items()}
    else:
        spans = {str(demo): prompts.demos == demo for demo in range(int(prompts.shots.max()))}
    spans, askers = {name: span for name, span in spans.items() if span.any()}, prompts.select(positions)
    if not spans or not askers.any(1).all():
        raise ValueError("Some prompts have no demonstrations, or none of the positions to attend from.")
    layer, head = (list(part) for part in zip(*chosen, strict=True))
    found = _mass(
        engine, prompts, layer, askers, lambda batch: [batch.select(s)[:, None] for s in spans.values()]
    )
    # A prompt that lacks one of the spans has no share for it, which is a share of zero.
    values, control = (part[:, layer, head].nan_to_num().transpose(0, 1)[None] for part in found)
    return Grid(
        values=values,
        control=control,
        control_name=_EVEN,
        measures=["share of attention"],
        rows=list(map(head_name, chosen)),
        columns=list(spans),
        names=["head", by],
        heading=f"Attention by {by}",
        explanation=f"Where a head looks does not show what it contributes. {_SIGNED}",
        queries=prompts.queries,
        settings=engine.describe(prompts),
    )
