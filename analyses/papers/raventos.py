"""Raventós et al.: as the pool of training functions grows, does a model move from its posterior to ridge?"""

from protocol import Study, change, show

import interp_icl as icl

NOISE = 0.5
CONFIG = icl.TrainConfig.preset(
    "linear-5d", steps=2500, batch_size=32, shots=16, task={"dim": 8, "noise": NOISE}
)
SETTINGS = {"task.pool": [4, 32, 256, 2048]}


def measure(model):
    """The squared distance from each learner's prediction, on functions that are not in the pool."""
    task = icl.training_task(model)
    prompts = task.prompts(model, study.prompts(1024), 16, seed=100)
    predictions = model(prompts.inputs.to(study.options.device))[:, -1].detach().cpu()
    problem = prompts.xs[:, :-1], prompts.ys[:, :-1], prompts.xs[:, -1:]
    learners = {"the pool's posterior": task.pool_learner(), "ridge": icl.learner("ridge", NOISE**2)}
    return {
        name: (rival.predict(*problem)[0] - predictions).square() / task.dim
        for name, rival in learners.items()
    }


if __name__ == "__main__":
    study = Study("raventos")
    grid = study.grid(CONFIG, SETTINGS, measure)
    show(grid)
    change(grid, "ridge", "the pool's posterior")
