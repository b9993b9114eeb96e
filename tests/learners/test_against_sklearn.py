import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import Lasso, LinearRegression, Ridge
from sklearn.neighbors import KNeighborsRegressor
from sklearn.neural_network import MLPRegressor
from sklearn.tree import DecisionTreeRegressor
from tiny import close

import interp_icl as icl
from interp_icl.learners import linear, nonlinear


def problem(shots, seed=0, **task):
    examples = icl.RegressionTask(**({"function": "sparse", "dim": 6, "noise": 0.3} | task)).sample(
        5, shots + 3, seed
    )
    return examples.xs[:, :shots].double(), examples.ys[:, :shots].double(), examples.xs[:, shots:].double()


def looped(estimator, xs, ys, queries):
    parts = zip(xs.numpy(), ys.numpy(), queries.numpy(), strict=True)
    return torch.tensor(np.stack([estimator.fit(x, y).predict(q) for x, y, q in parts]))


@pytest.mark.parametrize(
    ("name", "setting", "estimator", "shots"),
    [
        *[("least-squares", None, LinearRegression(fit_intercept=False), shots) for shots in (3, 6, 20)],
        *[("ridge", 0.7, Ridge(0.7, fit_intercept=False), shots) for shots in (3, 20)],
        ("neighbours", 3, KNeighborsRegressor(3), 20),
        ("tree", 3, DecisionTreeRegressor(max_depth=3), 400),  # small nodes would tie between features
    ],
)
def test_learners(name, setting, estimator, shots):
    data = problem(shots)
    close(icl.learner(name, setting).predict(*data)[0], looped(estimator, *data), 1e-8)


@given(st.integers(0, 999), st.integers(1, 12), st.sampled_from(["isotropic", "correlated"]))
def test_the_whole_lasso_path(seed, shots, inputs):
    data, lasso = problem(shots, seed, inputs=inputs), icl.learner("lasso")
    for alpha, found in list(zip(lasso.settings, lasso.predict(*data), strict=True))[3:]:
        close(found, looped(Lasso(alpha, fit_intercept=False, tol=1e-13, max_iter=10**6), *data), 1e-5)


def test_degenerate_inputs():
    xs, ys, queries = problem(12, subspace=2, noise=0.0)
    true = torch.linalg.pinv(xs, rtol=1e-5) @ ys[..., None]
    close(icl.learner("least-squares").predict(xs, ys, queries)[0], (queries @ true)[..., 0], 1e-5)
    xs[..., 1], xs[..., 2], xs[..., 3] = xs[..., 0], 0, -xs[..., 0]
    for alpha in (1e-4, 0.05):  # the solution is not unique, so check that it is optimal
        weights = linear.lasso(xs, ys, [alpha])[0]
        correlation = (xs.mT @ (ys[..., None] - xs @ weights[..., None]))[..., 0] / 12
        assert correlation.abs().max() < alpha + 1e-6
        close(correlation[weights != 0], alpha * weights.sign()[weights != 0], 1e-6)


def test_gradient_descent_and_averaging():
    xs, ys, queries = problem(9)
    weights = torch.zeros(5, 6, 1, dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.SGD([weights], lr=0.2)
    for _ in range(4):
        optimizer.zero_grad()
        (((xs @ weights)[..., 0] - ys).square().mean(1).sum() / 2).backward()
        optimizer.step()
    close(
        icl.learner("gradient-descent", 0.2, steps=4).predict(xs, ys, queries)[0],
        (queries @ weights)[..., 0],
        1e-10,
    )
    expected = torch.einsum("pnd,pn,pqd->pq", xs, ys, queries) / 9
    close(icl.learner("averaging").predict(xs, ys, queries)[0], expected, 1e-10)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_the_fitted_network():
    class FromOurStart(MLPRegressor):
        def _init_coef(self, fan_in, fan_out, dtype):
            [weight] = [w for w in nonlinear.initial_network(6, 16, 2) if w.shape == (fan_in, fan_out)]
            return weight.numpy().astype(dtype), np.zeros(fan_out, dtype)

        def _backprop(self, *args):
            loss, weight_grads, bias_grads = super()._backprop(*args)
            return loss, weight_grads, [0 * grad for grad in bias_grads]

    data = problem(20, function="relu-network")
    oracle = FromOurStart(
        hidden_layer_sizes=(16,), alpha=0, learning_rate_init=0.01, max_iter=15, epsilon=1e-12
    )
    close(icl.learner("network", 0.01, hidden=16, steps=15).predict(*data)[0], looped(oracle, *data), 1e-3)


def test_tuning_finds_the_bayes_ridge():
    examples = icl.RegressionTask(dim=5, noise=1.0).sample(4000, 7)
    tuned, _ = icl.learner("ridge").tuned(
        examples.xs[:, :6], examples.ys[:, :6], examples.xs[:, 6:], examples.noiseless[:, 6:]
    )
    assert tuned.settings == (1.0,)
