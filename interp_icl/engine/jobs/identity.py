"""A key that is equal for two jobs only if they give the same values."""

import hashlib
from dataclasses import asdict, fields
from importlib.metadata import version
from typing import Any

import numpy as np
import xxhash
from torch import Tensor

from interp_icl.engine.edits import Edit
from interp_icl.engine.values import Source
from interp_icl.models.anatomy import hf_config
from interp_icl.models.weights import each_weight
from interp_icl.prompts.core import Prompts, digest, raw_bytes

_NO_EFFECT = ("origin", "schemes", "settings")


def job_key(*parts: Any) -> str:
    """Of prompts, edits, tensors, plain values and containers of them."""
    known: dict[int, tuple[Any, str]] = {}  # a thousand edits may share one mask or source

    def spelt(part: Any) -> str:
        if id(part) not in known:
            known[id(part)] = part, hashlib.sha256(content(part).encode()).hexdigest()
        return known[id(part)][1]

    def content(part: Any) -> str:
        if isinstance(part, Tensor):
            return f"{part.dtype} {list(part.shape)} {digest(part)}"
        if isinstance(part, Source):
            return spelt([type(part).__name__, part.identity()])
        if isinstance(part, Prompts):
            return spelt([_fields(part), part.origin.identity(), part.first_layer_differs])
        if isinstance(part, Edit):
            return spelt(["a function" if callable(value) else value for value in _fields(part)])
        if isinstance(part, dict):
            return spelt(list(part.items()))
        if isinstance(part, list | tuple | range):
            return " ".join(map(spelt, part))
        if isinstance(part, np.generic):
            return repr(part.item())
        if part is None or isinstance(part, int | float | str):
            return repr(part)
        raise TypeError(f"A {type(part).__name__} has no key: its repr may leave out some of its content.")

    return spelt(parts)[:32]


def _fields(record: Any) -> list[Any]:
    return [getattr(record, field.name) for field in fields(record) if field.name not in _NO_EFFECT]


def has_function(part: Any) -> bool:
    """Whether any edit in some nested lists has a function as its value. No key can tell those apart."""
    if isinstance(part, list | tuple):
        return any(map(has_function, part))
    return isinstance(part, Edit) and callable(part.value)


def weights_key(model: Any) -> str:
    """Of every bit of every weight. The hash runs at about the speed of memory."""
    weights = xxhash.xxh3_128()
    for weight in each_weight(model.original_model):
        weights.update(raw_bytes(weight))
    return weights.hexdigest()


def program_key(model: Any) -> str:
    """Of what is done with the weights: this release, and the model's configuration."""
    config, shape = hf_config(model), getattr(model.original_model, "shape", None)
    configuration = shape and asdict(shape) if config is None else config.to_json_string()
    return job_key(version("interp-icl"), configuration)
