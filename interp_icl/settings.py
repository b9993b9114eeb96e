"""Frozen, validated dataclasses for anything that a user writes in a config."""

import difflib
import functools
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any, TypeVar, cast, dataclass_transform, get_type_hints

import numpy as np
from pydantic import ConfigDict, TypeAdapter, ValidationError

T = TypeVar("T")


@dataclass_transform(frozen_default=True)
def settings_class(cls: type[T]) -> type[T]:
    """Check each field against its annotation, before the class's own ``__post_init__``."""
    own: Callable[[Any], None] = getattr(cls, "__post_init__", lambda _: None)

    def check(self: Any) -> None:
        for name, adapter in _adapters(cast(Any, cls)).items():
            value = getattr(self, name)
            try:
                _refuse_truths(name, value, _hints(cast(Any, cls))[name])
                object.__setattr__(self, name, adapter(value))
            except ValidationError as error:
                reasons = "; or ".join(dict.fromkeys(item["msg"].lower() for item in error.errors()))
                raise ValueError(f"{name} cannot be {value!r}: {reasons}.") from None
        own(self)

    cls.__post_init__ = check  # type: ignore[attr-defined]
    return dataclass(frozen=True)(cls)


def _refuse_truths(name: str, value: Any, hint: Any) -> None:
    """Pydantic would read true as the number 1."""
    if isinstance(value, bool | np.bool_) and hint is not bool:
        raise ValueError(f"{name} cannot be {value!r}: it is not a setting that is switched on or off.")
    for entry in value if isinstance(value, list | tuple) else ():
        _refuse_truths(name, entry, hint)


@functools.cache
def _hints(cls: Any) -> dict[str, Any]:
    return get_type_hints(cls, include_extras=True)


@functools.cache
def _adapters(cls: Any) -> dict[str, Callable[[Any], Any]]:
    config = ConfigDict(allow_inf_nan=False)
    return {
        name: functools.partial(from_dict, hint, where=f"[{name}]")
        if hasattr(hint, "__dataclass_fields__")
        else TypeAdapter(hint, config=config).validate_python
        for name, hint in _hints(cls).items()
    }


def from_dict(cls: type[T], data: Any, where: str) -> T:
    """Build a settings class from a dict, naming any key that it does not have."""
    if isinstance(data, cls):
        return data
    if not isinstance(data, dict):
        raise ValueError(f"{where} must be a table of settings, not {data!r}.")
    known = [field.name for field in fields(cls)]  # type: ignore[arg-type]
    for key in data:
        if key not in known:
            near = difflib.get_close_matches(str(key), known, 1)
            hint = f"Did you mean {near[0]!r}?" if near else f"The keys are: {', '.join(known)}."
            raise ValueError(f"Unknown key {key!r} in {where}. {hint}")
    return cls(**data)
