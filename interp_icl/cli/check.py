"""``interp-icl check``"""

import interp_icl as icl
from interp_icl.cli.inputs import TASK_OPTIONS, Inputs, command


@command("support", without=(*TASK_OPTIONS, "n", "seed", "memory_gb"))
def check(inputs: Inputs) -> "icl.Report":
    """Test a model's hooks and fast path, and list the analyses that it supports."""
    support = icl.check_model(inputs.model, **inputs.loading())
    return icl.Report(f"Checks: {inputs.model}", {"support": support}, "support")
