"""What every public analysis does before any work, and the keywords that analyses share."""

import functools
import inspect
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import asdict, dataclass, field
from typing import Any, ParamSpec, TypedDict, TypeVar, get_args, get_type_hints

import numpy as np
from torch import Tensor

from interp_icl.checks import MAX_SEED, whole_number
from interp_icl.engine.binding import KnownMeans
from interp_icl.engine.borrowing import own_precision
from interp_icl.engine.jobs.identity import weights_key
from interp_icl.engine.jobs.planning import Options
from interp_icl.models.anatomy import require_bridge
from interp_icl.prompts.core import Role, require_prompts
from interp_icl.prompts.selection import name_or_mask

Arguments = ParamSpec("Arguments")
Returned = TypeVar("Returned")

DEFAULTS: dict[str, Any] = asdict(Options()) | {
    "method": "mean",
    "positions": "all",
    "metric": None,
    "reference": None,
    "scheme": None,
    "seed": 0,
    "smallest_effect": None,
}
"""Of the keywords that an analysis may take through ``**options``."""


class RunOptions(TypedDict, total=False):
    """The keywords of ``Options``."""

    memory_gb: float | None
    batch_size: int | None
    fast: bool
    progress: bool


def run_options(options: Any) -> RunOptions:
    """Those of some keywords that say how to run, and not what."""
    chosen: Any = {name: value for name, value in options.items() if name in RunOptions.__annotations__}
    return chosen


@dataclass
class Call:
    """What the passes of one public call share, with those of the analyses that it calls in turn.

    Attributes:
        first_roles: For each model, the roles of the first prompts that it ran. Later ones may be controls.
    """

    first_roles: dict[Any, Tensor] = field(default_factory=dict)
    means: KnownMeans = field(default_factory=dict)
    _weights_keys: dict[Any, str] = field(default_factory=dict)

    def weights_key(self, model: Any) -> str:
        if model not in self._weights_keys:
            self._weights_keys[model] = weights_key(model)
        return self._weights_keys[model]


_call: ContextVar[Call | None] = ContextVar("call", default=None)


def present_call() -> Call:
    return _call.get() or Call()


def analysis(function: Callable[Arguments, Returned]) -> Callable[Arguments, Returned]:
    """Mark a public analysis. It refuses a wrong model, prompts or seed by name, and shows every keyword."""
    signature = _spelt_out(function)
    names = list(signature.parameters)

    @functools.wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Returned:
        positional = [_checked(name, value) for name, value in zip(names, args, strict=False)]
        keywords = {name: _checked(name, value) for name, value in kwargs.items()}
        signature.bind(*args, **kwargs)
        token = _call.set(present_call())
        try:
            with own_precision():
                return function(*positional, **keywords)
        finally:
            _call.reset(token)

    vars(checked).update(__signature__=signature, is_analysis=True)
    return checked


def _spelt_out(function: Callable[..., Any]) -> inspect.Signature:
    """The signature with a keyword for each key of ``**options: Unpack[...]``, as ``help`` should show it."""
    signature = inspect.signature(function)
    *named, last = signature.parameters.values()
    if last.kind is not last.VAR_KEYWORD or not get_args(last.annotation):
        return signature
    [options] = get_args(last.annotation)
    keywords = [
        inspect.Parameter(name, last.KEYWORD_ONLY, default=DEFAULTS[name], annotation=hint)
        for name, hint in get_type_hints(options).items()
        if name not in signature.parameters
    ]
    keywords.sort(key=lambda keyword: keyword.name in RunOptions.__annotations__)
    return signature.replace(parameters=[*named, *keywords])


def _checked(name: str, value: Any) -> Any:
    if name == "model":
        require_bridge(value)
    elif name == "prompts" or (name in ("reference", "tuning") and value is not None):
        require_prompts(name, value)
        return value.numbered()
    elif name == "positions" and isinstance(value, Role):
        return name_or_mask(value)
    elif name == "seed":
        return whole_number("seed", value, 0, MAX_SEED)
    return value.item() if isinstance(value, np.generic) else value
