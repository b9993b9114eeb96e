"""Draw the demonstrations and the query of each prompt from pairs."""

import random
from collections import Counter, defaultdict
from collections.abc import Collection
from itertools import chain, islice

from interp_icl.prompts.cells import Pair, comparable
from interp_icl.prompts.origin import Item


def _comparable_pair(pair: Pair) -> Pair:
    return comparable(pair[0]), comparable(pair[1])


def _gives_away(demonstration: Pair, query: Pair) -> bool:
    shown = _comparable_pair(demonstration)
    asked = _comparable_pair(query)
    return shown[0] == asked[0] or shown == asked[::-1]


class Pool:
    """The pairs that demonstrations come from.

    If ``balanced``, they come in rounds of one for each label, so the first few are as even as they can be.
    """

    def __init__(self, pairs: list[Pair], balanced: bool = False) -> None:
        self.pairs = pairs
        self.balanced = balanced
        self._same_pair = Counter(map(_comparable_pair, pairs))
        self._same_input = Counter(text for text, _ in self._same_pair.elements())
        self._by_label: dict[str, list[Pair]] = defaultdict(list)
        for pair in pairs if balanced else ():
            self._by_label[pair[1]].append(pair)

    def draw(self, shots: int, rng: random.Random, query: Pair | None = None) -> tuple[Pair, ...]:
        """Demonstrations, none of which gives the query away."""
        if not self.balanced:
            return tuple(self._sample(self.pairs, shots, rng, query, ""))
        labels = list(self._by_label)
        rounds = (rng.sample(labels, len(labels)) for _ in range(shots))
        order = list(islice(chain.from_iterable(rounds), shots))
        drawn = {
            label: self._sample(self._by_label[label], count, rng, query, f" with the label {label!r}")
            for label, count in Counter(order).items()
        }
        return tuple(drawn[label].pop() for label in order)

    def _sample(
        self, pairs: list[Pair], count: int, rng: random.Random, query: Pair | None, kind: str
    ) -> list[Pair]:
        spare = 0
        if query is not None:
            asked = _comparable_pair(query)
            spare = self._same_input[asked[0]] + max(1, self._same_pair[asked[::-1]])
        drawn = rng.sample(pairs, min(len(pairs), count + spare))
        usable = [pair for pair in drawn if query is None or not _gives_away(pair, query)]
        if len(usable) < count:
            unless = "" if query is None else f" without giving away the query {query[0]!r}"
            raise ValueError(
                f"Too few pairs: only {len(usable)}{kind} can be shown{unless}, and {count} shots{kind} "
                "were asked for."
            )
        return usable[:count]


def draw_items(pairs: list[Pair], pool: Pool, n: int, shots: int, rng: random.Random) -> list[Item]:
    """Prompts with demonstrations of their own. Every pair is asked once before any is asked again."""
    items: list[Item] = []
    while len(items) < n:
        for query in rng.sample(pairs, len(pairs))[: n - len(items)]:
            items.append(Item(pool.draw(shots, rng, query), *query))
    return items


def draw_sets(
    pairs: list[Pair], pool: Pool, sets: int, shots: int, rng: random.Random
) -> tuple[list[tuple[Pair, ...]], list[Pair]]:
    """Sets of demonstrations, and in a random order all queries that none of them gives away."""
    order = rng.sample(pairs, len(pairs))
    drawn = [tuple(order[:shots])] if pool.pairs is pairs and not pool.balanced else []
    drawn += [pool.draw(shots, rng) for _ in range(sets - len(drawn))]
    queries = _unspoilt(order, {_comparable_pair(pair) for shown in drawn for pair in shown})
    if not queries:
        raise ValueError("Too few pairs: every remaining query is given away by a demonstration.")
    return drawn, queries


def _unspoilt(queries: list[Pair], shown: Collection[Pair]) -> list[Pair]:
    inputs = {text for text, _ in shown}
    asked = map(_comparable_pair, queries)
    return [
        query
        for query, pair in zip(queries, asked, strict=True)
        if pair[0] not in inputs and pair[::-1] not in shown
    ]
