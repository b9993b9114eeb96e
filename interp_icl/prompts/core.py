"""The one input type of every analysis."""

from __future__ import annotations

import hashlib
import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from interp_icl.checks import not_negative, one_of, whole_number
from interp_icl.prompts import corruption
from interp_icl.prompts.origin import Item, Origin
from interp_icl.prompts.roles import Role, Side
from interp_icl.prompts.schemes import named_scheme, rule_sees
from interp_icl.prompts.selection import Positions as Positions
from interp_icl.prompts.selection import name_or_mask, selected

MAX_PROMPTS = 100_000
MAX_TOKENS_IN_ALL = 200_000_000
HAND_SET = "A mask set by hand cannot be carried to other prompts. Set it with scheme=."


Output = Literal["token", "class", "number"]


class Numbering(NamedTuple):
    """Which of the ``total`` prompts that an analysis was given each prompt stands for [prompt]."""

    numbers: Tensor
    total: int


@dataclass(frozen=True, eq=False, repr=False)
class Prompts:
    """A batch of right-padded model inputs that know their own structure.

    Attributes:
        inputs: Token ids [prompt, pos], or vectors [prompt, pos, dim].
        roles: The ``Role`` of each token [prompt, pos].
        demos: The demonstration that each token belongs to, or -1 [prompt, pos].
        last: The index of the last token before the answer [prompt].
        scored: Where the model's output is compared with a target [prompt, pos].
        targets: The right output at each scored position [prompt, pos].
        positions: Position ids [prompt, pos].
        mask: True where a token may attend to another [prompt, query pos, key pos], if that is given in full.
        rule, sides: Otherwise a named mask, and each token's ``Side``. With neither, the prompts are causal.
        reach: Set by the engine where a prompt holds several branches. A token is then seen only by those
            before this position [prompt, pos].
        queries: Equal for prompts that ask the same question [prompt]. Held-out splits respect it.
        schemes: The schemes that have been applied, in order.
        settings: How the prompts were made. Results record it.
        numbering: Set inside an analysis, so that an edit's value for each prompt follows that prompt.
    """

    inputs: Tensor
    roles: Tensor
    demos: Tensor
    last: Tensor
    scored: Tensor
    targets: Tensor
    positions: Tensor
    queries: Tensor
    origin: Origin
    mask: Tensor | None = None
    rule: str | None = None
    sides: Tensor | None = None
    reach: Tensor | None = None
    schemes: tuple[Callable[[Prompts], Prompts], ...] = ()
    settings: dict[str, Any] = field(default_factory=dict)
    numbering: Numbering | None = None

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, index: int | slice | Sequence[int] | Tensor) -> Self:
        """Some of the prompts, without padding that none of them needs."""
        ids = torch.arange(len(self))[list(index) if isinstance(index, Sequence) else index].reshape(-1)
        if not len(ids):
            raise ValueError("That selection holds no prompts.")
        width = int((self.roles[ids] != Role.PAD).sum(1).max())
        return replace(
            self,
            inputs=self.inputs[ids, :width],
            roles=self.roles[ids, :width],
            demos=self.demos[ids, :width],
            last=self.last[ids],
            scored=self.scored[ids, :width],
            targets=self.targets[ids, :width],
            positions=self.positions[ids, :width],
            queries=self.queries[ids],
            origin=self.origin.subset(ids.tolist()),
            mask=None if self.mask is None else self.mask[ids, :width, :width],
            sides=None if self.sides is None else self.sides[ids, :width],
            reach=None if self.reach is None else self.reach[ids, :width],
            numbering=self.numbering and self.numbering._replace(numbers=self.numbering.numbers[ids]),
        )

    @property
    def real(self) -> Tensor:
        """True except at padding [prompt, pos]."""
        return self.roles != Role.PAD

    @property
    def lengths(self) -> Tensor:
        """The number of tokens that the model gets [prompt]."""
        return self.real.sum(1)

    @property
    def shots(self) -> Tensor:
        """The number of demonstrations [prompt]."""
        return self.demos.amax(1).long() + 1

    @property
    def output(self) -> Output:
        """What the model is asked for: a token of a vocabulary, a small model's class, or a number."""
        if self.targets.is_floating_point():
            return "number"
        return "class" if self.inputs.is_floating_point() else "token"

    @cached_property
    def most_scored(self) -> int:
        """The most scored positions of any prompt."""
        return int(self.scored.sum(1).max())

    def select(self, positions: Positions) -> Tensor:
        """The tokens that ``positions`` stands for, as a mask [prompt, pos].

        The names are ``all``, ``last``, ``bos``, ``instruction`` or ``text``, ``demonstrations`` with their
        ``template``, ``inputs`` and ``labels``, the ``query`` with its ``query_template``, ``query_input``
        and ``answer``, and any span of free text. ``labels[0]`` is the first demonstration's label,
        ``labels.last`` is the last token of each label, and ``labels+last`` joins two selections.
        ``before_labels`` is the token before each label.
        """
        return selected(self, positions)

    def last_tokens(self) -> Tensor:
        """The last token before each answer [prompt, pos]."""
        return torch.arange(self.roles.shape[1]) == self.last[:, None]

    @property
    def items(self) -> list[Item]:
        """Each prompt's ``(demonstrations, query, answer)``, as ``text_prompts`` takes them."""
        return self.origin.contents(self)

    def numbered(self) -> Self:
        """The same prompts, such that their subsets and controls know which of these each stands for."""
        return (
            self if self.numbering else replace(self, numbering=Numbering(torch.arange(len(self)), len(self)))
        )

    def answering(self, source: Prompts) -> Prompts:
        """The same prompts, scored on the answers of ``source``, and against its foils or other labels."""
        if len(source) != len(self) or source.output != self.output:
            raise ValueError(
                f"The prompts and their reference must pair up, but there are {len(source)} that ask for a "
                f"{source.output} and {len(self)} that ask for a {self.output}."
            )
        return replace(self.origin.answering(self, source), queries=source.queries, settings=self.settings)

    @property
    def scheme(self) -> str:
        """The name of the scheme that these prompts are under."""
        return str(self.settings.get("scheme", "causal"))

    @property
    def is_causal(self) -> bool:
        return self.mask is None and self.rule is None and self.reach is None

    @property
    def first_layer_differs(self) -> bool:
        """Under ``prefix``, layer 0 takes the ``bag`` mask. Nothing else would tie a label to its input."""
        return self.rule == "prefix" and self.mask is None

    def sees(self, prompt: Tensor, asking: Tensor, asked: Tensor, layer: int | None = None) -> Tensor:
        """Whether one position attends to another, for indices that broadcast; by default in any layer."""
        if self.mask is not None:
            return self.mask[prompt, asking, asked]
        if self.reach is not None:
            return (asked <= asking) & (asking < self.reach[prompt, asked])
        return asked <= asking if self.rule is None else rule_sees(self, prompt, asking, asked, layer)

    def visible(self, asking: Tensor | None = None, layer: int | None = None) -> Tensor:
        """The mask in full with padding hidden [prompt, query pos, key pos], or its rows ``asking``."""
        index = torch.arange(self.roles.shape[1])
        rows = index[:, None] if asking is None else asking[..., None]
        return self.sees(torch.arange(len(self))[:, None, None], rows, index, layer) & self.real[:, None]

    def predicting(self) -> Tensor:
        """The token at which each demonstration's label is predicted, in its final copy [prompt, pos]."""
        labels = self.select("labels") & (True if self.sides is None else self.sides != Side.COPY)
        continues = self.demos == self.demos.roll(1, 1)
        first = labels & ~(labels.roll(1, 1) & continues)
        return (first & continues).roll(-1, 1) | (first & ~continues)

    def place_free(self) -> Prompts:
        """The same prompts, with each demonstration's tokens as they would be anywhere among the others."""
        return self.origin.place_free(self)

    def in_order(self) -> Self:
        """These prompts with a causal mask and consecutive positions."""
        return replace(self, mask=None, positions=torch.arange(self.roles.shape[1]).expand_as(self.roles))

    def shuffled(self, seed: int = 0) -> Prompts:
        """The same prompts with every label wrong: moved from another demonstration or, failing that, drawn.

        In a task of two labels that flips them all. ``settings["labels_right"]`` is the share that stayed.
        """
        return self.corrupted(corruption.SHUFFLED, seed)

    def random_labels(self, seed: int = 0) -> Prompts:
        """The same prompts with labels that have nothing to do with the task."""
        return self.corrupted(corruption.RANDOM, seed)

    def aligned_random_labels(self, seed: int = 0) -> Prompts:
        """As ``random_labels``, but every token of a label becomes one random word, so all tokens line up."""
        return self.corrupted(corruption.ALIGNED, seed)

    def drawn_labels(self, seed: int = 0) -> Prompts:
        """The same text prompts with each label drawn evenly from the task's, whatever its input."""
        return self.corrupted(corruption.DRAWN, seed)

    def partly_wrong(self, share: float, seed: int = 0) -> Prompts:
        """The same text prompts with this share of each one's labels wrong. A larger share adds to those."""
        if not_negative("share", share) > 1:
            raise ValueError(f"share must be a number from 0 to 1, not {share!r}.")
        rebuilt = self.origin.partly_wrong(share, whole_number("seed", seed, 0))
        return self._derived(rebuilt, control=f"{share:.0%} {corruption.WRONG}")

    def with_symbols(self, seed: int = 0) -> Prompts:
        """The same text prompts with a symbol for each label and answer, drawn for each set of examples."""
        return self._derived(self.origin.with_symbols(whole_number("seed", seed, 0)), labels="symbols")

    def with_query(self, query: str) -> Prompts:
        """The same demonstrations and answers around this one text as the query."""
        return self._derived(self.origin.with_query(query))

    def reordered(self, order: Sequence[int]) -> Prompts:
        """The same prompts with their demonstrations in this order."""
        if (self.shots != len(order)).any() or sorted(order) != list(range(len(order))):
            raise ValueError(f"{order!r} is not an order of every prompt's demonstrations, counted from 0.")
        return self._derived(self.origin.reordered(list(order)))

    def other_orders(self, count: int, seed: int = 0) -> list[list[int]]:
        """Distinct random orders other than the given one: ``count`` of them, or all that there are."""
        shots = whole_number("The number of demonstrations", int(self.shots.min()), 2)
        rng = random.Random(seed)
        orders = {tuple(range(shots)): None}
        while len(orders) < min(count + 1, math.factorial(shots)):
            orders[tuple(rng.sample(range(shots), shots))] = None
        return [list(order) for order in orders][1:]

    def halves(self, seed: int = 0) -> tuple[Self, Self]:
        """Two sets with no query in common: one to choose heads or layers on, and one to report."""
        first, second = split_queries(self, whole_number("seed", seed, 0))
        return self[first], self[second]

    def zero_shot(self) -> Prompts:
        """The same queries with no demonstrations."""
        return self._derived(self.origin.cut(0, False), control="zero-shot")

    def first(self, shots: int) -> Prompts:
        """The same queries after only the first ``shots`` demonstrations."""
        return self._derived(self.origin.cut(whole_number("shots", shots, 0, int(self.shots.min())), False))

    def asking(self, example: int) -> Prompts:
        """Prompts whose query is the demonstration of this number, after those before it."""
        example = whole_number("example", example, 0, int(self.shots.min()) - 1)
        return self._derived(self.origin.cut(example, True))

    def corrupted(self, kind: str, seed: int) -> Prompts:
        """The control of one of the kinds in ``prompts.corruption``."""
        return self._derived(self.origin.control(kind, whole_number("seed", seed, 0)), control=kind)

    def _derived(self, rebuilt: Prompts, **about: Any) -> Prompts:
        changed = self.arrange(rebuilt)
        settings = self.settings | changed.settings | about
        if not changed.shots.any():
            settings.pop("labels_right", None)
        return replace(changed, settings=settings)

    def token_at(self, positions: str, example: int | None = None) -> Tensor:
        """One token of each prompt, as a mask: ``last``, or the end of an example's input or label."""
        one_of("positions", positions, ("last", "inputs", "labels"))
        index = torch.arange(self.roles.shape[1])
        if positions == "last":
            return index == self.last[:, None]
        span = self.select(positions) & (self.demos == example)
        if not span.any(1).all():
            raise ValueError(f"Not every prompt has a token of the role {positions!r} in example {example}.")
        return index == (span * index).amax(1, keepdim=True)

    def arrange(self, rebuilt: Prompts) -> Prompts:
        """Put prompts that ``origin`` has made anew under the same schemes as these."""
        if self.mask is not None and not self.schemes:
            raise ValueError(HAND_SET)
        for scheme in self.schemes:
            rebuilt = rebuilt.under(scheme)
        return replace(rebuilt, numbering=self.numbering)

    def under(self, scheme: Scheme | None) -> Prompts:
        """Apply a scheme, by name or as a function. None keeps the model's own, which they were made with."""
        if scheme is None:
            return self
        scheme = scheme if callable(scheme) else named_scheme(scheme)
        changed = scheme(self)
        name = getattr(scheme, "__name__", "custom")
        return replace(changed, schemes=(*self.schemes, scheme), settings=changed.settings | {"scheme": name})

    def attending_as(self, other: Prompts) -> Prompts:
        """These prompts under the schemes of ``other``, unless they have some of their own."""
        return self if self.schemes else reduce(Prompts.under, other.schemes, self)

    def token_names(self, index: int = 0) -> list[str]:
        """The tokens of one prompt as text, exactly those that the model gets."""
        return self.origin.token_names(self, index)

    def describe(self) -> dict[str, Any]:
        """The settings, with a digest that tells whether two results used the same prompts."""
        shots = sorted(set(self.shots.tolist()))
        return self.settings | {
            "n": len(self),
            "shots": shots[0] if len(shots) == 1 else shots,
            "digest": digest(self.inputs[self.real], self.lengths, self.targets[self.scored]),
            "asked": hashlib.sha256(b"\0".join(self.origin.pairing(self))).hexdigest()[:16],
        }

    def __repr__(self) -> str:
        shown = min(len(self), 2)
        lines = [f"Prompts: {len(self)}, up to {self.roles.shape[1]} tokens"]
        for index in range(shown):
            tokens, targets = (
                "|".join(repr(name)[1:-1] for name in names)
                for names in (self.token_names(index), self.origin.target_names(self, index))
            )
            lines += [f"[{index}] {tokens}", f"    scored: {targets}"]
        if shown < len(self):
            lines.append(f"... print(prompts[i]) shows any of the other {len(self) - shown}")
        return "\n".join(lines)


Scheme = str | Callable[[Prompts], Prompts]
"""A scheme's name, or a function from prompts to prompts that sets the mask and the positions."""


def require_prompts(name: str, given: Any) -> None:
    """Refuse anything else, and say how to get prompts from a task."""
    if not isinstance(given, Prompts):
        advice = (
            "Draw them with task.prompts(model)."
            if hasattr(given, "prompts")
            else ("Make them with a task's prompts(model), icl.text_prompts or icl.free_text_prompts.")
        )
        raise ValueError(f"{name} must be Prompts, not a {type(given).__name__}. {advice}")


def split_queries(prompts: Prompts, seed: int) -> tuple[Tensor, Tensor]:
    """The numbers of the prompts in each of ``prompts.halves(seed)``."""
    distinct = prompts.queries.unique()
    if len(distinct) < 2:
        raise ValueError("Choosing on some queries and measuring on others takes at least 2 queries.")
    order = torch.randperm(len(distinct), generator=torch.Generator().manual_seed(seed))
    first = torch.isin(prompts.queries, distinct[order[: len(distinct) // 2]])
    return first.nonzero()[:, 0], (~first).nonzero()[:, 0]


def raw_bytes(tensor: Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data


def digest(*tensors: Tensor) -> str:
    """A short fingerprint of some tensors' contents."""
    hashed = hashlib.sha256()
    for tensor in tensors:
        hashed.update(raw_bytes(tensor))
    return hashed.hexdigest()[:16]


def positions_name(positions: Positions) -> str:
    """How a result records positions, so that two masks can be told apart."""
    given = name_or_mask(positions)
    return given if isinstance(given, str) else f"masked ({digest(given)[:8]})"


def equality_ids(keys: Sequence[Any]) -> Tensor:
    """Number the distinct keys in order of appearance."""
    seen: dict[Any, int] = {}
    return torch.tensor([seen.setdefault(key, len(seen)) for key in keys])


def related(*keys: Tensor | None) -> Tensor:
    """Number the groups of prompts that are linked by being equal in any of the keys [prompt]."""
    ids = [key.unique(return_inverse=True)[1].numpy() for key in keys if key is not None]
    count = len(ids[0])
    prompt = np.tile(np.arange(count), len(ids))
    key = np.concatenate([numbers + count * (index + 1) for index, numbers in enumerate(ids)])
    links = coo_array((np.ones(len(key)), (prompt, key)), shape=(count * (len(ids) + 1),) * 2)
    return torch.from_numpy(connected_components(links, directed=False)[1][:count]).long()


def check_context(length: int, limit: int, what: str = "A prompt") -> None:
    """Refuse an input that the model would have to cut."""
    if length > limit:
        raise ValueError(
            f"{what} has {length} tokens, but the model's context holds {limit}. "
            "Nothing is truncated: use fewer shots or shorter text."
        )


def check_size(count: int, length: int) -> None:
    """Refuse prompts that would not fit in memory."""
    if count * length > MAX_TOKENS_IN_ALL:
        raise ValueError(
            f"{count:,} prompts of {length:,} tokens are past the limit of {MAX_TOKENS_IN_ALL:,} tokens."
        )
