"""What can be told from the answers alone."""

from collections import Counter
from typing import NamedTuple

import torch
from torch import Tensor

from interp_icl.prompts.choices import spellings
from interp_icl.prompts.core import Prompts


def best_constant(prompts: Prompts) -> Tensor:
    """The score of the best single answer to all of these prompts [prompt].

    That is the accuracy of each task's commonest answer or, for numbers, the squared error of their mean.
    It is picked on the prompts that it is scored on, which can only favour it as a control.
    """
    if prompts.output == "number":
        answers = prompts.targets[prompts.scored]
        errors = (answers - answers.mean()).square()
        return torch.stack([of_prompt.mean() for of_prompt in errors.split(prompts.scored.sum(1).tolist())])
    mixed, alternatives = prompts.origin.mixed_tasks(), prompts.origin.alternatives()
    tasks = [0] * len(prompts) if mixed is None else mixed[0].tolist()
    versions = [prompts] if alternatives is None else alternatives.versions
    right = [dict.fromkeys(map(tuple, answers)) for answers in zip(*map(spellings, versions), strict=True)]
    counts = Counter((task, answer) for task, answers in zip(tasks, right, strict=True) for answer in answers)
    commonest: dict[int, tuple[int, ...]] = {}
    for (task, answer), _ in counts.most_common():
        commonest.setdefault(task, answer)
    return torch.tensor(
        [commonest[task] in answers for task, answers in zip(tasks, right, strict=True)]
    ).float()


class Decision(NamedTuple):
    """The token at which each prompt's answer is decided [prompt, pos], and its rivals there, if known."""

    token: Tensor
    rivals: list[list[int]]


def decision(prompts: Prompts, against_rivals: bool) -> Decision:
    """Where the answer and its rivals first differ; otherwise the answer's first token that is not blank."""
    depths = [0] * len(prompts)
    rivals: list[list[int]] = [[] for _ in depths]
    if against_rivals:
        choices = prompts.origin.choices()
        for index in range(len(prompts)):
            depths[index], rivals[index] = choices.fork(index)
    elif prompts.output == "token":
        for index in range(len(prompts)):
            names = prompts.origin.target_names(prompts, index)
            depths[index] = next((depth for depth, name in enumerate(names) if name.strip()), 0)
    answer = prompts.scored & (torch.arange(prompts.scored.shape[1]) >= prompts.last[:, None])
    return Decision(answer & (answer.cumsum(1) == torch.tensor(depths)[:, None] + 1), rivals)
