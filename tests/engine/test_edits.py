import numpy as np
import pytest
import tiny
import torch
from tiny import close

import interp_icl as icl
from interp_icl.engine.fast import packing


def test_edits_nest_and_apply_in_order(llama):
    prompts, vector = tiny.prompts(llama), torch.linspace(-1, 1, 32)
    add = icl.Edit("resid_post", 1, positions="last", operation="add", value=vector)
    double = icl.Edit("resid_post", 1, positions="last", operation="scale", value=2.0)

    def hooks(index):
        def hook(x, hook):
            x[0, prompts.last[index]] = 2 * (x[0, prompts.last[index]] + vector)

        return [("blocks.1.hook_resid_post", hook)]

    with icl.editing(llama, add), icl.editing(llama, double):
        edited = icl.evaluate(llama, prompts)
    close(edited.values, tiny.plain_logprob(llama, prompts, hooks))
    assert len(edited.settings["edits"]) == 2
    close(icl.evaluate(llama, prompts).values, tiny.plain_logprob(llama, prompts))


def test_a_sweep_composes_with_a_standing_edit(llama):
    prompts = tiny.prompts(llama, shared=True)
    everywhere = prompts.select("all")
    with icl.editing(llama, icl.Edit("z", 1, [2])):
        effects = icl.ablate_heads(llama, prompts, method="zero")
    for head in [(0, 0), (1, 1), (1, 2), (2, 3)]:
        expected = tiny.plain_logprob(llama, prompts, tiny.setting_heads([(1, 2), head], everywhere))
        close(effects.baseline + effects.values[head], expected)


def test_an_edit_that_never_fires_is_an_error(llama):
    with pytest.raises(RuntimeError, match="never fired"), icl.editing(llama, icl.Edit("z", 0)):
        icl.evaluate(tiny.model("gpt2"), tiny.prompts(llama))
    with pytest.raises(ValueError, match="never fire"):
        icl.ablate_heads(llama, tiny.prompts(llama).zero_shot(), positions="labels")
    with (
        pytest.raises(ValueError, match="ignores edits"),
        icl.editing(tiny.model("gptj"), icl.Edit("scores", 0)),
    ):
        pass


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (icl.Edit("k", 0, [2]), "between 0 and 1"),
        (icl.Edit("z", 3), "between 0 and 2"),
        (icl.Edit("mlp_out", 0, value=torch.zeros(5)), r"takes \(32,\)"),
        (icl.Edit("scores", 0, value=-torch.inf, operation="add"), "nothing to attend to"),
    ],
)
def test_bad_edits(llama, edit, message):
    with pytest.raises(ValueError, match=message), icl.editing(llama, edit):
        icl.evaluate(llama, tiny.prompts(llama))


def test_the_callers_hooks_take_effect_and_stay(llama):
    prompts, shapes = tiny.prompts(llama), []

    def halve(x, hook):
        shapes.append(tuple(x.shape[:2]))
        return x / 2

    with llama.hooks(fwd_hooks=[("blocks.1.hook_mlp_out", halve)]):
        effects = icl.ablate_heads(llama, prompts, positions="last", method="zero")
        assert set(shapes) == {tuple(prompts.inputs.shape)}
        expected = tiny.plain_effects(llama, prompts, tiny.all_heads(llama), prompts.select("last"))
        assert len(set(shapes)) > 1
    assert "hooks of the caller" in effects.settings["path"]
    close(effects.values.flatten(0, 1), expected)


def state(model):
    modules = [
        (m.training, list(m._forward_hooks), "forward" in vars(m)) for m in model.original_model.modules()
    ]
    weights = [(p.grad, p.requires_grad, p.sum().item()) for p in model.parameters()]
    return (
        modules,
        weights,
        torch.get_rng_state().tolist(),
        torch.is_grad_enabled(),
        model.tokenizer.padding_side,
    )


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("failure", [None, KeyboardInterrupt, RuntimeError])
def test_the_model_is_left_as_it_was(fast, failure, monkeypatch):
    model = icl.load_model(tiny.hf_model("gpt2", resid_pdrop=0.5, attn_pdrop=0.5), tokenizer=tiny.tokenizer())
    prompts = tiny.prompts(model)
    quiet = icl.evaluate(model, prompts).values
    model.train()
    before = state(model)
    if failure is None:
        report = icl.study_heads(model, prompts, method="resample", estimate=True, fast=fast)
        close(report["heads"].baseline, quiet)
    else:

        def fail(*args, **kwargs):
            raise failure

        monkeypatch.setattr(packing.LayerWork, "attend", fail)
        monkeypatch.setattr(torch, "matmul", torch.matmul if fast else fail)
        with pytest.raises(failure):
            icl.ablate_heads(model, prompts, fast=fast)
    assert state(model) == before


def test_standing_edits_on_derived_prompts(llama):
    prompts = tiny.prompts(llama)
    intact = icl.evaluate_controls(llama, prompts).values
    with icl.editing(llama, icl.Edit("z", 0, positions="labels")):
        edited = icl.evaluate_controls(llama, prompts).values
    assert torch.equal(edited[:, -1], intact[:, -1]) and not torch.equal(edited[:, 0], intact[:, 0])
    masked = icl.Edit("z", 0, positions=prompts.select("labels"))
    with pytest.raises(ValueError, match="as a role"), icl.editing(llama, masked):
        icl.ablate_heads(llama, prompts, method="resample")


def test_two_masks_are_recorded_apart(llama, tmp_path):
    prompts = tiny.prompts(llama, seed=np.int64(1))
    effects = icl.ablate_heads(llama, prompts, positions=prompts.select("labels"), seed=np.int64(2))
    effects.save(tmp_path)
    with pytest.raises(ValueError, match="made with positions"):
        icl.ablate_top_heads(llama, prompts, effects=effects, positions=prompts.select("inputs"))
