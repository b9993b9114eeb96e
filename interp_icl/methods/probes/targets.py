"""What a probe predicts."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from transformer_lens import TransformerBridge

from interp_icl.checks import one_of
from interp_icl.learners import linear
from interp_icl.learners.bayes import Averaging, average
from interp_icl.learners.catalog import Learner
from interp_icl.methods.scoring.regression import problem, tuned, tuning_examples
from interp_icl.models.writes import output_rows
from interp_icl.prompts.core import Prompts
from interp_icl.prompts.vectors import RegressionPrompts, numeric
from interp_icl.results.probes import LayerProbes

TargetName = Literal["answer", "task", "weights", "preprocessed", "posterior"]
Targets = TargetName | Learner | Mapping[Any, Any] | Tensor | ArrayLike | None
NAMED = get_args(TargetName)
MAX_CLASSES = 64
_QUERIES_PER_CLASS = 4  # with fewer, a held-out query's answer is seldom among those trained on


@dataclass(frozen=True)
class Target:
    """Numbers [prompt, output] or, where ``classes`` names them, class numbers [prompt]."""

    name: str
    values: Tensor
    classes: list[str]

    @classmethod
    def of_labels(cls, name: str, labels: Any) -> "Target":
        names, numbers = np.unique(np.asarray(labels), return_inverse=True)
        if len(names) > min(MAX_CLASSES, max(2, len(labels) // 2)):
            raise ValueError(
                f"The target has {len(names)} classes among {len(labels)} prompts. A probe takes at most "
                f"{MAX_CLASSES}, with several prompts each. If these are quantities, give them as floats."
            )
        return cls(name, torch.from_numpy(numbers), [str(label) for label in names])


def from_examples(targets: Targets) -> bool:
    """Whether the target is computed from the examples before the query."""
    if isinstance(targets, str):
        return targets in ("preprocessed", "posterior")
    return isinstance(targets, Learner)


def is_identity(targets: Targets) -> bool:
    """Whether the target is which task a prompt has, so that tasks must lie on both sides of a split."""
    return isinstance(targets, str) and targets in ("task", "posterior")


def resolve(
    model: TransformerBridge, prompts: Prompts, targets: Targets, as_classes: bool | None = None
) -> Target:
    """The target for each prompt's final query. ``as_classes`` settles the form of a text answer."""
    if isinstance(targets, Learner):
        return _estimate(numeric(prompts, f"The target {targets.name!r}"), targets)
    if isinstance(targets, Mapping):
        return _given(_by_pair(targets, prompts), len(prompts))
    if targets is not None and not isinstance(targets, str):
        return _given(targets, len(prompts))
    name = targets or "answer"
    one_of("target", name, NAMED)
    if name == "answer":
        return _answer(model, prompts, as_classes)
    if name == "task":
        return _task(prompts)
    if name == "posterior":
        return Target("the exact posterior", exact_bayes(prompts).posterior[:, int(prompts.shots[0])], [])
    regression = numeric(prompts, f"The target {name!r}")
    return _preprocessed(regression) if name == "preprocessed" else _weights(regression)


def as_fitted(probes: LayerProbes, model: TransformerBridge, prompts: Prompts, targets: Targets) -> Tensor:
    """The target's values as these probes predict them. A class that they never met gets a new number."""
    target = resolve(model, prompts, targets, bool(probes.classes))
    has_their_form = target.classes or target.values.shape[1] == probes.bias.shape[1]
    if target.name != probes.settings["target"] or not has_their_form:
        raise ValueError(
            f"These probes were fitted to {probes.settings['target']}. Pass that target, in the same form."
        )
    if not probes.classes:
        return target.values
    if not set(probes.classes) & set(target.classes):
        raise ValueError(f"These probes know the classes {probes.classes}, and none of {target.classes}.")
    known = {name: number for number, name in enumerate(probes.classes)}
    return torch.tensor([known.get(name, len(known)) for name in target.classes])[target.values]


def _task(prompts: Prompts) -> Target:
    task_ids = prompts.origin.task_ids()
    if task_ids is None:
        raise ValueError("These prompts are of one task. Join several with icl.mixed_prompts.")
    places_in_the_pool = getattr(prompts, "parameters", {}).get("task")
    return Target.of_labels("the task", task_ids if places_in_the_pool is None else places_in_the_pool)


def _preprocessed(prompts: RegressionPrompts) -> Target:
    xs, ys, query, _ = problem(prompts.origin.examples, prompts.origin.shots, -1)
    features = linear.averaging(xs, ys)[0] * query[:, 0]
    return Target("the preprocessed features", features.nan_to_num(), [])


def _weights(prompts: RegressionPrompts) -> Target:
    if "w" not in prompts.parameters:
        raise ValueError("These prompts have no true weights 'w'. Pass an array of your own as the target.")
    return Target("the true weights", prompts.parameters["w"].flatten(1), [])


def _estimate(prompts: RegressionPrompts, learner: Learner) -> Target:
    shots = prompts.origin.shots
    learner = tuned(learner, tuning_examples(prompts, None), shots)
    xs, ys, query, _ = problem(prompts.origin.examples, shots, -1)
    return Target(f"the estimate of {learner.name}", learner.predict(xs, ys, query)[0], [])


def _answer(model: TransformerBridge, prompts: Prompts, as_classes: bool | None) -> Target:
    scored = prompts.scored & (torch.arange(prompts.scored.shape[1]) >= prompts.last[:, None])
    answers = prompts.targets[scored]
    if prompts.output == "number":
        return Target("the answer", answers[:, None], [])
    lengths = scored.sum(1).tolist()
    names = [
        "".join(prompts.origin.target_names(prompts, index)[-length:]) for index, length in enumerate(lengths)
    ]
    if as_classes is None:
        most_classes = min(MAX_CLASSES, len(prompts.queries.unique()) / _QUERIES_PER_CLASS)
        as_classes = len(set(names)) <= max(1, most_classes)
    if as_classes:
        return Target.of_labels("the answer", names)
    unembeddings = output_rows(model, answers).cpu().split(lengths)
    return Target("the answer's unembedding", torch.stack([tokens.mean(0) for tokens in unembeddings]), [])


def _by_pair(targets: Mapping[Any, Any], prompts: Prompts) -> list[Any]:
    """Prompts are drawn in a random order, so values that go with a task's rows are looked up."""
    if prompts.output != "token":
        raise ValueError("A dict of targets is for prompts made from pairs. Give an array instead.")
    pairs = [(item.query, item.answer) for item in prompts.items]
    if missing := [pair for pair in pairs if pair not in targets]:
        raise ValueError(f"The dict of targets has no value for the pair {missing[0]!r}.")
    return [targets[pair] for pair in pairs]


def _given(targets: Any, count: int) -> Target:
    if isinstance(targets, Tensor):
        targets = (targets.double() if targets.is_floating_point() else targets).detach().cpu()
    array = np.asarray(targets)
    if array.ndim not in (1, 2) or len(array) != count or not array.size:
        raise ValueError(
            f"The target needs one row for each of {count} prompts, and has shape {array.shape}."
        )
    if array.dtype.kind == "O" and not all(isinstance(label, str) for label in array.flat):
        raise ValueError("The target has missing or mixed values. Give numbers, or a string for each prompt.")
    if array.dtype.kind != "f" and array.size == count:
        return Target.of_labels("the given classes", array.reshape(count))
    numbers = torch.tensor(array.astype(np.float64)).reshape(count, -1)
    if unusable := (~numbers.isfinite().all(1)).nonzero().flatten().tolist():
        raise ValueError(f"The target is NaN or infinite for prompt {unusable[0]}.")
    return Target("the given target", numbers, [])


def exact_bayes(prompts: Any) -> Averaging:
    """The exact posterior and predictions for prompts of a ``concepts`` task."""
    task = getattr(prompts.origin, "task", None)
    if getattr(task, "function", None) != "concepts" or task is None:
        raise ValueError("The exact posterior is known for prompts of a 'concepts' task only.")
    return average(task.probabilities(prompts.xs), prompts.ys)
