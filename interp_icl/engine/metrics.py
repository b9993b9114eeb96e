"""Metrics: one number for each prompt, and what analyses need to know about that number."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import torch
from torch import Tensor

from interp_icl.checks import not_negative, one_of
from interp_icl.engine import readouts
from interp_icl.engine.finite import require_finite
from interp_icl.engine.readouts import Outputs, Readout, Scored, widen
from interp_icl.models.anatomy import output_count, weight_like
from interp_icl.prompts.core import Prompts

Run = Callable[[Prompts, Readout], Tensor]
"""Gives a readout of some prompts under a job's variants [variant, prompt, ...]."""

_TRIED_PROMPTS = 8
_SHARE_OF_TARGETS = 0.01


@dataclass(frozen=True)
class Metric:
    """A metric of your own, with what is known about it. Any ``metric=`` takes one.

    Attributes:
        function: From one prompt's outputs [scored position, output] and targets to one number.
        lower_is_better: By default the function is tried on right and on wrong outputs, to see which way it
            moves. If it does not move one way, higher is better.
        rate: Whether its values are 0 or 1. Means then get exact intervals. Booleans need no declaring.
        smooth: Whether it has useful gradients.
        smallest_effect: The size that an effect must clearly pass to be significant. By default that is 5%
            of the largest effect in a result.
        name: What results call it; by default the function's name.
    """

    function: Callable[..., Any]
    _: KW_ONLY
    lower_is_better: bool | None = None
    rate: bool = False
    smooth: bool = True
    smallest_effect: float | None = None
    name: str = ""

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise ValueError(f"A Metric takes a function of outputs and targets, not {self.function!r}.")
        for name in ("lower_is_better", "rate", "smooth"):
            if getattr(self, name) not in (True, False, None):
                raise ValueError(f"{name} must be True or False, not {getattr(self, name)!r}.")
        if self.smallest_effect is not None:
            not_negative("smallest_effect", self.smallest_effect)
        if not self.name:
            object.__setattr__(self, "name", f"{getattr(self.function, '__name__', 'metric')}()")

    @property
    def identity(self) -> str | None:
        """Equal only for the same metric. A function of yours has none: it is known by what it gives."""
        return None

    def settings(self) -> dict[str, Any]:
        """What a result records of it."""
        return {"metric": self.name, "lower_is_better": self.lower_is_better, "is_rate": self.rate}

    def readout(self, prompts: Prompts) -> Readout | None:
        """What gives the metric from one pass over the prompts, if one pass is enough."""
        return Readout(None, self._of_each_prompt)

    def measure(self, run: Run, prompts: Prompts) -> Tensor:
        """The values [variant, prompt]."""
        readout = self.readout(prompts)
        assert readout is not None
        return run(prompts, readout)

    def _of_each_prompt(self, outputs: Outputs, scored: Scored) -> Tensor:
        counts, whole = scored.counts.tolist(), outputs.whole
        require_finite(whole, "The model's outputs")  # a comparison in the function would hide a NaN
        values = [
            self._of_one(own, targets).to(whole)
            for variant in whole
            for own, targets in zip(variant.split(counts), scored.targets.split(counts), strict=True)
        ]
        return torch.stack(values).view(len(whole), len(counts))

    def _of_one(self, outputs: Tensor, targets: Tensor) -> Tensor:
        value = torch.as_tensor(self.function(outputs, targets)).squeeze()
        if value.ndim:
            raise ValueError(
                "A metric function gets one prompt's outputs and targets, and returns one number."
            )
        if self.rate and not 0 <= float(value) <= 1:
            raise ValueError(f"The metric {self.name} is said to be a rate, but gave {float(value):g}.")
        return value


@dataclass(frozen=True)
class _BuiltIn(Metric):
    """Its function is a readout's, of a whole batch.

    Attributes:
        pooled: From the values of several right answers [..., answer], and which count, to that of any.
    """

    needs_intact: bool = False
    pooled: Callable[[Tensor, Tensor], Tensor] | None = None

    @property
    def identity(self) -> str:
        return self.name

    def readout(self, prompts: Prompts) -> Readout | None:
        several = self.pooled is not None and prompts.origin.alternatives() is not None
        return None if several else Readout(self.name, self.function, self.needs_intact)

    def measure(self, run: Run, prompts: Prompts) -> Tensor:
        if self.pooled is None or (alternatives := prompts.origin.alternatives()) is None:
            return super().measure(run, prompts)
        readout = Readout(self.name, self.function)
        values = [run(prompts.arrange(version), readout) for version in alternatives.versions]
        return self.pooled(torch.stack(values, -1), alternatives.counts)


@dataclass(frozen=True)
class _AmongChoices(_BuiltIn):
    """Its function is of the right answer's margin over the best other choice."""

    def readout(self, prompts: Prompts) -> Readout | None:
        choices = prompts.origin.choices()
        if choices.versions is not None:
            return None

        def compute(outputs: Outputs, scored: Scored) -> Tensor:
            logits = outputs.columns(choices.first_tokens.to(scored.targets.device))
            require_finite(logits, "The model's outputs")
            value: Tensor = self.function(choices.margins(logits, scored.ids))
            return value

        return Readout(self.name, compute)

    def measure(self, run: Run, prompts: Prompts) -> Tensor:
        choices = prompts.origin.choices()
        if choices.versions is None:
            return super().measure(run, prompts)
        # Whole answers, since first tokens cannot tell "New York" from "New Delhi".
        logprobs = [run(prompts.arrange(version), readouts.LOGPROB) for version in choices.versions()]
        value: Tensor = self.function(choices.margins(choices.apart(torch.stack(logprobs, -1)), slice(None)))
        return value


def _sum(values: Tensor, counts: Tensor) -> Tensor:
    return (values * counts).sum(-1)


def _log_of_sum(logprobs: Tensor, counts: Tensor) -> Tensor:
    return logprobs.masked_fill(~counts, -torch.inf).logsumexp(-1)


def _built_in(readout: Readout, lower_is_better: bool = False, **facts: Any) -> Metric:
    name, needs_intact = str(readout.identity), readout.needs_intact
    return _BuiltIn(readout.compute, needs_intact, name=name, lower_is_better=lower_is_better, **facts)


LOGPROB = _built_in(readouts.LOGPROB, pooled=_log_of_sum, smallest_effect=0.05)
PROB = _built_in(readouts.PROB, pooled=_sum, smallest_effect=0.01)
ACCURACY = _built_in(readouts.ACCURACY, pooled=_sum, rate=True, smooth=False, smallest_effect=0.01)
KL = _built_in(readouts.KL, lower_is_better=True, smooth=False, smallest_effect=0.01)
SQUARED_ERROR = _built_in(readouts.SQUARED_ERROR, lower_is_better=True)
LOGIT_DIFF = _AmongChoices(
    lambda margin: margin, name="logit_diff", lower_is_better=False, smallest_effect=0.05
)
LABEL_ACCURACY = _AmongChoices(
    lambda margin: (margin > 0).to(margin),
    name="label_accuracy",
    lower_is_better=False,
    rate=True,
    smooth=False,
    smallest_effect=0.01,
)
_FOR_TOKENS = {metric.name: metric for metric in (LOGPROB, PROB, ACCURACY, KL, LABEL_ACCURACY, LOGIT_DIFF)}

MetricLike = str | Metric | Callable[[Tensor, Tensor], Tensor | float] | None
"""A name, a ``Metric``, or just its function."""


def fit(prompts: Prompts) -> Metric:
    """How well the answer is predicted: the metric that a model is trained on."""
    return SQUARED_ERROR if prompts.output == "number" else LOGPROB


def correctness(prompts: Prompts) -> Metric:
    """Accuracy or, for numbers, squared error."""
    return SQUARED_ERROR if prompts.output == "number" else ACCURACY


def resolved(metric: MetricLike, prompts: Prompts, model: Any) -> Metric:
    """The record of a metric, with its direction known. None is the default for measuring an effect.

    With few answers that default contrasts them, or an effect on the mere kind of answer would count.
    """
    numbers = prompts.output == "number"
    if metric is None:
        metric = LOGIT_DIFF if prompts.origin.has_few_answers else fit(prompts)
    elif callable(metric):
        metric = Metric(metric)
    elif not isinstance(metric, Metric):
        named = {SQUARED_ERROR.name: SQUARED_ERROR} if numbers else _FOR_TOKENS
        one_of("metric for these prompts:", metric, named)
        metric = named[metric]
    if metric is SQUARED_ERROR:
        error_of_zero = float(prompts.targets[prompts.scored].square().mean())
        return replace(metric, smallest_effect=_SHARE_OF_TARGETS * error_of_zero)
    if metric.lower_is_better is None:
        tried = _on_right_and_wrong(metric, prompts, model)
        changes = [float(right) - float(wrong) for right, wrong in tried]
        falls = any(change < 0 for change in changes) and not any(change > 0 for change in changes)
        return replace(metric, lower_is_better=falls, rate=metric.rate or tried[0][0].dtype == torch.bool)
    return metric


@torch.no_grad()
def _on_right_and_wrong(metric: Metric, prompts: Prompts, model: Any) -> list[list[Tensor]]:
    """For some prompts, what a function gives for made-up outputs that are right, and that are wrong."""
    generator, weight, tried = torch.Generator().manual_seed(0), weight_like(model), []
    for index in range(min(len(prompts), _TRIED_PROMPTS)):
        targets = prompts.targets[index][prompts.scored[index]].to(weight.device)
        noise = torch.randn(1, output_count(model), generator=generator).to(widen(weight))
        values = []
        for right in (True, False):
            if targets.is_floating_point():
                miss = (0.001 if right else -3) * targets.where(targets != 0, 1)
                outputs = (targets + miss)[:, None].to(noise)
            else:
                outputs = noise.repeat(len(targets), 1).scatter_(1, targets[:, None], 15 if right else -15)
            values.append(metric._of_one(outputs, targets))
        tried.append(values)
    return tried


def measured_together(run: Run, prompts: Prompts, metrics: Sequence[Metric]) -> list[Tensor]:
    """The values of each metric. Those for which one pass is enough share it."""
    direct = {metric: own for metric in metrics if (own := metric.readout(prompts)) is not None}
    shared = run(prompts, readouts.together(list(direct.values()))).unbind(-1) if direct else ()
    values = dict(zip(direct, shared, strict=True))
    return [values[metric] if metric in direct else metric.measure(run, prompts) for metric in metrics]
