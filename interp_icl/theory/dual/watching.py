"""Build each head's dual model from its queries, keys and values, while the model runs."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from interp_icl.engine.batches import Reads
from interp_icl.engine.fast.attending import Attending
from interp_icl.engine.readouts import widen
from interp_icl.engine.runner import Engine
from interp_icl.engine.sources import Recording
from interp_icl.prompts.core import Prompts
from interp_icl.theory.dual.learner import random_features, trained

_FEATURE_NUMBERS = 2**20  # computed at once, to stay in the cache

Parts = dict[str, Tensor]
"""Named tensors [prompt, ...] of one layer."""


def watch(
    engine: Engine,
    prompts: Prompts,
    layers: Sequence[int],
    measure: Callable[[Attending], Parts],
    about: Any = None,
) -> dict[int, Parts]:
    """For each layer, what ``measure`` gives, and under ``z`` the heads' outputs at the last token."""
    if prompts.shots.min() < 1:
        raise ValueError("A dual model is trained on the demonstrations, and some prompts have none.")

    def look(attending: Attending) -> Parts:
        return measure(attending) if attending.layer in layers else {}

    last = prompts.last_tokens()
    recording = Recording(last)
    places = [("z", layer) for layer in layers]
    engine.read(prompts, Reads(places, last, recording.store, watch=look, about=about))
    parts: dict[int, Parts] = {layer: {} for layer in layers}
    for (name, layer), table in recording.tables.items():
        parts[layer][name] = widen(table.cpu())
    return parts


def step(attending: Attending, shots: int, features: int | None, seed: int) -> Parts:
    """One step of each head's dual model at the last token, under the names of ``DualModel``'s fields."""
    prompts = attending.layout.prompts
    keys, values = attending.keys_and_values()
    demos = prompts.demos[:, None].to(keys.device)
    if features is None:  # in a basis whose first axis is the query's feature, only that axis is read
        weights = attending.pattern(prompts.last[:, None], keys)
        before, after = trained(weights.mT, values, demos >= 0)
    else:
        weights, before, after = _step_on_random_features(attending, keys, values, features, seed)
    in_demonstration = demos[:, :, None] == torch.arange(shots, device=keys.device)[:, None]
    return {
        "output": after[:, :, 0],
        "kernel": (weights @ values)[:, :, 0],
        "initial": before[:, :, 0],
        "updates": (weights * in_demonstration) @ values,
    }


def _step_on_random_features(
    attending: Attending, keys: Tensor, values: Tensor, features: int, seed: int
) -> list[Tensor]:
    """The kernel's weights, and the predictions before and after the step [prompt, head, 1, ...]."""
    prompts = attending.layout.prompts
    last = prompts.last[:, None]
    device = "cpu" if keys.is_mps else keys.device  # Apple's GPUs have no float64
    generator = torch.Generator().manual_seed(seed)
    directions = torch.randn(features, keys.shape[3], generator=generator).to(device, torch.float64)
    root = attending.scale**0.5
    visible = attending.visible(last)[:, :, 0].expand(keys.shape[:3])
    shown = (prompts.demos[:, None] >= 0).expand(keys.shape[:3])

    def of_heads(q: Tensor, k: Tensor, v: Tensor, visible: Tensor, shown: Tensor) -> list[Tensor]:
        query_features, key_features = random_features(q.double(), k.double(), visible, directions)
        before, after = trained(key_features, v.double(), shown)
        return [query_features @ matrix for matrix in (key_features.mT, before, after)]

    heads_at_once = max(1, _FEATURE_NUMBERS // (features * keys.shape[2]))
    inputs = attending.queries(last) * root, keys * root, values, visible, shown
    chunks = [tensor.flatten(0, 1).to(device).split(heads_at_once) for tensor in inputs]
    outputs = zip(*map(of_heads, *chunks), strict=True)
    return [torch.cat(output).unflatten(0, keys.shape[:2]).to(values) for output in outputs]
