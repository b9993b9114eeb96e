"""Inputs with several fields, and queries with several right answers."""

import pytest
import tiny
import torch

import interp_icl as icl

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
