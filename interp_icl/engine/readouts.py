"""Readouts: from a model's outputs at the scored tokens to the values that the engine keeps."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from interp_icl.engine.batches import Batch
from interp_icl.engine.finite import require_finite
from interp_icl.prompts.core import Prompts

_ALL = slice(None)
_HELD_NUMBERS = 2**25  # one variant's outputs are held whole up to this size


@dataclass(frozen=True)
class Outputs:
    """Outputs [variant, scored token, output], computed for some tokens and some outputs at a time.

    A vocabulary is too large for the processor's cache, so readouts that can work on blocks of it do.
    """

    part: Callable[[slice | Tensor, slice | Tensor], Tensor]
    tokens: int
    size: int
    block: int

    @classmethod
    def of(cls, tensor: Tensor) -> Outputs:
        *_, tokens, size = tensor.shape
        return cls(lambda rows, columns: tensor[..., rows, :][..., columns], tokens, size, size)

    def at(self, tokens: Tensor) -> Outputs:
        """Those of some tokens. Callers that want whole rows share one computation of them, if it fits."""

        def part(rows: slice | Tensor, columns: slice | Tensor) -> Tensor:
            if isinstance(columns, slice) and self.fits:
                return self.whole[:, tokens[rows], columns]
            return self.part(tokens[rows], columns)

        return Outputs(part, len(tokens), self.size, self.size if self.fits else self.block)

    def columns(self, columns: slice | Tensor) -> Tensor:
        return widen(self.part(_ALL, columns))

    def blocks(self) -> Iterator[tuple[int, Tensor]]:
        for start in range(0, self.size, self.block):
            yield start, self.columns(slice(start, start + self.block))

    @cached_property
    def whole(self) -> Tensor:
        return self.columns(_ALL)

    @property
    def fits(self) -> bool:
        """False for a long text under a large vocabulary, whose outputs would take gigabytes."""
        return self.tokens * self.size <= _HELD_NUMBERS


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

    def each(self, values: Tensor, padding: float = 0) -> Tensor:
        """From [variant, scored token, ...] to [variant, prompt, scored position, ...]."""
        spread = values.new_full((len(values), len(self.counts), self.most, *values.shape[2:]), padding)
        spread[:, torch.arange(self.most, device=values.device) < self.counts[:, None]] = values
        return spread


@dataclass(frozen=True)
class Readout:
    """``compute`` gives [variant, prompt, ...].

    Attributes:
        identity: Equal only for readouts that compute the same. A function of the caller's has none.
        is_padded: Whether NaN stands for the numbers that a prompt lacks. It then checks the others itself.
        width: The size of its last axis, if it gives a fixed row of numbers and may share a pass.
    """

    identity: str | None
    compute: Callable[[Outputs, Scored], Tensor]
    needs_intact: bool = False
    is_padded: bool = False
    width: int | None = None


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


def _padded_logprobs(outputs: Outputs, scored: Scored) -> Tensor:
    logprobs = _token_logprobs(outputs, scored)
    require_finite(logprobs, "The metric's values")
    return scored.each(logprobs, torch.nan)


def largest(outputs: Outputs) -> tuple[Tensor, Tensor]:
    """The largest output and its index [variant, scored token]."""
    maxima = [(block.max(-1), start) for start, block in outputs.blocks()]
    best, block = torch.stack([found.values for found, _ in maxima]).max(0, keepdim=True)
    require_finite(best, "The model's outputs")
    return best[0], torch.stack([found.indices + start for found, start in maxima]).gather(0, block)[0]


def _misses(outputs: Outputs, scored: Scored) -> Tensor:
    best, guess = largest(outputs)
    return (guess != scored.targets).to(best)


def _accuracy(outputs: Outputs, scored: Scored) -> Tensor:
    return 1 - scored.total(_misses(outputs, scored)).clamp(max=1)


def _against_intact(outputs: Outputs, scored: Scored, compare: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """``compare`` gets whole distributions, with and without a variant, for as many tokens as fit."""
    assert scored.intact is not None
    if outputs.fits:
        return compare(outputs.whole, scored.intact.whole)
    step = max(1, _HELD_NUMBERS // outputs.size // 2)
    parts = (slice(start, start + step) for start in range(0, outputs.tokens, step))
    return torch.cat(
        [compare(*(widen(o.part(rows, _ALL)) for o in (outputs, scored.intact))) for rows in parts], 1
    )


def _kl(outputs: Outputs, scored: Scored) -> Tensor:
    def divergence(edited: Tensor, intact: Tensor) -> Tensor:
        intact = intact.log_softmax(-1)
        return (intact.exp() * (intact - edited.log_softmax(-1))).sum(-1)

    return scored.total(_against_intact(outputs, scored, divergence))


def _squared_error(outputs: Outputs, scored: Scored) -> Tensor:
    return scored.total((outputs.whole[..., 0] - scored.targets).square()) / scored.counts


def _squared_distance(outputs: Outputs, scored: Scored) -> Tensor:
    squares = _against_intact(outputs, scored, lambda edited, intact: (edited - intact).square().sum(-1))
    return scored.total(squares) / scored.counts


def _change(outputs: Outputs, scored: Scored) -> Tensor:
    return scored.each(
        _against_intact(outputs, scored, lambda edited, intact: (edited - intact).abs_().amax(-1))
    )


def _answer_and_probabilities(outputs: Outputs, scored: Scored) -> Tensor:
    first = outputs.whole[:, scored.counts.cumsum(0) - scored.counts]
    return torch.cat([_accuracy(Outputs.of(outputs.whole), scored)[..., None], first.softmax(-1)], 2)


LOGPROB = Readout("logprob", _logprob)
PROB = Readout("prob", lambda outputs, scored: _logprob(outputs, scored).exp())
ACCURACY = Readout("accuracy", _accuracy)
KL = Readout("kl", _kl, needs_intact=True)
SQUARED_DISTANCE = Readout("squared distance", _squared_distance, needs_intact=True)
SQUARED_ERROR = Readout("squared_error", _squared_error)
# These give [variant, prompt, scored position, ...].
EACH_SQUARED_ERROR = Readout(
    "each squared_error", lambda o, s: s.each((o.whole[..., 0] - s.targets).square())
)
EACH_MISS = Readout("each miss", lambda outputs, scored: scored.each(_misses(outputs, scored)))
EACH_LOGPROB = Readout("each logprob", lambda outputs, scored: scored.each(_token_logprobs(outputs, scored)))
TOKEN_LOGPROB = Readout("token_logprob", _padded_logprobs, is_padded=True)
EACH_OUTPUT = Readout("output", lambda outputs, scored: scored.each(outputs.whole))
EACH_CHANGE = Readout("largest change", _change)

ANSWER_AND_PROBABILITIES = Readout("accuracy and probabilities", _answer_and_probabilities)
"""[variant, prompt, 1 + output]: the accuracy, then the distribution at the first scored position."""
NEXT_TOKEN = Readout("next token", lambda outputs, _: largest(outputs)[1])
"""For prompts with one scored position."""


def together(readouts: Sequence[Readout]) -> Readout:
    """Several from one pass, side by side [variant, prompt, number]."""

    def compute(outputs: Outputs, scored: Scored) -> Tensor:
        shared = Outputs.of(outputs.whole) if outputs.fits else outputs
        return side_by_side([readout.compute(shared, scored) for readout in readouts])

    names = [readout.identity for readout in readouts]
    identity = None if None in names else " and ".join(map(str, names))
    return Readout(identity, compute, any(readout.needs_intact for readout in readouts))


def side_by_side(values: Sequence[Tensor]) -> Tensor:
    """The values of several readouts as one tensor [variant, prompt, number]."""
    return torch.cat([part.reshape(*part.shape[:2], -1) for part in values], 2)


def apart(values: Tensor, readouts: Sequence[Readout]) -> list[Tensor]:
    """The reverse of ``side_by_side``."""
    parts = zip(values.split([readout.width or 1 for readout in readouts], 2), readouts, strict=True)
    return [(part if readout.width else part[..., 0]).contiguous() for part, readout in parts]


def rescored(readout: Readout, prompts: Prompts, outputs: Tensor) -> Tensor:
    """A readout [prompt] of outputs in the form that ``EACH_OUTPUT`` gives for one variant."""
    scored = Scored(Batch(prompts, torch.arange(len(prompts))), outputs.device)
    unpadded = outputs[torch.arange(scored.most) < scored.counts[:, None]]
    return readout.compute(Outputs.of(unpadded[None]), scored)[0]
