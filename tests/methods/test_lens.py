"""The logit lens, against cached states and the model's own last modules."""

import pytest
import tiny
import torch

import interp_icl as icl
from interp_icl.engine import lens


@torch.no_grad()
def plain_logprobs(model, prompts, index):
    """[state, pos, token]. Each state is put in place of the last layer's output."""
    depth = len(model.blocks)
    names = ["blocks.0.hook_in", *(f"blocks.{layer}.hook_out" for layer in range(depth))]
    inputs = prompts.inputs[index : index + 1, : prompts.lengths[index]]
    states = [tiny.cached(model, prompts, index, name)[None] for name in names]
    runs = [model.run_with_hooks(inputs, fwd_hooks=[(names[-1], lambda _, hook, s=s: s)]) for s in states]
    return torch.cat(runs).log_softmax(-1)


@pytest.mark.parametrize("name", [*tiny.CONFIGS, *tiny.UNUSUAL])
def test_the_whole_answer_and_the_top_tokens(name):
    model = tiny.model(name)
    prompts = tiny.prompts(model, n=3)
    found = icl.logit_lens(model, prompts, metric="logprob", top=3)
    assert found.values.shape == (len(model.blocks) + 1, 3)
    tiny.close(found.values[-1], icl.evaluate(model, prompts).values, 1e-3)
    for index, length in enumerate(prompts.lengths.tolist()):
        logprobs = plain_logprobs(model, prompts, index)
        picked = logprobs[:, range(length), prompts.targets[index, :length]]
        tiny.close(found.values[:, index], picked[:, prompts.scored[index, :length]].sum(1), 1e-3)
        top = logprobs[:, prompts.last[index]].topk(3)
        tiny.close(found.probabilities[:, index], top.values.exp())
        names = [[model.tokenizer.decode([token]) for token in row] for row in top.indices.tolist()]
        assert found.top_tokens(index).to_numpy().tolist() == names


@pytest.mark.parametrize("memory_gb", [1, 1e-4])
def test_at_another_role(llama, memory_gb):
    prompts = tiny.prompts(llama, n=3, shared=True)
    answers, divergences = (
        icl.logit_lens(llama, prompts, positions="labels", metric=metric, memory_gb=memory_gb)
        for metric in ("logprob", "kl")
    )
    for index, length in enumerate(prompts.lengths.tolist()):
        logprobs = plain_logprobs(llama, prompts, index)[:, prompts.select("labels")[index, :length]]
        tokens = prompts.targets[index][prompts.scored[index]].tolist()
        first = next(token for token in tokens if llama.tokenizer.decode([token]).strip())
        tiny.close(answers.values[:, index], logprobs[..., first].mean(1), 1e-3)
        tiny.close(
            divergences.values[:, index], (logprobs[-1].exp() * (logprobs[-1] - logprobs)).sum(2).mean(1)
        )
        tiny.close(answers.probabilities[:, index, 0], logprobs[:, -1].amax(1).exp())


@pytest.mark.parametrize("metric", ["logit_diff", "calibrated_accuracy", "accuracy"])
def test_labels_of_several_tokens_under_an_edit(llama, metric):
    words = [word for word, _ in icl.TextTask.builtin("antonym").pairs[:12]]
    prompts = icl.TextTask(list(zip(words, ["New York", "New Delhi"] * 6, strict=True))).prompts(llama, 6, 2)
    with icl.editing(llama, icl.Edit("mlp_out", 1, positions="last")):
        found = icl.logit_lens(llama, prompts, metric=metric)
        tiny.close(found.values[-1], icl.evaluate(llama, prompts, metric=metric).values, 1e-3)


def test_the_control_has_random_labels(llama):
    prompts = tiny.prompts(llama)
    expected = icl.logit_lens(llama, prompts.random_labels(2), top=0).values
    tiny.close(icl.logit_lens(llama, prompts, seed=2).control, expected)


@pytest.mark.parametrize("classes", [0, 2])
def test_small_models(classes):
    model = icl.small_model(3, classes=classes)
    prompts = icl.RegressionTask("concepts" if classes else "linear", dim=3, pool=4).prompts(model, 8, 4)
    found = icl.logit_lens(model, prompts)
    assert len(found.tokens) == classes and found.plot().axes
    for state, layer in enumerate(range(len(model.blocks)), 1):
        later = range(layer + 1, len(model.blocks))
        silenced = [icl.Edit(site, other) for other in later for site in ("attn_out", "mlp_out")]
        with icl.editing(model, *silenced):
            tiny.close(found.values[state], icl.evaluate(model, prompts).values)


def test_logits_are_made_a_few_rows_at_a_time(llama, monkeypatch):
    rows, unembed = [], lens.unembed
    monkeypatch.setattr(lens, "unembed", lambda m, x: rows.append(x[..., 0].numel()) or unembed(m, x))
    icl.logit_lens(llama, tiny.prompts(llama, n=8), positions="all", memory_gb=4e-4)
    assert max(rows) <= 4e5 / 2 / (16 * llama.cfg.d_vocab) < sum(rows) / 20


def test_a_model_that_does_more_after_its_last_layer_is_refused(llama):
    with llama.hooks([("unembed.hook_out", lambda logits, hook: logits.flip(-1))]):  # noqa: SIM117
        with pytest.raises(ValueError, match="cannot be trusted"):
            icl.logit_lens(llama, tiny.prompts(llama))
