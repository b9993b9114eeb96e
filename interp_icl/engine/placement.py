"""Apply edits to, and read activations from, tensors that hold one token in each row.

Both ways of running a model use this, so an edit means the same on either.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from interp_icl.engine.edits import Edit, Lookup, Source, Variant
from interp_icl.engine.finite import require_finite
from interp_icl.engine.sites import SITES, Place, heads_at, hook_point
from interp_icl.models.anatomy import weight_like
from interp_icl.prompts.core import Positions, Prompts

_PATTERN_NUMBERS = 2**23


class Batch:
    """Some prompts of a job. A *token* is numbered ``prompt * width + position`` within the batch."""

    def __init__(self, prompts: Prompts, ids: Tensor) -> None:
        self.ids, self.prompts = ids, prompts[ids]
        self.width = self.prompts.roles.shape[1]
        self.most_scored = prompts.most_scored
        self._selections: dict[Any, Tensor] = {}

    def select(self, positions: Positions) -> Tensor:
        """The mask [prompt, pos] for a role, or for a mask over all of the job's prompts."""
        if positions not in self._selections:
            own = positions if isinstance(positions, str) else positions.cpu()[self.ids, : self.width]
            self._selections[positions] = self.prompts.select(own)
        return self._selections[positions]

    def keys(self, edit: Edit) -> Tensor:
        """The keys that an edit of scores or pattern touches [prompt, pos]."""
        return self.select("all" if edit.keys is None else edit.keys)

    def union(self, edits: Collection[Edit]) -> Tensor:
        """The tokens that any of the edits touches [prompt, pos]."""
        touched = torch.zeros_like(self.prompts.scored)
        for positions in {id(edit.positions): edit.positions for edit in edits}.values():
            touched |= self.select(positions)
        return touched

    def lookups(self, edits: Collection[Edit]) -> dict[Source, Lookup]:
        """Fetch the values that these edits take from sources."""
        users: dict[Source, list[Edit]] = defaultdict(list)
        for edit in edits:
            if isinstance(edit.value, Source):
                users[edit.value].append(edit)
        return {
            source: source.lookup(self.prompts, self.ids, self.union(own), {edit.place for edit in own})
            for source, own in users.items()
        }


@dataclass(frozen=True)
class Reads:
    """Activations to keep from the run without variants.

    Attributes:
        receive: Called for each batch, in every process, with [selected token, head, width] for each place.
        summarise: Shrinks each of those first, as soon as it is read and in the process that read it.
            It gets a pattern a few heads at a time, and keeps them on axis 1.
        watch: Gets each layer's ``Attending``. What it names is received as a site of that layer.
        attention: Gets each layer's ``Attending``, and gives the outputs of its heads.
        about: Any settings of these functions, on which all processes must agree.
        heads: For each layer, the heads whose pattern is read; by default all.
    """

    places: Sequence[Place]
    positions: Positions
    receive: Callable[[Batch, dict[Place, Tensor]], None]
    summarise: Callable[[Batch, Place, Tensor], Tensor] | None = None
    watch: Callable[[Any], dict[str, Tensor]] | None = None
    attention: Callable[[Any], Tensor] | None = None
    about: Any = None
    heads: dict[int, list[int]] | None = None

    @property
    def takes_attention_apart(self) -> bool:
        return bool(self.watch or self.attention)


class Editor:
    """Holds one batch's edits, and knows which tokens and variants are passing through the model."""

    def __init__(
        self, model: Any, batch: Batch, standing: Variant, variants: Sequence[Variant], reads: Reads | None
    ) -> None:
        self.model, self.batch, self.standing, self.variants, self.reads = (
            model,
            batch,
            standing,
            variants,
            reads,
        )
        self._edits: dict[Place, list[tuple[int | None, Edit]]] = defaultdict(list)
        for index, edits in [(None, standing), *enumerate(variants)]:
            for edit in edits:
                self._edits[edit.place].append((index, edit))
        self.all_edits = [edit for entries in self._edits.values() for _, edit in entries]
        self._lookups = batch.lookups(self.all_edits)
        self.read_tokens = (
            batch.select(reads.positions).flatten().nonzero()[:, 0] if reads else torch.empty(0)
        )
        self._read_places = set(reads.places if reads else ())
        self.places = self._read_places | set(self._edits)
        self.kept: dict[Place, Tensor] = {}
        self.fired: set[Place] = set()
        self._device = weight_like(model).device
        self.focus(None, torch.empty(0))
        self._refuse_blind_tokens()

    def focus(self, variants: range | None, tokens: Tensor) -> None:
        """Say what the rows are: ``tokens`` (ascending) once for each variant, or once with no variant."""
        self._variants, self._tokens = variants, tokens

    def hooks(self, skip: Collection[str] = ()) -> dict[nn.Module, Callable[[Tensor], Tensor]]:
        """A function for every hook point that is edited or read."""
        return {hook_point(self.model, p): partial(self.visit, p) for p in self.places if p[0] not in skip}

    def due(self, place: Place) -> list[tuple[int | None, Edit]]:
        """The edits to make here, each with its variant's place among those in focus, or None for all."""
        self.fired.add(place)
        variants = self._variants or range(0)
        entries = self._edits.get(place, ())
        return [(v if v is None else v - variants.start, e) for v, e in entries if v is None or v in variants]

    def _refuse_blind_tokens(self) -> None:
        """A language model's softmax over hidden keys only would spread over the masked ones."""
        batch = self.batch
        for edits in () if batch.prompts.output != "token" else self.variants or [[]]:
            for layer in {edit.layer for edit in (*self.standing, *edits) if edit.hides}:
                left = batch.prompts.visible(layer=layer)
                for edit in (*self.standing, *edits):
                    if edit.hides and edit.layer == layer:
                        left &= ~(batch.select(edit.positions)[..., None] & batch.keys(edit)[:, None])
                if (batch.prompts.real & ~left.any(2)).any():
                    raise ValueError(f"The edits of layer {layer} leave a token with nothing to attend to.")

    def visit(self, place: Place, tensor: Tensor) -> Tensor:
        """Edit and read an activation. The argument is not changed."""
        variants, due = self._variants, self.due(place)
        reading = variants is None and place in self._read_places
        if not (due or reading):
            return tensor
        by_token = tensor.transpose(1, 2) if SITES[place[0]].has_keys else tensor
        rows = by_token.clone(memory_format=torch.contiguous_format) if due else by_token
        rows = rows.reshape(len(variants or [0]), len(self._tokens), heads_at(self.model, place), -1)
        for index, edit in due:
            self._apply(edit, rows if index is None else rows[index : index + 1])
        if reading:
            read = torch.searchsorted(self._tokens, self.read_tokens)
            if place[0] == "pattern":
                self.keep_pattern(place[1], lambda heads: rows[0, read[:, None], heads])
            else:
                self.kept[place] = self._summarised(place, rows[0, read])
        if not due:
            return tensor
        edited = rows.reshape(by_token.shape)
        return edited.transpose(1, 2) if SITES[place[0]].has_keys else edited

    def keep_pattern(self, layer: int, weights_of: Callable[[Tensor], Tensor]) -> None:
        """Note a layer's pattern. It grows with the length squared, so take a few heads at a time."""
        place, chosen = ("pattern", layer), self.reads and self.reads.heads
        heads = torch.tensor(chosen[layer]) if chosen else torch.arange(heads_at(self.model, place))
        step = max(1, _PATTERN_NUMBERS // max(1, len(self.read_tokens) * self.batch.width))
        parts = [self._summarised(place, weights_of(some)) for some in heads.split(step)]
        self.kept[place] = parts[0] if len(parts) == 1 else torch.cat(parts, 1)
        self.fired.add(place)

    def _summarised(self, place: Place, rows: Tensor) -> Tensor:
        site, layer = place
        checked = (
            rows.clamp(min=0) if site == "scores" else rows
        )  # a hidden key's score may be minus infinity
        require_finite(checked, f"The activations at {site} in layer {layer}")
        rows, summarise = rows.to(self._device), self.reads.summarise if self.reads else None
        return summarise(self.batch, place, rows) if summarise else rows

    def _apply(self, edit: Edit, rows: Tensor) -> None:
        """Change ``rows`` [variant, token, head, width] in place."""
        hit = self.batch.select(edit.positions).flatten()[self._tokens].nonzero()
        tokens = self._tokens[hit[:, 0]]
        heads = torch.arange(rows.shape[2]) if edit.heads is None else torch.tensor(edit.heads)
        old = rows[:, hit, heads]
        value = self._value(edit, tokens, heads, rows, old).to(old)
        new = value if edit.operation == "set" else old + value if edit.operation == "add" else old * value
        if SITES[edit.site].has_keys:
            keys = self.batch.prompts.visible(layer=edit.layer) & self.batch.keys(edit)[:, None]
            inside_window = old > torch.finfo(old.dtype).min / 2
            new = torch.where(keys.flatten(0, 1)[tokens, None].to(old.device) & inside_window, new, old)
        rows[:, hit, heads] = new

    def _value(self, edit: Edit, tokens: Tensor, heads: Tensor, rows: Tensor, old: Tensor) -> Tensor:
        if isinstance(edit.value, Source):
            tables, slots = self._lookups[edit.value]
            own = slots.flatten()[tokens]
            edit.value.replacing(edit.place, own, old)
            return tables[edit.place][own[:, None], heads]
        value = torch.as_tensor(edit.value, dtype=rows.dtype)
        if value.shape not in ((), rows.shape[3:], rows.shape[2:]):
            raise ValueError(
                f"The edit '{edit}' has a value of shape {tuple(value.shape)}, "
                f"but that site takes {tuple(rows.shape[3:])} or {tuple(rows.shape[2:])}."
            )
        return value[heads] if value.ndim == 2 else value

    def finish(self) -> dict[Place, Tensor] | None:
        """Hand over any reads, after making sure that the model reached every place."""
        if silent := self.places - self.fired:
            site, layer = min(silent)
            raise RuntimeError(f"The hook at {site} of layer {layer} never fired on this architecture.")
        return self.kept if self.reads else None
