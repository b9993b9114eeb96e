import numpy as np
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import Lasso
from tiny import close

import interp_icl as icl


@given(st.integers(1, 6), st.integers(1, 5), st.integers(1, 12))
def test_the_construction_is_preprocess_then_optimize(dim, steps, shots):
    model = icl.preprocessing_model(dim, steps, 0.01)
    prompts = icl.RegressionTask(dim=dim).prompts(model, n=3, shots=shots, queries=2)
    xs, ys = prompts.xs.double(), prompts.ys.double()
    output = model(prompts.inputs.double(), attention_mask=prompts.mask[:, None])[:, shots:, 0]
    for x, y, own in zip(xs, ys, output, strict=True):
        z, u = (
            x * (x[:shots] * y[:shots, None]).mean(0),
            torch.zeros(dim, dtype=torch.float64, requires_grad=True),
        )
        for _ in range(steps):
            u = u - 0.01 * torch.autograd.grad((z[:shots] @ u - y[:shots]).square().mean() / 2, u)[0]
        torch.testing.assert_close(own, z[shots:] @ u, rtol=1e-10, atol=1e-10)
    learnt = icl.learner("preprocessed", 0.01, steps=steps).predict(
        xs[:, :shots], ys[:, :shots], xs[:, shots:]
    )
    torch.testing.assert_close(output, learnt[0], rtol=1e-10, atol=1e-10)


def test_ablation_finds_the_constructed_circuit():
    model = icl.preprocessing_model(4, 3, 0.05)
    prompts = icl.RegressionTask(dim=4).prompts(model, n=512, shots=60)
    effects = icl.ablate_heads(model, prompts).to_frame()
    assert len(effects) == 4 + 3 and effects["significant"].all() and (effects["low"] > 0).all()
    shares = icl.head_shares(model, prompts).shares
    close(shares[0], torch.full((4,), 0.25), 0.08)
    assert (shares[1:, 0] == 1).all() and shares[1:, 1:].isnan().all()
    pruning = icl.prune_heads(model, prompts)
    assert pruning.retained[1] == 1 and pruning.retained[-1] < 0.5


def test_a_layer_that_does_nothing_has_no_shares():
    model = icl.small_model(3, width=8, layers=2, heads=2)
    model.blocks[1].attn.W_O.data.zero_()
    assert icl.head_shares(model, icl.RegressionTask(dim=3).prompts(model)).shares[1].isnan().all()


def test_preprocessing_wins_and_loses_where_the_theory_says():
    def errors(dim, shots, steps):
        task, found = icl.RegressionTask("sparse", dim=dim, sparsity=4, noise=0.1), []
        for name in ("preprocessed", "gradient-descent"):
            tuning, test = (task.sample(256, shots + 8, stream=stream) for stream in ("tuning", "evaluation"))
            parts = [
                (e.xs[:, :shots], e.ys[:, :shots], e.xs[:, shots:], e.noiseless[:, shots:])
                for e in (tuning, test)
            ]
            found.append(icl.learner(name, steps=steps).tuned(*parts[0])[0].tuned(*parts[1])[1])
        return found

    assert np.less(*errors(64, 48, 256)) and np.greater(*errors(16, 64, 4))


def test_the_closed_form_is_the_lasso_on_an_orthogonal_design():
    rng = np.random.default_rng(0)
    x, y = np.linalg.qr(rng.normal(size=(12, 5)))[0] * 12**0.5, rng.normal(size=12)
    ours = icl.learner("soft-threshold", 0.2).predict(
        torch.tensor(x[None]), torch.tensor(y[None]), torch.eye(5)[None]
    )
    close(ours[0, 0], torch.tensor(Lasso(0.2, fit_intercept=False).fit(x, y).coef_), 1e-8)


def test_p_probing_sees_the_constructed_features():
    model = icl.preprocessing_model(16, 1, 0.1)
    task = icl.RegressionTask("sparse", dim=16, sparsity=2)
    after, before, blind, raw, explicit = icl.p_probe(
        model, task.prompts(model, shots=117, queries=11)
    ).values[1]
    close(before, raw, 1e-5)
    assert explicit.mean() < after.mean() < 0.7 * min(before.mean(), blind.mean())
    with pytest.raises(ValueError, match="queries="):
        icl.p_probe(model, task.prompts(model))


def test_kept_heads_against_plain_hooks(llama):
    prompts = tiny.prompts(llama, n=8)
    pruning = icl.prune_heads(llama, prompts, 2, layers=[0, 2])
    assert [layer for layer, _ in pruning.kept] == [0, 0, 2, 2] and pruning.values.shape == (4, 4)
    kept = icl.keep_heads(llama, prompts, pruning.heads, method="zero")
    expected = tiny.plain_logprob(llama, prompts, tiny.setting_heads(kept.removed, prompts.real))
    close(kept.values[1], expected)
    with icl.without_heads(llama, kept.removed):
        close(icl.evaluate(llama, prompts).values, expected)


def test_fine_tuning_keeps_pruned_heads_dead(tmp_path):
    config = icl.TrainConfig.preset(
        "sparse-16d", steps=10, checkpoint_every=5, model={"width": 8, "layers": 2}
    )
    run = icl.train(config, tmp_path / "a")
    tuned = icl.load_model(icl.fine_tune_pruned(run, [(1, 0), (1, 3)], 5, tmp_path / "b"))
    model = icl.load_model(run)
    prompts = config.task.prompts(model, n=64)
    effects = icl.ablate_heads(tuned, prompts).values.abs().amax(-1)
    assert (effects[1, [0, 3]] < 1e-5).all() and (effects[1, 1:3] > 1e-4).all()
    with icl.without_heads(model, [(1, 0), (1, 3)]):
        close(
            icl.evaluate(model, prompts).values,
            icl.evaluate(icl.load_model(tmp_path / "b", step=10), prompts).values,
        )
    report = icl.study_pruning(model, prompts, others={"fine-tuned": tuned})
    assert report["probes"].columns == ["full", "pruned", "randomly pruned", "fine-tuned"]
    curves = icl.over_checkpoints(run, lambda own: icl.ablate_heads(own, prompts))
    close(curves["L1H2"][-1], icl.ablate_heads(model, prompts).values[1, 2])
    assert curves.x.tolist() == [0, 5, 10] and "L1H2" in curves._repr_html_()
