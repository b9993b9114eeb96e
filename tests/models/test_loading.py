import pytest
import tiny
import torch
import transformers

import interp_icl as icl


def test_a_folder_loads_as_the_model_that_was_saved(model_folder, llama):
    before = torch.get_rng_state()
    model = icl.load_model(model_folder)
    assert torch.equal(before, torch.get_rng_state())
    prompts = tiny.prompts(model)
    tiny.close(icl.evaluate(model, prompts).values, tiny.plain_logprob(llama, prompts))


def test_the_callers_model_is_not_rewritten(tmp_path):
    source = tiny.hf_model("gpt2")
    keys = list(source.state_dict())
    shared = icl.load_model(source, tokenizer=tiny.tokenizer())
    icl.load_model(source, tokenizer=tiny.tokenizer(), dtype="bfloat16")
    assert list(source.state_dict()) == keys and source.dtype == torch.float32
    assert shared.embed.weight.data_ptr() == source.transformer.wte.weight.data_ptr()
    source.save_pretrained(tmp_path)
    assert (tmp_path / "model.safetensors").exists()


@pytest.mark.parametrize("config", [transformers.BertConfig, transformers.T5Config])
def test_encoders_are_refused(tmp_path, config):
    config().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="encoder"):
        icl.load_model(tmp_path)


def test_bad_arguments(model_folder, tmp_path):
    with pytest.raises(ValueError, match="Cannot load the model"):
        icl.load_model(tmp_path / "no" / "such")
    with pytest.raises(ValueError, match="Cannot use the device"):
        icl.load_model(model_folder, device="gpu")
    with pytest.raises(ValueError, match="Unknown dtype"):
        icl.load_model(model_folder, dtype="int8")
    with pytest.raises(ValueError, match="load_model"):
        icl.evaluate(tiny.hf_model("gpt2"), None)


@pytest.mark.parametrize("dtype", [None, "float64"])
def test_a_model_that_bridging_would_change_is_refused(dtype):
    with pytest.raises(ValueError, match="does not reproduce this GPT2LMHeadModel"):
        icl.load_model(
            tiny.hf_model("gpt2", scale_attn_weights=False), tokenizer=tiny.tokenizer(), dtype=dtype
        )


def test_missing_weights_are_not_made_up(tmp_path):
    source = tiny.hf_model("llama")
    weights = {name: own for name, own in source.state_dict().items() if "1.mlp.up_proj" not in name}
    source.save_pretrained(tmp_path, state_dict=weights)
    tiny.tokenizer().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"lack 1 of its weights, such as model.layers.1.mlp.up_proj"):
        icl.load_model(tmp_path)
