import json

import pytest
import tiny
import torch

import interp_icl as icl


def failed(support):
    return {check for check, why in support.problems.items() if why}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("gemma3", set()),
        ("neox", {"dual models through the MLP"}),
        (
            "bloom",
            {
                "fast path equals plain",
                "dual models",
                "dual models through the MLP",
                "order-invariant schemes",
            },
        ),
    ],
)
def test_what_an_architecture_supports(name, expected):
    support = icl.check_model(tiny.hf_model(name), tokenizer=tiny.tokenizer())
    assert support.usable and support["equals Hugging Face"] and failed(support) == expected
    assert ("exact, but slow" in repr(support)) == (name == "bloom")


def test_a_dead_hook_is_found():
    model = icl.load_model(tiny.hf_model("llama"), tokenizer=tiny.tokenizer())
    model.blocks[2].attn.o.original_component.weight.data.zero_()
    support = icl.check_model(model)
    assert not support.usable and "does not change the output" in support.problems["heads can be edited"]


def test_small_models():
    assert not failed(icl.check_model(icl.small_model(3, classes=2)))


def test_a_site_that_an_architecture_lacks_is_left_out():
    attention_only = icl.check_model(icl.descent_model(3, 2, 0.1))
    assert not {"mlp_pre", "mlp_post", "mlp_out"} & set(attention_only.sites)
    assert not any("can be edited" in check for check in failed(attention_only))
    parallel = icl.check_model(tiny.model("neox"))
    assert "resid_mid" not in parallel.sites and parallel["mlp_post can be edited"]
    assert parallel.changes.shape == (len(parallel.sites), len(parallel.layers))


def test_the_command(command, model_folder):
    code, printed, _ = command(f"check --model {model_folder} --dtype bfloat16 --json --out out")
    assert code == 0 and all(row["passed"] for row in json.loads(printed)["results"]["support"]["table"])
    assert icl.load_result("out").settings["model"]["dtype"] == "bfloat16"


@pytest.mark.parametrize("name", ["gpt2", "llama", "neox"])
def test_compatibility_mode(name):
    model = icl.load_model(tiny.hf_model(name), tokenizer=tiny.tokenizer())
    prompts = tiny.prompts(model)
    before = icl.ablate_heads(model, prompts, method="mean")
    model.enable_compatibility_mode(disable_warnings=True)
    zero, mean = (icl.ablate_heads(model, prompts, method=method) for method in ("zero", "mean"))
    assert zero.settings["path"] == "fast" and zero.settings["model"]["compatibility_mode"]
    tiny.close(
        zero.values.flatten(0, 1), tiny.plain_effects(model, prompts, tiny.all_heads(model), prompts.real)
    )
    tiny.close(mean.values, before.values)
    assert not failed(icl.check_model(model)) - {"dual models through the MLP"}


def test_limits_are_refused_before_any_work(llama, monkeypatch):
    prompts = tiny.prompts(llama)
    monkeypatch.setattr("interp_icl.checks.MAX_RESULT", 40)
    monkeypatch.setattr("interp_icl.prompts.core.MAX_TOKENS_IN_ALL", 10_000)
    monkeypatch.setattr(torch, "searchsorted", None)  # nothing runs without it
    for analysis in (icl.ablate_heads, icl.dual_model, icl.hidden_states):
        with pytest.raises(ValueError, match="the limit is 40"):
            analysis(llama, prompts)
    with pytest.raises(ValueError, match="past the limit of 10,000 tokens"):
        tiny.prompts(llama, n=100_000)
