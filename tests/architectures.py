"""Tiny random models of the architectures that people bring, and oracles on the unbridged models.

``python tests/architectures.py`` prints the table in docs/models.md.
"""

import sys
from contextlib import ExitStack
from dataclasses import replace

import tiny
import torch
import transformers as hf

import interp_icl as icl
from interp_icl.engine.runner import Engine
from interp_icl.engine.writes import head_writes

VOCABULARY = 600
BASE = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4}
DENSE = BASE | {"intermediate_size": 48}
GROUPED = DENSE | {"num_key_value_heads": 2}
SIZED = GROUPED | {"head_dim": 8}
WINDOWS = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
SHARED_EXPERT = EXPERTS | {"shared_expert_intermediate_size": 16}
LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
GRANITE = {
    "residual_multiplier": 0.22,
    "logits_scaling": 8.0,
    "embedding_multiplier": 12.0,
    "attention_multiplier": 0.125,
}
OPT = BASE | {"ffn_dim": 48, "init_std": 0.2}
VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 16,
    "patch_size": 4,
}


def alternating(kind):
    return {"num_hidden_layers": 4, "layer_types": [kind, "full_attention"] * 2}


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 1e4} | settings}


LINEAR = alternating("linear_attention") | {
    f"linear_{name}": size
    for name, size in {
        "conv_kernel_dim": 4,
        "key_head_dim": 8,
        "value_head_dim": 8,
        "num_key_heads": 4,
        "num_value_heads": 4,
    }.items()
}
GEMMA_4 = (
    SIZED
    | alternating("sliding_attention")
    | {"sliding_window": 6, "global_head_dim": 16, "final_logit_softcapping": None}
)
GEMMA_4 |= {"vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 8}
SWITCH = {"original_max_position_embeddings": 32}  # between the lengths of the test's prompts
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 12, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 6}
ROUTED = {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
MAMBA = {"mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_d_head": 8, "mamba_d_state": 8, "mamba_chunk_size": 8}

ARCHITECTURES = {
    "GPT-2": ("gpt2", {"n_embd": 32, "n_layer": 3, "n_head": 4}),
    "GPT-NeoX, Pythia": ("gpt_neox", DENSE),
    "GPT-OSS": ("gpt_oss", SIZED | LOCAL_EXPERTS | WINDOWS),
    "Llama": ("llama", SIZED),
    "Llama, dynamic RoPE": ("llama", SIZED | rope("dynamic", factor=4.0)),
    "Llama 3": (
        "llama",
        SIZED
        | {"tie_word_embeddings": True}
        | rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **SWITCH),
    ),
    "Llama 4": (
        "llama4_text",
        SIZED
        | {
            "intermediate_size_mlp": 48,
            "num_local_experts": 4,
            "attention_chunk_size": 16,
            "no_rope_layer_interval": 2,
        },
    ),
    "Mistral": ("mistral", SIZED | {"sliding_window": 11}),
    "Mistral 3, multimodal": (
        "mistral3",
        {"text_config": SIZED | {"model_type": "mistral"}, "vision_config": VISION},
    ),
    "Mixtral": ("mixtral", SIZED | LOCAL_EXPERTS),
    "Qwen2": ("qwen2", GROUPED),
    "Qwen2, windows": (
        "qwen2",
        GROUPED | {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1},
    ),
    "Qwen2 MoE": ("qwen2_moe", GROUPED | SHARED_EXPERT),
    "Qwen3, YaRN": ("qwen3", SIZED | rope("yarn", factor=8.0, **SWITCH)),
    "Qwen3 MoE": ("qwen3_moe", SIZED | EXPERTS),
    "Qwen3-Next": ("qwen3_next", SIZED | LINEAR | SHARED_EXPERT),
    "Qwen3.5": (
        "qwen3_5_text",
        GROUPED
        | LINEAR
        | {"head_dim": 32}
        | rope("default", partial_rotary_factor=0.25, mrope_section=[2, 1, 1], mrope_interleaved=True),
    ),
    "Gemma": ("gemma", SIZED),
    "Gemma 3": ("gemma3_text", SIZED | WINDOWS),
    "Gemma 3, multimodal": (
        "gemma3",
        {"text_config": SIZED | WINDOWS, "vision_config": VISION, "mm_tokens_per_image": 4},
    ),
    "Gemma 4": ("gemma4_text", GEMMA_4),
    "Gemma 4, shared keys": ("gemma4_text", GEMMA_4 | {"num_kv_shared_layers": 2}),
    "Gemma 4, multimodal": ("gemma4", {"text_config": GEMMA_4, "vision_config": None, "audio_config": None}),
    "OLMo": ("olmo", GROUPED),
    "OLMo 2": ("olmo2", GROUPED),
    "OLMo 3": ("olmo3", GROUPED | WINDOWS),
    "OLMoE": ("olmoe", DENSE | {"num_experts": 4, "num_experts_per_tok": 2}),
    "OLMo Hybrid": ("olmo_hybrid", GROUPED | LINEAR),
    "Phi-2": ("phi", DENSE | {"partial_rotary_factor": 0.5}),
    "Phi-3": ("phi3", GROUPED | {"sliding_window": 11}),
    "Phi-3, LongRoPE": (
        "phi3",
        GROUPED
        | SWITCH
        | rope("longrope", short_factor=[1.0] * 4, long_factor=[1.0, 4.0, 16.0, 32.0], **SWITCH),
    ),
    "Phi-4": ("phi3", GROUPED | {"partial_rotary_factor": 0.75, "tie_word_embeddings": True}),
    "Granite": ("granite", GROUPED | GRANITE),
    "Granite MoE": ("granitemoe", GROUPED | GRANITE | LOCAL_EXPERTS),
    "Cohere": ("cohere", GROUPED | {"logit_scale": 0.0625}),
    "Cohere 2": ("cohere2", GROUPED | WINDOWS | {"logit_scale": 0.25}),
    "OPT": ("opt", OPT | {"word_embed_proj_dim": 32}),
    "OPT-350M": ("opt", OPT | {"word_embed_proj_dim": 16, "do_layer_norm_before": False}),
    "Falcon-7B": ("falcon", BASE | {"multi_query": True, "parallel_attn": True}),
    "Falcon-40B": ("falcon", BASE | {"new_decoder_architecture": True, "num_kv_heads": 2}),
    "Falcon-RW": (
        "falcon",
        BASE | {"alibi": True, "multi_query": False, "parallel_attn": False, "bias": True},
    ),
    "Falcon-H1": ("falcon_h1", SIZED | MAMBA | {"attention_out_multiplier": 0.5, "lm_head_multiplier": 0.25}),
    "StableLM": ("stablelm", GROUPED | {"use_qkv_bias": True}),
    "StableLM-12B": ("stablelm", GROUPED | {"qk_layernorm": True, "use_parallel_residual": True}),
    "SmolLM3": ("smollm3", GROUPED | {"no_rope_layer_interval": 2}),
    "GLM-4": ("glm4", SIZED),
    "EXAONE 4": ("exaone4", GROUPED | WINDOWS | {"sliding_window_pattern": 2}),
    "StarCoder2": ("starcoder2", GROUPED | {"sliding_window": 6}),
    "DeepSeek-V3": (
        "deepseek_v3",
        DENSE
        | LATENT
        | ROUTED
        | {"num_key_value_heads": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    ),
    "LFM2": ("lfm2", GROUPED | alternating("conv") | {"block_multiple_of": 8}),
    "Jamba": (
        "jamba",
        GROUPED
        | {
            "num_hidden_layers": 4,
            "attn_layer_period": 2,
            "attn_layer_offset": 1,
            "num_experts": 2,
            "mamba_d_state": 4,
            "use_mamba_kernels": False,
        },
    ),
}


def source_of(name):
    kind, settings = ARCHITECTURES[name]
    common = {"vocab_size": VOCABULARY, "initializer_range": 0.2, "max_position_embeddings": 256}
    common |= dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), 0)
    multimodal = "text_config" in settings
    settings = settings | ({"text_config": common | settings["text_config"]} if multimodal else common)
    maker = hf.AutoModelForImageTextToText if multimodal else hf.AutoModelForCausalLM
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = maker.from_config(hf.AutoConfig.for_model(kind, **settings), attn_implementation="eager")
        for weight in model.parameters():  # biases start at 0 and norms at 1, which would hide their loss
            if weight.ndim == 1:
                weight.data += 0.1 * torch.randn_like(weight)
    return model.eval()


def child(module, *names):
    return next((getattr(module, name) for name in names if getattr(module, name, None) is not None), None)


class Oracle:
    """Runs a Hugging Face model on one prompt at a time, with torch's own hooks."""

    def __init__(self, source):
        self.source = source
        inner = source.get_base_model() if hasattr(source, "peft_config") else source
        self.decoder = next(
            module
            for name, module in inner.named_modules()
            if child(module, "layers", "h") and "vision" not in name
        )
        self.layers = child(self.decoder, "layers", "h")
        self.norm = child(
            self.decoder, "norm", "ln_f", "final_layer_norm", "final_layernorm", "embedding_norm"
        )

    def projection(self, layer):
        attention = child(self.layers[layer], "self_attn", "attn", "attention", "self_attention")
        return attention and child(attention, "o_proj", "out_proj", "dense", "c_proj")

    @torch.no_grad()
    def logits(self, prompt, before=(), after=()):
        """``before`` and ``after`` list modules, each with a function of its input or output."""
        with ExitStack() as hooks:
            for module, change in before:
                hooks.enter_context(
                    module.register_forward_pre_hook(lambda _, x, f=change: (f(x[0]), *x[1:]))
                )
            for module, change in after:
                hooks.enter_context(module.register_forward_hook(lambda _, __, y, f=change: first(f, y)))
            return self.source(input_ids=prompt.inputs, use_cache=False).logits[0].float()

    def logprob(self, prompts, **hooks):
        values = []
        for index in range(len(prompts)):
            prompt = prompts[index]
            picked = self.logits(prompt, **hooks).log_softmax(1).gather(1, prompt.targets.T)[:, 0]
            values.append(picked[prompt.scored[0]].sum())
        return torch.stack(values)

    def without(self, layer, heads):
        def zero(z):
            return z.unflatten(-1, (4, -1)).index_fill(-2, torch.tensor(heads), 0).flatten(-2)

        return [(self.projection(layer), zero)]

    def written(self, prompt, layer):
        """What all heads of a layer add to the last token's state, found with the layer's MLP silenced."""
        block, states = self.layers[layer], []
        mlps = [
            child(block, name)
            for name in ("mlp", "feed_forward", "block_sparse_moe", "fc2", "per_layer_projection")
        ]
        after = [(mlp, torch.zeros_like) for mlp in mlps if mlp is not None]
        after.append(
            (block, lambda state: states.append(state.reshape(-1, state.shape[-1])[prompt.last[0]]) or state)
        )
        self.logits(prompt, after=after)
        self.logits(prompt, self.without(layer, [0, 1, 2, 3]), after)
        return states[0] - states[1]

    @torch.no_grad()
    def direct(self, prompt, part):
        """What a part of the last state adds to the answer's logit less the mean one, at its scale."""
        states, last = [], prompt.last[0]
        self.logits(prompt, [(self.norm, lambda state: states.append(state[0, last]) or state)])
        centres = torch.allclose(self.norm(states[0] + 1), self.norm(states[0]), atol=1e-4)
        size, own = ((x - centres * x.mean()).norm() for x in (states[0], 100 * part))
        normed = (self.norm(100 * part) - self.norm(0 * part)) * own / size / 100
        with_part, without = (
            self.logits(prompt, after=[(self.norm, lambda state, own=own: own.expand_as(state))])[last]
            for own in (normed, 0 * normed)
        )
        return (with_part - without)[prompt.targets[0, last]] - (with_part - without).mean()


def first(function, output):
    return (function(output[0]), *output[1:]) if isinstance(output, tuple) else function(output)


def prompts_for(model):
    pairs = icl.TextTask.builtin("antonym").pairs
    return icl.text_prompts(model, [(pairs[:shots], *pairs[9 + shots]) for shots in (1, 3, 4)])


def ablation(model, oracle, layer, tolerance):
    prompts, heads = prompts_for(model), [(layer, 1), (len(oracle.layers) - 1, 2)]
    effects, intact = icl.ablate_heads(model, prompts, method="zero"), oracle.logprob(prompts)
    tiny.close(effects.baseline, intact, tolerance)
    for own, head in heads:
        tiny.close(
            effects.values[own, head],
            oracle.logprob(prompts, before=oracle.without(own, [head])) - intact,
            tolerance,
        )
    having = [oracle.projection(own) is not None for own in range(len(oracle.layers))]
    assert effects.mean.isfinite().all(1).tolist() == having
    assert icl.ablate_heads(model, prompts, positions="last").mean.isfinite().all(1).tolist() == having
    return effects.settings["path"]


def writes(model, oracle, layer, tolerance):
    prompt, engine = prompts_for(model)[2], Engine(model)
    z, attn_out = engine.record(prompt, [("z", layer), ("attn_out", layer)], prompt.select("last"))
    expected = oracle.written(prompt, layer)
    tiny.close(head_writes(model, layer, z, attn_out).sum(1)[0], expected, tolerance * float(expected.norm()))
    return engine.describe(prompt)["path"]


def attribution(model, oracle, layer, tolerance):
    prompt = prompts_for(model)[2]
    found = icl.attribute_logits(model, prompt)
    tiny.close(
        found.values[0, layer, :4].sum(), oracle.direct(prompt, oracle.written(prompt, layer)), tolerance / 4
    )
    return found.settings["path"]


def masks(model, oracle, layer, tolerance):
    """A causal mask that is spelt out must leave the model's own windows, chunks and biases in place."""
    prompts = prompts_for(model)
    spelt = icl.evaluate(model, replace(prompts, mask=prompts.visible()))
    tiny.close(spelt.values, oracle.logprob(prompts), tolerance)
    return spelt.settings["path"]


def patched_site(model, site, layer, decided, tolerance):
    """Another prompt's values at ``site`` must make the site ``decided`` that prompt's too."""
    prompts = prompts_for(model)
    other = prompts[[1, 2, 0]]
    expected = icl.activations(model, other, decided, layers=[layer], positions="last").values
    with icl.editing(model, icl.Edit(site, layer, positions="last", value=icl.From(other))):
        found = icl.activations(model, prompts, decided, layers=[layer], positions="last")
    tiny.close(found.values, expected, tolerance * float(expected.abs().max()))
    return found.settings["path"]


def middle(model, oracle, layer, tolerance):
    return patched_site(model, "resid_mid", layer, "resid_post", tolerance)


def neurons(model, oracle, layer, tolerance):
    """Every usual activation function is zero at zero, so a neuron is silenced before it as after it."""
    edits = {site: icl.Edit(site, layer, neurons=[1, 6]) for site in ("mlp_pre", "mlp_post")}
    before, after = icl.sweep(model, prompts_for(model), edits).values
    assert after.abs().max() > 0
    tiny.close(before, after, tolerance)
    return patched_site(model, "mlp_post", layer, "mlp_out", tolerance)


CHECKS = {
    "Ablation": ablation,
    "Head writes": writes,
    "Attribution": attribution,
    "Masks": masks,
    "`resid_mid`": middle,
    "Neurons": neurons,
}


def outcome(check, model, source, tolerance=1e-3):
    """fast, plain or refused. A wrong number, or any error but a message, fails."""
    oracle = Oracle(source)
    layer = next(own for own in range(1, len(oracle.layers)) if oracle.projection(own) is not None)
    try:
        return "fast" if check(model, oracle, layer, tolerance) == "fast" else "plain"
    except ValueError:
        return "refused"


def row(name):
    source = source_of(name)
    try:
        model = icl.load_model(source, tokenizer=tiny.tokenizer())
    except ValueError:
        return f"| {name} |{' refused |' * len(CHECKS)}"
    return f"| {name} | {' | '.join(outcome(check, model, source) for check in CHECKS.values())} |"


if __name__ == "__main__":
    print(f"| Architecture | {' | '.join(CHECKS)} |\n|---|{'---|' * len(CHECKS)}")
    for name in sys.argv[1:] or ARCHITECTURES:
        print(row(name), flush=True)
