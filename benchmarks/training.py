"""Time to a good in-context regressor, against the recipe of Garg et al.

python benchmarks/training.py [--baseline RATE ...] [--preset NAME ...]
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Iterator
from itertools import islice

import torch
from measuring import machine
from transformers import GPT2Config, GPT2Model

import interp_icl as icl

GOAL = 0.05
BASELINE_STEPS = 26_000  # to the goal at the best constant rate; --baseline measures it again
SEEDS = (1, 2, 3)  # the presets were tuned on seed 0
LAYOUTS = {"paired": {}, "separate": {"model": {"layout": "separate", "positions": 64}}}


class Published(torch.nn.Module):
    """Alternating x and (y, 0, ..., 0) tokens through one read-in and a GPT-2 body with no dropout."""

    def __init__(self, dim: int, points: int, width: int, layers: int, heads: int) -> None:
        super().__init__()
        quiet = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
        config = GPT2Config(
            n_positions=2 * points, n_embd=width, n_layer=layers, n_head=heads, use_cache=False, **quiet
        )
        self.read_in, self.body, self.read_out = (
            torch.nn.Linear(dim, width),
            GPT2Model(config),
            torch.nn.Linear(width, 1),
        )

    def forward(self, xs: torch.Tensor, ys: torch.Tensor) -> torch.Tensor:
        labels = torch.nn.functional.pad(ys[..., None], (0, xs.shape[2] - 1))
        hidden = self.body(
            inputs_embeds=self.read_in(torch.stack([xs, labels], 2).flatten(1, 2))
        ).last_hidden_state
        return self.read_out(hidden)[:, ::2, 0]


def published_steps(rate: float, dim: int, points: int, *size: int) -> Iterator[tuple[Published, float]]:
    """Train for ever, yielding the model and each step's seconds."""
    torch.manual_seed(0)
    model = Published(dim, points, *size)
    adam = torch.optim.Adam(model.parameters(), rate)
    while True:
        start = time.perf_counter()
        xs = torch.randn(64, points, dim)
        ys = (xs @ torch.randn(64, dim, 1))[..., 0]
        adam.zero_grad()
        (model(xs, ys) - ys).square().mean().backward()
        adam.step()
        yield model, time.perf_counter() - start


def step_seconds(count: int, *shape: int) -> float:
    return statistics.median(took for _, took in islice(published_steps(1e-4, *shape), 2, 2 + count))


def steps_to_goal(rate: float, limit: int) -> int | None:
    test = icl.RegressionTask("linear", dim=5).sample(1024, 11)
    for step, (model, _) in enumerate(islice(published_steps(rate, 5, 11, 64, 3, 2), limit), 1):
        if step % 250 == 0:
            with torch.no_grad():
                error = float((model(test.xs, test.ys) - test.ys)[:, -1].square().mean() / 5)
            if step % 2000 == 0 or error <= GOAL:
                print(f"published recipe at {rate:g}: step {step}, error {error:.3f}", flush=True)
            if error <= GOAL:
                return step
    return None


def trained(config: icl.TrainConfig) -> tuple[float, float, icl.Scores]:
    """Training seconds until the goal, the whole call's seconds, and the final score on fresh prompts."""
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        run = icl.train(config, folder, progress=False)
        took, log, model = time.perf_counter() - start, run.log(), icl.load_model(run)
    scores = icl.evaluate(model, config.task.prompts(model, n=1024, shots=config.shots, seed=config.seed))
    return log["seconds"][log["error"] <= GOAL].min(), took, scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--baseline", nargs="+", type=float, metavar="RATE", help="train it in full: minutes each"
    )
    parser.add_argument("--preset", nargs="*", default=[], help="also train these presets")
    args = parser.parse_args()
    print(machine())
    steps = BASELINE_STEPS
    if args.baseline:
        steps = 40_000
        for rate in args.baseline:
            steps = steps_to_goal(rate, steps) or steps
    small, large = step_seconds(300, 5, 11, 64, 3, 2), step_seconds(5, 20, 41, 256, 12, 8)
    print(f"Published, 3 layers: {steps} steps of {small * 1000:.1f} ms. 12 layers: {large:.2f} s a step.\n")
    print(f"| Tokens | Seconds to {GOAL} | Ratio | Final error | Seconds in all | In 12-layer steps |")
    print("|---|---|---|---|---|---|")
    for layout, changes in LAYOUTS.items():
        runs = [trained(icl.TrainConfig.preset("linear-5d", seed=seed, **changes)) for seed in SEEDS]
        reached, took = (statistics.median(run[index] for run in runs) for index in (0, 1))
        errors = ", ".join(f"{scores.mean / 5:.4f}" for *_, scores in runs)
        print(
            f"| {layout} | {reached:.1f} | {steps * small / reached:.0f}x "
            f"| {errors} | {took:.0f} | {took / large:.0f} |",
            flush=True,
        )
    for name in args.preset:
        config = icl.TrainConfig.preset(name, seed=SEEDS[0])
        _, took, scores = trained(config)
        error, low, high = (value / config.task.error_scale for value in (scores.mean, *scores.interval))
        print(f"{name}: {error:.2g} [{low:.2g}, {high:.2g}] in {took:.0f} s = {took / large:.0f} large steps")


if __name__ == "__main__":
    main()
