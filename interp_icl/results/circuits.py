"""Heads, and the paths between them."""

from dataclasses import dataclass
from typing import ClassVar

import pandas as pd
import xarray as xr
from torch import Tensor

from interp_icl.results.columns import frame_of
from interp_icl.results.heads import head_name, sign_notes
from interp_icl.results.sentences import counted, number, with_interval
from interp_icl.results.significance import significance, smallest_effect
from interp_icl.results.values import PerPrompt
from interp_icl.views import diagrams
from interp_icl.views.canvas import Canvas


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Circuit(PerPrompt):
    """The effect of cutting each direct path from a head to a later head, or to the output.

    Attributes:
        values: The metric with the path cut, minus the metric intact.
        control: The same for the path to that receiver from a random other head of the sender's layer.
        heads: ``[layer, head]`` of each node.
        edges: Each path's sender and receiver, as places in ``heads``; the output is -1.
    """

    axes: ClassVar = dict.fromkeys(("values", "control"), ("edge", "prompt"))
    values: Tensor
    control: Tensor
    heads: list[list[int]]
    edges: list[list[int]]

    @property
    def smallest_effect(self) -> float:
        """The size that an effect must clearly pass to be ``significant``."""
        return smallest_effect(self.settings, self.values)

    def _ends(self) -> list[tuple[str, str]]:
        """The names of each path's sender and receiver."""
        names = [*(head_name((layer, head)) for layer, head in self.heads), "output"]
        return [(names[sender], names[receiver]) for sender, receiver in self.edges]

    def to_xarray(self) -> xr.DataArray:
        """The effects, with edges named as in ``L3H1->L5H0``."""
        edges = [f"{sender}->{receiver}" for sender, receiver in self._ends()]
        return self._labelled(self.values, {"edge": edges}, subtractions=1)

    def _remarks(self) -> list[str]:
        return [*sign_notes(self.settings), *super()._remarks()]

    def title(self) -> str:
        return f"Paths between heads: {self.settings['method']} ablation of the sender"

    def findings(self) -> list[str]:
        frame = self.to_frame()
        largest = frame.iloc[0]
        control = (
            f", against {number(largest['control'])} from a random other head of that layer"
            if pd.notna(largest["control"])
            else ""
        )
        return [
            f"Among {counted(len(self.heads), 'head')}, {frame['significant'].sum()} of "
            f"{counted(len(frame), 'direct path')} clearly matter. Cutting the largest, from "
            f"{largest['sender']} to {largest['receiver']}, changes {self.settings['metric']} by "
            f"{with_interval(largest, 'effect')}{control}."
        ]

    def notes(self) -> list[str]:
        return [
            *sign_notes(self.settings),
            "A path runs through the residual stream and MLPs, and through no third head. The control starts "
            "from one random other head of the sender's layer, if there is one, and 'excess' is the effect "
            "minus that one head's, not a typical head's. "
            "Solid edges are significant: clearly larger in size than "
            f"{self.smallest_effect:.2g}, under false-discovery control. Effects need not add up.",
            *self._held_out_notes(),
            *super().notes(),
        ]

    def to_frame(self) -> pd.DataFrame:
        """A row for each path, the largest effect first."""
        columns = self.summary.change(self.values, "effect")
        columns |= self.summary.change(self.control, "control", "control_")
        columns |= self.summary.change(self.values - self.control, "excess", "excess_")
        tests = significance(self.values, self.queries, self.smallest_effect)
        frame = frame_of(columns | {"q": tests["q"], "significant": tests["significant"]})
        frame = pd.DataFrame(self._ends(), columns=["sender", "receiver"]).join(frame)
        return frame.sort_values("effect", key=abs, ascending=False, kind="stable")

    def shown(self) -> pd.DataFrame:
        return self.to_frame().drop(columns=["control_low", "control_high"]).head(10)

    def draw(self, canvas: Canvas) -> None:
        frame = self.to_frame().sort_index()
        help_given = frame["effect"].to_numpy() * -self._sign_of_better
        nodes = [(layer, head_name((layer, head))) for layer, head in self.heads]
        diagrams.circuit(
            canvas, nodes, self.edges, help_given, frame["significant"].to_numpy(), self.settings["metric"]
        )
