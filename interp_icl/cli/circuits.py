"""``interp-icl circuits``"""

import sys
from dataclasses import replace
from typing import Annotated, Any

from typer import Option

import interp_icl as icl
from interp_icl.cli import common
from interp_icl.cli.inputs import Counts, Inputs, command

_SEARCH_PROMPTS = Counts(text=96, regression=256)
_HEAD_PROMPTS = 32


@command(
    "circuit",
    "edges",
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
    size: Annotated[
        int | None, Option(help="How many edges the circuit has.  [default: enough to remove 90% of the KL]")
    ] = None,
    by_role: Annotated[bool, Option("--by-role", help="Keep each edge only at some roles of token.")] = False,
    edges: Annotated[bool, Option(help="Search for the circuit of edges.")] = True,
    top: Annotated[int, Option(help="How many top heads have their paths traced.")] = 6,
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
    """Find the task's circuit of edges, trace the paths between the top heads, and see what heads do."""
    if not edges and (size is not None or by_role):
        raise ValueError("--size and --by-role are for the circuit of edges, which --no-edges leaves out.")
    model, prompts, other = inputs.model_prompts_and_reference(reference, positions, _SEARCH_PROMPTS)
    options: dict[str, Any] = {"metric": metric, "seed": inputs.seed, "memory_gb": inputs.memory_gb}
    searched = {}
    if edges:
        try:
            searched["edges"] = icl.find_circuit(
                model, prompts, reference=other, size=size, by_role=by_role, **options
            )
        except ValueError as refusal:
            if size is not None or by_role:
                raise
            common.say(f"The report will have no circuit of edges. {refusal}", sys.stderr)
    if model.tokenizer is not None and inputs.n is None and not inputs.shared:
        prompts, other = prompts[:_HEAD_PROMPTS], other and other[:_HEAD_PROMPTS]
    report = icl.study_circuit(
        model, prompts, top, positions=positions, method=common.choice(method), reference=other, **options
    )
    if not searched:
        return report
    leading = "controls", "edges", "circuit", "retained"
    return replace(report, results=searched | report.results, leading=leading, pictured="edges")
