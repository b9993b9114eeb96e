"""The results of sweeps, of activations, and of scores by task or by number."""

import numpy as np
import pytest
import torch
from scipy import stats

import interp_icl as icl


def test_a_sweep_s_table_is_that_of_head_effects(made):
    values = made.noise(3, 4, 40) + 2 * made.noise(3, 4, 1)
    about = {"queries": torch.arange(40) // 2, "smallest_effect": 0.1}
    keys = [(layer, head) for layer in range(3) for head in range(4)]
    sweep, effects = made.sweep(keys, values.flatten(0, 1), **about), made.heads(values, **about)
    expected = effects.to_frame().sort_values(["layer", "head"]).drop(columns=["layer", "head"])
    found = sweep.to_frame()
    assert found.pop("variant").tolist() == keys and 0 < found["significant"].sum() < 12
    np.testing.assert_allclose(found.astype(float), expected.astype(float))
    assert sweep.top(5) == effects.top(5) and "No control was run" in repr(sweep)
    assert made.sweep(keys, sweep.values, metric="kl").top(1) == [keys[sweep.mean.argmax()]]


def test_keys_keep_their_types_when_saved(made, tmp_path):
    keys = ["3", 3, 0.1, (1, "mlp"), (np.int64(2), 0.5)]
    sweep = made.sweep(keys)
    sweep.save(tmp_path)
    loaded = icl.load_result(tmp_path)
    assert loaded.variants == keys and [*map(type, loaded.variants)] == [str, int, float, tuple, tuple]
    assert all(torch.equal(loaded[key], row) for key, row in zip(keys, sweep.values, strict=True))
    with pytest.raises(ValueError, match="no variant 'attn'"):
        loaded["attn"]


def test_several_numbers_use_the_prompts_that_have_them(made):
    queries = torch.arange(20) // 2
    values = made.noise(2, 3, 20)
    values[:, 2, 7:] = torch.nan
    sweep = made.sweep("ab", values, queries=queries)
    scores = made.scores(values[1], queries=queries)
    expected = [values[1, 2, :7].mean(), *icl.interval(values[1, 2, :7], queries[:7]), 7]
    for result, mean in [(sweep, "effect"), (scores, "mean")]:
        row = result.to_frame().iloc[-1]
        assert row[[mean, "low", "high", "prompts"]].tolist() == pytest.approx([*map(float, expected)], 1e-5)
        assert len(result.axes["values"]) == result.values.ndim
    np.testing.assert_allclose(sweep.mean, np.nanmean(values.numpy(), -1), rtol=1e-5)
    np.testing.assert_allclose(sweep.to_frame()["q"], stats.false_discovery_control(sweep.to_frame()["p"]))
    np.testing.assert_allclose(scores.plot().axes[0].lines[0].get_ydata(), scores.mean)


def test_tuple_keys_go_to_their_cells(made):
    sweep = made.sweep([(5, 1), (2, 0), (5, 0)])
    for grid in (sweep.grid("layer", "head"), sweep.grid(layer=[2, 5], head=range(2))):
        assert grid.labels == {"layer": [2, 5], "head": [0, 1]} and len(grid.to_frame()) == 3
        assert torch.equal(grid.values[1, 1], sweep[5, 1]) and grid.values[0, 1].isnan().all()
        np.testing.assert_allclose(grid.plot().axes[0].images[0].get_array().filled(np.nan), grid.mean)


def test_plain_keys_fill_a_grid_in_order(made):
    sweep = made.sweep("abcdef")
    assert torch.equal(sweep.grid(layer=range(2), site=["q", "k", "v"]).values, sweep.values.view(2, 3, -1))
    for names, labels, message in [
        ((), {"layer": range(4)}, "4 cells, and the sweep has 6"),
        (("layer", "head"), {}, "'a' is no tuple of layer, head"),
        ((), {}, "Either name"),
        (("layer", "layer"), {}, "different names"),
    ]:
        with pytest.raises(ValueError, match=message):
            sweep.grid(*names, **labels)
    with pytest.raises(ValueError, match="layer that is not among"):
        made.sweep([(0, 0), (7, 0)]).grid(layer=range(2), head=[0])


def test_the_picture_suits_the_keys(made):
    by_layer = made.sweep([4, 0, 2])
    line = by_layer.plot().axes[0].lines[0]
    np.testing.assert_allclose(line.get_xydata().T, [[0, 2, 4], by_layer.mean[[1, 2, 0]]], rtol=1e-5)
    many = made.sweep([f"neuron {number}" for number in range(300)])
    names = [label.get_text() for label in many.plot().axes[0].get_yticklabels()]
    assert names == [many.variants[place] for place in many.mean.abs().argsort(descending=True)[:24]]
    assert many.shown()["variant"].tolist() == many.top(10)


def test_mixed_scores_have_a_row_for_each_task(made, tmp_path):
    hits, tasks = made.hits(21), torch.arange(21) % 2
    made.scores(hits, tasks=tasks, task_names=["even", "odd"], metric="accuracy").save(tmp_path)
    scores = icl.load_result(tmp_path)
    frame = scores.to_frame().set_index("task")
    for task, part in {"even": hits[::2], "odd": hits[1::2], "all": hits}.items():
        exact = stats.binomtest(int(part.sum()), len(part)).proportion_ci()
        assert frame.loc[task, ["low", "high", "prompts"]].tolist() == pytest.approx([*exact, len(part)])
    assert scores.interval == pytest.approx(exact) and scores.mean == pytest.approx(float(hits.mean()))
    assert scores.to_xarray().groupby("task").mean().values == pytest.approx(frame["mean"].values[:2])
    assert float(scores.sel(task="odd").mean) == pytest.approx(float(hits[1::2].mean()))


def test_a_grid_without_a_control_says_so(made, tmp_path):
    made.grid(made.noise(1, 2, 2, 8), ["0", "1"]).save(tmp_path)
    grid = icl.load_result(tmp_path)
    assert "There is no control" in repr(grid) and "excess" not in grid.to_frame()
    assert sum(len(axes.images) for axes in grid.plot().axes) == 1


def controls(rows, measures, rates=(), lower_is_better=False):
    return icl.Controls(
        values=torch.stack(list(rows.values()), 1),
        measures=measures,
        conditions=list(rows),
        rates=list(rates),
        base="with demonstrations",
        heading="",
        explanation="",
        settings={"lower_is_better": lower_is_better},
    )


def test_controls_without_demonstrations(made):
    given = made.noise(1, 30)
    alone = controls({"with demonstrations": given}, ["mine"])
    assert alone.notes()[0] == "These prompts have no demonstrations to learn from." and alone.plot()
    rows = {"with demonstrations": given, "reference": given - 1}
    assert "They clearly beat the row 'reference'" in controls(rows, ["mine"]).notes()[0]
    assert "do not clearly beat" in controls(rows, ["loss"], lower_is_better=True).notes()[0]
    assert not controls(rows, ["mine"]).learns


def test_the_commonest_answer_is_beaten_by_a_higher_accuracy_though_the_loss_is_lower(made):
    loss, right = made.noise(30), torch.ones(30)
    rows = {
        "with demonstrations": torch.stack([loss, right]),
        "shuffled labels": torch.stack([loss + 1, 0 * right]),
        "zero-shot": torch.stack([loss + 1, 0 * right]),
        "commonest answer": torch.stack([loss * torch.nan, made.hits(30)]),
    }
    assert controls(rows, ["loss", "accuracy"], ["accuracy"], lower_is_better=True).learns


def test_activations_have_a_row_for_each_layer_and_token(made, tmp_path):
    values = made.noise(2, 4, 3, 5)
    icl.Activations(
        values=values,
        site="z",
        layers=[7, 1],
        prompt=torch.tensor([0, 0, 1, 1]),
        position=torch.tensor([2, 3, 2, 4]),
        role=torch.tensor([1, 2, 1, 2]),
        role_names=["pad", "input", "label"],
        tokens=["hot", "cold", "up", "down"],
        kind="gradients",
    ).save(tmp_path)
    found = icl.load_result(tmp_path)
    norms = np.linalg.norm(values.numpy().reshape(2, 4, -1), axis=2)
    assert found.to_frame().iloc[5].tolist() == [1, 0, 3, "label", "cold", pytest.approx(norms[1, 1])]
    assert found.shown()["mean norm"].iloc[1] == pytest.approx(norms[0, 1::2].mean())
    np.testing.assert_allclose(found.plot().axes[0].lines[0].get_ydata(), norms[::-1, ::2].mean(1), 1e-5)
    assert found.to_xarray().dims == ("layer", "token", "head", "width")
    labels = found.sel(layer=1, role="label")
    assert torch.equal(labels.values, values[1:, 1::2]) and labels.tokens == ["cold", "down"]
