"""Xie et al.: on a mixture of hidden Markov models, do more and longer examples help?"""

from protocol import Study, change, show

import interp_icl as icl

CONFIG = icl.TrainConfig.preset("hidden-markov")
LENGTHS, SHOTS = (2, 3, 5), (0, 2, 10)


def measure(model):
    found = {}
    for length in LENGTHS:
        prompts = CONFIG.task.shifted(example_length=length).prompts(model, study.prompts(1024), 10, seed=100)
        curves = icl.error_curves(model, prompts, shots=SHOTS)
        for shots in SHOTS:
            found[f"{shots} of length {length}"] = curves.sel(learner="model", shots=shots).mean
            found[f"{shots} of length {length}, exact"] = curves.sel(
                learner="exact posterior", shots=shots
            ).mean
    distances = icl.rule_distances(model, prompts, shots=range(1, 11))
    return found | dict(zip(distances.lines, distances.values, strict=True))


if __name__ == "__main__":
    study = Study("xie")
    grid = study.grid(CONFIG, None, measure)
    show(grid)
    change(grid, "10 of length 5", "0 of length 5")
    change(grid, "10 of length 5", "10 of length 2")
    change(grid, "exact posterior", "ignoring the examples")
