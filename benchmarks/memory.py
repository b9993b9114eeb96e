"""Peak memory of head ablation above the loaded model, each job in a new process.

python benchmarks/memory.py [--model NAME]
"""

import argparse
import multiprocessing

from measuring import machine, peak_gb

import interp_icl as icl

JOBS = [("last", "zero", 32), ("last", "zero", 320), ("last", "resample", 320), ("all", "zero", 8)]


def job(name: str, positions: str, method: str, n: int) -> float:
    model = icl.load_model(name)
    prompts = icl.TextTask.builtin("antonym").prompts(model, n=n)
    sum(weight.sum() for weight in model.parameters())  # weights are mapped from disk until first read
    return peak_gb(
        lambda: icl.ablate_heads(model, prompts, positions=positions, method=method, progress=False)
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai-community/gpt2")
    model_name = parser.parse_args().model
    print(f"{machine()}; {model_name}\n\n| Positions | Method | Prompts | Peak GB |\n|---|---|---|---|")
    for row in JOBS:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            print("| {} | {} | {} | {:.2f} |".format(*row, pool.apply(job, (model_name, *row))), flush=True)
