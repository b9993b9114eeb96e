"""Logistic regression against scikit-learn, and the pool's posterior against Bayes's rule."""

import numpy as np
import pytest
import tiny
import torch
from scipy import stats
from sklearn.linear_model import LogisticRegression

import interp_icl as icl


@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize("alpha", [0.01, 3.0])
def test_logistic_regression(classes, alpha):
    rng = np.random.default_rng(classes)
    xs = rng.normal(size=(4, 120, 3))
    ys = 2 * (xs @ rng.normal(size=(4, 3, classes)) + rng.normal(size=(4, 120, classes))).argmax(2)
    parts = map(torch.from_numpy, (xs[:, :20], ys[:, :20], xs[:, 20:]))
    [found] = icl.learner("logistic", alpha).predict(*parts)
    for x, y, chosen in zip(np.pad(xs, [(0, 0), (0, 0), (0, 1)], constant_values=1), ys, found, strict=True):
        halved = 2 if len(set(y[:20])) == 2 else 1  # for two classes scikit-learn has one vector, and we two
        fit = LogisticRegression(C=halved / alpha, fit_intercept=False, tol=1e-10, max_iter=10_000)
        assert fit.fit(x[:20], y[:20]).predict(x[20:]).tolist() == chosen.tolist()


@pytest.mark.parametrize("shots", [0, 3])
def test_the_pools_posterior_mean(shots):
    task = icl.RegressionTask(dim=4, pool=6, noise=0.5, pool_seed=2)
    model = icl.small_model(4)
    prompts = task.prompts(model, 5, shots, seen=True)
    assert np.array_equal(task.pool_parameters["w"][prompts.parameters["task"]], prompts.parameters["w"])
    values = prompts.xs.numpy() @ task.pool_parameters["w"].T
    chances = stats.norm.pdf(prompts.ys[:, :-1, None], values[:, :-1], 0.5).prod(1)
    expected = torch.tensor((chances * values[:, -1]).sum(1) / chances.sum(1))
    found = icl.error_curves(model, prompts, shots=[shots]).sel(learner="the pool's posterior")
    tiny.close(found.values[0], (expected - prompts.noiseless[:, -1]).square() / 4)
    assert not np.allclose(task.shifted(pool_seed=0).pool_parameters["w"], task.pool_parameters["w"])


@pytest.mark.parametrize("function", ["sparse", "tree", "relu-network"])
def test_without_noise_it_finds_the_function(function):
    task = icl.RegressionTask(function, dim=4, pool=5, hidden=8)
    examples = task.sample(8, 5, seen=True)
    [found] = task.pool_learner().predict(examples.xs[:, :4], examples.ys[:, :4], examples.xs[:, 4:])
    tiny.close(found, examples.noiseless[:, 4:])


def test_error_curves_for_classes():
    task = icl.RegressionTask("concepts", dim=3, pool=4, noise=0.1)
    model = icl.small_model(3, classes=2)
    prompts = task.prompts(model, 200, 12)
    curves = icl.error_curves(model, prompts, shots=[0, 12])
    tiny.close(curves.values[0, 1], 1 - icl.evaluate(model, prompts, metric="accuracy").values)
    _, exact, logistic, commonest = curves.values[:, 1].mean(1)
    assert exact < logistic < commonest and curves.best == "the pool's posterior"
    with pytest.raises(ValueError, match="'ridge' does not predict classes"):
        icl.error_curves(model, prompts, learners=["ridge"])


def test_shifted_weights():
    usual, shifted = (icl.RegressionTask("relu-network", weight_mean=mean).sample(4, 2) for mean in (0, 0.5))
    tiny.close(shifted.parameters["w0"], usual.parameters["w0"] + 0.5)
