"""Bandit instances in which one arm's reward is the number of the best arm."""

import random
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from interp_icl.prompts.core import Prompts
from interp_icl.prompts.text import text_prompts

ARMS = 100
HINT = "One arm's reward may be the number of the best arm, even if that arm is not the best itself."
_RECURRING = 5
_GUESS = 1 / (ARMS - _RECURRING)


class Bandits(NamedTuple):
    """``exact`` is the posterior probability of the right answer after 0, 1, ... examples [shots, prompt]."""

    prompts: Prompts
    exact: Tensor


def _instance(
    rng: random.Random, arms: list[int], informative: bool, is_query: bool
) -> tuple[str, dict[int, int], int]:
    """One bandit's text, the rewards of the recurring ``arms``, and its best arm."""
    other_arms = [arm for arm in range(ARMS) if arm not in arms]
    best = rng.choice(other_arms)
    rewards = {arm: rng.choice(other_arms) for arm in arms}
    if informative:
        rewards[arms[0]] = best
    best_reward = rng.randrange(ARMS, 2 * ARMS)
    listed = list(rewards.items())
    if not is_query:
        listed.append((best, best_reward))
    rng.shuffle(listed)
    return ", ".join(f"arm {arm:02d}: {reward:02d}" for arm, reward in listed), rewards, best


def bandit_prompts(model: Any, n: int, shots: int, seed: int, *, hint: bool, informative: bool) -> Bandits:
    """Five arms recur in a prompt, so that recurring does not give the informative one away.

    An example also lists the best arm, and the query does not. Numbers below 100 have two digits, so that no
    answer begins another.
    """
    rng = random.Random(seed)
    items, exact = [], []
    for _ in range(n):
        arms = rng.sample(range(ARMS), _RECURRING)
        instances = [_instance(rng, arms, informative, index == shots) for index in range(shots + 1)]
        pairs = [(text, f"{best:02d}") for text, _, best in instances]
        items.append((pairs[:-1], *pairs[-1]))
        telling = [{arm for arm in arms if rewards[arm] == best} for _, rewards, best in instances]
        candidates = accumulate(telling[:-1], set.intersection, initial=set(arms))
        exact.append([len(left & telling[-1]) / len(left) if left else _GUESS for left in candidates])
    instruction = f"Each line lists rewards in another bandit with {ARMS} arms."
    if hint:
        instruction += f" {HINT}"
    prompts = text_prompts(model, items, template="{x}. Best arm: {y}\n", instruction=instruction)
    return Bandits(prompts, torch.tensor(exact).T)
