"""Apply edits to, and read activations from, tensors that hold one token in each row.

Both ways of running a model use this, so an edit means the same on either.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from interp_icl.engine.batches import Batch, Reads
from interp_icl.engine.edits import Edit, Variant
from interp_icl.engine.finite import require_finite
from interp_icl.engine.functions import EditFunctions
from interp_icl.engine.sites import SITES, Place, heads_at, hook_point
from interp_icl.engine.values import Source
from interp_icl.models.anatomy import weight_like

Hook = Callable[[Tensor], Tensor]

_PATTERN_NUMBERS = 2**23
_SITE_ORDER = {name: rank for rank, name in enumerate(SITES)}


class Editor:
    """Holds one batch's edits, and knows which tokens and variants are passing through the model."""

    def __init__(
        self, model: Any, batch: Batch, standing: Variant, variants: Sequence[Variant], reads: Reads | None
    ) -> None:
        self.model = model
        self.batch = batch
        self.standing = standing
        self.variants = variants
        self.reads = reads
        self._edits: dict[Place, list[tuple[int | None, Edit]]] = defaultdict(list)
        for index, edits in [(None, standing), *enumerate(variants)]:
            for edit in edits:
                self._edits[edit.place].append((index, edit))
        self.all_edits = [edit for entries in self._edits.values() for _, edit in entries]
        self._lookups = batch.lookups(self.all_edits)
        self._functions = EditFunctions()
        self.read_tokens = (
            batch.select(reads.positions).flatten().nonzero()[:, 0] if reads else torch.empty(0)
        )
        self._read_places = set(reads.places if reads else ())
        self.places = self._read_places | set(self._edits)
        self.kept: dict[Place, Tensor] = {}
        self.fired: set[Place] = set()
        self._device = weight_like(model).device
        self._block_input = torch.empty(0)
        self.focus(None, torch.empty(0))
        self._refuse_blind_tokens()

    def focus(self, variants: range | None, tokens: Tensor) -> None:
        """Say what the rows are: ``tokens`` (ascending) once for each variant, or once with no variant."""
        self._variants, self._tokens = variants, tokens

    def hooks(self, *, packed: bool = False) -> dict[nn.Module, Hook]:
        """A function for every hook point that is edited or read, on the plain or the ``packed`` pass."""
        steps: dict[nn.Module, list[Hook]] = defaultdict(list)
        for place in sorted(self.places, key=lambda place: _SITE_ORDER[place[0]]):
            site = SITES[place[0]]
            if site.adds_block_input:
                steps[hook_point(self.model, ("resid_pre", place[1]))].append(self._note_block_input)
                steps[hook_point(self.model, place)].append(partial(self._visit_sum, place))
            elif site.is_hooked_when_packed or not packed:
                steps[hook_point(self.model, place)].append(partial(self.visit, place))
        return {point: partial(_in_turn, functions) for point, functions in steps.items()}

    def _note_block_input(self, stream: Tensor) -> Tensor:
        self._block_input = stream
        return stream

    def _visit_sum(self, place: Place, addition: Tensor) -> Tensor:
        """Visit the stream that ``addition`` will make, and give the addition that makes the edited one."""
        stream = self._block_input.to(addition.device) + addition
        visited = self.visit(place, stream)
        return addition if visited is stream else addition + (visited - stream)

    def due(self, place: Place) -> list[tuple[int | None, Edit]]:
        """The edits to make here, each with its variant's place among those in focus, or None for all."""
        self.fired.add(place)
        in_focus = self._variants or range(0)
        return [
            (None if variant is None else variant - in_focus.start, edit)
            for variant, edit in self._edits.get(place, ())
            if variant is None or variant in in_focus
        ]

    def _refuse_blind_tokens(self) -> None:
        """A language model's softmax over hidden keys only would spread over the masked ones."""
        batch = self.batch
        if batch.prompts.output != "token":
            return
        for variant in self.variants or [[]]:
            hiding = [edit for edit in (*self.standing, *variant) if edit.hides]
            for layer in {edit.layer for edit in hiding}:
                left = batch.prompts.visible(layer=layer)
                for edit in hiding:
                    if edit.layer == layer:
                        left &= ~(batch.select(edit.positions)[..., None] & batch.keys(edit)[:, None])
                if (batch.prompts.real & ~left.any(2)).any():
                    raise ValueError(f"The edits of layer {layer} leave a token with nothing to attend to.")

    def visit(self, place: Place, tensor: Tensor) -> Tensor:
        """Edit and read an activation. The argument is not changed."""
        due = self.due(place)
        is_read = self._variants is None and place in self._read_places
        if not (due or is_read):
            return tensor
        has_keys = SITES[place[0]].has_keys
        by_token = tensor.transpose(1, 2) if has_keys else tensor
        rows = by_token.clone(memory_format=torch.contiguous_format) if due else by_token
        rows = rows.reshape(len(self._variants or [0]), len(self._tokens), heads_at(self.model, place), -1)
        for variant, edit in due:
            self._apply(edit, rows if variant is None else rows[variant : variant + 1])
        if is_read:
            self._read(place, rows[0])
        if not due:
            return tensor
        edited = rows.reshape(by_token.shape)
        return edited.transpose(1, 2) if has_keys else edited

    def _read(self, place: Place, rows: Tensor) -> None:
        wanted = torch.searchsorted(self._tokens, self.read_tokens)
        if place[0] == "pattern":
            self.keep_pattern(place[1], lambda heads: rows[wanted[:, None], heads])
        else:
            self.kept[place] = self._summarised(place, rows[wanted])

    def keep_pattern(self, layer: int, weights_of: Callable[[Tensor], Tensor]) -> None:
        """Note a layer's pattern. It grows with the length squared, so take a few heads at a time."""
        place = "pattern", layer
        chosen = self.reads and self.reads.heads
        heads = torch.tensor(chosen[layer]) if chosen else torch.arange(heads_at(self.model, place))
        step = max(1, _PATTERN_NUMBERS // max(1, len(self.read_tokens) * self.batch.width))
        parts = [self._summarised(place, weights_of(some)) for some in heads.split(step)]
        self.kept[place] = parts[0] if len(parts) == 1 else torch.cat(parts, 1)
        self.fired.add(place)

    def _summarised(self, place: Place, rows: Tensor) -> Tensor:
        site, layer = place
        checked = rows.clamp(min=0) if site == "scores" else rows  # a hidden key's may be minus infinity
        require_finite(checked, f"The activations at {site} in layer {layer}")
        rows = rows.to(self._device)
        return self.reads.summarise(self.batch, place, rows) if self.reads and self.reads.summarise else rows

    def _apply(self, edit: Edit, rows: Tensor) -> None:
        """Change ``rows`` [variant, token, head, width] in place."""
        hit = self.batch.select(edit.positions).flatten()[self._tokens].nonzero()
        if not len(hit):
            return
        tokens = self._tokens[hit[:, 0]]
        heads = torch.arange(rows.shape[2]) if edit.heads is None else torch.tensor(edit.heads)
        cells: tuple[Any, ...] = slice(None), hit, heads
        if edit.neurons is not None:
            cells = slice(None), hit[..., None], heads[:, None], torch.tensor(edit.neurons)
        old = rows[cells]
        value = self._value(edit, tokens, heads, rows.shape[2:], old).to(old)
        new = value if edit.operation == "set" else old + value if edit.operation == "add" else old * value
        if SITES[edit.site].has_keys:
            keys = self.batch.prompts.visible(layer=edit.layer) & self.batch.keys(edit)[:, None]
            inside_window = old > torch.finfo(old.dtype).min / 2
            new = torch.where(keys.flatten(0, 1)[tokens, None].to(old.device) & inside_window, new, old)
        rows[cells] = new

    def _value(self, edit: Edit, tokens: Tensor, heads: Tensor, whole: torch.Size, old: Tensor) -> Tensor:
        """What broadcasts against ``old``. ``whole`` is one token's shape at the site, [head, width]."""
        if isinstance(edit.value, float):
            return torch.tensor(edit.value, dtype=old.dtype)
        if callable(edit.value):
            return self._functions.result(edit, old)
        if isinstance(edit.value, Source):
            tables, slots = self._lookups[edit.value]
            rows = slots.flatten()[tokens]
            edit.value.replacing(edit.place, rows, old)
            return _selected_units(edit, tables[edit.place], rows, heads, whole)
        assert isinstance(edit.value, Tensor)
        table = edit.value.reshape((1, 1, 1, *edit.value.shape)[-3:])
        return _selected_units(edit, table, torch.zeros(1, dtype=torch.long), heads, whole)

    def finish(self) -> dict[Place, Tensor] | None:
        """Hand over any reads, after making sure that the model reached every place."""
        if silent := self.places - self.fired:
            site, layer = min(silent)
            raise RuntimeError(f"The hook at {site} of layer {layer} never fired on this architecture.")
        return self.kept if self.reads else None


def _in_turn(functions: Sequence[Hook], tensor: Tensor) -> Tensor:
    for function in functions:
        tensor = function(tensor)
    return tensor


def _selected_units(edit: Edit, table: Tensor, rows: Tensor, heads: Tensor, whole: torch.Size) -> Tensor:
    """Some rows of a table [row, head or 1, width or 1], at an edit's heads or neurons."""
    head_count, width = whole
    widths = (1, width, len(edit.neurons or ()) or width)
    if table.shape[1] not in (1, head_count) or table.shape[2] not in widths:
        with_heads = f" or {(head_count, width)}" if SITES[edit.site].has_heads else ""
        raise ValueError(
            f"The edit '{edit}' has a value that ends in the shape {tuple(table.shape[1:])}, but that site "
            f"takes {(width,)}{with_heads}, with a first axis of prompts if each has its own value."
        )
    heads = heads if table.shape[1] > 1 else heads[:1] * 0
    if edit.neurons is not None and table.shape[2] == width:
        return table[rows[:, None, None], heads[:, None], torch.tensor(edit.neurons)]
    return table[rows[:, None], heads]
