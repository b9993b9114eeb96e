"""What must hold for every analysis of text."""

import inspect
from functools import cache

import numpy as np
import pytest
import tiny
import torch

import interp_icl as icl

HEADS = [(0, 1), (1, 2)]
OPTIONS = {
    "evaluate": {"metric": lambda outputs, targets: (outputs.argmax(1) == targets).all()},
    "evaluate_controls": {},
    "generate": {"tokens": 2},
    "ablate_heads": {"metric": "accuracy"},
    "estimate_heads": {"check": 0, "method": "zero"},
    "ablate_groups": {"groups": {"two": HEADS}, "draws": 2},
    "ablate_top_heads": {"k": 1, "draws": 2},
    "study_heads": {"top": 1},
    "attention_patterns": {"heads": HEADS},
    "score_heads": {},
    "attention_shares": {"heads": HEADS},
    "attribute_logits": {},
    "ablate_mlps": {},
    "knock_out": {},
    "attention_saliency": {},
    "logit_lens": {},
    "function_vector_scores": {},
    "error_curves": {},
    "wrong_labels": {},
    "patch_layers": {},
    "patch_heads": {},
    "patch_paths": {"heads": HEADS},
    "evaluate_circuit": {"edges": ["input->a1.h2<v>", "a1.h2->logits"]},
    "find_circuit": {"size": 3, "iterations": 2},
    "keep_heads": {"heads": HEADS, "draws": 2},
    "prune_heads": {"draws": 2},
    "head_shares": {},
    "hidden_states": {},
    "probe_layers": {},
    "dual_model": {},
    "dual_features": {"layer": 1, "counts": [8]},
    "dual_bound": {"head": (1, 2)},
    "stacked_dual": {},
    "fine_tuned": {"rate": 1e-3},
    "compare_fine_tuning": {"rate": 1e-3, "orders": 2},
    "order_sensitivity": {"schemes": "causal", "orders": 2},
    "scheme_properties": {"schemes": "causal"},
    "position_effects": {"schemes": "causal"},
}
NOT_OVER_PROMPTS = "attention_patterns", "generate", "hidden_states", "probe_layers", "dual_bound"
TASK = icl.TextTask(icl.TextTask.builtin("antonym").pairs[:12])
TAKING_PROMPTS = [
    name
    for name in icl.__all__
    if inspect.isfunction(own := getattr(icl, name)) and "prompts" in inspect.signature(own).parameters
]


def run(name, model, n, **options):
    return getattr(icl, name)(model, TASK.prompts(model, n, 2), **OPTIONS[name], **options)


@cache
def damaged(weight):
    source = tiny.hf_model("llama")
    source.get_parameter(f"model.layers.{weight}.weight").data[0, 0] = torch.nan
    return icl.load_model(source, tokenizer=tiny.tokenizer())


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("weight", ["0.self_attn.q_proj", "0.mlp.up_proj"])
def test_a_nan_weight_never_becomes_a_number(name, weight):
    with pytest.raises(ValueError, match="NaN"):
        run(name, damaged(weight), 12)


@pytest.mark.parametrize("fast", [True, False])
def test_a_weight_that_turns_nan_is_noticed_on_short_prompts(fast):
    small, language = icl.small_model(3), icl.load_model(tiny.hf_model("llama"), tokenizer=tiny.tokenizer())
    short = icl.token_prompts(language, [[5, 6, 7]], [[False, False, True]])
    for model, prompts in [(small, icl.RegressionTask(dim=3).prompts(small, 4, 2)), (language, short)]:
        icl.evaluate(model, prompts, fast=fast)
        model.blocks[0].attn.q.original_component.weight.data[0, 0] = torch.nan
        with pytest.raises(ValueError, match="NaN"):
            icl.evaluate(model, prompts, fast=fast)


def test_nan_weights_have_no_sparsity():
    with pytest.raises(ValueError, match="NaN"):
        icl.weight_sparsity(damaged("0.self_attn.q_proj"))


def test_a_gradient_that_overflows_drops_no_layer():
    model = icl.load_model(tiny.hf_model("llama"), tokenizer=tiny.tokenizer(), dtype="float16")
    with pytest.raises(ValueError, match="gradients are NaN or infinite"):
        icl.estimate_heads(model, tiny.prompts(model), metric=lambda outputs, _: 1e6 * outputs[0, 3])


@pytest.mark.parametrize("name", [name for name in OPTIONS if name not in NOT_OVER_PROMPTS])
def test_results_know_their_repeated_queries_and_save_with_a_numpy_seed(llama, tmp_path, name):
    parameters = inspect.signature(getattr(icl, name)).parameters
    seeded = "seed" in parameters
    found = run(name, llama, 24, **({"seed": np.int64(1)} if seeded else {}))
    for part, result in getattr(found, "results", {"main": found}).items():
        if part != "attention":
            result.save(tmp_path / part)
            loaded = icl.load_result(tmp_path / part)
            assert len(loaded.queries) == 2 * len(loaded.queries.unique())
            assert "distinct queries" in repr(loaded)


@pytest.mark.parametrize("name", TAKING_PROMPTS)
def test_a_task_in_place_of_prompts_gets_a_message(llama, name):
    with pytest.raises(ValueError, match=r"not a TextTask. Draw them with task.prompts\(model\)"):
        getattr(icl, name)(model=llama, prompts=TASK)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": {"width": 1_000_000}}, "weights"),
        ({"model": {"layers": 10**9}}, "layers"),
        ({"model": {"heads": [True] * 4}}, "heads cannot be True"),
        ({"task": {"dim": 10**9}}, "limit"),
        ({"task": {"pool": 10**12}}, "limit"),
        ({"task": {"function": "relu-network", "hidden": 10**8}}, "limit"),
        ({"batch_size": 10**9}, "batch_size"),
        ({"batch_size": 10**5, "shots": 500}, "limit"),
        ({"steps": True}, "steps cannot be True"),
        ({"optimizer": {"lr": True}}, "lr cannot be True"),
    ],
)
def test_a_bad_config_is_refused_when_it_is_made(changes, message):
    with pytest.raises(ValueError, match=message):
        icl.TrainConfig.preset("linear-5d", **changes)
