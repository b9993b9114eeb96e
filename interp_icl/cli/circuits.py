"""``interp-icl circuits``"""

from typing import Annotated

from typer import Option

import interp_icl as icl
from interp_icl.cli import common
from interp_icl.cli.inputs import Counts, Inputs, command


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
    positions: common.Positions = "all",
    method: common.Method = "mean",
    reference: Annotated[
        str | None,
        Option(
            metavar="FILE_OR_NAME",
            help="The task that ablations and patches draw on.  [default: a control, or the corrupted texts]",
        ),
    ] = None,
    metric: common.Metric = None,
) -> "icl.Report":
    """Trace the paths between the top heads, and see where heads look and what they write."""
    model, prompts, other = inputs.model_prompts_and_reference(
        reference, positions, Counts(text=32, regression=256)
    )
    return icl.study_circuit(
        model,
        prompts,
        top,
        positions=positions,
        method=common.choice(method),
        reference=other,
        metric=metric,
        seed=inputs.seed,
        memory_gb=inputs.memory_gb,
    )
