from dataclasses import replace

import pytest
import torch
from tiny import close

import interp_icl as icl
from interp_icl.methods.scoring.regression import tuning_examples


@pytest.mark.parametrize("shape", [{"layout": "separate"}, {"layout": "merged", "scheme": "context"}])
def test_the_model_curve_is_one_evaluation_for_each_length(shape):
    model = icl.small_model(4, width=16, **shape)
    prompts = icl.RegressionTask(dim=4).prompts(model, n=8, shots=6)
    curves = icl.error_curves(model, prompts, learners=["zero"], shots=[5, 0, 2])
    for row, count in zip(curves.values[0], [0, 2, 5], strict=True):
        shorter = icl.regression_prompts(model, prompts.xs[:, : count + 1], prompts.ys[:, : count + 1])
        close(row * 4, icl.evaluate(model, shorter).values)


def test_least_squares_follows_its_closed_form(tmp_path):
    model = icl.small_model(5, width=16)
    curves = icl.error_curves(
        model, icl.RegressionTask().prompts(model, n=4000, shots=7), learners=["least-squares", "zero"]
    )
    close(curves.values[1].mean(-1), (1 - curves.shots / 5).clamp(min=0), 0.06)
    assert curves.best == "least squares"
    curves.save(tmp_path)
    assert icl.load_result(tmp_path).to_frame().equals(curves.to_frame())


def test_settings_are_never_chosen_on_the_scored_prompts():
    model, task = icl.small_model(5, width=16), icl.RegressionTask(noise=1.0)
    prompts = task.prompts(model, n=40)
    halves = [
        icl.error_curves(model, part, learners=["ridge"]).chosen for part in (prompts[:20], prompts[20:])
    ]
    assert halves[0] == halves[1]
    own = icl.regression_prompts(model, prompts.xs, prompts.ys)
    with pytest.raises(ValueError, match="Pass tuning="):
        icl.error_curves(model, own, learners=["ridge"])
    with pytest.raises(ValueError, match="among those being scored"):
        icl.error_curves(model, own[:20], tuning=own[19:])
    assert "ridge" in icl.error_curves(model, own[:20], tuning=own[20:]).learners


def test_shifts_reach_the_model_and_the_learners_alike():
    model = icl.small_model(4, width=16)
    report = icl.study_regression(model, icl.RegressionTask(dim=4, pool=3), n=16, shots=4, learners=["zero"])
    by_name = {curves.condition: curves for curves in report.results.values()}
    close(by_name["inputs doubled"].values[1], 4 * by_name["in distribution"].values[1])
    assert not torch.equal(by_name["inputs doubled"].values[0], by_name["in distribution"].values[0])
    assert (
        by_name["twice the examples"].shots[-1] == 8
        and by_name["functions seen in training"].settings["prompts"]["seen"]
    )


def test_a_hand_set_mask_is_never_dropped():
    model = icl.small_model(3, width=16)
    prompts = icl.RegressionTask(dim=3).prompts(model, n=4, shots=3)
    with pytest.raises(ValueError, match="set by hand"):
        icl.error_curves(model, replace(prompts, mask=torch.eye(7).bool().expand(4, -1, -1)))
    curves = icl.error_curves(model, prompts, scheme="context", learners=[])
    assert torch.allclose(
        curves.values[0, -1].float() * 3, icl.evaluate(model, prompts, scheme="context").values
    )


@pytest.mark.parametrize("seen", [False, True])
def test_learners_are_tuned_on_the_kind_of_task_that_is_scored(seen):
    task = icl.RegressionTask(dim=3, pool=2)
    prompts = task.prompts(icl.small_model(3), 16, 4, seen=seen)
    practice = tuning_examples(prompts, None)
    assert len(practice.parameters["w"].unique(dim=0)) == (2 if seen else 256)
    assert not torch.isin(practice.xs, prompts.xs).any()
