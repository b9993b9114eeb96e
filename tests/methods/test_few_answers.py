"""A task with few answers is measured by the choice among them."""

import pytest
import tiny
import torch
from tiny import close

import interp_icl as icl

WORDS = [word for word, _ in icl.TextTask.builtin("antonym").pairs[:30]]
HEADS = [(0, 1), (2, 3)]


def task(*labels):
    return icl.TextTask([(word, labels[index % len(labels)]) for index, word in enumerate(WORDS)])


def answering(model, prompts, answers):
    items = [
        (shown, query, answer)
        for (shown, query, _), answer in zip(prompts.origin.items, answers, strict=True)
    ]
    return icl.text_prompts(model, items)


def flipped(model, prompts, labels):
    return answering(model, prompts, [labels[item.answer == labels[0]] for item in prompts.origin.items])


@pytest.mark.parametrize("labels", [("yes", "no"), ("New York", "no")])
def test_the_controls_lead_with_the_choice_among_labels(llama, labels):
    prompts = task(*labels).prompts(llama, 9, 2)
    controls = icl.evaluate_controls(llama, prompts)
    found = controls.series()
    for name, version in {"with demonstrations": prompts, "zero-shot": prompts.zero_shot()}.items():
        margin = tiny.plain_logprob(llama, version) - tiny.plain_logprob(
            llama, flipped(llama, version, labels)
        )
        close(found[f"logit_diff, {name}"], margin)
        close(found[f"label_accuracy, {name}"], (margin > 0).float())
    answers = [item.answer for item in prompts.origin.items]
    assert found["label_accuracy, commonest answer"].sum() == max(map(answers.count, labels))
    assert controls.shown()["measure"].iloc[0] == "label_accuracy"


@pytest.mark.parametrize("labels", [("yes", "no"), ("New York", "no")])
def test_effects_contrast_the_labels_by_default(llama, labels):
    prompts = task(*labels).prompts(llama, 4, 2)
    right, wrong = (
        tiny.plain_effects(llama, own, HEADS, own.select("last"))
        for own in (prompts, flipped(llama, prompts, labels))
    )
    for positions in ("last", prompts.select("last")):
        effects = icl.ablate_heads(llama, prompts, method="zero", positions=positions)
        close(torch.stack([effects.values[head] for head in HEADS]), right - wrong)
    options = {"positions": prompts.select("labels")}
    results = [
        icl.estimate_heads(llama, prompts, **options),
        icl.patch_paths(llama, prompts, HEADS, **options),
    ]
    results += [
        job(llama, prompts) for job in (icl.patch_heads, icl.patch_layers, icl.knock_out, icl.ablate_mlps)
    ]
    assert {result.settings["metric"] for result in results} == {"logit_diff"}
    assert icl.ablate_heads(llama, tiny.prompts(llama)).settings["metric"] == "logprob"


@pytest.mark.parametrize("labels", [("yes", "no"), ("New York", "New Delhi"), ("1", "2")])
def test_attribution_to_the_wrong_label_is_the_opposite(llama, labels):
    prompts = task(*labels).prompts(llama, 6, 2)
    right, wrong = (
        icl.attribute_logits(llama, own).values for own in (prompts, flipped(llama, prompts, labels))
    )
    close(right, -wrong)
    assert right.abs().max() > 0.1


def test_attribution_sums_to_the_difference_between_the_labels(llama):
    prompts = task("yes", "no").prompts(llama, 1, 2)
    cache = llama.run_with_cache(prompts.inputs)[1]
    final, embedded = cache["blocks.2.hook_out"][0, -1], cache["blocks.0.hook_in"][0, -1]
    right, wrong = (own.targets[0, -1] for own in (prompts, flipped(llama, prompts, ("yes", "no"))))
    direction = (
        (llama.W_U[:, right] - llama.W_U[:, wrong]) * llama.ln_final.weight / final.square().mean().sqrt()
    )
    total = icl.attribute_logits(llama, prompts).values.sum() + embedded @ direction
    close(total, icl.evaluate(llama, prompts, metric="logit_diff").values[0], 1e-3)


def test_the_top_of_an_attribution_holds_only_heads(llama):
    result = icl.attribute_logits(llama, tiny.prompts(llama))
    assert sorted(result.top(99)) == tiny.all_heads(llama) and "MLP" in set(result.to_frame()["head"])


def test_a_choice_that_begins_another_does_not_count_its_probability(llama):
    prompts = icl.text_prompts(llama, [([("one", "1")], "ten", "10")])
    shorter = icl.text_prompts(llama, [([("one", "1")], "ten", "1")], choices=["1", "10"])
    long, short = (tiny.plain_logprob(llama, own) for own in (prompts, shorter))
    close(icl.evaluate(llama, prompts, metric="logit_diff").values, long - (short.exp() - long.exp()).log())


def test_mixed_tasks_choose_among_their_own_labels(llama):
    parts = [task(*labels).prompts(llama, 4, 2) for labels in (("yes", "no"), ("New", "York"))]
    expected = torch.cat([icl.evaluate(llama, part, metric="logit_diff").values for part in parts])
    close(icl.evaluate(llama, icl.mixed_prompts(parts), metric="logit_diff").values, expected)


@pytest.mark.parametrize("template", ["Q: {x}\nA: {y}\n\n", "{x} {y}\n", "{x} is Ne{y}\n"])
def test_every_answer_starts_at_the_same_place(llama, template):
    answers = ["w", "été", "7", "yes"]
    prompts = icl.text_prompts(llama, [([("a", "été")], "b", own) for own in answers], template=template)
    assert (
        len({tuple(row[: last + 1].tolist()) for row, last in zip(prompts.inputs, prompts.last, strict=True)})
        == 1
    )
    assert "".join(prompts.origin.target_names(prompts, 2)).startswith(" ")


def test_a_space_that_merges_with_no_answer_is_the_last_token(llama):
    prompts = task("1", "2").prompts(llama, 4, 2)
    assert prompts.token_names()[-1] == " " and prompts.most_scored == 1
    assert icl.ablate_heads(llama, prompts, positions="last").values[-1].abs().min() > 0


def test_a_space_that_ends_free_text_is_scored_with_its_target(llama):
    apart, joined = (icl.free_text_prompts(llama, [own]) for own in (["A: ", "été"], ["A:", " été"]))
    assert torch.equal(apart.scored, joined.scored)


@pytest.mark.pretrained
def test_gpt2_scores_a_lone_space():
    model = icl.load_model("openai-community/gpt2")

    def logprob(text):
        context, whole = (
            model.tokenizer(f"<|endoftext|>Q: train\nA:{end}", add_special_tokens=False)["input_ids"]
            for end in ("", text)
        )
        logprobs = model(torch.tensor([whole]))[0].log_softmax(-1)
        return sum(logprobs[place - 1, whole[place]] for place in range(len(context), len(whole)))

    prompts = icl.text_prompts(model, [([], "train", "train")], choices=["train", "été"])
    close(
        icl.evaluate(model, prompts, metric="logit_diff").values[0], logprob(" train") - logprob(" été"), 1e-3
    )
