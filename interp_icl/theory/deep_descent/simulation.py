"""Can a transformer train a deep network in its context?"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from interp_icl.engine.calls import analysis
from interp_icl.prompts.vectors import numbers
from interp_icl.theory.deep_descent.result import Simulation
from interp_icl.theory.deep_descent.transformer import KINK, Activation, DescentTransformer


@analysis
@torch.inference_mode(False)
def simulate_gd(
    xs: Any,
    ys: Any,
    weights: Sequence[Any],
    *,
    lr: float = 0.1,
    steps: int = 1,
    activation: Activation = "relu",
    queries: Any = None,
    clip: float | None = None,
    limit: float = 10.0,
    segments: int = 320,
    kink: float = KINK,
) -> Simulation:
    """Run gradient descent on a network by the forward pass of a ``DescentTransformer``, in float64.

    The network has no biases and applies its activation after every layer, the last too. Its loss is half
    the mean over examples of the squared distance from ``ys``.

    Args:
        xs, ys: [example, d_0] and [example, d_N].
        weights: A matrix [d_j, d_(j-1)] for each layer.
        queries: Inputs [query, d_0] for the trained network.
        clip, limit, segments, kink: As for ``DescentTransformer``.
    """
    xs, ys = numbers("xs", xs).double(), numbers("ys", ys).double()
    start = [numbers(f"weights[{j}]", weight).double() for j, weight in enumerate(weights)]
    asked = xs[:0] if queries is None else torch.atleast_2d(numbers("queries", queries).double())
    if not start or any(tensor.ndim != 2 for tensor in (xs, ys, asked, *start)) or len(xs) != len(ys):
        raise ValueError("xs must be [example, d_0], ys [example, d_N], and weights a list of matrices.")
    widths = [xs.shape[1], *map(len, start)]
    widths_read = [*(weight.shape[1] for weight in start), ys.shape[1]]
    if widths_read != widths or asked.shape[1] != widths[0]:
        shapes = ", ".join(str(list(tensor.shape)) for tensor in (xs, *start, ys, asked))
        raise ValueError(f"The shapes of xs, the weights, ys and the queries do not fit together: {shapes}.")
    descent: Any = {"lr": lr, "steps": steps, "activation": activation, "clip": clip}
    settings = descent | {"limit": limit, "segments": segments, "kink": kink}
    model = DescentTransformer(widths, len(xs), len(asked), **settings)
    with torch.no_grad():
        output, trajectory = model.descend(model.tokens(torch.cat([xs, asked]), ys, start))
    approximation = max(model.function.error, model.derivative.error)
    return Simulation(
        trajectory=trajectory,
        reference=_autograd(xs, ys, start, **descent),
        predictions=output[len(xs) :, model.rows[f"p{len(start)}"]],
        settings=settings | {"widths": widths, "approximation": approximation},
    )


@torch.enable_grad()
def _autograd(
    xs: Tensor, ys: Tensor, weights: list[Tensor], lr: float, steps: int, activation: str, clip: float | None
) -> Tensor:
    """The weights, flattened, at the start and after each step [step, weight]."""
    bound = clip or torch.inf
    trajectory = [torch.cat([weight.flatten() for weight in weights])]
    for _ in range(steps):
        leaves = [weight.clone().requires_grad_() for weight in weights]
        hidden = xs
        for leaf in leaves:
            hidden = getattr(torch, activation)(hidden @ leaf.T)
        loss = (hidden - ys).square().sum() / (2 * len(xs))
        slopes = torch.autograd.grad(loss, leaves)
        weights = [(w - lr * slope).clamp(-bound, bound) for w, slope in zip(weights, slopes, strict=True)]
        trajectory.append(torch.cat([weight.flatten() for weight in weights]))
    return torch.stack(trajectory)
