"""One way of ablating heads, bound to a model and prompts. The ablation functions share it."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from interp_icl.checks import check_result_size, one_of, whole_number
from interp_icl.engine.edits import Edit, Source
from interp_icl.engine.metrics import Metric, MetricLike, resolved
from interp_icl.engine.runner import Engine
from interp_icl.engine.sites import heads_at
from interp_icl.engine.sources import Donors, RoleMeans
from interp_icl.models.anatomy import attention_layers, head_counts
from interp_icl.prompts.alignment import kinds
from interp_icl.prompts.core import Positions, Prompts, Scheme, positions_name
from interp_icl.results.heads import OWN_REFERENCE, Head


def checked_heads(model: Any, heads: Iterable[Head] | None) -> list[Head]:
    """The given heads without repeats, or all of the model's."""
    counts = head_counts(model)
    if heads is None:
        return [(layer, head) for layer, count in enumerate(counts) for head in range(count)]
    try:
        chosen = list(dict.fromkeys((operator.index(layer), operator.index(head)) for layer, head in heads))
    except (TypeError, ValueError):
        raise ValueError(f"Heads are given as a list of (layer, head), not as {heads!r}.") from None
    if not chosen:
        raise ValueError("The list of heads is empty.")
    for layer, head in chosen:
        if not 0 <= layer < len(counts):
            raise ValueError(f"Unknown head ({layer}, {head}): the model has layers 0 to {len(counts) - 1}.")
        if not 0 <= head < counts[layer]:
            raise ValueError(
                f"Unknown head ({layer}, {head}): that layer has heads 0 to {counts[layer] - 1}."
            )
    return chosen


def by_layer(heads: Iterable[Head]) -> list[tuple[int, list[int]]]:
    """Each layer with its heads, in their order."""
    layers = defaultdict(list)
    for layer, head in heads:
        layers[layer].append(head)
    return list(layers.items())


def head_grid(model: Any, heads: Sequence[Head], effects: Tensor) -> Tensor:
    """Spread [head, prompt] out to [layer, head, prompt], with NaN elsewhere."""
    counts = head_counts(model)
    values = effects.new_full((len(counts), max(counts), effects.shape[1]), torch.nan)
    values[[layer for layer, _ in heads], [head for _, head in heads]] = effects
    return values


def _default_reference(prompts: Prompts, method: str, seed: int) -> Prompts:
    """The same prompts without their task. Those that show no task are their own reference."""
    if prompts.shots.any():
        return prompts.random_labels(seed)
    distinct, query = prompts.queries.unique(return_inverse=True)
    if len(distinct) < 2:
        raise ValueError(
            f"Prompts without demonstrations are their own reference, so {method} ablation of a single query "
            "would put back its own values. Give more prompts, reference=, or method='zero'."
        )
    if method == "resample":  # each prompt takes the values of another query
        cycle = torch.randperm(len(distinct), generator=torch.Generator().manual_seed(seed))
        following = cycle.roll(1)[cycle.argsort()]
        asked_by = query.new_zeros(len(distinct)).scatter_reduce_(0, query, torch.arange(len(query)), "amax")
        prompts = prompts[asked_by[following[query]]]
    return replace(prompts, settings=prompts.settings | {"control": OWN_REFERENCE})


@dataclass(frozen=True)
class Ablator:
    """What replaces a head's output, where, and how the damage is measured."""

    engine: Engine
    prompts: Prompts
    method: str
    positions: Positions
    metric: Metric
    reference: Prompts | None
    value: float | Source
    seed: int

    @classmethod
    def create(
        cls,
        engine: Engine,
        prompts: Prompts,
        method: str = "mean",
        positions: Positions = "all",
        metric: MetricLike = None,
        reference: Prompts | None = None,
        scheme: Scheme | None = None,
        seed: int = 0,
        site: str = "z",
        smallest_effect: float | None = None,
    ) -> Ablator:
        one_of("method", method, ("zero", "mean", "resample"))
        check_result_size(sum(head_counts(engine.model)) * len(prompts))
        prompts, seed = prompts.under(scheme), whole_number("seed", seed, 0)
        metric = resolved(metric, prompts, engine.model)
        if smallest_effect is not None:
            metric = replace(metric, smallest_effect=smallest_effect)
        engine.check(prompts, [Edit(site, attention_layers(engine.model)[0], positions=positions)])
        value: float | Source = 0.0
        if method == "zero":
            if reference is not None:
                raise ValueError("reference= is for method='mean' or 'resample'; zero ablation uses none.")
        else:
            reference = _default_reference(prompts, method, seed) if reference is None else reference
            for own in prompts.schemes if reference.schemes != prompts.schemes else ():
                reference = reference.under(own)
            if method == "resample":
                value = Donors(engine, reference)
            else:
                places = [
                    (site, i) for i in range(len(engine.model.blocks)) if heads_at(engine.model, (site, i))
                ]
                value = RoleMeans(
                    engine, reference, places, kinds(prompts)[prompts.select(positions)].unique()
                )
        return cls(engine, prompts, method, positions, metric, reference, value, seed)

    def subset(self, ids: Tensor) -> Ablator:
        """The same ablation of some of the prompts, with the same replacement values."""
        prompts, positions, value = self.prompts[ids], self.positions, self.value
        if isinstance(positions, Tensor):
            positions = positions[ids, : prompts.roles.shape[1]]
        if isinstance(value, Donors):
            value = Donors(self.engine, value.reference[ids % len(value.reference)])
        return replace(self, prompts=prompts, positions=positions, value=value)

    def edits(self, heads: Iterable[Head]) -> list[Edit]:
        """The edits that ablate these heads together."""
        return [Edit("z", layer, own, self.positions, "set", self.value) for layer, own in by_layer(heads)]

    def run(self, groups: Sequence[Sequence[Head]]) -> tuple[Tensor, Tensor]:
        """The metric intact [prompt], and each group's effect [group, prompt]."""
        distinct = [*dict.fromkeys([frozenset(), *map(frozenset, groups)])]
        values = self.engine.sweep(
            self.prompts, [self.edits(sorted(own)) for own in distinct[1:]], self.metric
        )
        row = {own: index for index, own in enumerate(distinct)}
        values = values[[0, *(row[frozenset(group)] for group in groups)]]
        return values[0].clone(), values[1:] - values[0]

    def settings(self) -> dict[str, Any]:
        """Exactly which ablation this is."""
        about = {
            "method": self.method,
            "positions": positions_name(self.positions),
            **self.metric.settings(),
            "smallest_effect": self.metric.smallest_effect,
            "reference": None if self.reference is None else self.reference.describe(),
            "seed": self.seed,
            "weights": self.engine.weights_key(),
        }
        return about | self.engine.describe(self.prompts)
