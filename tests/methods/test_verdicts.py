"""No verdict is positive on a task with nothing to learn, and each can be positive where there is."""

import random
from dataclasses import replace

import pytest
import torch

import interp_icl as icl
from interp_icl.methods.vectors import vector as vectors


def coin_flips(chance=0.5):
    rng, pairs = random.Random(0), icl.TextTask.builtin("capitalize").pairs[:300]
    return icl.TextTask([(word, "yes" if rng.random() < chance else "no") for word, _ in pairs], "coin")


@pytest.fixture(scope="module")
def distilgpt2():
    return icl.load_model("distilbert/distilgpt2")


@pytest.mark.pretrained
@pytest.mark.parametrize("method", ["heads", "state"])
def test_a_vector_for_coin_flips_carries_only_the_kind_of_answer(distilgpt2, method):
    vector = icl.concept_vector(distilgpt2, coin_flips(), method=method, shots=3, n=48)
    assert vector.series()[vectors.WITH_VECTOR].mean() > 0.3
    assert not vector.works and "only the kind of answer" in vector.notes()[0]


@pytest.mark.pretrained
@pytest.mark.parametrize("chance", [0.5, 0.85])
def test_coin_flips_are_not_learnt(distilgpt2, chance):
    controls = icl.evaluate_controls(distilgpt2, coin_flips(chance).prompts(distilgpt2, shots=4))
    assert controls.difference("accuracy, with demonstrations", "accuracy, zero-shot")[1] > 0.2
    assert not controls.learns and "commonest answer" in controls.notes()[0]


@pytest.mark.pretrained
def test_no_head_path_or_probe_is_found_for_coin_flips(distilgpt2):
    prompts = coin_flips().prompts(distilgpt2, shots=2)
    report = icl.study_heads(distilgpt2, prompts, positions="last", top=2)
    paths = icl.patch_paths(distilgpt2, prompts, report["heads"].top(2), positions="last")
    assert not report["heads"].to_frame()["significant"].any() and not paths.to_frame()["significant"].any()
    controls, heads, together = report.findings()
    assert controls.startswith("No sign of learning") and heads.startswith("For none of 72 heads")
    assert "not clearly more harm" in together
    assert (report["top_heads"].to_frame()["excess_high"] > 0).all()
    probes = icl.probe_layers(distilgpt2, coin_flips().prompts(distilgpt2, 200, 1))
    assert (probes.shown()["excess_low"] < 0).all()


@pytest.mark.pretrained
def test_patching_finds_no_mapping_in_unbalanced_coin_flips(distilgpt2):
    prompts = coin_flips(0.8).prompts(distilgpt2, 128, 4)
    final = icl.patch_layers(distilgpt2, prompts, positions="last").to_frame().iloc[-1]
    assert final["low"] > 0 and abs(final["excess"]) < final["mean"] / 10


@pytest.mark.pretrained
def test_fine_tuning_and_prompts_both_fail_on_coin_flips(distilgpt2):
    report = icl.compare_fine_tuning(distilgpt2, coin_flips().prompts(distilgpt2, 24, 2), rate=1e-3, orders=2)
    table = report["accuracy"].to_frame().set_index("condition")
    assert table["mean"]["zero-shot"] > 0.25 and not (table["difference_low"] > 0).any()


@pytest.mark.pretrained
def test_one_shot_of_many_random_labels_is_not_learnt(distilgpt2):
    rng, words = random.Random(0), [word for word, _ in coin_flips().pairs]
    task = icl.TextTask([(word, rng.choice(words[:25])) for word in words[25:]])
    assert not icl.evaluate_controls(distilgpt2, task.prompts(distilgpt2, 275, 1)).learns


def regression(model, signal):
    xs, noise = torch.randn(2, 256, 21, 3, generator=torch.Generator().manual_seed(0))
    ys = (xs * noise[:, :1]).sum(2) if signal else noise[..., 0]
    return icl.regression_prompts(model, xs, ys)


@pytest.mark.parametrize("signal", [False, True])
def test_a_descent_model_learns_functions_and_not_noise(signal):
    model = icl.descent_model(3, 2, 0.5)
    prompts = regression(model, signal)
    assert icl.evaluate_controls(model, prompts).learns == signal
    helping = icl.ablate_heads(model, prompts).to_frame().query("significant and effect > 0")
    assert bool(len(helping)) == signal
    curves = icl.error_curves(model, prompts, learners=["zero"], shots=[20]).to_frame()
    assert (curves["difference_low"].iloc[1] > 0) == signal


def test_shares_and_retention_are_not_given_for_effects_within_noise():
    values = torch.randn(4, 3, 64, generator=torch.Generator().manual_seed(0))
    values = (values - values.mean(2, keepdim=True)).repeat(1, 1, 40) + 0.06
    fields = {"queries": torch.arange(64).repeat(40), "settings": {}}
    assert icl.HeadShares(values=values, **fields).shares.isnan().all()
    assert icl.HeadShares(values=values + 1, **fields).shares.isfinite().all()
    pruning = icl.Pruning(values=values[:, 0], conditions=list("abcd"), kept=[], removed=[], **fields)
    assert pruning.retained.isnan().all()


@pytest.mark.parametrize(
    "rival", [None, vectors.WRONG_LABELS, vectors.CONSTANT[False], "control: random heads"]
)
def test_a_vector_must_beat_each_control(llama, rival):
    found = icl.concept_vector(llama, coin_flips(), shots=2, heads=1, layer=0, n=40)
    good = [name in (vectors.WITH_VECTOR, "2-shot", rival) for name in found.conditions]
    values = torch.tensor(good).float()[:, None].expand(-1, 40)
    draws = torch.zeros_like(found.draws) + (rival == "control: random heads")
    vector = replace(found, values=values, draws=draws)
    assert vector.works == (rival is None)
    assert ("kind of answer" in vector.notes()[0]) == (
        rival in (vectors.WRONG_LABELS, vectors.CONSTANT[False])
    )
