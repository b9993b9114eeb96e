"""Metrics: a number for each prompt, and what analyses need to know about that number."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from interp_icl import cluster
from interp_icl.checks import not_negative, one_of
from interp_icl.engine import readouts
from interp_icl.engine.finite import require_finite
from interp_icl.engine.plans import Plan, calibration, logits_at, task_choices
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
        function: From one prompt's outputs [scored position, output] and targets to one number or,
            for ``evaluate`` and ``sweep``, to a row of numbers.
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
    _may_give_several: bool = field(default=True, repr=False)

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

    @property
    def is_accuracy(self) -> bool:
        """Whether it is a built-in share of right answers, which a fixed answer has too."""
        return self.rate and self.identity is not None

    def settings(self) -> dict[str, Any]:
        """What a result records of it."""
        return {"metric": self.name, "lower_is_better": self.lower_is_better, "is_rate": self.rate}

    def readout(self, prompts: Prompts) -> Readout | None:
        """What gives the metric from one pass over the prompts, if one pass is enough."""
        if self._may_give_several:
            return Readout(None, self._of_each_prompt, is_padded=True)
        return Readout(None, lambda outputs, scored: self._of_each_prompt(outputs, scored)[..., 0])

    def first_token_readout(self, prompts: Prompts) -> Readout | None:
        """What gives the metric of the answer's first token alone, if that token can tell it."""
        return self.readout(prompts)

    def plan(self, prompts: Prompts) -> Plan:
        """For values [variant, prompt], or [variant, number, prompt] with NaN where a prompt has fewer."""
        readout = self.readout(prompts)
        assert readout is not None
        plan = Plan.single(prompts, readout)
        if readout.is_padded:
            return plan.then(lambda values: values.transpose(1, 2).squeeze(1).contiguous())
        return plan

    def measure(self, run: Run, prompts: Prompts) -> Tensor:
        """The values of ``plan``, with each of its passes run alone."""
        plan = self.plan(prompts)
        values: Tensor = plan.value([run(*step) for step in plan.passes])
        return values

    def _of_each_prompt(self, outputs: Outputs, scored: Scored) -> Tensor:
        """[variant, prompt, number]"""
        counts, whole = scored.counts.tolist(), outputs.whole
        require_finite(whole, "The model's outputs")  # a comparison in the function would hide a NaN
        rows = [
            self._of_one(of_prompt, targets).to(whole)
            for variant in whole
            for of_prompt, targets in zip(variant.split(counts), scored.targets.split(counts), strict=True)
        ]
        require_finite(torch.cat(rows), "The metric's values")
        return pad_sequence(rows, batch_first=True, padding_value=torch.nan).view(len(whole), len(counts), -1)

    def _of_one(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """[number]"""
        numbers = torch.atleast_1d(torch.as_tensor(self.function(outputs, targets)).squeeze())
        if numbers.ndim > 1 or not len(numbers):
            raise ValueError(
                "A metric function gets one prompt's outputs and targets, and returns one number or one row "
                f"of numbers, not the shape {tuple(numbers.shape)}."
            )
        if len(numbers) > 1 and not self._may_give_several:
            raise _several_numbers(self.name)
        if self.rate and len(outside := numbers[(numbers < 0) | (numbers > 1)]):
            raise ValueError(f"The metric {self.name} is said to be a rate, but gave {outside[0]:g}.")
        return numbers


def _several_numbers(name: str) -> ValueError:
    return ValueError(
        f"This analysis needs a metric that returns one number for each prompt, and {name} gives several. "
        "Return their sum or their mean, or use icl.sweep or icl.evaluate."
    )


@dataclass(frozen=True)
class _BuiltIn(Metric):
    """Its function is a readout's, of a whole batch.

    Attributes:
        built: That readout.
        pooled: From the values of several right answers [..., answer], and which count, to that of any.
    """

    built: Readout | None = None
    pooled: Callable[[Tensor, Tensor], Tensor] | None = None

    @property
    def identity(self) -> str:
        return self.name

    def readout(self, prompts: Prompts) -> Readout | None:
        several = self.pooled is not None and prompts.origin.alternatives() is not None
        return None if several else self.built

    def plan(self, prompts: Prompts) -> Plan:
        pooled = self.pooled
        if pooled is None or (alternatives := prompts.origin.alternatives()) is None:
            return super().plan(prompts)
        each = Plan.stacking(prompts, alternatives.versions, Readout(self.name, self.function))
        return each.then(lambda values: pooled(values, alternatives.counts))


@dataclass(frozen=True)
class _AmongChoices(_BuiltIn):
    """Its function is of the right answer's margin over the best other choice."""

    def readout(self, prompts: Prompts) -> Readout | None:
        return None if prompts.origin.choices().versions else self.first_token_readout(prompts)

    def first_token_readout(self, prompts: Prompts) -> Readout | None:
        choices = prompts.origin.choices()

        def compute(outputs: Outputs, scored: Scored) -> Tensor:
            margins = choices.first_margins(lambda tokens: logits_at(outputs, tokens, scored), scored.ids)
            value: Tensor = self.function(margins)
            return value

        return Readout(self.name, compute) if choices.differ_at_once else None

    def plan(self, prompts: Prompts) -> Plan:
        choices = prompts.origin.choices()
        if choices.versions is None:
            return super().plan(prompts)
        # Whole answers, since first tokens cannot tell "New York" from "New Delhi".
        each = Plan.stacking(prompts, choices.versions(), readouts.LOGPROB)
        return each.then(choices.whole_margins).then(self.function)


@dataclass(frozen=True)
class _Calibrated(_BuiltIn):
    """As ``_AmongChoices``, after contextual calibration."""

    def readout(self, prompts: Prompts) -> None:
        return None

    def plan(self, prompts: Prompts) -> Plan:
        choices = task_choices(prompts)
        margins = calibration(prompts).then(lambda scores: choices.margins(scores[1], slice(None)))
        return margins.then(self.function)


def _sum(values: Tensor, counts: Tensor) -> Tensor:
    return (values * counts).sum(-1)


def _log_of_sum(logprobs: Tensor, counts: Tensor) -> Tensor:
    return logprobs.masked_fill(~counts, -torch.inf).logsumexp(-1)


def _built_in(readout: Readout, lower_is_better: bool = False, **facts: Any) -> Metric:
    return _BuiltIn(
        readout.compute, readout, name=str(readout.identity), lower_is_better=lower_is_better, **facts
    )


LOGPROB = _built_in(readouts.LOGPROB, pooled=_log_of_sum, smallest_effect=0.05)
PROB = _built_in(readouts.PROB, pooled=_sum, smallest_effect=0.01)
ACCURACY = _built_in(readouts.ACCURACY, pooled=_sum, rate=True, smooth=False, smallest_effect=0.01)
KL = _built_in(readouts.KL, lower_is_better=True, smooth=False, smallest_effect=0.01)
TOKEN_LOGPROB = _built_in(readouts.TOKEN_LOGPROB, smallest_effect=0.05)
SQUARED_ERROR = _built_in(readouts.SQUARED_ERROR, lower_is_better=True)
LOGIT_DIFF = _AmongChoices(
    lambda margin: margin, name="logit_diff", lower_is_better=False, smallest_effect=0.05
)
_SHARE_WON: dict[str, Any] = {
    "function": lambda margin: (margin > 0).to(margin),
    "lower_is_better": False,
    "rate": True,
    "smooth": False,
    "smallest_effect": 0.01,
}
LABEL_ACCURACY = _AmongChoices(name="label_accuracy", **_SHARE_WON)
CALIBRATED_ACCURACY = _Calibrated(name="calibrated_accuracy", **_SHARE_WON)
_FOR_TOKENS = {
    metric.name: metric
    for metric in (
        LOGPROB,
        PROB,
        ACCURACY,
        KL,
        LABEL_ACCURACY,
        CALIBRATED_ACCURACY,
        LOGIT_DIFF,
        TOKEN_LOGPROB,
    )
}

MetricName = Literal[
    "logprob",
    "prob",
    "accuracy",
    "kl",
    "label_accuracy",
    "calibrated_accuracy",
    "logit_diff",
    "token_logprob",
    "squared_error",
]
MetricLike = MetricName | str | Metric | Callable[[Tensor, Tensor], Tensor | float] | None
"""A name, a ``Metric``, or just its function."""


def fit(prompts: Prompts) -> Metric:
    """How well the answer is predicted: the metric that a model is trained on."""
    return SQUARED_ERROR if prompts.output == "number" else LOGPROB


def correctness(prompts: Prompts) -> Metric:
    """Accuracy or, for numbers, squared error."""
    return SQUARED_ERROR if prompts.output == "number" else ACCURACY


def headline(prompts: Prompts) -> Metric:
    """What papers report: the accuracy among a task's few labels, and else ``correctness``."""
    return LABEL_ACCURACY if prompts.origin.has_rivals else correctness(prompts)


def require_level(metric: Metric) -> None:
    """Refuse a metric that is zero without edits, for an analysis that compares prompts."""
    if metric.identity == KL.identity:
        raise ValueError("kl measures what edits change, and cannot say whether demonstrations help.")


def resolved(
    metric: MetricLike,
    prompts: Prompts,
    model: Any,
    *,
    several: bool = False,
    smallest_effect: float | None = None,
) -> Metric:
    """The record of a metric, with its direction known. None is the default for measuring an effect.

    That default contrasts foils or few answers, or an effect on the mere kind of answer would count.

    Args:
        several: Whether it may give several numbers for a prompt.
        smallest_effect: In place of the metric's.
    """
    record = _record(metric, prompts)
    if record is SQUARED_ERROR:
        error_of_zero = float(prompts.targets[prompts.scored].square().mean())
        record = replace(record, smallest_effect=_SHARE_OF_TARGETS * error_of_zero)
    if smallest_effect is not None:
        record = replace(record, smallest_effect=smallest_effect)
    if not several and record.identity == TOKEN_LOGPROB.identity:
        raise _several_numbers(record.name)
    if not several and record.identity is None:
        record = replace(record, _may_give_several=False)
    if record.lower_is_better is None:
        trial = cluster.from_each(partial(_tried, record, prompts, model))[0]  # so that all hear of an error
        record = replace(
            record, lower_is_better=trial.falls_when_right, rate=record.rate or trial.gives_truths
        )
    return record


def _record(metric: MetricLike, prompts: Prompts) -> Metric:
    if metric is None:
        return LOGIT_DIFF if prompts.origin.has_rivals else fit(prompts)
    if isinstance(metric, Metric):
        return metric
    if callable(metric):
        return Metric(metric)
    named = {SQUARED_ERROR.name: SQUARED_ERROR} if prompts.output == "number" else _FOR_TOKENS
    one_of("metric for these prompts:", metric, named)
    return named[metric]


class _Trial(NamedTuple):
    falls_when_right: bool
    gives_truths: bool


@torch.no_grad()
def _tried(metric: Metric, prompts: Prompts, model: Any) -> _Trial:
    """Call a function on made-up outputs for some prompts, once right and once wrong."""
    generator = torch.Generator().manual_seed(0)
    weight = weight_like(model)
    changes = []
    for index in range(min(len(prompts), _TRIED_PROMPTS)):
        targets = prompts.targets[index][prompts.scored[index]].to(weight.device)
        noise = torch.randn(1, output_count(model), generator=generator).to(widen(weight))
        if prompts.output == "number":
            sizes = targets.where(targets != 0, 1)
            outputs = [(targets + miss * sizes)[:, None].to(noise) for miss in (0.001, -3)]
        else:
            outputs = [
                noise.repeat(len(targets), 1).scatter_(1, targets[:, None], logit) for logit in (15, -15)
            ]
        right, wrong = (metric._of_one(made_up, targets) for made_up in outputs)
        changes.append(float(right.cpu().double().mean() - wrong.cpu().double().mean()))
    falls = any(change < 0 for change in changes) and not any(change > 0 for change in changes)
    return _Trial(falls, right.dtype == torch.bool)
