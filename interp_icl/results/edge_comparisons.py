"""Several circuits on the same prompts, and the edges that they share."""

from dataclasses import dataclass
from itertools import combinations
from typing import ClassVar

import pandas as pd
from torch import Tensor

from interp_icl.results.base import interval_note
from interp_icl.results.columns import frame_of
from interp_icl.results.edges import CircuitRuns
from interp_icl.results.overlap import edge_overlap
from interp_icl.views import figures
from interp_icl.views.canvas import Canvas


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class CircuitComparison(CircuitRuns):
    """Circuits run on one task's prompts, beside random edges, and the edges that they share.

    Attributes:
        circuits: The names of each one's edges.
        runs, sizes: The circuits, and then random edges of each size.
    """

    axes: ClassVar = {
        **dict.fromkeys(("kl", "scores"), ("run", "prompt")),
        **dict.fromkeys(("intact", "empty", "empty_kl"), ("prompt",)),
    }
    circuits: dict[str, list[str]]
    runs: list[str]
    sizes: list[int]
    kl: Tensor
    scores: Tensor

    def to_frame(self) -> pd.DataFrame:
        """A row for each run. ``difference`` is its KL minus that of the first circuit."""
        labels = pd.DataFrame({"circuit": self.runs, "size": self.sizes})
        return labels.join(frame_of(self._measured(self.kl, self.scores)))

    def shared(self) -> pd.DataFrame:
        """A row for each two circuits: the edges that they share, and what chance gives.

        ``chance`` is for edges drawn from the whole model. ``within_nodes`` is for edges drawn between each
        circuit's own nodes. Their ``high`` is passed by at most 2.5% of draws.
        """
        rows = []
        for first, second in combinations(self.circuits, 2):
            overlap = edge_overlap(self.graph, self.circuits[first], self.circuits[second])
            anywhere, within = overlap.chance, overlap.chance_within_nodes
            counts = overlap.shared, overlap.jaccard, anywhere.mean, anywhere.high, within.mean, within.high
            rows.append((first, second, *counts))
        chance = ["chance", "chance_high", "within_nodes", "within_nodes_high"]
        return pd.DataFrame(rows, columns=["first", "second", "shared", "jaccard", *chance])

    def title(self) -> str:
        return f"Circuits compared on {self.settings['prompts'].get('task', 'the given prompts')}"

    def notes(self) -> list[str]:
        overlaps = [
            f"{row.first} and {row.second} share {row.shared} edges. Chance gives {row.chance:.1f} (up to "
            f"{row.chance_high}), or {row.within_nodes:.1f} (up to {row.within_nodes_high}) among their own "
            "nodes."
            for row in self.shared().itertuples()
        ]
        scale = (
            f"kl_removed is a share of the empty circuit's {self.distance}, {self.empty_kl.mean():.3g}. "
            f"Faithfulness is in {self.settings['metric']}, and 'difference' is paired with the first row."
        )
        return [*overlaps, scale, interval_note(f"{len(self.intact)} prompts", self.queries), *self.caveats()]

    def draw(self, canvas: Canvas) -> None:
        frame = self.to_frame().rename(columns={"circuit": "condition"})
        panels = [
            frame.assign(
                measure=title, mean=frame[name], low=frame[f"{name}_low"], high=frame[f"{name}_high"]
            )
            for name, title in (("kl", self.distance), ("faithfulness", "faithfulness"))
        ]
        figures.whiskers(canvas, pd.concat(panels), same_scale=False, base=self.runs[0])
