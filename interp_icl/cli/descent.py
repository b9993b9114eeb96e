"""``interp-icl dual`` and ``interp-icl gradients``"""

from typing import Annotated

from typer import Option

import interp_icl as icl
from interp_icl.cli.inputs import Counts, Inputs, command


@command("dual", "untrained", "stacked", "bound", "features")
def dual(
    inputs: Inputs, layer: Annotated[int | None, Option(help="Only this layer.  [default: all]")] = None
) -> "icl.Report":
    """Rebuild each head as one gradient step on a dual model, and split its output."""
    model, [prompts] = inputs.model_and_prompts(n=Counts(text=32, regression=256))
    return icl.study_dual(model, prompts, layer, inputs.seed, memory_gb=inputs.memory_gb)


@command("similarity", "accuracy", "recall", "order", "sparsity", "algorithms", "layers", "anisotropic")
def gradients(
    inputs: Inputs,
    rate: Annotated[
        float | None, Option(help="A language model's fine-tuning rate.  [default: chosen on 16 prompts]")
    ] = None,
) -> "icl.Report":
    """Compare in-context learning with explicit descent: algorithms for a run, else fine-tuning."""
    model, [prompts] = inputs.model_and_prompts(n=Counts(text=64, regression=2048))
    return icl.study_gradients(model, prompts, rate=rate, seed=inputs.seed, memory_gb=inputs.memory_gb)
