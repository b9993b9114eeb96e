"""The training loop."""

from __future__ import annotations

import itertools
import json
import math
import os
import statistics
import threading
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from interp_icl import cluster
from interp_icl.engine.borrowing import faster_forwards, replaced
from interp_icl.models import checkpoints
from interp_icl.models.loading import usable_device
from interp_icl.models.memory import prepare_memory
from interp_icl.progress import progress_bar
from interp_icl.results.statistics import interval
from interp_icl.training.config import TrainConfig
from interp_icl.training.fine_tuning import FineTuneConfig, LanguageObjective
from interp_icl.training.objective import objective_of
from interp_icl.training.optimizers import Optimizers
from interp_icl.training.parallel import shared_loss
from interp_icl.training.process import stop_requests, threads
from interp_icl.training.run import LOG, Run, claimed, read_config, require_same, with_later_settings

_SAVE_SECONDS = 30
_BLOW_UP = 1000  # a run has diverged when its typical loss is this many times the untrained model's error
_MOST_SKIPPED = 10
"""Over those that were not. With no norm, a rare prompt overflows in a model that is otherwise healthy."""


class DivergenceError(ValueError):
    """Training blew up. The run folder holds the last good state."""


def train(
    config: TrainConfig | FineTuneConfig | str | os.PathLike[str] | dict[str, Any],
    out: str | os.PathLike[str] | None = None,
    *,
    resume: bool = False,
    start_from: str | os.PathLike[str] | None = None,
    device: str = "cpu",
    progress: bool = True,
) -> Run:
    """Train a small model, or fine-tune a language model. Ctrl-C saves, then raises ``KeyboardInterrupt``.

    Under a launcher, the processes share each batch, and ``out`` must be a folder that all of them can read.

    Args:
        config: A config, a dict of its settings, a preset's name or a TOML file.
        out: The run folder; by default the first free ``runs/run-N``. A run is never overwritten.
        resume: Go on with the run in ``out``, or start it if there is none. On a CPU this ends with the
            same weights, bit for bit, as a run that was never stopped.
        start_from: Another run, whose weights, optimiser state and step this new one starts with.
            ``config.steps`` counts that run's steps too.
    """
    settings = read_config(config)
    place = usable_device(device)
    if out is None and resume:
        raise ValueError("resume=True needs out=, the folder of the run.")
    cluster.require_same(lambda: repr((settings.to_dict(), out, resume, start_from)))
    if settings.batch_size < cluster.size():
        raise ValueError(
            f"A batch_size of {settings.batch_size} is too small for {cluster.size()} processes."
        )
    run = Run(cluster.from_first(_free_folder) if out is None else out)
    with torch.inference_mode(False), torch.enable_grad(), ExitStack() as held:
        prepare_memory()
        trainer = _Trainer(settings, run, place)

        def start() -> None:
            if start_from is not None and not (resume and (run.path / checkpoints.LATEST).exists()):
                trainer.inherit(Run(start_from))
            held.enter_context(claimed(run.path, resume))
            trainer.open()

        cluster.from_first(start)
        if not trainer.writes:
            trainer.follow()
        with threads(trainer.threads), stop_requests() as stop:
            trainer.fit(stop, progress)
    cluster.wait()  # for the last save
    return run


def _free_folder() -> Path:
    folders = (Path("runs", f"run-{number}") for number in itertools.count(1))
    return next(folder for folder in folders if not folder.exists())


class _Trainer:
    def __init__(self, config: TrainConfig | FineTuneConfig, run: Run, device: torch.device) -> None:
        self.config = config
        self.run = run
        self.device = device
        self.objective: Any
        if isinstance(config, TrainConfig):
            self.objective = objective_of(config, device)
        else:
            self.objective = LanguageObjective(config, device)
        self.network = self.objective.network
        self.optimizers = Optimizers(self.network, config.optimizer)
        on_gpu = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        self.mixed = config.precision == "bfloat16" or (config.precision == "auto" and on_gpu)
        self.forwards = {} if self.mixed else faster_forwards(list(self.network.modules()), training=True)
        self.step = 0
        self.first_step = 0
        self.seconds = 0.0
        self.threads = torch.get_num_threads()
        self.parent: str | None = None
        self.processes = cluster.size()
        self.writes = cluster.rank() == 0
        self.first_losses = self._validation_losses()
        self.ceiling = _BLOW_UP * max(1.0, float(self.first_losses.mean()))

    def inherit(self, parent: Run) -> None:
        """Take over another run's state."""
        saved = with_later_settings(parent.about()["config"])
        fixed: dict[str, Any] = {key: saved[key] for key in ("model", "base", "lora") if key in saved}
        for section, key in (("task", "dim"), ("optimizer", "name")):
            if key in saved.get(section, ()):
                fixed[section] = {key: saved[section][key]}
        why = f"A continuation of {parent.path} keeps its model and optimiser"
        require_same(fixed, self.config.to_dict(), why)
        self._restore(parent.path)
        self.objective.constrain()
        if self.step >= self.config.steps:
            raise ValueError(f"{parent.path} is at step {self.step}, so steps must be more than that.")
        self.first_step = self.step
        self.parent = parent.path.name
        self.threads = torch.get_num_threads()

    def open(self) -> None:
        """Start the folder, or pick up what it holds."""
        folder = self.run.path
        if checkpoints.is_run(folder):
            about = self.run.about()
            require_same(
                with_later_settings(about["config"]),
                self.config.to_dict(),
                f"Cannot resume {folder} with another config",
            )
            if (folder / checkpoints.LATEST).exists() or self.run.rows():
                self.follow()
                rows = [json.dumps(row) + "\n" for row in self.run.rows() if row["step"] <= self.step]
                checkpoints.write_whole(folder / LOG, "".join(rows).encode())
                return
            if about["parent"] != self.parent:
                raise ValueError(
                    f"{folder} stopped before its first save. Start it as before, from {about['parent']}."
                )
        checkpoints.write_about(
            folder, {"config": self.config.to_dict(), "first_step": self.first_step, "parent": self.parent}
        )
        checkpoints.write_tensors(folder / checkpoints.LATEST, self._snapshot())

    def follow(self) -> None:
        """Take the state that the folder holds."""
        self.first_step = self.run.about()["first_step"]
        self._restore(self.run.path)

    def _restore(self, folder: Path) -> None:
        state = checkpoints.restore(self.network, folder / checkpoints.LATEST)
        if missing := {"seconds", "threads"} - set(state):
            raise ValueError(f"The checkpoint in {folder} lacks the trainer's state {min(missing)!r}.")
        self.step = int(state["step"])
        self.seconds = float(state["seconds"])
        if state.get("processes", 1) == self.processes:  # otherwise sums are in another order anyway
            self.threads = int(state["threads"])
        if self.step:
            self.optimizers.load(state)

    def _snapshot(self, whole: bool = True) -> dict[str, Tensor]:
        state = {"step": torch.tensor(self.step)}
        if whole:
            state |= self.optimizers.state() | {
                "seconds": torch.tensor(self.seconds, dtype=torch.float64),
                "threads": torch.tensor(self.threads),
                "processes": torch.tensor(self.processes),
            }
        tensors = checkpoints.stored_weights(self.network)
        tensors |= {checkpoints.TRAINER + name: value for name, value in state.items()}
        return {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}

    def _update(self, loss_of: torch.nn.Module, stop: threading.Event) -> tuple[float | None, bool]:
        """One step. Returns the loss, and whether any process was asked to stop.

        If the gradient is not finite, the batch is skipped and has no loss.
        """
        start = time.perf_counter()
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.mixed), replaced(self.forwards):
            local_loss = loss_of(self.objective.batch(self.step))
        with cluster.communicating():
            local_loss.backward()
        loss, stops = cluster.total([local_loss.item() / self.processes, stop.is_set()])
        self.objective.constrain()  # the gradients, which would count in clipping and in Muon
        is_finite = self.optimizers.step(self.config.rate(self.step, self.first_step))
        self.objective.constrain()
        self.step += 1
        self.seconds += time.perf_counter() - start
        return loss if is_finite else None, bool(stops)

    def fit(self, stop: threading.Event, progress: bool) -> None:
        self._note_good()
        try:
            with progress_bar(self.config.steps, progress, initial=self.step) as bar:
                self._loop(shared_loss(self.objective, self.device), stop, bar)
        except (ConnectionError, DivergenceError):
            self._save_good()
            raise

    def _note_good(self) -> None:
        self.good_step = self.step
        self.good = self._snapshot() if self.writes else {}

    def _save_good(self) -> None:
        if self.writes:
            checkpoints.write_tensors(self.run.path / checkpoints.LATEST, self.good)

    def _loop(self, loss_of: torch.nn.Module, stop: threading.Event, bar: Any) -> None:
        config = self.config
        saved_at = time.monotonic()
        losses: list[float] = []
        skipped = 0
        if not cluster.from_first(self.run.rows):
            self._record(None)
        while self.step < config.steps:
            loss, stopping = self._update(loss_of, stop)
            skipped = skipped + 1 if loss is None else max(0, skipped - 1)
            losses += [] if loss is None else [loss]
            bar.update()
            broken = skipped == _MOST_SKIPPED
            urgent = stopping or config.keeps(self.step) or self.step == config.steps
            if not (urgent or broken or self.step % config.log_every == 0):
                continue
            loss = statistics.median(losses) if losses else None
            losses.clear()
            if broken or not (loss or 0) < self.ceiling or (error := self._record(loss)) is None:
                raise DivergenceError(
                    f"Training diverged by step {self.step}. {self.run.path} holds the last good "
                    f"state, from step {self.good_step}. Lower optimizer.lr."
                )
            bar.set_postfix_str(f"step {self.step}, error {error:.3g}", refresh=False)
            self._note_good()
            if urgent or time.monotonic() - saved_at > _SAVE_SECONDS:
                self._save_good()
                saved_at = time.monotonic()
            if stopping:
                cluster.wait()  # a launcher ends all processes as soon as one has left
                raise KeyboardInterrupt(f"Saved {self.run.path} at step {self.step}. Go on with --resume.")

    @torch.no_grad()
    def _validation_losses(self) -> Tensor:
        found = cluster.spread(self.objective.validation, lambda batch: self.objective.losses(batch).cpu())
        with replaced(self.forwards):
            return torch.cat([batch_losses for _, batch_losses in found])

    def _record(self, loss: float | None) -> float | None:
        """Log this step and keep its weights if due. Returns the error, or None if the model is broken."""
        if not all(weight.isfinite().all() for weight in self.network.parameters()):
            return None
        losses = self._validation_losses() if self.step else self.first_losses
        error = float(losses.mean())
        if not (math.isfinite(error) and losses.median() < self.ceiling):
            return None
        if not self.writes:
            return error
        if self.config.keeps(self.step):
            checkpoints.write_tensors(
                checkpoints.kept_path(self.run.path, self.step), self._snapshot(whole=False)
            )
        rate = self.config.rate(self.step, self.first_step)
        low, high = map(float, interval(losses))
        row = {
            "step": self.step,
            "seconds": self.seconds,
            "lr": rate,
            "loss": loss,
            "error": error,
            "low": low,
            "high": high,
        }
        with (self.run.path / LOG).open("a") as log:
            log.write(json.dumps(row) + "\n")
        return error
