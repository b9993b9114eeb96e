"""What the scripts of this folder share. Each fixes its protocol, trains three seeds, and prints its figures.

python analyses/papers/NAME.py [--device cuda] [--workers N] [--out DIR] [--quick]
"""

import argparse
from pathlib import Path

from scipy import stats

import interp_icl as icl


class Study:
    """A script's options. A quick study only shows that the script runs."""

    def __init__(self, name):
        parser = argparse.ArgumentParser(description=__doc__)
        parser.add_argument("--device", default="cpu")
        parser.add_argument("--workers", type=int)
        parser.add_argument("--out", type=Path, default=Path("runs"))
        parser.add_argument("--quick", action="store_true")
        self.options = parser.parse_args()
        self.folder = self.options.out / (name + "-quick" * self.options.quick)

    def prompts(self, count):
        return 16 if self.options.quick else count

    def grid(self, config, settings, measure, part="runs", seeds=3):
        """Train and measure, or go on where an earlier call stopped."""
        if self.options.quick:
            narrow = {"width": 16, "head_width": 4}
            config = config.changed(
                steps=1, batch_size=2, model=narrow, checkpoint_every=1, log_checkpoints=0
            )
            seeds = 1 if isinstance(seeds, int) else seeds
        return icl.train_grid(
            config.changed(precision="float32"),
            settings,
            out=self.folder / part,
            seeds=seeds,
            measure=measure,
            workers=self.options.workers,
            device=self.options.device,
            progress=False,
        )


def over_seeds(values):
    """The mean, and Student's 95% interval."""
    if (values == values[0]).all():  # one seed, or a learner that is the same for all
        return f"{values.mean():.3g}"
    low, high = stats.ttest_1samp(values.numpy(), 0).confidence_interval()
    return f"{values.mean():.3g} [{low:.3g}, {high:.3g}]"


def show(grid):
    for measure in grid.measures:
        print(
            f"{measure}:", "; ".join(f"{name} {over_seeds(grid.value(name, measure))}" for name in grid.names)
        )


def compare(grid, first, second, measures):
    """Two settings, seed by seed."""
    gaps = [f"{name} {over_seeds(grid.value(first, name) - grid.value(second, name))}" for name in measures]
    print(f"{first} minus {second}:", "; ".join(gaps))


def change(grid, first, second):
    """Two measures of the same runs."""
    gaps = [f"{name} {over_seeds(grid.value(name, first) - grid.value(name, second))}" for name in grid.names]
    print(f"{first} minus {second}:", "; ".join(gaps))
