"""The exact run of a circuit, and its gradient with respect to every edge.

A reader's input is the reference run's stream, plus the change of each writer that has an edge to it. A
node with no path from the input has no change, and one with no path to the logits does not matter.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from interp_icl.engine.edges.network import Layer
from interp_icl.engine.edges.pairs import PairBatch
from interp_icl.results.graph import Graph

_ALL = slice(None)


@cache
def _first_readers(graph: Graph) -> np.ndarray:
    """Each node's first reader. The input has none, and gets that of the next node."""
    return torch.searchsorted(graph.node_of_reader, torch.arange(len(graph.nodes))).numpy()


class Circuit:
    """Weights [role or 1, reader, writer] on the edges, and the nodes that they make matter.

    Attributes:
        is_fed: Whether a node has a path from the input [node].
        is_heard: Whether it has a path to the logits.
        is_attended: Whether it has a path into keys or values. If not, only its scored tokens matter.
    """

    def __init__(self, graph: Graph, weights: Tensor) -> None:
        self.graph, self.weights = graph, weights
        is_on = (weights != 0).any(0).cpu().numpy()
        self._reads = np.logical_or.reduceat(is_on, _first_readers(graph)[1:])  # [node - 1, writer]
        self.is_fed = self.reached_from(0)
        is_key = np.array([reader.endswith(("<k>", "<v>")) for reader in graph.readers])
        self.is_heard = self._reaching(np.zeros(len(graph.writers), bool), logits=True)
        attending = is_on[is_key & self.is_heard[graph.node_of_reader.numpy()]].any(0)
        self.is_attended = self._reaching(attending, logits=False)

    @classmethod
    def of(cls, graph: Graph, values: Tensor, like: Tensor) -> "Circuit":
        """From a weight for each edge [role or 1, edge]."""
        weights = like.new_zeros(len(values), *graph.is_edge.shape)
        weights[:, graph.is_edge] = values.to(like)
        return cls(graph, weights)

    def reached_from(self, start: int) -> np.ndarray:
        reached = np.arange(len(self.graph.nodes)) == start
        for node in range(start + 1, len(reached)):
            reached[node] = (self._reads[node - 1] & reached[:-1]).any()
        return reached

    def _reaching(self, writers: np.ndarray, logits: bool) -> np.ndarray:
        reaching = np.append(writers, logits)
        for node in range(len(reaching) - 1, 0, -1):
            if reaching[node]:
                reaching[:-1] |= self._reads[node - 1]
        return reaching


class _Step(NamedTuple):
    """Some heads of a layer, its MLP, or the logits; and what their backward pass needs."""

    layer: Layer | None
    nodes: np.ndarray
    rows: slice
    source: Tensor
    result: Tensor
    scale: Tensor | None = None


class Run:
    """A circuit on a batch. ``final`` is the stream that the logits read [scored row, width].

    Args:
        differentiable: Keep what ``edge_gradients`` needs. An edge that is off has a gradient if its writer
            is fed and its reader is heard, so then all of those nodes are computed.
    """

    def __init__(self, batch: PairBatch, circuit: Circuit, *, differentiable: bool = False) -> None:
        self.batch, self.circuit, self.graph = batch, circuit, circuit.graph
        self._is_differentiable = differentiable
        is_computed = (np.logical_or if differentiable else np.logical_and)(circuit.is_fed, circuit.is_heard)
        is_computed[[0, -1]] = True
        self._is_computed = is_computed
        self._writers = torch.from_numpy(np.flatnonzero(is_computed[:-1]))
        self._readers = torch.from_numpy(np.flatnonzero(is_computed[self.graph.node_of_reader.numpy()]))
        self._place = np.cumsum(is_computed) - 1
        self._reader_place = np.searchsorted(self._readers.numpy(), _first_readers(self.graph))
        self._weights = circuit.weights[:, self._readers][:, :, self._writers]
        self._role_rows = batch.role_rows if len(circuit.weights) > 1 else [slice(0, len(batch.change))]
        self._changes = batch.change.new_empty(len(self._writers), *batch.change.shape)
        self._changes[0] = batch.change
        # Each reader's input, and after the backward pass its gradient.
        self._inputs = batch.change.new_empty(
            len(self._readers) if differentiable else 0, *batch.change.shape
        )
        self._steps: list[_Step] = []
        self.final = self._forward(is_computed)

    def without(self, role: int, reader: int, writer: int) -> Tensor:
        """The final stream with one edge cut. Only the nodes after that edge are computed again."""
        node = int(self.graph.node_of_reader[reader])
        if not (self._is_computed[node] and self._is_computed[writer]):
            return self.final
        edge = (
            role,
            int(self._reader_place[node] + reader - _first_readers(self.graph)[node]),
            int(self._place[writer]),
        )
        is_after = self.circuit.reached_from(node) & self._is_computed
        places = self._place[:-1][is_after[:-1]]
        weight, changes = self._weights[edge].clone(), self._changes[places]
        self._weights[edge] = 0
        final = self._forward(is_after)
        self._weights[edge], self._changes[places] = weight, changes
        return final

    def _forward(self, is_due: np.ndarray) -> Tensor:
        for layer in self.batch.network.layers:
            first, count = self.graph.first_node(layer.number), len(layer.units)
            if len(heads := np.flatnonzero(is_due[first : first + count])):
                self._heads(layer, first + heads, torch.from_numpy(heads))
            if self.graph.has_mlps and is_due[first + count]:
                self._mlp(layer, first + count)
        logits, scored = np.array([len(is_due) - 1]), self.batch.rows.scored
        final = (
            self._read(logits, 1, self.batch.final, scored)[0].clone().requires_grad_(self._is_differentiable)
        )
        self._note(_Step(None, logits, scored, final, final))
        return final

    def _readers_of(self, nodes: np.ndarray, count: int) -> np.ndarray:
        return (self._reader_place[nodes, None] + np.arange(count)).ravel()

    def _blocks(self, rows: slice) -> list[tuple[int, slice, slice]]:
        """Each role with its part of some rows: as rows of the batch, and counted from the first of them."""
        start = rows.start or 0
        parts = [(role, max(span.start, start), span.stop) for role, span in enumerate(self._role_rows)]
        return [(role, slice(a, b), slice(a - start, b - start)) for role, a, b in parts if a < b]

    def _read(self, nodes: np.ndarray, count: int, stream: Tensor, rows: slice) -> Tensor:
        """The inputs of the ``count`` readers of each node [reader, row, width]."""
        readers, earlier = self._readers_of(nodes, count), int(self._place[nodes[0]])
        if self._is_differentiable:
            inputs = self._inputs[readers[0] : readers[-1] + 1, rows].copy_(stream)
        else:
            inputs = stream.repeat(len(readers), 1, 1)
        for role, in_batch, in_rows in self._blocks(rows):
            changes = self._changes[:earlier, in_batch].flatten(1)
            inputs[:, in_rows].view(len(readers), -1).addmm_(self._weights[role, readers, :earlier], changes)
        return inputs

    def _heads(self, layer: Layer, nodes: np.ndarray, heads: Tensor) -> None:
        batch, baseline = self.batch, self.batch.baselines[layer.number]
        inputs = self._read(nodes, 3, baseline.stream, _ALL)
        units, scale = layer.units[heads].flatten(), layer.norm.scale(inputs)
        qkv = torch.addcmul(layer.bias[units], inputs @ layer.weight[units].mT, scale)
        with torch.set_grad_enabled(self._is_differentiable):
            positioned = layer.positioned(
                qkv.requires_grad_(self._is_differentiable).unflatten(0, (-1, 3)), batch.rows
            )
            given = [part[layer.groups[heads]] for part in batch.given[layer.number]]
            z = batch.rows.attend(layer.number, positioned, given)
        self._changes[self._place[nodes]] = (z - baseline.z[heads]) @ layer.writing[heads]
        self._note(_Step(layer, nodes, _ALL, qkv, z, scale))

    def _mlp(self, layer: Layer, node: int) -> None:
        batch, nodes = self.batch, np.array([node])
        is_last = layer is batch.network.layers[-1]
        needs_all = not is_last and (self._is_differentiable or self.circuit.is_attended[node])
        rows = _ALL if needs_all else batch.rows.scored
        stored = _ALL if is_last else rows
        stream = self._read(nodes, 1, batch.mlp_input(layer.number)[stored], rows)[0]
        has_gradient = self._is_differentiable and bool(self.circuit.is_heard[node])
        with torch.set_grad_enabled(has_gradient):
            source = stream.clone().requires_grad_() if has_gradient else stream
            output = layer.mlp(source)
        change = self._changes[self._place[node]]
        change[: rows.start or 0] = 0
        change[rows] = output - batch.baselines[layer.number].mlp_output[stored]
        self._note(_Step(layer, nodes, rows, source, output))

    def _note(self, step: _Step) -> None:
        if self._is_differentiable:
            self._steps.append(step)

    def edge_gradients(self, loss: Tensor) -> Tensor:
        """Of a function of ``final``, with respect to the weights [role or 1, edge]."""
        slopes = torch.zeros_like(self._weights)
        for step in reversed(self._steps):
            readers = self._readers_of(step.nodes, 1 if step.scale is None else 3)
            gradients = self._inputs[readers[0] : readers[-1] + 1]
            if step.scale is not None:
                self._through_heads(step, self._at_outputs(step.nodes, readers[-1] + 1), gradients)
            else:
                gradients.zero_()
                if step.layer is None:
                    gradients[0, step.rows] = torch.autograd.grad(loss, step.source)[0]
                elif step.result.requires_grad:
                    at_output = self._at_outputs(step.nodes, readers[-1] + 1)[0, step.rows]
                    gradients[0, step.rows] = torch.autograd.grad(step.result, step.source, at_output)[0]
            earlier = int(self._place[step.nodes[0]])
            for role, rows, _ in self._blocks(step.rows):
                changes = self._changes[:earlier, rows].flatten(1)
                slopes[role, readers, :earlier] = gradients[:, rows].flatten(1) @ changes.T
        whole = torch.zeros_like(self.circuit.weights)
        whole[:, self._readers[:, None], self._writers] = slopes
        return whole[:, self.graph.is_edge]

    def _at_outputs(self, nodes: np.ndarray, first_reader: int) -> Tensor:
        """The gradient at what some nodes write [node, row, width], from those of the readers they feed."""
        parts = []
        for role, rows, _ in self._blocks(_ALL):
            weights = self._weights[role, first_reader:][:, self._place[nodes]]
            parts.append(weights.T @ self._inputs[first_reader:, rows].flatten(1))
        return (parts[0] if len(parts) == 1 else torch.cat(parts, 1)).view(
            len(nodes), *self.batch.change.shape
        )

    def _through_heads(self, step: _Step, at_outputs: Tensor, inputs: Tensor) -> None:
        """Turn the inputs of some heads' readers into the gradients there."""
        layer, scale = step.layer, step.scale
        assert layer is not None and scale is not None
        heads = torch.from_numpy(step.nodes - self.graph.first_node(layer.number))
        units = layer.units[heads].flatten()
        [slope] = torch.autograd.grad(step.result, step.source, at_outputs @ layer.writing[heads].mT)
        along_scale = (slope * (step.source - layer.bias[units])).sum(-1, keepdim=True)
        inputs.mul_(-along_scale * layer.norm.shrinking(scale)).baddbmm_(slope * scale, layer.weight[units])
