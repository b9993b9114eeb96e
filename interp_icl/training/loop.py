"""The training loop."""

from __future__ import annotations

import json
import os
import signal
import statistics
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from interp_icl.models import checkpoints
from interp_icl.models.loading import usable_device
from interp_icl.models.memory import prepare_memory
from interp_icl.progress import progress_bar
from interp_icl.results.statistics import interval
from interp_icl.training.config import TrainConfig
from interp_icl.training.fine_tuning import FineTuneConfig, LanguageObjective
from interp_icl.training.objective import Objective
from interp_icl.training.optimizers import Optimizers
from interp_icl.training.run import LOG, Run, claimed, read_config, require_same

_SAVE_SECONDS = 30
_BLOW_UP = 1000  # a run has diverged when its typical loss is this many times the untrained model's error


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

    Args:
        config: A config, a dict of its settings, a preset's name or a TOML file.
        out: The run folder; by default the first free ``runs/run-N``. A run is never overwritten.
        resume: Go on with the run in ``out``, or start it if there is none. On a CPU this ends with the
            same weights, bit for bit, as a run that was never stopped.
        start_from: Another run, whose weights, optimiser state and step this new one starts with.
            ``config.steps`` counts that run's steps too.
    """
    settings, target = read_config(config), usable_device(device)
    if out is None:
        if resume:
            raise ValueError("resume=True needs out=, the folder of the run.")
        out = next(path for n in range(1, 10**9) if not (path := Path("runs", f"run-{n}")).exists())
    run = Run(Path(out))
    with torch.inference_mode(False), torch.enable_grad():
        trainer = _Trainer(settings, run, target)
        if start_from is not None and not (resume and (run.path / checkpoints.LATEST).exists()):
            trainer.inherit(Run(Path(start_from)))
        with claimed(run.path, resume):
            trainer.open()
            with _threads(trainer.threads), _stop_requests() as stop:
                trainer.fit(stop, progress)
    return run


class _Trainer:
    def __init__(self, config: TrainConfig | FineTuneConfig, run: Run, device: torch.device) -> None:
        self.config, self.run, self.device = config, run, device
        small = isinstance(config, TrainConfig)
        self.objective: Any = (Objective if small else LanguageObjective)(config, device)  # type: ignore[arg-type]
        self.network = self.objective.network
        self.optimizers = Optimizers(self.network, config.optimizer)
        self.ceiling = _BLOW_UP * max(1.0, self._error()[0])
        self.step, self.first_step, self.seconds, self.threads = 0, 0, 0.0, torch.get_num_threads()
        self.parent: str | None = None
        on_gpu = device.type == "cuda" and torch.cuda.is_bf16_supported()
        self.mixed = config.precision == "bfloat16" or (config.precision == "auto" and on_gpu)

    def inherit(self, parent: Run) -> None:
        """Take over another run's state."""
        saved, own = parent.about()["config"], self.config.to_dict()
        fixed = {key: saved[key] for key in ("model", "base", "lora") if key in saved}
        fixed |= {
            key: {own: saved[key][own]}
            for key, own in (("task", "dim"), ("optimizer", "name"))
            if key in saved
        }
        require_same(fixed, own, f"A continuation of {parent.path} keeps its model and optimiser")
        self._restore(parent.path)
        self.objective.constrain()
        if self.step >= self.config.steps:
            raise ValueError(f"{parent.path} is at step {self.step}, so steps must be more than that.")
        self.first_step, self.parent, self.threads = self.step, parent.path.name, torch.get_num_threads()

    def open(self) -> None:
        """Start the folder, or pick up what it holds."""
        folder = self.run.path
        if checkpoints.is_run(folder):
            about = self.run.about()
            require_same(
                about["config"], self.config.to_dict(), f"Cannot resume {folder} with another config"
            )
            if (folder / checkpoints.LATEST).exists() or self.run.rows():
                self.first_step = about["first_step"]
                self._restore(folder)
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

    def _restore(self, folder: Path) -> None:
        state = checkpoints.restore(self.network, folder / checkpoints.LATEST)
        if missing := {"seconds", "threads"} - set(state):
            raise ValueError(f"The checkpoint in {folder} lacks the trainer's state {min(missing)!r}.")
        self.step, self.seconds, self.threads = (
            int(state["step"]),
            float(state["seconds"]),
            int(state["threads"]),
        )
        if self.step:
            self.optimizers.load(state)

    def _snapshot(self, whole: bool = True) -> dict[str, Tensor]:
        state = {"step": torch.tensor(self.step)}
        if whole:
            state |= self.optimizers.state() | {
                "seconds": torch.tensor(self.seconds, dtype=torch.float64),
                "threads": torch.tensor(self.threads),
            }
        tensors = checkpoints.stored_weights(self.network) | {
            checkpoints.TRAINER + name: value for name, value in state.items()
        }
        return {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}

    def _update(self) -> float:
        """One step. Returns the loss, or NaN with nothing changed if the gradient is not finite."""
        start = time.perf_counter()
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.mixed):
            loss = self.objective.losses(self.objective.batch(self.step)).mean()
        loss.backward()
        self.objective.constrain()  # the gradients, which would count in clipping and in Muon
        if not self.optimizers.step(self.config.rate(self.step, self.first_step)):
            return float("nan")
        self.objective.constrain()
        self.step += 1
        self.seconds += time.perf_counter() - start
        return loss.item()

    def fit(self, stop: threading.Event, progress: bool) -> None:
        config, latest = self.config, self.run.path / checkpoints.LATEST
        prepare_memory()
        good, saved_at, losses = self._snapshot(), time.monotonic(), []
        if not self.run.rows():
            self._record(None)
        with progress_bar(config.steps, progress, initial=self.step) as bar:
            while self.step < config.steps:
                losses.append(self._update())
                bar.update()
                stopping, broken = stop.is_set(), losses[-1] != losses[-1]
                urgent = stopping or self._keeps() or self.step == config.steps
                if not (urgent or broken or self.step % config.log_every == 0):
                    continue
                loss, losses = statistics.median(losses), []
                if broken or not loss < self.ceiling or (error := self._record(loss)) is None:
                    checkpoints.write_tensors(latest, good)
                    raise DivergenceError(
                        f"Training diverged by step {self.step}. {self.run.path} holds the last good "
                        f"state, from step {int(good[checkpoints.TRAINER + 'step'])}. Lower optimizer.lr."
                    )
                bar.set_postfix_str(f"step {self.step}, error {error:.3g}", refresh=False)
                good = self._snapshot()
                if urgent or time.monotonic() - saved_at > _SAVE_SECONDS:
                    checkpoints.write_tensors(latest, good)
                    saved_at = time.monotonic()
                if stopping:
                    raise KeyboardInterrupt(
                        f"Saved {self.run.path} at step {self.step}. Go on with --resume."
                    )

    @torch.no_grad()
    def _error(self) -> tuple[float, float, float]:
        """The loss on the validation prompts, and its interval."""
        losses = torch.cat([self.objective.losses(prompts) for prompts in self.objective.validation]).cpu()
        low, high = interval(losses)
        return float(losses.mean()), float(low), float(high)

    def _keeps(self) -> bool:
        return bool(self.config.checkpoint_every) and self.step % self.config.checkpoint_every == 0

    def _record(self, loss: float | None) -> float | None:
        """Log this step and keep its weights if due. Returns the error, or None if the model is broken."""
        if not all(weight.isfinite().all() for weight in self.network.parameters()):
            return None
        error, low, high = self._error()
        if not error < self.ceiling:
            return None
        if self._keeps():
            checkpoints.write_tensors(
                checkpoints.kept_path(self.run.path, self.step), self._snapshot(whole=False)
            )
        rate = self.config.rate(self.step, self.first_step)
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


@contextmanager
def _threads(count: int) -> Iterator[None]:
    """The thread count decides the order of sums, so a resumed run uses the one that it began with."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def _stop_requests() -> Iterator[threading.Event]:
    """Turn Ctrl-C and a scheduler's SIGTERM into a flag, so that neither cuts an update in half."""
    stop = threading.Event()
    in_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if in_main else ()
    before = {number: signal.signal(number, lambda *_: stop.set()) for number in numbers}
    try:
        yield stop
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
