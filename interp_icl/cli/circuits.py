"""``interp-icl circuits``"""

from typing import Annotated

from typer import Option

import interp_icl as icl
from interp_icl.cli import common
from interp_icl.cli.inputs import Inputs, command


@command(
    "circuit",
    "controls",
    "retained",
    "head_scores",
    "attention_by_role",
    "attention_by_demonstration",
    "attribution",
    "patched_heads",
    "patched_layers",
    "knockout",
    "mlps",
    "attention",
)
def circuits(
    inputs: Inputs,
    top: Annotated[int, Option(help="How many heads the circuit has.")] = 6,
    positions: Annotated[
        str, Option(help="Where heads are ablated: all, last, query, inputs or labels.")
    ] = "all",
    method: Annotated[str, Option(help="mean, resample or zero.")] = "mean",
    metric: common.Metric = None,
) -> "icl.Report":
    """Trace the paths between the top heads, and see where heads look and what they write."""
    model, [prompts] = inputs.model_and_prompts(n=(32, 256))
    return icl.study_circuit(
        model,
        prompts,
        top,
        positions=positions,
        method=method,
        metric=metric,
        seed=inputs.seed,
        memory_gb=inputs.memory_gb,
    )
