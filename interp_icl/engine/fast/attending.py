"""One layer's attention inputs as the model uses them: after rotary embedding and any norm."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from interp_icl.engine.fast.blocks import Blocks
from interp_icl.engine.fast.packing import Layout, Listed
from interp_icl.engine.plain import within
from interp_icl.engine.readouts import widen


@dataclass(frozen=True)
class Attending:
    """Tensors are [prompt, head, token, width]. ``asking`` is some positions of each prompt."""

    blocks: Blocks
    layout: Layout
    layer: int
    qkv: list[Tensor]

    @property
    def scale(self) -> float:
        return self.blocks.scale(self.layer, self.qkv[0])

    def queries(self, asking: Tensor) -> Tensor:
        return widen(self.qkv[0][self.layout.row.gather(1, asking)]).transpose(1, 2)

    def keys_and_values(self) -> list[Tensor]:
        """With grouped keys, repeated for each query head."""
        groups = self.qkv[0].shape[1] // self.qkv[1].shape[1]
        parts = [widen(part[self.layout.row]).transpose(1, 2) for part in self.qkv[1:]]
        return parts if groups == 1 else [part.repeat_interleave(groups, 1) for part in parts]

    def visible(self, asking: Tensor) -> Tensor:
        """[prompt, 1, asking, key]"""
        prompts = self.layout.prompts
        near = within(self.blocks.windows[self.layer], prompts.positions.gather(1, asking), prompts.positions)
        return (prompts.visible(asking, self.layer) & near)[:, None].to(self.qkv[0].device)

    def pattern(self, asking: Tensor, keys: Tensor) -> Tensor:
        return self.blocks.pattern(self.layer, self.queries(asking), keys, self.visible(asking))

    def patterns_at(self, tokens: Tensor) -> Callable[[Tensor], Tensor]:
        """Gives some heads' weights [token, head, key], for the tokens that a mask [prompt, pos] marks."""
        asking = Listed.of(tokens)
        queries, keys, visible = self.queries(asking.at), self.keys_and_values()[0], self.visible(asking.at)

        def of(heads: Tensor) -> Tensor:
            weights = self.blocks.pattern(self.layer, queries[:, heads], keys[:, heads], visible, heads)
            return weights.transpose(1, 2)[asking.valid]

        return of
