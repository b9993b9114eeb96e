"""Classical learners behind one interface, each with the settings that tuning chooses from."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from interp_icl.checks import one_of, positive, whole_number
from interp_icl.learners import classes, linear, nonlinear

MAX_STEPS = 1_000_000
_DIVERGED = 100  # times the error of predicting zero
_CHUNK_NUMBERS = 2**20  # prompts go through a learner in groups of about this size, to stay in the cache


@dataclass(frozen=True)
class Learner:
    """``fit(xs, ys, queries, settings)`` gives predictions [setting, prompt, query].

    Attributes:
        settings: The values to choose from; a single one needs no tuning.
        width: About how many numbers it holds for each example, beyond the inputs.
        margin: Tuning passes over a setting if the one this many places on diverges. The best rate on some
            prompts lies at the edge of stability, and would diverge on others.
        has_prior: Whether it can predict from no examples.
        classifies: Whether it predicts class numbers, and so is tuned by its error rate.
    """

    name: str
    fit: Callable[[Tensor, Tensor, Tensor, Sequence[Any]], Tensor]
    settings: Sequence[Any] = (None,)
    width: int = 0
    margin: int = 0
    has_prior: bool = False
    classifies: bool = False

    def predict(self, xs: Tensor, ys: Tensor, queries: Tensor) -> Tensor:
        """Predictions [setting, prompt, query] in float64. With no examples and no prior, they are zero."""
        if xs.shape[1] == 0 and not self.has_prior:
            return torch.zeros(len(self.settings), *queries.shape[:2], dtype=torch.float64)
        _, examples, dim = xs.shape
        numbers_per_prompt = max(max(examples, dim) * (dim + self.width), 8 * len(self.settings) * dim)
        size = max(1, _CHUNK_NUMBERS // numbers_per_prompt)
        parts = zip(*(tensor.split(size) for tensor in (xs, ys, queries)), strict=True)
        predictions = [
            self.fit(x.double(), y.double(), query.double(), self.settings) for x, y, query in parts
        ]
        return torch.cat(predictions, 1)

    def errors(self, xs: Tensor, ys: Tensor, queries: Tensor, targets: Tensor) -> Tensor:
        """The squared error of each prediction or, for classes, whether it is wrong."""
        predictions = self.predict(xs, ys, queries)
        return (predictions != targets).double() if self.classifies else (predictions - targets).square()

    def fixed(self, setting: Any) -> Learner:
        """The learner with one setting."""
        return replace(self, settings=(setting,))

    def tuned(self, xs: Tensor, ys: Tensor, queries: Tensor, targets: Tensor) -> tuple[Learner, float]:
        """The learner with the setting that has the least error here, and that error."""
        errors = self.errors(xs, ys, queries, targets).mean((1, 2)).nan_to_num(torch.inf)
        eligible = errors
        if self.margin:
            risky = errors[self.margin :] > _DIVERGED * targets.square().mean()
            eligible = errors.index_fill(0, risky.nonzero()[:, 0], torch.inf)
        best = int(eligible.argmin())
        return self.fixed(self.settings[best]), float(errors[best])


def _linear(weights: Callable[[Tensor, Tensor, Any], Tensor]) -> Callable[..., Tensor]:
    return lambda xs, ys, queries, settings: (weights(xs, ys, settings)[:, :, None] * queries).sum(-1)


def _powers(low: int, high: int, per_decade: int) -> tuple[float, ...]:
    exponents = (step / per_decade for step in range(low * per_decade, high * per_decade + 1))
    return tuple(float(f"{10**exponent:.2g}") for exponent in exponents)


def _descent(name: str, weights: Callable[..., Tensor], steps: int = 10, relative: bool = False) -> Learner:
    descend = partial(weights, steps=whole_number("steps", steps, 1, MAX_STEPS), relative=relative)
    rates = (*_powers(-2, 0, 4), 1.4, 1.8) if relative else _powers(-4, 0, 16)
    return Learner(_counted(name, steps), _linear(descend), rates, margin=0 if relative else 2)


def _counted(name: str, steps: int) -> str:
    steps = whole_number("steps", steps, 1, MAX_STEPS)
    return f"{name}, 1 step" if steps == 1 else f"{name}, {steps} steps"


def _plus_plus(steps: int = 10) -> Learner:
    settings = [
        (rate, gamma) for rate in (*_powers(-2, 0, 8), 1.3, 1.8) for gamma in (0, *_powers(-3, 0, 4)[:-1])
    ]
    return Learner(_counted("GD++", steps), _linear(partial(linear.gd_plus_plus, steps=steps)), settings)


def _zfb(covariance: Any = None, length: int | None = None) -> Learner:
    def weights(xs: Tensor, ys: Tensor, _: Any) -> Tensor:
        assumed = torch.eye(xs.shape[2]) if covariance is None else covariance
        return linear.averaging(xs, ys) @ linear.zfb_preconditioner(assumed, length or xs.shape[1])

    return Learner("Zhang-Frei-Bartlett", _linear(weights))


def _network(hidden: int = 100, layers: int = 2, steps: int = 100) -> Learner:
    hidden = whole_number("hidden", hidden, 1, MAX_STEPS)
    layers = whole_number("layers", layers, 1, MAX_STEPS)
    steps = whole_number("steps", steps, 1, MAX_STEPS)
    fit = partial(nonlinear.network, hidden=hidden, layers=layers, steps=steps)
    return Learner("fitted network", fit, settings=(0.003, 0.01, 0.03), width=hidden * layers)


LearnerName = Literal[
    "zero",
    "least-squares",
    "ridge",
    "lasso",
    "averaging",
    "gradient-descent",
    "gd++",
    "zfb",
    "preprocessed",
    "soft-threshold",
    "neighbours",
    "tree",
    "network",
    "logistic",
    "commonest",
]
LEARNERS: dict[str, Callable[..., Learner]] = {
    "zero": lambda: Learner("zero", lambda xs, ys, queries, _: queries.new_zeros(1, *queries.shape[:2])),
    "least-squares": lambda: Learner(
        "least squares", _linear(lambda xs, ys, _: linear.least_squares(xs, ys))
    ),
    "ridge": lambda: Learner("ridge", _linear(linear.ridge), (1e-6, 1e-4, *_powers(-2, 2, 2))),
    "lasso": lambda: Learner("lasso", _linear(linear.lasso), _powers(-4, 0, 2)),
    "averaging": lambda: Learner("averaging", _linear(lambda xs, ys, _: linear.averaging(xs, ys))),
    "gradient-descent": partial(_descent, "gradient descent", linear.gradient_descent),
    "gd++": _plus_plus,
    "zfb": _zfb,
    "preprocessed": partial(_descent, "preprocessed descent", linear.preprocessed),
    "soft-threshold": lambda: Learner("closed-form lasso", _linear(linear.soft_threshold), _powers(-2, 1, 4)),
    "neighbours": lambda: Learner("nearest neighbours", nonlinear.neighbours, (1, 2, 3, 5, 10, 20)),
    "tree": lambda: Learner("fitted tree", nonlinear.tree, (0, 1, 2, 3, 4, 6, 8)),
    "network": _network,
    "logistic": lambda: Learner(
        "logistic regression", classes.logistic, _powers(-2, 1, 1), 512, classifies=True
    ),
    "commonest": lambda: Learner("commonest label", classes.commonest, classifies=True),
}


def learner(name: LearnerName, setting: Any = None, **shape: Any) -> Learner:
    """A classical learner by name.

    Args:
        setting: Fixes what would otherwise be tuned: alpha, the rate, the neighbours, the depth,
            or for ``gd++`` the pair (rate, gamma).
        shape: For ``gradient-descent`` and ``preprocessed``, ``steps``, and ``relative=True`` to divide
            the rate by each prompt's largest curvature, so that none diverges. For ``network``,
            ``hidden``, ``layers`` and ``steps``. For ``gd++``, ``steps``. For ``zfb``, the inputs'
            ``covariance`` and the training ``length``; by default the identity and the prompt's length.
    """
    one_of("learner", name, LEARNERS)
    made = LEARNERS[name](**shape)
    if setting is None:
        return made
    if len(made.settings) == 1:
        raise ValueError(f"The learner {name!r} has no setting.")
    if isinstance(made.settings[0], tuple):
        if not isinstance(setting, Sequence) or len(setting) != 2:
            raise ValueError(f"The setting of {name!r} is a pair (rate, gamma), not {setting!r}.")
        return made.fixed((positive("The rate", setting[0]), float(setting[1])))
    if isinstance(made.settings[0], int):
        return made.fixed(whole_number("The setting", setting, made.settings[0]))
    return made.fixed(positive(f"The setting of {name!r}", setting))
