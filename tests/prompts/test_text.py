import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st

import interp_icl as icl
from interp_icl import Role

ITEM = ([("hot", "cold"), ("big", "small")], "up", "down")


def text(prompts, mask):
    return tiny.tokenizer().decode(prompts.inputs[mask])


def whole(prompt):
    return text(prompt, prompt.real) + tiny.tokenizer().decode(prompt.targets[prompt.scored][-1:])


def test_the_default_prompt(llama):
    prompts = icl.text_prompts(llama, [ITEM])
    ids = [0, *tiny.tokenizer().encode("Q: hot\nA: cold\n\nQ: big\nA: small\n\nQ: up\nA: down")]
    assert prompts.inputs[0].tolist() == ids[:-1]
    assert text(prompts, prompts.select("last")) == ":"
    assert text(prompts, prompts.select("query") & (prompts.roles != Role.ANSWER)) == "Q: up\nA:"
    assert text(prompts, prompts.select("inputs")) == " hot big"
    assert text(prompts, prompts.demos == 1) == "Q: big\nA: small\n\n"
    assert r"<|end|>|Q|:|" in str(prompts) and "".join(prompts.token_names()) == text(prompts, prompts.real)


cells = st.sampled_from(["ice cream", "dessert", "café", "咖啡", "a", "NA", "007", "{x}", "{y}", "{0}", "Q:"])


@given(
    st.lists(st.tuples(cells, cells), min_size=1, max_size=4),
    st.sampled_from(["{x} {y}\n", '{{"{x}" -> {y}\n']),
)
def test_spans_hold_exactly_their_text(pairs, template):
    *demonstrations, (query, answer) = pairs
    prompts = icl.text_prompts(tiny.model("llama"), [(demonstrations, query, answer)], template=template)
    for demo, (x, y) in enumerate(demonstrations):
        assert text(prompts, prompts.select("inputs") & (prompts.demos == demo)).strip() == x
        assert text(prompts, prompts.select("labels") & (prompts.demos == demo)).strip() == y
    assert text(prompts, prompts.roles == Role.QUERY_INPUT).strip() == query
    assert tiny.tokenizer().decode(prompts.targets[prompts.scored]).strip() == answer


def test_bos_is_explicit_and_never_doubled(llama):
    def start(**options):
        return icl.text_prompts(llama, [ITEM], **options).inputs[0, :2].eq(0).tolist()

    assert start() == start(template="<|end|>{x} {y}") == start(instruction="<|end|>Go") == [True, False]
    assert start(bos=False) == [False, False]


def test_instruction_and_chat(llama):
    assert whole(icl.text_prompts(llama, [ITEM], instruction="Opposites.")).startswith(
        "<|end|>Opposites.\n\nQ: hot"
    )
    prompts = icl.text_prompts(llama, [ITEM], template="{x}?{y}", instruction="Opposites.", chat=True)
    turns = zip(
        ["system", *["user", "assistant"] * 3],
        ["Opposites.", "hot?", "cold", "big?", "small", "up?"],
        strict=False,
    )
    messages = [{"role": role, "content": content} for role, content in turns]
    expected = tiny.tokenizer().apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    assert whole(prompts) == expected + "down"
    assert text(prompts, prompts.demos == 0) == "<|turn|>user\nhot?<|end|>\n<|turn|>assistant\ncold<|end|>\n"


def test_controls_change_only_the_labels(llama):
    prompts = tiny.prompts(llama, n=6, shots=4, shared=True)
    shuffled, unrelated, bare = prompts.shuffled(), prompts.random_labels(), prompts.zero_shot()
    for version in (shuffled, unrelated, bare):
        assert text(version, version.select("query")) == text(prompts, prompts.select("query"))
    for version in (shuffled, unrelated):
        assert text(version, version.select("inputs")) == text(prompts, prompts.select("inputs"))
        assert version.settings["shared"]
    old, new, other = (text(p[0], p[0].select("labels")).split() for p in (prompts, shuffled, unrelated))
    assert sorted(old) == sorted(new) and all(a != b for a, b in zip(old, new, strict=True))
    assert not set(other) & {y for _, y in icl.TextTask.builtin("antonym").pairs}
    assert bare.shots.tolist() == [0] * 6
    assert torch.equal(prompts[3].shuffled().inputs, shuffled[3].inputs)


def test_free_text_is_scored_at_many_positions(llama):
    prompts = icl.free_text_prompts(llama, [["Q: hot", " New York", " and", " no"]])
    assert tiny.tokenizer().decode(prompts.targets[prompts.scored]) == " New York no"
    tiny.close(icl.evaluate(llama, prompts).values, tiny.plain_logprob(llama, prompts))


@pytest.mark.parametrize(
    ("item", "options", "message"),
    [
        (ITEM, {"template": "{x} ->"}, r"must contain \{y\}"),
        (ITEM, {"template": "{y}"}, r"must contain \{x\}"),
        (ITEM, {"template": "{y} {x}"}, "must come before"),
        (([], " Ne", "w"), {"template": "{x}{y}"}, "merge into one token"),
        (([("hot", "cold")] * 40, "up", "down"), {}, r"has \d{3} tokens, but the model's context holds 256"),
        (([], "up", " "), {}, "non-empty strings"),
        (([], "up", 7), {}, "non-empty strings"),
        (([], "<|end|>", "down"), {}, "control token"),
        (ITEM, {"choices": ["a", "b"]}, "not among the choices"),
    ],
)
def test_bad_input(llama, item, options, message):
    with pytest.raises(ValueError, match=message):
        icl.text_prompts(llama, [item], **options)


def test_halves_share_no_query(llama):
    prompts = icl.TextTask.builtin("antonym").prompts(llama, n=400, shots=1)
    first, second = ({item.query for item in half.origin.items} for half in prompts.halves())
    assert not first & second and len(first) + len(second) == len(prompts.queries.unique())
