"""New names for the labels of a task."""

import random
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from interp_icl.checks import one_of
from interp_icl.prompts.symbols import symbols_for

NewLabels = Mapping[Any, str] | Literal["flipped", "symbols"]
_MOST_NAMED = 8


def new_names(labels: Sequence[str], given: NewLabels, seed: int) -> dict[str, str]:
    """For each of the labels, the one that takes its place."""
    if isinstance(given, Mapping):
        return _checked(labels, {str(label): name for label, name in given.items()})
    one_of("labels", given, ("flipped", "symbols"))
    if given == "symbols":
        return symbols_for(labels, random.Random(seed))
    return _checked(labels, dict(zip(labels, [*labels[1:], labels[0]], strict=True)))


def _checked(labels: Sequence[str], names: dict[str, Any]) -> dict[str, str]:
    if unknown := names.keys() - set(labels):
        raise ValueError(f"The task has no label {min(unknown)!r}. Its labels are {_listed(labels)}.")
    if missing := [label for label in labels if label not in names]:
        raise ValueError(f"Every label needs a new name, even if it is the same. Add {_listed(missing)}.")
    for name in names.values():
        if not isinstance(name, str) or not name.strip():
            raise ValueError(f"A new label must be non-empty text, not {name!r}.")
    if len(set(names.values())) < 2:
        raise ValueError("After relabelling, the task would have only one label.")
    return names


def _listed(labels: Sequence[str]) -> str:
    return ", ".join([*map(repr, labels[:_MOST_NAMED]), *["..."] * (len(labels) > _MOST_NAMED)])
