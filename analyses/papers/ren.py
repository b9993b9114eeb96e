"""Ren and Liu: one softmax layer of width 12 with no MLP and no norm, trained by plain SGD.

Each variant's strength is chosen on seed 0. Every prompt has its own function.
"""

from protocol import Study, compare, over_seeds, show

import interp_icl as icl

CONFIG = icl.TrainConfig(
    task=icl.RegressionTask(dim=11, inputs="uniform", scale=3**-0.5),
    model={"width": 12, "layers": 1, "heads": 1, "mlp": 0, "norm": False, "layout": "merged"},
    optimizer={"name": "sgd", "lr": 0.5, "warmup": 0, "decay": 0},
    steps=4096,
    shots=15,
    min_shots=15,
    log_every=512,
)
STRENGTHS = {"regularised": (-0.5, 0.5), "diagonal": (-0.1, 0.1), "augmented": (0.1,), "negative": (0.1, 0.5)}


def variant(name, strength):
    return {"model": {"variant": name, "strength": strength}}


def measure(model):
    task = icl.training_task(model)
    prompts = task.prompts(model, study.prompts(4096), 15, seed=100)
    versions = {"error": prompts, "with shuffled labels": prompts.shuffled()}
    found = {
        name: icl.evaluate(model, version).values / task.error_scale for name, version in versions.items()
    }
    if model.original_model.shape.variant != "plain":
        return found
    features = icl.dual_features(model, prompts[:256], 0, counts=[12, 120, 1200])
    by_count = zip(features.x.tolist(), features["kernel attention against softmax"], strict=True)
    found |= {f"{count} random features": errors for count, errors in by_count}
    return found | {"even attention": features["even attention against softmax"][0]}


if __name__ == "__main__":
    study = Study("ren")
    tried = {f"{name} {size}": variant(name, size) for name, sizes in STRENGTHS.items() for size in sizes}
    trial = study.grid(CONFIG, tried, None, "trial", seeds=[0])
    best = [min((f"{name} {size}" for size in sizes), key=trial.value) for name, sizes in STRENGTHS.items()]
    grid = study.grid(CONFIG, {"plain": {}} | {name: tried[name] for name in best}, measure)
    show(grid)
    along_the_curve = grid.curves.mean(1)
    for row, name in enumerate(best, 1):
        compare(grid, name, "plain", ["error"])
        print("  averaged over the learning curve:", over_seeds(along_the_curve[row] - along_the_curve[0]))
