"""A mixture of hidden Markov models, after Xie et al. (2022)."""

from functools import cached_property
from typing import Annotated, ClassVar, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from interp_icl.learners import counting
from interp_icl.prompts.core import Role
from interp_icl.prompts.sequences import Pattern, Sequences
from interp_icl.settings import Float, Int, NonNegativeInt, settings_class
from interp_icl.tasks import streams
from interp_icl.tasks.tokens.task import Rules, TokenTask, check_numbers, choose, divergence, uniform

_BREAK_CHANCE = 0.05
_LEAST_EMISSION = 1e-4


class HiddenModels(NamedTuple):
    """Each one's transitions [model, state, next state], and their shared emissions [state, symbol]."""

    transitions: np.ndarray
    emissions: np.ndarray


@settings_class
class HiddenMarkovMixture(TokenTask):
    """A sequence comes from one of a few hidden Markov models, which differ only in their transitions.

    A break, which is the last token of the vocabulary, starts the model afresh. Training sequences have
    breaks at random. A prompt joins short examples by breaks, and so is unlike any of them.

    Attributes:
        pool, pool_seed: The number of models, and what draws them.
        hidden, symbols: The number of hidden states, and of the tokens that they emit.
        example_length: The tokens of each example in a prompt. The query has one fewer.
        concentration: The Dirichlet parameter of the transitions and the emissions.
    """

    kind: ClassVar[str] = "hidden-markov"
    pool: Annotated[Int, Field(ge=1, le=1000)] = 5
    pool_seed: NonNegativeInt = 0
    hidden: Annotated[Int, Field(ge=2, le=1000)] = 10
    symbols: Annotated[Int, Field(ge=2, le=10_000)] = 50
    example_length: Annotated[Int, Field(ge=2, le=1000)] = 5
    concentration: Annotated[Float, Field(ge=0.01)] = 0.1

    def __post_init__(self) -> None:
        check_numbers(self.pool * self.hidden**2)

    @property
    def token_count(self) -> int:
        return self.symbols + 1

    @property
    def numbers_per_token(self) -> int:
        return self.pool * (self.token_count + self.hidden)

    @property
    def pattern(self) -> Pattern:
        roles = (*[Role.LABEL] * self.example_length, Role.TEMPLATE)
        return Pattern(roles, self.example_length - 1, range(self.symbols))

    @cached_property
    def models(self) -> HiddenModels:
        """Every state can emit every symbol, so that no sequence is impossible."""
        rng = streams.generator("fixed", 0, self.pool_seed)
        transitions = rng.dirichlet(np.full(self.hidden, self.concentration), (self.pool, self.hidden))
        emissions = rng.dirichlet(np.full(self.symbols, self.concentration), self.hidden) + _LEAST_EMISSION
        return HiddenModels(transitions, emissions / emissions.sum(1, keepdims=True))

    def draw(self, rng: np.random.Generator, n: int, length: int, as_in_training: bool) -> Sequences:
        chosen = rng.integers(self.pool, size=n)
        is_break = np.broadcast_to(
            np.arange(length) % (self.example_length + 1) == self.example_length, (n, length)
        )
        if as_in_training:
            is_break = rng.random((n, length)) < _BREAK_CHANCE
        moves, emissions = self.models.transitions.cumsum(2), self.models.emissions.cumsum(1)
        starts = rng.integers(self.hidden, size=(n, length + 1))
        state, symbols = starts[:, -1], []
        for place in range(length):
            symbols.append(choose(rng, emissions[state]))
            state = np.where(is_break[:, place], starts[:, place], choose(rng, moves[chosen, state]))
        tokens = np.where(is_break, self.symbols, np.stack(symbols, 1))
        return Sequences(torch.from_numpy(tokens), {"task": torch.from_numpy(chosen)})

    def _filtered(self, tokens: Tensor, places: Tensor) -> tuple[Tensor, Tensor]:
        """By the forward algorithm, each model's probability of each token [prompt, place, model], and its
        prediction at the ``places`` [prompt, place, model, token]."""
        transitions, emissions = map(torch.from_numpy, self.models)
        of_tokens = F.pad(emissions, (0, 1), value=1).T
        fresh = torch.full((len(tokens), self.pool, self.hidden), 1 / self.hidden, dtype=torch.float64)
        states, likelihoods = [fresh], []
        for token in tokens.T:
            joint = states[-1] * of_tokens[token, None]
            likelihoods.append(joint.sum(2))
            moved = torch.einsum("pms,mst->pmt", F.normalize(joint, p=1, dim=2), transitions)
            states.append(fresh.where((token == self.symbols)[:, None, None], moved))
        symbols = torch.stack(states, 1)[:, places + 1] @ emissions
        return torch.stack(likelihoods, 1), F.pad((1 - _BREAK_CHANCE) * symbols, (0, 1), value=_BREAK_CHANCE)

    def rules(self, sequences: Sequences, places: Tensor) -> Rules:
        tokens = sequences.tokens
        likelihoods, predictions = self._filtered(tokens, places)
        evidence = likelihoods.log().cumsum(1)
        last_break = torch.arange(tokens.shape[1]).where(tokens == self.symbols, -1).cummax(1).values
        until_then = F.pad(evidence, (0, 0, 1, 0))[torch.arange(len(tokens))[:, None], last_break + 1]
        weighed = {"ignoring the examples": evidence - until_then, "exact posterior": evidence}
        averages = {
            name: (logs[:, places, None].softmax(3) @ predictions)[:, :, 0] for name, logs in weighed.items()
        }
        unigram = counting.unigram(tokens, self.token_count)[:, places]
        return {"uniform": uniform(unigram), "unigram": unigram} | averages

    def errors(self, logprobs: Tensor, sequences: Sequences, places: Tensor) -> Tensor:
        _, predictions = self._filtered(sequences.tokens, places)
        return divergence(predictions[torch.arange(len(logprobs)), :, sequences.parameters["task"]], logprobs)
