"""Learners that predict without a weight vector.

Each takes ``xs`` [prompt, example, dim], ``ys`` [prompt, example] and ``queries`` [prompt, query, dim], and
returns [setting, prompt, query].
"""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor


def neighbours(xs: Tensor, ys: Tensor, queries: Tensor, counts: Sequence[int]) -> Tensor:
    """The mean label of the nearest examples, or of all if there are too few."""
    order = torch.cdist(queries, xs).argsort(2)
    labels = ys[:, None].expand_as(order).gather(2, order)
    return torch.stack([labels[..., :count].mean(2) for count in counts])


def tree(xs: Tensor, ys: Tensor, queries: Tensor, depths: Sequence[int]) -> Tensor:
    """A greedy regression tree (CART). Only the branch that each query follows is grown."""
    count, asked = queries.shape[:2]
    xs, ys, query = xs.repeat_interleave(asked, 0), ys.repeat_interleave(asked, 0), queries.flatten(0, 1)
    values, order = xs.sort(1)
    labels, prompt = ys[..., None].expand_as(xs).gather(1, order), torch.arange(len(xs))
    inside = torch.ones_like(ys, dtype=torch.bool)
    means = [ys.mean(1)]
    for _ in range(max(depths)):
        member = inside[..., None].expand_as(xs).gather(1, order)
        size, total = member.cumsum(1), (labels * member).cumsum(1)
        score = total**2 / size + (total[:, -1:] - total) ** 2 / (size[:, -1:] - size)
        following = values.where(member, torch.inf).flip(1).cummin(1).values.flip(1).roll(-1, 1)
        valid = member & (size < size[:, -1:]) & (following > values)
        best = score.where(valid, -torch.inf).flatten(1).argmax(1)
        cut, feature = best // xs.shape[2], best % xs.shape[2]
        threshold = (values + following)[prompt, cut, feature] / 2
        same_side = (xs[prompt, :, feature] <= threshold[:, None]) == (query[prompt, feature] <= threshold)[
            :, None
        ]
        inside &= same_side | ~valid.flatten(1).any(1, keepdim=True)
        means.append((ys * inside).sum(1) / inside.sum(1))
    return torch.stack([means[depth].view(count, asked) for depth in depths])


def initial_network(dim: int, hidden: int, layers: int) -> list[Tensor]:
    """The weights [in, out] that every prompt's network starts from. They are small, which generalises."""
    generator, sizes = torch.Generator().manual_seed(0), [dim, *[hidden] * (layers - 1), 1]
    return [torch.randn(a, b, generator=generator) / (3 * a) ** 0.5 for a, b in pairwise(sizes)]


def network(
    xs: Tensor, ys: Tensor, queries: Tensor, rates: Sequence[float], hidden: int, layers: int, steps: int
) -> Tensor:
    """A ReLU network without biases, fitted to each prompt's examples by full-batch Adam."""

    def forward(weights: list[Tensor], inputs: Tensor) -> Tensor:
        for weight in weights[:-1]:
            inputs = (inputs @ weight).relu_()
        return (inputs @ weights[-1])[..., 0]

    predictions = []
    with torch.inference_mode(False), torch.enable_grad():
        inputs, labels = xs.float().clone(), ys.float().clone()
        for rate in rates:
            weights = [
                w.repeat(len(xs), 1, 1).requires_grad_() for w in initial_network(xs.shape[2], hidden, layers)
            ]
            adam = torch.optim.Adam(weights, rate, fused=True)
            for _ in range(steps):
                adam.zero_grad()
                (forward(weights, inputs) - labels).square().mean(1).sum().div(2).backward()
                adam.step()
            predictions.append(forward([weight.detach() for weight in weights], queries.float()))
    return torch.stack(predictions).to(xs)
