"""Versions of a prompt that run as one tree give what they give apart."""

import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st

import interp_icl as icl
from interp_icl.engine.metrics import LOGIT_DIFF, LOGPROB, correctness
from interp_icl.engine.runner import Engine
from interp_icl.prompts.trees import joined

CITIES = icl.TextTask(
    [
        (word, ["New York", "New Delhi", "no", "New"][index % 4])
        for index, (word, _) in enumerate(icl.TextTask.builtin("antonym").pairs[:24])
    ]
)


def test_branches_score_as_they_do_alone(any_model):
    prompts = tiny.prompts(any_model, shots=3)
    versions = [prompts.first(count) for count in range(4)]
    tree = joined(versions[::-1], same_roles=False)
    assert tree.prompts.lengths.sum() < 0.7 * sum(version.lengths.sum() for version in versions)
    expected = torch.stack([tiny.plain_logprob(any_model, version) for version in versions])
    tiny.close(Engine(any_model).score_versions(versions, LOGPROB), expected, 1e-3)


@pytest.mark.parametrize("classes", [0, 2])
def test_each_version_gets_its_own_score(classes):
    model = icl.small_model(3, classes=classes, positions=16)
    prompts = icl.RegressionTask("concepts", dim=3, pool=4).prompts(model, 32, 4)
    versions = [prompts.first(count) for count in (0, 2, 4)]
    expected = [icl.evaluate(model, own, metric="accuracy" if classes else None).values for own in versions]
    tiny.close(Engine(model).score_versions(versions, correctness(prompts)), torch.stack(expected))


def test_a_model_that_ignores_masks_runs_each_version_alone():
    model = tiny.model("bloom")
    versions = [tiny.prompts(model).first(count) for count in (1, 2)]
    expected = torch.stack([tiny.plain_logprob(model, version) for version in versions])
    tiny.close(Engine(model).score_versions(versions, LOGPROB), expected)


def test_labels_of_several_tokens_take_one_pass(llama):
    prompts = CITIES.prompts(llama, 4, 3)
    plan = LOGIT_DIFF.plan(prompts)
    [tree] = Engine(llama).merged(plan, prompts, [icl.Edit("z", 1, positions="last")])
    assert len(plan.passes) == 4 and (tree.prompts.lengths <= prompts.lengths + 6).all()


@given(
    name=st.sampled_from(["gpt2", "llama", "gemma2"]),
    metric=st.sampled_from(["logit_diff", "calibrated_accuracy", "label_accuracy"]),
    positions=st.sampled_from(["all", "last", "labels", "query", "inputs.last", "answer", "before_labels"]),
    shared=st.booleans(),
    seed=st.integers(0, 99),
)
def test_edits_mean_the_same_in_a_tree(name, metric, positions, shared, seed):
    model = tiny.model(name)
    prompts = CITIES.prompts(model, 6, 3, seed, shared=shared)
    positions = positions if positions != "answer" else "answer+last"
    other = prompts.random_labels(seed)
    variants = {
        "zero": icl.Edit("z", 1, [2], positions),
        "mean": icl.Edit("mlp_out", 0, positions=positions, value=icl.Mean(other)),
        "from": icl.Edit("resid_post", 0, positions=positions, value=icl.From(other)),
        "hide": icl.Edit("scores", 1, positions=positions, keys="inputs[0]", value=-torch.inf),
    }
    for edit in variants.values():
        fast, plain = (icl.sweep(model, prompts, {0: edit}, metric=metric, fast=way) for way in (True, False))
        tiny.close(fast.baseline, plain.baseline, 1e-3)
        tiny.close(fast.values, plain.values, 1e-3)
