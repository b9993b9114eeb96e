"""The tokens of a batch as rows, and attention among some of them over the keys of the others."""

from typing import Any

import torch
from torch import Tensor

from interp_icl.engine.fast.blocks import Blocks
from interp_icl.engine.fast.packing import Listed
from interp_icl.engine.plain import additive, within
from interp_icl.prompts.core import Prompts


class Rows:
    """Some tokens of a batch, which are computed. Every other token has keys and values that are given.

    Attributes:
        tokens: Each row's token, as ``prompt * width + position``. The scored ones come last, in order.
        scored: Their rows.
    """

    def __init__(self, blocks: Blocks, prompts: Prompts, tokens: Tensor) -> None:
        """``blocks`` is set up for all real tokens of the prompts."""
        self.blocks, self.prompts, self.tokens = blocks, prompts, tokens
        self.scored = slice(len(tokens) - int(prompts.scored.sum()), None)
        device, shape = blocks.weight.device, prompts.roles.shape
        is_computed = torch.zeros(shape.numel(), dtype=torch.bool).index_fill_(0, tokens, True)
        self.given = (prompts.real.flatten() & ~is_computed).nonzero()[:, 0]
        place = torch.zeros(shape.numel(), dtype=torch.long)
        place[torch.cat([self.given, tokens])] = torch.arange(len(self.given) + len(tokens))
        self._asking = Listed.of(is_computed.view(shape)).at
        slot = is_computed.view(shape).cumsum(1) - 1 + torch.arange(shape[0])[:, None] * self._asking.shape[1]
        self._key_rows = place.to(device)
        self._query_rows = (place.view(shape).gather(1, self._asking).flatten() - len(self.given)).to(device)
        self._slots = slot.flatten()[tokens].to(device)
        self._masks: dict[Any, Tensor] = {}
        self.among_real = (prompts.real.flatten().cumsum(0) - 1)[tokens]
        self.angles = blocks.arguments(0, self.among_real)[1].get("position_embeddings")

    def attend(self, layer: int, qkv: list[Tensor], given: list[Tensor]) -> Tensor:
        """The outputs of some heads. All tensors are [head, row, width]."""
        keys, values = (
            (torch.cat(parts, 1) for parts in zip(given, qkv[1:], strict=True)) if given else qkv[1:]
        )
        padded = [
            self._by_prompt(qkv[0], self._query_rows),
            self._by_prompt(keys, self._key_rows),
            self._by_prompt(values, self._key_rows),
        ]
        mixed = self.blocks.attend(layer, padded[0], padded[1], padded[2], self._mask(layer), False)
        return mixed.transpose(0, 1).flatten(1, 2).index_select(1, self._slots)

    def _by_prompt(self, rows: Tensor, index: Tensor) -> Tensor:
        return rows.index_select(1, index).unflatten(1, (len(self.prompts), -1)).transpose(0, 1)

    def _mask(self, layer: int) -> Tensor:
        prompts, window = self.prompts, self.blocks.windows[layer]
        key = window, layer == 0 and prompts.first_layer_differs
        if key not in self._masks:
            near = within(window, prompts.positions.gather(1, self._asking), prompts.positions)
            self._masks[key] = additive(prompts.visible(self._asking, layer) & near, self.blocks.weight)
        return self._masks[key]
