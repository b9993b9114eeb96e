"""Time to a good in-context regressor, against the recipe of Garg et al. at a tuned rate.

python benchmarks/training.py [--preset NAME ...]

Steps are counted first, and then a step of each recipe is timed. The baseline counts at its best rate on one
seed, which favours it.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Iterator

import joblib
import torch
from measuring import machine
from published import published_steps, step_seconds

import interp_icl as icl

GOAL = 0.05
CHECK_EVERY = 100
MOST_STEPS = 40_000
RATES = (3e-4, 1e-3)  # at 3e-3 it is still on its first plateau after 2,500 steps
SEEDS = (1, 2, 3)  # the presets were tuned on seed 0
SMALL, LARGE = (5, 11, 64, 3, 2), (20, 41, 256, 12, 8)  # dimensions, points, width, layers and heads
RECIPES = {
    "Garg's tokens and loss": {
        "model": {"layout": "separate", "positions": 64},
        "min_shots": 0,
        "queries": 1,
    },
    "The preset": {},
}


def published_errors(rate: float, seed: int) -> Iterator[float]:
    """The error at the last position, after every ``CHECK_EVERY`` steps."""
    test = icl.RegressionTask("linear", dim=5).sample(1024, 11)
    for step, (model, _) in enumerate(published_steps(rate, seed, *SMALL), 1):
        if step % CHECK_EVERY == 0:
            with torch.no_grad():
                error = (model(test.xs, test.ys) - test.ys)[:, -1].square().mean() / 5
            yield float(error)


def race(rates: tuple[float, ...], seed: int) -> tuple[float, int]:
    """The rate that reaches the goal first, and its steps."""
    runs = [published_errors(rate, seed) for rate in rates]
    for steps in range(CHECK_EVERY, MOST_STEPS, CHECK_EVERY):
        error, rate = min(zip(map(next, runs), rates, strict=True))
        if error <= GOAL:
            return rate, steps
    raise RuntimeError(f"No rate among {rates} reaches an error of {GOAL}.")


def our_steps(config: icl.TrainConfig) -> int:
    with tempfile.TemporaryDirectory() as folder:
        log = icl.train(config.changed(log_every=CHECK_EVERY), folder, progress=False).log()
    return int(log["step"][log["error"] <= GOAL].min())


def our_step_seconds(config: icl.TrainConfig) -> float:
    with tempfile.TemporaryDirectory() as folder:
        return icl.train(config.changed(steps=300), folder, progress=False).log()["seconds"].iloc[-1] / 300


def preset_line(name: str, large_step: float) -> str:
    config = icl.TrainConfig.preset(name, seed=SEEDS[0])
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        model = icl.load_model(icl.train(config, folder, progress=False))
        took = time.perf_counter() - start
    scores = icl.evaluate(model, config.task.prompts(model, n=1024, shots=config.shots, seed=config.seed))
    error, low, high = (value / config.task.error_scale for value in (scores.mean, *scores.interval))
    return (
        f"{name}: {error:.2g} [{low:.2g}, {high:.2g}] in {took:.0f} s = {took / large_step:.0f} large steps"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--preset", nargs="*", default=[], help="also train these presets")
    args = parser.parse_args()
    print(machine())
    rate, baseline = race(RATES, 0)
    side_by_side = joblib.Parallel(torch.get_num_threads())
    configs = {name: icl.TrainConfig.preset("linear-5d", **changes) for name, changes in RECIPES.items()}
    counts = {
        name: side_by_side(joblib.delayed(our_steps)(config.changed(seed=seed)) for seed in SEEDS)
        for name, config in configs.items()
    }
    print(f"The best of the rates {RATES} is {rate:g}, with {baseline} steps. Ours: {counts}\n")
    print(f"| Recipe | Steps to {GOAL} | Milliseconds a step | Median seconds | Ratio |", flush=True)
    rows = {"Published": ([baseline], step_seconds(300, *SMALL))}
    rows |= {name: (counts[name], our_step_seconds(config)) for name, config in configs.items()}
    times = {name: statistics.median(steps) * each for name, (steps, each) in rows.items()}
    for name, (steps, each) in rows.items():
        ratio = times["Published"] / times[name]
        print(f"| {name} | {steps} | {1000 * each:.1f} | {times[name]:.1f} | {ratio:.1f}x |", flush=True)
    for name in args.preset:
        print(preset_line(name, step_seconds(5, *LARGE)), flush=True)


if __name__ == "__main__":
    main()
