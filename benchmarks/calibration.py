"""Do intervals cover, and do verdicts stay silent, as often as they promise? Everything is seeded.

python benchmarks/calibration.py [--folder DIR] [--only PART ...]

Real values come from a trained regressor and from GPT-2. Each large set stands for a population, from which
many studies of the usual size are drawn. Each rate stands beside that of the textbook method.
"""

import argparse
import math
import random
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from scipy import stats
from torch import Tensor

import interp_icl as icl
from interp_icl.results.statistics import Scale, bounds

STUDIES, SWEEPS = 4000, 1000
QUIET: dict[str, Any] = {"progress": False}
Row = tuple[str, float, float | None]


def seeded() -> torch.Generator:
    return torch.Generator().manual_seed(0)


def share(flags: Any) -> float:
    return float(torch.as_tensor(flags).double().mean())


def student(values: Tensor) -> tuple[Tensor, Tensor]:
    n = values.shape[-1]
    reach = stats.t.ppf(0.975, n - 1) * values.std(-1) / math.sqrt(n)
    return values.mean(-1) - reach, values.mean(-1) + reach


def covers(ends: tuple[Tensor, Tensor], truth: float) -> Tensor:
    return (ends[0] <= truth) & (truth <= ends[1])


@cache
def gpt2() -> Any:
    return icl.load_model("openai-community/gpt2")


@cache
def regressor() -> Any:
    return icl.load_model(icl.train("linear-5d", FOLDER / "regressor", resume=True, **QUIET))


def regression_prompts(n: int) -> Any:
    return icl.training_task(regressor()).prompts(regressor(), n)


def past_tense(n: int) -> Any:
    return icl.TextTask.builtin("past-tense").prompts(gpt2(), n)


def kept(name: str, analysis: Callable[[], Any]) -> Any:
    if not (FOLDER / name).exists():
        analysis().save(FOLDER / name)
    return icl.load_result(FOLDER / name)


def sweeps() -> dict[str, Any]:
    return {
        "GPT-2": kept("gpt2", lambda: icl.ablate_heads(gpt2(), past_tense(752), positions="last", **QUIET)),
        "Regressor": kept(
            "heads", lambda: icl.ablate_heads(regressor(), regression_prompts(20_000), **QUIET)
        ),
    }


def coverage() -> Iterator[Row]:
    """The share of 95% intervals that hold the true mean."""
    generator = seeded()

    def row(name: str, values: Tensor, truth: float, scale: Scale = "number") -> Row:
        values = values.double()
        return name, share(covers(bounds(values, None, scale), truth)), share(covers(student(values), truth))

    def normal(n: int) -> Tensor:
        return torch.randn(STUDIES, n, generator=generator)

    def chance(p: float) -> Tensor:
        return (torch.rand(STUDIES, 64, generator=generator) < p).double()

    yield row("Normal values, n = 8", normal(8), 0)
    yield row("Normal values, n = 64", normal(64), 0)
    yield row("Log-normal values, n = 32", normal(32).exp(), math.exp(0.5))
    yield row("An accuracy of 0.98, n = 64", chance(0.98), 0.98, "rate")
    yield row("A change in accuracy of 0.03, n = 64", chance(0.04) - chance(0.01), 0.03, "change in a rate")
    populations = {name: sweep.baseline.double() for name, sweep in sweeps().items()}
    for name, what, n in [("Regressor", "error", 64), ("Regressor", "error", 256), ("GPT-2", "logprob", 64)]:
        values = populations[name]
        drawn = values[torch.randint(len(values), (STUDIES, n), generator=generator)]
        yield row(f"{name}, {what}, n = {n}", drawn, float(values.mean()))


def repeats() -> Iterator[Row]:
    """The same for 64 prompts from only 12 antonym pairs. The truth is the mean of all such tasks."""
    pairs, rng, results = icl.TextTask.builtin("antonym").pairs, random.Random(0), []
    for _ in range(4):
        order = rng.sample(pairs, len(pairs))
        for start in range(0, len(pairs) - 11, 12):
            prompts = icl.TextTask(order[start : start + 12]).prompts(gpt2(), shots=4)
            results.append(icl.evaluate(gpt2(), prompts, **QUIET))
    truth = sum(result.mean for result in results) / len(results)
    ours = [low <= truth <= high for low, high in (result.interval for result in results)]
    textbook = covers(student(torch.stack([result.values for result in results])), truth)
    yield f"GPT-2, 12 pairs asked 64 times ({len(results)} tasks)", share(ours), share(textbook)


def significance() -> Iterator[Row]:
    """The share of sweeps that mark any head, when real effects are shifted so that none deserves it."""
    generator = seeded()
    for name, sweep in sweeps().items():
        centred = sweep.values - sweep.mean[..., None]
        smallest = sweep.smallest_effect
        cases = {
            "all effects zero": (centred, 0, smallest),
            "the same, with no smallest effect": (centred, 0, 0),
            "all just at the smallest effect": (centred, smallest, smallest),
        }
        for case, (values, size, stated) in cases.items():
            ours, textbook = [], []
            for _ in range(SWEEPS):
                ids = torch.randint(values.shape[-1], (64,), generator=generator)
                drawn = values[..., ids] - size
                settings = sweep.settings | {"smallest_effect": stated}
                frame = replace(sweep, values=drawn, queries=None, settings=settings).to_frame()
                ours.append(bool(frame["significant"].any()))
                p = stats.ttest_1samp(drawn.flatten(0, 1).double(), 0, axis=1).pvalue
                textbook.append(bool((stats.false_discovery_control(p) <= 0.05).any()))
            yield f"{name}, {case}", share(ours), share(textbook) if not size else None


def random_groups() -> Iterator[Row]:
    """The share of random groups whose excess over the random control excludes zero."""
    generator = seeded()
    cases = [("GPT-2", gpt2, past_tense(64), "last", size) for size in (1, 4, 16)]
    cases.append(("Regressor", regressor, regression_prompts(256), "all", 3))
    for name, model, prompts, positions, size in cases:
        heads = [(index // 2, index % 2) for index in range(size)]
        options = {"draws": 200, "positions": positions} | QUIET
        pool = kept(f"{name}-{size}", partial(icl.ablate_groups, model(), prompts, {"any": heads}, **options))
        ours, textbook = [], []
        for _ in range(SWEEPS):
            drawn = pool.random[:, torch.randperm(200, generator=generator)[:20]]
            row = replace(pool, values=drawn[:, 0], random=drawn[:, 1:]).to_frame().iloc[0]
            ours.append(not row["excess_low"] <= 0 <= row["excess_high"])
            textbook.append(not covers(student(drawn[0, 0] - drawn[0, 1:].mean(0)), 0))
        yield f"{name}, groups of {size}", share(ours), share(textbook)


def nothing_to_learn() -> Iterator[Row]:
    """The share of tasks with a positive verdict on distilgpt2, when 300 words have coin-flip labels."""
    model, words = icl.load_model("distilbert/distilgpt2"), icl.TextTask.builtin("capitalize").pairs[:300]
    verdicts: dict[str, list[bool]] = {"learns": [], "a significant head": [], "the vector works": []}
    for seed in range(20):
        rng = random.Random(seed)
        task = icl.TextTask([(word, rng.choice(["yes", "no"])) for word, _ in words])
        prompts = task.prompts(model, shots=4, seed=seed)
        verdicts["learns"].append(icl.evaluate_controls(model, prompts, **QUIET).learns)
        heads = icl.ablate_heads(model, prompts, positions="last", **QUIET).to_frame()
        verdicts["a significant head"].append(bool(heads["significant"].any()))
        if seed < 10:
            verdicts["the vector works"].append(
                icl.concept_vector(model, task, shots=4, seed=seed, **QUIET).works
            )
    for name, found in verdicts.items():
        yield f"Coin flips: {name} ({len(found)} tasks)", share(found), None


PARTS = {part.__name__: part for part in (coverage, repeats, significance, random_groups, nothing_to_learn)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("out/calibration"), help="keeps the populations")
    parser.add_argument("--only", nargs="*", default=list(PARTS), choices=PARTS)
    args = parser.parse_args()
    FOLDER = args.folder
    for part in (PARTS[name] for name in args.only):
        print(f"\n{part.__doc__}\n\n| Case | Ours | Textbook |\n|---|---|---|")
        for case, ours, textbook in part():
            print(f"| {case} | {ours:.3f} | {'' if textbook is None else f'{textbook:.3f}'} |", flush=True)
