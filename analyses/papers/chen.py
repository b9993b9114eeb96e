"""Chen, Zhao and Zou: what do probes find, layer by layer? Linear attention, no MLP, no norm, AdamW.

These runs are short, and end near ridge. They are no test of the paper's pattern of heads.
"""

from protocol import Study, change, compare, show

import interp_icl as icl

CONFIG = icl.TrainConfig.preset(
    "sparse-16d",
    steps=3000,
    log_every=1000,
    model={"heads": 8, "head_width": 8, "norm": False, "init_scale": 0.5},
    optimizer={"name": "adamw", "lr": 3e-3, "warmup": 200, "weight_decay": 0, "decay": 0.7},
)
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
    return found | {"P-probe after layer 0": after, "P-probe before it": before}


if __name__ == "__main__":
    study = Study("chen")
    grid = study.grid(CONFIG, SETTINGS, measure)
    show(grid)
    change(grid, "error", "ridge")
    change(grid, "P-probe after layer 0", "P-probe before it")
    for layer in (1, 2, 3):
        change(grid, f"R² after layer {layer}", f"R² after layer {layer - 1}")
    compare(grid, "8 heads", "1 head", ["error", "P-probe after layer 0"])
