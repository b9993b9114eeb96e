import random

import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st

import interp_icl as icl
from interp_icl.tasks.builtin import BUILTIN_TASKS


@pytest.mark.parametrize("name", BUILTIN_TASKS)
def test_builtin_tasks(name):
    task = icl.TextTask.builtin(name)
    assert len(dict(task.pairs)) == len(task.pairs) >= 150
    is_computed = name in ("capitalize", "first-letter", "next-number", "parity")
    assert ("model-labelled" in task.source) != is_computed


@given(st.integers(0, 999), st.booleans())
def test_no_demonstration_gives_the_query_away(seed, shared):
    pairs = [
        ("hot", "cold"),
        ("cold", "hot"),
        ("hot", "icy"),
        ("hot", "cold"),
        *[(x, x * 2) for x in "abcde"],
    ]
    prompts = icl.TextTask(pairs).prompts(tiny.model("llama"), shots=3, seed=seed, shared=shared)
    for demonstrations, query, answer in prompts.origin.items:
        assert len(set(demonstrations)) == 3
        assert query not in dict(demonstrations) and (answer, query) not in demonstrations
    assert (len({item.demonstrations for item in prompts.origin.items}) == 1) == shared


def test_draws_depend_on_the_seed_alone(llama):
    before = random.getstate()
    first, again, other = (tiny.prompts(llama, n=171, seed=seed) for seed in (1, 1, 2))
    assert (
        torch.equal(first.inputs, again.inputs) and first.describe()["digest"] != other.describe()["digest"]
    )
    assert len(first.queries.unique()) == 171 and random.getstate() == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shots": 3}, "take 4 distinct pairs.* has 3"),
        ({"shots": 1, "n": 3, "shared": True}, "gives 2 different prompts"),
        ({"shots": -1}, "at least 0"),
        ({"shots": 1, "n": 10**9}, "between 1 and 100,000"),
    ],
)
def test_too_few_pairs_and_bad_counts(llama, options, message):
    with pytest.raises(ValueError, match=message):
        icl.TextTask([("a", "b"), ("c", "d"), ("e", "f")]).prompts(llama, **options)
