"""Chan et al. and Reddy: do bursts and many items favour learning in context over learning in the weights?"""

from protocol import Study, compare, show

import interp_icl as icl

CONFIG = icl.TrainConfig.preset("item-label", log_checkpoints=0, log_every=100)
SETTINGS = {
    "bursty": {},
    "not bursty": {"task.bursty": 0},
    "128 items": {"task.items": 128},
    "Zipf": {"task.zipf": 1},
}
TESTS = {
    "swapped labels": {"swapped": True},
    "new items": {"new_items": True},
    "item not shown": {"burstiness": 0},
}


def measure(model):
    task = icl.training_task(model).shifted(bursty=1, zipf=0)
    drawn = {
        name: task.shifted(**changes).prompts(model, study.prompts(2048)) for name, changes in TESTS.items()
    }
    return {name: icl.evaluate(model, prompts, metric="accuracy").mean for name, prompts in drawn.items()}


if __name__ == "__main__":
    study = Study("reddy")
    grid = study.grid(CONFIG, SETTINGS, measure)
    show(grid)
    for name in list(SETTINGS)[1:]:
        compare(grid, name, "bursty", TESTS)
    print("Loss of each bursty run, every 100 steps:", grid.curves[0].T.numpy().round(1).tolist())
