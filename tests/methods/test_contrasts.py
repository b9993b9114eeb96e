"""The user's own clean and corrupted prompts, in every analysis that replaces something."""

import pytest
import tiny
import torch
from tiny import close

import interp_icl as icl

FIVE = "ablate_mlps", "knock_out", "attribute_logits", "patch_heads", "patch_layers"


def plain_margin(model, contexts, source, hooks=lambda index: []):
    """The answer of ``source`` minus its foil, after other contexts."""
    table = tiny.contrast_table(len(source))
    answered, foiled = (
        icl.free_text_prompts(
            model,
            [[item.query, f" {word}"] for item, word in zip(contexts.items, table[column], strict=True)],
        )
        for column in ("answer", "foil")
    )
    return tiny.plain_logprob(model, answered, hooks) - tiny.plain_logprob(model, foiled, hooks)


def patching(model, clean, corrupted, name, unit=slice(None)):
    def hooks(index):
        intact = tiny.cached(model, clean, index, name)[clean.last[index]]

        def put(x, hook):
            x[0, corrupted.last[index], unit] = intact[unit]

        return [(name, put)]

    return hooks


@pytest.mark.parametrize("name", FIVE)
def test_free_text_needs_no_reference_and_says_that_it_has_no_control(llama, name):
    grid = getattr(icl, name)(llama, tiny.contrast(llama)[0])
    assert grid.control is None and grid.values.nan_to_num().abs().max() > 1e-2
    assert "no control" in repr(grid).lower()


@pytest.mark.parametrize("answers", ["the same", "its own"])
def test_patching_scores_the_clean_answer_in_the_corrupted_run(llama, answers):
    clean, corrupted = tiny.contrast(llama)
    reference = corrupted
    if answers == "its own":
        reference = icl.free_text_prompts(llama, [[item.query, " xylophone"] for item in corrupted.items])
    baseline = plain_margin(llama, corrupted, clean)
    layers = icl.patch_layers(llama, clean, reference=reference)
    hooks = patching(llama, clean, corrupted, "blocks.1.hook_resid_post")
    close(
        layers.values[0, 1, layers.columns.index("last")],
        plain_margin(llama, corrupted, clean, hooks) - baseline,
    )
    heads = icl.patch_heads(llama, clean, reference=reference)
    hooks = patching(llama, clean, corrupted, "blocks.2.attn.hook_z", 3)
    close(heads.values[0, 2, 3], plain_margin(llama, corrupted, clean, hooks) - baseline)
    controls = icl.evaluate_controls(llama, clean, reference=reference)
    close(
        controls.values[controls.measures.index("logit_diff"), controls.conditions.index("reference")],
        baseline,
    )


def test_patching_from_one_task_into_another(llama):
    prompts = tiny.prompts(llama)
    other = icl.TextTask.builtin("past-tense").prompts(llama, 4, 3)
    pairs = zip(other.items, prompts.items, strict=True)
    reanswered = icl.text_prompts(llama, [item._replace(answer=clean.answer) for item, clean in pairs])
    grid = icl.patch_layers(llama, prompts, reference=other, positions="last")
    hooks = patching(llama, prompts, reanswered, "blocks.0.hook_resid_post")
    close(
        grid.values[0, 0, 0],
        tiny.plain_logprob(llama, reanswered, hooks) - tiny.plain_logprob(llama, reanswered),
    )
    assert grid.control is not None


def test_patching_between_regression_prompts():
    model = icl.small_model(3, layers=2)
    prompts, other = (icl.RegressionTask(dim=3).prompts(model, 5, 4, seed) for seed in (0, 1))
    grid = icl.patch_layers(model, prompts, reference=other, positions="last")
    errors = [
        (model(run.inputs)[:, -1, 0] - prompts.targets[:, -1]).square().detach() for run in (prompts, other)
    ]
    close(grid.values[0, -1, 0], errors[0] - errors[1])


def test_a_reference_is_the_control_of_knockout_and_attribution(llama):
    clean, corrupted = tiny.contrast(llama)
    for analysis in (icl.knock_out, icl.attribute_logits):
        close(analysis(llama, clean, reference=corrupted).control, analysis(llama, corrupted).values)


def test_attribution_with_foils_is_the_answers_minus_the_foils(llama):
    texts = [["Q: hot\nA:", " yes"], ["up and", " no"]]
    foiled = icl.attribute_logits(llama, icl.free_text_prompts(llama, texts, foils=[" no", " New"]))
    answers = icl.attribute_logits(llama, icl.free_text_prompts(llama, texts))
    foils = icl.attribute_logits(
        llama, icl.free_text_prompts(llama, [[texts[0][0], " no"], [texts[1][0], " New"]])
    )
    close(foiled.values, answers.values - foils.values)
    with pytest.raises(ValueError, match="logit_diff or logprob"):
        icl.attribute_logits(llama, tiny.prompts(llama), metric="accuracy")


def test_mlps_are_resampled_from_the_reference(llama):
    clean, corrupted = tiny.contrast(llama)
    grid = icl.ablate_mlps(llama, clean, method="resample", reference=corrupted)
    hooks = patching(llama, corrupted, clean, "blocks.1.hook_mlp_out")
    close(grid.values[0, 1, 0], plain_margin(llama, clean, clean, hooks) - plain_margin(llama, clean, clean))


def test_the_studies_take_a_contrast(llama):
    clean, corrupted = tiny.contrast(llama, 8)
    circuit = icl.study_circuit(llama, clean, 2, reference=corrupted)
    close(circuit["patched_heads"].values, icl.patch_heads(llama, clean, reference=corrupted).values)
    heads = icl.study_heads(llama, clean, top=2, reference=corrupted)
    close(heads["heads"].values, icl.ablate_heads(llama, clean, reference=corrupted).values)
    for report in (circuit, heads):
        assert "reference" in report["controls"].conditions and "logit_diff" in report.to_html()


def test_a_reference_must_pair_up(llama):
    clean, corrupted = tiny.contrast(llama)
    with pytest.raises(ValueError, match="must pair up"):
        icl.patch_layers(llama, clean, reference=corrupted[:3])
    with pytest.raises(ValueError, match="do not line up"):
        icl.patch_layers(
            llama, clean, reference=corrupted[[1, 2, 3, 4, 5, 0]], positions=clean.select("last")
        )


def test_a_users_metric_leads_the_controls_and_tests_a_vector(llama):
    prompts = tiny.prompts(llama, n=6)

    def first_logit(logits, targets):
        return logits[0, targets[0]]

    controls = icl.evaluate_controls(llama, prompts, metric=first_logit)
    assert controls.measures == ["first_logit()", "logprob", "accuracy"]
    close(controls.values[0, -1], icl.evaluate(llama, prompts.zero_shot(), metric=first_logit).values)
    task = icl.TextTask.builtin("antonym")
    usual, scored = (
        icl.concept_vector(llama, task, method="state", shots=2, n=4, metric=m) for m in ("prob", "logprob")
    )
    assert torch.equal(usual.vector, scored.vector)
    close(usual.series()["2-shot"].log(), scored.series()["2-shot"], 1e-3)


def test_patching_measures_kl_from_the_intact_run(llama):
    clean, corrupted = tiny.contrast(llama)
    grid = icl.patch_layers(llama, clean, reference=corrupted, positions="query", metric="kl")
    apart = []
    for index in range(len(clean)):
        intact, other = (
            llama(side[index].inputs)[side[index].scored].log_softmax(-1) for side in (clean, corrupted)
        )
        apart.append((intact.exp() * (intact - other)).sum().detach())
    close(grid.values[0, -1, 0], -torch.stack(apart))
