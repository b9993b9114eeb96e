"""The labels along an axis: numbers, text, or tuples of those."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from interp_icl.views.tables import label_text

Label = str | int | float | tuple["Label", ...]
_LISTED = 12


def as_label(value: Any) -> Label:
    """Plain Python, with tuples for the lists that JSON makes of them."""
    if isinstance(value, Tensor):
        value = value.numpy(force=True)
    if isinstance(value, np.ndarray):
        value = list(value) if value.ndim else value[()]
    if isinstance(value, list | tuple):
        return tuple(as_label(part) for part in value)
    if isinstance(value, np.floating):
        return float(str(value))  # so that 0.1 in single precision is 0.1
    if isinstance(value, np.generic):
        value = value.item()
    if not isinstance(value, str | int | float) or value != value:
        raise ValueError(f"A label is text, a number or a tuple of those, not {value!r}.")
    return value


def as_labels(axis: str, values: Iterable[Any]) -> list[Label]:
    """The labels of one axis, which must differ from each other."""
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise ValueError(f"The axis {axis!r} needs a list or a range of labels, not {values!r}.")
    labels = [as_label(value) for value in values]
    repeated = [label for label, count in Counter(labels).items() if count > 1]
    if repeated:
        raise ValueError(f"The axis {axis!r} has the label {repeated[0]!r} more than once.")
    return labels


def distinct(values: Iterable[Any]) -> list[Label]:
    """Labels in which a repeat is numbered, as in ``the``, ``the (2)``."""
    seen: Counter[Label] = Counter()
    labels = []
    for label in map(as_label, values):
        seen[label] += 1
        labels.append(label if seen[label] == 1 else f"{label_text(label)} ({seen[label]})")
    return labels


def numbered(names: Iterable[str]) -> list[Label]:
    """Labels in which a name such as ``"3"`` is the number."""
    return distinct(int(name) if re.fullmatch("0|-?[1-9][0-9]*", name) else name for name in map(str, names))


def index_of(axis: str, labels: Sequence[Label]) -> pd.Index:
    """An index in which a tuple is one label, and a whole number stays whole."""
    kinds = {type(label) for label in labels}
    dtype = None if kinds in ({int}, {float}) else object
    return pd.Index(labels, dtype=dtype, name=axis, tupleize_cols=False)


def place_of(axis: str, wanted: Any, labels: Sequence[Label]) -> int:
    """Where a label is. A number may be given as the text that a table shows."""
    label = as_label(wanted)
    if label in labels:
        return labels.index(label)
    texts = [label_text(known) for known in labels]
    if label_text(label) in texts:
        return texts.index(label_text(label))
    raise ValueError(f"There is no {axis} {label!r}. Choose from: {listed(labels)}.")


def listed(labels: Sequence[Label]) -> str:
    """Some labels, for a message."""
    texts = [label_text(label) for label in labels]
    if len(texts) > _LISTED:
        texts = [*texts[: _LISTED - 2], "...", texts[-1]]
    return ", ".join(texts)


def places_of(axis: str, choice: Any, labels: Sequence[Label]) -> int | list[int]:
    """Where one label is, or where each of several is. A slice includes both of its ends."""
    if isinstance(choice, slice):
        start = 0 if choice.start is None else place_of(axis, choice.start, labels)
        stop = len(labels) - 1 if choice.stop is None else place_of(axis, choice.stop, labels)
        places = list(range(start, stop + 1, choice.step or 1))
    elif _is_one_label(choice, labels):
        return place_of(axis, choice, labels)
    else:
        known = {label: place for place, label in enumerate(labels)}
        wanted = as_labels(axis, choice)
        places = [known[label] if label in known else place_of(axis, label, labels) for label in wanted]
    if not places:
        raise ValueError(f"{axis}={choice!r} selects nothing. Choose from: {listed(labels)}.")
    return places


def _is_one_label(choice: Any, labels: Sequence[Label]) -> bool:
    if isinstance(choice, tuple):
        return any(isinstance(label, tuple) for label in labels)
    return isinstance(choice, str) or not isinstance(choice, Iterable) or getattr(choice, "ndim", 1) == 0


def choice_text(choice: Any) -> str:
    """What ``places_of`` was given, for a title."""
    if isinstance(choice, slice):
        start = "the first" if choice.start is None else choice.start
        stop = "the last" if choice.stop is None else choice.stop
        return f"{start} to {stop}"
    if isinstance(choice, tuple) or _is_one_label(choice, []):
        return label_text(as_label(choice))
    return listed([as_label(label) for label in choice])


def in_order(labels: Iterable[Label]) -> list[Label]:
    """Each label once: sorted if all are numbers, and else as they first appear."""
    found: list[Any] = list(dict.fromkeys(labels))
    return sorted(found) if all(isinstance(label, int | float) for label in found) else found


def union(lists: Sequence[Sequence[Label]]) -> list[Label]:
    """The labels that any of the lists has, in the order of the longest."""
    longest = max(lists, key=len)
    together = list(dict.fromkeys([*longest, *(label for labels in lists for label in labels)]))
    return together if len(together) == len(longest) else in_order(together)
