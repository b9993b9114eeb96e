"""Token tasks and their rules, against counting by hand and sums over all hidden paths."""

import itertools
from collections import Counter

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st

import interp_icl as icl


def counting_up(rng, n, length):
    return (rng.integers(5, size=(n, 1)) + np.arange(length)) % 5


TASKS = [
    icl.MarkovChains(),
    icl.MarkovChains(4, pool=3),
    icl.ItemLabelPairs(items=12, labels=4),
    icl.HiddenMarkovMixture(pool=2, hidden=3, symbols=4, example_length=3),
    icl.SampledSequences(counting_up, 5),
]


def model_for(task):
    return icl.small_model(vocabulary=task.token_count, rotary=True, width=16, layers=2, heads=2)


def rules_of(task, sequences):
    return task.rules(sequences, torch.arange(sequences.tokens.shape[1] - 1))


@given(seed=st.integers(0, 99), states=st.integers(2, 5), prior=st.sampled_from([0.5, 1.0]))
def test_counting_rules(seed, states, prior):
    task = icl.MarkovChains(states, prior)
    sequences = task.sample(1, 12, seed)
    tokens, rules = sequences.tokens[0].tolist(), rules_of(task, sequences)
    for place in range(13):
        seen = tokens[: place + 1]
        after = [second for first, second in itertools.pairwise(seen) if first == seen[-1]]
        bigram = [(after.count(state) + prior) / (len(after) + states * prior) for state in range(states)]
        unigram = [(seen.count(state) + 1) / (len(seen) + states) for state in range(states)]
        assert rules["bigram"][0, place].tolist() == pytest.approx(bigram)
        assert rules["unigram"][0, place].tolist() == pytest.approx(unigram)


def test_a_chain_follows_its_matrix_from_its_stationary_distribution():
    task = icl.MarkovChains(pool=1, pool_seed=3)
    [matrix] = task.pool_transitions
    tokens = task.sample(20_000, 1, seen=True).tokens.numpy()
    pairs = np.bincount(3 * tokens[:, 0] + tokens[:, 1], minlength=9).reshape(3, 3) / len(tokens)
    stationary = np.linalg.matrix_power(matrix, 500)[0]
    assert pairs == pytest.approx(stationary[:, None] * matrix, abs=0.01)
    assert not np.allclose(task.sample(1, 1).parameters["transitions"], matrix)
    assert not np.allclose(task.shifted(pool_seed=0).pool_transitions, matrix)


def test_retrieval_is_the_posterior_over_the_pool():
    task = TASKS[1]
    sequences = task.sample(1, 6, seen=True)
    tokens, pool = sequences.tokens[0, :-1].tolist(), task.pool_transitions
    stationary = np.linalg.matrix_power(pool, 500)[:, 0]
    chances = {
        "unigram retrieval": stationary[:, tokens].prod(1),
        "bigram retrieval": stationary[:, tokens[0]] * pool[:, tokens[:-1], tokens[1:]].prod(1),
    }
    for name, chance in chances.items():
        expected = chance @ pool[:, tokens[-1]] / chance.sum()
        assert rules_of(task, sequences)[name][0, -1].numpy() == pytest.approx(expected)


def test_the_hidden_posterior_is_a_sum_over_all_paths():
    task = TASKS[3]
    sequences = task.sample(1, 1, 5)
    tokens, (transitions, emissions) = sequences.tokens[0].tolist(), task.models
    assert tokens[3] == 4 and 4 not in tokens[:3] + tokens[4:]

    def chance(symbols):
        """Under each model."""
        paths = np.array(list(itertools.product(range(3), repeat=len(symbols))))
        return transitions[:, paths[:, :-1], paths[:, 1:]].prod(2) @ emissions[paths, symbols].prod(1) / 3

    endings = np.stack([chance([*tokens[4:6], symbol]) for symbol in range(4)])
    rules = rules_of(task, sequences)
    for name, prior in {"exact posterior": chance(tokens[:3]), "ignoring the examples": np.ones(2)}.items():
        assert rules[name][0, -1, :4].numpy() == pytest.approx(
            0.95 * endings @ prior / (endings @ prior).sum()
        )


@pytest.mark.parametrize(
    ("task", "best"), [(TASKS[0], "bigram"), (TASKS[1], "bigram retrieval"), (TASKS[3], "exact posterior")]
)
def test_the_bayes_rule_predicts_its_training_sequences_best(task, best):
    sequences = task.sample(4000, 6, stream="training")
    rules = rules_of(task, sequences)
    losses = {
        name: -shares.gather(2, sequences.tokens[:, 1:, None]).log().mean() for name, shares in rules.items()
    }
    assert min(losses, key=losses.get) == best
    foreseen = -(rules[best] * rules[best].log()).sum(2).mean()  # a calibrated rule knows its own loss
    tiny.close(losses[best], foreseen, 0.01)


@given(seed=st.integers(0, 99), burstiness=st.sampled_from([0, 1, 2, 4]), swapped=st.booleans())
def test_item_label_pairs(seed, burstiness, swapped):
    task = icl.ItemLabelPairs(items=40, labels=4, burstiness=burstiness, swapped=swapped)
    sequences = task.sample(5, 8, seed)
    rules = task.rules(sequences, torch.tensor([16]))
    for row, tokens in enumerate(sequences.tokens.tolist()):
        *shown, query = tokens[::2]
        assert len(set(zip(tokens[::2], tokens[1::2], strict=True))) == len(set(tokens[::2]))
        if burstiness:
            assert query in shown and all(count % burstiness == 0 for count in Counter(shown).values())
        else:
            assert query not in shown
        assert rules["in context"][row, 0, tokens[-1]] == (1 if burstiness else 0.25)
        assert rules["in weights"][row, 0, tokens[-1]] == (not swapped)
    assert sequences.tokens.max() < 44 <= task.shifted(new_items=True).sample(5, 8).tokens[:, ::2].min()


def test_zipf():
    items = icl.ItemLabelPairs(items=4, zipf=1, bursty=0).sample(4000, 8).tokens[:, ::2] - 16
    assert (items.flatten().bincount() / items.numel()).tolist() == pytest.approx(
        [0.48, 0.24, 0.16, 0.12], abs=0.01
    )


@pytest.mark.parametrize("task", TASKS, ids=lambda task: task.kind)
def test_prompts_have_roles_and_controls(task):
    prompts = task.prompts(model_for(task), 32, 6)
    labels, query = prompts.select("labels"), prompts.select("query")
    assert (prompts.shots == 6).all() and len(prompts.items[0].demonstrations) == 6
    for control in (prompts.shuffled(), prompts.random_labels(), prompts.aligned_random_labels()):
        assert torch.equal(control.inputs[~labels], prompts.inputs[~labels])
        assert torch.equal(control.targets[:, -1], prompts.targets[:, -1])
        assert (control.inputs != prompts.inputs).any() and control.describe()["asked"] == prompts.describe()[
            "asked"
        ]
    if task.pattern.is_stream:
        assert torch.equal(prompts.shuffled().inputs.sort().values, prompts.inputs.sort().values)
        assert torch.equal(prompts.first(2).inputs, prompts.inputs[:, -prompts.first(2).inputs.shape[1] :])
    assert torch.equal(prompts.zero_shot().inputs.flatten(), prompts.inputs[query])
    assert torch.equal(prompts[[5, 3]].shuffled().queries, prompts.queries[[5, 3]])


@pytest.mark.parametrize("task", TASKS, ids=lambda task: task.kind)
def test_distances_and_errors_are_those_of_plain_passes(task, monkeypatch):
    monkeypatch.setattr("interp_icl.methods.scoring.rules._NUMBERS_AT_ONCE", 400)
    model = model_for(task)
    prompts = task.prompts(model, 6, 4)
    distances, errors = icl.rule_distances(model, prompts), icl.error_curves(model, prompts)
    for shots in range(5):
        asked = prompts.asking(shots) if shots < 4 else prompts
        logprobs = model(asked.inputs)[:, -1].detach().double().log_softmax(1)
        for name, shares in task.rules(asked.origin.sequences, asked.last[:1]).items():
            expected = torch.nn.functional.kl_div(logprobs, shares[:, 0], reduction="none").sum(1)
            tiny.close(distances[name][shots], expected)
        picked = logprobs[range(6), asked.targets[:, -1]]
        if task.kind == "markov":
            rows = asked.origin.sequences.parameters["transitions"][range(6), asked.inputs[:, -1]]
            tiny.close(errors.values[0, shots], (rows * (rows.log() - logprobs)).sum(1))
        elif task.kind != "hidden-markov":
            tiny.close(errors.values[0, shots], -picked if task.kind == "sampled" else 1 - picked.exp())


@pytest.mark.parametrize(
    ("job", "message"),
    [
        (lambda: TASKS[0].prompts(icl.small_model(3)), "with a vocabulary"),
        (lambda: TASKS[0].prompts(tiny.model("llama")), "with a vocabulary"),
        (lambda: TASKS[1].prompts(model_for(TASKS[0])), "has 4 tokens, and the model has 3"),
        (lambda: icl.RegressionTask().prompts(model_for(TASKS[0])), "reads vectors"),
        (lambda: icl.evaluate(icl.small_model(3), TASKS[0].prompts(model_for(TASKS[0]))), "reads vectors"),
        (lambda: icl.rule_distances(tiny.model("llama"), tiny.prompts(tiny.model("llama"))), "token task"),
        (lambda: icl.SampledSequences(counting_up, 4).sample(8, 8), "outside 0..3"),
        (lambda: icl.SampledSequences(lambda *_: [[0.5]], 4).sample(8, 8), r"shape \(8, 10\)"),
        (lambda: icl.TrainConfig(task={"kind": "markof"}), "Unknown kind of task"),
        (lambda: icl.TrainConfig.preset("markov", task={"state": 4}), "Did you mean 'states'"),
        (lambda: icl.TrainConfig.preset("markov", queries=2), "for regression"),
        (lambda: icl.TrainConfig.preset("markov", model={"positions": 64}), "context holds 64"),
        (lambda: icl.TrainConfig.preset("markov", model={"head_width": 5}), "even head width"),
    ],
)
def test_bad_input_is_named(job, message):
    with pytest.raises(ValueError, match=message):
        job()
