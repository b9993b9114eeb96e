"""EAP-IG: each edge's effect, estimated from gradients between the reference's embedding and the intact one.

The writers' changes are the same at every step, so the gradients are added up first, in the heads' own
spaces, and are taken to the width of the stream only once.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from interp_icl.engine.edges.network import Layer, Trace
from interp_icl.engine.edges.pairs import PairBatch
from interp_icl.engine.gradients import steps_toward_intact
from interp_icl.engine.readouts import Readout


class _HeadGradients:
    """The sum over steps of the gradients at one layer's q, k and v inputs, in a compact form."""

    def __init__(self, layer: Layer) -> None:
        self.layer, self.units = layer, layer.units.flatten()
        self.scaled = layer.weight.new_zeros(())
        self.along_scale: list[Tensor] = []
        self.directions: list[Tensor] = []

    def add(self, trace: Trace, slope: Tensor) -> None:
        norm, slope = self.layer.norm, slope.flatten(0, 1)
        scale = norm.scale(trace.stream)
        self.scaled = self.scaled + slope * scale
        self.along_scale.append((slope * (trace.qkv.flatten(0, 1) - self.layer.bias[self.units])).sum(-1).T)
        self.directions.append(trace.stream * norm.shrinking(scale))

    def against(self, changes: Tensor) -> Tensor:
        """Their products [row, reader, writer] with writers' changes [row, writer, width]."""
        direct = (self.scaled @ self.layer.weight[self.units]).transpose(0, 1) @ changes.mT
        return direct - torch.stack(self.along_scale, 2) @ (torch.stack(self.directions, 1) @ changes.mT)


def token_scores(
    batch: PairBatch, readout: Readout, factors: Tensor, steps: int
) -> Iterator[tuple[slice, Tensor]]:
    """For the readers of each node in turn, some rows and the effect of their edges there [row, edge].

    Args:
        factors: The weight of each prompt's readout.
    """
    network, rows = batch.network, batch.rows
    changes = writers_changes(batch)
    at_heads = [_HeadGradients(layer) for layer in network.layers]
    at_streams: list[Tensor | int] = [0] * (1 + len(network.layers) * network.graph.has_mlps)
    for share in steps_toward_intact(steps):
        with torch.enable_grad():
            final, traces = network.forward(batch.between(share).requires_grad_(), rows, batch.given)
            total = (batch.measured(readout, final) * factors.to(final)).sum() / -steps  # cut minus intact
        if not total.requires_grad:
            raise ValueError("The metric is not differentiable.")
        streams = [*(trace.mlp_input for trace in traces if network.graph.has_mlps), final]
        slopes = torch.autograd.grad(total, [*(trace.qkv for trace in traces), *streams])
        for sums, trace, slope in zip(at_heads, traces, slopes, strict=False):
            sums.add(trace, slope)
        at_streams = [sums + slope for sums, slope in zip(at_streams, slopes[len(traces) :], strict=True)]
        del traces, slopes

    def against(gradient: Tensor | int, writers: int) -> tuple[slice, Tensor]:
        assert isinstance(gradient, Tensor)
        held = slice(len(changes) - len(gradient), None)
        return held, (changes[held, :writers] @ gradient[..., None])[..., 0]

    for layer, sums in zip(network.layers, at_heads, strict=True):
        first = network.graph.first_node(layer.number)
        yield slice(None), sums.against(changes[:, :first]).flatten(1)
        if network.graph.has_mlps:
            yield against(
                at_streams[layer.number], first if network.graph.is_parallel else first + len(layer.units)
            )
    yield against(at_streams[-1], changes.shape[1])


def writers_changes(batch: PairBatch) -> Tensor:
    """Each writer's intact output minus that in the reference run [row, writer, width]."""
    network = batch.network
    batch.intact_final, traces = network.forward(batch.between(1), batch.rows, batch.given)
    changes = batch.change.new_zeros(len(batch.change), len(network.graph.writers), batch.change.shape[1])
    changes[:, 0] = batch.change
    for layer, trace, baseline in zip(network.layers, traces, batch.baselines, strict=True):
        first = network.graph.first_node(layer.number)
        after = first + len(layer.units)
        changes[:, first:after] = ((trace.z - baseline.z) @ layer.writing).transpose(0, 1)
        if network.graph.has_mlps:
            changes[len(changes) - len(trace.mlp_output) :, after] = trace.mlp_output - baseline.mlp_output
    return changes
