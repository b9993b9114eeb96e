"""Which label does the model choose, with and without contextual calibration?"""

from typing import Unpack

import torch
from torch import Tensor
from transformer_lens import TransformerBridge

from interp_icl.engine.calls import RunOptions, analysis
from interp_icl.engine.plans import CONTENT_FREE, calibration, label_scores, task_choices
from interp_icl.engine.runner import Engine
from interp_icl.prompts.choices import Choices
from interp_icl.prompts.core import Prompts, Scheme, equality_ids
from interp_icl.results.classes import CALIBRATED, Classification
from interp_icl.results.labels import distinct
from interp_icl.results.scores import COMMONEST, SHOWN, ZERO_SHOT


@analysis
def classify(
    model: TransformerBridge, prompts: Prompts, *, scheme: Scheme | None = None, **options: Unpack[RunOptions]
) -> Classification:
    """Choose the likeliest of the task's labels for each prompt, and give the accuracy by class.

    Text is also classified after contextual calibration (Zhao et al., 2021), which divides each label's
    probability by its mean share when the same demonstrations are followed by a query with no content.
    """
    engine = Engine(model, **options)
    prompts = prompts.under(scheme)
    choices = task_choices(prompts)
    given = SHOWN if prompts.shots.any() else ZERO_SHOT
    explanation = "The model chooses the likeliest of the task's labels."
    if prompts.output == "token":
        scores = dict(zip((given, CALIBRATED), engine.follow(calibration(prompts), prompts), strict=True))
        queries = ", ".join(map(repr, CONTENT_FREE))
        explanation += f" Calibration first divides by each label's mean share on the queries {queries}."
    else:
        scores = {given: engine.follow(label_scores(prompts), prompts)}
    if given == SHOWN:
        bare = prompts.zero_shot()
        scores[ZERO_SHOT] = engine.follow(label_scores(bare), bare)
    chosen = torch.stack(
        [*(_best(choices, of_labels[0]) for of_labels in scores.values()), _commonest(prompts)]
    )
    is_right = choices.right.gather(1, chosen.T).T
    # Of several right labels, the one that was chosen stands for the prompt, or else the first.
    truth = chosen[0].where(is_right[0], choices.right.int().argmax(1))
    by_class = [is_right.float().where(truth == label, torch.nan) for label in range(len(choices.names))]
    measures = list(map(str, distinct(["accuracy", *(f"accuracy on {name}" for name in choices.names)])))
    has_sets = given == SHOWN and "sets" in prompts.settings
    return Classification(
        values=torch.stack([is_right.float(), *by_class]),
        measures=measures,
        rates=measures,
        conditions=[*scores, COMMONEST],
        base=given,
        classes=choices.names,
        truth=truth,
        chosen=chosen,
        sets=equality_ids([item.demonstrations for item in prompts.items]) if has_sets else None,
        heading="Which label does the model choose?",
        explanation=explanation,
        queries=prompts.queries,
        settings=engine.describe(prompts),
    )


def _best(choices: Choices, scores: Tensor) -> Tensor:
    """Each prompt's best offered label, from scores [prompt, label]. A tie goes to a wrong one."""
    order = choices.right.int().argsort(dim=1, stable=True)
    offered = scores.masked_fill(~choices.offered, -torch.inf).gather(1, order)
    return order.gather(1, offered.argmax(1, keepdim=True))[:, 0]


def _commonest(prompts: Prompts) -> Tensor:
    """The label that is most often right in each prompt's task [prompt]."""
    right, mixed = task_choices(prompts).right.long(), prompts.origin.mixed_tasks()
    tasks = torch.zeros(len(prompts), dtype=torch.long) if mixed is None else mixed[0]
    counts = right.new_zeros(int(tasks.max()) + 1, right.shape[1]).index_add_(0, tasks, right)
    return counts.argmax(1)[tasks]
