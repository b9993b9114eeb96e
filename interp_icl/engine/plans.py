"""Plans: the passes that a measurement takes, and how their values make it up."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from interp_icl.engine import readouts
from interp_icl.engine.finite import require_finite
from interp_icl.engine.readouts import Outputs, Readout, Scored
from interp_icl.prompts.choices import Choices
from interp_icl.prompts.core import Prompts

CONTENT_FREE = "N/A", "", "[MASK]"
"""Zhao et al.'s queries, which should favour no label."""


class Pass(NamedTuple):
    """A version of some prompts, and what is read out of it."""

    prompts: Prompts
    readout: Readout


class Plan(NamedTuple):
    """``value`` gets the values [variant, prompt, ...] of each of the ``passes``."""

    passes: list[Pass]
    value: Callable[[list[Tensor]], Any]

    @classmethod
    def single(cls, prompts: Prompts, readout: Readout) -> Plan:
        return cls([Pass(prompts, readout)], lambda values: values[0])

    @classmethod
    def stacking(cls, prompts: Prompts, versions: Sequence[Prompts], readout: Readout) -> Plan:
        """One readout of the prompts with other answers [variant, prompt, version]."""
        passes = [Pass(prompts.arrange(version), readout) for version in versions]
        return cls(passes, lambda values: torch.stack(values, -1))

    @classmethod
    def all_of(cls, plans: Sequence[Plan]) -> Plan:
        """Its value is the list of theirs."""

        def value(values: list[Tensor]) -> list[Any]:
            remaining = iter(values)
            return [plan.value(list(islice(remaining, len(plan.passes)))) for plan in plans]

        return cls([step for plan in plans for step in plan.passes], value)

    def value_of_merged(self, values: list[Tensor]) -> Any:
        """The value, from passes that each give those of some neighbours side by side."""
        if len(self.passes) > 1:
            values = readouts.apart(readouts.side_by_side(values), [step.readout for step in self.passes])
        return self.value(values)

    def then(self, function: Callable[[Any], Any]) -> Plan:
        """The same passes, with a function applied to the value."""
        return Plan(self.passes, lambda values: function(self.value(values)))


def logits_at(outputs: Outputs, tokens: Tensor, scored: Scored) -> Tensor:
    """The logits of some tokens [variant, scored token, token]."""
    logits = outputs.columns(tokens.to(scored.targets.device))
    require_finite(logits, "The model's outputs")
    return logits


def task_choices(prompts: Prompts) -> Choices:
    """The labels that the prompts choose among."""
    choices = prompts.origin.choices()
    if not isinstance(choices, Choices):
        raise ValueError("This compares the labels of a task, and these prompts have foils in their place.")
    return choices


def label_scores(prompts: Prompts) -> Plan:
    """Each label's log-probability, up to a constant for each prompt [variant, prompt, label]."""
    choices = task_choices(prompts)
    if choices.versions is not None:
        return Plan.stacking(prompts, choices.versions(), readouts.LOGPROB).then(choices.exclusive)
    tokens = choices.first_tokens
    readout = Readout(
        f"logits of {tokens.tolist()}",
        lambda outputs, scored: logits_at(outputs, tokens, scored),
        width=len(tokens),
    )
    return Plan.single(prompts, readout)


def calibration(prompts: Prompts) -> Plan:
    """``label_scores`` as they are, and less the log of the labels' mean shares on content-free queries."""
    offered = task_choices(prompts).offered

    def calibrated(scores: list[Tensor]) -> tuple[Tensor, Tensor]:
        real, *content_free = scores
        shares = torch.stack(content_free).masked_fill(~offered, -torch.inf).log_softmax(-1)
        return real, real - shares.logsumexp(0).where(offered, 0)

    versions = [prompts, *map(prompts.with_query, CONTENT_FREE)]
    return Plan.all_of([label_scores(version) for version in versions]).then(calibrated)
