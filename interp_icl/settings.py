"""Pydantic's dataclasses for anything that a user writes in a config, with errors of one plain sentence."""

import difflib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any, TypeVar, dataclass_transform

import numpy as np
from pydantic import BeforeValidator, ConfigDict, Field, TypeAdapter, ValidationError, ValidationInfo
from pydantic.dataclasses import dataclass, is_pydantic_dataclass

T = TypeVar("T")


def _refuse_truth(value: Any, setting: ValidationInfo) -> Any:
    """Pydantic would read true as the number 1, and its strict mode would refuse NumPy's numbers."""
    if isinstance(value, bool | np.bool_):
        raise ValueError(f"{setting.field_name} cannot be {value}: it is a number, not a switch.")
    return value


Int = Annotated[int, BeforeValidator(_refuse_truth)]
Float = Annotated[float, BeforeValidator(_refuse_truth)]
PositiveInt = Annotated[Int, Field(gt=0)]
PositiveFloat = Annotated[Float, Field(gt=0)]
NonNegativeInt = Annotated[Int, Field(ge=0)]
NonNegativeFloat = Annotated[Float, Field(ge=0)]


@dataclass_transform(frozen_default=True)
def settings_class(cls: type[T]) -> type[T]:
    """A frozen pydantic dataclass that refuses unknown keys, NaN and infinity."""
    checked: Any = dataclass(cls, frozen=True, config=ConfigDict(extra="forbid", allow_inf_nan=False))
    checked.__init__ = _plain_errors(checked, cls.__name__)(checked.__init__)
    return checked


def from_dict(cls: type[T], data: Any, where: str) -> T:
    """Build a settings class from a dict, which errors call ``where``."""
    with _plain_errors(cls, where):
        return TypeAdapter(cls).validate_python(data)


@contextmanager
def _plain_errors(cls: Any, where: str) -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        raise ValueError(_first_mistake(cls, where, error.errors())) from None


def _first_mistake(cls: Any, where: str, errors: list[Any], depth: int = 0) -> str:
    """Follow the first error down the nested tables, to the setting that it is about."""
    first = errors[0]
    if len(first["loc"]) == depth:
        return _our_message(errors[:1]) or f"{where} must be a table of settings, not {first['input']!r}."
    key = first["loc"][depth]
    known = cls.__pydantic_fields__
    if key not in known:
        near = difflib.get_close_matches(str(key), known, 1)
        hint = f"Did you mean {near[0]!r}?" if near else f"The keys are: {', '.join(known)}."
        return f"Unknown key {key!r} in {where}. {hint}"
    errors = [error for error in errors if error["loc"][depth] == key]
    if is_pydantic_dataclass(known[key].annotation):
        return _first_mistake(known[key].annotation, f"[{key}]", errors, depth + 1)
    reasons = "; or ".join(dict.fromkeys(error["msg"].lower() for error in errors))
    return _our_message(errors) or f"{key} cannot be {first['input']!r}: {reasons}."


def _our_message(errors: list[Any]) -> str | None:
    """The package's checks raise whole sentences already."""
    return next((str(error["ctx"]["error"]) for error in errors if error["type"] == "value_error"), None)
