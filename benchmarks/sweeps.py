"""A user's own sweeps: all heads against ``ablate_heads``, and single neurons against a plain loop.

python benchmarks/sweeps.py [--model NAME ...] [--n N]
"""

import argparse
import random
from functools import partial
from typing import Any

import torch
from ablation import one_token_task
from measuring import machine, our_kernels, peak_gb, seconds

import interp_icl as icl

NEURONS = 1000
SAMPLED_NEURONS = 3


def own_head_sweep(model: Any, prompts: icl.Prompts) -> torch.Tensor:
    mean = icl.Mean(prompts.random_labels())
    heads = [(layer, head) for layer in range(model.cfg.n_layers) for head in range(model.cfg.n_heads)]
    edits = {
        (layer, head): icl.Edit("z", layer, [head], positions="last", value=mean) for layer, head in heads
    }
    return icl.sweep(model, prompts, edits, progress=False).values


def neuron_sweep(model: Any, prompts: icl.Prompts, neurons: list[tuple[int, int]]) -> Any:
    edits = {
        (layer, unit): icl.Edit("mlp_post", layer, neurons=[unit], positions="last")
        for layer, unit in neurons
    }
    return icl.sweep(model, prompts, edits, progress=False)


@torch.no_grad()
def plain_neuron(model: Any, prompts: icl.Prompts, neuron: tuple[int, int], size: int) -> torch.Tensor:
    """One ``run_with_hooks`` for each batch, unembedding only the last token. All prompts have one length."""

    def zero(activations: torch.Tensor, hook: Any) -> None:
        activations[:, -1, neuron[1]] = 0

    hooks = [(f"blocks.{neuron[0]}.mlp.hook_post", zero)]
    logits = [
        model.run_with_hooks(batch, fwd_hooks=hooks, logits_to_keep=1) for batch in prompts.inputs.split(size)
    ]
    return torch.cat(logits)[:, -1].log_softmax(-1).gather(1, prompts.targets[:, -1:])[:, 0]


def heads_row(model: Any, prompts: icl.Prompts) -> str:
    built_in = partial(icl.ablate_heads, model, prompts, positions="last", progress=False)
    difference = (own_head_sweep(model, prompts) - built_in().values.flatten(0, 1)).abs().max()
    rounds = [(seconds(partial(own_head_sweep, model, prompts)), seconds(built_in)) for _ in range(2)]
    ours, theirs = map(min, zip(*rounds, strict=True))
    return (
        f"All heads | {ours:.1f} | `ablate_heads` | {theirs:.1f} | {theirs / ours:.2f}x | | {difference:.0e}"
    )


def neurons_row(model: Any, prompts: icl.Prompts) -> str:
    every = [(layer, unit) for layer in range(model.cfg.n_layers) for unit in range(model.cfg.d_mlp)]
    neurons = random.Random(0).sample(every, NEURONS)
    runs = []
    peak = peak_gb(lambda: runs.append(neuron_sweep(model, prompts, neurons)))
    ours = seconds(partial(neuron_sweep, model, prompts, neurons))
    sample = neurons[:SAMPLED_NEURONS]
    plain = partial(plain_neuron, model, prompts)
    difference = max((plain(neuron, 8) - runs[0].baseline - runs[0][neuron]).abs().max() for neuron in sample)
    with our_kernels(model):
        loop = NEURONS * min(seconds(partial(plain, neuron, size)) for neuron in sample for size in (8, 32))
    times = f"{ours:.1f} | Plain loop | {loop:.0f} | {loop / ours:.0f}x"
    return f"{NEURONS:,} neurons | {times} | {peak:.2f} | {difference:.0e}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", nargs="+", default=["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"])
    parser.add_argument("--n", type=int, default=32, help="prompts of 10 shots")
    args = parser.parse_args()
    print(f"{machine()}. The plain loop has our kernels, and is timed on {SAMPLED_NEURONS} neurons.\n")
    print("| Model | Sweep | Seconds | Baseline | Its seconds | Ratio | Peak GB | Difference |")
    print("|---|---|---|---|---|---|---|---|")
    for name in args.model:
        model = icl.load_model(name)
        prompts = one_token_task(model).prompts(model, n=args.n, shots=10)
        for row in (neurons_row, heads_row):
            print(f"| {name.split('/')[-1]} | {row(model, prompts)} |", flush=True)


if __name__ == "__main__":
    main()
