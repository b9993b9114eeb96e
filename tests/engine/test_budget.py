"""No single tensor outgrows the memory budget, and the budget changes no result."""

import pytest
import tiny
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import interp_icl as icl
from interp_icl.engine import placement, readouts


class Largest(TorchDispatchMode):
    bytes = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        sizes = [
            own.untyped_storage().nbytes() for own in tree_leaves(result) if isinstance(own, torch.Tensor)
        ]
        self.bytes = max([self.bytes, *sizes])
        return result


@pytest.fixture(autouse=True)
def no_warm_up(monkeypatch):
    monkeypatch.setattr("interp_icl.engine.runner.prepare_memory", lambda: None)


@pytest.mark.parametrize("analysis", [icl.order_sensitivity, icl.scheme_properties])
def test_a_large_vocabulary_is_held_for_few_prompts_at_a_time(analysis):
    model = icl.load_model(
        tiny.hf_model("llama", vocab_size=20_000, hidden_size=8), tokenizer=tiny.tokenizer()
    )
    prompts = tiny.prompts(model, n=24)
    with Largest() as largest:
        found = analysis(model, prompts, "causal", memory_gb=0.01)
    assert largest.bytes < 2.5e6 < 4 * 20_000 * len(prompts) * prompts.most_scored
    tiny.close(found.values, analysis(model, prompts, "causal").values)


@pytest.mark.parametrize(
    "analysis",
    [
        lambda *given: icl.attention_patterns(*given, [(1, 2)]).patterns,
        lambda *given: icl.score_heads(*given).values,
    ],
)
def test_patterns_of_a_long_prompt_are_taken_a_few_heads_at_a_time(monkeypatch, analysis):
    source = tiny.hf_model("llama", num_attention_heads=16, head_dim=2, max_position_embeddings=1024)
    model = icl.load_model(source, tokenizer=tiny.tokenizer())
    prompts = tiny.prompts(model, n=1, shots=50)
    with monkeypatch.context() as patch, Largest() as largest:
        patch.setattr(placement, "_PATTERN_NUMBERS", 1)
        found = analysis(model, prompts)
    assert largest.bytes <= 4 * 4 * int(prompts.lengths) ** 2
    tiny.close(found, analysis(model, prompts))


def test_a_backward_pass_that_does_not_fit_computes_its_blocks_again(any_model):
    prompts, saved = tiny.prompts(any_model, n=1), {}
    options = {"method": "zero", "check": 0}

    def estimate(memory_gb):
        def note(tensor):
            saved[memory_gb] = saved.get(memory_gb, 0) + tensor.numel()
            return tensor

        halving = icl.editing(any_model, icl.Edit("mlp_out", 1, operation="scale", value=0.5))
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor), halving:
            return icl.estimate_heads(any_model, prompts, memory_gb=memory_gb, **options).values

    tiny.close(estimate(1e-6), estimate(1))
    assert saved[1e-6] < saved[1] / 2


def test_kl_of_a_long_text_is_taken_a_few_tokens_at_a_time(llama, monkeypatch):
    prompts = icl.repeated_prompts(llama, 2)
    expected = icl.ablate_heads(llama, prompts, metric="kl").values
    monkeypatch.setattr(readouts, "_HELD_NUMBERS", 6000)
    tiny.close(icl.ablate_heads(llama, prompts, metric="kl").values, expected)
