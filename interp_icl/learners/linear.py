"""Learners that estimate a weight vector, with no intercept.

Each takes ``xs`` [prompt, example, dim] and ``ys`` [prompt, example], and returns [setting, prompt, dim].
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from interp_icl.checks import whole_number


def least_squares(xs: Tensor, ys: Tensor) -> Tensor:
    """The minimum-norm solution. Directions that float32 inputs cannot resolve count as absent."""
    return torch.linalg.lstsq(xs, ys[..., None], rcond=1e-6, driver="gelsy").solution[None, ..., 0]


def ridge(xs: Tensor, ys: Tensor, alphas: Sequence[float]) -> Tensor:
    """Minimise ``|Xw - y|^2 + alpha |w|^2``."""
    wide = xs.shape[1] < xs.shape[2]  # solve the smaller of the two equivalent systems
    gram = xs @ xs.mT if wide else xs.mT @ xs
    right = ys[..., None] if wide else xs.mT @ ys[..., None]
    eye = torch.eye(gram.shape[1], dtype=xs.dtype)
    solutions = torch.stack([torch.linalg.solve(gram + alpha * eye, right) for alpha in alphas])
    return (xs.mT @ solutions if wide else solutions)[..., 0]


def averaging(xs: Tensor, ys: Tensor) -> Tensor:
    """The mean of ``y x``."""
    return (ys[:, None] @ xs).transpose(0, 1) / xs.shape[1]


def gradient_descent(
    xs: Tensor, ys: Tensor, rates: Sequence[float], steps: int, relative: bool = False
) -> Tensor:
    """Steps from zero on ``|Xw - y|^2 / 2n``. A ``relative`` rate is divided by each prompt's curvature."""
    gram = xs.mT @ xs / xs.shape[1]
    moment = averaging(xs, ys)[0, :, None]
    rate = torch.tensor(rates, dtype=xs.dtype)[:, None]
    if relative:
        curvature = torch.linalg.matrix_norm(xs, 2).square() / xs.shape[1]
        rate = rate / curvature.clamp(min=1e-30)[:, None, None]
    weights = xs.new_zeros(len(xs), len(rates), xs.shape[2])
    for _ in range(steps):
        weights.addcmul_(rate, torch.baddbmm(moment, weights, gram, alpha=-1))
    return weights.transpose(0, 1)


def gd_plus_plus(xs: Tensor, ys: Tensor, settings: Sequence[tuple[float, float]], steps: int) -> Tensor:
    """Von Oswald et al.'s GD++: each step of ``(rate, gamma)`` also maps all inputs by ``I - gamma X'X / n``.

    All of those maps share their eigenvectors, in which the steps are scalar.
    """
    spectrum, basis = torch.linalg.eigh(xs.mT @ xs / xs.shape[1])
    rate, gamma = torch.tensor(settings, dtype=xs.dtype).T[..., None, None]
    moment = (averaging(xs, ys)[0, :, None] @ basis)[:, 0]
    weights = xs.new_zeros(len(settings), *moment.shape)
    size = rate.expand_as(weights).clone()
    shrinking = gamma / rate * spectrum
    scratch = torch.empty_like(weights)
    one = xs.new_ones(())
    for _ in range(steps):  # ``size`` is the rate times the square of the inputs' map
        weights.addcmul_(size, torch.addcmul(moment, spectrum, weights, value=-1, out=scratch))
        size.mul_(torch.addcmul(one, shrinking, size, value=-1, out=scratch).square_())
    return torch.einsum("pij,spj->spi", basis, weights)


def zfb_preconditioner(covariance: Any, length: int) -> Tensor:
    """Zhang, Frei and Bartlett's inverse of Gamma, for the inputs' covariance and the training length."""
    matrix = torch.as_tensor(covariance).double()
    length = whole_number("length", length, 1)
    is_square = matrix.ndim == 2 and len(matrix) == matrix.shape[1]
    if not is_square or not matrix.isfinite().all() or matrix.trace() <= 0:
        raise ValueError("covariance must be a square matrix with a positive trace.")
    gamma = (1 + 1 / length) * matrix + matrix.trace() / length * torch.eye(len(matrix))
    return gamma.inverse()


def preprocessed(
    xs: Tensor, ys: Tensor, rates: Sequence[float], steps: int, relative: bool = False
) -> Tensor:
    """Chen, Zhao and Zou's preprocess-then-optimize: scale features by their mean of ``y x``, and descend."""
    scale = averaging(xs, ys)[0]
    return gradient_descent(xs * scale[:, None], ys, rates, steps, relative) * scale


def soft_threshold(xs: Tensor, ys: Tensor, alphas: Sequence[float]) -> Tensor:
    """The lasso's closed form for an orthogonal design, ``X'X = nI``. On other inputs it is approximate."""
    return torch.cat([torch.nn.functional.softshrink(averaging(xs, ys), alpha) for alpha in alphas])


def lasso(xs: Tensor, ys: Tensor, alphas: Sequence[float]) -> Tensor:
    """Minimise ``|Xw - y|^2 / 2n + alpha |w|_1`` exactly, for all alphas from one solution path.

    The solution is piecewise linear in alpha. All prompts follow their paths together, from the largest
    alpha down, each step entering or dropping one feature by a principal pivot of the tableau. A row of
    the tableau gives ``offset + alpha * slope``: an active feature's weight, or an inactive one's
    correlation with the residual.
    """
    count, n, dim = xs.shape
    wanted = torch.tensor(alphas, dtype=xs.dtype)[:, None]
    tableau = xs.mT @ torch.cat([-xs, ys[..., None]], 2) / n
    tiny = 1e-10 * -tableau.diagonal(dim1=1, dim2=2)
    signs = xs.new_zeros(count, dim)
    level = xs.new_full((count,), torch.inf)
    weights = xs.new_zeros(len(alphas), count, dim)
    ids = torch.arange(count)
    for _ in range(100 * dim + 100):
        offset = tableau[:, :, -1]
        slope = (tableau[:, :, :-1] * signs[:, None]).sum(2)
        active = signs != 0
        side = offset.sign()
        independent = -tableau.diagonal(dim1=1, dim2=2) > tiny
        enters = (offset.abs() / (1 - side * slope)).where(independent & (side * slope < 1 - 1e-9), 0)
        leaves = (-offset / slope).where(signs * slope > 0, 0)
        event, feature = torch.where(active, leaves, enters).max(1)
        event = event.minimum(level)
        setting, prompt = ((wanted >= event) & (wanted < level)).nonzero().T
        weights[setting, ids[prompt]] = (offset[prompt] + wanted[setting] * slope[prompt]) * active[prompt]
        going = event > wanted.min()
        if not going.any():
            return weights
        level = event
        new_sign = (side * ~active).gather(1, feature[:, None])
        if not going.all():
            tableau, tiny, signs, level, ids, feature, new_sign = (
                tensor[going] for tensor in (tableau, tiny, signs, level, ids, feature, new_sign)
            )
        signs.scatter_(1, feature[:, None], new_sign)
        _pivot(tableau, feature)
    raise ValueError("The lasso path does not end. The inputs are degenerate; add a little noise to them.")


def _pivot(tableau: Tensor, feature: Tensor) -> None:
    """Exchange the roles of one feature's weight and correlation, in place."""
    prompt = torch.arange(len(tableau))
    row = tableau[prompt, feature]
    column = tableau[prompt, :, feature]
    pivot = row[prompt, feature][:, None]
    tableau.addcmul_(column[:, :, None], (row / pivot)[:, None], value=-1)
    tableau[prompt, feature] = -row / pivot
    tableau[prompt, :, feature] = column / pivot
    tableau[prompt, feature, feature] = 1 / pivot[:, 0]
