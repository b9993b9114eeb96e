"""The dual model against one cached pass, and fine-tuning against a plain copy-and-fine-tune loop.

python benchmarks/descent.py [--model NAME] [--n 32] [--shots 10]
"""

import argparse
import copy
from typing import Any

import torch
import torch.nn.functional as F
from measuring import machine, our_kernels, seconds
from transformers import AutoModelForCausalLM

import interp_icl as icl

RATE = 1e-3
SAMPLE = 4


def log_probability(hf: Any, prompt: icl.Prompts) -> torch.Tensor:
    logits = hf(prompt.inputs, logits_to_keep=prompt.scored[0].nonzero()[:, 0]).logits[0]
    return -F.cross_entropy(logits, prompt.targets[prompt.scored], reduction="sum")


def copy_and_tune(hf: Any, prompt: icl.Prompts) -> float:
    """Only keys and values take gradients. GPT-2 keeps them with the queries, in one matrix."""
    own = copy.deepcopy(hf).requires_grad_(False)
    ends = ("k_proj.weight", "v_proj.weight", "c_attn.weight")
    weights = [weight.requires_grad_() for name, weight in own.named_parameters() if name.endswith(ends)]
    for index in range(int(prompt.shots)):
        with our_kernels(own, training=True):
            slopes = torch.autograd.grad(log_probability(own, prompt.asking(index).zero_shot()), weights)
        for weight, slope in zip(weights, slopes, strict=True):
            if hf.config.model_type == "gpt2":
                slope[:, : hf.config.n_embd] = 0
            weight.data.add_(slope, alpha=RATE)
    with torch.no_grad(), our_kernels(own):
        return float(log_probability(own, prompt.zero_shot()))


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="openai-community/gpt2")
parser.add_argument("--n", type=int, default=32)
parser.add_argument("--shots", type=int, default=10)
args = parser.parse_args()
model = icl.load_model(args.model)
prompts = icl.TextTask.builtin("antonym").prompts(model, args.n, args.shots)
print(machine())

with torch.no_grad(), our_kernels(model):
    cached = seconds(lambda: model.run_with_cache(prompts.inputs, logits_to_keep=1), 2)
dual = seconds(lambda: icl.dual_model(model, prompts, progress=False), 2)
print(f"All dual models: {dual:.2f} s, or {dual / cached:.2f} of a cached pass ({cached:.2f} s)")

plain_model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).eval()
ours, plain = [], []
took = seconds(lambda: ours.append(icl.fine_tuned(model, prompts, RATE, progress=False).values))
loop = min(seconds(lambda i=i: plain.append(copy_and_tune(plain_model, prompts[i]))) for i in range(SAMPLE))
difference = (ours[0][:SAMPLE] - torch.tensor(plain)).abs().max()
print(
    f"Fine-tuning: {took / args.n:.2f} s a prompt against {loop:.2f} s (the best of {SAMPLE} prompts): "
    f"{loop * args.n / took:.1f}x. Largest difference: {difference:.0e}"
)
