"""Classification, calibration and curves on text, against whole prompts run one by one."""

import json
import random

import pandas as pd
import pytest
import tiny
import torch
from sklearn.metrics import confusion_matrix

import interp_icl as icl
from interp_icl.engine.plans import calibration
from interp_icl.engine.runner import Engine

WORDS = [word for word, _ in icl.TextTask.builtin("antonym").pairs]
ONE_TOKEN, SEVERAL = ["yes", "no", "New"], ["New York", "New Delhi", "no"]


def task_of(labels, seed=0, size=30):
    rng = random.Random(seed)
    return icl.TextTask([(word, rng.choice(labels)) for word in WORDS[:size]])


@torch.no_grad()
def plain_scores(model, demonstrations, query, labels):
    """Each label's log-probability, from a whole text of its own."""
    start = "".join(f"Q: {x}\nA: {y}\n\n" for x, y in demonstrations) + f"Q: {query}\nA:"
    context = len(model.tokenizer(start, add_special_tokens=False)["input_ids"])
    scores = []
    for label in labels:
        tokens = torch.tensor(
            [0, *model.tokenizer(f"{start} {label}", add_special_tokens=False)["input_ids"]]
        )
        logprobs = model(tokens[None])[0, :-1].log_softmax(-1).gather(1, tokens[1:, None])
        scores.append(logprobs[context:].sum())
    return torch.stack(scores)


def plain_accuracy(model, items, labels):
    chosen = [labels[plain_scores(model, *item[:2], labels).argmax()] for item in items]
    return torch.tensor([label == item.answer for label, item in zip(chosen, items, strict=True)]).float()


@pytest.mark.parametrize("labels", [ONE_TOKEN, SEVERAL])
@pytest.mark.parametrize("name", ["gpt2", "llama", "bloom"])
def test_classification_and_calibration(name, labels):
    model = tiny.model(name)
    prompts = task_of(labels).prompts(model, 6, 3, sets=2)
    found = icl.classify(model, prompts)
    _, [divided] = Engine(model).follow(calibration(prompts), prompts)
    divided = divided[:, [found.classes.index(label) for label in labels]].log_softmax(1)
    raw, calibrated = [], []
    for index, (shown, query, _) in enumerate(prompts.items):
        scores = plain_scores(model, shown, query, labels)
        prior = sum(plain_scores(model, shown, blank, labels).softmax(0) for blank in ("N/A", "", "[MASK]"))
        tiny.close(divided[index], (scores - prior.log()).log_softmax(0), 1e-3)
        raw.append(labels[scores.argmax()])
        calibrated.append(labels[(scores.softmax(0) / prior).argmax()])
    truth = [item.answer for item in prompts.items]
    for condition, chosen in {"with demonstrations": raw, "calibrated": calibrated}.items():
        expected = confusion_matrix(truth, chosen, labels=found.classes)
        assert (found.confusion(condition).to_numpy() == expected).all()
        is_right = (pd.Series(chosen) == pd.Series(truth)).astype(float)
        for label, accuracy in is_right.groupby(truth).mean().items():
            assert found.sel(measure=f"accuracy on {label}", condition=condition).mean == pytest.approx(
                accuracy
            )
        assert found.by_set()[condition].tolist() == pytest.approx([is_right[:6].mean(), is_right[6:].mean()])
    for row, metric in enumerate(["label_accuracy", "calibrated_accuracy"]):
        tiny.close(icl.evaluate(model, prompts, metric=metric).values, found.values[0, row])


def test_a_small_model_is_classified_without_calibration():
    model = icl.small_model(3, classes=4)
    prompts = icl.RegressionTask("concepts", dim=3, pool=2).prompts(model, 32, 4)
    found = icl.classify(model, prompts)
    assert "calibrated" not in found.conditions
    tiny.close(found.values[0, 0], icl.evaluate(model, prompts, metric="accuracy").values)


@pytest.mark.parametrize("labels", [ONE_TOKEN, SEVERAL])
@pytest.mark.parametrize("drawing", [{}, {"sets": 2}])
def test_curves(llama, labels, drawing):
    prompts = task_of(labels).prompts(llama, 5, 3, **drawing)
    curves = icl.error_curves(llama, prompts, seed=1)
    assert curves.x.tolist() == [0, 1, 2, 3]
    versions = {
        "true labels": (prompts, labels),
        "labels drawn at random": (prompts.drawn_labels(1), labels),
        "symbol labels": (prompts.with_symbols(1), "@#$"),
    }
    for line, (version, offered) in versions.items():
        for shots in range(4):
            items = [item._replace(demonstrations=item.demonstrations[:shots]) for item in version.items]
            tiny.close(curves[line][shots], plain_accuracy(llama, items, offered))


def test_curves_in_parts_are_the_same(llama, monkeypatch):
    prompts = task_of(SEVERAL).prompts(llama, 7, 2)
    whole = icl.error_curves(llama, prompts, metric="logit_diff")
    monkeypatch.setattr("interp_icl.methods.scoring.curves._PROMPTS_AT_ONCE", 3)
    tiny.close(icl.error_curves(llama, prompts, metric="logit_diff").values, whole.values)


def test_wrong_labels(llama):
    prompts = task_of(ONE_TOKEN).prompts(llama, 6, 4)
    found = icl.wrong_labels(llama, prompts, [0, 0.5, 1])
    for row, share in enumerate([0, 0.5, 1]):
        expected = plain_accuracy(llama, prompts.partly_wrong(share).items, ONE_TOKEN)
        tiny.close(found["some labels wrong"][row], expected)


def test_coin_flips_are_neither_known_nor_learnt(llama):
    tasks = [task_of(["yes", "no"], seed, 100) for seed in range(10)]
    found = [icl.error_curves(llama, task.prompts(llama, 48, 2), shots=[0, 2]) for task in tasks]
    assert not any(curves.learns or curves.recognises for curves in found)
    assert "No clear sign of learning" in repr(found[0])


def test_smollm2_learns_symbols_for_animals_and_countries():
    model = icl.load_model("HuggingFaceTB/SmolLM2-135M")
    task = icl.TextTask.builtin("animal-or-country")
    prompts = task.prompts(model, 32, 4, balanced=True, template="{x}: {y}\n")
    curves = icl.error_curves(model, prompts, shots=[0, 4])
    assert curves.learns and curves.recognises and curves["symbol labels"][-1].mean() > 0.85


def test_attention_by_class(llama):
    prompts = task_of(SEVERAL).prompts(llama, 5, 4, balanced=True)
    found = icl.attention_shares(llama, prompts, [(1, 2)], by="class")
    for index, item in enumerate(prompts.items):
        row = tiny.cached(llama, prompts, index, "blocks.1.attn.hook_pattern")[2, prompts.last[index]]
        shares = dict.fromkeys(SEVERAL, 0.0)
        for demo, (_, label) in enumerate(item.demonstrations):
            shares[label] += float(row[prompts.select(f"labels[{demo}]")[index, : len(row)]].sum())
        own = shares[item.answer]
        shares |= {"the answer's class": own, "other classes": sum(shares.values()) - own}
        tiny.close(found.values[0, 0, :, index], torch.tensor([shares[column] for column in found.columns]))


def test_eval_puts_models_and_tasks_in_one_figure(command, model_folder, tmp_path):
    (tmp_path / "twin").symlink_to(model_folder)
    line = f"eval --model {model_folder} --task animal-or-country --n 6 --shots 2"
    code, printed, _ = command(f"{line} --balanced --out one")
    model = icl.load_model(model_folder)
    prompts = icl.TextTask.builtin("animal-or-country").prompts(model, 6, 2, balanced=True)
    assert code == 0 and "sign of learning" in printed and icl.load_result("one/classes").classes
    tiny.close(icl.load_result("one").values, icl.error_curves(model, prompts).values)

    code, printed, _ = command(f"{line} --model twin --task topic --sets 2 --out four --json")
    joined = icl.load_result("four")
    assert code == 0 and len(json.loads(printed)["results"]) == 9
    assert list(joined.labels) == ["model", "task", "line", "shots"]
    assert [len(axes.lines) for axes in joined.plot().axes] == [4] * 4
    code, _, error = command(f"{line} --shift scale=2")
    assert code == 1 and "for a training run" in error


@pytest.mark.parametrize(
    ("job", "message"),
    [
        (lambda model, prompts: icl.error_curves(model, prompts, learners=["ridge"]), "for small models"),
        (lambda model, prompts: icl.error_curves(model, prompts, shots=[5]), "between 0 and 2"),
        (lambda model, prompts: icl.error_curves(model, prompts.zero_shot()), "at least 1"),
        (lambda model, prompts: icl.error_curves(model, prompts, metric="kl"), "what edits change"),
        (lambda model, prompts: icl.classify(model, prompts).by_set(), "sets="),
        (lambda model, _: icl.classify(model, tiny.prompts(model)), "between 2 and 64"),
    ],
)
def test_bad_input_is_named(llama, job, message):
    with pytest.raises(ValueError, match=message):
        job(llama, task_of(ONE_TOKEN).prompts(llama, 4, 2))
