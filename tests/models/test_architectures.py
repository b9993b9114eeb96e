"""Every architecture gives Hugging Face's own numbers or a message, as the manual's table says."""

from pathlib import Path

import architectures
import pytest
import tiny
import torch

import interp_icl as icl
from interp_icl.engine.fast import selfcheck
from interp_icl.engine.fast.blocks import Blocks

TABLE = (Path(__file__).parents[2] / "docs/models.md").read_text().splitlines()


def bridged(name, **options):
    return icl.load_model(architectures.source_of(name), tokenizer=tiny.tokenizer(), **options)


@pytest.mark.parametrize("name", architectures.ARCHITECTURES)
def test_the_table_is_true(name):
    assert architectures.row(name) in TABLE


@pytest.mark.parametrize("name", ["LFM2", "Qwen3.5"])
def test_a_hybrid_gets_whole_reports_on_its_heads(name):
    model = bridged(name)
    prompts = tiny.prompts(model)
    assert {layer for layer, _ in icl.study_heads(model, prompts, top=1)["heads"].top(99)} == {1, 3}
    assert "attribution" not in icl.study_circuit(model, prompts, 2).results
    vector = icl.concept_vector(model, icl.TextTask.builtin("antonym"), shots=2, n=4, heads=8, layer=1)
    assert {layer for layer, _ in vector.heads} == {1, 3}


@pytest.mark.parametrize("name", ["GPT-OSS", "Granite", "OPT", "Llama 4"])
def test_dual_models_and_edits_agree_with_the_plain_way(name):
    model = bridged(name)
    prompts = architectures.prompts_for(model)
    assert icl.dual_model(model, prompts, through_mlp=name == "Granite").error.max() < 1e-3
    fast, plain = (icl.ablate_mlps(model, prompts, fast=own) for own in (True, False))
    assert fast.settings["path"] == "fast" and fast.values.abs().min() > 0
    tiny.close(fast.values, plain.values, 1e-3)


def test_experts_do_not_leak_labels_by_rounding():
    model = bridged("Qwen3 MoE")
    verdict = icl.scheme_properties(model, tiny.prompts(model, shots=3), ["causal", "prefix"]).notes()[0]
    assert (
        "causal is not invariant, is free of leaks" in verdict
        and "prefix is invariant, is not free" in verdict
    )


def test_half_precision_does_not_let_another_attention_through(monkeypatch):
    model, pattern = bridged("GPT-OSS", dtype="bfloat16"), Blocks.pattern
    prompts = tiny.prompts(model)
    assert icl.evaluate(model, prompts).settings["path"] == "fast"
    selfcheck._verdicts.clear()
    monkeypatch.setattr(
        Blocks, "pattern", lambda *given: torch.nn.functional.normalize(pattern(*given), 1, -1)
    )
    assert "heads differ" in icl.evaluate(model, prompts).settings["path"]
