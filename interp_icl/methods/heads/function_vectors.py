"""Which heads carry the task to the last token?"""

from typing import Unpack

import torch
from torch import Tensor
from transformer_lens import TransformerBridge

from interp_icl.engine import metrics
from interp_icl.engine.calls import RunOptions, analysis
from interp_icl.engine.edits import Edit
from interp_icl.engine.metrics import MetricLike
from interp_icl.engine.readouts import widen
from interp_icl.engine.runner import Engine
from interp_icl.methods import references
from interp_icl.methods.heads.naming import checked_heads, head_grid
from interp_icl.models.anatomy import attention_layers
from interp_icl.prompts.core import Prompts, Scheme, equality_ids
from interp_icl.results.grids import HeadScores


@analysis
def function_vector_scores(
    model: TransformerBridge,
    prompts: Prompts,
    *,
    metric: MetricLike = None,
    reference: Prompts | None = None,
    scheme: Scheme | None = None,
    seed: int = 0,
    **options: Unpack[RunOptions],
) -> HeadScores:
    """Each head's indirect effect (Todd et al., 2024), on one task or on the tasks of ``mixed_prompts``.

    The head's mean output at the last token, over the task's other queries, is put into a prompt with
    shuffled labels. The score is the change in the metric. The control puts in the mean over such shuffled
    prompts.

    Args:
        metric: By default the answer's probability, or the squared error.
        reference: A corrupted version of each prompt, in place of that with shuffled labels.
    """
    engine = Engine(model, **options)
    prompts = prompts.under(scheme)
    if reference is None and prompts.shots.min() < 1:
        raise ValueError("A function vector comes from demonstrations, and some of these prompts have none.")
    corrupted = references.corrupted_run(prompts, reference, seed)
    usual = metrics.SQUARED_ERROR if prompts.output == "number" else metrics.PROB
    record = metrics.resolved(usual if metric is None else metric, prompts, model)
    tasks = prompts.origin.task_ids()
    tasks = torch.zeros_like(prompts.queries) if tasks is None else tasks
    askers = equality_ids(list(zip(tasks.tolist(), prompts.queries.tolist(), strict=True)))
    if (tasks.bincount()[tasks] == askers.bincount()[askers]).any():
        raise ValueError("A head's mean over a task takes at least 2 different queries of each task.")
    heads, layers = checked_heads(model, None), attention_layers(model)
    variants = []
    for source in (prompts, corrupted):
        outputs = engine.record(source, [("z", layer) for layer in layers], source.last_tokens())
        means = {layer: _mean_of_others(z, tasks, askers) for layer, z in zip(layers, outputs, strict=True)}
        variants += [[Edit("z", layer, [head], "last", value=means[layer])] for layer, head in heads]
    rows = engine.sweep(corrupted, variants, record)
    values, control = (head_grid(model, heads, effects)[None] for effects in (rows[1:] - rows[0]).chunk(2))
    corruption = "the reference prompts" if reference else "prompts with wrong labels"
    return HeadScores(
        values=values,
        control=control,
        control_name=f"the same with the head's mean over {corruption}",
        measures=[f"change in {record.name}"],
        helpful_sign=-1 if record.lower_is_better else 1,
        rows=list(map(str, range(values.shape[1]))),
        columns=list(map(str, range(values.shape[2]))),
        names=["layer", "head"],
        heading="Function-vector scores",
        explanation=f"The effect, on {corruption}, of setting one head's output at the last token to its "
        "mean over the task's other queries.",
        queries=prompts.queries,
        settings=record.settings()
        | {"reference": corrupted.describe(), "seed": seed}
        | engine.describe(prompts),
    )


def _mean_of_others(outputs: Tensor, tasks: Tensor, askers: Tensor) -> Tensor:
    """For each prompt, the mean [prompt, head, width] over its task, without those that ask its own query."""
    outputs = widen(outputs).cpu()

    def totals(groups: Tensor, terms: Tensor) -> Tensor:
        return terms.new_zeros(int(groups.max()) + 1, *terms.shape[1:]).index_add_(0, groups, terms)[groups]

    ones = outputs.new_ones(len(outputs), 1, 1)
    return (totals(tasks, outputs) - totals(askers, outputs)) / (totals(tasks, ones) - totals(askers, ones))
