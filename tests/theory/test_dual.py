import pytest
import tiny
import torch

import interp_icl as icl
from interp_icl.theory.dual import learner as dual


def at_last(model, prompts, name):
    cache = model.run_with_cache(prompts.inputs, names_filter=name)[1]
    return cache[name][torch.arange(len(prompts)), prompts.last].detach()


@pytest.mark.parametrize("shared", [False, True])
def test_matches_hook_z_on_every_architecture(any_model, shared):
    prompts = tiny.prompts(any_model, shared=shared)
    result = icl.dual_model(any_model, prompts, layer=2)
    tiny.close(result.output, at_last(any_model, prompts, "blocks.2.attn.hook_z"))
    tiny.close(result.zero_shot, at_last(any_model, prompts.zero_shot(), "blocks.2.attn.hook_z"))
    tiny.close(result.initial + result.updates.sum(2), result.output)
    tiny.close(icl.dual_model(any_model, prompts, batch_size=1).output[:, -4:], result.output)


def test_each_update_is_that_demonstrations_share_of_attention():
    model = tiny.model("gpt2")
    prompts = tiny.prompts(model)
    result, cache = icl.dual_model(model, prompts, 1), model.run_with_cache(prompts.inputs)[1]
    weights = cache["blocks.1.attn.hook_pattern"][torch.arange(4), :, prompts.last]
    for demo in range(2):
        shares = weights * (prompts.demos == demo)[:, None]
        tiny.close(
            result.updates[:, :, demo], torch.einsum("phk,pkhd->phd", shares, cache["blocks.1.attn.hook_v"])
        )
    assert (result.initial - result.zero_shot).abs().max() > 0.1


@pytest.mark.parametrize("attention", ["softmax", "linear", "relu"])
@pytest.mark.parametrize("scheme", ["causal", "context", "invicl"])
def test_small_models(attention, scheme):
    model = icl.small_model(3, attention=attention, scheme=scheme, heads=(2, 4, 1)).to(torch.float64)
    prompts = icl.RegressionTask(dim=3).prompts(model, 5, 4)
    for through_mlp in (False, True):
        assert icl.dual_model(model, prompts, through_mlp=through_mlp).error.max() < 1e-9
    stacked = icl.stacked_dual(model, prompts)
    assert stacked["after one step"].max() < 1e-9 < 1e-3 < stacked["with no step"].min()


@pytest.mark.parametrize("name", ["gpt2", "llama", "gemma2"])
def test_through_the_mlp_and_stacked(name):
    model = tiny.model(name)
    prompts = tiny.prompts(model)
    result = icl.dual_model(model, prompts, 1, through_mlp=True)
    tiny.close(result.output[:, 0], at_last(model, prompts, "blocks.1.hook_mlp_out"), 1e-3)
    tiny.close(result.initial + result.updates.sum(2), result.output, 1e-3)
    assert (result.initial - result.output).abs().max() > 1e-2
    assert icl.stacked_dual(model, prompts)["after one step"].max() < 1e-4


def test_refusals():
    neox, bloom = tiny.model("neox"), tiny.model("bloom")
    with pytest.raises(ValueError, match="no MLP reads"):
        icl.dual_model(neox, tiny.prompts(neox), 0, through_mlp=True)
    with pytest.raises(ValueError, match=r"takes attention apart.*Bloom"):
        icl.dual_model(bloom, tiny.prompts(bloom))
    with pytest.raises(ValueError, match="have none"):
        icl.dual_model(neox, tiny.prompts(neox, shots=0))


def test_random_features_approach_the_softmax_at_small_norms():
    model = icl.small_model(3, width=16, layers=1, norm=False)
    prompts = icl.RegressionTask(dim=3, scale=0.7).prompts(model, 8, 6)
    identity, approximation, even = icl.dual_features(model, prompts, 0, [16, 16384]).values.mean(2)
    assert identity.max() < 1e-5 and approximation[1] < min(approximation[0] / 4, even[1] / 2)


def test_random_features_do_not_overflow():
    query, keys, directions = 100 * torch.randn(3, 6, 8, generator=torch.Generator().manual_seed(0)).double()
    query_features, key_features = dual.random_features(
        query[:1], keys, torch.ones(6, dtype=torch.bool), directions
    )
    assert float((key_features @ query_features.T).sum()) == pytest.approx(1)


def test_the_gap_falls_with_the_root_and_stays_under_its_bound():
    model = icl.small_model(3, layers=1, attention="linear", layout="merged")
    prompts = icl.RegressionTask(dim=3).prompts(model, 40, 5)
    result = icl.dual_bound(model, prompts, (0, 1))
    assert (result["gap"].mean(1) <= result["bound on the mean gap"][:, 0]).all()
    assert (result["excess risk"] <= 2 * result["gap"] + 1e-9).all()
    cache = model.run_with_cache(prompts.inputs)[1]
    k, v = (cache[f"blocks.0.attn.hook_{name}"][:, :5, 1].flatten(0, 1) for name in "kv")
    terms = (v[:, :, None] * k[:, None]).flatten(1)
    expected = terms.var(0).sum() / v.square().sum(1).max() / k.square().sum(1).mean()
    assert result["gap"][-1].square().mean() * 1024 == pytest.approx(float(expected), rel=0.15)


@pytest.mark.pretrained
@pytest.mark.parametrize(
    "name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M", "EleutherAI/pythia-160m"]
)
def test_pretrained_heads(name):
    # In float32, the hook_z of Pythia's sharpest heads is itself 1e-2 from exact.
    model = icl.load_model(name, dtype="float64" if "pythia" in name else None)
    prompts = tiny.prompts(model, n=2, shots=10)
    cache = model.run_with_cache(prompts.inputs, names_filter=lambda hook: hook.endswith("hook_z"))[1]
    z = [cache[f"blocks.{i}.attn.hook_z"][torch.arange(2), prompts.last] for i in range(model.cfg.n_layers)]
    z = torch.cat(z, 1)
    errors = (icl.dual_model(model, prompts).output - z).norm(dim=2) / z.norm(dim=2)
    assert errors.max() < 1e-3
