"""Peak memory above the loaded model, each job in a new process.

python benchmarks/memory.py [--model NAME] [--only WORD]
"""

import argparse
import multiprocessing
from functools import partial

from measuring import machine, peak_gb

import interp_icl as icl

LAST, INVICL = partial(icl.ablate_heads, positions="last"), partial(icl.evaluate, scheme="invicl")
JOBS = {  # the analysis, the prompts and the shots
    "ablation at last, 32 prompts": (LAST, 32, 10),
    "ablation at last, 320 prompts": (LAST, 320, 10),
    "resample ablation at last, 320 prompts": (partial(LAST, method="resample"), 320, 10),
    "ablation at all, 8 prompts": (icl.ablate_heads, 8, 10),
    "causal scheme, 8 prompts of 100 shots": (icl.evaluate, 8, 100),
    "invicl scheme, 8 prompts of 100 shots": (INVICL, 8, 100),
}


def job(name: str, label: str) -> float:
    model, (analysis, n, shots) = icl.load_model(name), JOBS[label]
    prompts = icl.TextTask.builtin("antonym").prompts(model, n, shots)
    sum(weight.sum() for weight in model.parameters())  # weights are mapped from disk until first read
    return peak_gb(lambda: analysis(model, prompts, progress=False))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--only", default="", help="only the jobs whose name has this word")
    args = parser.parse_args()
    print(f"{machine()}; {args.model}\n\n| Job | Peak GB |\n|---|---|")
    for row in (label for label in JOBS if args.only in label):
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            print(f"| {row} | {pool.apply(job, (args.model, row)):.2f} |", flush=True)
