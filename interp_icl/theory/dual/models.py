"""An attention head as one step of gradient descent on a dual model (Ren and Liu)."""

from collections.abc import Callable, Sequence
from typing import Any, Unpack

import torch
import torch.nn.functional as F
from torch import Tensor
from transformer_lens import TransformerBridge

from interp_icl.checks import check_result_size, whole_number
from interp_icl.engine.calls import RunOptions, analysis
from interp_icl.engine.fast.attending import Attending
from interp_icl.engine.placement import Reads
from interp_icl.engine.readouts import widen
from interp_icl.engine.runner import Engine
from interp_icl.engine.sources import Recording, activations
from interp_icl.engine.writes import head_writes
from interp_icl.methods.heads.ablator import checked_heads
from interp_icl.models.anatomy import uses_softmax
from interp_icl.models.loading import untrained_like
from interp_icl.prompts.core import Prompts, Scheme
from interp_icl.results.base import Result
from interp_icl.results.heads import Head, head_name
from interp_icl.results.lines import Lines
from interp_icl.results.report import Report
from interp_icl.theory.dual import learner as dual
from interp_icl.theory.dual.held_mlp import held_mlp
from interp_icl.theory.dual.result import DualModel, relative

MAX_FEATURES = 100_000
_FEATURE_NUMBERS = 2**20  # computed at once, to stay in the cache
_POOL_TOKENS = 2048
_DRAWS = 200


def _watch(
    engine: Engine,
    prompts: Prompts,
    layers: Sequence[int],
    measure: Callable[[Attending], Sequence[Tensor]],
    about: Any = None,
) -> dict[int, list[Tensor]]:
    """For each layer, what ``measure`` gives [prompt, ...], and then the heads' outputs at the last token."""
    if prompts.shots.min() < 1:
        raise ValueError("A dual model is trained on the demonstrations, and some prompts have none.")
    found = Recording(prompts.token_at("last"))

    def look(attending: Attending) -> dict[str, Tensor]:
        return {str(i): t for i, t in enumerate(measure(attending))} if attending.layer in layers else {}

    engine.read(
        prompts, Reads([("z", layer) for layer in layers], found.wanted, found.store, watch=look, about=about)
    )
    names = [*map(str, range(len(found.tables) // len(layers) - 1)), "z"]
    return {layer: [widen(found.tables[name, layer].cpu()) for name in names] for layer in layers}


def _step(attending: Attending, shots: int, features: int | None, seed: int) -> list[Tensor]:
    """The trained prediction, kernel attention, the initial prediction and the updates."""
    prompts, (keys, values) = attending.layout.prompts, attending.keys_and_values()
    last, demos = prompts.last[:, None], prompts.demos[:, None].to(keys.device)
    if features is None:  # in a basis whose first axis is the query's feature, only that axis is read
        weights = attending.pattern(last, keys)
        before, after = dual.trained(weights.mT, values, demos >= 0)
    else:
        generator, root = torch.Generator().manual_seed(seed), attending.scale**0.5
        device = "cpu" if keys.is_mps else keys.device  # Apple's GPUs have no float64
        directions = torch.randn(features, keys.shape[3], generator=generator).to(device, torch.float64)
        seen = (own.expand(keys.shape[:3]) for own in (attending.visible(last)[:, :, 0], demos))
        inputs = [
            own.flatten(0, 1).to(device)
            for own in (attending.queries(last) * root, keys * root, values, *seen)
        ]
        found, heads = [], max(1, _FEATURE_NUMBERS // (features * keys.shape[2]))
        for query, own, held, visible, demo in zip(*(part.split(heads) for part in inputs), strict=True):
            asked, mapped = dual.random_features(query.double(), own.double(), visible, directions)
            found.append(
                [asked @ part for part in (mapped.mT, *dual.trained(mapped, held.double(), demo >= 0))]
            )
        columns = zip(*found, strict=True)
        weights, before, after = (torch.cat(own).unflatten(0, keys.shape[:2]).to(values) for own in columns)
    members = demos[:, :, None] == torch.arange(shots, device=keys.device)[:, None]
    return [after[:, :, 0], (weights @ values)[:, :, 0], before[:, :, 0], (weights * members) @ values]


def _layers(model: TransformerBridge, layer: int | None) -> Sequence[int]:
    depth = len(model.blocks)
    return range(depth) if layer is None else [whole_number("layer", layer, 0, depth - 1)]


def _check_features(model: TransformerBridge, counts: Sequence[int], seed: int) -> None:
    whole_number("The number of counts", len(counts), 1), whole_number("seed", seed, 0)
    for count in counts:
        whole_number("features", count, 1, MAX_FEATURES)
    if not uses_softmax(model):
        raise ValueError("Random features approximate a softmax, and this model's attention has none.")


@analysis
def dual_model(
    model: TransformerBridge,
    prompts: Prompts,
    layer: int | None = None,
    *,
    features: int | None = None,
    through_mlp: bool = False,
    scheme: Scheme | None = None,
    seed: int = 0,
    **options: Unpack[RunOptions],
) -> DualModel:
    """Train each head's dual model by one autograd step on the demonstrations, and predict at the last token.

    Args:
        layer: By default all layers, whose heads then follow each other along the head axis.
        features: Use this many random features in place of the exact kernel.
        through_mlp: Predict the layer's MLP output, with its gates held as they are at that token.
    """
    engine, prompts, layers = Engine(model, **options), prompts.under(scheme), _layers(model, layer)
    if features is not None:
        _check_features(model, [features], seed)
    check_result_size(len(prompts) * len(layers) * engine.planner.width * (int(prompts.shots.max()) + 5))
    found = _watch(
        engine,
        prompts,
        layers,
        lambda own: _step(own, int(prompts.shots.max()), features, seed),
        (features, seed),
    )
    bare, site = prompts.zero_shot(), "mlp_out" if through_mlp else "z"
    if through_mlp:
        found = _through_mlps(engine, prompts, found)
    alone = activations(engine, bare, [(site, i) for i in layers], bare.token_at("last"))
    rows = [[*found[i], widen(own.cpu())] for i, own in zip(layers, alone, strict=True)]
    width = max(row[0].shape[-1] for row in rows)
    joined = [
        torch.cat([F.pad(t, (0, width - t.shape[-1])) for t in own], 1) for own in zip(*rows, strict=True)
    ]
    names: Any = ("output", "kernel", "initial", "updates", "actual", "zero_shot")
    heads = [(i, -1) for i in layers] if through_mlp else checked_heads(model, None)
    return DualModel(
        **dict(zip(names, joined, strict=True)),
        heads=[list(head) for head in heads if head[0] in layers],
        queries=prompts.queries,
        settings={"features": features, "through_mlp": through_mlp, "seed": seed} | engine.describe(prompts),
    )


def _through_mlps(
    engine: Engine, prompts: Prompts, found: dict[int, list[Tensor]]
) -> dict[int, list[Tensor]]:
    """The step is linear in the values, so mapping its parts is the same as training on mapped values."""
    places = [(site, layer) for layer in found for site in ("resid_pre", "attn_out", "mlp_out")]
    read = iter(activations(engine, prompts, places, prompts.token_at("last")))
    mapped = {}
    for layer, (output, kernel, initial, updates, z) in found.items():
        before, attn_out, actual = next(read), next(read), widen(next(read).cpu())
        state = (before + attn_out)[:, 0]
        parts = torch.cat(
            [torch.stack([output, kernel, initial], 1) - z[:, None], updates.transpose(1, 2)], 1
        )
        writes = head_writes(engine.model, layer, z.to(state), attn_out, parts.to(state.device)).sum(2)
        own = held_mlp(engine.model, layer, state, writes).cpu()[:, None]
        mapped[layer] = [*own[:, :, 1:4].unbind(2), own[:, :, 4:] - own[:, :, :1], actual]
    return mapped


@analysis
def dual_features(
    model: TransformerBridge,
    prompts: Prompts,
    layer: int,
    counts: Sequence[int] = (16, 64, 256, 1024, 4096),
    *,
    seed: int = 0,
    **options: Unpack[RunOptions],
) -> Lines:
    """The two errors of random features against their number, each as a mean over heads."""
    engine, counts = Engine(model, **options), sorted(counts)
    _check_features(model, counts, seed)

    def measure(attending: Attending) -> list[Tensor]:
        values = attending.keys_and_values()[1]
        visible = attending.visible(attending.layout.prompts.last[:, None]).to(values)
        steps = [torch.stack(_step(attending, 0, count, seed)[:2]) for count in counts]
        return [*torch.stack(steps, 2), (visible @ values / visible.sum(3, keepdim=True))[:, :, 0]]

    [(output, kernel, mean, z)] = _watch(
        engine, prompts, _layers(model, whole_number("layer", layer, 0)), measure, (counts, seed)
    ).values()
    lines = {
        "dual against kernel attention": relative(output - kernel, kernel),
        "kernel attention against softmax": relative(kernel - z[:, None], z[:, None]),
        "even attention against softmax": relative(mean - z, z)[:, None].expand(kernel.shape[:3]),
    }
    return Lines.of(
        {name: errors.mean(2).T for name, errors in lines.items()},
        counts,
        labels=["random features", "relative error"],
        heading=f"Random features in layer {layer}",
        explanation="The first error is rounding: that is an identity. The second is the approximation, and "
        "is of no use unless it is below that of even attention. It is conditional on one draw of features.",
        base="kernel attention against softmax",
        queries=prompts.queries,
        settings={"seed": seed} | engine.describe(prompts),
    )


@analysis
def stacked_dual(model: TransformerBridge, prompts: Prompts, **options: Unpack[RunOptions]) -> Lines:
    """Put a dual model in place of every head at every token, each layer fed by the one before."""
    engine, last = Engine(model, **options), prompts.token_at("last")
    places = [("resid_post", layer) for layer in _layers(model, None)]
    true, lines = widen(torch.cat(activations(engine, prompts, places, last), 1).cpu()), {}
    for name, steps in {"after one step": 1, "with no step": 0}.items():

        def predict(attending: Attending, steps: int = steps) -> Tensor:
            own, (keys, values) = attending.layout.prompts, attending.keys_and_values()
            weights = attending.pattern(torch.arange(keys.shape[2]).expand_as(own.roles), keys)
            return dual.trained(weights.mT, values, own.demos[:, None].to(keys.device) >= 0)[steps]

        states = Recording(last)
        engine.read(prompts, Reads(places, last, states.store, attention=predict))
        lines[name] = relative(torch.cat([states.tables[place] for place in places], 1).cpu() - true, true).T
    return Lines.of(
        lines,
        range(len(places)),
        labels=["after layer", "relative error"],
        heading="Dual models in place of all heads",
        explanation="The last token's state, against the model's own. That rounding errors do not build up "
        "is an identity. Each layer and token has its own dual model: this is not descent on one objective.",
        queries=prompts.queries,
        settings=engine.describe(prompts),
    )


@analysis
def dual_bound(
    model: TransformerBridge, prompts: Prompts, head: Head, *, seed: int = 0, **options: Unpack[RunOptions]
) -> Lines:
    """The dual loss's generalisation gap and its bound, for samples of the prompts' demonstrations."""
    engine, [(layer, unit)] = Engine(model, **options), checked_heads(model, [head])
    prompts = prompts[: max(1, int(((prompts.demos >= 0).sum(1).cumsum(0) <= _POOL_TOKENS).sum()))]
    shown, shots, softmax = prompts.demos >= 0, int(prompts.shots.max()), uses_softmax(model)

    def collect(attending: Attending) -> list[Tensor]:
        keys, values = (part[:, unit].cpu().double() for part in attending.keys_and_values())
        return [
            F.pad(t, (0, 0, 0, shown.shape[1] - t.shape[1])) for t in (keys * attending.scale**0.5, values)
        ]

    keys, values = (part[shown] for part in _watch(engine, prompts, [layer], collect)[layer][:2])
    kernel = keys @ keys.T
    kernel = (kernel - kernel.max()).exp() if softmax else kernel
    owner = (torch.arange(len(prompts))[:, None] * shots + prompts.demos)[shown].unique(return_inverse=True)[
        1
    ]
    means = F.normalize(F.one_hot(owner).double(), 1, dim=0)
    unit_size = values.square().sum(1).max() * (kernel.diagonal() @ means).mean()
    gram, pool = means.T @ (kernel * (values @ values.T)) @ means / unit_size, means.shape[1]
    counts, generator, columns = (1, 4, 16, 64, 256, 1024), torch.Generator().manual_seed(seed), []
    for count in counts:
        picks = torch.randint(pool, (_DRAWS, count), generator=generator)
        sample = gram.new_zeros(_DRAWS, pool).scatter_add_(1, picks, gram.new_ones(picks.shape)) / count
        size, overlap = ((sample @ gram) * sample).sum(1), sample @ gram.mean(1)
        gap = (size - 2 * overlap + gram.mean()).clamp(min=0).sqrt()
        excess = gram.mean().sqrt() - (overlap / size.sqrt()).nan_to_num()
        columns.append(torch.stack([torch.full_like(gap, count**-0.5), gap, excess.clamp(min=0)]))
    return Lines.of(
        dict(zip(("bound on the mean gap", "gap", "excess risk"), torch.stack(columns, 1), strict=True)),
        counts,
        labels=["demonstrations", "dual loss"],
        heading=f"Generalisation of the dual model of {head_name((layer, unit))}",
        explanation=f"Each of {_DRAWS} samples is drawn with replacement from the prompts' demonstrations. "
        "Losses are in units of the bound for one. The bound is a theorem, and says nothing about task "
        "accuracy.",
        log=True,
        settings={"over": f"{_DRAWS} samples", "seed": seed} | engine.describe(prompts),
    )


@analysis
def study_dual(
    model: TransformerBridge,
    prompts: Prompts,
    layer: int | None = None,
    seed: int = 0,
    **options: Unpack[RunOptions],
) -> Report:
    """The dual model of ``layer``, or of all, with its controls. ``interp-icl dual`` is this."""
    middle, few = len(model.blocks) // 2 if layer is None else layer, prompts[:8]
    results: dict[str, Result] = {
        "dual": dual_model(model, prompts, layer, **options),
        "untrained": dual_model(untrained_like(model, seed), prompts, layer, **options),
        "stacked": stacked_dual(model, few, **options),
        "bound": dual_bound(model, prompts, (middle, 0), seed=seed, **options),
    }
    if uses_softmax(model):
        results["features"] = dual_features(model, few, middle, seed=seed, **options)
    return Report(f"Dual models: {model.cfg.model_name}", results, "dual")
