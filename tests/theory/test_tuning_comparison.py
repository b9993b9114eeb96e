import copy

import pytest
import tiny
import torch
import torch.nn.functional as F

import interp_icl as icl

RATE = 0.02


def gradient_step(hf, lesson, size=None):
    """SGD on a Hugging Face Llama's keys and values. Given a size, layer-causal with that norm."""
    weights = [w for name, w in hf.named_parameters() if name.endswith(("k_proj.weight", "v_proj.weight"))]
    states, handles = [], []
    for layer in hf.model.layers if size else ():
        handles.append(layer.register_forward_pre_hook(lambda _, args: (args[0].detach(), *args[1:])))
        handles.append(layer.register_forward_hook(lambda _, args, output: states.append(output)))
    logits = hf(lesson.inputs).logits
    for handle in handles:
        handle.remove()
    outputs = [hf.lm_head(hf.model.norm(state)) for state in states] or [logits]
    loss = sum(
        F.cross_entropy(o[lesson.scored], lesson.targets[lesson.scored], reduction="sum") for o in outputs
    )
    slopes = torch.autograd.grad(loss, weights)
    norm = torch.cat([slope.flatten() for slope in slopes]).norm()
    for weight, slope in zip(weights, slopes, strict=True):
        weight.data -= slope * (size / norm if size else RATE)
    return float(norm) * RATE


def tuned(model, prompt, sizes=(None, None)):
    hf = tiny.hf_model("llama")
    lessons = [icl.text_prompts(model, [([], *pair)]) for pair in prompt.origin.items[0].demonstrations]
    norms = [gradient_step(hf, lesson, size) for lesson, size in zip(lessons, sizes, strict=True)]
    return icl.load_model(hf, tokenizer=tiny.tokenizer()), norms


def test_equals_a_plain_copy_and_fine_tune_loop(llama):
    prompts, before = tiny.prompts(llama), copy.deepcopy(llama.state_dict())
    expected = [tiny.plain_logprob(tuned(llama, prompts[i])[0], prompts[i].zero_shot()) for i in range(4)]
    result = icl.fine_tuned(llama, prompts, RATE).values
    tiny.close(result, torch.cat(expected), 1e-3)
    assert (result - icl.evaluate(llama, prompts.zero_shot()).values).abs().min() > 1e-2
    with pytest.raises(ValueError, match="diverged"):
        icl.fine_tuned(llama, prompts, 1e39)
    assert all(torch.equal(weight, before[name]) for name, weight in llama.state_dict().items())
    assert all(weight.grad is None for weight in llama.parameters())


def test_a_metric_scores_the_tuned_model_and_leaves_the_tuning_alone(llama):
    def largest_logit(outputs, targets):
        return outputs.max()

    prompts = tiny.prompts(llama, n=2)
    expected = []
    for prompt in (prompts[0], prompts[1]):
        bare = prompt.zero_shot()
        expected.append(tuned(llama, prompt)[0](bare.inputs)[bare.scored].max().detach())
    result = icl.fine_tuned(llama, prompts, RATE, metric=icl.Metric(largest_logit, lower_is_better=True))
    tiny.close(result.values, torch.stack(expected), 1e-3)
    assert result.settings["metric"] == "largest_logit()" and result.settings["lower_is_better"]
    assert icl.fine_tuned(llama, prompts, RATE, metric="accuracy").summary.is_rate
    with pytest.raises(ValueError, match="cannot score a fine-tuned run"):
        icl.fine_tuned(llama, prompts, RATE, metric="kl")


def test_a_choice_among_labels_is_scored_after_tuning(llama):
    prompts = icl.TextTask([(f"w{i}", ["yes", "no"][i % 2]) for i in range(30)]).prompts(llama, n=4, shots=2)
    expected = [
        icl.evaluate(tuned(llama, prompts[i])[0], prompts[i].zero_shot(), metric="logit_diff").values
        for i in range(4)
    ]
    margins = icl.fine_tuned(llama, prompts, RATE, metric="logit_diff", batch_size=3).values
    tiny.close(margins, torch.cat(expected), 1e-3)


@pytest.mark.parametrize("name", ["gpt2", "neox", "gemma2"])
def test_other_architectures_equal_autograd_on_their_weights(name):
    model = icl.load_model(tiny.hf_model(name), tokenizer=tiny.tokenizer())
    prompt = tiny.prompts(model, n=1, shots=1)
    result, lesson = icl.fine_tuned(model, prompt, RATE).values, prompt.asking(0)
    weights = [getattr(block.attn, site).original_component.weight for block in model.blocks for site in "kv"]
    loss = F.cross_entropy(
        model(lesson.inputs)[lesson.scored], lesson.targets[lesson.scored], reduction="sum"
    )
    for weight, slope in zip(weights, torch.autograd.grad(loss, weights), strict=True):
        weight.data -= RATE * slope
    tiny.close(result, tiny.plain_logprob(model, prompt.zero_shot()), 1e-3)


def test_the_metrics_follow_their_definitions(llama):
    prompts = tiny.prompts(llama, n=3)
    report = icl.compare_fine_tuning(llama, prompts, rate=RATE, orders=2)
    prompt, bare = prompts[1], prompts[1].zero_shot()
    plain, norms = tuned(llama, prompt)

    def run(model, version):
        logits, cache = model.run_with_cache(version.inputs[:, : version.last[0] + 1])
        h = torch.stack([cache[f"blocks.{i}.hook_attn_out"][0, -1] for i in range(3)])
        m = torch.stack(
            [cache[f"blocks.{i}.attn.hook_attn_scores"][0, :, -1, -int(bare.last) :] for i in range(3)]
        )
        return h, m, logits[0, -1].detach().softmax(0)

    (h0, m0, _), (h1, m1, p1) = run(llama, bare), run(llama, prompt)
    for column, model in enumerate([plain, tuned(llama, prompt, norms)[0]]):
        h2, m2, p2 = run(model, bare)
        common = list({*p1.topk(10).indices.tolist()} & {*p2.topk(10).indices.tolist()})
        u = F.normalize
        pairs = [(u(h1) - u(h0), u(h2) - u(h0)), (h1 - h0, h2 - h0), (m1, m2), (m1 - m0, m2 - m0)]
        expected = [
            float(F.cosine_similarity(a, b, dim=-1)[(a.norm(dim=-1) > 1e-4)].mean()) for a, b in pairs
        ]
        overlap = F.cosine_similarity(p1[common], p2[common], dim=0) / max(1, 10 - len(common)) ** 0.5
        expected += [len(common) / 10, float(overlap)]
        assert report["similarity"].values[:, column, 1].tolist() == pytest.approx(expected, abs=2e-3)
    other = run(llama, prompts.reordered([1, 0])[1])[2]
    tiny.close(report["order"].values[0, 0, 1], torch.stack([p1, other]).std(0).sum())
    assert report["recall"].values[0, 0].isnan().all() and "control: untrained model" in repr(report)


def test_sparsity_of_a_construction_and_of_normal_weights(llama):
    assert icl.weight_sparsity(icl.descent_model(9, 1, 0.1), [1e-3])["W_K"].item() == pytest.approx(0.91)
    result = icl.weight_sparsity(llama, [0.1])
    tiny.close(result["W_Q"], result["normal, of W_Q's size"], 0.04)
