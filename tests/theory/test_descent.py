import pytest
import torch
from tiny import close

import interp_icl as icl


def predictions(model, prompts):
    return model(prompts.inputs.double(), attention_mask=prompts.visible()[:, None])[:, -1, 0].detach()


@pytest.mark.parametrize("gamma", [0.0, 0.1])
def test_the_construction_and_the_learner_follow_the_written_rule(gamma):
    model = icl.descent_model(4, 3, 0.3, gamma=gamma)
    prompts = icl.RegressionTask(dim=4).prompts(model, 6, 9)
    xs, ys = prompts.xs.double(), torch.nn.functional.pad(prompts.ys[:, :9].double(), (0, 1))[..., None]
    for _ in range(3):
        scores = xs @ xs[:, :9].mT / 9
        xs, ys = xs - gamma * scores @ xs[:, :9], ys - 0.3 * scores @ ys[:, :9]
    close(predictions(model, prompts), -ys[:, -1, 0], 1e-12)
    rule = (
        icl.learner("gd++", (0.3, gamma), steps=3) if gamma else icl.learner("gradient-descent", 0.3, steps=3)
    )
    result = icl.compare_algorithms(model, prompts, [rule, "least-squares"]).values
    assert result[[0, 2], 0].max() < 1e-10 and result[1, 0].min() > 1 - 1e-10 and result[2, 1].min() > 0.01


def test_the_zfb_optimum_has_its_closed_form_error():
    task = icl.RegressionTask(dim=3, inputs="anisotropic", condition=4)
    variances = torch.tensor([4.0, 2, 1]) * 3 / 7
    model = icl.zfb_model(variances.diag(), 8)
    prompts = task.prompts(model, 40_000, 8)
    expected = 3 - (variances**2 / (9 / 8 * variances + 3 / 8)).sum()
    assert icl.evaluate(model, prompts).mean == pytest.approx(float(expected), rel=0.04)
    table = icl.compare_algorithms(model, prompts[:256]).to_frame().query("measure == 'sensitivity distance'")
    assert table.loc[table["mean"].idxmin(), "condition"] == "Zhang-Frei-Bartlett"


def test_one_trained_layer_is_one_step_and_an_untrained_one_is_not(tmp_path):
    config = icl.TrainConfig.preset("one-layer")
    model = icl.load_model(icl.train(config, tmp_path))
    one_step = [icl.learner("gradient-descent", steps=1)]
    trained, untrained = icl.compare_algorithms(model, config.task.prompts(model), one_step).values[1].mean(1)
    assert trained > 0.99 and abs(untrained) < 0.5


def test_each_constructed_layer_is_matched_with_its_step():
    model = icl.descent_model(4, 3, 0.3)
    steps = [icl.learner("gradient-descent", 0.3, steps=k) for k in (1, 2, 3, 10)]
    result = icl.match_layers(model, icl.RegressionTask(dim=4).prompts(model, 4000, 12), steps)
    assert result.best.tolist() == [0, 1, 2] and len(result.shown()) == 3 and result.plot()
    assert (result.shown()["mean"] < result.shown()["control"] / 100).all()


def test_only_prefix_descends_beyond_two_layers():
    result = icl.descent_under_masks(n=16, layers=4)
    assert result["prefix"].max() < 1e-12 and result["invicl"][:2].max() < 1e-12
    assert min(result["invicl"][2].mean(), result["bag"][1].mean(), result["causal"][1].mean()) > 1e-3
