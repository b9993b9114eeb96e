"""The markov preset against its goal, and a grid of four seeds against four runs in a row.

python benchmarks/grids.py [--only markov|grids] [--against CHECKOUT]
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from measuring import flop_rates, machine, seconds
from published import step_seconds
from training import LARGE, SEEDS

import interp_icl as icl

WIDE = {"task": {"dim": 8}, "model": {"width": 96, "layers": 6, "heads": 4}, "shots": 50, "steps": 40}
GRIDS = {"`linear-5d`": {"preset": "linear-5d", "steps": 1000, "log_every": 1000}, "Width 96, 6 layers": WIDE}
IN_A_ROW = """
import json, sys, time
import interp_icl as icl

settings, folder, train = json.loads(sys.argv[1]), sys.argv[2], icl.train
start = time.perf_counter()
for seed in range(1, 5):
    train(settings | {"seed": seed}, f"{folder}/{seed}", progress=False)
print(time.perf_counter() - start)
"""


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


def grid_row(settings: dict, folder: Path, rate: float, checkout: Path) -> str:
    """The runs in a row use the package in ``checkout``, and their time leaves out its import."""
    config = icl.TrainConfig.of(settings)
    command = [sys.executable, "-c", IN_A_ROW, json.dumps(settings), str(folder / "in a row")]
    in_a_row = float(subprocess.check_output(command, cwd=checkout))
    side_by_side = seconds(lambda: icl.train_grid(config, out=folder / "grid", seeds=4, progress=False))
    steps = 4 * config.steps
    share = steps * step_flops(config) / side_by_side / rate
    return (
        f"{steps / in_a_row:.3g} | {steps / side_by_side:.3g} | {in_a_row / side_by_side:.2f}x | {share:.0%}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["markov", "grids"])
    parser.add_argument("--against", type=Path, default=Path(__file__).parent.parent, metavar="CHECKOUT")
    args = parser.parse_args()
    print(machine())
    with tempfile.TemporaryDirectory() as scratch:
        if args.only != "grids":
            markov(Path(scratch))
        if args.only != "markov":
            _, best_rate = flop_rates()
            print("| Model | Steps a second, in a row | In a grid | Ratio | Of FLOP limit |")
            for index, (name, settings) in enumerate(GRIDS.items()):
                row = grid_row(settings, Path(scratch, str(index)), best_rate, args.against)
                print(f"| {name} | {row} |", flush=True)
