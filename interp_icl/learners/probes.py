"""Linear probes. Scaling and regularisation come from the rows that are given, and from no others."""

import math
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold
from torch import Tensor

_ALPHAS = torch.logspace(-8, 5, 14, dtype=torch.float64)  # for each row, on standardised features
_CS = (1e-5, 1e-3, 1e-2, 1e-1, 1.0, 10.0, 100.0)
_FOLDS = 4
_ENOUGH = 150  # validation rows after which a logistic probe needs no further fold
_CHUNK_NUMBERS = 2**20
_OUTPUTS = 32  # a wider target chooses its alpha on this many random directions
_NOISE = 1e-4  # a feature that varies by less than this share of the features' size is rounding


class Probe(NamedTuple):
    """Outputs are ``features @ weight + bias``: numbers, or a score for each class."""

    weight: Tensor
    bias: Tensor
    penalty: float


def fit_probes(features: Tensor, targets: Sequence[Tensor], groups: Tensor, classes: int) -> list[Probe]:
    """A probe for each target: ridge for numbers [row, output], or logistic for class numbers [row].

    The penalty is chosen by cross-validation that keeps each group in one fold.
    """
    features = features.double()
    mean = features.mean(0)
    spread = features.std(0, correction=0)
    scale = (1 / spread).where(spread > _NOISE * features.abs().median() + 1e-6 * mean.abs(), 0)
    x = (features - mean) * scale
    splits = GroupKFold(min(_FOLDS, len(groups.unique()))).split(groups, groups=groups)
    folds = [torch.from_numpy(held) for _, held in splits]
    if classes:
        found = [_logistic(x.float().numpy(), y.numpy(), folds, classes) for y in targets]
    else:
        found = _ridge(x, [y.double() for y in targets], folds)
    for probe in found:  # so that it reads the features as they were given
        probe.weight.mul_(scale[:, None])
    return [probe._replace(bias=probe.bias - mean @ probe.weight) for probe in found]


def _ridge(x: Tensor, targets: list[Tensor], folds: list[Tensor]) -> list[Probe]:
    """One decomposition serves all alphas, folds and targets.

    With the hat matrix ``H``, a fold's held-out residuals are ``(I - H[fold, fold])^-1`` times its own.
    """
    n = len(x)
    outputs = targets[0].shape[1]
    wide = n <= x.shape[1]
    spectrum, vectors = torch.linalg.eigh(x @ x.T if wide else x.T @ x)
    spectrum = spectrum.clamp(min=0)
    # The last column is the intercept, which has no penalty.
    basis = torch.cat([vectors * spectrum.sqrt() if wide else x @ vectors, x.new_ones(n, 1)], 1)
    inverses = 1 / F.pad(spectrum + n * _ALPHAS[:, None], (0, 1), value=n)
    sketch = torch.randn(outputs, _OUTPUTS, generator=torch.Generator().manual_seed(0), dtype=x.dtype)
    y = torch.cat([target @ sketch if outputs > _OUTPUTS else target for target in targets], 1)
    moments = basis.T @ y
    errors = y.new_zeros(len(_ALPHAS), y.shape[1])
    for fold in folds:
        rows = basis[fold]
        gram = rows.T @ rows if len(rows) > rows.shape[1] else None
        alphas_at_once = _CHUNK_NUMBERS // rows.numel() + 1
        for error, inverse in zip(errors.split(alphas_at_once), inverses.split(alphas_at_once), strict=True):
            residuals = y[fold] - rows @ (inverse[..., None] * moments)
            error += _held_out(rows, gram, inverse, residuals).square().sum(1)
    best = errors.unflatten(1, (len(targets), -1)).sum(2).nan_to_num(torch.inf).argmin(0)
    probes = []
    for target, index in zip(targets, best, strict=True):
        mean = target.mean(0)
        shrunk = vectors * inverses[index, :-1]
        if wide:
            weight = x.T @ (shrunk @ (vectors.T @ (target - mean)))
        else:
            weight = shrunk @ (vectors.T @ (x.T @ (target - mean)))
        probes.append(Probe(weight, mean, float(_ALPHAS[index] * n)))
    return probes


def _held_out(rows: Tensor, gram: Tensor | None, inverse: Tensor, residuals: Tensor) -> Tensor:
    """``(I - rows diag(inverse) rows')^-1 residuals`` for each alpha; given ``rows' rows``, through that."""
    if gram is None:
        system = torch.eye(len(rows)) - (rows * inverse[:, None]) @ rows.T
        right = residuals
    else:
        root = inverse.sqrt()[..., None]
        system = torch.eye(len(gram)) - root * gram * root.mT
        right = root * (rows.T @ residuals)
    factor, failed = torch.linalg.cholesky_ex(system)
    solved = torch.cholesky_solve(right, factor).masked_fill(failed[:, None, None] > 0, torch.nan)
    return solved if gram is None else residuals + rows @ (root * solved)


def _logistic(x: np.ndarray, y: np.ndarray, folds: list[Tensor], classes: int) -> Probe:
    """Weaken the penalty, each fit starting from the last, until the held-out Brier score stops falling."""
    rows = np.arange(len(x))
    used = folds[: math.ceil(_ENOUGH / len(folds[0]))]
    splits = [(np.setdiff1d(rows, held), held.numpy()) for held in used]
    splits = [(kept, held) for kept, held in splits if len(set(y[kept])) > 1]
    models = [LogisticRegression(warm_start=True, tol=1e-3, max_iter=200) for _ in splits]
    best = _CS[0]
    least_loss = np.inf
    worse_in_a_row = 0
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # a fit that stops early is still scored held out
        warnings.filterwarnings("ignore", "The number of unique classes")
        for c in _CS:
            loss = 0.0
            for model, (kept, held) in zip(models, splits, strict=True):
                chances = model.set_params(C=c).fit(x[kept], y[kept]).predict_proba(x[held])
                loss += np.square(chances - (y[held, None] == model.classes_)).sum()
            if loss < least_loss:
                best = c
                least_loss = loss
                worse_in_a_row = 0
            else:
                worse_in_a_row += 1
            if worse_in_a_row == 2:
                break
        fit = LogisticRegression(C=best, tol=1e-3, max_iter=200).fit(x, y)
    weight = torch.zeros(x.shape[1], classes, dtype=torch.float64)
    bias = torch.full((classes,), -torch.inf, dtype=torch.float64)  # a class never seen is never predicted
    seen = torch.from_numpy(fit.classes_)
    bias[seen] = 0
    scored = seen[1:] if len(seen) == 2 else seen
    weight[:, scored] = torch.tensor(fit.coef_.T).double()
    bias[scored] = torch.tensor(fit.intercept_).double()
    return Probe(weight, bias, 1 / best)
