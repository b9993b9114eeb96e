import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import close
from transformer_lens import patching

import interp_icl as icl

TASK = icl.RegressionTask(dim=3)
shapes = st.fixed_dictionaries(
    {
        "attention": st.sampled_from(["softmax", "linear", "relu"]),
        "mlp": st.sampled_from([0, 2]),
        "norm": st.booleans(),
        "heads": st.sampled_from([2, (4, 1, 2)]),
        "layout": st.sampled_from(["separate", "paired", "merged"]),
        "scheme": st.sampled_from(["causal", "context"]),
        "positions": st.sampled_from([0, 16]),
    }
).filter(lambda shape: shape["positions"] or (shape["layout"], shape["scheme"]) != ("separate", "context"))


@torch.no_grad()
def run(model, prompts, hooks=()):
    mask = None if prompts.mask is None else prompts.mask[:, None]
    return model.run_with_hooks(
        prompts.inputs, attention_mask=mask, position_ids=prompts.positions, fwd_hooks=list(hooks)
    )


def error(model, prompts, hooks=()):
    return (
        (run(model, prompts, hooks)[..., 0] - prompts.targets)[prompts.scored]
        .square()
        .view(len(prompts), -1)
        .mean(1)
    )


@given(shapes, st.sampled_from([1, 3]), st.sampled_from(["all", "last", "labels"]))
def test_head_ablation_equals_plain_hooks(shape, queries, positions):
    model = icl.small_model(3, width=16, **shape)
    prompts = TASK.prompts(model, n=4, shots=3, queries=queries)
    effects, where = (
        icl.ablate_heads(model, prompts, positions=positions, method="zero"),
        prompts.select(positions),
    )
    assert effects.settings["path"] == "fast" and effects.values.nan_to_num().abs().max() > 1e-3
    for layer, (count, _) in enumerate(model.original_model.shape.head_shapes()):
        assert effects.values[layer, count:].isnan().all() and model.blocks[layer].attn.W_O.shape[0] == count
        for head in range(count):

            def zero(z, hook, head=head):
                z[:, :, head][where] = 0

            expected = error(model, prompts, [(f"blocks.{layer}.attn.hook_z", zero)]) - error(model, prompts)
            close(effects.values[layer, head], expected)


@given(shapes, st.integers(0, 4))
def test_fused_and_hooked_attention_agree(shape, shots):
    model, seen = icl.small_model(3, width=16, **shape), []
    prompts = TASK.prompts(model, n=4, shots=shots, queries=2)
    hooks = [(f"blocks.{layer}.attn.hook_pattern", lambda x, hook: seen.append(x)) for layer in range(3)]
    close(run(model, prompts, hooks), run(model, prompts), 1e-5)
    assert len(seen) == 3 and not (seen[0] * ~prompts.visible()[:, None]).any()


@given(shapes, st.integers(0, 4))
def test_no_label_reaches_its_own_prediction(shape, point):
    model, examples = icl.small_model(3, width=16, **shape), TASK.sample(2, 6)

    def predictions(ys):
        parts = icl.regression_prompts(model, examples.xs, ys).growing(range(6))
        return torch.cat([run(model, part)[part.scored].view(2, -1) for part in parts], 1)

    before, after = predictions(examples.ys), predictions(examples.ys + 5 * (torch.arange(6) == point))
    assert torch.equal(before[:, : point + 1], after[:, : point + 1])
    assert (before != after)[:, point + 1].all()


@given(shapes)
def test_many_queries_answer_as_each_would_alone(shape):
    model, examples = icl.small_model(3, width=16, **shape), TASK.sample(2, 7)
    together = icl.regression_prompts(model, examples.xs, examples.ys, queries=3)
    alone = [
        icl.regression_prompts(model, examples.xs[:, [0, 1, 2, 3, q]], examples.ys[:, [0, 1, 2, 3, q]])
        for q in (4, 5, 6)
    ]
    expected = torch.stack([icl.evaluate(model, prompts).values for prompts in alone]).mean(0)
    close(icl.evaluate(model, together, scheme=shape["scheme"]).values, expected)


@pytest.mark.parametrize("kind", ["softmax", "linear", "relu"])
def test_attention_is_its_formula(kind):
    model = icl.small_model(3, width=16, heads=2, attention=kind)
    cache = model.run_with_cache(TASK.prompts(model, n=1, shots=3).inputs)[1]
    q, k, v, z = (cache[name, 1][0, :, 1] for name in "qkvz")
    scores = k[:5] @ q[4] / 8**0.5
    close(
        z[4],
        {"softmax": scores.softmax(0), "linear": scores / 5, "relu": scores.relu() / 5}[kind] @ v[:5],
        1e-5,
    )


@pytest.mark.parametrize(
    "shape", [{"positions": 16}, {"mlp": 0, "norm": False, "attention": "linear"}, {"mlp": 0}]
)
@torch.no_grad()
def test_transformer_lens_helpers(shape):
    model = icl.small_model(3, width=16, heads=2, **shape)
    clean = TASK.prompts(model, n=2, shots=3)
    output, cache = model.run_with_cache(clean.inputs)
    close(cache.decompose_resid().sum(0), cache["resid_post", 2])
    close(cache.accumulated_resid()[-1], cache["resid_post", 2])
    close(cache.stack_head_results()[2:4].sum(0) + model.b_O[1], cache["attn_out", 1])
    close(torch.einsum("bphd,hdm->bpm", cache["z", 1], model.W_O[1]) + model.b_O[1], cache["attn_out", 1])
    close(
        torch.einsum("bpm,hmd->bphd", cache["blocks.1.attn.hook_in"], model.W_Q[1]) + model.b_Q[1],
        cache["q", 1],
    )
    assert model.OV.shape == (3, 2, 16, 16)
    corrupt = clean.shuffled().inputs
    patched = patching.get_act_patch_attn_head_out_all_pos(model, corrupt, cache, lambda out: out[0, -1, 0])

    def restore(z, hook):
        z[:, :, 1] = cache["z", 0][:, :, 1]

    close(
        patched[0, 1], model.run_with_hooks(corrupt, fwd_hooks=[("blocks.0.attn.hook_z", restore)])[0, -1, 0]
    )
    if not model.cfg.attn_only:  # the middle of the residual stream can be replaced whole
        hooks = [("blocks.0.hook_resid_mid", lambda x, hook: cache["resid_mid", 0].clone())]
        close(model.run_with_hooks(corrupt, fwd_hooks=hooks), output)


def test_a_categorical_output():
    model = icl.small_model(3, width=16, classes=3)
    prompts = icl.RegressionTask(lambda rng, xs: xs.argmax(-1), dim=3).prompts(model, n=6, shots=4)
    logprobs = run(model, prompts)[:, -1].log_softmax(-1)
    close(icl.evaluate(model, prompts).values, logprobs[range(6), prompts.ys[:, -1]])
    close(
        icl.evaluate(model, prompts, metric="label_accuracy").values,
        (logprobs.argmax(1) == prompts.ys[:, -1]).float(),
    )
    with pytest.raises(ValueError, match="class numbers 0 to 2"):
        TASK.prompts(model)


def test_prompts_for_another_model_are_refused(llama):
    model = icl.small_model(3)
    for other, prompts in [
        (icl.small_model(3, layout="separate"), TASK.prompts(model)),
        (llama, TASK.prompts(model)),
        (model, tiny.prompts(llama)),
    ]:
        with pytest.raises(ValueError, match=r"made for a model with|need a small model|reads vectors"):
            icl.evaluate(other, prompts)


@pytest.mark.parametrize("method", ["mean", "resample"])
def test_the_whole_study_runs_on_a_small_model(method):
    model = icl.small_model(
        3, width=16, heads=(4, 1, 2), attention="linear", layout="merged", scheme="context"
    )
    prompts = TASK.prompts(model, n=12, shots=3)
    fast, plain = (
        icl.study_heads(model, prompts, method=method, estimate=True, fast=f) for f in (True, False)
    )
    close(fast["heads"].checked, plain["heads"].checked)
    assert fast["heads"].to_frame()["effect"].is_monotonic_decreasing and "x1,y1" in fast.to_html()


def test_compatibility_mode_and_inference_mode_change_nothing():
    with torch.inference_mode():
        model = icl.small_model(3, width=16)
    prompts = icl.RegressionTask(dim=3).prompts(model, n=4, shots=3)
    before = icl.estimate_heads(model, prompts)
    model.enable_compatibility_mode(disable_warnings=True)
    close(icl.estimate_heads(model, prompts).values, before.values)
    close(icl.evaluate(model, prompts).values, before.baseline)


@pytest.mark.parametrize("variant", ["regularised", "diagonal", "augmented", "negative"])
def test_attention_variants_follow_their_formulas(variant):
    model = icl.small_model(3, width=8, heads=1, layers=1, variant=variant, strength=0.3, layout="merged")
    prompts = TASK.prompts(model, n=2, shots=5)
    cache = model.run_with_cache(prompts.inputs)[1]
    q, k, v, z = (cache[f"blocks.0.attn.hook_{name}"][0, :, 0] for name in "qkvz")
    if variant == "augmented":
        maps = model.blocks[0].attn.original_component.augment
        k, v = k + maps[0](k), v + maps[1](v)
    if variant == "negative":
        lowest = [(k[:i] @ q[i]).argsort()[:3] for i in range(6)]
        v = v - 0.3 * torch.stack([v[own].sum(0) / max(1, len(own)) for own in lowest])
    weights = (k @ q[-1] / 8**0.5).softmax(0)
    weights[-1] -= 0.3 * {"regularised": weights[-1], "diagonal": 1}.get(variant, 0)
    close(z[-1], weights @ v)
    close(icl.evaluate(model, prompts).values, error(model, prompts))


@pytest.mark.parametrize("scheme", ["causal", "context", "prefix", "bag", "invicl", "causal/symmetric"])
@pytest.mark.parametrize("layout", ["separate", "paired", "merged"])
@pytest.mark.parametrize(("shots", "queries"), [(0, 1), (3, 1), (3, 2)])
def test_a_direct_call_applies_the_models_own_scheme(scheme, layout, shots, queries):
    model = icl.small_model(3, width=16, scheme=scheme, layout=layout, positions=32)
    prompts = TASK.prompts(model, n=3, shots=shots, queries=queries)
    expected = icl.evaluate(model, prompts).values
    padding = {"attention_mask": torch.ones_like(prompts.roles)}
    for given_too in ({}, padding, {"position_ids": prompts.positions}):
        outputs = model.run_with_cache(prompts.inputs, **given_too)[0][..., 0]
        close((outputs - prompts.targets)[prompts.scored].square().view(3, -1).mean(1), expected)


def test_inputs_of_no_known_layout_are_causal_only_for_a_causal_model():
    inputs = torch.randn(2, 6, 5, generator=torch.Generator().manual_seed(0))
    causal = icl.small_model(3)
    close(causal(inputs)[:, :4], causal(inputs[:, :4]))
    with pytest.raises(ValueError, match="under the context scheme"):
        icl.small_model(3, scheme="context")(inputs)
