"""Tokens by name, foils, and what prompts give back."""

import pytest
import tiny
import torch
from tiny import close

import interp_icl as icl

ITEM = [("hot", "cold"), ("big apple", "New York")], "up", "down below"


def text(model, prompts, positions, index=0):
    return model.tokenizer.decode(prompts.inputs[index][prompts.select(positions)[index]])


def test_every_role_and_demonstration_has_a_name(llama):
    prompts = icl.text_prompts(llama, [ITEM], template="{x}>{y};", instruction="Go.\n")
    expected = {
        "bos": "<|end|>",
        "instruction": "Go.\n",
        "template": ">;>;",
        "inputs": "hotbig apple",
        "labels[0]": "cold",
        "labels[-1]": "New York",
        "demonstrations[1]": "big apple>New York;",
        "template[0]+last": ">;>",
        "query_input": "up",
        "query_template": ">",
        "inputs[1].last": prompts.token_names()[int(prompts.token_at("inputs", 1).nonzero()[0, 1])],
        icl.Role.LABEL: "coldNew York",
    }
    assert {name: text(llama, prompts, name) for name in expected} == expected
    assert text(llama, prompts, "answer") and "down below".startswith(text(llama, prompts, "answer"))
    roles = torch.stack([prompts.select(role) for role in icl.Role if role != icl.Role.PAD])
    assert torch.equal(roles.sum(0).bool(), prompts.select("all")) and roles.sum(0).max() == 1
    assert int(prompts.select("labels.last").sum()) == 2


@pytest.mark.parametrize("name", ["label", "query[0]", "labels[x]", "", "labels+"])
def test_unknown_names_are_refused(llama, name):
    with pytest.raises(ValueError, match=r"Unknown positions|can follow only"):
        tiny.prompts(llama).select(name)


def test_a_selection_carries_over_to_controls(llama):
    prompts = tiny.prompts(llama, shots=3)
    grid = icl.ablate_mlps(llama, prompts, positions=["labels[1]", icl.Role.TEMPLATE], method="zero")
    unrelated = prompts.random_labels(1)
    assert not torch.equal(unrelated.lengths, prompts.lengths) and grid.columns == ["labels[1]", "template"]
    where = (unrelated.roles == icl.Role.LABEL) & (unrelated.demos == 1)

    def hooks(index):
        return [("blocks.0.hook_mlp_out", lambda x, hook: x.masked_fill(where[index, : x.shape[1], None], 0))]

    close(
        grid.control[0, 0, 0],
        tiny.plain_logprob(llama, unrelated, hooks) - tiny.plain_logprob(llama, unrelated),
    )
    assert icl.ablate_mlps(llama, prompts, positions=prompts.select("labels")).control is None


def test_prompts_give_back_their_content(llama):
    prompts = tiny.prompts(llama, shots=3)
    assert torch.equal(icl.text_prompts(llama, prompts[1:].items).inputs, prompts[1:].inputs)
    [item] = icl.text_prompts(llama, [ITEM]).items
    assert (list(item.demonstrations), item.query, item.answer) == ITEM
    assert prompts.zero_shot().items[0] == prompts.items[0]._replace(demonstrations=())
    assert icl.free_text_prompts(llama, [["hot", " cold"]]).items == [((), "hot", " cold")]
    small = icl.small_model(2)
    examples = icl.RegressionTask(dim=2).prompts(small, 3, 4)
    shown, query, answer = examples.items[1]
    assert torch.equal(torch.stack([x for x, _ in shown]), examples.xs[1, :4])
    assert torch.equal(query, examples.xs[1, 4]) and answer == examples.noiseless[1, 4]


@pytest.mark.parametrize("bos", [True, False])
def test_spans_follow_their_text_whatever_its_length(llama, bos):
    texts = [["If hot met cold, cold was", " hot"], ["If xylophone met up, up was", " xylophone"]]
    spans = {"first": ["hot", "xylophone"], "again": [("cold", 1), ("up", -1)]}
    prompts = icl.free_text_prompts(llama, texts, spans=spans, bos=bos)
    assert [text(llama, prompts, "first", index) for index in (0, 1)] == [" hot", "xylophone"]
    assert text(llama, prompts[1], "again") == " up"
    assert prompts.token_names()[int(prompts.select("again")[0].nonzero()[0]) - 1] == ","
    swapped = icl.activations(llama, prompts[[1, 0]], "resid_pre", layers=[1], positions="first.last").values[
        0
    ]
    variants = {
        "from": icl.Edit("resid_pre", 1, positions="first.last", value=icl.From(prompts[[1, 0]])),
        "given": icl.Edit("resid_pre", 1, positions="first.last", value=swapped),
        "mean": icl.Edit("resid_pre", 1, positions="first", value=icl.Mean(prompts)),
        "given mean": icl.Edit(
            "resid_pre",
            1,
            positions="first",
            value=icl.activations(llama, prompts, "resid_pre", layers=[1], positions="first")
            .values[0]
            .mean(0),
        ),
    }
    effects = icl.sweep(llama, prompts, variants).values
    close(effects[::2], effects[1::2])
    assert effects.abs().min() > 1e-3
    with icl.editing(llama, icl.Edit("mlp_out", 0, positions="again")):
        assert icl.generate(llama, prompts, 2) == icl.generate(llama, prompts, 2, fast=False)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"spans": {"name": ["cold"]}}, "occurs 2 times"),
        ({"spans": {"name": [("cold", 2)]}}, "between -2 and 1"),
        ({"spans": {"name": ["wet"]}}, "not in its text"),
        ({"spans": {"last": ["met"]}}, "none of"),
        ({"spans": {"name": "met"}}, "for each of the 1 prompts"),
        ({"foils": [" hot"]}, "same tokens"),
        ({"foils": ["cold"]}, "starts with a space"),
        ({"foils": " cold"}, "for each of the 1 prompts"),
    ],
)
def test_bad_spans_and_foils(llama, options, message):
    with pytest.raises(ValueError, match=message):
        icl.free_text_prompts(llama, [["If cold met cold it was", " hot"]], **options)


@pytest.mark.parametrize(
    "pairs", [[(" yes", " no"), (" no", " New")], [(" yes", " xylophone"), (" New York", " no")]]
)
def test_logit_diff_is_the_answer_minus_its_foil(llama, pairs):
    contexts = ["Q: hot\nA:", "up and"]
    answered, foiled = (
        icl.free_text_prompts(
            llama, [[context, pair[side]] for context, pair in zip(contexts, pairs, strict=True)]
        )
        for side in (0, 1)
    )
    expected = tiny.plain_logprob(llama, answered) - tiny.plain_logprob(llama, foiled)
    texts = [[item.query, item.answer] for item in answered.items]
    prompts = icl.free_text_prompts(llama, texts, foils=[foil for _, foil in pairs])
    close(icl.evaluate(llama, prompts, metric="logit_diff", batch_size=1).values, expected)
    close(icl.evaluate(llama, prompts[1], metric="logit_diff").values, expected[1:])
    close(icl.evaluate(llama, prompts, metric="label_accuracy").values, (expected > 0).float())
    assert icl.ablate_heads(llama, prompts).settings["metric"] == "logit_diff"


def test_an_answer_does_not_count_the_outputs_that_go_on_to_its_foil(llama):
    short, long = (
        tiny.plain_logprob(llama, icl.free_text_prompts(llama, [["In", answer]]))
        for answer in (" New", " New York")
    )
    prompts = icl.free_text_prompts(llama, [["In", " New"]], foils=[" New York"])
    close(icl.evaluate(llama, prompts, metric="logit_diff").values, (short.exp() - long.exp()).log() - long)


def test_foils_of_pairs_stay_through_controls_and_mixing(llama):
    items = tiny.prompts(llama).items
    foils = [item.query for item in items]
    prompts = icl.text_prompts(llama, items, foils=foils)
    for version in (prompts, prompts.shuffled(), icl.mixed_prompts([prompts[:1], prompts[1:]])):
        copied = icl.text_prompts(llama, [item._replace(answer=item.query) for item in version.items])
        expected = tiny.plain_logprob(llama, version) - tiny.plain_logprob(llama, copied)
        close(icl.evaluate(llama, version, metric="logit_diff").values, expected)


def test_mixed_prompts_get_a_row_for_each_task(llama):
    parts = [
        icl.TextTask.builtin(name).prompts(llama, n, 2) for name, n in [("antonym", 4), ("past-tense", 6)]
    ]
    table = icl.evaluate(llama, icl.mixed_prompts(parts)).to_frame().set_index("task")
    for part in parts:
        alone = icl.evaluate(llama, part)
        assert table.loc[part.settings["task"], ["mean", "low", "high"]].tolist() == pytest.approx(
            [alone.mean, *alone.interval], abs=1e-3
        )


def test_text_is_matched_on_its_own_side_of_a_span(llama):
    texts = {"hot": "yes no hot New York cold no", "up": "yes no up York no"}
    prompts, donors = (
        icl.free_text_prompts(llama, [[text, " yes"]], spans={"word": [word], "phrase": [f"no {word}"]})
        for word, text in texts.items()
    )
    with icl.editing(llama, icl.Edit("resid_pre", 0, value=icl.From(donors))):
        states = icl.activations(llama, prompts, "resid_pre", layers=[0]).values[0]
    embeddings = icl.activations(llama, donors, "resid_pre", layers=[0])
    taken = [embeddings.tokens[index] for index in torch.cdist(states, embeddings.values[0]).argmin(1)]
    assert "".join(taken) == "<|end|>yes no up up York York York York no"  # "hot" and "cold" have two tokens
