"""Function-vector scores, the ICL score, and the study of both kinds of head."""

from pydoc_data.topics import topics

import pytest
import tiny
import torch

import interp_icl as icl

TEXT = topics["specialnames"]


def mixed(model, n=3):
    names = "antonym", "past-tense", "capitalize", "country-capital"
    return icl.mixed_prompts([icl.TextTask.builtin(name).prompts(model, n, 3) for name in names])


def test_function_vector_scores(llama):
    prompts = mixed(llama)[:6]
    shuffled = prompts.shuffled(4)
    found = icl.function_vector_scores(llama, prompts, seed=4)
    for values, source in [(found.values, prompts), (found.control, shuffled)]:
        z = [tiny.cached(llama, source, i, "blocks.1.attn.hook_z")[source.last[i]] for i in range(6)]
        others = [(sum(z[index // 3 * 3 :][:3]) - z[index]) / 2 for index in range(6)]
        hooks = tiny.setting_heads([(1, 2)], shuffled.select("last"), lambda i, _, others=others: others[i])
        patched, intact = tiny.plain_logprob(llama, shuffled, hooks), tiny.plain_logprob(llama, shuffled)
        torch.testing.assert_close(values[0, 1, 2], patched.exp() - intact.exp(), rtol=1e-2, atol=1e-8)
    assert found.top(1) == [divmod(int(found.mean.argmax()), 4)]


def test_a_small_model_needs_tasks_that_repeat():
    model = icl.small_model(3)
    found = icl.function_vector_scores(
        model, icl.RegressionTask(dim=3, pool=2).prompts(model, 16, 4, seen=True)
    )
    assert found.merit[found.top(1)[0]] == -found.mean.min()
    with pytest.raises(ValueError, match="2 different queries of each task"):
        icl.function_vector_scores(model, icl.RegressionTask(dim=3).prompts(model, 16, 4))


@torch.no_grad()
def test_icl_score(llama):
    tokens = llama.tokenizer(TEXT[:400], add_special_tokens=False)["input_ids"]
    text = llama.tokenizer.decode(tokens[:65])
    found = icl.icl_score(llama, [text, "too short"], early=5, late=30, window=3)
    first, second = tokens[:31], tokens[31:62]

    def losses(passage):
        ids = torch.tensor([0, *passage])
        each = -llama(ids[None])[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
        return each[3:6].mean(), each[28:31].mean()

    expected = []
    for own, other in [(first, second), (second, first)]:
        early, late = losses(own)
        expected.append([late - early, losses(other[:25] + own[25:])[1] - early])
    tiny.close(found.values[0].T[found.values[0, 0].argsort()], torch.tensor(sorted(expected)), 1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"texts": "notes.txt", "late": 100}, "at least 2 different passages"),
        ({"texts": [3], "late": 100}, "list of strings"),
        ({"texts": TEXT}, "context holds 256"),
        ({"texts": TEXT, "late": 60}, "late must be at least 71"),
    ],
)
def test_bad_texts_are_named(llama, options, message):
    with pytest.raises(ValueError, match=message):
        icl.icl_score(llama, **options)


def test_the_study_ranks_and_ablates_on_different_tasks(model_folder, tmp_path):
    model = icl.load_model(model_folder)
    prompts = mixed(model, 4)
    report = icl.study_head_kinds(
        model, prompts, texts=TEXT, passages=2, share=0.25, metric="logprob", draws=3
    )
    effects, overlap = report["few_shot"], report["overlap"]
    ranked_on, ablated_on = (effects.settings[key]["task"].split(" + ") for key in ("ranked on", "prompts"))
    assert len(ranked_on) == len(ablated_on) == 2 and not set(ranked_on) & set(ablated_on)
    groups = {name: list(map(tuple, heads)) for name, heads in effects.groups.items()}
    assert groups["induction"] == icl.score_heads(model, prompts).top(3, "induction")
    assert groups["function-vector"] == report["function_vector"].top(3)
    assert groups["induction"][0] not in groups["function-vector only"] and len(groups["induction only"]) == 3
    assert set(overlap.shared) == set(groups["induction"]) & set(groups["function-vector"])
    tasks, names = prompts.origin.mixed_tasks()
    held_out = prompts[[index for index, task in enumerate(tasks) if names[task] in ablated_on]]
    tiny.close(effects.values, icl.ablate_groups(model, held_out, groups, positions="last", draws=1).values)
    tiny.close(report["icl_score"].baseline, icl.icl_score(model, TEXT, n=2).values[0, 0], 1e-3)
    assert "No group clearly does more harm" in repr(effects)  # the weights are random
    report.save(tmp_path / "kinds")
    assert repr(icl.load_result(tmp_path / "kinds/overlap")) == repr(overlap)
