"""The three kinds of layer in Wu et al.'s construction, on tokens [token, width].

Their matrices have a few entries in each row, and are stored as those entries.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformer_lens.hook_points import HookPoint

_CHUNK_NUMBERS = 2**22
_ALL = slice(None)


class Rows(NamedTuple):
    """A matrix for each head, with one entry in each row: ``scale`` at ``column``, both [head, row]."""

    column: Tensor
    scale: Tensor

    @classmethod
    def of(cls, column: Tensor, scale: Tensor | float = 1.0) -> "Rows":
        """From tensors [..., row] that broadcast; the leading axes are the heads."""
        return cls(*torch.broadcast_tensors(column, torch.as_tensor(scale, dtype=torch.float64)))

    def read(self, tokens: Tensor, heads: Tensor | slice = _ALL) -> Tensor:
        """[head, token, row]"""
        return (tokens[:, self.column[heads]] * self.scale[heads]).transpose(0, 1)


class Heads(NamedTuple):
    """Heads of one shape. Each adds its value's rows to the columns ``to``."""

    q: Rows
    k: Rows
    v: Rows
    to: Tensor

    @classmethod
    def of(cls, q: Rows, k: Rows, v: Rows, to: Tensor) -> "Heads":
        """Broadcast the leading axes against each other, and flatten them."""
        shape = torch.broadcast_shapes(*(part.shape[:-1] for part in (q.column, k.column, v.column, to)))

        def flat(part: Tensor) -> Tensor:
            return part.expand(*shape, part.shape[-1]).flatten(0, -2)

        return cls(Rows(*map(flat, q)), Rows(*map(flat, k)), Rows(*map(flat, v)), flat(to))


class HeadLayer(nn.Module):
    """ReLU attention, averaged over all tokens; or, if ``diagonal``, element-wise multiplication.

    That keeps each token's score with itself only, and has no ReLU.
    """

    def __init__(self, groups: Sequence[Heads], diagonal: bool = False) -> None:
        super().__init__()
        self.groups = groups
        self.diagonal = diagonal
        self.hook_out = HookPoint()

    def forward(self, tokens: Tensor) -> Tensor:
        output = tokens.clone()
        for group in self.groups:
            head_size = len(tokens) * max(len(tokens), group.q.column.shape[1], group.to.shape[1])
            for heads in torch.arange(len(group.to)).split(max(1, _CHUNK_NUMBERS // head_size)):
                q, k, v = (rows.read(tokens, heads) for rows in (group.q, group.k, group.v))
                if self.diagonal:
                    mixed = (q * k).sum(2, keepdim=True) * v
                else:
                    mixed = (q @ k.mT).relu() @ v / len(tokens)
                output.index_add_(1, group.to[heads].flatten(), mixed.transpose(0, 1).flatten(1))
        result: Tensor = self.hook_out(output)
        return result


class Units(NamedTuple):
    """Hidden units: each sums the entries of its ``inputs``, and adds its ReLU to one column."""

    inputs: Rows
    output: Rows


class MLPLayer(nn.Module):
    """One hidden layer of ReLUs, added to each token."""

    def __init__(self, groups: Sequence[Units]) -> None:
        super().__init__()
        self.groups = groups
        self.hook_out = HookPoint()

    def forward(self, tokens: Tensor) -> Tensor:
        output = tokens.clone()
        for inputs, writes in self.groups:
            hidden = inputs.read(tokens).sum(2).relu()
            output.index_add_(1, writes.column, hidden.T * writes.scale)
        result: Tensor = self.hook_out(output)
        return result
