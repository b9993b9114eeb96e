"""The independent random streams that tasks draw from, and how a user's sampler is recorded."""

from collections.abc import Callable
from dataclasses import fields
from typing import Any, Literal, get_args

import numpy as np

from interp_icl.checks import one_of, whole_number

Stream = Literal["evaluation", "training", "validation", "tuning", "fixed"]
"""Each is part of the generator's 128-bit seed, so no choice of seeds makes two of them meet."""
STREAMS = get_args(Stream)
_SAMPLER = "sampler "


def generator(stream: Stream, seed: int, step: int = 0) -> np.random.Generator:
    one_of("stream", stream, STREAMS)
    key = (STREAMS.index(stream), step)
    return np.random.default_rng(np.random.SeedSequence(whole_number("seed", seed, 0), spawn_key=key))


def sampler_name(sampler: Callable[..., Any]) -> str:
    return _SAMPLER + getattr(sampler, "__name__", type(sampler).__name__)


def refuse_recorded_sampler(setting: str, value: Any) -> None:
    """A run holds only a sampler's name."""
    if str(value).startswith(_SAMPLER):
        raise ValueError(f"The task's {setting} is your own {value}. Pass that task again, from Python.")


def settings_of(task: Any) -> dict[str, Any]:
    return {field.name: getattr(task, field.name) for field in fields(task)}


def recorded(task: Any) -> dict[str, Any]:
    """A task's settings as JSON data."""
    return {
        key: sampler_name(value) if callable(value) else value for key, value in settings_of(task).items()
    }
