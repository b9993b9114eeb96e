"""Curves over shots, labels of several tokens, calibration and the logit lens, against whole prompts.

python benchmarks/few_shot.py [--model NAME ...] [--only curve|labels]
"""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from budget import model_with
from measuring import machine, our_kernels, peak_gb, seconds

import interp_icl as icl
from interp_icl.models.memory import release_memory

TOPIC = icl.TextTask.builtin("topic")
TEMPLATE = "Text: {x}\nLabel: {y}\n\n"
LONG_LABELS = [
    "private company", "educational institution", "visual artist", "professional athlete", "office holder",
    "means of transportation", "historic building", "natural place", "small village", "wild animal",
    "flowering plant", "music album", "feature film", "written work",
]  # fmt: skip
SAMPLED_PROMPTS = 8
Row = tuple[str, float, str, float]
"""A job and its seconds, then its baseline and that one's seconds."""


@torch.no_grad()
def whole_prompts(model: Any, prompts: icl.Prompts) -> None:
    """Batches of similar length, with our kernels, that unembed only where some prompt is scored."""
    with our_kernels(model):
        for ids in prompts.lengths.argsort().split(max(4, 1500 // int(prompts.lengths.max()))):
            batch = prompts[ids]
            model(batch.inputs, logits_to_keep=batch.scored.any(0).nonzero()[:, 0]).log_softmax(-1)


@torch.no_grad()
def plain_lens(model: Any, prompts: icl.Prompts) -> None:
    names = ["blocks.0.hook_in", *(f"blocks.{layer}.hook_out" for layer in range(len(model.blocks)))]
    with our_kernels(model):
        for ids in prompts.lengths.argsort().split(8):
            batch = prompts[ids]
            _, cache = model.run_with_cache(batch.inputs, names_filter=names, logits_to_keep=1)
            states = torch.stack([cache[name][batch.scored] for name in names])
            model.unembed(model.ln_final(states)).log_softmax(-1).topk(5)


def curve_rows(model: Any) -> Iterator[Row]:
    prompts = TOPIC.prompts(model, 64, 16, sets=4, template=TEMPLATE)
    ours = seconds(partial(icl.error_curves, model, prompts, shots=range(17), progress=False))
    sample = prompts[:: len(prompts) // SAMPLED_PROMPTS]
    one_line = sum(seconds(partial(whole_prompts, model, sample.first(shots))) for shots in range(17))
    yield "Three curves, 0 to 16 shots", ours, "Whole prompts", 3 * one_line * len(prompts) / len(sample)


def label_rows(model: Any) -> Iterator[Row]:
    def timed(prompts: icl.Prompts, metric: str) -> Callable[[], Any]:
        return lambda: icl.evaluate(model, prompts[:], metric=metric, progress=False)  # a copy caches nothing

    four = TOPIC.prompts(model, 64, 8, template=TEMPLATE)
    pairs = [(text, LONG_LABELS[index % 14]) for index, (text, _) in enumerate(TOPIC.pairs)]
    fourteen = icl.TextTask(pairs).prompts(model, 64, 8, template=TEMPLATE)
    icl.evaluate(model, four[:2])
    for name, prompts, metric in [
        ("14 labels", fourteen, "label_accuracy"),
        ("Calibration", four, "calibrated_accuracy"),
    ]:
        ours = seconds(timed(prompts, metric), 2)
        yield name, ours, "One answer, whole prompts", seconds(partial(whole_prompts, model, prompts))
        yield name, ours, "One answer, `evaluate`", seconds(timed(prompts, "logprob"))
    lens = seconds(partial(icl.logit_lens, model, four, metric="logprob", progress=False))
    yield "Logit lens and its control", lens, "Cached states", 2 * seconds(partial(plain_lens, model, four))


def lens_memory() -> Iterator[str]:
    model = model_with(256_000)
    prompts = icl.TextTask.builtin("capitalize").prompts(model, 128, 2)
    for positions, metric in [("last", "logprob"), ("last", "kl"), ("labels", "logprob")]:
        release_memory()
        peak = peak_gb(
            partial(icl.logit_lens, model, prompts, positions=positions, metric=metric, progress=False)
        )
        yield f"The lens at {positions}, {metric}, with 256,000 tokens: {peak:.2f} GB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", nargs="+", default=["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"])
    parts = {"labels": label_rows, "curve": curve_rows}
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    args = parser.parse_args()
    print(f"{machine()}. Whole prompts for a curve are timed on {SAMPLED_PROMPTS} of them.\n")
    if "labels" in args.only:
        print(*lens_memory(), sep="\n")
    print("\n| Model | Job | Seconds | Baseline | Its seconds | Ours over its |\n|---|---|---|---|---|---|")
    for name in args.model:
        model = icl.load_model(name)
        for job, ours, baseline, theirs in (row for part in args.only for row in parts[part](model)):
            cells = name.split("/")[-1], job, f"{ours:.1f}", baseline, f"{theirs:.1f}", f"{ours / theirs:.2f}"
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
