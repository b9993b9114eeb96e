"""What can be told from the answers alone."""

from collections import Counter
from typing import NamedTuple

import torch
from torch import Tensor

from interp_icl.prompts.core import Prompts


def best_constant(prompts: Prompts) -> Tensor:
    """The score of the best single answer to all of these prompts [prompt].

    That is the accuracy of each task's commonest answer or, for numbers, the squared error of their mean.
    It is picked on the prompts that it is scored on, which can only favour it as a control.
    """
    if prompts.output == "number":
        answers = _answers(prompts)
        mean = torch.cat(answers).mean()
        return torch.stack([(own - mean).square().mean() for own in answers])
    tasks, alternatives = getattr(prompts.origin, "tasks", None), prompts.origin.alternatives()
    owners = [0] * len(prompts) if tasks is None else tasks.tolist()
    versions = [prompts] if alternatives is None else alternatives.versions
    right = [
        (task, dict.fromkeys(tuple(answer.tolist()) for answer in own))
        for task, *own in zip(owners, *map(_answers, versions), strict=True)
    ]
    commonest: dict[int, tuple[int, ...]] = {}
    for (task, answer), _ in Counter((task, answer) for task, own in right for answer in own).most_common():
        commonest.setdefault(task, answer)
    return torch.tensor([commonest[task] in own for task, own in right]).float()


def _answers(prompts: Prompts) -> tuple[Tensor, ...]:
    return prompts.targets[prompts.scored].split(prompts.scored.sum(1).tolist())


class Decision(NamedTuple):
    """The token at which each prompt's answer is decided [prompt, pos], and its rivals there, if known."""

    token: Tensor
    rivals: list[list[int]]


def decision(prompts: Prompts) -> Decision:
    """Where a task's few answers first differ; otherwise the answer's first token that is not blank."""
    depths = [0] * len(prompts)
    rivals: list[list[int]] = [[] for _ in depths]
    if prompts.origin.has_few_answers:
        choices = prompts.origin.choices()
        for index in range(len(prompts)):
            depths[index], rivals[index] = choices.fork(index)
    elif prompts.output == "token":
        for index in range(len(prompts)):
            names = prompts.origin.target_names(prompts, index)
            depths[index] = next((depth for depth, name in enumerate(names) if name.strip()), 0)
    answer = prompts.scored & (torch.arange(prompts.scored.shape[1]) >= prompts.last[:, None])
    return Decision(answer & (answer.cumsum(1) == torch.tensor(depths)[:, None] + 1), rivals)
