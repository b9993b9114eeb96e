"""Which label a model chooses for each prompt."""

from dataclasses import dataclass
from typing import ClassVar

import pandas as pd
import torch
from torch import Tensor

from interp_icl.results.labels import place_of
from interp_icl.results.scores import COMMONEST, SHOWN, Comparison
from interp_icl.views import maps
from interp_icl.views.canvas import Canvas

CALIBRATED = "calibrated"
_MOST_CLASSES_SHOWN = 6


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Classification(Comparison):
    """The accuracy under each condition, on all prompts and on those of each class.

    Attributes:
        classes: The task's labels.
        truth, chosen: The right label, and the one that each condition chose, as places in ``classes``.
        sets: Which set of demonstrations each prompt has, if they share a few.
    """

    axes: ClassVar = Comparison.axes | {
        "truth": ("prompt",),
        "chosen": ("condition", "prompt"),
        "sets": ("prompt",),
    }
    classes: list[str]
    truth: Tensor
    chosen: Tensor
    sets: Tensor | None = None

    def confusion(self, condition: str | None = None) -> pd.DataFrame:
        """How often each right label (row) got each label (column), by default with the demonstrations."""
        row = 0 if condition is None else place_of("condition", condition, self.conditions)
        size = len(self.classes)
        counts = (self.truth * size + self.chosen[row]).bincount(minlength=size**2).view(size, size)
        rows, columns = (pd.Index(self.classes, name=name) for name in ("right label", "chosen label"))
        return pd.DataFrame(counts.numpy(), rows, columns)

    def by_set(self) -> pd.DataFrame:
        """The accuracy of each condition (column) after each set of demonstrations (row)."""
        if self.sets is None:
            raise ValueError("These prompts do not share a few sets of demonstrations. Draw them with sets=.")
        accuracy = pd.DataFrame(self.values[0].T.numpy(), columns=self.conditions)
        return accuracy.groupby(pd.Series(self.sets.numpy(), name="set")).mean()

    def notes(self) -> list[str]:
        notes = []
        if self.sets is not None:
            table = self.by_set()
            spreads = [
                f"{name}, {table[name].min():.2f} to {table[name].max():.2f} (SD {table[name].std():.2f})"
                for name in (SHOWN, CALIBRATED)
            ]
            notes.append(f"The accuracy over {len(table)} sets of demonstrations: {'; '.join(spreads)}.")
        if len(self.classes) > _MOST_CLASSES_SHOWN:
            notes.append("to_frame() also has the accuracy on each class.")
        return [*notes, *super().notes()]

    def shown(self) -> pd.DataFrame:
        frame = self.to_frame().dropna(subset="mean")
        is_overall = frame["measure"] == self.measures[0]
        is_of_a_class = (frame["condition"] != COMMONEST) & (len(self.classes) <= _MOST_CLASSES_SHOWN)
        return frame[is_overall | is_of_a_class]

    def draw(self, canvas: Canvas) -> None:
        overall = self.to_frame().iloc[: len(self.conditions)]
        drawn = overall[overall["condition"] != COMMONEST]
        titles = [
            f"{row.condition}\n{row.mean:.2f} [{row.low:.2f}, {row.high:.2f}]" for row in drawn.itertuples()
        ]
        counts = torch.tensor([self.confusion(name).to_numpy().tolist() for name in drawn["condition"]])
        maps.confusions(canvas, counts.numpy(), titles, self.classes)
        canvas.caption(f"above each panel, its accuracy; the {COMMONEST} has {overall['mean'].iloc[-1]:.2f}")
