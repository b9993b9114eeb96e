import numpy as np
import pytest
import torch
from tiny import close

import interp_icl as icl
from interp_icl.tasks.streams import STREAMS


def walk(parameters, x):
    node = 0
    while node < 15:
        node = 2 * node + (2 if x[parameters["feature"][node]] > 0 else 1)
    return parameters["leaf"][node - 15]


FORMULAS = {
    "linear": lambda p, x: p["w"] @ x,
    "sparse": lambda p, x: p["w"] @ x,
    "relu-network": lambda p, x: (p["w2"] @ (p["w1"] @ (p["w0"] @ x).relu()).relu())[0],
    "tree": walk,
    "trigonometric": lambda p, x: (p["w"] @ x).cos(),
    "exponential": lambda p, x: (p["w"] @ x).exp(),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_prompts_carry_the_true_function(name):
    prompts = icl.RegressionTask(name, noise=0.5, layers=3).prompts(icl.small_model(5), n=300, shots=6)
    for index in range(5):
        own = {key: values[0] for key, values in prompts[index].parameters.items()}
        close(prompts.noiseless[index], torch.stack([FORMULAS[name](own, x) for x in prompts.xs[index]]))
    assert (prompts.ys - prompts.noiseless).std() == pytest.approx(0.5, abs=0.03)
    assert torch.equal(prompts.targets[prompts.scored], prompts.noiseless[:, -1])


@pytest.mark.parametrize("name", ["linear", "sparse", "relu-network", "tree"])
def test_the_zero_predictor_scores_one(name):
    task = icl.RegressionTask(name, dim=8)
    assert task.sample(3000, 5).ys.square().mean() / task.error_scale == pytest.approx(1, abs=0.08)


def test_input_distributions_and_shifts():
    def xs(**settings):
        return icl.RegressionTask(dim=4, **settings).sample(2000, 20).xs

    def covariance(**settings):
        return xs(**settings).flatten(0, 1).T.cov()

    for inputs in ("isotropic", "anisotropic", "correlated", "mixture", "uniform"):
        assert covariance(inputs=inputs).trace() == pytest.approx(4, abs=0.1)
    variances = covariance(inputs="anisotropic", condition=9).diag()
    assert variances[0] / variances[-1] == pytest.approx(9, rel=0.05)
    close(covariance(inputs="correlated", correlation=0.6)[0], 0.6 ** torch.arange(4.0), 0.03)
    close(xs(scale=3, mean=1), 3 * xs() + 1)
    assert torch.linalg.matrix_rank(xs(subspace=2), rtol=1e-4).unique().tolist() == [2]


def test_a_curriculum_keeps_the_support_in_the_active_dimensions():
    examples = icl.RegressionTask("sparse", dim=10).sample(50, 4, active=4)
    assert not examples.xs[..., 4:].any() and (examples.parameters["w"][:, :4] != 0).sum(
        1
    ).unique().tolist() == [3]
    close(examples.ys, (examples.xs @ examples.parameters["w"][..., None])[..., 0])


def test_streams_never_meet():
    task = icl.RegressionTask()
    draws = [
        task.sample(4, 2, seed, stream=s, step=step).xs
        for s in STREAMS
        for seed in (0, 1, 2**32)
        for step in (0, 1)
    ]
    assert len(torch.cat(draws).unique(dim=0)) == 4 * len(draws)


def test_a_pool_limits_training_but_not_evaluation():
    def functions(**options):
        return {
            tuple(w) for w in icl.RegressionTask(pool=6).sample(200, 2, **options).parameters["w"].tolist()
        }

    pool = functions(stream="training")
    assert len(pool) == 6 and pool == functions(stream="training", step=9) == functions(seen=True)
    assert not pool & functions()


def test_a_users_sampler():
    def shifted_square(rng, xs):
        offset = rng.standard_normal(len(xs))
        return (xs**2).sum(-1) + offset[:, None], {"offset": offset}

    examples = icl.RegressionTask(
        shifted_square, inputs=lambda rng, shape: rng.integers(3, size=shape)
    ).sample(4, 3)
    close(examples.ys, examples.xs.square().sum(-1) + examples.parameters["offset"][:, None])
    with pytest.raises(ValueError, match=r"returned shape \(4, 3, 5\)"):
        icl.RegressionTask(lambda rng, xs: xs).sample(4, 3)


@pytest.mark.parametrize(
    ("xs", "ys", "message"),
    [
        (np.zeros((2, 4, 5)), np.zeros((2, 3)), r"shapes are \(2, 4, 5\) and \(2, 3\)"),
        (np.zeros((4, 5)), np.zeros(4), "must be"),
        (np.zeros((2, 4, 3)), np.zeros((2, 4)), "3 dimensions, and the model takes 5"),
        (np.zeros((2, 4, 5)), np.full((2, 4), np.nan), "ys has NaN"),
        ([[[1], [1, 2]]], [[1, 2]], "rectangular"),
        (np.zeros((2, 9, 5)), np.zeros((2, 9)), "17 tokens, but the model's context holds 16"),
    ],
)
def test_bad_arrays(xs, ys, message):
    with pytest.raises(ValueError, match=message):
        icl.regression_prompts(icl.small_model(5, positions=16), xs, ys)


def test_regression_controls():
    prompts = icl.RegressionTask().prompts(icl.small_model(5), n=8, shots=4)
    shuffled, unrelated = prompts.shuffled(), prompts.random_labels()
    assert torch.equal(shuffled.ys.sort(1).values, prompts.ys.sort(1).values)
    assert (shuffled.ys != prompts.ys)[:, :4].all()
    assert (unrelated.ys[:, :4, None] != prompts.ys[:, None]).all()
    for version in (shuffled, unrelated, prompts.zero_shot()):
        assert torch.equal(version.inputs[:, -1], prompts.inputs[:, -1])
        assert torch.equal(version.targets[version.scored], prompts.noiseless[:, -1])
