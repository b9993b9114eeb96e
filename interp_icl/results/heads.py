"""The effects of ablating heads, singly and in groups."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import pandas as pd
import torch
import xarray as xr
from torch import Tensor

from interp_icl.checks import whole_number
from interp_icl.results import significance
from interp_icl.results.columns import frame_of
from interp_icl.results.sentences import counted, number, with_interval
from interp_icl.results.statistics import excess_bounds, one_draw_reach
from interp_icl.results.values import PerPrompt
from interp_icl.views import figures, maps
from interp_icl.views.canvas import Canvas

Head = tuple[int, int]
OWN_REFERENCE = "their own reference"


def _ablation(settings: dict[str, Any]) -> str:
    where = f"{settings['positions']} positions".replace("last positions", "the last token")
    return f"{settings['method']} ablation at {where}"


def sign_notes(settings: dict[str, Any]) -> list[str]:
    sign = "positive" if settings["lower_is_better"] else "negative"
    notes = [
        f"An effect is {settings['metric']} ablated minus intact: {sign} means that the heads were helping."
    ]
    if reference := settings.get("reference"):
        notes.append(f"Replacement values come from {reference_name(reference)}.")
    return notes


def reference_name(reference: dict[str, Any]) -> str:
    control = reference.get("control")
    if control == OWN_REFERENCE:
        return "the prompts themselves, which have no demonstrations to corrupt"
    if "labels_right" not in reference:
        return f"{reference['n']} given prompts{f' ({control})' if control else ''}"
    return f"{reference['n']} prompts with {control}, of which {reference['labels_right']:.0%} stayed right"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class HeadEffects(PerPrompt):
    """The effect of ablating each head alone.

    Attributes:
        values: The metric with the head ablated, minus the metric intact. NaN for heads left out.
        baseline: The metric intact.
        checked: Where ``values`` is an estimate, the exact effects of its top heads; NaN for the others.
    """

    axes: ClassVar = {
        "values": ("layer", "head", "prompt"),
        "baseline": ("prompt",),
        "checked": ("layer", "head", "prompt"),
    }
    values: Tensor
    baseline: Tensor
    checked: Tensor | None = None

    @property
    def estimate(self) -> bool:
        """Whether ``values`` is a first-order estimate and not exact."""
        return self.checked is not None

    @property
    def mean(self) -> Tensor:
        """The mean effect [layer, head]."""
        return self.values.mean(-1)

    @property
    def smallest_effect(self) -> float:
        """The size that an effect must clearly pass to be ``significant``."""
        return significance.smallest_effect(self.settings, self.values)

    def top(self, k: int = 10) -> list[Head]:
        """The ``k`` heads whose ablation hurts most."""
        return most_harmful(self.values, self.settings["lower_is_better"])[: whole_number("k", k, 0)]

    def title(self) -> str:
        return f"{'Estimated effect' if self.estimate else 'Effect'} of each head: {_ablation(self.settings)}"

    def _remarks(self) -> list[str]:
        estimated = ["These are first-order estimates from gradients."] * self.estimate
        return [*estimated, *sign_notes(self.settings), *super()._remarks()]

    def findings(self) -> list[str]:
        frame = self._frame
        metric = self.settings["metric"]
        helpful = frame[frame["significant"] & (self._sign_of_better * frame["effect"] < 0)]
        first = frame.iloc[0] if helpful.empty else helpful.iloc[0]
        estimated = ", by estimates from gradients" * self.estimate
        finding = (
            f"For {len(helpful) or 'none'} of {counted(len(frame), 'head')}, ablating that head alone "
            f"clearly worsens {metric} by more than {self.smallest_effect:.2g}{estimated}. Ablating "
            f"{head_name((first['layer'], first['head']))} changes it by {with_interval(first, 'effect')}, "
            f"against {number(frame['effect'].median())} for the median head. Picking the largest overstates "
            "it."
        )
        return [" ".join([finding, *self._power_notes()])]

    def _power_notes(self) -> list[str]:
        queries = len(self.baseline if self.queries is None else self.queries.unique())
        return significance.power_notes(len(self._frame), "heads", queries)

    def notes(self) -> list[str]:
        estimated = "These are first-order estimates from gradients. Only the 'exact' column is measured."
        passed = self._frame["significant"]
        return [
            *[estimated] * self.estimate,
            *sign_notes(self.settings),
            f"{significance.note(passed, 'heads', self.smallest_effect)} "
            "The table starts with the most harmful, and picking extremes overstates them.",
            *super().notes(),
            *self._power_notes(),
        ]

    def to_xarray(self) -> xr.DataArray:
        return self._labelled(self.values, head_labels(self.values), subtractions=1)

    @cached_property
    def _frame(self) -> pd.DataFrame:
        layer, head = torch.tensor(self.top(self.mean.numel())).T
        values = self.values[layer, head]
        columns = {"layer": layer, "head": head} | self.summary.change(values, "effect")
        columns |= significance.significance(values, self.queries, self.smallest_effect)
        if self.checked is not None:
            columns |= self.summary.change(self.checked[layer, head], "exact", "exact_")
        return frame_of(columns)

    def to_frame(self) -> pd.DataFrame:
        """A row for each head, the most harmful ablation first."""
        return self._frame.copy()

    def shown(self) -> pd.DataFrame:
        return self._frame.head(10)

    def _helpful_sign(self) -> int:
        return -self._sign_of_better

    def series(self) -> dict[str, Tensor]:
        return {head_name(head): self.values[head] for head in sorted(self.top(self.mean.numel()))}

    def draw(self, canvas: Canvas) -> None:
        marked = self._frame.loc[self._frame["significant"], ["layer", "head"]].to_numpy()
        label = f"{'estimated ' * self.estimate}change in {self.settings['metric']}"
        legend = f"clearly larger in size than {self.smallest_effect:.2g}"
        maps.head_map(canvas, self.mean.numpy(), marked, legend, label, self._helpful_sign())


def head_labels(values: Tensor) -> dict[str, range]:
    """The labels of values [layer, head, prompt]."""
    layers, heads, _ = values.shape
    return {"layer": range(layers), "head": range(heads)}


def most_harmful(values: Tensor, lower_is_better: bool) -> list[Head]:
    """The heads that have values [layer, head, prompt], ordered by how much ablating them hurts."""
    mean = values.double().mean(-1)
    present = ~mean.isnan()
    order = mean[present].argsort(descending=lower_is_better, stable=True)
    return [(layer, head) for layer, head in present.nonzero()[order].tolist()]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class GroupEffects(PerPrompt):
    """The effect of ablating each group of heads together, beside random groups of the same size.

    Attributes:
        values: The metric with the group ablated, minus the metric intact.
        random: The same for random groups.
        groups: The ``[layer, head]`` members of each group, by name.
    """

    axes: ClassVar = {
        "values": ("group", "prompt"),
        "random": ("group", "draw", "prompt"),
        "baseline": ("prompt",),
    }
    values: Tensor
    random: Tensor
    baseline: Tensor
    groups: dict[str, list[list[int]]]

    def to_xarray(self) -> xr.DataArray:
        return self._labelled(self.values, {"group": self.groups}, subtractions=1)

    def _remarks(self) -> list[str]:
        return [*sign_notes(self.settings), *super()._remarks()]

    def title(self) -> str:
        return f"Effect of groups of heads: {_ablation(self.settings)}"

    def findings(self) -> list[str]:
        rows = self.to_frame().iloc
        return [self._finding(f"the group {name!r}", rows[place]) for place, name in enumerate(self.groups)]

    def _finding(self, heads: str, row: pd.Series) -> str:
        least_gain, most_gain = sorted(
            self._sign_of_better * row[end] for end in ("excess_low", "excess_high")
        )
        harm = "clearly more" if most_gain < 0 else "clearly less" if least_gain > 0 else "not clearly more"
        verdict = (
            "There is no interval to test it against"
            if pd.isna(most_gain)
            else f"That is {harm} harm than from"
        )
        return (
            f"Ablating {heads} changes {self.settings['metric']} by {with_interval(row, 'effect')}. "
            f"{verdict} as many random heads, which change it by {with_interval(row, 'random')}."
        )

    def notes(self) -> list[str]:
        return [
            *sign_notes(self.settings),
            f"'random' is the mean of {self.random.shape[1]} random sets of as many heads, with the range "
            "in which one such set falls. 'excess' is the effect minus that mean. Its interval counts the "
            "variation between sets too, so it excludes zero only for a group that stands out from them.",
            *super().notes(),
        ]

    def to_frame(self) -> pd.DataFrame:
        draws = self.random.double().mean(-1)
        typical = draws.mean(-1)
        below, above = one_draw_reach(draws)
        low, high = excess_bounds(self.values, self.random, self.queries, self.summary.change_scale)
        columns = self.summary.change(self.values, "effect")
        columns |= {"random": typical, "random_low": typical - below, "random_high": typical + above}
        columns |= {"excess": columns["effect"] - typical, "excess_low": low, "excess_high": high}
        frame = frame_of(columns)
        frame.insert(0, "group", list(self.groups))
        frame.insert(1, "size", [len(heads) for heads in self.groups.values()])
        return frame

    def draw(self, canvas: Canvas) -> None:
        frame = self.to_frame()
        panels = {
            "the group": ["effect", "low", "high"],
            "a set of as many random heads": ["random", "random_low", "random_high"],
            "the group minus such a set": ["excess", "excess_low", "excess_high"],
        }
        parts = [
            frame[columns]
            .set_axis(["mean", "low", "high"], axis=1)
            .assign(condition=frame["group"], measure=name)
            for name, columns in panels.items()
        ]
        figures.whiskers(canvas, pd.concat(parts), same_scale=True, zero=True)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class TopHeadsCurve(GroupEffects):
    """The effect of ablating the top 1, 2, ..., k heads, on prompts that took no part in ranking them.

    Attributes:
        held_out: Which of the prompts those are.
    """

    axes: ClassVar = GroupEffects.axes | {"held_out": ("prompt",)}
    held_out: Tensor

    @property
    def heads(self) -> list[Head]:
        """The top heads, in order."""
        return [(layer, head) for layer, head in list(self.groups.values())[-1]]

    def to_xarray(self) -> xr.DataArray:
        sizes = [len(heads) for heads in self.groups.values()]
        return self._labelled(self.values, {"k": sizes}, subtractions=1)

    def title(self) -> str:
        return f"The top heads together: {_ablation(self.settings)}"

    def findings(self) -> list[str]:
        heads = f"the top {counted(len(self.heads), 'head')} together, on queries that did not rank them,"
        return [self._finding(heads, self.to_frame().iloc[-1])]

    def notes(self) -> list[str]:
        return [
            "Heads were ranked on half of the queries, and are measured on the other half.",
            *super().notes(),
        ]

    def to_frame(self) -> pd.DataFrame:
        frame = super().to_frame().drop(columns="group").rename(columns={"size": "k"})
        frame.insert(1, "added", [head_name(head) for head in self.heads])
        return frame

    def draw(self, canvas: Canvas) -> None:
        frame = self.to_frame()
        lines = {
            "top heads": frame[["effect", "low", "high"]].to_numpy(),
            "random heads": frame[["random", "random_low", "random_high"]].to_numpy(),
        }
        ylabel = f"change in {self.settings['metric']}"
        single_draws = self.random.mean(-1).T.numpy()
        figures.curves(canvas, frame["k"].to_numpy(), lines, "heads ablated", ylabel, faint=single_draws)


def head_name(head: Head) -> str:
    """A name that no spreadsheet takes for a number, as it would 7.10."""
    return f"L{head[0]}H{head[1]}"
