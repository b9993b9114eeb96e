"""The labels along an axis: numbers, text, or tuples of those."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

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


def label_text(label: Label) -> str:
    if isinstance(label, tuple):
        return f"({', '.join(map(label_text, label))})"
    return str(label)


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
