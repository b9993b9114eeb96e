"""The fast path against one plain pass per head."""

from dataclasses import replace

import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import close

import interp_icl as icl
from interp_icl.engine.metrics import LOGPROB
from interp_icl.engine.runner import Engine


@pytest.mark.parametrize(
    ("positions", "shared"),
    [("all", False), ("all", True), ("last", False), ("query", True), ("inputs", False), ("labels", True)],
)
def test_fast_path_equals_a_plain_loop(any_model, positions, shared):
    prompts = tiny.prompts(any_model, shared=shared)
    assert prompts.lengths.min() > 12 and prompts.scored.sum(1).max() > 1
    effects = icl.ablate_heads(any_model, prompts, positions=positions, method="zero")
    expected = tiny.plain_effects(any_model, prompts, tiny.all_heads(any_model), prompts.select(positions))
    assert effects.settings["path"] == "fast" and expected.abs().max() > 0.01
    close(effects.values.flatten(0, 1), expected)
    close(effects.baseline, tiny.plain_logprob(any_model, prompts))


@pytest.mark.pretrained
@pytest.mark.parametrize(
    ("name", "tolerance"),
    [("openai-community/gpt2", 1e-3), ("HuggingFaceTB/SmolLM2-135M", 1e-3), ("EleutherAI/pythia-160m", 5e-3)],
)
def test_pretrained_models(name, tolerance):
    model = icl.load_model(name)
    heads, task = tiny.all_heads(model)[::23], icl.TextTask.builtin("country-capital")
    for positions, shared in [("last", False), ("query", True), ("all", False)]:
        prompts = task.prompts(model, n=2, shots=4, shared=shared)
        effects = icl.ablate_heads(
            model, prompts, method="zero", positions=positions, heads=None if positions == "last" else heads
        )
        assert effects.settings["path"] == "fast"
        expected = tiny.plain_effects(model, prompts, heads, prompts.select(positions))
        close(torch.stack([effects.values[head] for head in heads]), expected, tolerance)
    awkward = icl.text_prompts(
        model, [([("ice cream", "dessert"), ("a", "a")], "café", "咖啡")], template="{x} {y}\n"
    )
    assert model.tokenizer.decode(awkward.targets[awkward.scored]).strip() == "咖啡"
    assert model.tokenizer.decode(awkward.inputs[awkward.select("labels")]) == " dessert a"
    assert (awkward.inputs == model.tokenizer.bos_token_id).sum() == 1


@pytest.mark.parametrize("name", tiny.UNUSUAL)
def test_other_architectures_run_the_plain_way_and_say_so(name):
    model = tiny.model(name)
    icl.evaluate(model, icl.token_prompts(model, [[5, 6, 7]], [[False, False, True]]))  # inside any window
    prompts = tiny.prompts(model)
    effects = icl.ablate_heads(model, prompts, positions="last", method="zero")
    assert effects.settings["path"].startswith("plain, because the fast path")
    close(
        effects.values.flatten(0, 1),
        tiny.plain_effects(model, prompts, tiny.all_heads(model), prompts.select("last")),
    )


@given(
    seed=st.integers(0, 999),
    shots=st.integers(0, 3),
    shared=st.booleans(),
    batch_size=st.sampled_from([None, 1, 2, 5]),
    memory_gb=st.sampled_from([1e-5, 1e-3, 1.0]),
    fast=st.booleans(),
    method=st.sampled_from(["zero", "mean", "resample"]),
)
def test_batching_changes_nothing(seed, shots, shared, batch_size, memory_gb, fast, method):
    model = tiny.model("gemma3")
    prompts = tiny.prompts(model, n=5, shots=shots, seed=seed, shared=shared)
    reference = None if method == "zero" else tiny.prompts(model, n=3, seed=1)
    same = {"method": method, "reference": reference, "heads": [(0, 1), (1, 3), (2, 0)]}
    found = icl.ablate_heads(model, prompts, batch_size=batch_size, memory_gb=memory_gb, fast=fast, **same)
    close(found.values, icl.ablate_heads(model, prompts, **same).values)
    close(found.baseline[:1], icl.evaluate(model, prompts[0]).values)


def test_knockout_keeps_the_sliding_window():
    model = tiny.model("gemma2")
    prompts = tiny.prompts(model)
    query, keys = prompts.select("all"), prompts.select("labels")

    def hooks(index):
        def hook(scores, hook):
            n = scores.shape[-1]
            return scores.masked_fill(query[index, :n, None] & keys[index, :n], -torch.inf)

        return [("blocks.0.attn.hook_attn_scores", hook)]

    with icl.editing(model, icl.Edit("scores", 0, keys="labels", value=-torch.inf)):
        found = icl.evaluate(model, prompts).values
    close(found, tiny.plain_logprob(model, prompts, hooks))
    assert (found - tiny.plain_logprob(model, prompts)).abs().max() > 0.01


def both_ways(prompts):
    """Demonstrations see each other in both directions, and positions restart in each."""
    context = prompts.real & ~prompts.select("query")
    return replace(prompts, mask=prompts.visible() | context[:, None, :], positions=prompts.positions % 7)


def apart(prompts):
    """No demonstration sees another."""
    other = (prompts.demos[:, :, None] != prompts.demos[:, None]) & (prompts.demos[:, :, None] >= 0)
    return replace(prompts, mask=prompts.visible() & ~(other & (prompts.demos[:, None] >= 0)))


@pytest.mark.parametrize("scheme", [both_ways, apart])
@pytest.mark.parametrize("shared", [False, True])
def test_shortcuts_respect_the_mask(any_model, scheme, shared):
    prompts = tiny.prompts(any_model, shared=shared)
    fast, plain = (
        icl.ablate_heads(any_model, prompts, positions="labels", scheme=scheme, fast=fast)
        for fast in (True, False)
    )
    assert fast.settings["path"] == "fast" and fast.settings["prompts"]["scheme"] == scheme.__name__
    close(fast.values, plain.values)
    assert (fast.baseline - icl.evaluate(any_model, prompts).values).abs().max() > 1e-3


def test_a_mask_reaches_the_model_as_given(llama):
    prompt = both_ways(tiny.prompts(llama, n=1))
    mask = torch.zeros(prompt.mask.shape).masked_fill(~prompt.mask, -torch.inf)[None]
    logits = tiny.hf_model("llama")(prompt.inputs, attention_mask=mask, position_ids=prompt.positions).logits
    expected = logits.log_softmax(-1).gather(2, prompt.targets[..., None])[prompt.scored].sum()
    close(icl.evaluate(llama, prompt).values[0], expected.detach())


@pytest.mark.parametrize(
    ("dtype", "result", "tolerance"), [("float64", torch.float64, 1e-5), ("bfloat16", torch.float32, 0.5)]
)
def test_other_dtypes(llama, dtype, result, tolerance):
    model = icl.load_model(tiny.hf_model("llama"), tokenizer=tiny.tokenizer(), dtype=dtype)
    prompts = tiny.prompts(model)
    effects = icl.ablate_heads(model, prompts, method="mean")
    assert effects.values.dtype == result and effects.settings["path"] == "fast"
    close(effects.values, icl.ablate_heads(llama, prompts, method="mean").values, tolerance)


def test_variants_that_touch_different_tokens_share_one_sweep(any_model):
    prompts = tiny.prompts(any_model, shared=True)
    places = ["last", prompts.demos == 1, "labels", "last", prompts.demos == 0, "labels"]
    masks = [prompts.select(where) for where in places]
    variants = [[icl.Edit("z", 2 - i % 3, [1], where)] for i, where in enumerate(places)]
    expected = [
        tiny.plain_effects(any_model, prompts, [(2 - i % 3, 1)], mask) for i, mask in enumerate(masks)
    ]
    found = Engine(any_model).sweep(prompts, variants, LOGPROB)
    close(found[1:] - found[0], torch.cat(expected))


@pytest.mark.parametrize("scheme", ["causal", "prefix"])
def test_patterns_from_the_fast_path_are_the_models_own(any_model, scheme):
    prompts = tiny.prompts(any_model, shared=True).under(scheme)
    fast, plain = (icl.score_heads(any_model, prompts, fast=fast) for fast in (True, False))
    assert fast.settings["path"] == "fast"
    close(fast.values, plain.values, 1e-5)


@pytest.mark.parametrize("shared", [False, True])
def test_generation_with_a_cache_equals_a_pass_for_each_token(any_model, shared):
    prompts = tiny.prompts(any_model, shots=3, shared=shared)
    for index, text in enumerate(icl.generate(any_model, prompts, 5)):
        tokens = prompts.inputs[index : index + 1, : prompts.last[index] + 1]
        for _ in range(5):
            tokens = torch.cat([tokens, any_model(tokens)[:, -1:].argmax(2)], 1)
        assert text == any_model.tokenizer.decode(tokens[0, -5:]).split("<|end|>")[0]
    edits = (
        icl.Edit("z", 0, [1], "query"),
        icl.Edit("scores", 1, positions="last", keys="labels", value=-torch.inf),
    )
    for scheme in ("causal", "invicl"):
        with icl.editing(any_model, *edits[: 2 - ("GPTJ" in any_model.cfg.architecture)]):
            fast, plain = (icl.generate(any_model, prompts.under(scheme), 4, fast=f) for f in (True, False))
        assert fast == plain


@pytest.mark.parametrize("scheme", ["causal", "invicl"])
def test_generation_can_be_the_first_call_on_a_model(scheme):
    model = icl.load_model(tiny.hf_model("llama"), tokenizer=tiny.tokenizer())
    prompts = tiny.prompts(model, shots=4).under(scheme)
    assert icl.generate(model, prompts, 2) == icl.generate(model, prompts, 2, fast=False)
