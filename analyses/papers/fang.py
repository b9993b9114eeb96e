"""Fang, Wang et al.: what does InvICL gain in regression?

As their thread describes: separate tokens, learned positions, Adam, the loss at every label where the scheme
hides it, and one query for each prompt. The test goes to 2.5 times the training length.
"""

from dataclasses import replace

import torch
from protocol import Study, compare, over_seeds, show

import interp_icl as icl

CONFIG = icl.TrainConfig(
    task=icl.RegressionTask(dim=5),
    model={"width": 32, "layers": 4, "heads": 2, "mlp": 2, "layout": "separate", "positions": 128},
    optimizer={"name": "adamw", "lr": 3e-3, "warmup": 100},
    steps=3000,
    batch_size=32,
    log_every=500,
    checkpoint_every=500,
)
SCHEMES = {
    "causal": "causal",
    "invicl": "invicl",
    "prefix": "prefix",
    "bag": "bag",
    "mask only": "invicl/sequential",
    "positions only": "causal/symmetric",
}
TASKS = {"sparse": {"function": "sparse", "sparsity": 2}, "tree": {"function": "tree", "depth": 2}}
SETTINGS = {name: {"model.scheme": scheme} for name, scheme in SCHEMES.items()} | {
    f"{scheme}, {name}": {"model.scheme": scheme, "task": task}
    for name, task in TASKS.items()
    for scheme in ("causal", "invicl")
}
SHIFTS = {"inputs times 3": {"scale": 3}, "subspace": {"subspace": 3}, "noise 1": {"noise": 1}}


def error(model, task, shots):
    prompts = task.prompts(model, study.prompts(1024), shots, seed=100)
    return icl.evaluate(model, prompts).mean / task.error_scale


def measure(model):
    task = icl.training_task(model)
    found = {f"{shots} examples": error(model, task, shots) for shots in (10, 25)}
    found |= {name: error(model, task.shifted(**changes), 10) for name, changes in SHIFTS.items()}
    prompts = task.prompts(model, study.prompts(1024), seed=100)
    found["order sensitivity"] = icl.order_sensitivity(model, prompts).values[0, 0]
    scores = icl.probe_layers(model, prompts).scores[1:4]
    return found | {f"R² after layer {layer}": score for layer, score in enumerate(scores)}


def long_errors(folder):
    """At each kept step, the error with 25 examples."""
    models = (
        icl.load_model(folder, step=step, device=study.options.device) for step in icl.Run(folder).checkpoints
    )
    return [error(model, CONFIG.task, 25) for model in models]


def without_the_query(prompts):
    return replace(prompts, mask=prompts.visible() & ~prompts.select("query")[:, None])


def construction(dim=8, shots=10):
    """Von Oswald's weights under two masks. These are identities, as nothing is trained."""

    def distance(scheme, layers, rate, weights):
        model = icl.descent_model(dim, layers, rate, summed=True)
        prompts = icl.RegressionTask(dim=dim).prompts(model, study.prompts(256), shots)
        predicted = -icl.hidden_states(model, prompts.under(scheme).under(without_the_query))[-1, :, dim]
        expected = (weights(prompts.xs[:, :-1].double(), prompts.ys[:, :-1]) * prompts.xs[:, -1]).sum(1)
        print(f"{scheme}, {layers} layers at {rate}: {(predicted - expected).norm() / expected.norm():.1e}")

    def online(xs, ys):
        """One pass, with each step fitting its example exactly."""
        w = torch.zeros_like(xs[:, 0])
        for x, y in zip(xs.unbind(1), ys.unbind(1), strict=True):
            w += x * ((y - (w * x).sum(1)) / x.square().sum(1))[:, None]
        return w

    print("The relative distance from online descent, and from the first gradient taken in every layer:")
    for layers in (8, study.prompts(200)):
        distance("causal", layers, 0.05, online)
    for rate in (0.01, 0.001):
        distance("bag", 8, rate, lambda xs, ys, rate=rate: 8 * rate * (ys[..., None] * xs).sum(1))


if __name__ == "__main__":
    study = Study("fang")
    grid = study.grid(CONFIG, SETTINGS, measure)
    show(grid)
    for name in list(SCHEMES)[1:]:
        compare(grid, name, "causal", grid.measures[1:])
    for name in ("prefix", "bag", "mask only", "positions only"):
        compare(grid, "invicl", name, grid.measures[1:3])
    for name in TASKS:
        compare(grid, f"invicl, {name}", f"causal, {name}", grid.measures[1:3])
    causal, invicl = (
        torch.tensor(list(map(long_errors, grid.runs(name)))).T for name in ("causal", "invicl")
    )
    for step, first, second in zip(icl.Run(grid.runs("causal")[0]).checkpoints, causal, invicl, strict=True):
        gap = over_seeds(second - first)
        print(f"step {step}, 25 examples: causal {first.mean():.3g}; invicl minus it {gap}")
    construction()
