"""Chen, Zhao and Zou: does only the first layer need many heads? Linear attention, no MLP, no norm, AdamW.

Each seed trains for about 25 minutes on one core. The first layer has a head for each input dimension, and
every later head is wide enough for a step of descent by itself, as in the paper's construction.
"""

from protocol import Study, change, show

import interp_icl as icl

CONFIG = icl.TrainConfig.preset(
    "sparse-16d",
    steps=80_000,
    log_every=2000,
    model={"heads": (16, 4, 4, 4), "head_width": (4, 16, 16, 16), "norm": False, "init_scale": 0.5},
    optimizer={"name": "adamw", "lr": 3e-3, "warmup": 200, "weight_decay": 0, "decay": 0.6},
)
NEEDED_RISE = 0.1  # in the median error, when one head is removed
PRUNINGS = {0: "unpruned", 1: "top later heads kept", 2: "random later heads kept", 4: "layer 0 pruned"}


def measure(model):
    """Medians too: without a norm, one prompt of a pruned model can outweigh all others."""
    task = icl.training_task(model)
    prompts = task.prompts(model, study.prompts(4096), seed=100)
    curves = icl.error_curves(model, prompts, learners=["ridge", "lasso"], shots=[10])
    found = dict(zip(["error", "ridge", "lasso"], curves.values, strict=True))
    effects = icl.ablate_heads(model, prompts, method="zero")
    rises = (effects.values + effects.baseline).quantile(0.5, -1) / effects.baseline.quantile(0.5) - 1
    for layer, of_heads in enumerate(rises.nan_to_num().clamp(min=0)):
        found[f"heads needed in layer {layer}"] = (of_heads > NEEDED_RISE).sum()
        found[f"top share in layer {layer}"] = of_heads.max() / of_heads.sum()
    errors = icl.prune_heads(model, prompts).values / task.error_scale
    for row, name in PRUNINGS.items():
        found |= {name: errors[row], f"{name}, median": errors[row].median()}
    return found


if __name__ == "__main__":
    study = Study("chen_heads")
    grid = study.grid(CONFIG, None, measure)
    show(grid)
    for name in grid.measures:
        print(f"{name}, seed by seed:", ", ".join(f"{value:.3g}" for value in grid.value("base", name)))
    change(grid, "error", "ridge")
    for other in ("unpruned", "random later heads kept", "layer 0 pruned"):
        change(grid, "top later heads kept", other)
        change(grid, "top later heads kept, median", f"{other}, median")
