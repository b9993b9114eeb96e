"""A circuit of edges as its pictures need it: what joins what, and at which tokens each node stands."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

PORTS = ("q", "k", "v")


@dataclass(frozen=True)
class Wire:
    """One edge.

    Attributes:
        port: The input of a head that it reaches, or nothing for an MLP and the logits.
        role: The place among the roles of the tokens that carry it.
        help: Its effect, signed so that helping is positive.
        is_clear: Whether that effect is exact, with an interval that leaves out zero.
    """

    writer: str
    reader: str
    port: str
    role: int
    help: float
    is_clear: bool


class Station(NamedTuple):
    """A node at the tokens of one role."""

    node: str
    role: int

    @property
    def is_head(self) -> bool:
        return ".h" in self.node

    @property
    def is_mlp(self) -> bool:
        return self.node.startswith("m")

    @property
    def is_end(self) -> bool:
        return self.node in ("input", "logits")


@dataclass(frozen=True)
class Wiring:
    """Ranked edges, of which each first few are a circuit.

    Attributes:
        layers: Of each node. The input comes before the first layer, and the logits after the last.
        kinds: Of the heads that have any.
    """

    wires: Sequence[Wire]
    roles: Sequence[str]
    layers: Mapping[str, int]
    kinds: Mapping[str, Sequence[str]]
    metric: str


def ends_of(wires: Sequence[Wire], last_role: int) -> list[tuple[Station, Station]]:
    """Where each wire starts and stops.

    Only keys and values lead from one token to another. Scores do not tell which token reads them, so they
    go to the role at which their head matters most, among those that are no earlier if there are any.
    An earlier role is possible since demonstrations take turns, but nothing comes after the last token.
    """
    weights: dict[str, dict[int, float]] = defaultdict(lambda: defaultdict(float))
    for wire in wires:
        weights[wire.writer][wire.role] += abs(wire.help)
        if wire.port == "q":
            weights[wire.reader][wire.role] += abs(wire.help)

    def reading_role(wire: Wire) -> int:
        if wire.port not in ("k", "v") or wire.role == last_role:
            return wire.role
        of_head = weights[wire.reader]
        return max(of_head, key=lambda role: (role >= wire.role, of_head[role]), default=wire.role)

    return [(Station(wire.writer, wire.role), Station(wire.reader, reading_role(wire))) for wire in wires]
