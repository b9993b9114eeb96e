"""A metric on each prompt, alone or under several conditions."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch
import xarray as xr
from torch import Tensor

from interp_icl.results import arrays, combining
from interp_icl.results.columns import difference_note
from interp_icl.results.labels import distinct
from interp_icl.results.sentences import against_base
from interp_icl.results.values import PerPrompt, Values
from interp_icl.views import figures
from interp_icl.views.canvas import Canvas

SHOWN = "with demonstrations"
SHUFFLED = "shuffled labels"
ZERO_SHOT = "zero-shot"
WRONG = "wrong label"
COMMONEST = "commonest answer"
ALL_TASKS = "all"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Scores(PerPrompt):
    """The metric on each prompt.

    Attributes:
        values: If the metric gives several numbers, [number, prompt], with NaN where a prompt has fewer.
        tasks: For mixed prompts, each one's task, as a place in ``task_names``.
    """

    axes: ClassVar = {"values": ("prompt",), "tasks": ("prompt",)}
    values: Tensor
    tasks: Tensor | None = None
    task_names: list[str] | None = None

    def __post_init__(self) -> None:
        if self._has_numbers:
            self._name_axes(values=("number", "prompt"))

    @property
    def _has_numbers(self) -> bool:
        return self.values.ndim > 1

    @property
    def mean(self) -> Any:
        """Over all prompts: a float or, for several numbers, a tensor [number]."""
        means = self.values.double().nanmean(-1)
        return means if self._has_numbers else float(means)

    @property
    def interval(self) -> tuple[Any, Any]:
        """The 95% interval ``(low, high)`` of ``mean``."""
        low, high = Values(self.to_xarray()).interval
        return (low, high) if self._has_numbers else (float(low), float(high))

    def to_xarray(self) -> xr.DataArray:
        """The values. For mixed prompts, the coordinate ``task`` names each one's task."""
        array = self._labelled(self.values, self._numbers())
        if self.tasks is None:
            return array
        return array.assign_coords(task=(arrays.PROMPT, np.array(self.task_names)[self.tasks.numpy()]))

    def _numbers(self) -> dict[str, range]:
        return {"number": range(len(self.values))} if self._has_numbers else {}

    def to_values(self) -> Values:
        """For mixed prompts this has an axis ``task``, whose last label is ``all``."""
        if self.tasks is None or self.task_names is None:
            return super().to_values()
        by_task = [self.values.where(self.tasks == task, torch.nan) for task in range(len(self.task_names))]
        labels = {"task": distinct([*self.task_names, ALL_TASKS])} | self._numbers()
        return self._derived(self._labelled(torch.stack([*by_task, self.values]), labels), self.title())

    def title(self) -> str:
        return f"{self.settings['metric']} of {self.settings['model']['name']}"

    def notes(self) -> list[str]:
        if self.tasks is None and not self._has_numbers:
            return super().notes()
        return self.to_values().notes()

    def to_frame(self) -> pd.DataFrame:
        return self._with_metric(self.to_values().to_frame())

    def shown(self) -> pd.DataFrame:
        return self._with_metric(self.to_values().shown())

    def _with_metric(self, frame: pd.DataFrame) -> pd.DataFrame:
        frame.insert(0, "metric", self.settings["metric"])
        return frame

    def draw(self, canvas: Canvas) -> None:
        if self.tasks is None and not self._has_numbers:
            figures.histogram(
                canvas, self.values.numpy(), (self.mean, *self.interval), self.settings["metric"]
            )
        else:
            self.to_values().draw(canvas)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Comparison(PerPrompt):
    """Several measures of several conditions, all on the same queries.

    Attributes:
        values: NaN where a measure has no meaning for a prompt.
        rates: The measures that are rates.
        base: The condition that the others are compared with, if any.
        verdict: What was found, where the first measure's paired differences do not say it.
    """

    axes: ClassVar = {"values": ("measure", "condition", "prompt")}
    values: Tensor
    measures: list[str]
    conditions: list[str]
    heading: str
    explanation: str
    rates: list[str] = field(default_factory=list)
    base: str | None = None
    verdict: str | None = None

    @property
    def _compares(self) -> bool:
        return self.base is not None and len(self.conditions) > 1

    @property
    def _holds_effects(self) -> bool:
        """Whether every measure is the change that some method of ablation makes in one metric."""
        return self.base is None and {"method", "metric"} <= self.settings.keys()

    def to_xarray(self) -> xr.DataArray:
        labels = {"measure": distinct(self.measures), "condition": distinct(self.conditions)}
        if self._holds_effects:
            return self._labelled(self.values, labels, subtractions=1)
        are_rates = [measure in self.rates for measure in self.measures]
        return self._labelled(
            self.values, labels, quantity=("measure", self.measures), is_rate=("measure", are_rates)
        )

    def _remarks(self) -> list[str]:
        return [self.explanation, *super()._remarks()]

    def title(self) -> str:
        return self.heading

    def findings(self) -> list[str]:
        if self.verdict:
            return [self.verdict]
        return [self._finding(self.measures[0])] if self.base else []

    def _finding(self, measure: str) -> str:
        frame = self.to_frame()
        rows = frame[frame["measure"] == measure].set_index("condition")
        return against_base(f"The {measure}", rows, self.base)

    def notes(self) -> list[str]:
        verdict = [self.verdict] if self.verdict else []
        paired = [difference_note(str(self.base))] if self._compares else []
        return [*verdict, self.explanation, *paired, *super().notes()]

    def to_frame(self) -> pd.DataFrame:
        values = self.to_xarray()
        frame = arrays.table(values)
        if not self._compares:
            return frame
        gaps = combining.minus_base(values, "condition", str(self.base))
        return frame.join(arrays.interval_columns(gaps, "difference"))

    def draw(self, canvas: Canvas) -> None:
        are_effects = self._holds_effects
        figures.whiskers(canvas, self.to_frame(), same_scale=are_effects, zero=are_effects, base=self.base)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Controls(Comparison):
    """Scores with demonstrations beside their controls, and a verdict that rests on the first measure."""

    def _unbeaten(self) -> list[str]:
        """The controls on which the given prompts do not clearly improve."""
        return [control for control in self.conditions[1:] if not self._beats_control(control)]

    def _beats_control(self, control: str) -> bool:
        """By the first measure that the control has. The commonest answer has only an accuracy."""
        has_values = ~self.values[:, self.conditions.index(control)].isnan().all(1)
        measure = self.measures[int(has_values.int().argmax())]
        given = f"{measure}, {self.conditions[0]}"
        other = f"{measure}, {control}"
        if measure == self.measures[0]:
            return self._beats(given, other)
        _, low, _ = self.difference(given, other)
        return low > 0

    def _doubt(self) -> str | None:
        """Why the model cannot be said to learn from the demonstrations, if so."""
        unbeaten = self._unbeaten()
        other_controls = set(self.conditions[1:]) - {ZERO_SHOT, COMMONEST}
        if ZERO_SHOT not in self.conditions:
            comparisons = [
                f"They {'do not clearly' if control in unbeaten else 'clearly'} beat the row {control!r}."
                for control in self.conditions[1:]
            ]
            return " ".join(["These prompts have no demonstrations to learn from.", *comparisons])
        if COMMONEST in unbeaten:
            return "No sign of learning: the model does not clearly beat always giving the commonest answer."
        if ZERO_SHOT in unbeaten:
            verdict = (
                "No sign of learning: the model does not clearly do better with demonstrations than without."
            )
            knows = " Other labels do harm, so it may know the task already: try symbols as labels."
            beats_the_rest = other_controls and COMMONEST in self.conditions and unbeaten == [ZERO_SHOT]
            return verdict + knows if beats_the_rest else verdict
        if not other_controls:
            return "Demonstrations help. Some prompts have none, so wrong labels could not be tried."
        if {SHUFFLED, WRONG} & set(unbeaten):
            return (
                "Demonstrations help, but not clearly more than with wrong labels: the model may use only "
                "their format and the kind of answer."
            )
        if unbeaten:
            return f"Demonstrations help, but they do not clearly beat the row {unbeaten[0]!r}."
        return None

    @property
    def learns(self) -> bool:
        """Whether the demonstrations clearly beat every control."""
        return self._doubt() is None

    def findings(self) -> list[str]:
        return [f"{self.notes()[0]} {self._finding(self.measures[0])}"]

    def notes(self) -> list[str]:
        learns = "The model learns from the demonstrations: they clearly beat every control."
        return [self._doubt() or learns, *super().notes()]

    def _remarks(self) -> list[str]:
        return self.caveats()  # the explanation is about the verdict

    def shown(self) -> pd.DataFrame:
        return self.to_frame().dropna(subset="mean")
