"""sweep, activations and gradients, against plain hooks and autograd."""

from unittest import mock

import pytest
import tiny
import torch
from tiny import close

import interp_icl as icl
from interp_icl.engine import gradients, passes
from interp_icl.engine.jobs import journal
from interp_icl.prompts.cells import Answers

NAMES = {
    "resid_mid": "hook_resid_mid",
    "k": "attn.hook_k",
    "z": "attn.hook_z",
    "mlp_pre": "mlp.hook_pre",
    "mlp_post": "mlp.hook_post",
    "resid_post": "hook_resid_post",
}


def test_a_sweep_keeps_the_order_of_its_variants(llama):
    prompts, everywhere = tiny.prompts(llama), tiny.prompts(llama).real
    variants = {"late": [icl.Edit("z", 2, [1])], "nothing": [], (0, "two"): [icl.Edit("z", 0, [0, 3])]}
    swept = icl.sweep(llama, prompts, variants)
    groups = [[(2, 1)], [], [(0, 0), (0, 3)]]
    expected = torch.stack(
        [tiny.plain_logprob(llama, prompts, tiny.setting_heads(g, everywhere)) for g in groups]
    )
    close(swept.baseline + swept.values, expected)
    assert swept.variants == list(variants) and not swept.values[1].any()


@pytest.mark.parametrize("variants", [{}, [icl.Edit("z", 0)], {"a": ["z"]}, {None: icl.Edit("z", 0)}])
def test_bad_variants_are_refused(llama, variants):
    with pytest.raises(ValueError, match="variant"):
        icl.sweep(llama, tiny.prompts(llama), variants)


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("site", NAMES)
def test_activations_are_the_models_own(llama, site, fast):
    prompts = tiny.prompts(llama, n=5, shared=True)
    where = prompts.select("labels+query")
    read = icl.activations(
        llama, prompts, site, layers=[2, 0], positions="labels+query", fast=fast, batch_size=4
    )
    for layer, values in zip([2, 0], read.values, strict=True):
        plain = [tiny.cached(llama, prompts, index, f"blocks.{layer}.{NAMES[site]}") for index in range(5)]
        close(values, torch.cat([rows[where[index, : len(rows)]] for index, rows in enumerate(plain)]))
    assert torch.equal(torch.stack([read.prompt, read.position], 1), where.nonzero())
    assert torch.equal(read.role, prompts.roles[where].long())
    assert read.tokens == [llama.tokenizer.decode([token]) for token in prompts.inputs[where].tolist()]


@pytest.mark.parametrize(
    ("site", "hook", "blank"), [("pattern", "pattern", 0), ("scores", "attn_scores", -torch.inf)]
)
def test_attention_is_read_over_the_keys_of_the_longest_prompt(llama, site, hook, blank):
    prompts = tiny.prompts(llama)
    read = icl.activations(llama, prompts, site, layers=[1], positions="last", batch_size=1).values[0]
    for index, last in enumerate(prompts.last.tolist()):
        expected = tiny.cached(llama, prompts, index, f"blocks.1.attn.hook_{hook}")[:, last, : last + 1]
        close(read[index, :, : last + 1], expected)
        assert (read[index, :, last + 1 :] == blank).all()


def plain_gradient(model, name, sequences, combine, length):
    """Of ``combine`` of each sequence's log-probability, for a shift that their first tokens share."""
    shifts, logprobs = [], []

    def hook(x, hook):
        if not shifts:
            shifts.append(torch.zeros_like(x[0, :length], requires_grad=True))
        return torch.cat([x[:, :length] + shifts[0], x[:, length:]], 1)

    for prompt in sequences:
        logits = model.run_with_hooks(prompt.inputs, fwd_hooks=[(name, hook)])
        logprobs.append(logits.log_softmax(-1).gather(2, prompt.targets[..., None])[prompt.scored].sum())
    return torch.autograd.grad(combine(*logprobs), shifts[0])[0]


@pytest.mark.parametrize("memory_gb", [1, 1e-5])
@pytest.mark.parametrize("site", NAMES)
def test_gradients_equal_autograd(site, memory_gb):
    model = tiny.model("gemma2")
    prompts = tiny.prompts(model, n=3)
    found = icl.gradients(model, prompts, site, layers=[0, 1], memory_gb=memory_gb)
    hook = "hook_attn_out" if site == "resid_mid" else NAMES[site]  # a shift there is a shift of the stream
    for layer, values in enumerate(found.values):
        name = f"blocks.{layer}.{hook}"
        expected = [
            plain_gradient(model, name, [prompts[i]], lambda x: x, prompts.lengths[i]) for i in range(3)
        ]
        torch.testing.assert_close(values, torch.cat(expected), atol=2e-4, rtol=2e-4)
    assert found.values.abs().max() > 0.01 and all(weight.grad is None for weight in model.parameters())


def test_gradients_of_metrics_that_take_several_passes(llama):
    shown, name = [("hot", "cold")], "blocks.1.hook_resid_post"
    answers = "New York", "xylophone"
    versions = [icl.text_prompts(llama, [(shown, "big", answer)]) for answer in answers]
    length = int(versions[0].last) + 1
    foiled = icl.text_prompts(llama, [(shown, "big", answers[0])], foils=[answers[1]])
    either = icl.text_prompts(llama, [(shown, "big", Answers(answers))])
    for prompts, combine in [(foiled, torch.sub), (either, torch.logaddexp)]:
        found = icl.gradients(llama, prompts, "resid_post", layers=[1]).values[0]
        close(found[:length], plain_gradient(llama, name, versions, combine, length))
    of_answer = plain_gradient(llama, name, versions[:1], lambda x: x, int(versions[0].lengths))
    close(icl.gradients(llama, foiled, "resid_post", layers=[1]).values[0, length:], of_answer[length:])


def test_gradients_of_attention_predict_a_small_change(llama):
    model = icl.load_model(tiny.hf_model("llama"), tokenizer=tiny.tokenizer(), dtype="float64")
    prompts = tiny.prompts(model)
    slopes = icl.gradients(model, prompts, "pattern", layers=[1], positions="last").values[0]
    nudge = icl.Edit("pattern", 1, [2], "last", "add", 1e-4, "labels")
    close(
        icl.sweep(model, prompts, {0: nudge}).values[0] / 1e-4,
        (slopes[:, 2] * prompts.select("labels")).sum(1),
        0.05,
    )


def test_a_metric_may_give_a_number_for_each_position(llama):
    prompts = icl.free_text_prompts(
        llama, [["hot", " cold and wet"], ["a", " b"], ["up", " down", " in", " out"]]
    )
    counts = prompts.scored.sum(1).tolist()

    def losses(logits, targets):
        return torch.nn.functional.cross_entropy(logits, targets, reduction="none")

    expected = torch.full((max(counts), 3), torch.nan)
    for index, count in enumerate(counts):
        prompt = prompts[index]
        expected[:count, index] = losses(
            llama(prompt.inputs)[prompt.scored], prompt.targets[prompt.scored]
        ).detach()
    scores = icl.evaluate(llama, prompts, metric=losses, batch_size=1)
    close(scores.values, expected)
    close(icl.evaluate(llama, prompts, metric="token_logprob").values, -expected)
    swept = icl.sweep(llama, prompts, {"none": [], "mlp": icl.Edit("mlp_out", 1)}, metric=losses)
    with icl.editing(llama, icl.Edit("mlp_out", 1)):
        close(swept.values[1], icl.evaluate(llama, prompts, metric=losses).values - expected)
    assert scores.settings["lower_is_better"] and torch.equal(swept.values[0].isnan(), expected.isnan())
    for metric in (losses, icl.Metric(losses, lower_is_better=True), "token_logprob"):
        with pytest.raises(ValueError, match="gives several"):
            icl.ablate_heads(llama, prompts, metric=metric)
    with pytest.raises(ValueError, match="NaN"):
        icl.evaluate(llama, prompts, metric=lambda logits, _: logits[:, 0] * torch.nan)


def test_a_value_for_each_prompt_follows_it_into_subsets_and_controls(llama):
    prompts, other = tiny.prompts(llama, n=6), tiny.prompts(llama, n=6, seed=1)
    states = icl.activations(llama, other, "resid_post", layers=[1], positions="last").values[0]
    for value in (icl.From(other), states):
        with icl.editing(llama, icl.Edit("resid_post", 1, positions="last", value=value)):
            whole = icl.ablate_heads(llama, prompts)
            curve = icl.ablate_top_heads(llama, prompts, 1, draws=2)
            controls = icl.evaluate_controls(llama, prompts)
            zero_shot = icl.evaluate(llama, prompts.zero_shot())
            with pytest.raises(ValueError, match="each of 6 prompts, but the analysis runs 3"):
                icl.evaluate(llama, prompts[:3])
        close(curve.baseline, whole.baseline[curve.held_out])
        close(curve.values[0], whole.values[curve.heads[0]][curve.held_out])
        close(controls.values[0, controls.conditions.index("zero-shot")], zero_shot.values)
    assert (whole.baseline - icl.evaluate(llama, prompts).values).abs().min() > 1e-3


def test_references_run_under_outer_blocks_only(llama):
    prompts, first, second = (tiny.prompts(llama, seed=seed) for seed in range(3))
    outer = icl.Edit("mlp_out", 0)
    edits = [
        icl.Edit("z", layer, positions="last", value=icl.From(other))
        for layer, other in [(1, first), (2, second)]
    ]
    with icl.editing(llama, outer):
        given = [
            icl.activations(llama, other, "z", layers=[layer], positions="last").values[0]
            for layer, other in [(1, first), (2, second)]
        ]
        with icl.editing(llama, *edits):
            standing = icl.evaluate(llama, prompts).values
        swept = icl.sweep(
            llama,
            prompts,
            {
                "from": edits,
                "given": [icl.Edit("z", 1 + i, positions="last", value=z) for i, z in enumerate(given)],
            },
        )
    close(swept.values[0], swept.values[1])
    close(standing, swept.baseline + swept.values[0])


@pytest.mark.parametrize("question", ["sweep", "activations", "gradients"])
def test_a_stopped_question_goes_on(llama, tmp_path, monkeypatch, question):
    prompts, other = tiny.prompts(llama, n=6), tiny.prompts(llama, n=6, seed=1)
    asked = {"swap": icl.Edit("z", 1, value=icl.Mean(other))} if question == "sweep" else "mlp_post"
    expected = getattr(icl, question)(llama, prompts, asked).values
    monkeypatch.setattr(journal, "_LEAST_SECONDS", 0)
    module = gradients if question == "gradients" else passes
    done, real = [], module.Scored

    def counting(batch, device):
        if len(batch.ids) <= 2 and torch.equal(batch.prompts.inputs, prompts[batch.ids].inputs):
            if len(done) == 2:
                done.append([])
                raise KeyboardInterrupt
            done.append(batch.ids.tolist())
        return real(batch, device)

    with mock.patch.object(module, "Scored", counting):
        with pytest.raises(KeyboardInterrupt), icl.resumable(tmp_path / "progress"):
            getattr(icl, question)(llama, prompts, asked, batch_size=1)
        with icl.resumable(tmp_path / "progress"):
            resumed = getattr(icl, question)(llama, prompts, asked, batch_size=2)
    torch.testing.assert_close(resumed.values, expected, atol=2e-4, rtol=2e-4)
    assert sorted(index for ids in done for index in ids) == list(range(6))
    assert not (tmp_path / "progress").exists()


def test_two_functions_never_share_their_progress(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "_LEAST_SECONDS", 0)
    prompts = tiny.prompts(llama)
    with icl.resumable(tmp_path):
        halved, doubled = (
            icl.sweep(llama, prompts, {0: icl.Edit("z", 1, value=lambda x, f=f: f * x)}) for f in (0.5, 2)
        )
    close(doubled.values, icl.sweep(llama, prompts, {0: icl.Edit("z", 1, operation="scale", value=2)}).values)
    assert not torch.allclose(halved.values, doubled.values)


@pytest.mark.parametrize("scheme", [None, "prefix", "invicl"])
def test_patching_prompts_from_themselves_changes_nothing(llama, scheme):
    """Under metrics that run each prompt with several answers, of one token and of more."""
    items = tiny.prompts(llama).items
    foiled = icl.text_prompts(llama, items, foils=["xylophone", "no", "New York", "yes"])
    either = icl.text_prompts(
        llama, [item._replace(answer=Answers([item.answer, "zebra"])) for item in items]
    )
    for prompts in (foiled, either):
        edit = icl.Edit("resid_post", 1, value=icl.From(prompts))
        close(icl.sweep(llama, prompts, {0: edit}, scheme=scheme).values, torch.zeros(1, 4))
        estimate = icl.estimate_heads(
            llama, prompts, method="resample", reference=prompts, scheme=scheme, check=0
        )
        close(estimate.values, torch.zeros(3, 4, 4), 1e-3)
    with icl.editing(llama, edit):
        written = icl.generate(llama, either.under(scheme), 3)
    assert written == icl.generate(llama, either.under(scheme), 3)


def test_a_mean_is_the_same_in_a_sweep_and_in_a_block(llama):
    prompts = icl.free_text_prompts(llama, [["hot", " yes"], ["up", " no"]], foils=[" xylophone", " zebra"])
    edit = icl.Edit("z", 1, value=icl.Mean(tiny.contrast(llama)[1]))
    swept = icl.sweep(llama, prompts, {0: edit})
    with icl.editing(llama, edit):
        close(icl.evaluate(llama, prompts, metric="logit_diff").values, swept.baseline + swept.values[0])


def test_hidden_keys_have_no_gradient_even_in_inference_mode(llama):
    prompts = tiny.prompts(llama)
    with torch.inference_mode():
        slopes = icl.gradients(llama, prompts, "pattern", layers=[1], positions="labels")
    is_later = torch.arange(prompts.roles.shape[1]) > slopes.position[:, None]
    assert (
        slopes.values[0].transpose(0, 1)[:, ~is_later].any()
        and not slopes.values[0].transpose(0, 1)[:, is_later].any()
    )


def test_a_grid_places_keys_that_are_its_labels(llama):
    swept = icl.sweep(llama, tiny.prompts(llama), {layer: icl.Edit("mlp_out", layer) for layer in (2, 1, 0)})
    assert torch.equal(swept.grid(layer=range(3)).values, swept.values.flip(0))
    close(torch.stack(swept.interval), torch.stack(icl.interval(swept.values)))
