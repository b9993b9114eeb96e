from itertools import permutations

import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st

import interp_icl as icl
from interp_icl.prompts.schemes import SCHEMES

PAIRS = [("hot", "cold"), ("extraordinary", "plain"), ("up", "New York")]
BLOCKS = [name for name in SCHEMES if name not in ("causal", "context")]
MASKS = {  # x1 y1 x2 y2 query; under invicl the examples come twice
    "bag": "10000 11000 00100 00110 11111",
    "prefix": "11110 11110 11110 11110 11111",
    "causal/symmetric": "10000 11000 11100 11110 11111",
    "invicl": "100000000 110000000 001000000 001100000 001110000 001111000 110000100 110000110 000011111",
}


def regression(shots=2, n=3, queries=1, **shape):
    model = icl.small_model(3, width=16, **{"layout": "separate", "positions": 32} | shape).to(torch.float64)
    return model, icl.RegressionTask(dim=3).prompts(model, n, shots, queries=queries)


def every_order(model, **options):
    return icl.text_prompts(model, [(order, "big", "small one") for order in permutations(PAIRS)], **options)


@pytest.mark.parametrize("name", MASKS)
def test_the_masks_and_positions_are_pinned(name):
    prompts = regression()[1].under(name)
    rows = lambda mask: " ".join("".join(str(int(seen)) for seen in row) for row in mask[0])  # noqa: E731
    assert rows(prompts.visible()) == MASKS[name]
    assert rows(prompts.visible(layer=0)) == MASKS["bag" if name == "prefix" else name]
    assert prompts.positions[0].tolist() == [0, 1] * (4 if name == "invicl" else 2) + [2]


def test_mask_and_positions_apart():
    prompts = regression()[1].under("invicl/sequential")
    assert prompts.positions[0].tolist() == list(range(9))
    assert torch.equal(prompts.visible(), prompts.under("invicl").visible())


@pytest.mark.parametrize("name", ["prefix", "bag", "invicl"])
def test_all_orders_of_unequal_demonstrations_agree(any_model, name):
    found = icl.evaluate(any_model, every_order(any_model), scheme=name)
    assert found.settings["path"] == "fast" and found.values.std() < 1e-4
    assert icl.evaluate(any_model, every_order(any_model)).values.std() > 1e-2


@given(
    st.sampled_from(BLOCKS),
    st.sampled_from(["llama", "gemma3"]),
    st.booleans(),
    st.sampled_from(["last", "labels"]),
)
def test_the_fast_path_stays_exact(name, kind, shared, positions):
    model = tiny.model(kind)
    prompts = tiny.prompts(model, shared=shared).under(name)
    options = {"positions": positions, "heads": [(0, 1), (1, 2)], "method": "resample"}
    fast = icl.ablate_heads(model, prompts, **options)
    assert fast.settings["path"] == "fast"
    tiny.close(fast.values, icl.ablate_heads(model, prompts, fast=False, batch_size=1, **options).values)


def test_prefix_shares_nothing_with_a_longer_context(llama):
    prompts = icl.text_prompts(llama, [(PAIRS[:k], "big", "small") for k in (2, 3)]).under("prefix")
    tiny.close(icl.evaluate(llama, prompts).values, icl.evaluate(llama, prompts, batch_size=1).values)


@torch.no_grad()
def test_invicl_equals_the_hugging_face_model_given_the_mask(llama):
    prompt = every_order(llama)[0].under("invicl")
    mask = torch.zeros(prompt.visible().shape).masked_fill(~prompt.visible(), -torch.inf)[None]
    logits = tiny.hf_model("llama")(prompt.inputs, attention_mask=mask, position_ids=prompt.positions).logits
    expected = logits[prompt.scored].log_softmax(1).gather(1, prompt.targets[prompt.scored][:, None]).sum()
    tiny.close(icl.evaluate(llama, prompt).values[0], expected)


@pytest.mark.parametrize("layout", ["separate", "paired"])
def test_the_three_properties(layout):
    found = icl.scheme_properties(*regression(5, layout=layout), ["causal", "prefix", "bag", "invicl"])
    change, leak, pairs = found.values
    assert change[1:].max() < 1e-10 < 1e-4 < change[0].min()
    assert leak[[0, 2, 3]].max() == 0 < leak[1].min()
    assert pairs.mean(1).tolist() == [0.5, 1, 0, 1]
    assert "invicl is invariant, is free of leaks, is interdependent." in found.verdict
    assert "causal is not invariant" in found.verdict


def test_the_properties_hold_for_text(llama):
    found = icl.scheme_properties(llama, tiny.prompts(llama, shots=3))
    assert "invicl is invariant, is free of leaks, is interdependent." in found.verdict
    assert "prefix is invariant, is not free of leaks" in found.verdict


def test_the_prefix_baseline_sees_which_label_is_whose():
    model, prompts = regression(5, scheme="prefix")
    assert (
        icl.evaluate(model, prompts).values - icl.evaluate(model, prompts.shuffled()).values
    ).abs().min() > 1e-7


@pytest.mark.parametrize("name", BLOCKS)
def test_several_queries_do_not_see_each_other_and_causal_undoes_a_scheme(name):
    model, prompts = regression(3, queries=2, scheme=name)
    singles = [
        icl.regression_prompts(model, prompts.xs[:, [0, 1, 2, i]], prompts.ys[:, [0, 1, 2, i]])
        for i in (3, 4)
    ]
    tiny.close(
        2 * icl.evaluate(model, prompts).values,
        sum(icl.evaluate(model, own).values for own in singles),
        1e-10,
    )
    plain, undone = regression(3, queries=2)[1], prompts.under("causal")
    assert all(torch.equal(getattr(plain, key), getattr(undone, key)) for key in ("inputs", "last", "mask"))


def test_a_demonstrations_tokens_do_not_depend_on_its_place(llama):
    spaced = every_order(llama, template="{x}:{y} ")
    assert icl.evaluate(llama, spaced, scheme="invicl").values.std() < 1e-4
    assert torch.equal(every_order(llama).under("bag").inputs, every_order(llama).inputs)
    merging = icl.text_prompts(
        llama, [([("ld", "co"), ("x", "q"), ("z", "co")], "ld", "b")], template="{x}:{y}"
    )
    with pytest.raises(ValueError, match="merge across demonstrations"):
        merging.under("bag")


@pytest.mark.parametrize(("name", "kind"), [("bloom", "BloomForCausalLM"), ("gptneo", "GPTNeoForCausalLM")])
def test_a_model_that_ignores_masks_is_refused_by_name(name, kind):
    model = tiny.model(name)
    with pytest.raises(ValueError, match=f"{kind} does not honour"):
        icl.evaluate(model, tiny.prompts(model), scheme="invicl", fast=False)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("fast", [True, False])
def test_half_precision(llama, dtype, fast):
    model = icl.load_model(tiny.hf_model("llama"), tokenizer=tiny.tokenizer(), dtype=dtype)
    prompts = tiny.prompts(llama, bos=False).under("invicl")
    tiny.close(icl.evaluate(model, prompts, fast=fast).values, icl.evaluate(llama, prompts).values, 0.5)


@pytest.mark.parametrize("name", ["prefix", "invicl"])
def test_probes_and_attention_views(llama, name):
    prompts = tiny.prompts(llama, n=30)
    assert icl.probe_layers(llama, prompts, positions="inputs", scheme=name).scores.isfinite().all()
    patterns = icl.attention_patterns(llama, prompts, [(0, 0), (1, 0)], scheme=name).patterns
    for layer in (0, 1):
        assert torch.equal(patterns[layer] > 0, prompts.under(name)[0].visible(layer=layer)[0])


def test_order_sensitivity_against_a_loop(llama):
    prompts = tiny.prompts(llama, shots=3)
    found = icl.order_sensitivity(llama, prompts, ["causal", "invicl"], orders=2)
    logits = [
        llama(own.inputs).log_softmax(2).detach() * own.scored[..., None]
        for own in (prompts, prompts.reordered(*prompts.other_orders(1)))
    ]
    tiny.close(found.values[1, 0], (logits[0] - logits[1]).abs().amax((1, 2)))
    tiny.close(found.values[0, 0], (logits[0].argmax(2) != logits[1].argmax(2)).any(1).float())
    assert found.values[:2, 1].max() < 1e-4


@pytest.mark.pretrained
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"])
def test_pretrained_models_are_invariant(name):
    model = icl.load_model(name)
    causal, invicl = (icl.evaluate(model, every_order(model), scheme=own).values for own in (None, "invicl"))
    assert invicl.max() - invicl.min() < 1e-3 < 0.05 < causal.max() - causal.min()


@pytest.mark.parametrize("name", ["prefix", "bag", "invicl"])
@pytest.mark.parametrize("shared", [False, True])
def test_long_prompts_attend_in_blocks_with_the_same_result(name, shared):
    model = icl.load_model(tiny.hf_model("llama", max_position_embeddings=1024), tokenizer=tiny.tokenizer())
    prompts = tiny.prompts(model, shots=25, shared=shared).under(name)
    assert prompts.lengths.max() > 256
    for positions in ("last", "labels"):
        options = {"positions": positions, "heads": [(0, 1), (1, 2)]}
        fast = icl.ablate_heads(model, prompts, **options)
        assert fast.settings["path"] == "fast"
        tiny.close(fast.values, icl.ablate_heads(model, prompts, fast=False, **options).values)


def test_a_reference_follows_the_prompts_scheme_and_copies_have_their_own_means(llama):
    prompts = tiny.prompts(llama, n=1, shots=2)
    assert (
        icl.ablate_heads(llama, prompts.under("invicl"), method="resample", reference=prompts)
        .values.abs()
        .max()
        < 1e-4
    )
    model, one = regression(2, n=1, scheme="invicl")
    twice = icl.regression_prompts(model, one.xs[:, [0, 0, 2]], one.ys[:, [0, 0, 2]])
    assert icl.ablate_heads(model, twice, method="mean", reference=twice).values.abs().max() < 1e-10


def test_probes_do_not_pass_off_one_scheme_as_another():
    model, prompts = regression(4, n=60)
    probes = icl.probe_layers(model, prompts, scheme="invicl")
    with pytest.raises(ValueError, match="fitted under invicl"):
        icl.apply_probes(probes, model, prompts)
    with pytest.raises(ValueError, match="computed from the earlier examples"):
        icl.probe_layers(model, prompts, icl.learner("averaging"), positions="inputs", scheme="invicl")


def test_orders_are_distinct_and_half_precision_gets_no_verdict():
    model, prompts = regression(3)
    assert sorted(prompts.other_orders(9)) == [list(order) for order in permutations(range(3))][1:]
    assert "no verdict" in icl.scheme_properties(model.to(torch.bfloat16), prompts, "causal").verdict


def test_a_labels_effect_follows_it_only_under_an_invariant_scheme(llama):
    prompts = tiny.prompts(llama, shots=3)
    given, turned = (
        icl.position_effects(llama, own).values for own in (prompts, prompts.reordered([2, 1, 0]))
    )
    tiny.close(given[1:], turned[1:].flip(1))
    assert (given[0] - turned[0].flip(0)).abs().max() > 0.01
