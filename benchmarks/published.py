"""Garg et al.'s recipe for an in-context regressor, with a warm-up and our kernels."""

import statistics
import time
from collections.abc import Iterator
from itertools import count, islice

import torch
from measuring import our_kernels
from transformers import GPT2Config, GPT2Model

WARMUP = 200


class Published(torch.nn.Module):
    """Alternating x and (y, 0, ..., 0) tokens through one read-in and a GPT-2 body with no dropout."""

    def __init__(self, dim: int, points: int, width: int, layers: int, heads: int) -> None:
        super().__init__()
        quiet = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
        config = GPT2Config(
            n_positions=2 * points, n_embd=width, n_layer=layers, n_head=heads, use_cache=False, **quiet
        )
        self.read_in, self.body, self.read_out = (
            torch.nn.Linear(dim, width),
            GPT2Model(config),
            torch.nn.Linear(width, 1),
        )

    def forward(self, xs: torch.Tensor, ys: torch.Tensor) -> torch.Tensor:
        labels = torch.nn.functional.pad(ys[..., None], (0, xs.shape[2] - 1))
        hidden = self.body(
            inputs_embeds=self.read_in(torch.stack([xs, labels], 2).flatten(1, 2))
        ).last_hidden_state
        return self.read_out(hidden)[:, ::2, 0]


def published_steps(
    rate: float, seed: int, dim: int, points: int, *size: int
) -> Iterator[tuple[Published, float]]:
    """Train for ever, yielding the model and each step's seconds."""
    torch.manual_seed(seed)
    model = Published(dim, points, *size)
    adam = torch.optim.Adam(model.parameters(), rate, fused=True)
    generator = torch.Generator().manual_seed(seed)
    with our_kernels(model, training=True):
        for step in count(1):
            start = time.perf_counter()
            xs = torch.randn(64, points, dim, generator=generator)
            ys = (xs @ torch.randn(64, dim, 1, generator=generator))[..., 0]
            adam.param_groups[0]["lr"] = rate * min(1, step / WARMUP)
            adam.zero_grad()
            (model(xs, ys) - ys).square().mean().backward()
            adam.step()
            yield model, time.perf_counter() - start


def step_seconds(steps: int, *shape: int) -> float:
    return statistics.median(took for _, took in islice(published_steps(1e-4, 0, *shape), 2, 2 + steps))
