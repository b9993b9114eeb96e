"""One way of ablating heads, bound to a model and prompts. The ablation functions share it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, NamedTuple, Unpack, get_args

import torch
from torch import Tensor
from transformer_lens import TransformerBridge

from interp_icl.checks import check_result_size, one_of
from interp_icl.engine.calls import DEFAULTS, RunOptions, present_call, run_options
from interp_icl.engine.edits import Edit
from interp_icl.engine.metrics import Metric, MetricLike, resolved
from interp_icl.engine.questions import sweep
from interp_icl.engine.runner import Engine
from interp_icl.engine.values import From, Mean
from interp_icl.methods.heads.naming import by_layer, checked_heads
from interp_icl.methods.references import Method, ablation_reference, replacement
from interp_icl.prompts.core import Positions, Prompts, Scheme, positions_name
from interp_icl.results.heads import Head


class ReplacementOptions(RunOptions, total=False):
    positions: Positions
    metric: MetricLike
    reference: Prompts | None
    scheme: Scheme | None
    seed: int
    smallest_effect: float | None


class AblationOptions(ReplacementOptions, total=False):
    """The keywords of ``ablate_heads``, apart from ``heads``."""

    method: Method


class Effects(NamedTuple):
    """The metric intact [prompt], each group's effect [group, prompt], and exactly which ablation it was."""

    baseline: Tensor
    values: Tensor
    settings: dict[str, Any]


@dataclass(frozen=True)
class Ablator:
    """What replaces a head's output, where, and how the damage is measured."""

    model: TransformerBridge
    prompts: Prompts
    method: Method
    positions: Positions
    metric: Metric
    reference: Prompts | None
    value: float | Mean | From
    seed: int
    options: RunOptions

    @classmethod
    def of(cls, model: TransformerBridge, prompts: Prompts, **options: Unpack[AblationOptions]) -> Ablator:
        given: Any = DEFAULTS | dict(options)
        method, positions, seed = given["method"], given["positions"], given["seed"]
        one_of("method", method, get_args(Method))
        heads = checked_heads(model, None)
        check_result_size(len(heads) * len(prompts))
        prompts = prompts.under(given["scheme"])
        metric = resolved(given["metric"], prompts, model, smallest_effect=given["smallest_effect"])
        Engine(model, **run_options(options)).check(prompts, [Edit("z", heads[0][0], positions=positions)])
        reference = ablation_reference(prompts, method, given["reference"], seed)
        value = replacement(prompts, method, reference)
        return cls(model, prompts, method, positions, metric, reference, value, seed, run_options(options))

    @property
    def all_heads(self) -> list[Head]:
        return checked_heads(self.model, None)

    def subset(self, ids: Tensor) -> Ablator:
        """The same ablation of some of the prompts, with the same replacement values."""
        prompts, positions, value = self.prompts[ids], self.positions, self.value
        if isinstance(positions, Tensor):
            positions = positions[ids, : prompts.roles.shape[1]]
        if isinstance(value, From):
            value = From(value.reference[ids])
        return replace(self, prompts=prompts, positions=positions, value=value)

    def edits(self, heads: Iterable[Head]) -> list[Edit]:
        """The edits that ablate these heads together."""
        return [Edit("z", layer, units, self.positions, value=self.value) for layer, units in by_layer(heads)]

    def run(self, groups: Sequence[Sequence[Head]]) -> Effects:
        """Ablate each group. Equal groups are run once."""
        names = [tuple(chain.from_iterable(sorted(group))) for group in groups]
        variants = {name: self.edits(sorted(group)) for name, group in zip(names, groups, strict=True)}
        swept = sweep(self.model, self.prompts, variants, metric=self.metric, **self.options)
        rows = dict(zip(variants, swept.values, strict=True))
        return Effects(
            swept.baseline, torch.stack([rows[name] for name in names]), self.settings(swept.settings)
        )

    def settings(self, of_run: dict[str, Any]) -> dict[str, Any]:
        """Which ablation this is, and what the engine says of a run."""
        return {
            "method": self.method,
            "positions": positions_name(self.positions),
            **self.metric.settings(),
            "smallest_effect": self.metric.smallest_effect,
            "reference": self.reference and self.reference.describe(),
            "seed": self.seed,
            "weights": present_call().weights_key(self.model),
        } | of_run
