"""What InvICL's doubled input costs in time.

python benchmarks/schemes.py [--model NAME]
"""

import argparse
from functools import partial

import torch
from measuring import machine, our_kernels, seconds

import interp_icl as icl

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="openai-community/gpt2")
model, task = icl.load_model(parser.parse_args().model), icl.TextTask.builtin("antonym")
evaluate = partial(icl.evaluate, model, progress=False)
print(machine())


@torch.no_grad()
def one_pass_each(prompts: icl.Prompts) -> None:
    """Batched, with the full mask."""
    mask = torch.zeros(prompts.visible().shape).masked_fill(~prompts.visible(), -torch.inf)[:, None]
    with our_kernels(model):
        model(prompts.inputs, attention_mask=mask, position_ids=prompts.positions, logits_to_keep=1)


shared = task.prompts(model, n=32, shots=10, shared=True)
ours = seconds(partial(evaluate, shared, scheme="invicl"), 3)
plain = seconds(partial(one_pass_each, shared.under("invicl")), 2)
print(f"32 queries on one context: {ours:.2f} s against {plain:.2f} s: {plain / ours:.0f}x")

for n in (1, 32):
    own = task.prompts(model, n=n, shots=10)
    causal, doubled = (seconds(partial(evaluate, own, scheme=name), 3) for name in ("causal", "invicl"))
    print(f"{n} contexts with one query each: {doubled:.2f} s, or {doubled / causal:.2f} times causal")
