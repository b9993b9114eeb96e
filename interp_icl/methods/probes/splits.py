"""Keep the prompts that a probe is scored on apart from those that it is fitted to."""

from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from interp_icl.methods.probes.sights import Sight
from interp_icl.methods.probes.targets import Target, Targets, is_identity
from interp_icl.prompts.core import Prompts, related
from interp_icl.results.probes import LayerProbes

HELD_OUT = 0.3
MIN_GROUPS = 10


def group_numbers(asked: Prompts, targets: Targets, given: Any = None) -> Tensor:
    """Equal for the prompts that must stay on one side of a split [prompt]."""
    if given is None:
        tasks = None if is_identity(targets) else asked.origin.task_ids()
        return related(asked.queries, tasks)
    if np.shape(given) != (len(asked),):
        raise ValueError(f"groups needs one label for each of {len(asked)} prompts.")
    _, numbers = np.unique(np.asarray(given), return_inverse=True)
    return torch.from_numpy(numbers)


def held_out(target: Target, groups: Tensor, seed: int) -> Tensor:
    """Whole groups, about ``HELD_OUT`` of them [prompt]."""
    distinct = groups.unique()
    if len(distinct) < MIN_GROUPS:
        raise ValueError(
            f"Too few samples: a probe takes at least {MIN_GROUPS} independent prompts, and there are "
            f"{len(distinct)}. Repeats of a query or of a task count once; groups= changes that."
        )
    order = torch.randperm(len(distinct), generator=torch.Generator().manual_seed(seed))
    held_groups = distinct[order[: round(HELD_OUT * len(order))]]
    held = torch.isin(groups, held_groups)
    for which, values in (("all", target.values), ("the training", target.values[~held])):
        if (values == values[0]).all():
            flaw = "has a single class" if target.classes else "is constant"
            raise ValueError(f"The target {flaw} over {which} prompts, so there is nothing to probe for.")
    return held


def shuffled_within(values: Tensor, held: Tensor, seed: int) -> Tensor:
    """The targets shuffled among the held-out prompts, and among the others."""
    generator = torch.Generator().manual_seed(seed)
    shuffled = values.clone()
    for side in (held, ~held):
        order = torch.randperm(int(side.sum()), generator=generator)
        shuffled[side] = values[side][order]
    return shuffled


def fingerprints(asked: Prompts, with_function: bool) -> Tensor:
    """Of each prompt's query and, if it has parameters, of its function [prompt, 1 or 2]."""
    columns = [asked.origin.questions(asked)]
    if with_function and (parameters := getattr(asked, "parameters", None)):
        flat = torch.cat([values.reshape(len(asked), -1).double() for values in parameters.values()], 1)
        columns.append([row.tobytes() for row in flat.numpy()])
    return torch.tensor([[xxhash.xxh3_64_intdigest(key) >> 1 for key in column] for column in columns]).T


def met_in_fitting(probes: LayerProbes, sight: Sight, targets: Targets) -> Tensor | None:
    """Which prompts the probes have met [prompt]. Probes of format 1 know only the very same prompts."""
    if probes.fitted is not None:
        keys = fingerprints(sight.asked, with_function=not is_identity(targets))
        return torch.isin(keys, probes.fitted).any(1)
    was_applied = "fitted_on" in probes.settings
    if was_applied or sight.prompts.describe()["digest"] != probes.settings["prompts"]["digest"]:
        return None
    return probes.groups < 0
