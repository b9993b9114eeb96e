"""Means, intervals and paired differences as the columns of a table."""

from collections.abc import Mapping
from dataclasses import dataclass

import pandas as pd
import torch
from torch import Tensor

from interp_icl.results.statistics import Scale, bounds, excess_bounds

Columns = dict[str, Tensor]


@dataclass(frozen=True)
class Summary:
    """Summarises values [..., prompt] of one quantity, on prompts that ask these ``queries``."""

    queries: Tensor | None
    is_rate: bool = False

    @property
    def change_scale(self) -> Scale:
        return "change in a rate" if self.is_rate else "number"

    def level(self, values: Tensor, name: str, prefix: str = "") -> Columns:
        """The means under ``name``, and ``low`` and ``high`` after ``prefix``."""
        scale: Scale = "rate" if self.is_rate else "number"
        return _named(values, bounds(values, self.queries, scale), name, prefix)

    def change(self, values: Tensor, name: str, prefix: str = "") -> Columns:
        """The same for differences in the quantity."""
        return _named(values, bounds(values, self.queries, self.change_scale), name, prefix)

    def differences(self, values: Tensor, base: int, draws: Mapping[int, Tensor] | None = None) -> Columns:
        """Each condition [condition, ..., prompt] minus the one numbered ``base``, which itself gets NaN.

        Args:
            draws: For each condition that is a mean over random draws, those draws [draw, prompt].
        """
        gaps = values.double() - values[base]
        gaps[base] = torch.nan
        low, high = bounds(gaps, self.queries, self.change_scale)
        for row, random in (draws or {}).items():
            least_lead, most_lead = excess_bounds(values[base], random, self.queries, self.change_scale)
            low[row] = -most_lead
            high[row] = -least_lead
        return _named(gaps, (low, high), "difference", "difference_")


def _named(values: Tensor, ends: tuple[Tensor, Tensor], name: str, prefix: str) -> Columns:
    low, high = ends
    return {name: values.double().mean(-1), f"{prefix}low": low, f"{prefix}high": high}


def evenly_spaced(frame: pd.DataFrame, count: int = 6) -> pd.DataFrame:
    """A few rows, with the first and the last among them."""
    return frame.iloc[torch.linspace(0, len(frame) - 1, count).round().long().unique().tolist()]


def frame_of(columns: Columns) -> pd.DataFrame:
    """A row for each entry of the columns, in the order of their axes."""
    return pd.DataFrame({name: column.flatten().numpy() for name, column in columns.items()})


def difference_note(base: str) -> str:
    return (
        f"'difference' is each row minus {base!r} on the same prompts. Compare by its interval, since two "
        "rows' own intervals can overlap when their difference is clear."
    )


def estimate(values: Tensor, queries: Tensor | None) -> tuple[float, float, float]:
    """The (mean, low, high) of values [prompt]."""
    low, high = bounds(values, queries)
    return float(values.double().mean()), float(low), float(high)


def interval_text(estimate: tuple[float, float, float], digits: int) -> str:
    """A (mean, low, high) as ``0.50 [0.40, 0.60]``."""
    mean, low, high = estimate
    return f"{mean:.{digits}f} [{low:.{digits}f}, {high:.{digits}f}]"
