"""The markov preset against its goal, and a grid of four seeds against four runs in a row.

python benchmarks/grids.py
"""

import tempfile
import time
from pathlib import Path

from measuring import flop_rates, machine, seconds
from published import step_seconds
from training import LARGE, SEEDS

import interp_icl as icl

WIDE = {"task": {"dim": 8}, "model": {"width": 96, "layers": 6, "heads": 4}, "shots": 50, "steps": 25}
GRIDS = {
    "`linear-5d`": icl.TrainConfig.preset("linear-5d", steps=1000, log_every=1000),
    "Width 96, 6 layers": icl.TrainConfig.of(WIDE),
}


def markov(folder: Path) -> None:
    large_step = step_seconds(3, *LARGE)
    start = time.perf_counter()
    run = icl.train(icl.TrainConfig.preset("markov", seed=SEEDS[0]), folder / "markov", progress=False)
    took = time.perf_counter() - start
    model = icl.load_model(run)
    prompts = run.config.task.prompts(model, 1024)
    print(f"markov: {took:.0f} s, or {took / large_step:.0f} steps of the 12-layer recipe")
    print(icl.rule_distances(model, prompts).notes()[0])
    others = run.config.task.prompts(model, 256, seed=1)
    scores = icl.score_heads(model, others).mean[0]
    heads = (scores > 0.5).nonzero().tolist()
    without = [icl.Edit("z", layer, [head], value=icl.Mean(others)) for layer, head in heads]
    with icl.editing(model, *without):
        print(f"Without the previous-token heads {heads}:", icl.rule_distances(model, prompts).notes()[0])
    print("Its circuit:", icl.find_circuit(model, prompts[:256]).edges)


def step_flops(config: icl.TrainConfig) -> float:
    """Of the blocks' weight products, forwards and backwards."""
    shape = config.model
    tokens = config.batch_size * (2 * config.shots + config.queries)
    return 6.0 * tokens * shape.layers * (4 + 2 * shape.mlp) * shape.width**2


def grid_row(config: icl.TrainConfig, folder: Path, rate: float) -> str:
    def grid(name: str, workers: int | None, steps: int = config.steps) -> float:
        settings = config.changed(steps=steps)
        return seconds(
            lambda: icl.train_grid(settings, out=folder / name, seeds=4, workers=workers, progress=False)
        )

    start = grid("start", None, steps=1)
    in_a_row, side_by_side = grid("in a row", 1), grid("side by side", None)
    steps = 4 * config.steps
    share = steps * step_flops(config) / side_by_side / rate
    speeds = f"{steps / in_a_row:.3g} | {steps / side_by_side:.3g} | {in_a_row / side_by_side:.2f}x"
    return f"{speeds} | {share:.0%} | {start:.0f}"


if __name__ == "__main__":
    print(machine())
    with tempfile.TemporaryDirectory() as scratch:
        markov(Path(scratch))
        _, best_rate = flop_rates()
        print(
            "| Model | Steps a second, in a row | In a grid | Ratio | Of FLOP limit | Seconds for one step |"
        )
        for index, (name, settings) in enumerate(GRIDS.items()):
            print(f"| {name} | {grid_row(settings, Path(scratch, str(index)), best_rate)} |", flush=True)
