"""Fit a probe to each state, and score it beside its controls."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from interp_icl import cluster
from interp_icl.engine.runner import Engine
from interp_icl.learners.probes import Probe, fit_probes
from interp_icl.methods.probes import splits
from interp_icl.methods.probes.sights import Sight
from interp_icl.methods.probes.states import row_names, states_at
from interp_icl.methods.probes.targets import Target, Targets, from_examples, is_identity, resolve
from interp_icl.models.loading import untrained_like
from interp_icl.progress import progress_bar
from interp_icl.prompts.core import digest
from interp_icl.results.heads import Head
from interp_icl.results.probes import PROBE, SHUFFLED, UNTRAINED, LayerProbes, predictions


class Errors(NamedTuple):
    """Each probe's error [row, prompt], and what a score compares it with [prompt]."""

    errors: Tensor
    totals: Tensor


class ProbeTask(NamedTuple):
    """What the probes at one token predict, and which prompts are held out [prompt]."""

    sight: Sight
    target: Target
    groups: Tensor
    held: Tensor


def errors_of(guesses: Tensor, truth: Tensor, held: Tensor) -> Errors:
    are_classes = truth.ndim == 1
    if are_classes:
        return Errors((guesses != truth).double(), torch.ones(len(truth), dtype=torch.float64))
    if (truth[held] == truth[held][0]).all():
        raise ValueError("The target is constant over the held-out prompts, so R^2 has no meaning.")
    truth = truth.double()
    mean = truth[held].mean(0)
    return Errors((guesses - truth).square().sum(-1), (truth - mean).square().sum(-1))


@dataclass(frozen=True)
class Prober:
    """The arguments of ``probe_layers`` that hold for every token that is read."""

    engine: Engine
    targets: Targets = None
    heads: Sequence[Head] | None = None
    groups: Any = None
    seed: int = 0

    def probe(self, sights: Sequence[Sight], untrained: bool) -> list[LayerProbes]:
        """Probes at each of the sights, from one pass if they share their prompts."""
        tasks = self.tasks(sights)
        engines = [self.engine]
        if untrained:
            engines.append(Engine(untrained_like(self.engine.model, self.seed), **vars(self.engine.options)))
        share_prompts = all(sight.prompts is sights[0].prompts for sight in sights)
        passes = [tasks] if share_prompts else [[task] for task in tasks]
        results = []
        with progress_bar(len(tasks), self.engine.options.progress) as bar:
            for together in passes:
                read = [task.sight for task in together]
                of_each_model = [states_at(engine, read, self.heads) for engine in engines]
                for task, *states in zip(together, *of_each_model, strict=True):
                    results.append(self.fit(task, *states))
                    bar.update()
        return results

    def tasks(self, sights: Sequence[Sight]) -> list[ProbeTask]:
        """The final sight settles whether text answers are classes. Bad targets are refused here."""
        if from_examples(self.targets) and not sights[0].follows_its_examples:
            raise ValueError(
                "That target is computed from the earlier examples, and under this scheme or at these "
                "positions the token sees others. Probe the last token, or pass an array."
            )
        model = self.engine.model
        final = resolve(model, sights[-1].asked, self.targets)
        earlier = [resolve(model, sight.asked, self.targets, bool(final.classes)) for sight in sights[:-1]]
        tasks = []
        for sight, target in zip(sights, [*earlier, final], strict=True):
            groups = splits.group_numbers(sight.asked, self.targets, self.groups)
            tasks.append(ProbeTask(sight, target, groups, splits.held_out(target, groups, self.seed)))
        return tasks

    def fit(self, task: ProbeTask, states: Tensor, untrained_states: Tensor | None = None) -> LayerProbes:
        """The states are [row, prompt, width]."""
        sight, target, groups, held = task
        shuffled = splits.shuffled_within(target.values, held, self.seed)
        cluster.require_same(lambda: digest(target.values, groups, held, shuffled))
        probes, scored = _fit_rows(task, states, {PROBE: target.values, SHUFFLED: shuffled})
        if untrained_states is not None:
            _, control = _fit_rows(task, untrained_states, {UNTRAINED: target.values})
            scored |= control
        keeps_functions_apart = self.groups is None and not is_identity(self.targets)
        about = {
            "target": target.name,
            "score": "accuracy" if target.classes else "R²",
            "token": sight.name,
            "heads": None if self.heads is None else [list(head) for head in self.heads],
            "seed": self.seed,
        }
        return LayerProbes(
            errors=torch.stack([condition.errors for condition in scored.values()]),
            totals=torch.stack([condition.totals for condition in scored.values()]),
            groups=groups.where(held, -1),
            weights=torch.stack([probe.weight for probe in probes]),
            bias=torch.stack([probe.bias for probe in probes]),
            penalties=torch.tensor([probe.penalty for probe in probes]),
            rows=row_names(len(self.engine.model.blocks), self.heads),
            conditions=list(scored),
            classes=target.classes,
            fitted=splits.fingerprints(sight.asked, keeps_functions_apart)[~held].unique(),
            settings=about | self.engine.describe(sight.prompts),
        )


def _fit_rows(
    task: ProbeTask, states: Tensor, truths: dict[str, Tensor]
) -> tuple[list[Probe], dict[str, Errors]]:
    """Each row's probe for the first of ``truths``, and the errors for each of them."""
    training = ~task.held
    classes = len(task.target.classes)

    def fit_row(row: Tensor) -> tuple[Probe, Tensor]:
        wanted = [truth[training] for truth in truths.values()]
        probes = fit_probes(row[training], wanted, task.groups[training], classes)
        guesses = [
            predictions(row[None], probe.weight[None], probe.bias[None], classes > 0) for probe in probes
        ]
        return probes[0], torch.cat(guesses)

    fitted = [found for _, found in cluster.spread(states, fit_row)]
    all_guesses = torch.stack([guesses for _, guesses in fitted], 1)
    errors = {
        condition: errors_of(guesses, truth, task.held)
        for (condition, truth), guesses in zip(truths.items(), all_guesses, strict=True)
    }
    return [probe for probe, _ in fitted], errors
