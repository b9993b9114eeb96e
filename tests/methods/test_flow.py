"""Knockouts over ranges of layers, and saliency, against plain hooks and autograd."""

import pytest
import tiny
import torch

import interp_icl as icl


def test_a_range_of_layers_is_blocked_at_once(llama):
    prompts = tiny.prompts(llama, shots=3)
    found = icl.knock_out(llama, prompts, [("labels", "inputs")], layers=[range(2), 2, [0, 2]])
    assert found.rows == ["0 to 1", "2", "0 and 2"]
    blocked = prompts.select("labels")[:, :, None] & prompts.select("inputs")[:, None]

    def hooks_in(layers):
        def hooks(index):
            def hide(scores, hook):
                return scores.masked_fill(blocked[index, : scores.shape[2], : scores.shape[3]], -1e30)

            return [(f"blocks.{layer}.attn.hook_attn_scores", hide) for layer in layers]

        return hooks

    expected = [tiny.plain_logprob(llama, prompts, hooks_in(layers)) for layers in ([0, 1], [2], [0, 2])]
    tiny.close(found.values[0, :, 0], torch.stack(expected) - tiny.plain_logprob(llama, prompts))
    tiny.close(
        icl.knock_out(llama, prompts, [("labels", "inputs")], layers=range(2)).values, found.values[:, :1]
    )


@pytest.mark.parametrize("name", ["gpt2", "llama"])
@pytest.mark.parametrize("memory_gb", [1, 1e-3])
def test_saliency(name, memory_gb):
    model = tiny.model(name)
    prompts = tiny.prompts(model, n=3)
    found = icl.attention_saliency(model, prompts, memory_gb=memory_gb)
    assert found.columns == ["labels to inputs", "last to labels", "all other pairs"]
    for index, length in enumerate(prompts.lengths.tolist()):
        patterns = []
        keep = (lambda hook: hook.endswith("hook_pattern")), lambda x, hook, kept=patterns: kept.append(x)
        logits = model.run_with_hooks(prompts.inputs[index : index + 1, :length], fwd_hooks=[keep])[0]
        picked = logits.log_softmax(-1)[range(length), prompts.targets[index, :length]]
        slopes = torch.autograd.grad(picked[prompts.scored[index, :length]].sum(), patterns)
        sizes = (torch.cat(patterns) * torch.cat(slopes)).sum(1).abs().detach()
        labels, inputs, last = (prompts.select(role)[index, :length] for role in ("labels", "inputs", "last"))
        kinds = [labels[:, None] & inputs, last[:, None] & labels]
        kinds.append(~kinds[0] & ~kinds[1])
        tiny.close(
            found.values[0, ..., index], torch.stack([sizes[:, kind.tril()].mean(1) for kind in kinds], 1)
        )


@pytest.mark.parametrize(
    ("job", "options", "message"),
    [
        (icl.knock_out, {"layers": [range(5)]}, "between 0 and 2"),
        (icl.knock_out, {"layers": [range(0)]}, "holds no layer"),
        (icl.knock_out, {"layers": []}, "at least 1"),
        (icl.attention_saliency, {"pairs": [("labels", "last")]}, "comes later"),
        (icl.attention_saliency, {"metric": "accuracy"}, "no useful gradient"),
    ],
)
def test_bad_input_is_named(llama, job, options, message):
    with pytest.raises(ValueError, match=message):
        job(llama, tiny.prompts(llama), **options)
