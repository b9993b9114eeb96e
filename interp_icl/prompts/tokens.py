"""Prompts of token ids: from laid-out text, from raw tokens, and as continuations of other prompts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from interp_icl.checks import whole_number
from interp_icl.prompts.choices import Alternatives, Rivalry, spellings
from interp_icl.prompts.core import (
    MAX_PROMPTS,
    Prompts,
    Role,
    check_context,
    check_size,
    equality_ids,
)
from interp_icl.prompts.origin import Item, Origin
from interp_icl.prompts.schemes import causal
from interp_icl.prompts.templates import Piece

_ANY_LENGTH = 2**31  # the engine checks a length against the model
_REPEATED = 25

# A token that spans several pieces takes the role that comes latest here.
_PRIORITY = np.zeros(len(Role), dtype=np.int64)
_PRIORITY[[Role.INPUT, Role.LABEL, Role.QUERY_INPUT, Role.ANSWER]] = 1, 2, 3, 4


class Tokens(NamedTuple):
    """A whole sequence, targets included. Every ``ANSWER`` token is a target."""

    ids: np.ndarray
    roles: np.ndarray
    demos: np.ndarray


def tokenizer_of(model: Any) -> Any:
    """The model's tokenizer, which must report where each token lies in the text."""
    if not hasattr(model, "cfg"):
        raise ValueError(f"Expected a TransformerBridge, not {type(model).__name__}. Use icl.load_model.")
    if not getattr(model.tokenizer, "is_fast", False):
        raise ValueError("Text prompts need a language model with a fast tokenizer, and this model has none.")
    return model.tokenizer


def bos_id(tokenizer: Any) -> int | None:
    """The model's own beginning-of-sequence token. TransformerLens puts the end token for a missing one."""
    borrowed = tokenizer.bos_token == tokenizer.eos_token and tokenizer.init_kwargs.get("bos_token") is None
    return None if borrowed else tokenizer.bos_token_id


def tokenize(tokenizer: Any, layouts: Sequence[Sequence[Piece]], bos: bool) -> list[Tokens]:
    """Tokenize each layout as one string, and give every token the role of the piece it lies in."""
    sequences = []
    for start in range(0, len(layouts), 1024):
        chunk = layouts[start : start + 1024]
        texts = ["".join(piece.text for piece in pieces) for pieces in chunk]
        encoded = tokenizer(texts, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        for pieces, ids, offsets in zip(chunk, encoded["input_ids"], encoded["offset_mapping"], strict=True):
            sequences.append(_with_bos(_label(pieces, ids, offsets), bos_id(tokenizer), bos))
    return sequences


def _label(pieces: Sequence[Piece], ids: list[int], offsets: list[tuple[int, int]]) -> Tokens:
    pieces = [piece for piece in pieces if piece.text]
    roles = np.array([piece.role for piece in pieces])
    ends = np.cumsum([len(piece.text) for piece in pieces])
    start, end = np.array(offsets).reshape(-1, 2).T
    # Some tokenizers trim whitespace from offsets, which leaves a lone space with an empty span.
    first = np.searchsorted(ends, np.minimum(start, end - 1), side="right")
    final = np.searchsorted(ends, end - 1, side="right")
    owner = first
    for step in range(1, int((final - first).max(initial=0)) + 1):
        other = np.minimum(first + step, final)
        fused = (roles[owner] == Role.QUERY_INPUT) & (roles[other] == Role.ANSWER)
        if fused.any():
            raise ValueError(
                f"The query {pieces[owner[fused][0]].text!r} and its answer merge into one token. "
                "Put a space or another separator between {x} and {y} in the template."
            )
        owner = np.where(_PRIORITY[roles[other]] > _PRIORITY[roles[owner]], other, owner)
    return Tokens(np.array(ids), roles[owner], np.array([piece.demo for piece in pieces])[owner])


def _with_bos(tokens: Tokens, start: int | None, bos: bool) -> Tokens:
    if start is None:
        return tokens
    if len(tokens.ids) and tokens.ids[0] == start:
        tokens = Tokens(*(array[1:] for array in tokens))
    elif not bos:
        return tokens
    return Tokens(*(np.append(a, b) for a, b in zip((start, Role.BOS, -1), tokens, strict=True)))


def stack(
    sequences: Sequence[Tokens], queries: Sequence[Any], origin: Origin, n_ctx: int, settings: dict[str, Any]
) -> Prompts:
    """Pad sequences into ``Prompts``. A sequence's final token is a target and never an input."""
    width = max(len(tokens.ids) for tokens in sequences) - 1
    check_context(width, n_ctx)
    check_size(len(sequences), width)
    shape = (len(sequences), width)
    inputs, targets = np.zeros(shape, np.int64), np.zeros(shape, np.int64)
    roles, demos, scored = np.zeros(shape, np.int8), np.full(shape, -1, np.int32), np.zeros(shape, bool)
    for row, tokens in enumerate(sequences):
        is_target = tokens.roles == Role.ANSWER
        if not is_target.any() or is_target[0]:
            raise ValueError(f"Prompt {row} needs at least one token to score, and one token before it.")
        length = len(tokens.ids) - 1
        inputs[row, :length], roles[row, :length], demos[row, :length] = (array[:-1] for array in tokens)
        targets[row, :length], scored[row, :length] = tokens.ids[1:], is_target[1:]
    return Prompts(
        inputs=torch.from_numpy(inputs),
        roles=torch.from_numpy(roles),
        demos=torch.from_numpy(demos),
        last=torch.from_numpy(scored.argmax(1)),
        scored=torch.from_numpy(scored),
        targets=torch.from_numpy(targets),
        positions=torch.arange(width).expand(shape),
        queries=equality_ids(queries),
        origin=origin,
        settings=settings,
    )


@dataclass(frozen=True)
class TokenOrigin(Origin):
    """The origin of prompts that have tokens but no demonstrations."""

    tokenizer: Any

    def subset(self, index: list[int]) -> Origin:
        return self

    def check(self, model: Any, prompts: Prompts) -> None:
        """Refuse a model to which the token ids mean something else."""
        ids = torch.cat([prompts.inputs.flatten(), prompts.targets[prompts.scored]]).unique().tolist()
        ours, theirs = self.tokenizer, model.tokenizer
        if getattr(model.original_model, "reader", None) is not None:
            raise ValueError("These prompts hold tokens, and this model reads vectors.")
        foreign = ours is not theirs and (
            None in (ours, theirs) or ours.convert_ids_to_tokens(ids) != theirs.convert_ids_to_tokens(ids)
        )
        if foreign:
            raise ValueError("These prompts were made for a model with another vocabulary.")
        if ids[-1] >= model.cfg.d_vocab:
            raise ValueError(
                f"The token {self.output_names(torch.tensor(ids[-1:]))[0]!r} has the id {ids[-1]}, past the "
                f"model's vocabulary of {model.cfg.d_vocab}. Its tokenizer has another vocabulary."
            )

    def output_names(self, ids: torch.Tensor) -> list[str]:
        if self.tokenizer is None:
            return super().output_names(ids)
        return [self.tokenizer.decode([token]) for token in ids.tolist()]

    def token_names(self, prompts: Prompts, index: int) -> list[str]:
        return self.output_names(prompts.inputs[index][prompts.roles[index] != Role.PAD])

    def selected_names(self, prompts: Prompts, selected: torch.Tensor) -> list[str]:
        distinct, places = prompts.inputs[selected].unique(return_inverse=True)
        names = self.output_names(distinct)
        return [names[place] for place in places.tolist()]

    def target_names(self, prompts: Prompts, index: int) -> list[str]:
        return self.output_names(prompts.targets[index][prompts.scored[index]])

    def contents(self, prompts: Prompts) -> list[Item]:
        contexts = (tokens[: last + 1] for tokens, last in zip(prompts.inputs, prompts.last, strict=True))
        answers = spellings(prompts)
        return [Item((), context.tolist(), answer) for context, answer in zip(contexts, answers, strict=True)]

    def repeating(self, model: Any, like: Prompts, seed: int) -> tuple[Prompts, torch.Tensor]:
        length = min(_REPEATED, (model.cfg.n_ctx - 1) // 2)
        prompts = repeated_prompts(model, len(like), length, seed)
        return prompts, prompts.scored

    def copied(self, prompts: Prompts) -> torch.Tensor:
        """Those that follow an earlier occurrence of the token."""
        before = prompts.inputs.masked_fill(prompts.roles == Role.BOS, -1).roll(1, 1)
        before[:, 0] = -1
        return (prompts.inputs[:, :, None] == before[:, None]).tril()

    def questions(self, prompts: Prompts) -> list[bytes]:
        return [
            tokens[real].numpy().tobytes() for tokens, real in zip(prompts.inputs, prompts.real, strict=True)
        ]

    def answering(self, prompts: Prompts, source: Prompts) -> Prompts:
        for index in range(len(prompts)):
            endings = [
                self.output_names(side.inputs[index, side.last[index]][None])[0] for side in (prompts, source)
            ]
            if endings[0].endswith(" ") != endings[1].endswith(" "):
                raise ValueError(
                    f"The two versions of prompt {index} end in {endings[0]!r} and {endings[1]!r}, so one "
                    "answer cannot follow both: only one of them has the space before it."
                )
        origin = _Reanswered(self.tokenizer, causal(prompts), causal(source))
        return prompts.arrange(replace(origin.with_answers_of(origin.source), origin=origin))


@dataclass(frozen=True)
class _Continued(TokenOrigin):
    """The origin of prompts that start as those of ``context`` do, and go on otherwise."""

    context: Prompts

    @property
    def span_names(self) -> list[str]:
        return self.context.origin.span_names

    def span(self, name: str, width: int) -> torch.Tensor:
        return self.context.origin.span(name, width)

    def subset(self, index: list[int]) -> Origin:
        return replace(self, context=self.context[index])

    def identity(self) -> Any:
        return self.context.origin.identity()

    def followed_by(self, answers: Sequence[Sequence[int]]) -> Prompts:
        """Each prompt up to its last token, and then these tokens as its answer."""
        context, sequences = self.context, []
        for index, answer in enumerate(answers):
            start = slice(int(context.last[index]) + 1)
            ids = np.append(context.inputs[index, start].numpy(), answer)
            roles = np.append(context.roles[index, start].numpy(), [Role.ANSWER] * len(answer))
            demos = np.append(context.demos[index, start].numpy(), [-1] * len(answer))
            sequences.append(Tokens(ids, roles, demos))
        origin = _Continued(self.tokenizer, context)
        return stack(sequences, context.queries.tolist(), origin, _ANY_LENGTH, context.settings)


@dataclass(frozen=True)
class _Reanswered(_Continued):
    """The origin of prompts whose answers, right and wrong, are those of ``source``."""

    source: Prompts

    @property
    def has_few_answers(self) -> bool:
        return self.source.origin.has_few_answers

    @property
    def has_rivals(self) -> bool:
        return self.source.origin.has_rivals

    def subset(self, index: list[int]) -> Origin:
        return replace(self, context=self.context[index], source=self.source[index])

    def identity(self) -> Any:
        return super().identity(), self.source.origin.identity()

    def contents(self, prompts: Prompts) -> list[Item]:
        pairs = zip(self.context.items, self.source.items, strict=True)
        return [item._replace(answer=answered.answer) for item, answered in pairs]

    def pairing(self, prompts: Prompts) -> list[bytes]:
        return self.source.origin.pairing(self.source)

    def mixed_tasks(self) -> tuple[torch.Tensor, list[str]] | None:
        return self.source.origin.mixed_tasks()

    def with_answers_of(self, version: Prompts) -> Prompts:
        answers = spellings(version)
        if answers == spellings(self.context):
            return self.context
        if any((side.lengths - side.last != side.scored.sum(1)).any() for side in (self.context, version)):
            raise ValueError("Prompts with text between or after their targets must have the same targets.")
        return self.followed_by(answers)

    def choices(self) -> Rivalry:
        choices = self.source.origin.choices()
        if (versions := choices.versions) is None:
            return choices
        return replace(choices, versions=lambda: [self.with_answers_of(version) for version in versions()])

    def alternatives(self) -> Alternatives | None:
        if (alternatives := self.source.origin.alternatives()) is None:
            return None
        return alternatives._replace(versions=[self.with_answers_of(each) for each in alternatives.versions])


def marked(sequences: list[Tokens], origin: Origin, n_ctx: int) -> Prompts:
    """Prompts from text with targets. The query is everything from the token before the first target."""
    for tokens in sequences:
        if (first := int((tokens.roles == Role.ANSWER).argmax())) > 0:
            later = tokens.roles[first - 1 :]
            later[later == Role.TEXT] = Role.QUERY_INPUT
    keys = [tokens.ids.tobytes() for tokens in sequences]
    return stack(sequences, keys, origin, n_ctx, {})


def token_prompts(model: Any, tokens: Sequence[Any], targets: Sequence[Any]) -> Prompts:
    """Prompts from token ids, used as given: no BOS is added.

    Args:
        tokens: A sequence of ids for each prompt. Lengths may differ.
        targets: For each token, whether it is to be predicted from those before it.
    """
    whole_number("The number of prompts", len(tokens), 1, MAX_PROMPTS)
    if len(tokens) != len(targets):
        raise ValueError(f"There are {len(tokens)} token sequences but {len(targets)} target masks.")
    sequences = []
    for index, pair in enumerate(zip(tokens, targets, strict=True)):
        ids, is_target = (torch.as_tensor(part).cpu().numpy() for part in pair)
        if ids.ndim != 1 or ids.shape != is_target.shape or ids.dtype.kind != "i" or is_target.dtype != bool:
            raise ValueError(f"Prompt {index} needs integer tokens and boolean targets of the same length.")
        if ids.min() < 0 or ids.max() >= model.cfg.d_vocab:
            raise ValueError(f"Prompt {index} has token ids outside 0..{model.cfg.d_vocab - 1}.")
        sequences.append(Tokens(ids, np.where(is_target, Role.ANSWER, Role.TEXT), np.full(len(ids), -1)))
    return marked(sequences, TokenOrigin(model.tokenizer), model.cfg.n_ctx)


def repeated_prompts(model: Any, n: int = 16, length: int = _REPEATED, seed: int = 0) -> Prompts:
    """BOS, then ``length`` random tokens twice over. The repeat is scored, from its second token.

    The tokens are distinct if the vocabulary has that many.
    """
    tokenizer, rng = model.tokenizer, np.random.default_rng(whole_number("seed", seed, 0))
    special = [] if tokenizer is None else tokenizer.all_special_ids
    ordinary = np.setdiff1d(np.arange(model.cfg.d_vocab if tokenizer is None else len(tokenizer)), special)
    length = whole_number("length", length, 2, model.cfg.n_ctx // 2)
    bos = None if tokenizer is None else bos_id(tokenizer)
    sequences = []
    for _ in range(whole_number("n", n, 1, MAX_PROMPTS)):
        drawn = rng.choice(ordinary, length, replace=length > len(ordinary))
        ids = np.concatenate([[ordinary[0] if bos is None else bos], drawn, drawn])
        roles = np.array([Role.BOS, *[Role.TEXT] * (length + 1), *[Role.ANSWER] * (length - 1)])
        sequences.append(Tokens(ids, roles, np.full(len(ids), -1)))
    prompts = marked(sequences, TokenOrigin(tokenizer), model.cfg.n_ctx)
    return replace(prompts, settings={"task": "repeated random tokens", "seed": seed})


def continued(prompts: Prompts, new: torch.Tensor) -> Prompts:
    """The prompts with ``new`` tokens [prompt, token] as their answer so far, scored at the end only."""
    if not isinstance(prompts.origin, TokenOrigin):
        raise ValueError("Generation is for prompts of text or tokens.")
    origin = _Continued(prompts.origin.tokenizer, causal(prompts))
    longer = prompts.arrange(origin.followed_by([[*tokens, 0] for tokens in new.tolist()]))
    return replace(longer, scored=torch.arange(longer.roles.shape[1]) == longer.lengths[:, None] - 1)


def continued_as(donors: Prompts, prompts: Prompts) -> Prompts:
    """The donors, going on from their last token with the answer tokens that the prompts are fed.

    Prompts with text between their targets have no one answer, so then the donors stay as they are.
    """
    fed, donors_fed = (side.roles == Role.ANSWER for side in (prompts, donors))
    has_text_after = any(
        (side.lengths - side.last - 1 != (side.roles == Role.ANSWER).sum(1)).any()
        for side in (prompts, donors)
    )
    is_alike = torch.equal(fed.sum(1), donors_fed.sum(1)) and torch.equal(
        prompts.inputs[fed], donors.inputs[donors_fed]
    )
    if has_text_after or is_alike or not isinstance(donors.origin, TokenOrigin):
        return donors
    answers = [[*tokens.tolist(), 0] for tokens in prompts.inputs[fed].split(fed.sum(1).tolist())]
    return donors.arrange(_Continued(donors.origin.tokenizer, causal(donors)).followed_by(answers))


def written(model: Any, tokens: torch.Tensor, stops: list[int]) -> list[str]:
    """Generated tokens as text, up to the first of the ``stops``."""
    tokenizer = tokenizer_of(model)
    ended = torch.isin(tokens, torch.tensor(stops, dtype=tokens.dtype)).cumsum(1) > 0
    return [tokenizer.decode(row[~over].tolist()) for row, over in zip(tokens, ended, strict=True)]
