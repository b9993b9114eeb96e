"""An attention head as one step of gradient descent on a dual model (Ren and Liu)."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Unpack

import torch
import torch.nn.functional as F
from torch import Tensor
from transformer_lens import TransformerBridge

from interp_icl.checks import check_result_size, whole_number
from interp_icl.engine.batches import Reads
from interp_icl.engine.calls import RunOptions, analysis
from interp_icl.engine.fast.attending import Attending
from interp_icl.engine.readouts import widen
from interp_icl.engine.runner import Engine
from interp_icl.engine.sources import Recording
from interp_icl.engine.writes import head_writes
from interp_icl.methods.heads.ablator import checked_heads
from interp_icl.models.anatomy import uses_softmax
from interp_icl.models.loading import untrained_like
from interp_icl.prompts.core import Prompts, Scheme
from interp_icl.results.base import Result
from interp_icl.results.heads import Head, head_name
from interp_icl.results.lines import Lines
from interp_icl.results.report import Report
from interp_icl.theory.dual.bound import DRAWS, gradient_products, sampled_gaps
from interp_icl.theory.dual.held_mlp import held_mlp
from interp_icl.theory.dual.learner import trained
from interp_icl.theory.dual.result import DualModel, relative
from interp_icl.theory.dual.watching import Parts, step, watch

MAX_FEATURES = 100_000
_POOL_TOKENS = 2048
_SAMPLE_SIZES = 1, 4, 16, 64, 256, 1024


def _layers(model: TransformerBridge, layer: int | None) -> Sequence[int]:
    depth = len(model.blocks)
    return range(depth) if layer is None else [whole_number("layer", layer, 0, depth - 1)]


def _check_features(model: TransformerBridge, counts: Sequence[int]) -> None:
    whole_number("The number of counts", len(counts), 1)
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
    engine = Engine(model, **options)
    prompts = prompts.under(scheme)
    layers = _layers(model, layer)
    shots = int(prompts.shots.max())
    if features is not None:
        _check_features(model, [features])
    check_result_size(len(prompts) * len(layers) * engine.planner.width * (shots + 5))
    measure = partial(step, shots=shots, features=features, seed=seed)
    by_layer = watch(engine, prompts, layers, measure, (features, seed))
    if through_mlp:
        by_layer = _through_mlps(engine, prompts, by_layer)
    site = "mlp_out" if through_mlp else "z"
    bare = prompts.zero_shot()
    zero_shot = engine.record(bare, [(site, index) for index in layers], bare.last_tokens())
    for parts, outputs in zip(by_layer.values(), zero_shot, strict=True):
        parts["actual"] = parts.pop(site)
        parts["zero_shot"] = widen(outputs.cpu())
    fields: Any = {name: _side_by_side([by_layer[index][name] for index in layers]) for name in parts}
    heads = [(index, -1) for index in layers] if through_mlp else checked_heads(model, None)
    return DualModel(
        **fields,
        heads=[list(head) for head in heads if head[0] in layers],
        queries=prompts.queries,
        settings={"features": features, "through_mlp": through_mlp, "seed": seed} | engine.describe(prompts),
    )


def _side_by_side(layers: list[Tensor]) -> Tensor:
    """Join along the head axis. Narrower heads are padded with zeros."""
    width = max(heads.shape[-1] for heads in layers)
    return torch.cat([F.pad(heads, (0, width - heads.shape[-1])) for heads in layers], 1)


def _through_mlps(engine: Engine, prompts: Prompts, by_layer: dict[int, Parts]) -> dict[int, Parts]:
    """The step is linear in the values, so mapping its parts is the same as training on mapped values."""
    places = [(site, layer) for layer in by_layer for site in ("resid_pre", "attn_out", "mlp_out")]
    read = dict(zip(places, engine.record(prompts, places, prompts.last_tokens()), strict=True))
    predictions = "output", "kernel", "initial"
    mapped = {}
    for layer, parts in by_layer.items():
        attn_out = read["attn_out", layer]
        state = (read["resid_pre", layer] + attn_out)[:, 0]
        from_z = torch.stack([parts[name] - parts["z"] for name in predictions], 1)
        changes = torch.cat([from_z, parts["updates"].transpose(1, 2)], 1).to(state.device)
        writes = head_writes(engine.model, layer, parts["z"].to(state), attn_out, changes).sum(2)
        outputs = held_mlp(engine.model, layer, state, writes).cpu()[:, None]
        unchanged, predicted, updated = outputs.tensor_split([1, 1 + len(predictions)], 2)
        mapped[layer] = dict(zip(predictions, predicted.unbind(2), strict=True))
        mapped[layer] |= {"updates": updated - unchanged, "mlp_out": widen(read["mlp_out", layer].cpu())}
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
    engine = Engine(model, **options)
    layer = whole_number("layer", layer, 0, len(model.blocks) - 1)
    counts = sorted(counts)
    _check_features(model, counts)

    def measure(attending: Attending) -> Parts:
        steps = [step(attending, 0, count, seed) for count in counts]
        _, values = attending.keys_and_values()
        visible = attending.visible(attending.layout.prompts.last[:, None]).to(values)
        return {
            "output": torch.stack([parts["output"] for parts in steps], 1),
            "kernel": torch.stack([parts["kernel"] for parts in steps], 1),
            "even": (visible @ values / visible.sum(3, keepdim=True)).transpose(1, 2),
        }

    parts = watch(engine, prompts, [layer], measure, (counts, seed))[layer]
    kernel, z = parts["kernel"], parts["z"][:, None]
    lines = {
        "dual against kernel attention": relative(parts["output"] - kernel, kernel),
        "kernel attention against softmax": relative(kernel - z, z),
        "even attention against softmax": relative(parts["even"] - z, z).expand(kernel.shape[:3]),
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


def _dual_attention(attending: Attending, after_step: bool) -> Tensor:
    """What each token's dual models predict [prompt, head, token, width]."""
    prompts = attending.layout.prompts
    keys, values = attending.keys_and_values()
    weights = attending.pattern(torch.arange(keys.shape[2]).expand_as(prompts.roles), keys)
    before, after = trained(weights.mT, values, prompts.demos[:, None].to(keys.device) >= 0)
    return after if after_step else before


@analysis
def stacked_dual(model: TransformerBridge, prompts: Prompts, **options: Unpack[RunOptions]) -> Lines:
    """Put a dual model in place of every head at every token, each layer fed by the one before."""
    engine = Engine(model, **options)
    last = prompts.last_tokens()
    places = [("resid_post", layer) for layer in range(len(model.blocks))]

    def states(attention: Callable[[Attending], Tensor] | None) -> Tensor:
        recording = Recording(last)
        engine.read(prompts, Reads(places, last, recording.store, attention=attention))
        return widen(torch.cat([recording.tables[place] for place in places], 1).cpu())

    actual = states(None)
    lines = {}
    for name, after_step in {"after one step": True, "with no step": False}.items():
        dual = states(partial(_dual_attention, after_step=after_step))
        lines[name] = relative(dual - actual, actual).T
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
    engine = Engine(model, **options)
    [(layer, unit)] = checked_heads(model, [head])
    tokens_so_far = (prompts.demos >= 0).sum(1).cumsum(0)
    prompts = prompts[: max(1, int((tokens_so_far <= _POOL_TOKENS).sum()))]
    shown = prompts.demos >= 0

    def collect(attending: Attending) -> Parts:
        keys, values = (heads[:, unit].cpu().double() for heads in attending.keys_and_values())
        padding = 0, 0, 0, shown.shape[1] - keys.shape[1]
        return {"keys": F.pad(keys * attending.scale**0.5, padding), "values": F.pad(values, padding)}

    parts = watch(engine, prompts, [layer], collect)[layer]
    demonstration = torch.arange(len(prompts))[:, None] * prompts.shots.max() + prompts.demos
    gram = gradient_products(
        parts["keys"][shown], parts["values"][shown], demonstration[shown], uses_softmax(model)
    )
    generator = torch.Generator().manual_seed(seed)
    columns = [sampled_gaps(gram, count, generator) for count in _SAMPLE_SIZES]
    return Lines.of(
        dict(zip(("bound on the mean gap", "gap", "excess risk"), torch.stack(columns, 1), strict=True)),
        _SAMPLE_SIZES,
        labels=["demonstrations", "dual loss"],
        heading=f"Generalisation of the dual model of {head_name((layer, unit))}",
        explanation=f"Each of {DRAWS} samples is drawn with replacement from the prompts' demonstrations. "
        "Losses are in units of the bound for one. The bound is a theorem, and says nothing about task "
        "accuracy.",
        log=True,
        settings={"over": f"{DRAWS} samples", "seed": seed} | engine.describe(prompts),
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
    examined = len(model.blocks) // 2 if layer is None else layer
    few = prompts[:8]
    results: dict[str, Result] = {
        "dual": dual_model(model, prompts, layer, **options),
        "untrained": dual_model(untrained_like(model, seed), prompts, layer, **options),
        "stacked": stacked_dual(model, few, **options),
        "bound": dual_bound(model, prompts, (examined, 0), seed=seed, **options),
    }
    if uses_softmax(model):
        results["features"] = dual_features(model, few, examined, seed=seed, **options)
    return Report(f"Dual models: {model.cfg.model_name}", results, "dual", ("dual", "untrained"))
