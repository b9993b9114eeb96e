"""Summaries of where heads look, over many prompts."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Literal, Unpack, get_args

import torch
from torch import Tensor
from transformer_lens import TransformerBridge

from interp_icl.checks import one_of
from interp_icl.engine.batches import Batch, Reads
from interp_icl.engine.calls import RunOptions, analysis
from interp_icl.engine.plans import task_choices
from interp_icl.engine.runner import Engine
from interp_icl.engine.sites import Place
from interp_icl.engine.sources import Recording
from interp_icl.methods.heads.naming import checked_heads
from interp_icl.models.anatomy import head_counts
from interp_icl.prompts.core import Positions, Prompts, Scheme
from interp_icl.results.grids import Grid
from interp_icl.results.heads import Head, head_name
from interp_icl.results.labels import distinct

_EVEN = "attention spread evenly over the visible tokens"
_SIGNED = "Weights that are not a softmax count by their size, over the sum of sizes in their row."
_ROLES = {"BOS": "bos"} | {name: name for name in ("text", "template", "inputs", "labels", "query")}
Grouping = Literal["role", "demonstration", "span", "class"]


def _mass(
    engine: Engine,
    prompts: Prompts,
    layers: Sequence[int],
    askers: Tensor,
    pairs: Callable[[Batch], Sequence[Tensor]],
) -> Tensor:
    """The share of attention on some pairs of tokens, and if it were even [2, set, layer, head, prompt].

    ``pairs`` gives a mask [prompt, query pos, key pos] for each set. Only ``askers`` that have a pair count.
    """
    counts = head_counts(engine.model)
    shares = Recording(prompts.token_at("last"))

    @lru_cache(maxsize=1)
    def keys_of(batch: Batch) -> Tensor:
        asking = batch.select(askers)
        shape = len(batch.ids), batch.width, batch.width
        return torch.stack([mask.expand(shape)[asking] for mask in pairs(batch)], 2).float()

    def mean_share(batch: Batch, weights: Tensor) -> Tensor:
        """From [asking token, head, key] to [prompt, head, set]."""
        owners = batch.select(askers).nonzero()[:, 0]
        keys = keys_of(batch).to(weights.device)

        def by_prompt(rows: Tensor) -> Tensor:
            return torch.zeros(len(batch.ids), *rows.shape[1:]).index_add_(0, owners, rows.cpu())

        of_tokens = weights @ keys / weights.sum(2, keepdim=True).clamp(min=1e-30)
        return by_prompt(of_tokens) / by_prompt(keys.amax(1, keepdim=True))

    @lru_cache(maxsize=2)
    def even_share(batch: Batch, first_layer: bool) -> Tensor:
        visible = batch.prompts.visible(layer=0 if first_layer else 1)
        return mean_share(batch, visible[batch.select(askers)][:, None].float())

    def average(batch: Batch, place: Place, weights: Tensor) -> Tensor:
        """[prompt, head, (the head's own, even attention), set]"""
        actual = mean_share(batch, weights.float().abs())
        return torch.stack([actual, even_share(batch, place[1] == 0).expand_as(actual)], 2)

    places = [("pattern", layer) for layer in dict.fromkeys(layers) if counts[layer]]
    engine.read(prompts, Reads(places, askers, shares.store, average))
    sets = shares.tables[places[0]].shape[3]
    both = torch.full((2, sets, len(counts), max(counts), len(prompts)), torch.nan)
    for (_, layer), table in shares.tables.items():
        both[:, :, layer, : counts[layer]] = table.cpu().permute(2, 3, 1, 0)
    return both


def induction_shares(engine: Engine, like: Prompts, seed: int) -> Tensor:
    """The induction score, and that of even attention [2, 1, layer, head, prompt], on as many prompts."""
    repeating, asking = like.origin.repeating(engine.model, like, seed)

    def copies(batch: Batch) -> list[Tensor]:
        return [repeating.origin.copied(batch.prompts)]

    return _mass(engine, repeating, range(len(engine.model.blocks)), asking, copies)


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
    example; for a token task, the given prompts.
    """
    engine = Engine(model, **options)
    prompts = prompts.under(scheme)
    layers = range(len(model.blocks))

    def patterns(batch: Batch) -> list[Tensor]:
        index = torch.arange(batch.width)
        labels = batch.select("last")[:, :, None] & batch.select("labels")[:, None]
        later = index[:, None] > 1  # for token 1, the previous token is the sink
        return [(index[:, None] == index + 1) & later, labels, (index == 0) & later]

    on_prompts = _mass(engine, prompts, layers, prompts.real, patterns)
    induction = induction_shares(engine, prompts, seed)
    values, control = torch.cat([on_prompts[:, :1], induction, on_prompts[:, 1:]], 1)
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
    by: Grouping = "role",
    positions: Positions = "last",
    scheme: Scheme | None = None,
    **options: Unpack[RunOptions],
) -> Grid:
    """The attention of ``heads`` from ``positions``, ``by`` ``role``, ``demonstration`` or ``span``.

    ``by="class"`` groups the label tokens by their label, and also by whether it is the query's answer.
    """
    engine = Engine(model, **options)
    prompts = prompts.under(scheme)
    chosen = checked_heads(model, heads)
    one_of("by", by, get_args(Grouping))
    groups = _groups(prompts, by)
    spans = {name: selection for name, selection in groups.items() if prompts.select(selection).any()}
    askers = prompts.select(positions)
    if not spans or not askers.any(1).all():
        raise ValueError(f"Some prompts have no tokens to group by {by}, or none to attend from.")

    def keys_of(batch: Batch) -> list[Tensor]:
        return [batch.select(selection)[:, None] for selection in spans.values()]

    layers = [layer for layer, _ in chosen]
    shares = _mass(engine, prompts, layers, askers, keys_of)[:, :, layers, [head for _, head in chosen]]
    # A prompt that lacks one of the spans has no share for it, which is a share of zero.
    values, control = shares.nan_to_num().transpose(1, 2)[:, None]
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


def _groups(prompts: Prompts, by: Grouping) -> Mapping[str, Positions]:
    if by == "demonstration":
        return {str(demo): f"demonstrations[{demo}]" for demo in range(int(prompts.shots.max()))}
    if by == "span":
        return {name: name for name in prompts.origin.span_names}
    return _ROLES if by == "role" else _labels_by_class(prompts)


def _labels_by_class(prompts: Prompts) -> dict[str, Tensor]:
    choices = task_choices(prompts)
    places = {name: place for place, name in enumerate(choices.names)}
    shown = torch.full((len(prompts), int(prompts.shots.max()) + 1), -1)  # the last is for other tokens
    for row, item in zip(shown, prompts.items, strict=True):
        for demo, (_, label) in enumerate(item.demonstrations):
            row[demo] = places.get(label if isinstance(label, str) else str(int(label)), -1)
    is_label = prompts.select("labels")
    classes = shown.gather(1, prompts.demos.long() % shown.shape[1]).where(is_label, -1)
    is_answer = choices.right.gather(1, classes.clamp(min=0)) & (classes >= 0)
    names = distinct([*choices.names, "the answer's class", "other classes"])
    masks = [*(classes == place for place in places.values()), is_answer, is_label & ~is_answer]
    return dict(zip(map(str, names), masks, strict=True))
