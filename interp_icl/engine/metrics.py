"""Metrics: from a model's outputs at the scored positions to one number per prompt."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from interp_icl.checks import one_of
from interp_icl.engine.placement import Batch
from interp_icl.prompts.core import Prompts

MetricLike = str | Callable[[Tensor, Tensor], Tensor | float] | None
"""A name, or a function of one prompt's outputs [scored position, output] and targets [scored position]."""


@dataclass(frozen=True)
class Outputs:
    """Outputs [variant, scored token, output], computed a range of the last axis at a time.

    A vocabulary is too large for the processor's cache, so metrics that can work on blocks do.
    """

    columns: Callable[[slice], Tensor]
    size: int
    block: int

    @classmethod
    def of(cls, tensor: Tensor) -> Outputs:
        return cls(lambda columns: tensor[..., columns], tensor.shape[-1], tensor.shape[-1])

    def blocks(self) -> Iterator[tuple[int, Tensor]]:
        for start in range(0, self.size, self.block):
            yield start, widen(self.columns(slice(start, start + self.block)))

    @cached_property
    def whole(self) -> Tensor:
        return widen(self.columns(slice(None)))


def widen(tensor: Tensor) -> Tensor:
    """In float32 or its own dtype, whichever is wider."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


class Scored:
    """The scored tokens of a batch, prompt by prompt."""

    def __init__(self, batch: Batch, device: torch.device) -> None:
        self.ids = batch.ids
        self.prompt = batch.prompts.scored.nonzero()[:, 0].to(device)
        self.counts = batch.prompts.scored.sum(1).to(device)
        self.targets = batch.prompts.targets[batch.prompts.scored].to(device)
        self.most = batch.most_scored
        self.intact: Outputs | None = None

    def total(self, values: Tensor) -> Tensor:
        """Sum [variant, scored token] within each prompt."""
        return values.new_zeros(len(values), len(self.counts)).index_add(1, self.prompt, values)

    def each(self, values: Tensor) -> Tensor:
        """From [variant, scored token, ...] to [variant, prompt, scored position, ...], padded with zeros."""
        spread = values.new_zeros(len(values), len(self.counts), self.most, *values.shape[2:])
        spread[:, torch.arange(self.most, device=values.device) < self.counts[:, None]] = values
        return spread


@dataclass(frozen=True)
class Metric:
    """``compute`` gives [variant, prompt, ...]. Each has a name of its own, unless that ``is_callers``."""

    name: str
    compute: Callable[[Outputs, Scored], Tensor]
    smooth: bool = True  # has useful gradients
    needs_intact: bool = False


def _token_logprobs(outputs: Outputs, scored: Scored) -> Tensor:
    normalisers, picked = [], torch.zeros(())
    tokens = torch.arange(len(scored.targets), device=scored.targets.device)
    for start, block in outputs.blocks():
        normalisers.append(block.logsumexp(-1))
        column = (scored.targets - start).clamp(0, block.shape[-1] - 1)
        picked = torch.where(column + start == scored.targets, block[:, tokens, column], picked)
    return picked - torch.stack(normalisers).logsumexp(0)


def _logprob(outputs: Outputs, scored: Scored) -> Tensor:
    return scored.total(_token_logprobs(outputs, scored))


def largest(outputs: Outputs) -> tuple[Tensor, Tensor]:
    """The largest output and its index [variant, scored token]."""
    maxima = [(block.max(-1), start) for start, block in outputs.blocks()]
    best, block = torch.stack([found.values for found, _ in maxima]).max(0, keepdim=True)
    return best[0], torch.stack([found.indices + start for found, start in maxima]).gather(0, block)[0]


def _misses(outputs: Outputs, scored: Scored) -> Tensor:
    best, guess = largest(outputs)
    return (guess != scored.targets).to(best).where(~best.isnan(), torch.nan)


def _accuracy(outputs: Outputs, scored: Scored) -> Tensor:
    return 1 - scored.total(_misses(outputs, scored)).clamp(max=1)


def _kl(outputs: Outputs, scored: Scored) -> Tensor:
    assert scored.intact is not None
    intact = scored.intact.whole.log_softmax(-1)
    return scored.total((intact.exp() * (intact - outputs.whole.log_softmax(-1))).sum(-1))


def _squared_error(outputs: Outputs, scored: Scored) -> Tensor:
    return scored.total((outputs.whole[..., 0] - scored.targets).square()) / scored.counts


def _change(outputs: Outputs, scored: Scored) -> Tensor:
    assert scored.intact is not None
    return scored.each((outputs.whole - scored.intact.whole).abs().amax(-1))


def _answer_and_probabilities(outputs: Outputs, scored: Scored) -> Tensor:
    first = outputs.whole[:, scored.counts.cumsum(0) - scored.counts]
    return torch.cat([_accuracy(Outputs.of(outputs.whole), scored)[..., None], first.softmax(-1)], 2)


_FOR_TOKENS = {
    metric.name: metric
    for metric in (
        Metric("logprob", _logprob),
        Metric("prob", lambda outputs, scored: _logprob(outputs, scored).exp()),
        Metric("accuracy", _accuracy, smooth=False),
        Metric("kl", _kl, smooth=False, needs_intact=True),
    )
}
_FOR_NUMBERS = {"squared_error": Metric("squared_error", _squared_error)}
# These give [variant, prompt, scored position, ...].
EACH_SQUARED_ERROR = Metric("each squared_error", lambda o, s: s.each((o.whole[..., 0] - s.targets).square()))
EACH_LOGPROB = Metric("each logprob", lambda outputs, scored: scored.each(_token_logprobs(outputs, scored)))
EACH_MISS = Metric("miss", lambda outputs, scored: scored.each(_misses(outputs, scored)))
EACH_OUTPUT = Metric("output", lambda outputs, scored: scored.each(outputs.whole))
EACH_CHANGE = Metric("largest change", _change)

ANSWER_AND_PROBABILITIES = Metric("accuracy and probabilities", _answer_and_probabilities)
"""[variant, prompt, 1 + output]: the accuracy, then the distribution at the first scored position."""
NEXT_TOKEN = Metric("next token", lambda outputs, _: largest(outputs)[1])
"""For prompts with one scored position."""
_AMONG_CHOICES = ("label_accuracy", "logit_diff")
LOWER_IS_BETTER = ("kl", "squared_error")


def metric_name(metric: MetricLike, prompts: Prompts) -> str:
    """The name under which a result records the metric. The default suits the prompts."""
    numbers = prompts.targets.is_floating_point()
    if metric is None:
        return "squared_error" if numbers else "logprob"
    if callable(metric):
        return f"{getattr(metric, '__name__', 'metric')}()"
    one_of(
        "metric for these prompts:", metric, [*_FOR_NUMBERS] if numbers else [*_FOR_TOKENS, *_AMONG_CHOICES]
    )
    return metric


def is_callers(name: str) -> bool:
    """Whether this names a function of the caller's, which may be another one in the next run."""
    return name.endswith("()")


def default_metric(prompts: Prompts) -> Metric:
    return (_FOR_TOKENS | _FOR_NUMBERS)[metric_name(None, prompts)]


def correctness(prompts: Prompts) -> Metric:
    """Accuracy or, for numbers, squared error."""
    return _FOR_NUMBERS["squared_error"] if prompts.targets.is_floating_point() else _FOR_TOKENS["accuracy"]


def rescored(metric: Metric, prompts: Prompts, outputs: Tensor) -> Tensor:
    """A metric [prompt] of outputs in the form that ``EACH_OUTPUT`` gives for one variant."""
    scored = Scored(Batch(prompts, torch.arange(len(prompts))), outputs.device)
    own = outputs[torch.arange(scored.most) < scored.counts[:, None]]
    return metric.compute(Outputs.of(own[None]), scored)[0]


def headline(prompts: Prompts) -> tuple[list[str], Metric]:
    """The names of the usual metrics for these prompts, and a metric that gives them all from one run."""
    names = ["squared_error"] if prompts.targets.is_floating_point() else ["logprob", "accuracy"]
    parts = [(_FOR_TOKENS | _FOR_NUMBERS)[name].compute for name in names]
    return names, Metric(
        "headline", lambda o, s: torch.stack([part(Outputs.of(o.whole), s) for part in parts], -1)
    )


def measure(run: Callable[[Prompts, Metric], Tensor], prompts: Prompts, metric: MetricLike) -> Tensor:
    """Get [variant, prompt] values of any metric from a function that can run the direct ones."""
    name = metric_name(metric, prompts)
    if callable(metric):
        return run(prompts, Metric(name, _per_prompt(metric)))
    if name not in _AMONG_CHOICES:
        return run(prompts, (_FOR_TOKENS | _FOR_NUMBERS)[name])
    choices = prompts.origin.choices()
    smooth = name == "logit_diff"
    if (tokens := choices.tokens) is not None:

        def logits(outputs: Outputs, scored: Scored) -> Tensor:
            return outputs.whole[:, scored.prompt[:, None], tokens[scored.ids]]

        scores = run(prompts, Metric(name, logits, smooth))
    else:  # whole answers, since first tokens cannot tell "New York" from "New Delhi"
        whole_answer = replace(_FOR_TOKENS["logprob"], name=name, smooth=smooth)
        scores = torch.stack([run(prompts.arrange(version), whole_answer) for version in choices.prompts], -1)
    right = torch.nn.functional.one_hot(choices.correct, scores.shape[-1]).bool()
    margin = scores[:, right] - scores.masked_fill(right, -torch.inf).amax(-1)
    return margin if name == "logit_diff" else (margin > 0).to(margin)


def _per_prompt(function: Callable[[Tensor, Tensor], Tensor | float]) -> Callable[[Outputs, Scored], Tensor]:
    def compute(outputs: Outputs, scored: Scored) -> Tensor:
        counts, whole = scored.counts.tolist(), outputs.whole
        values = [
            torch.as_tensor(function(own, targets)).to(whole).squeeze()
            for variant in whole
            for own, targets in zip(variant.split(counts), scored.targets.split(counts), strict=True)
        ]
        if any(value.ndim for value in values):
            raise ValueError(
                "A metric function gets one prompt's outputs and targets, and returns one number."
            )
        return torch.stack(values).view(len(whole), len(counts))

    return compute
