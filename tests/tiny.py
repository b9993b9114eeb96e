"""Tiny random language models, and a plain-hook oracle that shares no code with the engine."""

from functools import cache

import pandas as pd
import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

import interp_icl as icl

_COMMON = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4, "intermediate_size": 48}
_GROUPED = _COMMON | {"num_key_value_heads": 2, "head_dim": 12}
_GPT = {"n_embd": 32, "n_layer": 3, "n_head": 4}
_WINDOWED = _GROUPED | {"sliding_window": 6, "query_pre_attn_scalar": 7}
CONFIGS = {
    "gpt2": (hf.GPT2Config, _GPT),
    "llama": (hf.LlamaConfig, _GROUPED),
    "qwen3": (hf.Qwen3Config, _GROUPED),
    "neox": (hf.GPTNeoXConfig, _COMMON),
    "gptj": (hf.GPTJConfig, _GPT | {"rotary_dim": 4}),
    "gemma2": (hf.Gemma2Config, _WINDOWED | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0}),
    "gemma3": (
        hf.Gemma3TextConfig,
        _WINDOWED | {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]},
    ),
    "mistral": (hf.MistralConfig, _GROUPED | {"sliding_window": 11}),
}
# The fast path cannot reproduce these: attention has a distance bias, or a range that no field declares.
UNUSUAL = {
    "bloom": (hf.BloomConfig, {"hidden_size": 32, "n_layer": 3, "n_head": 4}),
    "gptneo": (
        hf.GPTNeoConfig,
        {
            "hidden_size": 32,
            "num_layers": 2,
            "num_heads": 4,
            "window_size": 6,
            "attention_types": [[["global", "local"], 1]],
        },
    ),
}
CHAT = (
    "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)


@cache
def tokenizer():
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    text = [f"Q: {x}\nA: {y}\n\n" for x, y in icl.TextTask.builtin("antonym").pairs]
    text += [" New York Delhi yes no"] * 20
    alphabet, special = pre_tokenizers.ByteLevel.alphabet(), ["<|end|>", "<|turn|>"]
    core.train_from_iterator(
        text, trainers.BpeTrainer(vocab_size=600, initial_alphabet=alphabet, special_tokens=special)
    )
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<|end|>", eos_token="<|end|>", chat_template=CHAT
    )


def hf_model(name, **changes):
    kind, sizes = (CONFIGS | UNUSUAL)[name]
    ids = {"vocab_size": len(tokenizer()), "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    config = kind(**(sizes | ids | {"initializer_range": 0.2, "max_position_embeddings": 256} | changes))
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = hf.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
        for weight in model.parameters():  # biases start at 0 and norms at 1, which would hide their loss
            if weight.ndim == 1:
                weight.data += 0.1 * torch.randn_like(weight)
    model.config.architectures = [type(model).__name__]
    return model


@cache
def model(name):
    return icl.load_model(hf_model(name), tokenizer=tokenizer())


def prompts(model, n=4, shots=2, **options):
    return icl.TextTask.builtin("antonym").prompts(model, n=n, shots=shots, **options)


def contrast_table(n=12):
    """Clean and corrupted texts whose answers and foils have one token or several."""
    words = [word for pair in icl.TextTask.builtin("antonym").pairs[: 2 * n] for word in pair]
    rows = [
        (f"If {first} met {second}, {second} was", f"If {first} met {second}, {third} was", first, second)
        for first, second, third in zip(words[::4], words[1::4], words[2::4], strict=True)
    ]
    return pd.DataFrame(rows, columns=["clean", "corrupted", "answer", "foil"])


def contrast(model, n=6, **options):
    table = contrast_table(n)
    foils = [f" {foil}" for foil in table["foil"]]
    return [
        icl.free_text_prompts(
            model,
            [[text, f" {answer}"] for text, answer in zip(texts, table["answer"], strict=True)],
            foils=foils,
            **options,
        )
        for texts in (table["clean"], table["corrupted"])
    ]


@torch.no_grad()
def plain_logprob(model, prompts, hooks=lambda index: []):
    """Each prompt alone, through ``run_with_hooks``."""
    values = []
    for index, length in enumerate(prompts.lengths.tolist()):
        logits = model.run_with_hooks(prompts.inputs[index : index + 1, :length], fwd_hooks=hooks(index))[0]
        picked = logits.log_softmax(-1).gather(1, prompts.targets[index, :length, None])[:, 0]
        values.append(picked[prompts.scored[index, :length]].sum())
    return torch.stack(values)


def setting_heads(heads, where, value=lambda index, layer: torch.zeros(())):
    """Hooks for ``plain_logprob`` that put ``value`` [pos, head, width] into heads at the mask ``where``."""

    def hook_for(index, layer, head):
        def hook(z, hook):
            own = where[index, : z.shape[1]]
            z[0, own, head] = value(index, layer).expand_as(z[0])[own, head]

        return f"blocks.{layer}.attn.hook_z", hook

    return lambda index: [hook_for(index, *head) for head in heads]


def plain_effects(model, prompts, heads, where, **value):
    ablated = [plain_logprob(model, prompts, setting_heads([head], where, **value)) for head in heads]
    return torch.stack(ablated) - plain_logprob(model, prompts)


def all_heads(model):
    return [(layer, head) for layer in range(model.cfg.n_layers) for head in range(model.cfg.n_heads)]


def close(actual, expected, tolerance=2e-4):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0, equal_nan=True, check_dtype=False)


@torch.no_grad()
def cached(model, prompts, index, name):
    """One prompt's activation at a hook [pos, ...], from a plain pass."""
    kept = []
    tokens = prompts.inputs[index : index + 1, : prompts.lengths[index]]
    model.run_with_hooks(tokens, fwd_hooks=[(name, lambda x, hook: kept.append(x[0].clone()))])
    return kept[0]
