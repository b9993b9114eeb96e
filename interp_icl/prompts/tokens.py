"""Prompts of token ids: from laid-out text, and from free text or raw tokens with marked targets."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from interp_icl.checks import whole_number
from interp_icl.prompts.choices import Alternatives, Choices
from interp_icl.prompts.core import (
    MAX_PROMPTS,
    Origin,
    Prompts,
    Role,
    check_context,
    check_size,
    equality_ids,
)
from interp_icl.prompts.schemes import causal
from interp_icl.prompts.templates import Piece, answer_lead, attached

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
class TokenOrigin:
    """The origin of prompts that have tokens but no demonstrations."""

    tokenizer: Any

    @property
    def has_few_answers(self) -> bool:
        return False

    def subset(self, index: list[int]) -> Origin:
        return self

    def check(self, model: Any, prompts: Prompts) -> None:
        """Refuse a model to which the token ids mean something else."""
        ids = torch.cat([prompts.inputs.flatten(), prompts.targets[prompts.scored]]).unique().tolist()
        own, other = self.tokenizer, model.tokenizer
        foreign = own is not other and (
            None in (own, other) or own.convert_ids_to_tokens(ids) != other.convert_ids_to_tokens(ids)
        )
        if foreign:
            raise ValueError("These prompts were made for a model with another vocabulary.")
        if ids[-1] >= model.cfg.d_vocab:
            raise ValueError(
                f"The token {self._names(torch.tensor(ids[-1:]))[0]!r} has the id {ids[-1]}, past the "
                f"model's vocabulary of {model.cfg.d_vocab}. Its tokenizer has another vocabulary."
            )

    def _names(self, ids: torch.Tensor) -> list[str]:
        if self.tokenizer is None:
            return [str(token) for token in ids.tolist()]
        return [self.tokenizer.decode([token]) for token in ids.tolist()]

    def token_names(self, prompts: Prompts, index: int) -> list[str]:
        return self._names(prompts.inputs[index][prompts.roles[index] != Role.PAD])

    def target_names(self, prompts: Prompts, index: int) -> list[str]:
        return self._names(prompts.targets[index][prompts.scored[index]])

    def control(self, kind: str, seed: int) -> Prompts:
        raise ValueError(f"Prompts without demonstrations have no {kind} version.")

    def cut(self, shots: int, ask_next: bool) -> Prompts:
        return self.control("shorter" if shots else "zero-shot", 0)

    def reordered(self, order: list[int]) -> Prompts:
        return self.control("reordered", 0)

    def place_free(self, prompts: Prompts) -> Prompts:
        return prompts

    def task_ids(self) -> torch.Tensor | None:
        """Equal for prompts of the same task, if there are several tasks."""
        return None

    def repeating(self, model: Any, like: Prompts, seed: int) -> tuple[Prompts, torch.Tensor]:
        """Prompts that repeat themselves, and the key that each token would copy from, or -1."""
        prompts = repeated_prompts(model, len(like), seed=seed)
        index = torch.arange(prompts.roles.shape[1])
        return prompts, (index - (len(index) // 2 - 1)).where(prompts.scored, -1)

    def choices(self) -> Choices:
        raise ValueError("This metric compares given answers, which only prompts made from pairs have.")

    def alternatives(self) -> Alternatives | None:
        return None

    def questions(self, prompts: Prompts) -> list[bytes]:
        return [
            tokens[real].numpy().tobytes() for tokens, real in zip(prompts.inputs, prompts.real, strict=True)
        ]


def _marked(model: Any, sequences: list[Tokens]) -> Prompts:
    for tokens in sequences:
        if (first := int((tokens.roles == Role.ANSWER).argmax())) > 0:
            later = tokens.roles[first - 1 :]
            later[later == Role.TEXT] = Role.QUERY_INPUT
    keys = [tokens.ids.tobytes() for tokens in sequences]
    return stack(sequences, keys, TokenOrigin(model.tokenizer), model.cfg.n_ctx, {})


def free_text_prompts(model: Any, texts: Sequence[Sequence[str]], *, bos: bool = True) -> Prompts:
    """Prompts from free text. Each is a list that alternates between context and a target to score.

    For example ``["1 2", " 3", " 4 5", " 6"]`` scores `` 3`` and `` 6``. A space that ends a context is
    treated as the one before ``{y}`` is in ``text_prompts``.
    """
    whole_number("The number of prompts", len(texts), 1, MAX_PROMPTS)
    for index, parts in enumerate(texts):
        if (
            isinstance(parts, str)
            or len(parts) < 2
            or not all(isinstance(p, str) for p in parts)
            or not all(parts[1::2])
        ):
            raise ValueError(f"Prompt {index} must be a list of strings: context, target, context, ...")
    pieces = [[Piece(p, Role.ANSWER if i % 2 else Role.TEXT) for i, p in enumerate(parts)] for parts in texts]
    spaced = {b for parts in texts for a, b in zip(parts[::2], parts[1::2], strict=False) if a.endswith(" ")}
    lead = answer_lead(tokenizer_of(model), " ", list(spaced)) if spaced else ""
    layouts = [attached(own, lead) for own in pieces]
    return _marked(model, tokenize(tokenizer_of(model), layouts, bos))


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
        ids, marked = (torch.as_tensor(part).cpu().numpy() for part in pair)
        if ids.ndim != 1 or ids.shape != marked.shape or ids.dtype.kind != "i" or marked.dtype != bool:
            raise ValueError(f"Prompt {index} needs integer tokens and boolean targets of the same length.")
        if ids.min() < 0 or ids.max() >= model.cfg.d_vocab:
            raise ValueError(f"Prompt {index} has token ids outside 0..{model.cfg.d_vocab - 1}.")
        sequences.append(Tokens(ids, np.where(marked, Role.ANSWER, Role.TEXT), np.full(len(ids), -1)))
    return _marked(model, sequences)


def repeated_prompts(model: Any, n: int = 16, length: int = 25, seed: int = 0) -> Prompts:
    """BOS, then ``length`` distinct random tokens twice over. The repeat is scored, from its second token."""
    tokenizer, rng = model.tokenizer, np.random.default_rng(whole_number("seed", seed, 0))
    special = [] if tokenizer is None else tokenizer.all_special_ids
    ordinary = np.setdiff1d(np.arange(model.cfg.d_vocab if tokenizer is None else len(tokenizer)), special)
    length = whole_number("length", length, 2, len(ordinary))
    bos = None if tokenizer is None else bos_id(tokenizer)
    sequences = []
    for _ in range(whole_number("n", n, 1, MAX_PROMPTS)):
        drawn = rng.choice(ordinary, length, replace=False)
        ids = np.concatenate([[ordinary[0] if bos is None else bos], drawn, drawn])
        roles = np.array([Role.BOS, *[Role.TEXT] * (length + 1), *[Role.ANSWER] * (length - 1)])
        sequences.append(Tokens(ids, roles, np.full(len(ids), -1)))
    return replace(_marked(model, sequences), settings={"task": "repeated random tokens", "seed": seed})


def continued(prompts: Prompts, new: torch.Tensor) -> Prompts:
    """The prompts with ``new`` tokens [prompt, token] as their answer so far, scored at the end only."""
    if not isinstance(prompts.origin, TokenOrigin):
        raise ValueError("Generation is for prompts of text or tokens.")
    given, prompts, sequences = prompts, causal(prompts), []
    for index, length in enumerate((prompts.last + 1).tolist()):
        own = (tensor[index, :length].numpy() for tensor in (prompts.inputs, prompts.roles, prompts.demos))
        added = [*new[index].tolist(), 0], *([value] * (new.shape[1] + 1) for value in (Role.ANSWER, -1))
        sequences.append(Tokens(*map(np.append, own, added)))
    origin = TokenOrigin(prompts.origin.tokenizer)  # type: ignore[attr-defined]
    longer = given.arrange(stack(sequences, prompts.queries.tolist(), origin, 2**31, prompts.settings))
    return replace(longer, scored=torch.arange(longer.roles.shape[1]) == longer.lengths[:, None] - 1)


def written(model: Any, tokens: torch.Tensor, stops: list[int]) -> list[str]:
    """Generated tokens as text, up to the first of the ``stops``."""
    tokenizer = tokenizer_of(model)
    ended = torch.isin(tokens, torch.tensor(stops, dtype=tokens.dtype)).cumsum(1) > 0
    return [tokenizer.decode(row[~over].tolist()) for row, over in zip(tokens, ended, strict=True)]
