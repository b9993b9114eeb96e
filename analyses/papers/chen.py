"""Chen, Zhao and Zou: does only the first layer need many heads? Linear attention, no MLP, no norm, AdamW."""

import torch
from protocol import Study, change, compare, show

import interp_icl as icl

CONFIG = icl.TrainConfig.preset(
    "sparse-16d",
    steps=54_000,
    log_every=1000,
    model={"heads": (16, 4, 4, 4), "head_width": (4, 16, 16, 16), "norm": False, "init_scale": 0.5},
    optimizer={"name": "adamw", "lr": 3e-3, "warmup": 200, "weight_decay": 0, "decay": 0.7},
)
SHORT_STEPS = 3000
SETTINGS = {
    "8 heads": {},
    "1 head": {"model": {"heads": 1, "head_width": 64}},
    "8 heads, noise 0.5": {"task.noise": 0.5},
}


def measure(model):
    task, count = icl.training_task(model), study.prompts(4096)
    prompts = task.prompts(model, count, seed=100)
    curves = icl.error_curves(model, prompts, learners=["ridge", "lasso"], shots=[10])
    found = dict(zip(["error", "ridge", "lasso"], curves.values, strict=True))
    for layer, score in enumerate(icl.probe_layers(model, prompts).scores[1:]):
        found[f"R² after layer {layer}"] = score
    after, before = icl.p_probe(model, task.prompts(model, count, seed=100, queries=11), steps=[64]).values[
        0, :2
    ]
    found |= {"P-probe after layer 0": after, "P-probe before it": before}
    if model.cfg.n_heads == 1:
        return found
    for layer, shares in enumerate(icl.head_shares(model, prompts, method="zero").shares):
        found[f"top share in layer {layer}"] = shares.max()
    errors = icl.prune_heads(model, prompts).values / task.error_scale
    names = ["unpruned", "top later heads kept", "random later heads kept", "layer 0 pruned"]
    return found | dict(zip(names, errors[torch.tensor([0, 1, 2, 4])], strict=True))


if __name__ == "__main__":
    study = Study("chen")
    long = study.grid(CONFIG, None, measure, "long")
    short = study.grid(CONFIG.changed(steps=SHORT_STEPS), SETTINGS, measure, "short")
    for grid in (long, short):
        show(grid)
        change(grid, "error", "ridge")
        change(grid, "top later heads kept", "unpruned")
        change(grid, "top later heads kept", "random later heads kept")
        change(grid, "top later heads kept", "layer 0 pruned")
        change(grid, "P-probe after layer 0", "P-probe before it")
        for layer in (1, 2, 3):
            change(grid, f"R² after layer {layer}", f"R² after layer {layer - 1}")
    compare(short, "8 heads", "1 head", ["error", "P-probe after layer 0"])
