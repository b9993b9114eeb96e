"""Edelman et al.: two states, attention only, one head of width 16, AdamW. Positions are rotary here."""

from protocol import Study, change, show

import interp_icl as icl

CONFIG = icl.TrainConfig.preset(
    "markov",
    steps=4000,
    batch_size=64,
    task={"states": 2},
    model={"width": 16, "heads": 1, "mlp": 0},
    optimizer={"name": "adamw", "lr": 5e-4, "decay": 0},
)


def measure(model):
    prompts = CONFIG.task.prompts(model, study.prompts(512), seed=100)
    distances = icl.rule_distances(model, prompts, shots=range(50, 100))
    return dict(zip(distances.lines, distances.values, strict=True))


if __name__ == "__main__":
    study = Study("edelman")
    grid = study.grid(CONFIG, {"2 layers": {}, "1 layer": {"model.layers": 1}}, measure)
    show(grid)
    change(grid, "bigram", "unigram")
    for name in grid.names:
        for run in grid.runs(name):
            formation = icl.study_formation(run, n=study.prompts(64), progress=False)["formation"]
            print(name, formation.notes()[0])
