import pytest
import tiny
import torch
from tiny import close

import interp_icl as icl


def cached(model, prompts, index):
    with torch.no_grad():
        return model.run_with_cache(prompts.inputs[index : index + 1, : prompts.lengths[index]])


def test_head_scores_and_shares(llama):
    prompts = tiny.prompts(llama, n=3, shots=2)
    scores = icl.score_heads(llama, prompts)
    by_role = icl.attention_shares(llama, prompts, [(1, 2), (0, 1)])
    by_demo = icl.attention_shares(llama, prompts, [(1, 2)], by="demonstration")
    close(by_role.values.sum(2), torch.ones(1, 2, 3))
    for index in range(3):
        pattern, last = cached(llama, prompts, index)[1]["pattern", 1][0, 2], prompts.last[index]
        labels = pattern[last, prompts.select("labels")[index, : len(pattern)]].sum()
        copying = cached(llama, icl.repeated_prompts(llama, 3), index)[1]["pattern", 1][0, 2]
        expected = [
            pattern.diagonal(-1)[1:].mean(),
            copying.diagonal(-24)[2:].mean(),
            labels,
            pattern[2:, 0].mean(),
        ]
        close(scores.values[:, 1, 2, index], torch.stack(expected))
        close(by_role.values[0, 0, by_role.columns.index("labels"), index], labels)
        close(by_demo.values[0, 0, 1, index], pattern[last, prompts.demos[index, : len(pattern)] == 1].sum())
        close(scores.control[2, 1, 2, index], prompts.select("labels")[index].sum() / (last + 1))


@pytest.mark.pretrained
def test_gpt2s_induction_heads_rank_near_the_top():
    model = icl.load_model("openai-community/gpt2")
    scores = icl.score_heads(model, tiny.prompts(model, n=8, shots=4))
    assert set(scores.top(6, "induction")) >= {(5, 1), (5, 5), (6, 9), (7, 2), (7, 10)}
    assert scores.top(1, "previous token") == [(4, 11)]


@pytest.mark.parametrize("shared", [False, True])
def test_knockout_on_the_fast_path_equals_plain_hooks(any_model, shared):
    if any_model.cfg.architecture.startswith("GPTJ"):
        with pytest.raises(ValueError, match="ignores edits of scores"):
            icl.knock_out(any_model, tiny.prompts(any_model))
        return
    prompts, pairs = tiny.prompts(any_model, n=4, shared=shared), [("query", "labels"), ("labels", "inputs")]
    found = icl.knock_out(any_model, prompts, pairs)
    assert found.settings["path"] == "fast"

    def blocked(layer, asks, keys, head=slice(None)):
        def hooks(index):
            def hook(scores, hook):
                size = scores.shape[-1]
                hidden = prompts.select(asks)[index, :size, None] & prompts.select(keys)[index, :size]
                scores[:, head] = scores[:, head].masked_fill(hidden, -torch.inf)

            return [(f"blocks.{layer}.attn.hook_attn_scores", hook)]

        return tiny.plain_logprob(any_model, prompts, hooks)

    intact = tiny.plain_logprob(any_model, prompts)
    for column, pair in enumerate(pairs):
        close(found.values[0, :, column], torch.stack([blocked(i, *pair) for i in range(3)]) - intact, 1e-3)
    with icl.editing(any_model, icl.Edit("scores", 1, [2], "last", value=-torch.inf, keys="labels")):
        close(icl.evaluate(any_model, prompts).values, blocked(1, "last", "labels", 2), 1e-3)


def test_a_token_with_no_keys_left_is_refused(llama):
    with pytest.raises(ValueError, match="nothing to attend to"):
        icl.knock_out(llama, tiny.prompts(llama), [("last", "all")])


def test_mlp_ablation(llama):
    prompts = tiny.prompts(llama)

    def hooks(index):
        return [("blocks.1.hook_mlp_out", lambda out, hook: out.index_fill(1, prompts.last[index], 0))]

    expected = tiny.plain_logprob(llama, prompts, hooks) - tiny.plain_logprob(llama, prompts)
    close(icl.ablate_mlps(llama, prompts, method="zero").values[0, 1, 0], expected)
    own = icl.ablate_mlps(llama, prompts, method="resample", reference=prompts, positions=["labels", "query"])
    assert own.values.abs().max() < 1e-4


def test_patching(llama):
    prompts = tiny.prompts(llama, shots=3)
    shuffled = prompts.shuffled()
    gap = tiny.plain_logprob(llama, prompts) - tiny.plain_logprob(llama, shuffled)
    close(icl.patch_layers(llama, prompts).values[0, -1, 1], gap)

    def intact(index, layer):
        return cached(llama, prompts, index)[1]["z", layer][0, prompts.last[index]]

    donors = [intact(index, 1) for index in range(4)]
    expected = tiny.plain_effects(
        llama, shuffled, [(1, 3)], shuffled.select("last"), value=lambda i, _: donors[i]
    )
    close(icl.patch_heads(llama, prompts).values[0, 1, 3], expected[0])


def test_attribution_is_the_change_in_the_logit_at_a_fixed_scale(any_model):
    prompts = tiny.prompts(any_model, n=2)
    found = icl.attribute_logits(any_model, prompts).values[0, ..., 0]
    cache, last = cached(any_model, prompts, 0)[1], prompts.last[0]
    final, norm = cache["resid_post", 2][0, last], any_model.ln_final.original_component
    centred = isinstance(norm, torch.nn.LayerNorm)
    gain = norm.weight + ("Gemma" in type(norm).__name__)
    direction = any_model.W_U[:, prompts.targets[0, last]] - any_model.W_U.mean(1)

    def logit(part):
        part, total = (x - x.mean(-1, keepdim=True) * centred for x in (part, final))
        return part / total.square().mean().sqrt() * gain @ direction

    heads = cache.stack_head_results()[:, 0, last].unflatten(0, (3, 4))
    close(found[:, :4], logit(heads), 1e-3)
    close(found[:, 4], logit(torch.stack([cache["mlp_out", layer][0, last] for layer in range(3)])), 1e-3)


def test_attribution_of_a_regressor_sums_to_its_prediction():
    model = icl.preprocessing_model(3, 2, 0.1)
    prompts = icl.RegressionTask(dim=3).prompts(model, n=5)
    signed = icl.evaluate(model, prompts, metric=lambda outputs, targets: outputs[0, 0] * targets.sign())
    close(icl.attribute_logits(model, prompts).values.nansum((0, 1, 2)), signed.values, 1e-6)


@pytest.mark.parametrize("positions", ["all", "last"])
def test_path_patching_against_plain_hooks(positions):
    """The oracle patches the receiver's queries, keys and values, as Wang et al. do."""
    model = tiny.model("gpt2")
    prompts = tiny.prompts(model, n=3)
    circuit = icl.patch_paths(
        model, prompts, [(0, 1), (1, 0), (2, 3)], positions=positions, memory_gb=1e-4, method="zero"
    )
    intact = tiny.plain_logprob(model, prompts)

    def cut(index, sender):
        clean = cached(model, prompts, index)[1]

        def hold(z, hook, layer):
            z = clean["z", layer].clone()
            if layer == sender[0]:
                z[0, prompts.select(positions)[index, : z.shape[1]], sender[1]] = 0
            return z

        return [(f"blocks.{i}.attn.hook_z", lambda z, hook, i=i: hold(z, hook, i)) for i in range(3)]

    def received(index, sender, receiver):
        with model.hooks(fwd_hooks=cut(index, sender)):
            changed = cached(model, prompts, index)[1]

        def put(x, hook, name):
            x[:, :, receiver[1]] = changed[name, receiver[0]][:, :, receiver[1]]

        return [(f"blocks.{receiver[0]}.attn.hook_{n}", lambda x, hook, n=n: put(x, hook, n)) for n in "qkv"]

    for (i, j), values in zip(circuit.edges, circuit.values, strict=True):
        a, b = circuit.heads[i], circuit.heads[j]
        hooks = [cut(index, a) if j < 0 else received(index, a, b) for index in range(3)]
        close(values, tiny.plain_logprob(model, prompts, hooks.__getitem__) - intact)
    assert len(circuit.edges) == 6 and circuit.control.isfinite().all()


@pytest.mark.parametrize(
    "shape", [{}, {"attention": "linear", "mlp": 0, "layout": "merged", "scheme": "context"}]
)
def test_the_whole_study_saves_and_loads(shape, tmp_path):
    model = icl.small_model(3, width=8, layers=2, heads=(2, 1), **shape)
    report = icl.study_circuit(model, icl.RegressionTask(dim=3).prompts(model, n=8, shots=3), top=3)
    report.save(tmp_path)
    for name, result in report.results.items():
        assert (
            icl.load_result(tmp_path / (name if name != "circuit" else ""))
            .to_frame()
            .equals(result.to_frame())
        )
