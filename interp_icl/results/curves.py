"""Error against the number of examples, and against the training step."""

from dataclasses import dataclass
from typing import Any, ClassVar

import pandas as pd
import torch
import xarray as xr
from torch import Tensor

from interp_icl.results import arrays, combining
from interp_icl.results.base import Result
from interp_icl.results.columns import difference_note, estimate, evenly_spaced, interval_text
from interp_icl.results.lines import Lines
from interp_icl.results.sentences import against_base, counted, with_interval
from interp_icl.results.values import PerPrompt
from interp_icl.views import figures
from interp_icl.views.canvas import Canvas

_FLOOR = 1e-5  # an exact learner's error is rounding, and would take up most of a logarithmic axis

ERROR_RATE, EXCESS_LOSS, LOSS, MISSED = "error rate", "excess loss", "loss", "probability of a wrong answer"
_MEANINGS = {
    ERROR_RATE: "the share of queries whose noiseless class is missed",
    EXCESS_LOSS: "the KL divergence, in nats, from the source that the sequence was drawn from",
    LOSS: "the negative log-probability of the next token, in nats",
    MISSED: "the probability that is not on the right answer",
}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ErrorCurves(PerPrompt):
    """The error of the model, which is learner 0, and of classical learners on the same prompts.

    Attributes:
        values: Squared error against the noiseless target, divided by ``settings["error_scale"]``. For
            classes and tokens, what ``settings["measure"]`` names.
        shots: The number of examples seen.
        chosen: Each learner's setting at each number of examples.
        best: The classical learner that did best on the tuning prompts, at the most examples.
    """

    axes: ClassVar = {"values": ("learner", "shots", "prompt"), "shots": ("shots",)}
    values: Tensor
    shots: Tensor
    learners: list[str]
    chosen: dict[str, list[Any]]
    best: str | None
    condition: str

    def title(self) -> str:
        return f"Error against the number of examples: {self.condition}"

    def findings(self) -> list[str]:
        frame = self.to_frame()
        at_most = frame[frame["shots"] == int(self.shots[-1])].set_index("learner")
        rivals = [name for name in (self.best, "zero") if name in self.learners] or self.learners[1:]
        rows = at_most.loc[list(dict.fromkeys([self.learners[0], *rivals]))]
        rows = rows.rename({"zero": "predicting zero"})
        subject = (
            f"After {counted(int(self.shots[-1]), 'example')}, the {self.settings.get('measure', 'error')}"
        )
        return [against_base(subject, rows, self.learners[0], "error")]

    def notes(self) -> list[str]:
        squared = f"the squared distance from the noiseless target, over {self.settings['error_scale']:g}"
        notes = [f"Error is {_MEANINGS.get(self.settings.get('measure', ''), squared)}."]
        if self.best is not None:
            names = list(self.series())[len(self.shots) - 1 :: len(self.shots)]
            gap, low, high = self.difference(names[0], names[self.learners.index(self.best)])
            notes.append(
                f"Learners were tuned on separate prompts, where {self.best} did best at "
                f"{int(self.shots[-1])} examples. The model's error minus its error is "
                f"{gap:.3g} [{low:.3g}, {high:.3g}]."
            )
        return [*notes, difference_note(self.learners[0]), *super().notes()]

    def to_xarray(self) -> xr.DataArray:
        labels = {"learner": self.learners, "shots": self.shots}
        quantity = self.settings.get("measure") or f"squared error / {self.settings['error_scale']:g}"
        return self._labelled(self.values, labels, quantity=quantity, is_rate=quantity == ERROR_RATE)

    def to_frame(self) -> pd.DataFrame:
        errors = self.to_xarray()
        gaps = combining.minus_base(errors, "learner", self.learners[0])
        frame = arrays.table(errors).rename(columns={"mean": "error"})
        return frame.join(arrays.interval_columns(gaps, "difference")).assign(setting=self._settings_column())

    def _settings_column(self) -> pd.Series:
        unset = [None] * len(self.shots)
        settings = [
            ", ".join(map(str, value)) if isinstance(value, list | tuple) else value
            for name in self.learners
            for value in self.chosen.get(name, unset)
        ]
        return pd.Series(settings, dtype=object).infer_objects().fillna(torch.nan)

    @property
    def _training_length(self) -> int | None:
        shots: int | None = self.settings["model"].get("training", {}).get("shots")
        return shots

    def shown(self) -> pd.DataFrame:
        """The rows for the most examples, for half as many, and for the training length."""
        frame = self.to_frame()
        wanted = [int(self.shots[-1]), int(self.shots[len(self.shots) // 2]), self._training_length]
        return frame[frame["shots"].isin(wanted)].sort_values("shots", kind="stable")

    def draw(self, canvas: Canvas) -> None:
        frame = self.to_frame()
        lines = figures.lines_of(frame, "learner", "error")
        model_errors = lines[self.learners[0]][:, 0]
        lowest = max(float(frame["error"].min()), _FLOOR)
        highest = min(float(frame["error"].max()), 20 * max(model_errors.max(), 1e-3))
        limits = max(lowest, model_errors.min() / 100) / 1.5, max(highest, lowest) * 1.5
        trained = self._training_length
        mark = (trained, "training length") if trained is not None and trained < self.shots[-1] else None
        measure = self.settings.get("measure", "error")
        log_range = limits if measure in ("error", EXCESS_LOSS) else None
        figures.curves(canvas, self.shots.numpy(), lines, "examples", measure, log_range=log_range, mark=mark)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class RuleDistances(Lines):
    """The KL divergence of a model's prediction from each rule's, against the number of examples."""

    @property
    def _is_late(self) -> Tensor:
        return 2 * self.x >= self.x[-1]

    @property
    def late(self) -> Tensor:
        """The mean distance [rule, prompt] from half of the most examples on."""
        return self.values[:, self._is_late].mean(1)

    @property
    def nearest(self) -> str:
        """The rule with the least ``late`` distance."""
        return self.lines[int(self.late.mean(1).argmin())]

    def findings(self) -> list[str]:
        return self.notes()[:1]

    def notes(self) -> list[str]:
        first, second, *_ = self.late.mean(1).argsort().tolist()
        distance, lead = (
            estimate(values, self.queries)
            for values in (self.late[first], self.late[second] - self.late[first])
        )
        clearly = "" if lead[1] > 0 else "not clearly "
        verdict = (
            f"From {int(self.x[self._is_late][0])} examples on, the nearest rule is {self.nearest!r}, at "
            f"{interval_text(distance, 4)} nats. The next, {self.lines[second]!r}, is {clearly}further, by "
            f"{interval_text(lead, 4)}."
        )
        return [verdict, *super().notes()]

    def title(self) -> str:
        is_swapped = self._described("prompts").get("distribution", {}).get("swapped")
        return self.heading + ", with swapped labels" * bool(is_swapped)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class TrainingCurve(Result):
    """The validation error, with its interval, at each logged step of a run."""

    columns: ClassVar = "step", "seconds", "error", "low", "high"
    axes: ClassVar = dict.fromkeys(columns, ("step",))
    step: Tensor
    seconds: Tensor
    error: Tensor
    low: Tensor
    high: Tensor

    def title(self) -> str:
        return "Training"

    def findings(self) -> list[str]:
        first, last = (row for _, row in self.to_frame().iloc[[0, -1]].iterrows())
        return [
            f"The validation error went from {with_interval(first, 'error')} at step {first['step']:,.0f} to "
            f"{with_interval(last, 'error')} at step {last['step']:,.0f}."
        ]

    def notes(self) -> list[str]:
        config = self.settings["model"]["training"]
        error = (
            "The loss in nats"
            if "kind" in config.get("task", {})
            else f"Error after {config['shots']} examples"
        )
        return [
            f"{error}, on validation prompts that are not trained on, "
            "with 95% intervals. Step 0 is the untrained model. Seconds count training steps only.",
            *self.optimizer_notes(),
        ]

    def to_frame(self) -> pd.DataFrame:
        return pd.DataFrame({name: getattr(self, name).numpy() for name in self.columns})

    def shown(self) -> pd.DataFrame:
        return evenly_spaced(self.to_frame())

    def draw(self, canvas: Canvas) -> None:
        line = torch.stack([self.error, self.low, self.high], 1).numpy()
        lowest, first = max(float(self.error.min()), _FLOOR), float(self.error[0])
        limits = (lowest / 2, 3 * first) if first > 3 * lowest else None
        figures.curves(
            canvas, self.step.numpy(), {"validation error": line}, "step", "error", log_range=limits
        )
