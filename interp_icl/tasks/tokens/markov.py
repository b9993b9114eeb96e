"""Markov chains (Edelman et al., 2024), fresh or from a pool (Park et al., 2025)."""

from functools import cached_property
from typing import Annotated, ClassVar

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from interp_icl.learners import counting
from interp_icl.prompts.core import Role
from interp_icl.prompts.sequences import Pattern, Sequences
from interp_icl.settings import Float, Int, NonNegativeInt, settings_class
from interp_icl.tasks import streams
from interp_icl.tasks.tokens.task import Rules, TokenTask, check_numbers, choose, divergence, uniform

_SQUARINGS = 16


@settings_class
class MarkovChains(TokenTask):
    """Each sequence follows a transition matrix of its own, from that chain's stationary distribution.

    An example is one token before the query, so ``shots`` is also the number of transitions that are shown.

    Attributes:
        states: The states are the tokens 0, 1, ...
        concentration: Each row of a matrix is drawn from a Dirichlet distribution with this parameter.
        pool, pool_seed: Train on only this many chains. Prompts draw new ones, unless ``seen``.
    """

    kind: ClassVar[str] = "markov"
    states: Annotated[Int, Field(ge=2, le=1000)] = 3
    concentration: Annotated[Float, Field(ge=0.01)] = 1.0
    pool: NonNegativeInt = 0
    pool_seed: NonNegativeInt = 0

    def __post_init__(self) -> None:
        check_numbers(self.pool * self.states**2)

    @property
    def token_count(self) -> int:
        return self.states

    @property
    def numbers_per_token(self) -> int:
        return self.states * (1 + self.pool)

    @property
    def pattern(self) -> Pattern:
        return Pattern((Role.LABEL,), 1, range(self.states))

    @cached_property
    def pool_transitions(self) -> np.ndarray:
        """The chains of the pool [chain, state, next state]."""
        return self._transitions(streams.generator("fixed", 0, self.pool_seed), self.pool)

    def _transitions(self, rng: np.random.Generator, n: int) -> np.ndarray:
        check_numbers(n * self.states**2)
        return rng.dirichlet(np.full(self.states, self.concentration), (n, self.states))

    def draw(self, rng: np.random.Generator, n: int, length: int, as_in_training: bool) -> Sequences:
        parameters = {}
        if self.pool and as_in_training:
            parameters["task"] = rng.integers(self.pool, size=n)
            transitions = self.pool_transitions[parameters["task"]]
        else:
            transitions = self._transitions(rng, n)
        cumulative, prompt = transitions.cumsum(2), np.arange(n)
        tokens = [choose(rng, _stationary(transitions).cumsum(1))]
        for _ in range(length - 1):
            tokens.append(choose(rng, cumulative[prompt, tokens[-1]]))
        parameters["transitions"] = transitions
        tensors = {name: torch.from_numpy(values) for name, values in parameters.items()}
        return Sequences(torch.from_numpy(np.stack(tokens, 1)), tensors)

    def rules(self, sequences: Sequences, places: Tensor) -> Rules:
        tokens = sequences.tokens
        unigram = counting.unigram(tokens, self.states)[:, places]
        bigram = counting.bigram(tokens, self.states, self.concentration)[:, places]
        rules = {"uniform": uniform(unigram), "unigram": unigram, "bigram": bigram}
        return rules | self._retrieving(tokens, places) if self.pool else rules

    def _retrieving(self, tokens: Tensor, places: Tensor) -> Rules:
        """The posterior over the pool, from how common the tokens are, or from their transitions."""
        transitions = torch.from_numpy(self.pool_transitions).permute(1, 2, 0)
        stationary = torch.from_numpy(_stationary(self.pool_transitions)).T
        steps = torch.cat([stationary[tokens[:, :1]], transitions[tokens[:, :-1], tokens[:, 1:]]], 1)
        likelihoods = {"unigram retrieval": stationary[tokens], "bigram retrieval": steps}
        rows = transitions[tokens[:, places]]
        return {
            name: (rows @ counting.posterior(of_tokens)[:, places, :, None])[..., 0]
            for name, of_tokens in likelihoods.items()
        }

    def errors(self, logprobs: Tensor, sequences: Sequences, places: Tensor) -> Tensor:
        prompt = torch.arange(len(logprobs))[:, None]
        return divergence(sequences.parameters["transitions"][prompt, sequences.tokens[:, places]], logprobs)


def _stationary(transitions: np.ndarray) -> np.ndarray:
    """[chain, state]. A chain that may also stay where it is has the same one, and no period."""
    lazy = (transitions + np.eye(transitions.shape[1])) / 2
    return np.linalg.matrix_power(lazy, 2**_SQUARINGS).mean(1)
