import numpy as np
import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import r2_score
from sklearn.model_selection import GroupKFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from tiny import close

import interp_icl as icl
from interp_icl.learners.probes import _ALPHAS, fit_probes

MODEL = icl.small_model(3, width=16, layers=2, heads=2)
TASK = icl.RegressionTask(dim=3)
PROMPTS = TASK.prompts(MODEL, n=400, shots=4)


def test_states_are_those_of_transformer_lens(any_model):
    prompts = tiny.prompts(any_model, n=3, shots=3)
    last = icl.hidden_states(any_model, prompts)
    labels = icl.hidden_states(any_model, prompts, positions="labels", example=1, heads=[(2, 1)])
    for index, length in enumerate(prompts.lengths):
        _, cache = any_model.run_with_cache(prompts.inputs[index : index + 1, :length])
        stream = torch.cat([cache["resid_pre", 0], *(cache["resid_post", layer] for layer in range(3))])
        close(last[:, index], stream[:, prompts.last[index]], 1e-3)
        at = (prompts.select("labels") & (prompts.demos == 1))[index].nonzero().max()
        z = cache["z", 2][0, at, 1]
        close(labels[1, index, : len(z)], z, 1e-3)


def test_a_planted_feature_is_recovered_and_scored_as_scikit_learn_does():
    states = icl.hidden_states(MODEL, PROMPTS)
    planted = states[2] @ torch.randn(16, 2, generator=torch.Generator().manual_seed(0))
    probes = icl.probe_layers(MODEL, PROMPTS, planted, untrained=True, seed=1)
    assert probes.scores[2] > 0.999 > probes.scores[0] and probes.shuffled.max() < 0.05
    held = probes.groups >= 0
    oracle = make_pipeline(StandardScaler(), Ridge(float(probes.penalties[1])))
    guess = oracle.fit(states[1, ~held].double(), planted[~held]).predict(states[1, held].double())
    assert probes.scores[1] == pytest.approx(
        r2_score(planted[held], guess, multioutput="variance_weighted"), abs=1e-5
    )
    frame = probes.to_frame()
    assert (frame["low"] <= frame["score"] + 1e-9).all() and set(frame["condition"]) > {"untrained model"}


@pytest.mark.parametrize("classes", [2, 3])
def test_logistic_probes(classes):
    states = icl.hidden_states(MODEL, PROMPTS)
    labels = np.array(["a", "b", "c"])[PROMPTS.xs[:, -1, :classes].argmax(1)]
    probes = icl.probe_layers(MODEL, PROMPTS, labels)
    held = (probes.groups >= 0).numpy()
    oracle = make_pipeline(StandardScaler(), LogisticRegression(C=1 / float(probes.penalties[1])))
    expected = oracle.fit(states[1, ~held], labels[~held]).score(states[1, held], labels[held])
    assert probes.scores[1] == pytest.approx(expected, abs=0.02) and expected > 0.9
    assert probes.shuffled.max() < 1 / classes + 0.15


@settings(max_examples=6)
@given(st.integers(0, 1000), st.sampled_from([5, 60]))
def test_the_penalty_is_that_of_grouped_cross_validation(seed, width):
    rng = np.random.default_rng(seed)
    x, groups = rng.normal(size=(20, width)).repeat(2, 0), np.arange(20).repeat(2)
    y = x[:, :1] + rng.normal(size=(20, 1)).repeat(2, 0)
    [probe] = fit_probes(torch.tensor(x), [torch.tensor(y)], torch.tensor(groups), 0)
    scaled = StandardScaler().fit_transform(x)

    def error(alpha):
        guess = cross_val_predict(Ridge(alpha), scaled, y[:, 0], groups=groups, cv=GroupKFold(4))
        return np.square(guess - y[:, 0]).sum()

    assert error(probe.penalty) <= min(error(40 * float(alpha)) for alpha in _ALPHAS) * 1.001


@pytest.mark.parametrize("kind", ["numbers", "classes"])
def test_random_targets_score_at_chance_when_prompts_repeat(kind):
    wide, rng = icl.small_model(3, width=128, layers=1), np.random.default_rng(0)
    xs, ys = rng.normal(size=(100, 5, 3)).repeat(10, 0), rng.normal(size=(100, 5)).repeat(10, 0)
    noise = rng.normal(size=100).repeat(10)
    probes = icl.probe_layers(
        wide, icl.regression_prompts(wide, xs, ys), noise if kind == "numbers" else noise > 0
    )
    frame, chance = probes.to_frame(), 0 if kind == "numbers" else 0.5
    assert (frame["low"] < chance + 0.02).all() and (probes.scores - chance).abs().max() < 0.25


def test_a_task_stays_on_one_side_unless_it_is_the_target():
    prompts = TASK.shifted(pool=20).prompts(MODEL, n=200, shots=4, seen=True)
    tasks = prompts.parameters["task"]
    for target, shared in (("weights", False), ("answer", False), ("task", True)):
        held = icl.probe_layers(MODEL, prompts, target).groups >= 0
        assert bool(torch.isin(tasks[held], tasks[~held]).any()) == shared


def test_named_targets_in_a_model_that_is_known_to_hold_them():
    built = icl.preprocessing_model(3, 2, 0.05)
    prompts = TASK.prompts(built, n=200, shots=8)
    features = icl.probe_layers(built, prompts, "preprocessed").scores
    assert features[0] < 0.2 and features[1] > 0.9999
    estimate = icl.probe_examples(built, prompts, icl.learner("preprocessed", 0.05, steps=2), examples=[2, 8])
    assert estimate.scores[-1].min() > 0.9999 and estimate.scores[0].max() < 0.2


def test_one_pass_over_examples_equals_a_pass_for_each():
    together = icl.probe_examples(MODEL, PROMPTS, positions="labels")
    for example in (0, 3):
        close(
            together.scores[:, example],
            icl.probe_layers(MODEL, PROMPTS, positions="labels", example=example).scores,
        )
    assert together.scores[0].min() > 0.999  # a label's token holds that example's answer
    asked = [icl.probe_examples(MODEL, PROMPTS, positions="inputs").scores[:, 2]]
    close(asked[0], icl.probe_layers(MODEL, PROMPTS.asking(2)).scores, 1e-3)


def test_text_targets(llama):
    parts = [icl.TextTask.builtin(name).prompts(llama, n=60, shots=3) for name in ("antonym", "parity")]
    task = icl.probe_layers(llama, icl.mixed_prompts(parts), "task", untrained=True)
    assert task.scores[0] < 0.7 and task.scores[1:].max() > 0.8
    assert icl.probe_layers(llama, parts[0]).bias.shape == (4, 32)
    assert [name.strip() for name in icl.probe_layers(llama, parts[1]).classes] == ["even", "odd"]


def test_saved_probes_apply_again(tmp_path):
    probes = icl.probe_layers(MODEL, PROMPTS, PROMPTS.xs[:, -1, 0] > 0)
    probes.save(tmp_path)
    loaded, held = icl.load_result(tmp_path), probes.groups >= 0
    again = icl.apply_probes(loaded, MODEL, PROMPTS[held], PROMPTS.xs[held, -1, 0] > 0)
    close(again.scores, probes.scores, 1e-9)
    only_true = held & (PROMPTS.xs[:, -1, 0] > 0.5)
    assert icl.apply_probes(loaded, MODEL, PROMPTS[only_true], [True] * int(only_true.sum())).scores[0] == 1
    with pytest.raises(ValueError, match="fitted to the given classes"):
        icl.apply_probes(loaded, MODEL, PROMPTS)


@pytest.mark.parametrize(
    ("count", "target", "message"),
    [
        (50, np.ones(50), "is constant"),
        (50, ["a"] * 50, "single class"),
        (50, np.arange(49.0), "each of 50 prompts"),
        (50, np.arange(50), "give them as floats"),
        (50, [np.nan, *np.arange(49.0)], "NaN or infinite for prompt 0"),
        (50, "wieghts", "Choose from"),
        (6, None, "Too few samples"),
    ],
)
def test_bad_targets(count, target, message):
    with pytest.raises(ValueError, match=message):
        icl.probe_layers(MODEL, PROMPTS[:count], target)


def test_applied_probes_leave_out_the_queries_that_they_were_fitted_to(llama):
    prompts, fresh = tiny.prompts(llama, n=60), tiny.prompts(llama, n=60, seed=1)
    lengths = {pair: float(len(pair[0])) for pair in icl.TextTask.builtin("antonym").pairs}
    probes = icl.probe_layers(llama, prompts, lengths)
    fitted = {
        item.query for item, group in zip(prompts.origin.items, probes.groups, strict=True) if group < 0
    }
    applied = icl.apply_probes(probes, llama, fresh, lengths)
    repeated = [item.query in fitted for item in fresh.origin.items]
    assert any(repeated) and (applied.groups < 0).tolist() == repeated
    assert f"{sum(repeated)} with a fitted query are left out" in applied.notes()[0]
    tiny.close(icl.apply_probes(probes, llama, prompts, lengths).scores, probes.scores)
    with pytest.raises(ValueError, match="too few to score"):
        icl.apply_probes(probes, llama, prompts[probes.groups < 0], lengths)


def test_names_and_masks_give_their_last_token(llama):
    prompts = tiny.prompts(llama, n=3, shots=3)
    ragged = torch.arange(prompts.roles.shape[1]) <= torch.tensor([[2], [20], [1000]])
    for positions in ("query_input", "labels[1]", "template", "inputs[0]+labels[0]", ragged):
        states = icl.hidden_states(llama, prompts, positions=positions)
        for index, length in enumerate(prompts.lengths):
            _, cache = llama.run_with_cache(prompts.inputs[index : index + 1, :length])
            token = prompts.select(positions)[index].nonzero().max()
            close(states[2, index], cache["resid_post", 1][0, token], 1e-3)
    with pytest.raises(ValueError, match="The mask selects no token in prompt 0"):
        icl.hidden_states(llama, prompts, positions=ragged & (torch.arange(3) > 0)[:, None])


def test_a_token_of_a_demonstration_goes_with_its_answer_however_it_is_selected():
    expected = icl.probe_layers(MODEL, PROMPTS, positions="labels", example=2)
    for positions in ("labels[2]", PROMPTS.select("labels[2]")):
        assert torch.equal(icl.probe_layers(MODEL, PROMPTS, positions=positions).errors, expected.errors)
        close(icl.probe_examples(MODEL, PROMPTS, positions=positions).scores, expected.scores[:, None])


@pytest.mark.parametrize("name", ["labels", "query_input", "last"])
def test_a_mask_follows_the_examples_as_its_name_does(llama, name):
    prompts = tiny.prompts(llama, n=24, shots=2)
    by_name = icl.probe_examples(llama, prompts, positions=name)
    assert torch.equal(
        icl.probe_examples(llama, prompts, positions=prompts.select(name)).scores, by_name.scores
    )


def test_probes_fitted_at_a_mask_need_one_to_be_applied():
    probes = icl.probe_layers(MODEL, PROMPTS, positions=PROMPTS.select("last"))
    with pytest.raises(ValueError, match="fitted at a mask"):
        icl.apply_probes(probes, MODEL, PROMPTS)
    close(icl.apply_probes(probes, MODEL, PROMPTS, positions=PROMPTS.select("last")).scores, probes.scores)


def test_a_named_span_of_free_text(llama):
    words = ["hot", "cold"] * 15
    texts = [[f"{number} is {word}, so", " yes"] for number, word in enumerate(words)]
    prompts = icl.free_text_prompts(llama, texts, spans={"word": words})
    assert icl.probe_layers(llama, prompts, words, positions="word").scores[0] == 1
    assert icl.probe_examples(llama, prompts, words, positions="word").scores[0].tolist() == [1]
