"""Take something away in one layer at a time: an MLP, or the attention between two kinds of token."""

from collections.abc import Sequence
from functools import partial
from typing import Unpack, get_args

import torch
from transformer_lens import TransformerBridge

from interp_icl.checks import one_of
from interp_icl.engine.calls import RunOptions, analysis
from interp_icl.engine.edits import Edit
from interp_icl.engine.metrics import MetricLike, resolved
from interp_icl.engine.questions import sweep
from interp_icl.engine.sites import layers_with
from interp_icl.methods import references
from interp_icl.methods.circuits.grids import layer_grid, named_selections
from interp_icl.methods.references import Method
from interp_icl.models.anatomy import attention_layers, uses_softmax
from interp_icl.prompts.core import Positions, Prompts, Scheme, positions_name
from interp_icl.results.grids import Grid

_UNRELATED = "the same change on prompts with random labels"


@analysis
def ablate_mlps(
    model: TransformerBridge,
    prompts: Prompts,
    *,
    positions: Positions | Sequence[Positions] = ("last",),
    method: Method = "mean",
    metric: MetricLike = None,
    reference: Prompts | None = None,
    scheme: Scheme | None = None,
    seed: int = 0,
    **options: Unpack[RunOptions],
) -> Grid:
    """Ablate each layer's MLP at each of the ``positions``. Other options are as for ``ablate_heads``."""
    one_of("method", method, get_args(Method))
    prompts = prompts.under(scheme)
    selections = named_selections(positions)
    reference = references.ablation_reference(prompts, method, reference, seed)
    value = references.replacement(prompts, method, reference)
    variants = {
        (layer, name): Edit("mlp_out", layer, positions=selection, value=value)
        for layer in layers_with(model, "mlp_out")
        for name, selection in selections.items()
    }
    run = partial(sweep, model, variants=variants, metric=resolved(metric, prompts, model), **options)
    unrelated = references.without_task(prompts, seed + 1, selections.values())
    return layer_grid(
        len(model.blocks),
        run(prompts),
        None if unrelated is None else run(unrelated),
        {"method": method, "reference": reference and reference.describe(), "seed": seed},
        control_name=_UNRELATED,
        names=["layer", "positions"],
        heading=f"Effect of each MLP: {method} ablation",
        explanation="The metric ablated, minus the metric intact.",
    )


@analysis
def knock_out(
    model: TransformerBridge,
    prompts: Prompts,
    pairs: Sequence[tuple[Positions, Positions]] | None = None,
    *,
    metric: MetricLike = None,
    reference: Prompts | None = None,
    scheme: Scheme | None = None,
    seed: int = 0,
    **options: Unpack[RunOptions],
) -> Grid:
    """In each layer alone, keep some tokens from attending to others, in all heads.

    A softmax spreads the freed attention over the other keys. Linear and ReLU attention lose those terms.

    Args:
        pairs: ``(the tokens that attend, the tokens that are hidden from them)``. By default that is the
            query with the labels and with the inputs or, in free text, the last token with each span.
        reference: The prompts on which the same knockout is the control; by default with random labels.
    """
    prompts = prompts.under(scheme)
    pairs = _usual_pairs(prompts) if pairs is None else pairs
    if not pairs or any(not isinstance(pair, tuple | list) or len(pair) != 2 for pair in pairs):
        raise ValueError(f"pairs must be a list such as [('query', 'labels')], not {pairs!r}.")
    hidden = -torch.inf if uses_softmax(model) else 0.0
    variants = {
        (layer, f"{positions_name(asking)} to {positions_name(keys)}"): Edit(
            "scores", layer, positions=asking, value=hidden, keys=keys
        )
        for layer in attention_layers(model)
        for asking, keys in pairs
    }
    run = partial(sweep, model, variants=variants, metric=resolved(metric, prompts, model), **options)
    control = references.control_prompts(prompts, reference, seed, [side for pair in pairs for side in pair])
    return layer_grid(
        len(model.blocks),
        run(prompts),
        None if control is None else run(control),
        {"reference": reference and reference.describe(), "seed": seed},
        control_name=_UNRELATED if reference is None else "the same change on the reference prompts",
        names=["layer", "attention"],
        heading="Attention knockout",
        explanation="The metric with that attention blocked in one layer, minus the metric intact. Other "
        "layers can make up for one, so a small effect does not show that the route is unused.",
    )


def _usual_pairs(prompts: Prompts) -> list[tuple[Positions, Positions]]:
    if prompts.shots.any():
        return [("query", keys) for keys in ("labels", "inputs") if prompts.select(keys).any()]
    earlier = prompts.origin.span_names or ["text", "query_input"]
    present = [keys for keys in earlier if (prompts.select(keys) & ~prompts.select("last")).any()]
    if not present:
        raise ValueError("These prompts have no text before their last token that could be hidden from it.")
    return [("last", keys) for keys in present]
