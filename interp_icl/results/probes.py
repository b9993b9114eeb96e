"""Held-out scores of linear probes."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch
import xarray as xr
from torch import Tensor

from interp_icl.results import arrays, combining, given
from interp_icl.results.base import Result
from interp_icl.results.columns import Summary, evenly_spaced, frame_of
from interp_icl.results.labels import numbered
from interp_icl.results.sentences import against_base, levels, ranged, with_interval
from interp_icl.results.statistics import CONFIDENCE, ratio_terms
from interp_icl.results.values import PerPrompt
from interp_icl.views import figures, maps
from interp_icl.views.canvas import Canvas

PROBE = "probe"
SHUFFLED = "shuffled targets"
UNTRAINED = "untrained model"
_STACKED = "errors", "totals", "groups"
_CONDITIONAL = "Scores are on held-out prompts, and their intervals are conditional on the fitted probes."


def _terms(errors: Tensor, totals: Tensor, groups: Tensor) -> Tensor:
    """A number for each held-out group [condition, row, group], whose mean is the score."""
    held = groups >= 0
    distinct, group_of_prompt = groups[held].unique(return_inverse=True)

    def by_group(values: Tensor) -> Tensor:
        sums = torch.zeros(*values.shape[:-1], len(distinct), dtype=torch.float64)
        return sums.index_add_(-1, group_of_prompt, values[..., held].double())

    return 1 - ratio_terms(by_group(errors), by_group(totals[:, None]))


def _is_accuracy(totals: Tensor, groups: Tensor) -> bool:
    return bool((totals[:, groups >= 0] == 1).all())


def _array(errors: Tensor, totals: Tensor, groups: Tensor, result: "LayerProbes | ProbeMap") -> xr.DataArray:
    """A number for each held-out prompt, whose mean is the score and whose interval is the score's."""
    held = groups >= 0
    terms = 1 - ratio_terms(errors[..., held], totals[:, None, held])
    is_accuracy = _is_accuracy(totals, groups)
    return arrays.labelled(
        1 - errors[..., held] if is_accuracy else terms,
        {"condition": result.conditions, "state": result.rows},
        quantity=f"held-out {result.settings['score']}",
        is_rate=is_accuracy,
        **given.prompt_facts(result.settings["prompts"], groups[held], int(held.sum())),
    )


def _table(
    errors: Tensor, totals: Tensor, groups: Tensor, rows: list[str], conditions: list[str]
) -> pd.DataFrame:
    terms = _terms(errors, totals, groups)
    held = groups >= 0
    is_accuracy = _is_accuracy(totals, groups)
    if is_accuracy:
        columns = Summary(groups[held], True).level(1 - errors[..., held], "score")
    else:
        columns = Summary(None).level(terms, "score")
        columns["high"] = columns["high"].clamp(max=1)
    columns |= Summary(None, is_accuracy).differences(terms, 0)
    index = pd.MultiIndex.from_product([conditions, rows], names=["condition", "state"])
    return frame_of(columns).set_index(index).reset_index()


def _beside_controls(frame: pd.DataFrame) -> pd.DataFrame:
    """The probe's rows, with each control's score, and the probe's lead over the shuffled targets."""
    probe, *controls = (part for _, part in frame.groupby("condition", sort=False))
    beside = {part["condition"].iloc[0]: part["score"].to_numpy() for part in controls}
    shuffled = controls[0]
    opposites = {"excess": "difference", "excess_low": "difference_high", "excess_high": "difference_low"}
    beside |= {name: 0 - shuffled[column].to_numpy() for name, column in opposites.items()}
    return probe.drop(columns=["condition", *opposites.values()]).assign(**beside)


def _notes(settings: dict[str, Any]) -> list[str]:
    scored = "prompts that the probes were not fitted to"
    if "fitted_on" in settings:
        left_out = settings.get("left_out")
        scored += f"; {left_out} with a fitted query are left out" if left_out else ""
        if left_out is None:
            scored = "prompts that may repeat fitted queries, which flatters the probes; fit them again"
    return [
        f"Scores are {settings['score']} on {scored}. Intervals are "
        f"{CONFIDENCE:.0%}, over groups of those prompts, and are conditional on the fitted probes. "
        "'excess' is the score minus that with shuffled targets, on the same prompts.",
        "A probe shows that something can be read from a state, not that the model uses it. Compare each row "
        "with the embedding, which shows what the token alone gives away.",
    ]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LayerProbes(PerPrompt):
    """A fitted probe for each state, and its errors. Row 0 is the embedding.

    Attributes:
        errors: Squared error, or 1 for a wrong class. Condition 0 is the probe, and the rest are controls.
        totals: The same for predicting the mean, or 1. A score is ``1 - sum(errors) / sum(totals)``.
        groups: Each held-out prompt's group; -1 for those that the probes were fitted to.
        weights, bias: The probes, for unscaled states.
        classes: The names of the classes, or none for a numeric target.
        fitted: A fingerprint of each query and function that the probes were fitted to.
    """

    axes: ClassVar = {
        "errors": ("condition", "row", "prompt"),
        "totals": ("condition", "prompt"),
        "groups": ("prompt",),
        "weights": ("row", "feature", "output"),
        "bias": ("row", "output"),
        "penalties": ("row",),
        "fitted": ("key",),
    }
    errors: Tensor
    totals: Tensor
    groups: Tensor
    weights: Tensor
    bias: Tensor
    penalties: Tensor
    rows: list[str]
    conditions: list[str]
    classes: list[str]
    fitted: Tensor | None = None

    @cached_property
    def _scores(self) -> Tensor:
        return _terms(self.errors, self.totals, self.groups)

    @property
    def scores(self) -> Tensor:
        """Held-out R^2 or accuracy [row]."""
        return self._scores[0].mean(-1)

    @property
    def shuffled(self) -> Tensor:
        """The scores with the targets shuffled among prompts [row]."""
        return self._scores[1].mean(-1)

    def predict(self, states: Tensor) -> Tensor:
        """From ``icl.hidden_states`` to numbers [row, prompt, output], or class numbers [row, prompt]."""
        return predictions(states, self.weights, self.bias, bool(self.classes))

    def to_xarray(self) -> xr.DataArray:
        """For each held-out prompt, a number whose mean over those prompts is the score."""
        return _array(self.errors, self.totals, self.groups, self)

    def _remarks(self) -> list[str]:
        return [_CONDITIONAL, *super()._remarks()]

    def title(self) -> str:
        control = f" ({name})" if (name := self.settings["prompts"].get("control")) else ""
        return f"Probes for {self.settings['target']}, at {self.settings['token']}{control}"

    def findings(self) -> list[str]:
        """The verdicts are about the last state, since the best is picked on the prompts that score it."""
        frame = self.to_frame()
        score = f"held-out {self.settings['score']}"
        embedding, last = self.rows[0], self.rows[-1]
        conditions = frame[frame["state"] == last].set_index("condition")
        beside_controls = against_base(f"At {last}, the {score}", conditions, PROBE, "score")
        lead = f"The probe's lead over the {embedding} is {ranged(*self.difference(last, embedding))}."
        best = frame.iloc[int(self.scores.nan_to_num(-torch.inf).argmax())]
        return [
            f"{beside_controls} {lead}",
            f"The {score} is highest at {best['state']}, with {with_interval(best, 'score')}. Picking the "
            "highest overstates it.",
        ]

    def notes(self) -> list[str]:
        return [*_notes(self.settings), *self.optimizer_notes()]

    def to_frame(self) -> pd.DataFrame:
        return _table(self.errors, self.totals, self.groups, self.rows, self.conditions)

    def shown(self) -> pd.DataFrame:
        return _beside_controls(self.to_frame())

    def series(self) -> dict[str, Tensor]:
        return dict(zip(self.rows, self._scores[0], strict=True))

    def rate_series(self) -> list[str]:
        return self.rows if self.classes else []

    def draw(self, canvas: Canvas) -> None:
        _draw_by_state(canvas, self.to_frame(), "condition", self.rows, self.settings["score"])


def predictions(states: Tensor, weights: Tensor, bias: Tensor, classes: bool) -> Tensor:
    if states.ndim != 3 or (len(states), states.shape[2]) != weights.shape[:2]:
        raise ValueError(
            f"The probes take [{len(weights)}, prompt, {weights.shape[1]}], not {list(states.shape)}."
        )
    outputs = torch.stack([states[row].double() @ weights[row] + bias[row] for row in range(len(states))])
    return outputs.argmax(-1) if classes else outputs


def _draw_by_state(canvas: Canvas, frame: pd.DataFrame, by: str, rows: list[str], score: str) -> None:
    lines = figures.lines_of(frame, by, "score")
    ticks = [row.removeprefix("layer ").replace("embedding", "emb.") for row in rows]
    figures.curves(canvas, np.arange(len(rows)), lines, "after layer", f"held-out {score}", ticks=ticks)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ProbeMap(PerPrompt):
    """The tensors of ``LayerProbes`` for several columns: numbers of examples, or models."""

    axes: ClassVar = {name: ("column", *LayerProbes.axes[name]) for name in _STACKED}
    errors: Tensor
    totals: Tensor
    groups: Tensor
    rows: list[str]
    conditions: list[str]
    columns: list[str]
    across: str

    @classmethod
    def of(cls, parts: dict[str, LayerProbes], across: str, **settings: Any) -> "ProbeMap":
        first = next(iter(parts.values()))
        if any(part.rows != first.rows for part in parts.values()):
            raise ValueError("Probes can be compared only between models with as many layers.")
        return cls(
            errors=torch.stack([part.errors for part in parts.values()]),
            totals=torch.stack([part.totals for part in parts.values()]),
            groups=torch.stack([part.groups for part in parts.values()]),
            rows=first.rows,
            conditions=first.conditions,
            columns=list(parts),
            across=across,
            settings=first.settings | settings,
        )

    def _parts(self) -> list[tuple[Tensor, Tensor, Tensor]]:
        """Each column's errors, totals and groups."""
        return list(zip(self.errors, self.totals, self.groups, strict=True))

    def to_xarray(self) -> xr.DataArray:
        """As for ``LayerProbes``, with the columns as a first axis."""
        columns = [_array(*part, self) for part in self._parts()]
        return combining.stack(dict(zip(numbered(self.columns), columns, strict=True)), self.across)

    def _remarks(self) -> list[str]:
        return [_CONDITIONAL, *super()._remarks()]

    def series(self) -> dict[str, Tensor]:
        return Result.series(self)  # each column has held-out prompts of its own

    @property
    def scores(self) -> Tensor:
        """Held-out R^2 or accuracy [row, column]."""
        return torch.stack([_terms(*part)[0].mean(-1) for part in self._parts()], 1)

    def title(self) -> str:
        return f"Probes for {self.settings['target']}, at {self.settings['token']}, by {self.across}"

    def findings(self) -> list[str]:
        rows = evenly_spaced(self.shown())
        names = rows[self.across] if self.across == "model" else rows[self.across] + f" {self.across}"
        scores = levels(
            f"At {self.rows[-1]}, the held-out {self.settings['score']}", rows.set_index(names), "score"
        )
        return [f"{scores} With shuffled targets it is at most {self.shown()[SHUFFLED].max():.2f}."]

    def notes(self) -> list[str]:
        return [*_notes(self.settings), *self.optimizer_notes()]

    def to_frame(self) -> pd.DataFrame:
        tables = [_table(*part, self.rows, self.conditions) for part in self._parts()]
        return pd.concat(tables, keys=self.columns, names=[self.across]).reset_index(0).reset_index(drop=True)

    def shown(self) -> pd.DataFrame:
        return _beside_controls(self.to_frame().query("state == @self.rows[-1]"))

    def draw(self, canvas: Canvas) -> None:
        frame = self.to_frame()
        if self.across == "model":
            control = frame[(frame["condition"] == SHUFFLED) & (frame["model"] == self.columns[0])]
            lines = pd.concat([frame[frame["condition"] == PROBE], control.assign(model=SHUFFLED)])
            _draw_by_state(canvas, lines, "model", self.rows, self.settings["score"])
            return
        cells = frame["score"].to_numpy().reshape(len(self.columns), -1, len(self.rows)).transpose(1, 2, 0)
        titles = [f"held-out {self.settings['score']}", *self.conditions[1:]]
        maps.heatmaps(canvas, cells.clip(min=0), titles, self.rows, self.columns, ["state", self.across])
