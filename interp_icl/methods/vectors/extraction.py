"""Can one vector stand in for the demonstrations?"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Literal, NamedTuple, Unpack, get_args

import torch
from torch import Tensor
from transformer_lens import TransformerBridge

from interp_icl.checks import one_of, whole_number
from interp_icl.engine.calls import RunOptions, analysis
from interp_icl.engine.edits import Edit
from interp_icl.engine.metrics import (
    ACCURACY,
    LABEL_ACCURACY,
    PROB,
    SQUARED_ERROR,
    Metric,
    MetricLike,
    correctness,
    resolved,
)
from interp_icl.engine.plans import Plan
from interp_icl.engine.readouts import widen
from interp_icl.engine.runner import Engine
from interp_icl.engine.writes import head_writes
from interp_icl.methods.heads.ablation import RANDOM_DRAWS
from interp_icl.methods.heads.naming import checked_heads, head_grid
from interp_icl.methods.vectors.soft_tokens import learn_soft_tokens
from interp_icl.methods.vectors.vector import (
    CONSTANT,
    CONTROL,
    RANDOM,
    RANDOM_HEADS,
    SHUFFLED,
    WITH_VECTOR,
    WRONG_LABELS,
    ZERO_SHOT,
    ConceptVector,
    Injection,
)
from interp_icl.models.anatomy import attention_layers, fingerprint
from interp_icl.progress import progress_bar
from interp_icl.prompts.answers import best_constant
from interp_icl.prompts.core import Prompts, Role
from interp_icl.results.heads import Head, most_harmful
from interp_icl.tasks.splits import Sizes, Split, split

HEAD_COUNTS = (1, 2, 5, 10, 20, 40, 80)
Recipe = Literal["heads", "state", "soft-tokens"]
Ranking = Literal["shuffled labels", "zero-shot"]
RANKINGS = get_args(Ranking)
_LAYERS_KEPT = 6
_CONTROL_PROMPTS = 32
_SOFT_STEPS, _SOFT_CHECK = 60, 10


@dataclass
class _Found:
    """The chosen injection, its recipe on an unrelated task and on wrong labels, and what only heads have."""

    injection: Injection
    unrelated: Tensor
    mislabelled: Tensor
    heads: list[Head] = field(default_factory=list)
    effects: Tensor | None = None
    random_heads: list[Tensor] = field(default_factory=list)
    ranking: str | None = None


@analysis
@torch.inference_mode(False)
def concept_vector(
    model: TransformerBridge,
    task: Any,
    *,
    method: Recipe = "heads",
    heads: int | None = None,
    layer: int | None = None,
    rank_on: Ranking | None = None,
    rank_with: Sequence[Any] = (),
    other: Any = None,
    shots: int = 10,
    n: int = 128,
    metric: MetricLike = None,
    seed: int = 0,
    layout: dict[str, Any] | None = None,
    **options: Unpack[RunOptions],
) -> ConceptVector:
    """Extract a vector that makes the model do a task with no examples, and test it on held-out queries.

    Args:
        task: A ``TextTask``, or a ``RegressionTask``, of which the seed draws one function.
        method: ``heads`` sums the mean outputs of the heads with the largest indirect effect. ``state`` is
            the mean residual state. ``soft-tokens`` learns embeddings for the query's template tokens.
        heads, layer: The number of heads, and the layer. By default they are chosen on validation pairs.
        rank_on: The prompts whose indirect effects rank the heads: ``shuffled labels``, as published, or
            ``zero-shot``. By default that is chosen on validation pairs too.
        rank_with: Further tasks. Heads are ranked by their mean effect over all of them and ``task``.
        other: The task whose vector is a control. By default a built-in one, or another function.
        n: The most test prompts.
        metric: What the test scores; by default accuracy, or squared error. It takes no part in any choice.
        layout: Keywords of ``task.prompts``: ``template``, ``instruction``, ``chat`` and so on.
    """
    engine = Engine(model, **options)
    one_of("method", method, get_args(Recipe))
    if method != "heads" and (heads is not None or rank_on or rank_with):
        raise ValueError("heads=, rank_on= and rank_with= are for method='heads'.")
    one_of("rank_on", rank_on or RANKINGS[0], RANKINGS)
    if method == "soft-tokens" and layer is not None:
        raise ValueError("Soft tokens are embeddings, and have no layer.")
    depth = len(model.blocks)
    total = len(checked_heads(model, None))
    layers = range(depth) if layer is None else [whole_number("layer", layer, 0, depth - 1)]
    counts = HEAD_COUNTS if heads is None else [whole_number("heads", heads, 1, total)]
    sizes = Sizes(test=whole_number("n", n, 2))
    parts = split(
        model, task, [other, *rank_with], whole_number("shots", shots, 2), sizes, seed, layout or {}
    )
    record = resolved(correctness(parts.test) if metric is None else metric, parts.test, model)
    generator = torch.Generator().manual_seed(seed)
    if method == "heads":
        # With all heads in the sum, random heads would be no control.
        counts = counts if heads else [count for count in counts if count <= max(1, total // 2)][-5:]
        found = _from_heads(
            engine, parts, counts, layers, [rank_on] if rank_on else RANKINGS, seed, generator
        )
    elif method == "state":
        found = _from_states(engine, parts, layers, seed)
    else:
        found = _learnt(engine, parts, seed)
    scores, draws = _test(engine, parts, found, record, seed, generator)
    about = {"method": method, "ranked on": found.ranking, "seed": seed} | record.settings()
    about["labels_right"] = parts.test.shuffled(seed).settings["labels_right"]
    return ConceptVector(
        **found.injection._asdict(),
        name=parts.test.settings["task"],
        fingerprint=fingerprint(model),
        heads=[list(head) for head in found.heads],
        effects=found.effects,
        values=torch.stack(list(scores.values())),
        conditions=list(scores),
        draws=draws,
        queries=parts.test.queries,
        settings=about
        | {"other tasks": [clean.settings["task"] for clean, _ in parts.others]}
        | engine.describe(parts.test),
    )


def _merit(engine: Engine, prompts: Prompts, edits: Sequence[Edit]) -> Tensor:
    """The rise in the answer's probability, or the fall in squared error, under each edit [edit, prompt]."""
    numbers = prompts.output == "number"
    rows = engine.sweep(prompts, [[edit] for edit in edits], SQUARED_ERROR if numbers else PROB)
    return rows[0] - rows[1:] if numbers else rows[1:] - rows[0]


def _validated(engine: Engine, parts: Split, candidates: Sequence[Injection]) -> Tensor:
    """Accuracy plus probability, which breaks ties; or minus the squared error [candidate]."""
    variants = [[candidate.edit()] for candidate in candidates]
    if parts.validation.output == "number":
        return -engine.sweep(parts.validation, variants, SQUARED_ERROR)[1:].mean(1)
    plan = Plan.all_of([metric.plan(parts.validation) for metric in (PROB, ACCURACY)])
    merit: Tensor = engine.follow(plan.then(sum), parts.validation, variants)
    return merit[1:].mean(1)


def _best(engine: Engine, parts: Split, candidates: Sequence[Injection]) -> int:
    return int(_validated(engine, parts, candidates).argmax())


def _mean_states(engine: Engine, prompts: Prompts) -> Tensor:
    """The residual stream at the last token [layer, width]."""
    places = [("resid_post", layer) for layer in range(len(engine.model.blocks))]
    return widen(torch.cat(engine.record(prompts, places, prompts.token_at("last")), 1)).mean(0).cpu()


class _Means(NamedTuple):
    """At the last token: each layer's mean ``z`` [head, d_head], and each head's mean write."""

    outputs: dict[int, Tensor]
    writes: dict[Head, Tensor]

    def summed(self, heads: Sequence[Head]) -> Tensor:
        return torch.stack([self.writes[head] for head in heads]).sum(0)


def _head_means(engine: Engine, prompts: Prompts) -> _Means:
    layers = attention_layers(engine.model)
    means = _Means({}, {})
    places = [(site, layer) for layer in layers for site in ("z", "attn_out")]
    read = engine.record(prompts, places, prompts.token_at("last"))
    for layer, z, attn_out in zip(layers, read[::2], read[1::2], strict=True):
        means.outputs[layer] = widen(z).mean(0).cpu()
        writes = head_writes(engine.model, layer, z, attn_out).mean(0).cpu()
        means.writes.update({(layer, head): write for head, write in enumerate(writes)})
    return means


def _from_heads(
    engine: Engine,
    parts: Split,
    counts: Sequence[int],
    layers: Sequence[int],
    rankings: Sequence[str],
    seed: int,
    generator: torch.Generator,
) -> _Found:
    everyone = checked_heads(engine.model, None)

    def indirect(means: _Means, ranking: Prompts) -> Tensor:
        edits = [Edit("z", layer, [head], "last", "set", means.outputs[layer]) for layer, head in everyone]
        versions = ranking.shuffled(seed), ranking.zero_shot()
        return torch.stack([_merit(engine, version, edits) for version in versions])

    means = _head_means(engine, parts.clean)
    effects = [indirect(means, parts.ranking)]
    effects += [indirect(_head_means(engine, clean), ranking) for clean, ranking in parts.others[1:]]
    grids = torch.stack([head_grid(engine.model, everyone, rows) for rows in torch.cat(effects, 2)])
    ranked = {name: most_harmful(grids[RANKINGS.index(name)], True) for name in rankings}
    if len(layers) > _LAYERS_KEPT:  # a middling head count shortlists the layers
        trials = [means.summed(heads[: counts[len(counts) // 2]]) for heads in ranked.values()]
        merit = _validated(engine, parts, [Injection(vector, i, "add") for vector in trials for i in layers])
        layers = [layers[i] for i in merit.view(len(trials), -1).amax(0).topk(_LAYERS_KEPT).indices]
    choices = [
        (name, ranked[name][:count], layer) for name in rankings for count in counts for layer in layers
    ]
    candidates = [Injection(means.summed(heads), layer, "add") for _, heads, layer in choices]
    best = _best(engine, parts, candidates)
    ranking, chosen, _ = choices[best]
    unrelated = _head_means(engine, parts.others[0][0][:_CONTROL_PROMPTS]).summed(chosen)
    mislabelled = _head_means(engine, parts.clean.shuffled(seed)).summed(chosen)
    orders = [torch.randperm(len(everyone), generator=generator)[: len(chosen)] for _ in range(RANDOM_DRAWS)]
    random = [means.summed([everyone[i] for i in order]) for order in orders]
    return _Found(candidates[best], unrelated, mislabelled, chosen, grids, random, ranking)


def _from_states(engine: Engine, parts: Split, layers: Sequence[int], seed: int) -> _Found:
    """Replacing the state of a token that holds the query would erase the query, so there it is shifted."""
    shift = bool((parts.clean.roles[parts.clean.select("last")] == Role.QUERY_INPUT).any())

    def states(prompts: Prompts) -> Tensor:
        means = _mean_states(engine, prompts)
        return means - states(prompts.zero_shot()) if shift and prompts.shots.max() else means

    clean = states(parts.clean)
    candidates = [Injection(clean[layer].clone(), layer, "add" if shift else "set") for layer in layers]
    best = candidates[_best(engine, parts, candidates)]
    unrelated = states(parts.others[0][0][:_CONTROL_PROMPTS])
    return _Found(best, unrelated[best.layer], states(parts.clean.shuffled(seed))[best.layer])


def _learnt(engine: Engine, parts: Split, seed: int) -> _Found:
    kept: list[list[Tensor]] = []
    lessons = parts.clean.zero_shot(), parts.others[0][0].zero_shot(), parts.misled
    with progress_bar(len(lessons) * _SOFT_STEPS // _SOFT_CHECK, engine.options.progress) as bar:
        for prompts in lessons:
            kept.append([])
            learning = learn_soft_tokens(engine, prompts, seed)
            for offsets in islice(learning, _SOFT_CHECK - 1, _SOFT_STEPS, _SOFT_CHECK):
                kept[-1].append(offsets)
                bar.update()
    candidates = [Injection(offsets, 0, "soft tokens") for offsets in kept[0]]
    best = _best(engine, parts, candidates)
    return _Found(candidates[best], kept[1][best], kept[2][best])


def _test(
    engine: Engine, parts: Split, found: _Found, metric: Metric, seed: int, generator: torch.Generator
) -> tuple[dict[str, Tensor], Tensor]:
    """Each condition's scores, and those of each draw of the random controls [control, draw, prompt]."""
    injection, test = found.injection, parts.test
    vector = injection.vector
    noise = torch.randn(RANDOM_DRAWS, *vector.shape, generator=generator).to(vector)
    noise *= vector.norm(dim=-1, keepdim=True) / noise.norm(dim=-1, keepdim=True)
    groups = {
        WITH_VECTOR: [vector],
        RANDOM_HEADS: found.random_heads,
        f"{RANDOM}vector": list(noise),
        f"{CONTROL}another task's vector": [found.unrelated],
        WRONG_LABELS: [found.mislabelled],
    }
    groups = {name: vectors for name, vectors in groups.items() if vectors}
    variants = [[injection._replace(vector=tried).edit()] for vectors in groups.values() for tried in vectors]
    rows = engine.sweep(test.zero_shot(), variants, metric)
    by_group = dict(zip(groups, rows[1:].split([len(vectors) for vectors in groups.values()]), strict=True))
    draws = torch.stack([of_group for name, of_group in by_group.items() if name.startswith(RANDOM)])
    scores = {ZERO_SHOT: rows[0]} | {name: of_group.mean(0) for name, of_group in by_group.items()}
    if metric.identity in (
        correctness(test).identity,
        LABEL_ACCURACY.identity,
    ):  # a fixed answer has no other
        scores[CONSTANT[test.output == "number"]] = best_constant(test).to(rows)
        if parts.copying is not None:
            scores[f"{CONTROL}copying the input"] = parts.copying.to(rows)
    scores[SHUFFLED], scores[f"{SHUFFLED} + vector"] = engine.sweep(test.shuffled(seed), variants[:1], metric)
    most = int(test.shots.min())
    counts = sorted({*range(1, min(most, 10) + 1), most})
    ladder = engine.score_versions([test.first(count) for count in counts], metric)
    return scores | {f"{count}-shot": row for count, row in zip(counts, ladder, strict=True)}, draws
