"""Take away the MLP of one layer at a time."""

from collections.abc import Sequence
from functools import partial
from typing import Unpack, get_args

from transformer_lens import TransformerBridge

from interp_icl.checks import one_of
from interp_icl.engine.calls import RunOptions, analysis
from interp_icl.engine.edits import Edit
from interp_icl.engine.metrics import MetricLike, resolved
from interp_icl.engine.questions import sweep
from interp_icl.engine.sites import layers_with
from interp_icl.methods import references
from interp_icl.methods.circuits.grids import UNRELATED, layer_grid, named_selections
from interp_icl.methods.references import Method
from interp_icl.prompts.core import Positions, Prompts, Scheme
from interp_icl.results.grids import Grid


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
        range(len(model.blocks)),
        run(prompts),
        None if unrelated is None else run(unrelated),
        {"method": method, "reference": reference and reference.describe(), "seed": seed},
        control_name=UNRELATED,
        names=["layer", "positions"],
        heading=f"Effect of each MLP: {method} ablation",
        explanation="The metric ablated, minus the metric intact.",
    )
