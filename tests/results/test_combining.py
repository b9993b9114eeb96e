"""Selecting, subtracting and joining, against the same done by hand on tensors."""

import numpy as np
import pytest
import tiny
import torch
import xarray as xr
from scipy import stats

import interp_icl as icl
from interp_icl.results.statistics import bounds


def ends(row):
    return pytest.approx([row["mean"], row["low"], row["high"]], nan_ok=True)


def by_hand(values, queries=None):
    return [float(values.double().mean()), *map(float, icl.interval(values, queries))]


def exact_rate(hits):
    return [float(hits.mean()), *stats.binomtest(int(hits.sum()), len(hits)).proportion_ci()]


def test_a_selection_goes_by_label_and_keeps_the_queries(made):
    queries = torch.arange(24) // 2
    effects = made.heads(made.noise(4, 3, 24), queries=queries)
    chosen = effects.sel(layer=3, head=[2, 0])
    assert chosen.labels == {"head": [2, 0]} and torch.equal(chosen.values, effects.values[3, [2, 0]])
    assert by_hand(effects.values[3, 2], queries) == ends(chosen.to_frame().iloc[0])
    assert "12 distinct queries" in repr(chosen) and "layer 3" in chosen.title()
    assert effects.sel(layer=slice(1, 2)).labels["layer"] == [1, 2]


def test_a_grid_s_numbers_are_numbers_and_its_names_are_names(made):
    grid = made.grid(made.noise(1, 2, 3, 8), ["0", "1", "MLP"])
    assert grid.to_xarray().dims == ("measure", "layer", "head", "prompt")
    np.testing.assert_array_equal(grid.to_xarray().sel(layer=1, head="MLP"), grid.values[:, 1, 2])
    assert torch.equal(grid.sel(layer="1", head=[1, "MLP"]).values, grid.values[:, 1, 1:])
    grid.to_xarray().values[:] = 0
    assert grid.values.all()


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ({"layer": 9}, "no layer 9. Choose from: 0, 1"),
        ({"layer": -1}, "no layer -1"),
        ({"neuron": 0}, "no axis 'neuron'. This result has the axes layer, head"),
        ({"head": []}, "selects nothing"),
        ({"head": [0, 0]}, "more than once"),
        ({"prompt": 0}, "does not choose prompts"),
    ],
)
def test_a_wrong_selection_says_why(made, labels, message):
    with pytest.raises(ValueError, match=message):
        made.heads(made.noise(2, 2, 5)).sel(**labels)


def test_a_difference_is_paired(made):
    queries = torch.arange(40) // 2
    first = 10 * made.noise(40)
    second = first - 1 + 0.1 * made.noise(40)
    # Another tokenizer gives another digest, and may number the queries otherwise.
    gap = made.scores(first, queries=queries) - made.scores(second, queries=99 - queries, digest="other")
    row = gap.to_frame().iloc[0]
    assert by_hand(first.double() - second, queries) == ends(row) and 0.9 < row["low"] < row["high"] < 1.1


def test_a_difference_aligns_labels_and_axes_by_name(made):
    first, second = made.sweep("abc"), made.sweep("dca")
    gap = first - second
    assert gap.labels == {"variant": ["a", "c"]} and "variant b, d" in repr(gap)
    tiny.close(gap.values.float(), torch.stack([first[key] - second[key] for key in "ac"]))
    square = made.noise(3, 3, 10)
    turned = icl.Values(square.transpose(0, 1), ["head", "layer"])
    assert not (icl.Values(square, ["layer", "head"]) - turned).values.any()
    effects = made.heads(square)
    tiny.close((effects.sel(layer=1) - effects).values.float(), square[1] - square)


def test_equal_rates_do_not_make_a_certain_difference(made):
    same = made.scores(made.hits(20), metric="accuracy")
    unseen = 1 - 0.025 ** (1 / 20)  # the share of queries that 20 could all miss
    gap = same - same
    assert ends(gap.to_frame().iloc[0]) == [0, -unseen, unseen]
    assert ends((gap - gap).to_frame().iloc[0]) == [0, -2 * unseen, 2 * unseen]


def test_a_difference_between_effects_on_a_rate_may_pass_one(made):
    helps, hurts = (made.sweep("a", sign * torch.ones(1, 20), metric="accuracy") for sign in (1, -1))
    row = (helps - hurts).to_frame().iloc[0]
    assert 1 < row["low"] < row["mean"] == row["high"] == 2


@pytest.mark.parametrize(
    ("count", "about", "message"),
    [
        (12, {}, "the first has 10 prompts, and the second has 12"),
        (10, {"asked": "others"}, "not measured on the same queries"),
        (10, {"asked": None, "digest": "others"}, "not measured on the same queries"),
        (10, {"queries": torch.arange(10) // 2}, "`queries` differ"),
        (10, {"metric": "kl"}, "different metrics: 'logprob' and 'kl'"),
    ],
)
def test_unpaired_results_are_not_subtracted(made, count, about, message):
    with pytest.raises(ValueError, match=f"{message}.*icl.join"):
        made.scores(made.noise(10)) - made.scores(made.noise(count), **about)


def test_other_things_that_cannot_be_subtracted(made):
    sweep = made.sweep("ab")
    with pytest.raises(ValueError, match="'change in logprob' and 'logprob'"):
        sweep - made.scores(made.noise(20))
    with pytest.raises(ValueError, match="no variant in common"):
        sweep - made.sweep("cd")
    with pytest.raises(ValueError, match="do not line up"):
        sweep - made.heads(made.noise(2, 2, 20))
    whole = {"prompts": {"n": 20, "asked": "these"}}
    first, second = (made.scores(made.noise(10), queries=torch.arange(10) + at, **whole) for at in (0, 10))
    with pytest.raises(ValueError, match="not paired"):
        first - second  # two held-out halves of the same prompts


def test_each_part_of_a_join_keeps_its_own_interval(made, tmp_path):
    repeated = torch.arange(30) // 3
    hits, numbers = made.hits(17), made.noise(30)
    parts = {"rate": made.scores(hits, metric="accuracy"), "number": made.scores(numbers, queries=repeated)}
    icl.join(parts, "task").save(tmp_path)
    joined = icl.load_result(tmp_path)
    frame = joined.to_frame()
    assert exact_rate(hits) == ends(frame.iloc[0]) and by_hand(numbers, repeated) == ends(frame.iloc[1])
    assert frame[["task", "quantity", "prompts"]].values.tolist() == [
        ["rate", "accuracy", 17],
        ["number", "logprob", 30],
    ]
    assert [axes.get_xlabel().split()[0] for axes in joined.plot().axes] == ["accuracy", "logprob"]
    assert not (joined.sel(task="rate") - parts["rate"]).values.any()
    with pytest.raises(ValueError, match="different prompts"):
        joined.difference("rate", "number")


def test_a_join_takes_every_label_and_can_be_joined_again(made):
    small, large = made.heads(made.noise(2, 4, 10)), made.heads(made.noise(5, 3, 16), asked="others")
    models = icl.join({"small": small, "large": large}, "model")
    assert models.values.shape == (2, 5, 4, 16) and len(models.to_frame()) == 2 * 4 + 5 * 3
    seeds = icl.join({0: models, 1: icl.join({"large": large}, "model")}, "seed")
    for seed, name, part in [(0, "small", small), (0, "large", large), (1, "large", large)]:
        found = seeds.sel(seed=seed, model=name).to_frame()
        expected = part.to_frame().sort_values(["layer", "head"])
        np.testing.assert_allclose(found, expected[["layer", "head", "effect", "low", "high"]])
    assert (seeds.sel(seed=0) - seeds.sel(seed=1)).to_frame()["model"].unique().tolist() == ["large"]
    with pytest.raises(ValueError, match="not paired"):
        models.sel(model="small") - models.sel(model="large")


def test_a_join_lines_up_keys_of_any_kind(made):
    first, second = made.sweep([(0, 1), "mlp", 0.5]), made.sweep([0.5, (2, 2), (0, 1)])
    joined = icl.join({"first": first, "second": second}, "run")
    assert joined.labels["variant"] == [(0, 1), "mlp", 0.5, (2, 2)]
    assert torch.equal(joined.sel(variant=(0, 1)).values, torch.stack([first[0, 1], second[0, 1]]))


def test_what_cannot_be_joined(made):
    sweep = made.sweep("ab")
    for parts, axis, message in [
        ([sweep], "run", "takes a dict"),
        ({"a": sweep, "b": 3}, "run", "no per-prompt values"),
        ({"a": sweep, "b": made.scores(made.noise(20))}, "run", "'a' has the axis variant, and 'b' has only"),
        ({"a": sweep}, "variant", "already have an axis"),
        ({"a": sweep}, "mean", "cannot be named"),
    ]:
        with pytest.raises(ValueError, match=message):
            icl.join(parts, axis)


def test_values_from_a_tensor_or_a_data_array(made):
    numbers = made.noise(3, 12)
    words = list("aabbccddeeff")
    from_tensor = icl.Values(numbers, {"strength": [0.1, 1, 10]}, name="norm", queries=words)
    array = xr.DataArray(numbers.T, {"prompt": words, "strength": [0.1, 1, 10]}, name="norm")
    for values in (from_tensor, icl.Values(array)):
        assert by_hand(numbers[0], words) == ends(values.sel(strength=0.1).to_frame().iloc[0])
    assert "paired in their order" in repr(from_tensor - icl.Values(array))
    with pytest.raises(ValueError, match="not paired"):
        from_tensor - icl.Values(array[::-1])
    hits = made.hits(9)
    assert exact_rate(hits) == ends(icl.Values(hits.bool()).to_frame().iloc[0])


def test_a_changed_array_forgets_what_no_longer_holds(made):
    hits = made.hits(20)
    array = made.scores(hits, metric="accuracy").to_xarray()
    assert exact_rate(hits) == ends(icl.Values(array).to_frame().iloc[0])
    assert by_hand(100 * hits) == ends(icl.Values(100 * array).to_frame().iloc[0])
    with pytest.raises(ValueError, match="not paired"):
        icl.Values(array[:10]) - icl.Values(array[10:])


@pytest.mark.parametrize(
    ("arguments", "keywords", "message"),
    [
        ((torch.ones(2, 5),), {}, "need labels for 1 axes"),
        ((torch.ones(2, 5), {"layer": range(5)}), {}, r"shape \[2, 5\].*5 for layer"),
        ((torch.ones(2, 5), {"layer": [1, 1]}), {}, "more than once"),
        ((torch.ones(5) * 2,), {"is_rate": True}, "from 0 to 1"),
        ((torch.ones(5),), {"queries": [1, 2]}, "one label for each of the 5"),
        ((xr.DataArray(np.ones(3), dims="trial"),), {}, "axis named 'prompt'"),
        ((["a", "b"],), {}, "of numbers"),
    ],
)
def test_wrong_values_say_why(arguments, keywords, message):
    with pytest.raises(ValueError, match=message):
        icl.Values(*arguments, **keywords)


def test_real_results_combine(llama):
    prompts = tiny.prompts(llama, n=30)
    controls = icl.evaluate_controls(llama, prompts)
    shown = controls.sel(measure="accuracy", condition="with demonstrations")
    gap = shown - controls.sel(measure="accuracy", condition="zero-shot")
    low, high = bounds(gap.values, prompts.queries, "change in a rate")
    assert [float(gap.mean), float(low), float(high)] == ends(gap.to_frame().iloc[0])
    scores = icl.evaluate(llama, prompts)
    mine = icl.Values(scores.values + 1, name="logprob", prompts=prompts)
    assert float((mine - scores).mean) == pytest.approx(1)
    with pytest.raises(ValueError, match="not paired"):
        scores - icl.evaluate(llama, tiny.prompts(llama, n=30, seed=1))
    probes = icl.probe_layers(llama, prompts)
    found = probes.to_values().to_frame()
    np.testing.assert_allclose(found[["mean", "low"]], probes.to_frame()[["score", "low"]], atol=1e-5)
