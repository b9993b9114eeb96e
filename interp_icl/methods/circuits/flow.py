"""Which tokens pass information to which, and in which layers?"""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Unpack

import torch
from torch import Tensor
from transformer_lens import TransformerBridge

from interp_icl.checks import whole_number
from interp_icl.engine.calls import RunOptions, analysis
from interp_icl.engine.edits import Edit
from interp_icl.engine.metrics import Metric, MetricLike, resolved
from interp_icl.engine.questions import slopes_at, sweep
from interp_icl.engine.runner import Engine
from interp_icl.methods import references
from interp_icl.methods.circuits.grids import UNRELATED, layer_grid
from interp_icl.models.anatomy import attention_layers, head_counts, uses_softmax
from interp_icl.progress import progress_bar
from interp_icl.prompts.core import Positions, Prompts, Scheme, positions_name
from interp_icl.results.grids import Grid, Saliency

Pair = tuple[Positions, Positions]
"""The tokens that attend, and the tokens that they attend to."""

_OTHER_PAIRS = "all other pairs"
_COPIES_HELD = 8  # of a chunk's patterns: they, their gradients, and the passes that make them


@analysis
def knock_out(
    model: TransformerBridge,
    prompts: Prompts,
    pairs: Sequence[Pair] | None = None,
    *,
    layers: range | Sequence[int | Iterable[int]] | None = None,
    metric: MetricLike = None,
    reference: Prompts | None = None,
    scheme: Scheme | None = None,
    seed: int = 0,
    **options: Unpack[RunOptions],
) -> Grid:
    """Keep some tokens from attending to others, in all heads of one layer or of a range of layers.

    A softmax spreads the freed attention over the other keys. Linear and ReLU attention lose those terms.

    Args:
        pairs: ``(the tokens that attend, the tokens that are hidden from them)``. By default that is the
            query with the labels and with the inputs or, in free text, the last token with each span.
        layers: A range to block at once, or a list with a range or a layer for each row of the result, as
            in ``[range(5), range(7, 12)]``. By default each layer is blocked alone.
        reference: The prompts on which the same knockout is the control; by default with random labels.
    """
    prompts = prompts.under(scheme)
    named = _named_pairs(_usual_pairs(prompts) if pairs is None else pairs)
    blocked = _blocked_layers(model, layers)
    hidden = -torch.inf if uses_softmax(model) else 0.0
    variants = {
        (row, name): [Edit("scores", layer, positions=asking, value=hidden, keys=keys) for layer in together]
        for row, together in enumerate(blocked.values())
        for name, (asking, keys) in named.items()
        if together
    }
    run = partial(sweep, model, variants=variants, metric=resolved(metric, prompts, model), **options)
    control = references.control_prompts(prompts, reference, seed, _sides(named))
    return layer_grid(
        list(blocked),
        run(prompts),
        None if control is None else run(control),
        {"reference": reference and reference.describe(), "seed": seed},
        control_name=UNRELATED if reference is None else "the same change on the reference prompts",
        names=["layer", "attention"],
        heading="Attention knockout",
        explanation="The metric with that attention blocked in a row's layers, minus the metric intact. "
        "Other layers can make up for those, so a small effect does not show that the route is unused.",
    )


def _blocked_layers(model: TransformerBridge, layers: Any) -> dict[str, list[int]]:
    """For each row's name, those of its layers that have attention."""
    depth, attending = len(model.blocks), attention_layers(model)
    if layers is None:
        return {str(layer): [layer] if layer in attending else [] for layer in range(depth)}
    rows = {}
    for entry in [layers] if isinstance(layers, range) or not isinstance(layers, Iterable) else layers:
        listed = entry if isinstance(entry, Iterable) else [entry]
        together = sorted({whole_number("A layer", layer, 0, depth - 1) for layer in listed})
        if not set(together) & set(attending):
            raise ValueError(f"In layers=, {entry!r} holds no layer that has attention.")
        is_range = len(together) == together[-1] - together[0] + 1 > 1
        name = f"{together[0]} to {together[-1]}" if is_range else " and ".join(map(str, together))
        rows[name] = [layer for layer in together if layer in attending]
    whole_number("The number of entries in layers", len(rows), 1)
    return rows


def _named_pairs(pairs: Sequence[Pair]) -> dict[str, Pair]:
    if not pairs or any(not isinstance(pair, tuple | list) or len(pair) != 2 for pair in pairs):
        raise ValueError(f"pairs must be a list such as [('query', 'labels')], not {pairs!r}.")
    return {f"{positions_name(asking)} to {positions_name(keys)}": (asking, keys) for asking, keys in pairs}


def _sides(pairs: Mapping[str, Pair]) -> list[Positions]:
    return [side for pair in pairs.values() for side in pair]


def _usual_pairs(prompts: Prompts) -> list[Pair]:
    if prompts.shots.any():
        return [("query", keys) for keys in ("labels", "inputs") if prompts.select(keys).any()]
    earlier = prompts.origin.span_names or ["text", "query_input"]
    present = [keys for keys in earlier if (prompts.select(keys) & ~prompts.select("last")).any()]
    if not present:
        raise ValueError("These prompts have no text before their last token that could be hidden from it.")
    return [("last", keys) for keys in present]


@analysis
def attention_saliency(
    model: TransformerBridge,
    prompts: Prompts,
    *,
    pairs: Sequence[Pair] | None = None,
    metric: MetricLike = None,
    reference: Prompts | None = None,
    scheme: Scheme | None = None,
    seed: int = 0,
    **options: Unpack[RunOptions],
) -> Saliency:
    """How much the metric depends on the attention between two kinds of token, in each layer.

    A pair of tokens has the size of the sum, over heads, of attention times its gradient (Wang et al., 2023).
    A cell is the mean over the pairs of its kind in which one token can see the other.

    Args:
        pairs: As for ``knock_out``. By default the labels with the inputs, and the last token with the
            labels.
        reference: The prompts on which the same measure is the control; by default with random labels.
    """
    engine = Engine(model, **options)
    prompts = prompts.under(scheme)
    if pairs is None and prompts.select("labels").any() and prompts.select("inputs").any():
        pairs = [("labels", "inputs"), ("last", "labels")]
    named = _named_pairs(_usual_pairs(prompts) if pairs is None else pairs)
    record = resolved(metric, prompts, model)
    control = references.control_prompts(prompts, reference, seed, _sides(named))
    values = _saliency(engine, prompts, named, record)
    if unseen := [
        name for name, cells in zip(named, values[0].unbind(1), strict=False) if cells.isnan().all()
    ]:
        raise ValueError(
            f"No token attends from {unseen[0]} in these prompts. The first of a pair comes later."
        )
    engine.note_plain("gradients take a whole backward pass")
    return Saliency(
        values=values,
        control=None if control is None else _saliency(engine, control, named, record),
        control_name=None if control is None else references.control_name(reference),
        measures=[f"saliency for {record.name}"],
        rows=[str(layer) for layer in range(len(model.blocks))],
        columns=[*named, _OTHER_PAIRS],
        names=["layer", "attention"],
        heading="Attention saliency",
        explanation="The mean size of attention times its gradient, over pairs of tokens. It has no sign and "
        "is only a slope: knock_out measures what happens without that attention.",
        queries=prompts.queries,
        settings=record.settings()
        | {"reference": reference and reference.describe(), "seed": seed}
        | engine.describe(prompts),
    )


def _saliency(engine: Engine, prompts: Prompts, pairs: Mapping[str, Pair], metric: Metric) -> Tensor:
    """[1, layer, kind of pair, prompt], from as many prompts at a time as the memory budget allows."""
    model, width = engine.model, prompts.roles.shape[1]
    engine.check(prompts, [])
    masks = [(prompts.select(asking), prompts.select(keys)) for asking, keys in pairs.values()]
    values = torch.full((1, len(model.blocks), len(pairs) + 1, len(prompts)), torch.nan)
    pattern_bytes = _COPIES_HELD * 4 * sum(head_counts(model)) * width**2
    with progress_bar(len(prompts), engine.options.progress) as bar:
        for ids in torch.arange(len(prompts)).split(max(1, int(engine.planner.budget / pattern_bytes))):
            part = prompts[ids]
            slopes = slopes_at(engine.quiet(), part, "pattern", None, "all", metric, times_activation=True)
            sizes = slopes.values.sum(2).abs()
            kinds = _kinds_of_pair(part, [(asking[ids], keys[ids]) for asking, keys in masks])
            totals = torch.zeros(len(ids), len(slopes.layers), len(kinds))
            totals.index_add_(0, slopes.prompt, torch.einsum("ltk,ptk->tlp", sizes.float(), kinds))
            counts = torch.zeros(len(ids), len(kinds)).index_add_(0, slopes.prompt, kinds.sum(2).T)
            values[0, torch.tensor(slopes.layers)[:, None], :, ids] = (totals / counts[:, None]).transpose(
                0, 1
            )
            bar.update(len(ids))
    return values


def _kinds_of_pair(prompts: Prompts, masks: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
    """1 where a token and a key that it sees are of a kind [kind, token, key]. The last kind is the rest."""
    width = prompts.roles.shape[1]
    kinds = torch.stack([asking[:, :width, None] & keys[:, None, :width] for asking, keys in masks])
    with_rest = torch.cat([kinds, ~kinds.any(0, keepdim=True)])
    return (with_rest & prompts.visible())[:, prompts.real].float()
