import random
from collections import Counter

import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st

import interp_icl as icl
from interp_icl.prompts import corruption


def labels(prompts):
    return [[label for _, label in item.demonstrations] for item in prompts.origin.items]


@given(st.lists(st.integers(0, 3), min_size=2, max_size=12), st.integers(0, 99))
def test_no_label_stays_right_and_as_few_as_possible_are_new(right, seed):
    rng = random.Random(seed)
    wrong = corruption.corrupted(corruption.SHUFFLED, right, rng, corruption.drawing(range(4), rng))
    assert all(new != old for new, old in zip(wrong, right, strict=True))
    unmatched = max(0, 2 * max(Counter(right).values()) - len(right))
    assert (Counter(wrong) - Counter(right)).total() == unmatched


@pytest.mark.parametrize("name", ["parity", "antonym", "first-letter"])
@pytest.mark.parametrize("shots", [2, 3, 6])
def test_a_shuffle_corrupts_and_its_control_is_another_prompt(llama, name, shots):
    prompts = icl.TextTask.builtin(name).prompts(llama, 40, shots)
    shuffled, again = prompts.shuffled(), prompts.corrupted(corruption.RESHUFFLED, 0)
    for item, right, wrong, other in zip(
        prompts.origin.items, *map(labels, (prompts, shuffled, again)), strict=True
    ):
        assert all(new != old for new, old in zip(wrong, right, strict=True))
        assert sorted(other) == sorted(right) if name == "parity" else other not in (right, wrong)
        assert name != "antonym" or item.answer in right or item.answer not in other
    assert shuffled.settings["labels_right"] == 0
    assert (0.4 < again.settings["labels_right"] < 0.9) == (name == "parity")


def test_wrong_labels_are_those_of_the_prompts_own_task(llama):
    other = icl.TextTask([(str(number), "yes" if number < 9 else "no") for number in range(20)])
    mixed = icl.mixed_prompts([task.prompts(llama, 8, 2) for task in (icl.TextTask.builtin("parity"), other)])
    found = labels(mixed.shuffled())
    assert set().union(*found[:8]) == {"odd", "even"} and set().union(*found[8:]) == {"yes", "no"}
    constant = icl.TextTask([(x, "yes") for x, _ in other.pairs]).prompts(llama, 2, 3)
    assert "yes" not in set().union(*labels(constant.shuffled()))


@pytest.mark.parametrize("classes", [0, 2])
@pytest.mark.parametrize("shots", [2, 5])
def test_small_models_get_wrong_labels_too(classes, shots):
    task = icl.RegressionTask("concepts" if classes else "linear", 3, pool=4)
    prompts = task.prompts(icl.small_model(3, classes=classes), 30, shots)
    shuffled, again = prompts.shuffled(), prompts.corrupted(corruption.RESHUFFLED, 0)
    assert (shuffled.ys != prompts.ys)[:, :shots].all() and shuffled.settings["labels_right"] == 0
    if classes:
        assert torch.equal(again.ys.sum(1), prompts.ys.sum(1)) and (again.ys != prompts.ys).any()
    else:
        assert (again.ys != shuffled.ys).any(1).all() and (again.ys != prompts.ys).any(1).all()
    assert torch.equal(shuffled.targets[shuffled.scored], prompts.targets[prompts.scored])
    unrelated = prompts.random_labels()
    stayed = (unrelated.ys == prompts.ys)[:, :shots].double().mean()
    assert unrelated.settings["labels_right"] == pytest.approx(stayed)


@pytest.mark.parametrize("analysis", [icl.patch_heads, icl.patch_layers])
def test_patching_at_two_shots_has_a_control_and_says_how_wrong_the_labels_are(llama, analysis):
    result = analysis(llama, tiny.prompts(llama, shots=2))
    assert result.control.abs().amax((0, 1, 2)).min() > 1e-3 and "0% stayed right" in repr(result)


@pytest.mark.parametrize("shared", [False, True])
def test_letter_case_does_not_hide_a_give_away(llama, shared):
    pairs = [
        (case(x), case(y)) for x, y in icl.TextTask.builtin("antonym").pairs[:5] for case in (str, str.title)
    ]
    prompts = icl.TextTask([*pairs, *((y.upper(), x) for x, y in pairs)]).prompts(
        llama, None, 3, shared=shared
    )
    for shown, query, answer in prompts.origin.items:
        assert not any(
            x.lower() == query.lower() or (y + x).lower() == (query + answer).lower() for x, y in shown
        )
    first, second = ({item.query.lower() for item in half.origin.items} for half in prompts.halves())
    assert not first & second
