"""Regression tasks: a distribution over functions, and one over their inputs."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Annotated, Any, Literal, get_args

import numpy as np
import torch
from pydantic import Field, SkipValidation

from interp_icl.checks import check_limit, one_of, whole_number
from interp_icl.learners import bayes
from interp_icl.learners.catalog import Learner
from interp_icl.prompts.core import MAX_PROMPTS
from interp_icl.prompts.vectors import Examples, RegressionPrompts, prompts_for, reader_of
from interp_icl.settings import (
    Float,
    Int,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    from_dict,
    settings_class,
)
from interp_icl.tasks import streams
from interp_icl.tasks.functions import FAMILIES, FunctionName, Parameters
from interp_icl.tasks.streams import Stream

InputsName = Literal["isotropic", "anisotropic", "correlated", "mixture", "uniform"]

_MAX_NUMBERS = 500_000_000
_INPUTS = get_args(InputsName)
_MIXTURE_COMPONENTS = 4
_MAX_CONCEPTS = 1024


@settings_class
class RegressionTask:
    """A family of functions to learn in context.

    Attributes:
        function: ``linear``, ``sparse``, ``relu-network``, ``tree``, ``trigonometric``, ``exponential``,
            ``concepts``, or a sampler ``f(rng, xs)``. That gets a NumPy generator and inputs [prompt, point,
            dim], draws a function for each prompt, and returns ``ys`` or ``(ys, {name: parameters})``.
        noise: The standard deviation of the noise on labels; for ``concepts``, the chance of a flip.
        inputs: A named distribution, or a sampler ``f(rng, shape)``. The named ones have a mean
            variance of 1.
        pool: Train on only this many functions. Evaluation draws new ones, except for ``concepts``.
        pool_seed: Draws the pool. It is the same for every seed of a run.
        label_pairs, mirrored: ``concepts`` are linear classifiers, which take turns in using this many pairs
            of classes. With ``mirrored``, the second of every two is the first with its labels exchanged.
        sparsity: The non-zero weights of ``sparse``.
        layers, hidden: The weight layers and hidden width of ``relu-network``.
        depth: The depth of ``tree``.
        condition: For ``anisotropic``, the largest variance over the smallest.
        correlation: For ``correlated``, that of neighbouring coordinates.
        scale, mean, subspace: Shifts: inputs are confined to a random subspace of this dimension in each
            prompt, then multiplied by ``scale``, and ``mean`` is added to every coordinate.
        weight_mean: Another shift: the mean of a ``relu-network``'s weights, in units of their spread.
    """

    function: SkipValidation[FunctionName | Callable[..., Any]] = "linear"
    dim: PositiveInt = 5
    noise: NonNegativeFloat = 0.0
    inputs: SkipValidation[InputsName | Callable[..., Any]] = "isotropic"
    pool: NonNegativeInt = 0
    sparsity: PositiveInt = 3
    layers: PositiveInt = 2
    hidden: PositiveInt = 100
    depth: Annotated[Int, Field(ge=1, le=12)] = 4
    condition: Annotated[Float, Field(ge=1)] = 10.0
    correlation: Annotated[Float, Field(gt=-1, lt=1)] = 0.5
    scale: PositiveFloat = 1.0
    mean: Float = 0.0
    subspace: NonNegativeInt = 0
    label_pairs: PositiveInt = 1
    mirrored: bool = False
    pool_seed: NonNegativeInt = 0
    weight_mean: Float = 0.0

    def __post_init__(self) -> None:
        for name, value, named in (("function", self.function, FAMILIES), ("inputs", self.inputs, _INPUTS)):
            streams.refuse_recorded_sampler(name, value)
            if not callable(value):
                one_of(name, value, named)
        if callable(self.function) and self.pool:
            raise ValueError("pool works with the named functions. Keep a pool inside your own sampler.")
        if self.weight_mean and self.function != "relu-network":
            raise ValueError("weight_mean is for the function 'relu-network'.")
        whole_number("subspace", self.subspace, 0, self.dim)
        if self.function == "sparse":
            whole_number("sparsity", self.sparsity, 1, self.dim)
        if self.function == "concepts":
            whole_number("The number of concepts (pool)", self.pool, 2, _MAX_CONCEPTS)
            if self.noise >= 0.5 or (self.mirrored and self.pool % 2):
                raise ValueError("For concepts, noise must be under 0.5, and a mirrored pool must be even.")

        self.check_size(max(1, self.pool), 1)

    def check_size(self, functions: int, points: int) -> None:
        """Refuse a draw of this many functions and points of each, if no memory would hold it."""
        per_function = points * self.dim
        if self.function == "relu-network":
            per_function += self.hidden * (self.dim + points + self.hidden * max(0, self.layers - 2))
        if self.inputs == "correlated" or self.subspace:
            per_function += self.dim**2
        check_limit("numbers", functions * per_function, _MAX_NUMBERS, "Use fewer prompts or a smaller task.")

    @property
    def name(self) -> str:
        return self.function if isinstance(self.function, str) else streams.sampler_name(self.function)

    @property
    def error_scale(self) -> float:
        """What reported errors are divided by: ``dim``, ``sparsity`` or 1. Labels are never normalised."""
        return 1 if callable(self.function) else FAMILIES[self.function].error_scale(self)

    def to_dict(self) -> dict[str, Any]:
        """The settings as JSON data. A sampler is recorded by its name only."""
        return streams.recorded(self)

    def shifted(self, **changes: Any) -> RegressionTask:
        """The task with other settings, such as ``scale=2``, ``subspace=3``, ``mean=1`` or ``noise=0.5``."""
        return from_dict(RegressionTask, streams.settings_of(self) | changes, "the task")

    def sample(
        self,
        n: int,
        points: int,
        seed: int = 0,
        *,
        stream: Stream = "evaluation",
        step: int = 0,
        active: int | None = None,
        seen: bool = False,
    ) -> Examples:
        """Draw ``n`` functions with ``points`` examples each.

        Args:
            stream, step: Which independent stream to draw from, and which batch of it.
            active: Zero all but this many leading coordinates of the inputs, for a curriculum.
            seen: Take the functions from the pool, as the training stream does.
        """
        n = whole_number("n", n, 1, MAX_PROMPTS)
        points = whole_number("points", points, 1)
        self.check_size(n, points)
        if seen and not self.pool:
            raise ValueError("seen=True draws from the pool of training functions, and this task has none.")
        rng = streams.generator(stream, seed, step)
        active = active or self.dim
        xs = self._inputs(rng, (n, points, self.dim))
        xs[..., active:] = 0
        if callable(self.function):
            drawn = self.function(rng, xs.copy())
            noiseless, parameters = drawn if isinstance(drawn, tuple) else (drawn, {})
            noiseless = _checked(noiseless, (n, points), "function")
        else:
            family = FAMILIES[self.function]
            if self.pool and (seen or stream == "training" or self.function == "concepts"):
                chosen = rng.integers(self.pool, size=n)
                parameters = {name: values[chosen] for name, values in self.pool_parameters.items()} | {
                    "task": chosen
                }
            else:
                parameters = family.draw(self, rng, n, active)
            of_functions = {name: values for name, values in parameters.items() if name != "task"}
            noiseless = family.apply(of_functions, xs)
        ys = noiseless
        if self.function == "concepts":
            ys = noiseless ^ (rng.random((n, points)) < self.noise)
        elif self.noise:
            ys = noiseless + self.noise * rng.standard_normal((n, points), np.float32)
        tensors = {name: torch.as_tensor(values) for name, values in parameters.items()}
        return Examples(torch.from_numpy(xs), torch.from_numpy(ys), torch.from_numpy(noiseless), tensors)

    def prompts(
        self,
        model: Any,
        n: int = 256,
        shots: int = 10,
        seed: int = 0,
        *,
        queries: int = 1,
        seen: bool = False,
    ) -> RegressionPrompts:
        """Prompts in the model's own layout and scheme, from the evaluation stream.

        Args:
            queries: How many queries each prompt asks at once. They do not see each other.
            seen: Use functions from the training pool, on new inputs.
        """
        points = whole_number("shots", shots, 0) + whole_number("queries", queries, 1)
        reader_of(model).check(self.dim, shots)
        if seen not in (True, False):
            raise ValueError(f"seen must be true or false, not {seen!r}.")
        seed = whole_number("seed", seed, 0)
        seen = bool(seen)
        about = {"task": self.name, "seed": seed, "seen": seen, "distribution": self.to_dict()}
        return prompts_for(model, self.sample(n, points, seed, seen=seen), queries, about, self)

    def probabilities(self, xs: torch.Tensor) -> torch.Tensor:
        """For ``concepts``, each one's distribution of labels [prompt, point, concept, class]."""
        classes = 2 * self.label_pairs
        points = xs[..., 0].numel()
        whole_number("Points times concepts times classes", points * self.pool * classes, 0, 10**8)
        labels = torch.from_numpy(
            FAMILIES["concepts"].apply(self.pool_parameters, xs.flatten(0, 1).numpy()[None])
        ).T
        one_hot = torch.eye(classes, dtype=torch.float64)
        right = one_hot[labels]
        flipped = one_hot[labels ^ 1]
        return right.lerp(flipped, self.noise).unflatten(0, xs.shape[:2])

    @cached_property
    def pool_parameters(self) -> Parameters:
        """The functions of the pool, such as ``w`` [function, dim]."""
        whole_number("This task's pool", self.pool, 1)
        rng = streams.generator("fixed", 0, self.pool_seed)
        return FAMILIES[self.name].draw(self, rng, self.pool, self.dim)

    def pool_learner(self) -> Learner:
        """The posterior mean under a uniform prior on the pool; for ``concepts``, the likeliest class."""
        pool = self.pool_parameters

        def of_each_function(xs: torch.Tensor) -> torch.Tensor:
            points = xs.flatten(0, 1).float().numpy()
            values = FAMILIES[self.name].apply(pool, np.broadcast_to(points, (self.pool, *points.shape)))
            return torch.from_numpy(values).T.unflatten(0, xs.shape[:2]).double()

        def mean(xs: torch.Tensor, ys: torch.Tensor, queries: torch.Tensor, _: Any) -> torch.Tensor:
            return bayes.posterior_mean(of_each_function(xs), ys, of_each_function(queries), self.noise)[None]

        def likeliest(xs: torch.Tensor, ys: torch.Tensor, queries: torch.Tensor, _: Any) -> torch.Tensor:
            shown, asked = self.probabilities(xs.float()), self.probabilities(queries.float())
            return bayes.predictive(shown, ys.long(), asked).argmax(-1)[None].double()

        width = self.pool * (self.hidden if self.function == "relu-network" else 2 * self.label_pairs)
        fit = likeliest if self.function == "concepts" else mean
        return Learner("the pool's posterior", fit, width=width, has_prior=True, classifies=fit is likeliest)

    def _inputs(self, rng: np.random.Generator, shape: tuple[int, int, int]) -> np.ndarray:
        if callable(self.inputs):
            xs = _checked(self.inputs(rng, shape), shape, "inputs")
        elif self.inputs == "uniform":
            xs = rng.uniform(-(3**0.5), 3**0.5, shape)
        else:
            xs = rng.standard_normal(shape, np.float32)
        index = np.arange(self.dim)
        if self.inputs == "anisotropic":
            variances = np.geomspace(self.condition, 1, self.dim)
            xs = xs * np.sqrt(variances / variances.mean())
        elif self.inputs == "correlated":
            xs = xs @ np.linalg.cholesky(self.correlation ** np.abs(index[:, None] - index)).T
        elif self.inputs == "mixture":  # half of the variance lies between the components
            centres = streams.generator("fixed", 1).standard_normal((_MIXTURE_COMPONENTS, self.dim))
            centres -= centres.mean(0)
            xs = (xs + centres[rng.integers(len(centres), size=shape[:2])] / centres.std()) / 2**0.5
        if self.subspace:
            basis = np.linalg.qr(rng.standard_normal((shape[0], self.dim, self.subspace)))[0]
            xs = xs @ basis @ basis.swapaxes(1, 2)
        return (xs * self.scale + self.mean).astype(np.float32)


def _checked(values: Any, shape: tuple[int, ...], which: str) -> np.ndarray:
    array = np.array(values.detach() if isinstance(values, torch.Tensor) else values)
    if array.shape != shape:
        raise ValueError(f"The {which} sampler returned shape {array.shape}, and {shape} was expected.")
    if not np.isfinite(array).all():
        raise ValueError(f"The {which} sampler returned NaN or infinite values.")
    return array.astype(np.float32 if array.dtype.kind == "f" else np.int64)
