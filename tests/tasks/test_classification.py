"""Balanced demonstrations, sets of them, and other labels."""

from collections import Counter

import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

import interp_icl as icl

TOPIC = icl.TextTask.builtin("topic")
SKEWED = icl.TextTask([(f"word {index}", "rare" if index % 6 == 0 else "common") for index in range(60)])


def labels_of(item):
    return [label for _, label in item.demonstrations]


@given(shots=st.integers(1, 7), seed=st.integers(0, 99), shared=st.booleans())
def test_every_start_of_a_balanced_prompt_is_as_even_as_it_can_be(shots, seed, shared):
    for item in SKEWED.prompts(tiny.model("llama"), 6, shots, seed, balanced=True, shared=shared).items:
        assert item.query not in dict(item.demonstrations) and len(set(item.demonstrations)) == shots
        for count in range(1, shots + 1):
            assert abs(2 * labels_of(item)[:count].count("rare") - count) <= 1


def test_balanced_prompts_have_no_fixed_order_of_labels(llama):
    firsts = Counter(labels_of(item)[0] for item in SKEWED.prompts(llama, 200, 2, balanced=True).items)
    assert 70 < firsts["rare"] < 130


def test_sets_ask_the_same_queries_and_never_show_them(llama):
    prompts = TOPIC.prompts(llama, 10, 3, sets=4)
    shown = {item.demonstrations for item in prompts.items}
    asked = Counter(item.query for item in prompts.items)
    assert len(shown) == 4 and set(asked.values()) == {4} and len(asked) == 10
    assert not {text for pairs in shown for text, _ in pairs} & set(asked)
    assert "conditional on the 4 sets" in repr(icl.evaluate(llama, prompts))


def test_relabelling():
    numbered = icl.TextTask([("a", "0"), ("b", "1"), ("c", "1")])
    assert numbered.relabelled({0: "no", 1: "yes"}).pairs == [("a", "no"), ("b", "yes"), ("c", "yes")]
    assert numbered.relabelled("flipped").pairs == [("a", "1"), ("b", "0"), ("c", "0")]
    symbols = TOPIC.relabelled("symbols")
    assert len(set(zip(dict(TOPIC.pairs).values(), dict(symbols.pairs).values(), strict=True))) == 4
    assert len(symbols.labels) == 4 and not any(label.isalnum() for label in symbols.labels)


@given(shots=st.integers(1, 8), seed=st.integers(0, 99))
def test_a_larger_share_of_wrong_labels_adds_to_a_smaller_one(shots, seed):
    prompts = SKEWED.prompts(tiny.model("llama"), 3, shots, seed)
    before = [set()] * 3
    for count in range(shots + 1):
        changed = prompts.partly_wrong(count / shots, seed)
        wrong = [
            set(item.demonstrations) - set(right.demonstrations)
            for item, right in zip(changed.items, prompts.items, strict=True)
        ]
        assert all(len(now) == count and earlier <= now for earlier, now in zip(before, wrong, strict=True))
        assert [item[1:] for item in changed.items] == [item[1:] for item in prompts.items]
        before = wrong


def test_symbols_keep_the_mapping_and_change_between_prompts(llama):
    prompts = SKEWED.prompts(llama, 20, 4, balanced=True)
    mappings = set()
    for old, new in zip(prompts.items, prompts.with_symbols().items, strict=True):
        mapping = frozenset(zip([*labels_of(old), old.answer], [*labels_of(new), new.answer], strict=True))
        assert len(mapping) == len(dict(mapping)) == len(set(dict(mapping).values())) == 2
        mappings.add(mapping)
    assert len(mappings) == 2


@pytest.mark.parametrize(
    ("job", "message"),
    [
        (lambda _: TOPIC.relabelled({"sport": "a"}), "Every label needs a new name"),
        (lambda _: TOPIC.relabelled({"Sport": "a"}), "no label 'Sport'"),
        (lambda _: TOPIC.relabelled("numbers"), "flipped, symbols"),
        (lambda _: SKEWED.relabelled({"rare": "a", "common": "a"}), "only one label"),
        (lambda model: tiny.prompts(model, balanced=True), "labels that repeat"),
        (lambda model: SKEWED.prompts(model, 4, 24, balanced=True), "with the label 'rare'"),
        (lambda model: tiny.prompts(model).with_symbols(), "many different answers"),
        (lambda model: tiny.prompts(model).partly_wrong(1.5), "from 0 to 1"),
        (lambda model: TOPIC.prompts(model, 150, 4, sets=8), "Too few pairs"),
    ],
)
def test_bad_input_is_named(llama, job, message):
    with pytest.raises(ValueError, match=message):
        job(llama)
