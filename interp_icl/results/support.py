"""What a model can be used for."""

from dataclasses import dataclass
from typing import ClassVar

import pandas as pd
from torch import Tensor

from interp_icl.results.base import Result
from interp_icl.views import maps
from interp_icl.views.canvas import Canvas

HOOKS = "heads can be edited"
FAITHFUL = "equals Hugging Face"
FAST = "fast path equals plain"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Support(Result):
    """The checks of one model.

    Attributes:
        problems: For each check, why it failed, or None.
        changes: How far an edit at each of ``sites`` and ``layers`` moves the output, relative to its spread.
    """

    axes: ClassVar = {"changes": ("site", "layer")}

    problems: dict[str, str | None]
    changes: Tensor
    sites: list[str]
    layers: list[int]

    def __getitem__(self, check: str) -> bool:
        return self.problems[check] is None

    @property
    def usable(self) -> bool:
        """Whether its analyses can be trusted. Those that it does not support refuse to run."""
        return self[HOOKS]

    def title(self) -> str:
        return (
            f"{self.settings['model']['name'] or 'The model'} is {'usable' if self.usable else 'not usable'}"
        )

    def findings(self) -> list[str]:
        passed = sum(why is None for why in self.problems.values())
        return [f"{self.title()}: {passed} of {len(self.problems)} checks passed.", *self.notes()]

    def notes(self) -> list[str]:
        fast = "fast" in self.settings["path"].split("; ")
        slow = [] if fast else ["Sweeps take one pass for each head: they are exact, but slow."]
        return [*(f"{check}: {why}" for check, why in self.problems.items() if why), *slow]

    def to_frame(self) -> pd.DataFrame:
        rows = [(check, why is None, why or "") for check, why in self.problems.items()]
        return pd.DataFrame(rows, columns=["check", "passed", "problem"])

    def shown(self) -> pd.DataFrame:
        return self.to_frame().drop(columns="problem")

    def draw(self, canvas: Canvas) -> None:
        titles = ["change in the output from negating a site"]
        layers = [str(layer) for layer in self.layers]
        maps.heatmaps(canvas, self.changes[None].numpy(), titles, self.sites, layers, ["site", "layer"])
