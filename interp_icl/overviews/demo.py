"""A first look with no download: train a small model, evaluate it, ablate its heads, and find its circuit."""

import os

from interp_icl.methods.circuits.discovery import find_circuit
from interp_icl.methods.heads.study import study_heads
from interp_icl.methods.scoring.regression import study_regression
from interp_icl.models.loading import load_model
from interp_icl.results.report import Report
from interp_icl.training.config import TrainConfig
from interp_icl.training.loop import train


def demo(
    run_folder: str | os.PathLike[str], config: TrainConfig | None = None, *, device: str = "cpu"
) -> Report:
    """Train ``linear-5d``, or ``config``, and report on it. A run already in the folder is resumed."""
    config = config or TrainConfig.preset("linear-5d")
    run = train(config, run_folder, resume=True, device=device)
    model = load_model(run, device=device)
    errors = study_regression(model, config.task, seed=config.seed)
    prompts = config.task.prompts(model, shots=config.shots, seed=config.seed)
    heads = study_heads(model, prompts, top=4, seed=config.seed)
    circuit = find_circuit(model, prompts, seed=config.seed)
    results = {"training": run.curve()} | errors.results | heads.results | {"circuit": circuit}
    title = f"A transformer that learns {config.task.name} regression in context"
    leading = "controls", "errors", "heads", "circuit"
    return Report(title, results, "heads", leading, pictured="errors")
