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
    xs = xs.repeat_interleave(asked, 0)
    ys = ys.repeat_interleave(asked, 0)
    query = queries.flatten(0, 1)
    values, order = xs.sort(1)
    labels = ys[..., None].expand_as(xs).gather(1, order)
    prompt = torch.arange(len(xs))
    inside = torch.ones_like(ys, dtype=torch.bool)
    means = [ys.mean(1)]
    for _ in range(max(depths)):
        member = inside[..., None].expand_as(xs).gather(1, order)
        size = member.cumsum(1)
        total = (labels * member).cumsum(1)
        score = total**2 / size + (total[:, -1:] - total) ** 2 / (size[:, -1:] - size)
        following = values.where(member, torch.inf).flip(1).cummin(1).values.flip(1).roll(-1, 1)
        valid = member & (size < size[:, -1:]) & (following > values)
        best = score.where(valid, -torch.inf).flatten(1).argmax(1)
        cut = best // xs.shape[2]
        feature = best % xs.shape[2]
        threshold = (values + following)[prompt, cut, feature] / 2
        query_goes_left = query[prompt, feature] <= threshold
        goes_left = xs[prompt, :, feature] <= threshold[:, None]
        is_leaf = ~valid.flatten(1).any(1, keepdim=True)
        inside &= (goes_left == query_goes_left[:, None]) | is_leaf
        means.append((ys * inside).sum(1) / inside.sum(1))
    return torch.stack([means[depth].view(count, asked) for depth in depths])


def initial_network(dim: int, hidden: int, layers: int) -> list[Tensor]:
    """The weights [in, out] that every prompt's network starts from. They are small, which generalises."""
    generator = torch.Generator().manual_seed(0)
    sizes = [dim, *[hidden] * (layers - 1), 1]
    return [torch.randn(shape, generator=generator) / (3 * shape[0]) ** 0.5 for shape in pairwise(sizes)]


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
        inputs = xs.float().clone()
        labels = ys.float().clone()
        for rate in rates:
            initial = initial_network(xs.shape[2], hidden, layers)
            weights = [weight.repeat(len(xs), 1, 1).requires_grad_() for weight in initial]
            adam = torch.optim.Adam(weights, rate, fused=True)
            for _ in range(steps):
                adam.zero_grad()
                (forward(weights, inputs) - labels).square().mean(1).sum().div(2).backward()
                adam.step()
            predictions.append(forward([weight.detach() for weight in weights], queries.float()))
    return torch.stack(predictions).to(xs)
