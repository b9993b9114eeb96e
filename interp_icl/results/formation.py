"""Several kinds of quantity over training, with a panel for each kind."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import xarray as xr

from interp_icl.results.columns import evenly_spaced
from interp_icl.results.labels import distinct
from interp_icl.results.lines import Lines
from interp_icl.results.sentences import with_interval
from interp_icl.views import figures
from interp_icl.views.canvas import Canvas

FROM_A_RULE = "KL from a rule"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Formation(Lines):
    """The loss, the distance from each rule, head scores and the effects of edges, at each kept step.

    Attributes:
        quantities: What each line measures.
    """

    quantities: list[str]

    def to_xarray(self) -> xr.DataArray:
        labels = {"line": self.lines, "step": distinct(self.x)}
        return self._labelled(self.values, labels, quantity=("line", self.quantities), is_rate=False)

    @property
    def nearest_rules(self) -> dict[int, str]:
        """For each step, the rule that the model is nearest to. It is empty for a task without rules."""
        rules = [row for row, quantity in enumerate(self.quantities) if quantity == FROM_A_RULE]
        nearest = self.values[rules].mean(2).argmin(0).tolist() if rules else []
        return {step: self.lines[rules[rule]] for step, rule in zip(self.x.tolist(), nearest, strict=False)}

    def findings(self) -> list[str]:
        rows = self._table(self.lines[:1])
        change = f"from {with_interval(rows.iloc[0])} to {with_interval(rows.iloc[-1])}"
        loss = f"Between steps {self.x[0]} and {self.x[-1]}, the {self.quantities[0]} goes {change}."
        return [" ".join([loss, *self._order_of_rules()])]

    def _order_of_rules(self) -> list[str]:
        steps = pd.Series(self.nearest_rules)
        stages = [f"{rule!r} from step {step}" for step, rule in steps[steps != steps.shift()].items()]
        return [f"The nearest rule is {', then '.join(stages)}."] if stages else []

    def notes(self) -> list[str]:
        return [*self._order_of_rules(), self.explanation, *super(Lines, self).notes()]

    def to_frame(self) -> pd.DataFrame:
        frame = super().to_frame()
        frame.insert(0, "quantity", np.repeat(self.quantities, len(self.x)))
        return frame

    def shown(self) -> pd.DataFrame:
        """The means at a few steps."""
        means = self.to_frame().pivot_table("mean", ["quantity", "line"], "step", sort=False)
        return evenly_spaced(means.T).T.add_prefix("step ").rename_axis(columns=None).reset_index()

    def draw(self, canvas: Canvas) -> None:
        parts = dict(list(self.to_frame().groupby("quantity", sort=False)))
        panels = canvas.panels(len(parts), (11, 3.4 * ((len(parts) + 1) // 2)), across=2)
        for axes, (quantity, part) in zip(panels, parts.items(), strict=True):
            keys = figures.draw_curves(
                axes, self.x.numpy(), figures.lines_of(part, "line"), "step", str(quantity)
            )
            axes.set_xscale("symlog", linthresh=1, linscale=0.3)
            axes.set_xlim(0, 1.1 * int(self.x[-1]) or 1)
            if quantity == FROM_A_RULE:
                axes.set_yscale("log")
            axes.legend(keys.values(), keys, fontsize="small", frameon=False)
