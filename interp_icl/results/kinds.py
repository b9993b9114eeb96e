"""How a result's class and fields are named in a file. A file can only name a class that already exists."""

import inspect
from dataclasses import fields
from typing import Any

import numpy as np
import torch
from torch import Tensor

_USER_CLASSES: list[type] = []


def _is_built_in(kind: type) -> bool:
    return kind.__module__.partition(".")[0] == "interp_icl"


def register(kind: type) -> None:
    if not _is_built_in(kind):
        _USER_CLASSES.append(kind)


def name_of(kind: type) -> str:
    """A user's class is named with its module and a colon, so that it never has a built-in one's name."""
    return kind.__name__ if _is_built_in(kind) else f"{kind.__module__}:{kind.__qualname__}"


def names_a_user_class(name: str) -> bool:
    return ":" in name


def user_class(name: str) -> type:
    """The latest definition of a class. It may have moved, say from a script to a module."""
    module, _, class_name = name.partition(":")
    by_module = {kind.__module__: kind for kind in _USER_CLASSES if kind.__qualname__ == class_name}
    if module in by_module:
        return by_module[module]
    if len(by_module) == 1:
        return by_module.popitem()[1]
    if by_module:
        raise ValueError(
            f"This result is a {class_name} from the module {module}. The program has classes of that name "
            f"only in {' and '.join(by_module)}. Import the one that it was saved with."
        )
    raise ValueError(
        f"This result is a {class_name}, a user's own class from the module {module}. Define or import that "
        "class first: load_result never imports code that a file names."
    )


def packed(result: Any) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """A result's tensors, and its other fields as JSON data."""
    kind = type(result)
    _require_dataclass(kind)
    contents = {field.name: getattr(result, field.name) for field in fields(result) if field.init}
    tensors = {name: value for name, value in contents.items() if isinstance(value, Tensor)}
    others = {name: value for name, value in contents.items() if name not in tensors}
    if _is_built_in(kind):
        return tensors, others
    return tensors, {name: _tagged(value, name, tensors) for name, value in others.items()}


def _require_dataclass(kind: type) -> None:
    annotations = inspect.get_annotations(kind).values()
    has_state = "__init__" in vars(kind) or any("ClassVar" not in str(hint) for hint in annotations)
    if has_state and "__dataclass_fields__" not in vars(kind):
        raise ValueError(f"{kind.__name__} needs @dataclass(frozen=True), or its fields would not be saved.")


def _tagged(value: Any, path: str, tensors: dict[str, Tensor]) -> Any:
    """JSON data that also tells what JSON would forget. Arrays go into ``tensors``, under their ``path``."""
    if isinstance(value, Tensor):
        tensors[path] = value
        return {"$tensor": path}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        tensors[path] = torch.from_numpy(value.copy())
        return {"$array": path}
    if isinstance(value, list | tuple):
        items = [_tagged(item, f"{path}/{place}", tensors) for place, item in enumerate(value)]
        return items if isinstance(value, list) else {"$tuple": items}
    if isinstance(value, dict):
        pairs = _tagged([list(pair) for pair in value.items()], path, tensors)
        has_plain_keys = all(isinstance(key, str) and not key.startswith("$") for key in value)
        return dict(pairs) if has_plain_keys else {"$dict": pairs}
    if value is None or isinstance(value, str | int | float | np.number | np.bool_):
        return value
    raise ValueError(
        f"The field {path.partition('/')[0]!r} holds a {type(value).__name__}, which cannot be stored. "
        "Use tensors, arrays of numbers, numbers, text, lists, tuples and dicts."
    )


def unpacked(tensors: dict[str, Tensor], others: dict[str, Any]) -> dict[str, Any]:
    """The fields of a user's class, from what ``packed`` gave."""
    remaining = dict(tensors)
    return {name: _untagged(value, remaining) for name, value in others.items()} | remaining


def _untagged(value: Any, tensors: dict[str, Tensor]) -> Any:
    match value:
        case {"$tensor": path}:
            return tensors.pop(path)
        case {"$array": path}:
            return tensors.pop(path).numpy()
        case {"$tuple": items}:
            return tuple(_untagged(items, tensors))
        case {"$dict": pairs}:
            return dict(_untagged(pairs, tensors))
        case dict():
            return {key: _untagged(item, tensors) for key, item in value.items()}
        case list():
            return [_untagged(item, tensors) for item in value]
    return value
