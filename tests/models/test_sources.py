"""Models as people have them: adapted, quantised, offloaded, multimodal, or with their own tokenizer."""

import copy
import json
import subprocess
import sys
from pathlib import Path

import architectures
import peft
import pytest
import tiny
import torch
import transformers as hf
from architectures import CHECKS, outcome

import interp_icl as icl


def adapted(source, *targets):
    config = peft.LoraConfig(
        r=2, target_modules=list(targets), init_lora_weights=False, fan_in_fan_out="c_attn" in targets
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return peft.get_peft_model(source, config).eval()


def outcomes(model, source, tolerance=1e-3):
    return {outcome(check, model, source, tolerance) for check in CHECKS.values()}


@pytest.mark.parametrize(
    ("name", "targets"), [("llama", ["o_proj", "q_proj", "lm_head"]), ("gpt2", ["c_attn", "c_proj"])]
)
def test_an_adapter_counts_everywhere_and_stays_unmerged_for_the_caller(name, targets):
    source = adapted(tiny.hf_model(name), *targets)
    before = copy.deepcopy(source.state_dict())
    assert outcomes(icl.load_model(source, tokenizer=tiny.tokenizer()), source) == {"fast"}
    assert all(torch.equal(own, before[key]) for key, own in source.state_dict().items())


def test_an_unmerged_adapter_in_a_bridge_of_your_own():
    from transformer_lens import TransformerBridge

    source, twin = (adapted(tiny.hf_model("llama"), "o_proj") for _ in range(2))
    model = TransformerBridge.boot_transformers(
        "tiny", hf_model=twin.get_base_model(), tokenizer=copy.deepcopy(tiny.tokenizer())
    )
    assert outcomes(model, source) == {"fast"}


def test_an_adapter_folder(model_folder, tmp_path):
    source = adapted(hf.AutoModelForCausalLM.from_pretrained(model_folder), "o_proj")
    source.save_pretrained(tmp_path)
    assert outcomes(icl.load_model(tmp_path), source) == {"fast"}


@pytest.mark.parametrize("bits", [4, 8])
def test_quantised_weights(tmp_path, bits):
    tiny.hf_model("llama", hidden_size=64, head_dim=16, intermediate_size=64).save_pretrained(
        tmp_path / "whole"
    )
    config = hf.BitsAndBytesConfig(load_in_4bit=bits == 4, load_in_8bit=bits == 8, llm_int8_threshold=0.0)
    source = hf.AutoModelForCausalLM.from_pretrained(
        tmp_path / "whole", quantization_config=config, device_map="cpu", attn_implementation="eager"
    )
    source.save_pretrained(tmp_path / "small")
    for given in (source, tmp_path / "small"):
        model = icl.load_model(given, tokenizer=tiny.tokenizer())
        assert "refused" not in outcomes(model, source, 0.3 if bits == 8 else 0.05)
    assert icl.concept_vector(model, icl.TextTask.builtin("antonym"), shots=2, n=4, heads=1, layer=0).decode(
        model
    )


def spread(first, second, layers=3):
    places = {"model.embed_tokens": first, "model.rotary_emb": first, "model.norm": second, "lm_head": second}
    return places | {f"model.layers.{layer}": second if layer else first for layer in range(layers)}


@pytest.mark.parametrize("device_map", [spread("cpu", "disk"), spread("disk", "disk"), "auto"])
def test_offloaded_weights_run_on_the_fast_path(model_folder, tmp_path, device_map):
    model = icl.load_model(model_folder, device_map=device_map, offload_folder=tmp_path)
    whole = icl.load_model(model_folder)
    assert outcomes(model, hf.AutoModelForCausalLM.from_pretrained(model_folder)) == {"fast"}
    prompts = tiny.prompts(model)
    for analysis in (icl.estimate_heads, icl.score_heads, icl.patch_layers):
        tiny.close(analysis(model, prompts).values, analysis(whole, prompts).values)
    assert icl.generate(model, prompts, 3) == icl.generate(whole, prompts, 3)
    assert any(weight.is_meta for weight in model.parameters()) == (device_map != "auto")
    vector = icl.concept_vector(whole, icl.TextTask.builtin("antonym"), shots=2, n=4, heads=1, layer=0)
    assert vector.decode(model) == vector.decode(whole)


def test_a_loaded_model_keeps_its_offloading(model_folder, tmp_path):
    source = hf.AutoModelForCausalLM.from_pretrained(
        model_folder, device_map=spread("cpu", "disk"), offload_folder=tmp_path
    )
    assert outcomes(icl.load_model(source), source) == {"fast"}


def test_a_second_device():
    program = Path(__file__).parents[1] / "second_device.py"
    done = subprocess.run([sys.executable, program], capture_output=True, text=True)
    assert done.stdout.endswith("all agree\n"), done.stdout[-200:] + done.stderr[-3000:]


def test_commands_take_a_device_map(command, model_folder):
    device_map = json.dumps(spread("cpu", "disk"), separators=(",", ":"))
    line = f"ablate --model {model_folder} --task antonym --n 4 --shots 2 --top 1 --out o"
    assert command(f"{line} --device-map {device_map} --offload-folder weights")[0] == 0
    assert icl.load_result("o").settings["path"] == "fast"


def test_loading_a_multimodal_model_starts_no_program(tmp_path, monkeypatch):
    source = architectures.source_of("Gemma 3, multimodal")
    source.save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    started = []
    monkeypatch.setattr(subprocess, "check_call", started.append)
    assert outcomes(icl.load_model(tmp_path), source) == {"fast"} and not started


def test_a_given_tokenizer_is_used_as_it_is(model_folder):
    tokenizer = hf.AutoTokenizer.from_pretrained(model_folder)
    tokenizer.add_tokens(["<new>"])
    tokenizer.chat_template = "mine"
    model = icl.load_model(model_folder, tokenizer=tokenizer)
    assert model.tokenizer.chat_template == "mine" and tokenizer.name_or_path == str(model_folder)
    with pytest.raises(ValueError, match=r"'<new>' has the id 600, past the model's vocabulary"):
        icl.evaluate(model, icl.text_prompts(model, [([], "a", "<new>")]))


def test_a_model_with_no_bos_gets_none(tmp_path):
    tokenizer = hf.PreTrainedTokenizerFast(
        tokenizer_object=copy.deepcopy(tiny.tokenizer().backend_tokenizer), eos_token="<|end|>"
    )
    tiny.hf_model("qwen3").save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    for model in (icl.load_model(tmp_path), icl.load_model(tiny.hf_model("qwen3"), tokenizer=tokenizer)):
        for own in (model, icl.untrained_like(model)):
            assert tiny.prompts(own).token_names()[0] == "Q" and 0 not in icl.repeated_prompts(own).inputs


def test_generation_ends_at_the_models_own_stop_tokens():
    model = icl.load_model(tiny.hf_model("llama"), tokenizer=tiny.tokenizer())
    prompt = tiny.prompts(model, n=1)
    first = int(model(prompt.inputs)[0, prompt.last[0]].argmax())
    assert icl.generate(model, prompt, 3) != [""]
    model.original_model.generation_config.eos_token_id = [0, first]
    assert icl.generate(model, prompt, 3) == [""]


@pytest.mark.parametrize("fast", [True, False])
def test_half_precision_logits_are_not_rounded(fast):
    source = tiny.hf_model("llama")
    source.lm_head.bias = torch.nn.Parameter(torch.full((600,), -256.0))  # bfloat16 has steps of 2 there
    model = icl.load_model(source, tokenizer=tiny.tokenizer(), dtype="bfloat16")
    prompts = tiny.prompts(model, n=16)
    found = icl.evaluate(model, prompts, fast=fast)
    assert (found.values - icl.evaluate(tiny.model("llama"), prompts).values).abs().mean() < 0.1
    assert (found.settings["path"] == "fast") == fast


def test_autocast_changes_nothing():
    model = icl.load_model(tiny.hf_model("llama"), tokenizer=tiny.tokenizer())
    with torch.autocast("cpu"):
        inside = icl.attribute_logits(model, tiny.prompts(model))
        assert torch.is_autocast_enabled("cpu")
    after = icl.attribute_logits(model, tiny.prompts(model))
    assert inside.settings["path"] == after.settings["path"] == "fast" and torch.equal(
        inside.values, after.values
    )


def test_an_adapter_is_refused_on_offloaded_weights_and_its_base_is_unharmed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.hf_model("llama").save_pretrained("base")
    tiny.tokenizer().save_pretrained("base")
    adapted(hf.AutoModelForCausalLM.from_pretrained("base"), "q_proj").save_pretrained("adapter")
    before = Path("base/model.safetensors").read_bytes()
    with pytest.raises(ValueError, match="merge_and_unload"):
        icl.load_model("adapter", device_map=spread("cpu", "disk"), offload_folder="offloaded")
    assert Path("base/model.safetensors").read_bytes() == before
