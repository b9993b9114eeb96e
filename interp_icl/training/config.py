"""Everything that decides a training run."""

from __future__ import annotations

import json
import tomllib
from dataclasses import asdict, field, is_dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

import numpy as np
from pydantic import BeforeValidator, Field

from interp_icl.checks import MAX_SEED, check_limit, one_of, whole_number
from interp_icl.models.small_config import ModelConfig
from interp_icl.prompts.core import MAX_PROMPTS, check_context
from interp_icl.settings import (
    Float,
    Int,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    from_dict,
    settings_class,
)
from interp_icl.tasks.regression import RegressionTask
from interp_icl.tasks.streams import settings_of
from interp_icl.tasks.tokens.kinds import token_task
from interp_icl.tasks.tokens.task import TokenTask
from interp_icl.training.edits import as_stored

_PRESETS = Path(__file__).parent / "presets"
_MAX_STATES = 2_000_000_000
PresetName = Literal[
    "concepts",
    "hidden-markov",
    "item-label",
    "linear-20d",
    "linear-20d-long",
    "linear-5d",
    "markov",
    "one-layer",
    "relu-network",
    "sparse",
    "sparse-16d",
]
BatchSize = Annotated[Int, Field(ge=1, le=MAX_PROMPTS)]
Fraction = Annotated[Float, Field(ge=0, le=1)]


@settings_class
class OptimizerConfig:
    """The optimiser and its schedule.

    Attributes:
        name: ``muon`` uses AdamW, at the same rate, for all but the blocks' matrices. ``sgd`` is plain, with
            no momentum.
        warmup: Steps over which the rate rises from zero.
        decay: The final share of the steps over which it falls linearly to zero.
        clip: The largest gradient norm; 0 for no clipping.
        weight_decay: For the blocks' matrices only.
    """

    name: Literal["muon", "adamw", "sgd"] = "muon"
    lr: PositiveFloat = 3e-3
    warmup: NonNegativeInt = 50
    decay: Fraction = 0.5
    clip: NonNegativeFloat = 1.0
    weight_decay: NonNegativeFloat = 0.0
    momentum: Annotated[Float, Field(ge=0, lt=1)] = 0.95
    beta2: Annotated[Float, Field(ge=0, lt=1)] = 0.99


@settings_class
class Curriculum:
    """Start with ``dim`` active dimensions and ``shots`` examples, and reach the task's after ``steps``.

    A start of 0 leaves that quantity at its full size throughout.
    """

    steps: NonNegativeInt = 0
    dim: NonNegativeInt = 0
    shots: NonNegativeInt = 0


@settings_class
class Schedule:
    """What every run has. A section such as ``optimizer`` may be given as a dict.

    Attributes:
        shots: The examples in a prompt.
        log_every: Steps between measurements of the error on validation prompts.
        checkpoint_every: Keep the weights at multiples of this step; 0 keeps only the latest.
        log_checkpoints: Also keep them at step 0, and at up to this many steps that are evenly spaced on a
            logarithmic axis.
        precision: ``auto`` is bfloat16 mixed precision on a GPU that has it, and float32 elsewhere.
    """

    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    steps: PositiveInt = 2000
    batch_size: BatchSize = 64
    shots: PositiveInt = 10
    seed: Annotated[Int, Field(ge=0, le=MAX_SEED)] = 0
    log_every: PositiveInt = 100
    checkpoint_every: NonNegativeInt = 0
    log_checkpoints: Annotated[Int, Field(ge=0, le=10_000)] = 0
    precision: Literal["auto", "float32", "bfloat16"] = "auto"

    def changed(self, **changes: Any) -> Self:
        """A copy with other values. A dict changes only the named keys of its section."""
        merged = settings_of(self)
        for key, value in changes.items():
            section = merged.get(key)
            if is_dataclass(section) and isinstance(value, dict):
                kind: dict[str, Any] = {"kind": section.kind} if isinstance(section, TokenTask) else {}
                if value.get("kind", kind.get("kind")) == kind.get("kind"):  # another kind has other keys
                    value = kind | settings_of(section) | value
            merged[key] = value
        return from_dict(type(self), merged, "the config")

    @cached_property
    def _log_spaced(self) -> set[int]:
        spaced = np.geomspace(self.steps, 1, self.log_checkpoints).round().astype(int).tolist()
        return {0, *spaced} if spaced else set()

    def keeps(self, step: int) -> bool:
        """Whether the weights of this step are kept."""
        return step in self._log_spaced or (self.checkpoint_every > 0 and step % self.checkpoint_every == 0)

    def rate(self, step: int, first_step: int = 0) -> float:
        """The learning rate for the update after ``step`` steps, in a run that began at ``first_step``."""
        plan = self.optimizer
        rising = (step - first_step + 1) / max(1, plan.warmup)
        falling = (self.steps - step) / max(1.0, plan.decay * (self.steps - first_step))
        return plan.lr * min(1.0, rising, falling)


def _as_task(given: Any) -> RegressionTask | TokenTask:
    if isinstance(given, RegressionTask | TokenTask):
        return given
    is_of_tokens = isinstance(given, dict) and "kind" in given
    return token_task(given) if is_of_tokens else from_dict(RegressionTask, given, "[task]")


@settings_class
class TrainConfig(Schedule):
    """A small model's run. It has the settings of ``Schedule`` too.

    Attributes:
        task: A ``RegressionTask`` or a ``TokenTask``. A table with a ``kind`` is the second.
        min_shots: The loss covers predictions from this many examples up to ``shots``.
        queries: Queries asked at once in each training prompt.
        pruned: ``(layer, head)`` pairs whose output weights are set to zero and stay there.
        edits: ``Edit`` objects, or tables of their fields, that hold in every training step. The run stores
            them, and they hold in every analysis of its model too.
        frozen_embedding: Keep the token embedding as it was drawn.
    """

    task: Annotated[Any, BeforeValidator(_as_task)] = field(default_factory=RegressionTask)
    model: ModelConfig = field(default_factory=ModelConfig)
    curriculum: Curriculum = field(default_factory=Curriculum)
    min_shots: NonNegativeInt = 0
    queries: PositiveInt = 1
    pruned: tuple[tuple[NonNegativeInt, NonNegativeInt], ...] = ()
    edits: Annotated[tuple[dict[str, Any], ...], BeforeValidator(as_stored)] = ()
    frozen_embedding: bool = False

    def __post_init__(self) -> None:
        whole_number("min_shots", self.min_shots, 0, self.shots)
        vocabulary = self.task.token_count if isinstance(self.task, TokenTask) else 0
        object.__setattr__(self, "model", replace(self.model, vocabulary=vocabulary))
        for layer, head in self.pruned:
            whole_number("A pruned head's layer", layer, 0, self.model.layers - 1)
            whole_number(f"A pruned head of layer {layer}", head, 0, self.model.head_shapes()[layer][0] - 1)
        length = self._checked_tokens() if vocabulary else self._checked_regression()
        states = self.batch_size * length * (self.model.width * self.model.layers + vocabulary)
        check_limit("hidden numbers in a batch", states, _MAX_STATES, "Use a smaller batch_size or model.")

    def _checked_tokens(self) -> int:
        """The tokens in a prompt."""
        if self.curriculum != Curriculum() or self.queries > 1:
            raise ValueError("curriculum and queries are for regression, and this is a token task.")
        length: int = self.task.pattern.asking(self.shots) + 1
        check_context(length, self.model.n_ctx)
        return length

    def _checked_regression(self) -> int:
        """The points in a prompt."""
        whole_number("The curriculum's dim", self.curriculum.dim, 0, self.task.dim)
        whole_number("The curriculum's shots", self.curriculum.shots, 0, self.shots)
        if bool(self.curriculum.steps) != bool(self.curriculum.dim or self.curriculum.shots):
            raise ValueError("A curriculum needs steps, and a starting dim or shots.")
        if self.frozen_embedding:
            raise ValueError("frozen_embedding is for token tasks.")
        if self.task.function == "concepts" and self.model.classes != 2 * self.task.label_pairs:
            raise ValueError(f"This task has {2 * self.task.label_pairs} classes. Set the model's to that.")
        self.model.reader(self.task.dim).check(self.task.dim, self.shots)
        self.model.check_weights(self.task.dim)
        self.task.check_size(self.batch_size, self.shots + self.queries)
        return self.shots + self.queries

    @classmethod
    def preset(cls, name: PresetName, **changes: Any) -> TrainConfig:
        """A config that ships with the package, with any ``changes``."""
        one_of("preset", name, get_args(PresetName))
        text = (_PRESETS / f"{name}.toml").read_text(encoding="utf-8")
        return cls.of(tomllib.loads(text)).changed(**changes)

    @classmethod
    def of(cls, data: dict[str, Any]) -> TrainConfig:
        """A config from a dict. With a ``preset`` key, the rest are changes to that preset."""
        if "preset" not in data:
            return from_dict(cls, data, "the config")
        changes = {key: value for key, value in data.items() if key != "preset"}
        return cls.preset(data["preset"], **changes)

    def to_dict(self) -> dict[str, Any]:
        """The settings as JSON data."""
        sections = settings_of(self) | {"task": self.task.to_dict()}
        return dict(json.loads(json.dumps(sections, default=asdict)))

    def stage(self, step: int) -> tuple[int, int]:
        """The active dimensions and the number of examples for the update after ``step`` steps."""
        plan = self.curriculum
        done = min(1.0, step / plan.steps) if plan.steps else 1.0

        def reached(start: int, end: int) -> int:
            return start + int(done * (end - start)) if start else end

        return reached(plan.dim, self.task.dim), reached(plan.shots, self.shots)
