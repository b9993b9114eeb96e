"""A concept vector, end to end, against the published procedure of single-prompt passes (Todd et al.).

python benchmarks/concepts.py [--model NAME ...]
"""

import argparse
import statistics
from functools import partial
from typing import Any

import torch
from ablation import one_token_task
from measuring import machine, our_kernels, peak_gb, seconds

import interp_icl as icl
from interp_icl.tasks.splits import Sizes, split

SAMPLE = 5


@torch.no_grad()
def probability(model: Any, prompt: icl.Prompts, hooks: Any = (), keep: int = 1) -> float:
    logits = model.run_with_hooks(prompt.inputs, fwd_hooks=list(hooks), logits_to_keep=keep)
    return float(logits[0, -1].softmax(0)[prompt.targets[0, -1]])


def measure(name: str) -> str:
    model, found = icl.load_model(name), {}
    task, sizes = one_token_task(model), Sizes()
    parts = split(model, task, [], 10, sizes, 0, {})
    shuffled, asked = parts.ranking.shuffled(0), parts.test.zero_shot()
    layers, heads = model.cfg.n_layers, model.cfg.n_heads

    def published(keep: int) -> float:
        long, short = (
            statistics.median(seconds(partial(probability, model, own[i], (), keep)) for i in range(SAMPLE))
            for own in (shuffled, asked)
        )
        return (sizes.clean + sizes.ranking * (1 + layers * heads)) * long + layers * len(asked) * short

    with our_kernels(model):
        baseline, lean = published(0), published(1)  # unembedding every position, or only the last

    def extract() -> None:
        found["vector"] = icl.concept_vector(model, task, progress=False)

    peak = peak_gb(lambda: found.update(took=seconds(extract)))
    layer, head = found["vector"].heads[0]
    mean = icl.hidden_states(model, parts.clean, heads=[(layer, head)])[1].mean(0)[: model.cfg.d_head]

    def patch(z: torch.Tensor, hook: Any) -> None:
        z[0, -1, head] = mean

    hooks = [(f"blocks.{layer}.attn.hook_z", patch)]
    plain = [probability(model, shuffled[i], hooks) - probability(model, shuffled[i]) for i in range(SAMPLE)]
    difference = (found["vector"].effects[0, layer, head, :SAMPLE] - torch.tensor(plain)).abs().max()
    took = found["took"]
    ratios = f"{baseline / took:.0f}x | {lean / took:.0f}x"
    return f"| {name} | {took:.1f} | {baseline:.0f} | {ratios} | {difference:.0e} | {peak:.2f} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", nargs="+", default=["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"])
    print(f"{machine()}\nThe published passes are timed on {SAMPLE} prompts, and multiplied out.\n")
    print(
        "| Model | Seconds | Published | Ratio | Lean ratio | Difference | Peak GB "
        "|\n|---|---|---|---|---|---|---|"
    )
    for model_name in parser.parse_args().model:
        print(measure(model_name), flush=True)
