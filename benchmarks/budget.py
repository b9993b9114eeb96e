"""Does ``memory_gb`` hold? Every analysis of text, under a large vocabulary and on long prompts.

python benchmarks/budget.py [--memory-gb 1] [--only NAME ...]

The models are small and random, so that what grows with the vocabulary or the length is all that shows.
"""

import argparse
import multiprocessing
from typing import Any

import torch
from measuring import machine, peak_gb
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

import interp_icl as icl
from interp_icl.models.memory import release_memory

HEADS = [(0, 0), (0, 5), (1, 1), (1, 7), (2, 2), (3, 3)]
LAST = {"positions": "last"}
ANALYSES: dict[str, dict[str, Any]] = {
    "sweep": {"variants": {unit: icl.Edit("mlp_post", 1, neurons=[unit]) for unit in range(6)}},
    "activations": {"site": "mlp_post"},
    "gradients": {"site": "mlp_post"},
    "evaluate": {},
    "evaluate_controls": {},
    "generate": {},
    "ablate_heads": LAST | {"heads": HEADS, "metric": "kl"},
    "ablate_groups": {"groups": {"six": HEADS}, "method": "resample", "draws": 2},
    "ablate_top_heads": LAST | {"k": 1, "draws": 2},
    "estimate_heads": {"check": 1},
    "study_heads": LAST | {"heads": HEADS, "top": 0},
    "attention_patterns": {"heads": HEADS},
    "score_heads": {},
    "attention_shares": {"heads": HEADS},
    "attribute_logits": {},
    "ablate_mlps": {},
    "knock_out": {},
    "attention_saliency": {},
    "logit_lens": {},
    "function_vector_scores": {},
    "error_curves": {},
    "patch_layers": {},
    "patch_heads": {},
    "patch_paths": {"heads": HEADS[::2]},
    "keep_heads": {"heads": HEADS, "draws": 2},
    "prune_heads": LAST | {"layers": [3], "draws": 2},
    "head_shares": LAST,
    "hidden_states": {},
    "probe_layers": {},
    "probe_examples": {"examples": [1, 2]},
    "concept_vector": {"heads": 2, "layer": 1, "n": 16},
    "dual_model": {},
    "dual_features": {"layer": 1, "counts": [1024]},
    "dual_bound": {"head": (1, 0)},
    "stacked_dual": {},
    "fine_tuned": {"rate": 1e-4},
    "compare_fine_tuning": {"rate": 1e-4, "orders": 2},
    "order_sensitivity": {"schemes": ["causal", "invicl"], "orders": 2},
    "scheme_properties": {"schemes": ["causal", "invicl"]},
    "position_effects": {"schemes": ["causal", "invicl"]},
    "series_regret": {},
}
# The vocabulary, the number of prompts, and the words in each input of a 2-shot prompt.
CASES = {"256,000 tokens, 256 prompts": (256_000, 256, 1), "2 prompts of 2,100 tokens": (50_257, 2, 690)}


def model_with(vocabulary: int) -> Any:
    shape = {"hidden_size": 48, "intermediate_size": 96, "num_hidden_layers": 4, "num_attention_heads": 12}
    config = LlamaConfig(vocab_size=vocabulary, max_position_embeddings=8192, **shape)
    network = AutoModelForCausalLM.from_config(config)
    network.config.architectures = [type(network).__name__]
    return icl.load_model(network, tokenizer=AutoTokenizer.from_pretrained("openai-community/gpt2"))


def peak(model: Any, name: str, n: int, words: int, memory_gb: float) -> float:
    pairs = icl.TextTask.builtin("capitalize").pairs
    task = icl.TextTask([(x + " and" * (words - 1), y) for x, y in pairs])
    given: tuple[Any, ...] = (task.prompts(model, max(n, 12) if "probe" in name else n, 2),)
    options = ANALYSES[name] | {"memory_gb": memory_gb, "progress": False}
    if name == "concept_vector":
        given, options = (task,), options | {"shots": 2}
    if name == "series_regret":
        given, options = (), options | {"n": max(1, n // 16), "length": max(20, words // 2)}
    release_memory()
    return peak_gb(lambda: getattr(icl, name)(model, *given, **options))


def in_a_fork(*arguments: Any) -> float:
    context = multiprocessing.get_context("fork")
    found = context.Value("d", float("nan"))
    process = context.Process(target=lambda: setattr(found, "value", peak(*arguments)))
    process.start()
    process.join()
    return found.value


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--memory-gb", type=float, default=1.0)
    parser.add_argument("--only", nargs="*", default=list(ANALYSES), choices=ANALYSES)
    args = parser.parse_args()
    torch.set_num_threads(1)  # a thread pool does not survive a fork
    cases = [(model_with(vocabulary), n, words) for vocabulary, n, words in CASES.values()]
    print(f"{machine()}; peak GB at memory_gb={args.memory_gb:g}\n")
    print(f"| Analysis | {' | '.join(CASES)} |\n|---|---|---|")
    for name in args.only:
        peaks = [in_a_fork(model, name, n, words, args.memory_gb) for model, n, words in cases]
        print(f"| `{name}` | {' | '.join(f'{own:.2f}' for own in peaks)} |", flush=True)
