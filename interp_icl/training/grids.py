"""Train several settings with several seeds, side by side."""

import hashlib
import itertools
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import joblib
import pandas as pd
import torch
from transformer_lens import TransformerBridge

from interp_icl import cluster
from interp_icl.checks import check_limit, whole_number
from interp_icl.models.loading import load_model
from interp_icl.progress import progress_bar
from interp_icl.results.base import Result
from interp_icl.results.runs import VALIDATION, RunGrid
from interp_icl.training.loop import DivergenceError, train
from interp_icl.training.run import Run, read_config

MAX_RUNS = 10_000
Measure = Callable[[TransformerBridge], Result | Mapping[str, Any]]
Job = tuple[Any, Path]
"""A config, and the folder of its run."""


def train_grid(
    config: Any,
    settings: Mapping[str, Any] | None = None,
    *,
    out: str | os.PathLike[str],
    seeds: int | Iterable[int] = 3,
    measure: Measure | None = None,
    workers: int | None = None,
    device: str = "cpu",
    progress: bool = True,
) -> RunGrid:
    """Train each setting with each seed, and compare the settings seed by seed. A second call goes on.

    Under a launcher, each process trains whole runs.

    Args:
        config: As for ``train``.
        settings: Named changes to the config, as ``{"deep": {"model": {"layers": 6}}}``; or lists of values,
            as ``{"model.layers": [2, 6], "optimizer.lr": [0.01, 0.03]}``, for every combination of them.
        out: The folder that holds a folder for each run.
        seeds: Their number, for the seeds 1, 2, ...; or the seeds.
        measure: From a trained model to a result or a dict of numbers, whose means are compared too.
        workers: How many runs train at once, each in a process; by default one for each core, or 1 on a GPU.
    """
    base = read_config(config)
    named = _named_changes({"base": {}} if settings is None else settings)
    numbers = _checked_seeds(seeds)
    check_limit("runs", len(named) * len(numbers), MAX_RUNS, "Use fewer settings or seeds.")
    folder = Path(out).expanduser().resolve()
    jobs = [
        (base.changed(**changes, seed=seed), folder / f"{_plain_name(name)}-seed-{seed}")
        for name, changes in named.items()
        for seed in numbers
    ]
    cores = min(torch.get_num_threads(), joblib.cpu_count()) if torch.device(device).type == "cpu" else 1
    workers = min(len(jobs), cores if workers is None else whole_number("workers", workers, 1))
    found = []
    with progress_bar(len(jobs), progress) as bar:
        for measured in _outcomes(partial(_outcome, measure, device), jobs, workers):
            found.append(measured)
            bar.update()
    finals = pd.DataFrame(found, dtype=float)
    logs = pd.concat([Run(path).log().set_index("step")["error"] for _, path in jobs], axis=1).sort_index()
    shape = len(named), len(numbers)
    processes = {"processes": cluster.size()} if cluster.size() > 1 else {}
    return RunGrid(
        values=torch.tensor(finals.to_numpy().T).unflatten(1, shape),
        curves=torch.tensor(logs.to_numpy()).unflatten(1, shape).transpose(0, 1).contiguous(),
        steps=torch.tensor(logs.index.to_numpy()),
        measures=list(map(str, finals.columns)),
        names=list(named),
        seeds=numbers,
        folders=[
            [str(path) for _, path in jobs[start : start + shape[1]]]
            for start in range(0, len(jobs), shape[1])
        ],
        settings={"configs": dict(zip(named, (own.to_dict() for own, _ in jobs[:: shape[1]]), strict=True))}
        | processes,
    )


def _outcomes(
    work: Callable[[Job], dict[str, float]], jobs: list[Job], workers: int
) -> Iterator[dict[str, float]]:
    if cluster.size() > 1:
        cluster.require_same(lambda: repr([(config.to_dict(), path) for config, path in jobs]))
        return (outcome for _, outcome in cluster.spread(jobs, work))
    with joblib.parallel_config("loky", inner_max_num_threads=max(1, torch.get_num_threads() // workers)):
        side_by_side = joblib.Parallel(workers, return_as="generator", batch_size=1)
        outcomes: Iterator[dict[str, float]] = side_by_side(map(joblib.delayed(work), jobs))
    return outcomes


def _outcome(measure: Measure | None, device: str, job: Job) -> dict[str, float]:
    config, path = job
    try:
        with cluster.alone():
            run = train(config, path, resume=True, device=device, progress=False)
    except DivergenceError:
        return {VALIDATION: math.nan}
    outcome = {VALIDATION: run.rows()[-1]["error"]}
    if measure is None:
        return outcome
    with cluster.alone():
        found = measure(load_model(run, device=device))
    if not isinstance(found, Result | Mapping):
        raise ValueError(f"measure must return a result or a dict of numbers, not a {type(found).__name__}.")
    series = found.series() if isinstance(found, Result) else found
    return outcome | {
        name: float(torch.as_tensor(values).double().nanmean()) for name, values in series.items()
    }


def _checked_seeds(seeds: int | Iterable[int]) -> list[int]:
    if not isinstance(seeds, Iterable):
        return list(range(1, whole_number("seeds", seeds, 1, MAX_RUNS) + 1))
    numbers = [whole_number("A seed", seed, 0) for seed in seeds]
    if not numbers or len(set(numbers)) < len(numbers):
        raise ValueError(f"seeds must be a number or a list of different seeds, not {numbers}.")
    return numbers


def _named_changes(settings: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    is_table = isinstance(settings, Mapping) and bool(settings)
    if is_table and all(isinstance(values, list | tuple | range) and values for values in settings.values()):
        check_limit("runs", math.prod(map(len, settings.values())), MAX_RUNS, "Use fewer values.")
        rows = [dict(zip(settings, values, strict=True)) for values in itertools.product(*settings.values())]
        settings = {", ".join(f"{key}={value}" for key, value in row.items()): row for row in rows}
    if not is_table or not all(isinstance(changes, Mapping) for changes in settings.values()):
        raise ValueError(
            'settings must be named changes, as {"deep": {"model": {"layers": 6}}}, or lists of values, as '
            '{"model.layers": [2, 6]}.'
        )
    if any("seed" in changes for changes in settings.values()):
        raise ValueError("Every setting is trained with the same seeds. Give them as seeds=.")
    return {str(name): _nested(changes) for name, changes in settings.items()}


def _nested(changes: Mapping[str, Any]) -> dict[str, Any]:
    """With ``"model.layers"`` as the key ``layers`` of the section ``model``."""
    nested: dict[str, Any] = {}
    for path, value in changes.items():
        section, _, key = path.partition(".")
        entry = {key: value} if key else value
        nested[section] = nested.get(section, {}) | entry if isinstance(entry, dict) else entry
    return nested


def _plain_name(name: str) -> str:
    """A folder name that any file system takes, and that no other name gives."""
    plain = re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")[:60]
    return plain if plain == name else f"{plain}-{hashlib.sha256(name.encode()).hexdigest()[:6]}".lstrip("-")
