"""A key that is equal for two jobs only if they give the same values."""

import hashlib
from dataclasses import fields
from importlib.metadata import version
from typing import Any

import torch
from torch import Tensor

from interp_icl.engine.edits import Edit, Source
from interp_icl.models.anatomy import fingerprint, hf_config
from interp_icl.prompts.core import Prompts, digest

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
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
        if isinstance(part, Prompts | Edit):
            own = [getattr(part, field.name) for field in fields(part) if field.name not in _NO_EFFECT]
            origin = getattr(part, "origin", None)
            return spelt([own, getattr(origin, "answers", None), getattr(part, "first_layer_differs", None)])
        if isinstance(part, dict):
            return spelt(list(part.items()))
        return " ".join(map(spelt, part)) if isinstance(part, list | tuple) else repr(part)

    return spelt(parts)[:32]


def model_key(model: Any) -> str:
    """Every weight counts. Its bits are summed as integers, which is fast and the same on any device."""
    inner, config = model.original_model, hf_config(model)
    bits = [weight.detach().view(_INTEGERS[weight.element_size()]) for weight in inner.parameters()]
    shape = getattr(inner, "shape", None) if config is None else config.to_json_string()
    return job_key(
        version("interp-icl"), [int(own.sum(dtype=own.dtype)) for own in bits], fingerprint(model), shape
    )
