"""Wu et al.: do trained transformers match a network that is fitted to the context?

As in their Appendix F: inputs around -2, three-layer networks, separate tokens, learned positions, an MLP as
wide as the model, Adam, and the loss at every example. The sizes are smaller.
"""

from protocol import Study, change, compare, over_seeds, show

import interp_icl as icl

SHOTS = 12
UNIT = 0.25  # ReLU networks are the same in any unit, and in this one the models train far sooner
TASK = icl.RegressionTask("relu-network", dim=3, layers=3, hidden=16, scale=UNIT, mean=-2 * UNIT)
CONFIG = icl.TrainConfig(
    task=TASK,
    model={"width": 32, "heads": 2, "mlp": 1, "layout": "separate", "positions": 64},
    optimizer={"name": "adamw", "lr": 3e-3, "warmup": 100},
    steps=4000,
    batch_size=32,
    shots=SHOTS,
    log_every=1000,
)
KINDS, DEPTHS = ("softmax", "relu"), (2, 4, 6)
SETTINGS = {
    f"{kind} {depth}": {"model": {"attention": kind, "layers": depth}} for kind in KINDS for depth in DEPTHS
} | {"softmax 4, no positions": {"model": {"layers": 4, "positions": 0}}}


def mixed_inputs(rng, shape):
    """Three inputs in ten lie around 2, once the task has added its mean."""
    return rng.standard_normal(shape) + 4 * (rng.random((*shape[:2], 1)) < 0.3)


CONDITIONS = {
    "as trained": (TASK, SHOTS),
    "18 examples": (TASK, 18),
    "mixed inputs": (TASK.shifted(inputs=mixed_inputs), SHOTS),
    "weights - 0.5": (TASK.shifted(weight_mean=-0.5), SHOTS),
    "weights + 0.5": (TASK.shifted(weight_mean=0.5), SHOTS),
}


def unexplained(model, learners):
    """For each condition, the errors of the model and of the learners, over the variance of the targets."""
    found = {}
    for name, (task, shots) in CONDITIONS.items():
        prompts = task.prompts(model, study.prompts(1024), shots, seed=100)
        tuning = task.prompts(model, study.prompts(256), shots, seed=101)
        errors = icl.error_curves(model, prompts, learners=learners, tuning=tuning, shots=[shots]).values[
            :, 0
        ]
        found[name] = errors * task.error_scale / prompts.noiseless.var()
    return found


def measure(model):
    return {name: errors[0] for name, errors in unexplained(model, []).items()}


if __name__ == "__main__":
    study = Study("wu")
    grid = study.grid(CONFIG, SETTINGS, measure)
    show(grid)
    for kind in KINDS:
        compare(grid, f"{kind} 4", f"{kind} 2", ["as trained"])
        compare(grid, f"{kind} 6", f"{kind} 4", ["as trained"])
        compare(grid, f"{kind} 6", f"{kind} 2", ["as trained"])
    change(grid, "18 examples", "as trained")
    change(grid, "mixed inputs", "as trained")
    network = icl.learner("network", hidden=32, layers=3, steps=study.prompts(100))
    for name, errors in unexplained(icl.load_model(grid.runs("softmax 2")[0]), [network, "ridge"]).items():
        _, fitted, ridge = errors.mean(1).numpy()
        gaps = [f"{kind} 6 minus it {over_seeds(grid.value(f'{kind} 6', name) - fitted)}" for kind in KINDS]
        print(f"{name}: ridge {ridge:.3g}; fitted network {fitted:.3g};", "; ".join(gaps))
