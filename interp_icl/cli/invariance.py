"""``interp-icl invariance``"""

from typing import Annotated

from typer import Option

import interp_icl as icl
from interp_icl.cli import common
from interp_icl.cli.inputs import Counts, Inputs, command


@command("orders", "properties", "places", without=("scheme",))
def invariance(
    inputs: Inputs,
    scheme: Annotated[
        list[str] | None, Option(help="causal, prefix, bag, invicl, ...  [default: those four; a run's own]")
    ] = None,
    orders: Annotated[int, Option(help="How many orders of the demonstrations.")] = 6,
    metric: common.Metric = None,
) -> "icl.Report":
    """Measure how the order of the demonstrations matters, and check each scheme's properties."""
    model, [prompts] = inputs.model_and_prompts(n=Counts(text=32, regression=256))
    return icl.study_invariance(
        model,
        prompts,
        scheme or None,
        orders=orders,
        metric=metric,
        seed=inputs.seed,
        memory_gb=inputs.memory_gb,
    )
