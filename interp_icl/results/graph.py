"""The graph of a transformer: which parts write to the residual stream, which read it, and the edges."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

INPUT, LOGITS = "input", "logits"


@dataclass(frozen=True)
class Graph:
    """Nodes are named ``input``, ``a9.h6`` for a head, ``m0`` for an MLP, and ``logits``, as in MIB.

    Every node but ``logits`` is a writer. A head has the readers ``a9.h6<q>``, ``<k>`` and ``<v>``, and an
    MLP and ``logits`` have one each. An edge joins a writer to a later reader: ``a9.h6->a11.h10<q>``. Edges
    are numbered reader by reader.

    Attributes:
        heads: The number of heads in each layer.
        is_parallel: Whether a layer's MLP reads the stream before that layer's heads have written.
    """

    heads: tuple[int, ...]
    has_mlps: bool = True
    is_parallel: bool = False

    @cached_property
    def nodes(self) -> list[str]:
        """In the order in which they are computed. All but the last are the writers."""
        names = [INPUT]
        for layer, count in enumerate(self.heads):
            names += [f"a{layer}.h{head}" for head in range(count)]
            names += [f"m{layer}"] if self.has_mlps else []
        return [*names, LOGITS]

    @property
    def writers(self) -> list[str]:
        return self.nodes[:-1]

    @cached_property
    def readers(self) -> list[str]:
        parts = {node: ["<q>", "<k>", "<v>"] if ".h" in node else [""] for node in self.nodes[1:]}
        return [node + part for node, of_node in parts.items() for part in of_node]

    def first_node(self, layer: int) -> int:
        """The number of a layer's first head. Its other heads follow, and then its MLP."""
        return 1 + sum(self.heads[:layer]) + layer * self.has_mlps

    @cached_property
    def node_of_reader(self) -> Tensor:
        """[reader]"""
        numbers = {node: number for number, node in enumerate(self.nodes)}
        return torch.tensor([numbers[reader.partition("<")[0]] for reader in self.readers])

    @cached_property
    def layer_of_node(self) -> Tensor:
        """[node]. The input is in layer -1, and the logits come after the last layer."""
        sizes = torch.tensor([1, *(count + self.has_mlps for count in self.heads), 1])
        return torch.arange(-1, len(self.heads) + 1).repeat_interleave(sizes)

    @cached_property
    def is_edge(self) -> Tensor:
        """[reader, writer]"""
        layers = self.layer_of_node[self.node_of_reader].tolist()
        earlier = torch.tensor([self.first_node(layer) for layer in layers])
        if not self.is_parallel:
            is_mlp = torch.tensor([reader.startswith("m") for reader in self.readers])
            earlier = self.node_of_reader.where(is_mlp, earlier)
        return torch.arange(len(self.writers)) < earlier[:, None]

    @cached_property
    def ends(self) -> Tensor:
        """Each edge's reader and writer [edge, 2]."""
        return self.is_edge.nonzero()

    def __len__(self) -> int:
        return len(self.ends)

    def names(self, edges: Tensor | None = None) -> list[str]:
        """Of some edges, or of all."""
        ends = self.ends if edges is None else self.ends[edges]
        return [f"{self.nodes[writer]}->{self.readers[reader]}" for reader, writer in ends.tolist()]

    def numbers(self, names: Iterable[str]) -> Tensor:
        """Of edges given by name [edge]. An unknown name is an error."""
        writers = {name: number for number, name in enumerate(self.writers)}
        readers = {name: number for number, name in enumerate(self.readers)}
        counts = self.is_edge.sum(1).tolist()
        starts = [0, *self.is_edge.sum(1).cumsum(0).tolist()]
        numbers = []
        for name in names:
            writer, _, reader = (
                re.sub(r"\s", "", name).partition("->") if isinstance(name, str) else ("", "", "")
            )
            if writer not in writers or reader not in readers or writers[writer] >= counts[readers[reader]]:
                raise ValueError(
                    f"This model has no edge {name!r}. An edge leads from input, a head or an MLP to a later "
                    f"reader, as in {self.names(torch.tensor([0, len(self) - 1]))}."
                )
            numbers.append(starts[readers[reader]] + writers[writer])
        return torch.tensor(numbers, dtype=torch.long)
