"""Bandit instances in which one arm's reward is the number of the best arm."""

import random
from typing import Any, NamedTuple

import torch
from torch import Tensor

from interp_icl.prompts.core import Prompts
from interp_icl.prompts.text import text_prompts

ARMS = 100
HINT = "One arm's reward may be the number of the best arm, even if that arm is not the best itself."
_RECURRING = 5


class Bandits(NamedTuple):
    """``exact`` is the posterior probability of the right answer after 0, 1, ... examples [shots, prompt]."""

    prompts: Prompts
    exact: Tensor


def bandit_prompts(model: Any, n: int, shots: int, seed: int, *, hint: bool, informative: bool) -> Bandits:
    """Five arms recur in a prompt, so that recurring does not give the informative one away.

    An example also lists the best arm, and the query does not. Numbers below 100 have two digits, so that no
    answer begins another.
    """
    rng, items, exact = random.Random(seed), [], []
    for _ in range(n):
        arms, pairs, chances = rng.sample(range(ARMS), _RECURRING), [], []
        candidates = set(arms)
        for index in range(shots + 1):
            best = rng.choice([arm for arm in range(ARMS) if arm not in arms])
            rewards = {arm: rng.choice([own for own in range(ARMS) if own not in arms]) for arm in arms}
            rewards |= {arms[0]: best} if informative else {}
            listed = [*rewards.items(), (best, rng.randrange(ARMS, 2 * ARMS))][: _RECURRING + (index < shots)]
            rng.shuffle(listed)
            pairs.append((", ".join(f"arm {a:02d}: {reward:02d}" for a, reward in listed), f"{best:02d}"))
            chances.append((set(candidates), rewards, best))
            candidates &= {arm for arm in arms if rewards[arm] == best}
        items.append((pairs[:-1], *pairs[-1]))
        exact.append(
            [
                sum(rewards[arm] == best for arm in left) / len(left) if left else 1 / (ARMS - _RECURRING)
                for left, *_ in chances
            ]
        )
    instruction = f"Each line lists rewards in another bandit with {ARMS} arms. {HINT * hint}".strip()
    prompts = text_prompts(model, items, template="{x}. Best arm: {y}\n", instruction=instruction)
    return Bandits(prompts, torch.tensor(exact).T)
