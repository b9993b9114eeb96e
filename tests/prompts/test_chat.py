"""Chat templates with the habits of real ones."""

import datetime

import pytest
import tiny

import interp_icl as icl

ITEM = ([("hot", "cold"), ("big", "small")], "up", "down")
TURNS = "{% for m in messages %}[{{ m.role }}]BEFORE{{ m.content }}<|end|>{% endfor %}"


def template(before="", generation=""):
    turns = TURNS.replace("BEFORE", "{% if m.role == 'assistant' %}" + before + "{% endif %}")
    return turns + "{% if add_generation_prompt %}[assistant]" + generation + "{% endif %}"


@pytest.fixture(scope="module")
def chatting():
    model = icl.load_model(tiny.hf_model("llama"), tokenizer=tiny.tokenizer())

    def prompts(source, item=ITEM, **options):
        model.tokenizer.chat_template = source
        return icl.text_prompts(model, [item], template="{x}?{y}", chat=True, **options)

    return prompts


def text(prompts):
    return "".join([*prompts.token_names(), prompts.origin.target_names(prompts, 0)[-1]])


@pytest.mark.parametrize(("before", "generation"), [(" ", ""), ("", "<think>"), ("[final]", "")])
@pytest.mark.parametrize("shots", [0, 2])
def test_the_answer_stands_as_a_label_does(chatting, before, generation, shots):
    prompts = chatting(template(before, generation), (ITEM[0][:shots], *ITEM[1:]))
    assert text(prompts).endswith(f"[user]up?<|end|>[assistant]{before}down")
    assert "".join(prompts.origin.target_names(prompts, 0)) == " " * (before == " ") + "down"


def test_options_reach_the_template(chatting):
    source = template("{% if enable_thinking is false %}[plain]{% endif %}")
    assert text(chatting(source, chat_options={"enable_thinking": False})).count("[plain]") == 3
    with pytest.raises(ValueError, match="no option 'enable_think'"):
        chatting(source, chat_options={"enable_think": False})


def test_an_instruction_is_kept_wherever_it_goes_or_refused(chatting):
    without = template().replace("in messages", "in messages if m.role != 'system'")
    with pytest.raises(ValueError, match="drops the instruction"):
        chatting(without, instruction="Opposites.")
    in_last_turn = without.replace(
        "{{ m.content }}", "{% if loop.last %}{{ messages[0].content }}{% endif %}{{ m.content }}"
    )
    assert "[user]Opposites.up?" in text(chatting(in_last_turn, instruction="Opposites."))


def test_todays_date_is_not_in_a_prompt(chatting):
    found = text(chatting("{{ strftime_now('%d %b %Y') }}" + template()))
    assert found.startswith("26 Jul 2024") and str(datetime.date.today().year) not in found


def test_the_command_takes_options(command, model_folder):
    line = f"ablate --model {model_folder} --task antonym --chat --chat-option"
    assert "no option 'enable_thinking'" in command(f"{line} enable_thinking=false")[2]
    assert "not valid JSON" in command(f"{line} enable_thinking=no")[2]
