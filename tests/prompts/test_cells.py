"""Inputs with several fields, and queries with several right answers."""

import pytest
import tiny
import torch

import interp_icl as icl
from interp_icl.prompts.answers import best_constant

PAIRS = [({"premise": f"p{i}", "hypothesis": "{premise}"}, "yes" if i % 2 else "no") for i in range(6)]


def test_fields_stand_where_the_template_names_them(llama):
    task = icl.TextTask(PAIRS)
    prompts = task.prompts(llama, 2, 2, template="If {hypothesis}, so {premise}? {y}\n")
    flat = icl.TextTask([(f"{x['hypothesis']}, so {x['premise']}", y) for x, y in PAIRS])
    expected = flat.prompts(llama, 2, 2, template="If {x}? {y}\n")
    assert torch.equal(prompts.inputs, expected.inputs) and torch.equal(prompts.roles, expected.roles)
    assert torch.equal(prompts.zero_shot().inputs, expected.zero_shot().inputs)
    assert "\nhypothesis: {premise}\nA:" in "".join(task.prompts(llama, 1, 0).token_names())
    with pytest.raises(ValueError, match=r"must contain \{hypothesis\}"):
        task.prompts(llama, 2, 2, template="{premise} {y}")


def asking(model, answer, **options):
    return icl.text_prompts(
        model, [([("hot", "cold")], "up", answer), ([("hot", "cold")], "big", "no")], **options
    )


def test_any_listed_answer_counts(llama):
    each = torch.stack([tiny.plain_logprob(llama, asking(llama, own)) for own in ("yes", "New York", "no")])
    prompts = asking(llama, ["yes", "New York", "yes no"], choices=["yes", "New York", "no"])
    expected = torch.stack([each[:2, 0].logsumexp(0), each[2, 1]])  # "yes no" is part of "yes"
    tiny.close(icl.evaluate(llama, prompts).values, expected)
    tiny.close(icl.evaluate(llama, prompts, metric="prob").values.log(), expected)
    tiny.close(icl.evaluate(llama, prompts, metric="logit_diff").values[0], each[:2, 0].max() - each[2, 0])
    tiny.close(icl.evaluate_controls(llama, prompts).series()["logprob, with demonstrations"], expected)
    tiny.close(icl.ablate_heads(llama, prompts, metric="logprob").baseline, expected)


def test_accuracy_takes_the_second_answer():
    source = tiny.hf_model("llama")
    [token] = tiny.tokenizer().encode(" yes", add_special_tokens=False)
    source.lm_head.bias = torch.nn.Parameter(100 * torch.eye(600)[token])
    model = icl.load_model(source, tokenizer=tiny.tokenizer())
    assert icl.evaluate(model, asking(model, ["down", "yes"]), metric="accuracy").values.tolist() == [1, 0]


def two_classes(first, second, count=16):
    return icl.TextTask([(f"w{i}", (first, second)[i % 2]) for i in range(count)])


def test_later_answers_are_among_the_default_choices(llama):
    prompts = two_classes(["yes", "up"], ["no", "down"]).prompts(llama, 4, 2)
    items = prompts.origin.items

    def logprob(answer):
        asked = icl.text_prompts(llama, [(own.demonstrations, own.query, answer) for own in items])
        return tiny.plain_logprob(llama, asked)

    lead = logprob("yes").maximum(logprob("up")) - logprob("no").maximum(logprob("down"))
    signs = torch.tensor([1 if own.answer == "yes" else -1 for own in items])
    tiny.close(icl.evaluate(llama, prompts, metric="logit_diff").values, signs * lead)


def test_controls_know_later_answers(llama):
    always_c = two_classes(["a", "c"], ["b", "c"]).prompts(llama, 8, 2)
    assert best_constant(always_c).tolist() == [1] * 8
    outputs = [["big", "large"], ["large", "big"], ["small", "little"], ["little", "small"]]
    task = icl.TextTask([(f"w{i}", outputs[i % 4]) for i in range(16)])
    assert task.prompts(llama, 16, 4).shuffled().settings["labels_right"] == 0


def test_pairs_that_differ_in_a_later_answer_stay_apart(llama):
    task = icl.TextTask([("a", ["x", "y"]), ("a", ["x", "z"]), ("b", ["u", "v"])])
    assert {own.answer.each[1] for own in task.prompts(llama, 3, 0).origin.items} == set("yzv")


def test_fields_with_the_names_of_the_usual_slots(llama):
    task = icl.TextTask([({"x": "a", "z": "b"}, "c")])
    assert "a so b" in "".join(task.prompts(llama, 1, 0, template="{x} so {z} {y}\n").token_names())
    with pytest.raises(ValueError, match="another name"):
        icl.TextTask([({"y": "a", "z": "b"}, "c")]).prompts(llama, 1, 0, template="{z} {y}\n")
    with pytest.raises(ValueError, match="not both"):
        icl.TextTask(PAIRS).prompts(llama, 1, 0, template="{x} {premise} {hypothesis} {y}\n")


def test_an_added_special_token_is_refused_in_a_pair(llama):
    with pytest.raises(ValueError, match="control token"):
        icl.TextTask([("a<|turn|>b", "c")]).prompts(llama, 1, 0)


@pytest.mark.parametrize("options", [{"heads": 1, "layer": 0}, {"method": "soft-tokens"}])
def test_a_concept_vector_from_fields_and_several_answers(llama, options):
    task = icl.TextTask([({"a": f"p{i}", "b": "q"}, [f"r{i}", f"s{i}"]) for i in range(30)])
    vector = icl.concept_vector(llama, task, shots=2, n=4, layout={"template": "{a} so {b} {y}\n"}, **options)
    assert "does not work" in repr(vector)
