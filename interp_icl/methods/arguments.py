"""The checks that every public analysis makes before any work."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import numpy as np

from interp_icl.checks import MAX_SEED, whole_number
from interp_icl.engine.borrowing import own_precision
from interp_icl.models.anatomy import require_bridge
from interp_icl.prompts.core import require_prompts

Arguments = ParamSpec("Arguments")
Returned = TypeVar("Returned")


def analysis(function: Callable[Arguments, Returned]) -> Callable[Arguments, Returned]:
    """Refuse a wrong model, prompts or seed by name, and make NumPy's numbers plain ones."""
    names = list(inspect.signature(function).parameters)

    @functools.wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Returned:
        plain = [_checked(name, value) for name, value in zip(names, args, strict=False)]
        keywords = {name: _checked(name, value) for name, value in kwargs.items()}
        with own_precision():
            return function(*plain, *args[len(names) :], **keywords)

    return checked


def _checked(name: str, value: Any) -> Any:
    if name == "model":
        require_bridge(value)
    elif name == "prompts" or (name in ("reference", "tuning") and value is not None):
        require_prompts(name, value)
    elif name == "seed":
        return whole_number("seed", value, 0, MAX_SEED)
    return value.item() if isinstance(value, np.generic) else value
