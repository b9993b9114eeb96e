"""``interp-icl concept`` and ``interp-icl regret``"""

from typing import Annotated

from typer import Option

import interp_icl as icl
from interp_icl.cli import common
from interp_icl.cli.inputs import TASK_OPTIONS, Inputs, command


@command("vector", without=("shared", "sets", "balanced", "scheme"))
def concept(
    inputs: Inputs,
    method: Annotated[str, Option(help="heads, state or soft-tokens.")] = "heads",
    heads: Annotated[int | None, Option(help="How many heads to sum.  [default: chosen]")] = None,
    layer: Annotated[int | None, Option(help="Where to inject.  [default: chosen]")] = None,
    rank_with: Annotated[
        list[str] | None, Option(metavar="FILE_OR_NAME", help="Rank the heads on this task too.")
    ] = None,
    other: Annotated[
        str | None, Option(metavar="FILE_OR_NAME", help="The task whose vector is a control.")
    ] = None,
    metric: common.Metric = None,
) -> "icl.Report":
    """Extract a vector that makes the model do the task with no examples, and test it."""
    ranking_names = rank_with or []
    control_names = [other] if other else []
    model, [task, *further], layout = inputs.model_and_tasks(*ranking_names, *control_names)
    vector = icl.concept_vector(
        model,
        task,
        method=common.choice(method),
        heads=heads,
        layer=layer,
        other=further[-1] if other else None,
        rank_with=further[: len(ranking_names)],
        shots=layout.pop("shots", 10),
        layout=layout,
        metric=metric,
        **inputs.given("n", "seed", "memory_gb"),
    )
    return icl.Report(f"{model.cfg.model_name} on {vector.name}", {"vector": vector}, "vector")


@command("regret", "kl", "posterior", "wrong_labels", without=TASK_OPTIONS)
def regret(
    inputs: Inputs,
    length: Annotated[int | None, Option(help="Points to predict.  [default: 60; a run's own]")] = None,
) -> "icl.Report":
    """Follow the cumulative loss: on a run's own task, or for a language model on series of digits."""
    return icl.study_regret(inputs.loaded(), length=length, **inputs.given("n", "seed", "memory_gb"))
