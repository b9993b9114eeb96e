"""Families of functions for regression tasks. Each draws parameters, and applies them to inputs."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np

Parameters = dict[str, np.ndarray]
"""Arrays whose first axis is the prompt."""


class Family(NamedTuple):
    """``draw(task, rng, n, active dimensions)``; ``apply(parameters, xs)``; and the divisor of errors."""

    draw: Callable[[Any, np.random.Generator, int, int], Parameters]
    apply: Callable[[Parameters, np.ndarray], np.ndarray]
    error_scale: Callable[[Any], float]


def _dense(task: Any, rng: np.random.Generator, n: int, active: int) -> Parameters:
    return {"w": rng.standard_normal((n, task.dim), np.float32)}


def _unit(task: Any, rng: np.random.Generator, n: int, active: int) -> Parameters:
    return {"w": _dense(task, rng, n, active)["w"] / task.dim**0.5}


def _sparse(task: Any, rng: np.random.Generator, n: int, active: int) -> Parameters:
    support = np.zeros((n, task.dim), bool)
    support[:, :active] = rng.permuted(np.tile(np.arange(active) < task.sparsity, (n, 1)), axis=1)
    return {"w": _dense(task, rng, n, active)["w"] * support}


def _dot(parameters: Parameters, xs: np.ndarray) -> np.ndarray:
    return (xs @ parameters["w"][:, :, None])[..., 0]


def _network(task: Any, rng: np.random.Generator, n: int, active: int) -> Parameters:
    """Standard normal first layer; the later ones keep the variance of the output at ``dim``."""
    sizes = [task.dim, *[task.hidden] * (task.layers - 1), 1]
    gains = [1.0, *[(2 / task.hidden) ** 0.5] * (task.layers - 1)]
    return {
        f"w{i}": gain * (rng.standard_normal((n, sizes[i + 1], sizes[i]), np.float32) + task.weight_mean)
        for i, gain in enumerate(gains)
    }


def _through_network(parameters: Parameters, xs: np.ndarray) -> np.ndarray:
    for index, weight in enumerate(parameters.values()):
        xs = (np.maximum(xs, 0) if index else xs) @ weight.swapaxes(1, 2)
    return xs[..., 0]


def _tree(task: Any, rng: np.random.Generator, n: int, active: int) -> Parameters:
    leaves = 2**task.depth
    return {
        "feature": rng.integers(active, size=(n, leaves - 1)),
        "leaf": rng.standard_normal((n, leaves), np.float32),
    }


def _through_tree(parameters: Parameters, xs: np.ndarray) -> np.ndarray:
    """Node i has the children 2i + 1 and, where its feature is positive, 2i + 2."""
    feature = parameters["feature"]
    node = np.zeros(xs.shape[:2], np.int64)
    for _ in range(feature.shape[1].bit_length()):
        asked = np.take_along_axis(feature, node, 1)
        is_positive = np.take_along_axis(xs, asked[..., None], 2)[..., 0] > 0
        node = 2 * node + np.where(is_positive, 2, 1)
    return np.take_along_axis(parameters["leaf"], node - feature.shape[1], 1)


def _concepts(task: Any, rng: np.random.Generator, n: int, active: int) -> Parameters:
    """With ``mirrored``, each odd concept is the one before it with its labels exchanged."""
    index = np.arange(n)
    original = index // 2 if task.mirrored else index
    signs = np.where(task.mirrored & (index % 2 == 1), -1, 1).astype(np.float32)
    return {
        "w": _dense(task, rng, n, active)["w"][original] * signs[:, None],
        "pair": original % task.label_pairs,
    }


def _classify(parameters: Parameters, xs: np.ndarray) -> np.ndarray:
    first_class = 2 * parameters["pair"][:, None]
    return np.where(_dot(parameters, xs) > 0, first_class + 1, first_class)


FunctionName = Literal["concepts", "linear", "sparse", "relu-network", "tree", "trigonometric", "exponential"]
FAMILIES: dict[str, Family] = {
    "concepts": Family(_concepts, _classify, lambda task: 1),
    "linear": Family(_dense, _dot, lambda task: task.dim),
    "sparse": Family(_sparse, _dot, lambda task: task.sparsity),
    "relu-network": Family(_network, _through_network, lambda task: task.dim),
    "tree": Family(_tree, _through_tree, lambda task: 1),
    "trigonometric": Family(_unit, lambda parameters, xs: np.cos(_dot(parameters, xs)), lambda task: 1),
    "exponential": Family(_unit, lambda parameters, xs: np.exp(_dot(parameters, xs)), lambda task: 1),
}
