"""``interp-icl ablate``"""

from typing import Annotated

from typer import Option

import interp_icl as icl
from interp_icl.cli import common
from interp_icl.cli.inputs import Inputs, command, parse_heads


@command("heads", "controls", "top_heads", "specificity", "groups", "attention")
def ablate(
    inputs: Inputs,
    positions: common.Positions = "all",
    method: common.Method = "mean",
    reference: Annotated[
        str | None,
        Option(
            metavar="FILE_OR_NAME",
            help="The task that mean and resample draw on.  [default: random labels, or the corrupted texts]",
        ),
    ] = None,
    metric: common.Metric = None,
    smallest_effect: Annotated[
        float | None, Option(help="A significant head clearly passes this size.  [default: the metric's own]")
    ] = None,
    heads: Annotated[str | None, Option(help="Only these heads, as 5.1,7.10 or L5H1,L7H10.")] = None,
    group: Annotated[
        list[str] | None, Option(metavar="NAME=HEADS", help="Also ablate these together.")
    ] = None,
    top: Annotated[int, Option(help="Top heads to follow up on held-out queries.")] = 10,
    estimate: Annotated[
        bool, Option("--estimate", help="Estimate by gradients; check the top heads.")
    ] = False,
) -> "icl.Report":
    """Find the attention heads that do the in-context learning."""
    chosen = None if heads is None else parse_heads(heads)
    groups = _groups(group or [])
    model, prompts, other = inputs.model_prompts_and_reference(reference, positions)
    if method == "zero" and not reference:  # zeros take nothing from the corrupted texts
        other = None
    return icl.study_heads(
        model,
        prompts,
        heads=chosen,
        groups=groups,
        top=top,
        estimate=estimate,
        method=common.choice(method),
        positions=positions,
        metric=metric,
        smallest_effect=smallest_effect,
        reference=other,
        seed=inputs.seed,
        memory_gb=inputs.memory_gb,
    )


def _groups(entries: list[str]) -> dict[str, list[tuple[int, int]]]:
    groups = {}
    for entry in entries:
        name, _, members = entry.rpartition("=")
        if not name or name in groups:
            raise ValueError(f"Each --group needs a name of its own, as in induction=5.1,5.5; got {entry!r}.")
        groups[name] = parse_heads(members)
    return groups
