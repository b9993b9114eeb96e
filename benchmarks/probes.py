"""Probing all layers, against a bare forward pass and against run_with_cache with a scikit-learn search.

python benchmarks/probes.py [--model NAME] [--n 1000] [--shots 10]
"""

import argparse
import warnings
from functools import partial
from typing import Any

import numpy as np
import torch
from measuring import machine, our_kernels, peak_gb, seconds
from sklearn.linear_model import LogisticRegressionCV, RidgeCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import interp_icl as icl

BATCH = 25


@torch.no_grad()
def bare_forward(model: Any, prompts: icl.Prompts) -> None:
    for batch in prompts.inputs.split(BATCH):
        model(batch, logits_to_keep=1)


@torch.no_grad()
def plain_probes(model: Any, prompts: icl.Prompts, target: np.ndarray, held: np.ndarray) -> list[float]:
    """With no control, and with scikit-learn's own fast searches."""
    names = ["blocks.0.hook_in", *(f"blocks.{layer}.hook_out" for layer in range(model.cfg.n_layers))]
    parts = []
    for batch, last in zip(prompts.inputs.split(BATCH), prompts.last.split(BATCH), strict=True):
        cache = model.run_with_cache(batch, names_filter=names, logits_to_keep=1)[1]
        parts.append(torch.stack([cache[name][torch.arange(len(batch)), last] for name in names]))
    search = RidgeCV(np.logspace(-3, 7, 11)) if target.dtype.kind == "f" else LogisticRegressionCV(Cs=7, cv=4)
    probe = make_pipeline(StandardScaler(), search)
    return [
        probe.fit(x[~held], target[~held]).score(x[held], target[held]) for x in torch.cat(parts, 1).numpy()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--n", type=int, default=1000)
    parser.add_argument("--shots", type=int, default=10)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    model = icl.load_model(args.model)
    task = icl.TextTask([(str(number), str(number + 1)) for number in range(args.n + args.shots)])
    print(f"{machine()}\n\n| Demonstrations | Target | Seconds | Baseline | Its seconds | Scores | Peak GB |")
    print("|---|---|---|---|---|---|---|")
    for shared, kind in [(False, "class"), (True, "class"), (True, "number")]:
        prompts = task.prompts(model, args.n, args.shots, shared=shared)
        numbers = np.array([int(item.query) for item in prompts.origin.items])
        target = numbers % 2 if kind == "class" else numbers.astype(float)
        bare_forward(model, prompts[:2])  # weights are mapped from disk until first read
        found: dict[str, Any] = {}

        def ours(prompts: icl.Prompts = prompts, target: Any = target, found: Any = found) -> None:
            found["ours"] = icl.probe_layers(model, prompts, target, progress=False)

        def plain(prompts: icl.Prompts = prompts, target: Any = target, found: Any = found) -> None:
            found["plain"] = plain_probes(model, prompts, target, found["ours"].groups.numpy() >= 0)

        peak = peak_gb(lambda found=found, ours=ours: found.update(took=seconds(ours)))
        scores = f"{found['ours'].scores[1:].mean():.3f}"
        name = "cache and search" if shared else "bare forward pass"
        with our_kernels(model):
            baseline = seconds(plain if shared else partial(bare_forward, model, prompts))
        if shared:
            scores += f" against {np.mean(found['plain'][1:]):.3f}"
        print(
            f"| {'shared' if shared else 'own'} | {kind} | {found['took']:.1f} | {name} "
            f"| {baseline:.1f} ({baseline / found['took']:.1f}x) | {scores} | {peak:.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
