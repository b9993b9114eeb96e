"""A task as a vector: what can be done with one, and how well it works."""

from __future__ import annotations

import math
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, NamedTuple, cast

import pandas as pd
import torch
import xarray as xr
from torch import Tensor

from interp_icl.checks import whole_number
from interp_icl.engine.edits import Edit, editing
from interp_icl.engine.runner import Engine
from interp_icl.methods.vectors.soft_tokens import SoftTokens
from interp_icl.models.anatomy import has_weights, require_bridge
from interp_icl.models.writes import top_tokens
from interp_icl.prompts.core import Prompts
from interp_icl.results.columns import difference_note, frame_of
from interp_icl.results.heads import head_name
from interp_icl.results.scores import SHUFFLED, ZERO_SHOT
from interp_icl.results.sentences import against_base
from interp_icl.results.values import PerPrompt
from interp_icl.views import figures
from interp_icl.views.canvas import Canvas

WITH_VECTOR = "zero-shot + vector"
CONTROL = "control: "
RANDOM = f"{CONTROL}random "
WRONG_LABELS = f"{CONTROL}a vector from wrong labels"
RANDOM_HEADS = f"{RANDOM}heads"
CONSTANT = {False: f"{CONTROL}the commonest answer", True: f"{CONTROL}the mean answer"}
"""The name of the best single answer, by whether answers are numbers."""
_ONLY_KIND = "carries only the kind of answer"
_UNTESTED = "This vector was changed after its test. Score it with apply and icl.evaluate."
_LEAST_ACCURACY = 0.1


class Injection(NamedTuple):
    """``operation`` is ``add`` or ``set``, at the last token after a layer, or ``soft tokens``."""

    vector: Tensor
    layer: int
    operation: str

    def edit(self) -> Edit:
        if self.operation == "soft tokens":
            return SoftTokens(self.vector).edit()
        operation = cast(Literal["add", "set"], self.operation)
        return Edit("resid_post", self.layer, None, "last", operation, self.vector)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ConceptVector(PerPrompt):
    """A vector that stands in for demonstrations, and its scores on held-out queries.

    Attributes:
        vector: [width], or for soft tokens [token, width], the last token first.
        layer: It goes into this block's output.
        heads: The ``[layer, head]`` whose outputs were summed, the best first.
        effects: Each head's indirect effect, on prompts with shuffled labels and on zero-shot prompts.
        values: The metric under each of ``conditions``. A sum or a multiple of vectors has none.
        draws: The metric under each draw of each random control.
        fingerprint: A sample of the model's weights.
    """

    axes: ClassVar = {
        "vector": ("width",),
        "values": ("condition", "prompt"),
        "effects": ("ranking", "layer", "head", "prompt"),
        "draws": ("control", "draw", "prompt"),
        "fingerprint": ("weight",),
    }
    vector: Tensor
    layer: int
    operation: str
    fingerprint: Tensor
    name: str
    heads: list[list[int]] = field(default_factory=list)
    effects: Tensor | None = None
    values: Tensor | None = None
    draws: Tensor | None = None
    conditions: list[str] = field(default_factory=list)

    def apply(self, model: Any, prompts: Prompts) -> AbstractContextManager[None]:
        """Inject at each prompt's own last token, in every analysis inside the block."""
        self._require(model)
        edit = Injection(self.vector, self.layer, self.operation).edit()
        Engine(model).check(prompts, [edit])
        return editing(model, edit)

    def decode(self, model: Any, k: int = 10) -> list[str]:
        """The tokens that the vector favours most when it is read as a final state."""
        self._require(model)
        return top_tokens(model, self.vector.view(-1, self.vector.shape[-1])[0], whole_number("k", k, 1))

    def _require(self, model: Any) -> None:
        require_bridge(model)
        source = self.settings["model"]
        if not has_weights(model, self.fingerprint, source["dtype"]):
            raise ValueError(
                f"This vector is for {source['name']}, and {model.cfg.model_name} has other weights. "
                "Extract a vector from each model."
            )

    def _untested(self, name: str, **changes: Any) -> ConceptVector:
        return replace(
            self,
            name=name,
            heads=[],
            effects=None,
            values=None,
            draws=None,
            queries=None,
            conditions=[],
            **changes,
        )

    def at(self, layer: int) -> ConceptVector:
        """The same vector, for another layer."""
        if self.operation == "soft tokens":
            raise ValueError("Soft tokens are embeddings, and have no layer.")
        return self._untested(self.name, layer=whole_number("layer", layer, 0))

    def __add__(self, other: ConceptVector) -> ConceptVector:
        if not isinstance(other, ConceptVector):
            return NotImplemented
        if not torch.equal(self.fingerprint, other.fingerprint):
            raise ValueError("These vectors are from different models.")
        if self.operation != other.operation or self.vector.shape != other.vector.shape:
            raise ValueError("Vectors must come from the same method and template to be added.")
        if self.layer != other.layer:
            raise ValueError(
                f"These are for layers {self.layer} and {other.layer}. Move one with .at(layer)."
            )
        return self._untested(f"({self.name} + {other.name})", vector=self.vector + other.vector)

    def __mul__(self, factor: float) -> ConceptVector:
        return self._untested(f"{float(factor):g} {self.name}", vector=self.vector * float(factor))

    __rmul__ = __mul__

    def __truediv__(self, divisor: float) -> ConceptVector:
        return self * (1 / divisor)

    def __radd__(self, other: Any) -> ConceptVector:
        return self if other == 0 else NotImplemented  # for sum()

    def __neg__(self) -> ConceptVector:
        return self * -1

    def __sub__(self, other: ConceptVector) -> ConceptVector:
        return self + -other

    def to_xarray(self) -> xr.DataArray:
        """The scores under each condition. Subtracting two vectors gives a vector, so use ``to_values``."""
        if self.values is None:
            raise ValueError(_UNTESTED)
        return self._labelled(self.values, {"condition": self.conditions})

    def series(self) -> dict[str, Tensor]:
        return {} if self.values is None else dict(zip(self.conditions, self.values, strict=True))

    def rate_series(self) -> list[str]:
        return self.conditions if self.summary.is_rate else []

    def random_draws(self) -> dict[str, Tensor]:
        names = [name for name in self.conditions if name.startswith(RANDOM)]
        draws = {} if self.draws is None else dict(zip(names, self.draws, strict=True))
        if (heads := draws.get(RANDOM_HEADS)) is not None:
            # A lucky set of heads carries the task too, and that is no fault of this vector. So the rival is
            # the typical set: one of these shrunken draws varies as the mean of the real ones does.
            draws[RANDOM_HEADS] = heads.mean(0) + (heads - heads.mean(0)) / math.sqrt(len(heads) + 1)
        return draws

    def _failure(self) -> str | None:
        if self.values is None:
            return _UNTESTED
        few_shot = f"{self.settings['prompts']['shots']}-shot"
        too_low = self.summary.is_rate and self.series()[few_shot].mean() < _LEAST_ACCURACY
        if too_low or not self._beats(few_shot, ZERO_SHOT):
            return (
                "The model does not learn this task from examples either, so there is no concept to extract. "
                "Do not rely on this vector."
            )
        rivals = [ZERO_SHOT, *(name for name in self.conditions if name.startswith(CONTROL))]
        unbeaten = [name for name in rivals if not self._beats(WITH_VECTOR, name)]
        if WRONG_LABELS not in self.conditions and not self._beats(few_shot, SHUFFLED):
            unbeaten.append(WRONG_LABELS)  # format 1 has no such vector, and this is the nearest evidence
        without_mapping = [name for name in unbeaten if name in (WRONG_LABELS, *CONSTANT.values())]
        if without_mapping and ZERO_SHOT not in unbeaten:
            return (
                f"As far as this test shows, the vector {_ONLY_KIND}: it beats zero-shot, "
                f"but not clearly {without_mapping[0].removeprefix(CONTROL)}. Do not read it as the mapping."
            )
        return f"The vector does not clearly beat {unbeaten[0]!r}. Do not rely on it." if unbeaten else None

    @property
    def works(self) -> bool:
        """Whether examples help the model, and the vector clearly beats zero-shot and every control."""
        return self._failure() is None

    def title(self) -> str:
        failure = None if self.values is None else self._failure()
        verdict = "" if failure is None else f" ({_ONLY_KIND if _ONLY_KIND in failure else 'does not work'})"
        return f"Concept vector: {self.name}{verdict}"

    def findings(self) -> list[str]:
        verdict = self.notes()[0]
        if self.values is None:
            return [verdict]
        metric = self.settings["metric"]
        rows = self.to_frame().set_index("condition")
        controls = rows[rows.index.str.startswith(CONTROL)]
        strongest = (self._sign_of_better * controls[metric]).idxmax()
        telling = rows.loc[[WITH_VECTOR, ZERO_SHOT, strongest, self.conditions[-1]]]
        return [
            f"{verdict} {against_base(f'On held-out queries, the {metric}', telling, WITH_VECTOR, metric)}"
        ]

    def notes(self) -> list[str]:
        place = {
            "add": f"It is added to the last token's state after layer {self.layer}.",
            "set": f"It replaces the last token's state after layer {self.layer}.",
            "soft tokens": "It changes the embeddings of the query's template tokens.",
        }[self.operation]
        notes = [self._failure() or "The vector clearly beats zero-shot and every control.", place]
        if self.values is None:
            return notes
        if "labels_right" in self.settings:
            notes.append(f"Of the shuffled labels, {self.settings['labels_right']:.0%} stayed right.")
        if self.heads:
            best = ", ".join(head_name((layer, head)) for layer, head in self.heads[:10])
            notes.append(
                f"It sums {len(self.heads)} heads, ranked on {self.settings['ranked on']} prompts: "
                f"{best}{', ...' * (len(self.heads) > 10)}."
            )
        held_out = (
            f"The other task is {self.settings['other tasks'][0]}. Test queries took no part in any choice."
        )
        return [*notes, held_out, difference_note(WITH_VECTOR), *super().notes()]

    def to_frame(self) -> pd.DataFrame:
        if self.values is None:
            return pd.DataFrame({"layer": [self.layer], "norm": [float(self.vector.norm())]})
        draws = {self.conditions.index(name): values for name, values in self.random_draws().items()}
        differences = self.summary.differences(self.values, self.conditions.index(WITH_VECTOR), draws)
        frame = frame_of(self.summary.level(self.values, "mean") | differences)
        frame.insert(0, "condition", self.conditions)
        return frame.rename(columns={"mean": self.settings["metric"]})

    def draw(self, canvas: Canvas) -> None:
        if self.values is None:
            figures.histogram(canvas, self.vector.flatten().numpy(), None, "coordinate")
            return
        metric = self.settings["metric"]
        frame = self.to_frame().rename(columns={metric: "mean"}).assign(measure=metric)
        figures.whiskers(canvas, frame, same_scale=False, base=WITH_VECTOR)
