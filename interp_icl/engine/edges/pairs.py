"""A batch of prompts beside its reference run, at only the tokens where the two can differ."""

from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from interp_icl.engine.batches import Batch
from interp_icl.engine.edges.network import Network, Trace
from interp_icl.engine.edges.tokens import Rows
from interp_icl.engine.fast.blocks import Blocks
from interp_icl.engine.fast.packing import downstream
from interp_icl.engine.readouts import Readout, Scored
from interp_icl.prompts.core import Prompts

_SHOWN = 10


class Pairs:
    """Prompts and a reference whose tokens line up.

    Attributes:
        live: The tokens that are scored, or that can see a difference between the two [prompt, pos].
        roles: The names of the kinds of live token, in the order of a prompt. The last is the scored ones.
        role: Each token's place in those [prompt, pos].
    """

    def __init__(self, prompts: Prompts, reference: Prompts, roles: list[str] | None = None) -> None:
        require_lined_up(prompts, reference)
        self.prompts, self.reference = prompts, reference
        differs = (prompts.inputs != reference.inputs).reshape(*prompts.roles.shape, -1).any(2) & prompts.real
        self.live = downstream(prompts, differs) | prompts.scored
        kinds = {"text": prompts.real}
        if prompts.shots.any():
            kinds |= {name: prompts.select(name) for name in ("inputs", "template", "labels", "query")}
        else:
            kinds |= {"changed": differs} | {name: prompts.select(name) for name in prompts.origin.span_names}
        kinds["last"] = prompts.scored
        kind = torch.zeros_like(prompts.inputs, dtype=torch.long).reshape(*self.live.shape, -1)[..., 0]
        for number, tokens in enumerate(kinds.values()):
            kind = kind.masked_fill(tokens, number)
        self.roles = roles or _in_order(list(kinds), kind, self.live)
        self.role = torch.tensor([self.roles.index(name) if name in self.roles else 0 for name in kinds])[
            kind
        ]

    def __len__(self) -> int:
        return len(self.prompts)

    def __getitem__(self, ids: Tensor) -> "Pairs":
        return Pairs(self.prompts[ids], self.reference[ids], self.roles)

    def spread(self, most: int) -> "Pairs":
        """At most so many, from all over, since a file may be sorted."""
        return self[torch.linspace(0, len(self) - 1, min(most, len(self))).round().long()]

    def answered_as(self, version: Prompts) -> "Pairs":
        """The pairs for a version of the prompts that has other answers."""
        return (
            self if version is self.prompts else Pairs(version, self.reference.answering(version), self.roles)
        )


def _in_order(names: list[str], kind: Tensor, live: Tensor) -> list[str]:
    present = kind[live].unique().tolist()
    if "changed" in names:  # in free text, as they come; in a demonstration, inputs come before labels
        positions = torch.arange(kind.shape[1]).expand_as(kind).float()
        present = [
            *sorted(present[:-1], key=lambda number: positions[live & (kind == number)].mean()),
            present[-1],
        ]
    return [names[number] for number in present]


def require_lined_up(prompts: Prompts, reference: Prompts) -> None:
    width = min(prompts.roles.shape[1], reference.roles.shape[1])
    apart = prompts.lengths != reference.lengths
    for name in ("roles", "demos"):
        apart |= (getattr(prompts, name)[:, :width] != getattr(reference, name)[:, :width]).any(1)
    if numbers := apart.nonzero()[:, 0].tolist():
        listed = ", ".join(map(str, numbers[:_SHOWN])) + (", ..." if len(numbers) > _SHOWN else "")
        raise ValueError(
            f"The tokens of {len(numbers)} pairs do not line up with their reference: numbers {listed}, "
            "counted from 0. An edge carries a value from the same token of the other run, so both need the "
            "same number of tokens in each part. Leave those pairs out, or change their words."
        )


class Baseline(NamedTuple):
    """One layer of the reference run, at the live rows."""

    stream: Tensor
    z: Tensor
    mlp_output: Tensor


class PairBatch:
    """Some pairs, with what a circuit's run needs of their reference run.

    Attributes:
        rows: The live tokens, role by role.
        role_rows: The rows of each role.
        change: The intact embedding minus the reference's [row, width].
        given: For each layer, the keys and values of the tokens that are not live.
    """

    def __init__(self, network: Network, pairs: Pairs, ids: Tensor) -> None:
        self.network, self.batch = network, Batch(pairs.prompts, ids)
        prompts, reference = self.batch.prompts, pairs.reference[ids]
        live, role = (tensor[ids, : self.batch.width].flatten() for tensor in (pairs.live, pairs.role))
        tokens = live.nonzero()[:, 0]
        tokens = tokens[role[tokens].argsort(stable=True)]
        self.role = role[tokens]
        ends = torch.searchsorted(self.role, torch.arange(len(pairs.roles) + 1)).tolist()
        self.role_rows = [slice(start, stop) for start, stop in pairwise(ends)]
        blocks, intact = (
            Blocks(network.model, side.inputs[side.real], side.positions[side.real])
            for side in (reference, prompts)
        )
        self.rows = Rows(blocks, prompts, tokens)
        everything = Rows(blocks, prompts, torch.cat([self.rows.given, tokens]))
        embedded = network.centred(blocks.embedded[everything.among_real])
        self.final, traces = network.forward(embedded, everything, [[] for _ in network.layers])
        others = len(self.rows.given)
        self.change = network.centred(intact.embedded[self.rows.among_real]) - embedded[others:]
        self.baselines = [self._kept(trace, others, trace is traces[-1]) for trace in traces]
        self.given = [
            [
                part[:: len(layer.groups) // (int(layer.groups[-1]) + 1), :others].clone()
                for part in trace.keys_and_values
            ]
            for layer, trace in zip(network.layers, traces, strict=True)
        ]

    def _kept(self, trace: Trace, others: int, is_last: bool) -> Baseline:
        mlp_output = trace.mlp_output if is_last else trace.mlp_output[others:].clone()
        return Baseline(trace.stream[others:].clone(), trace.z[:, others:].clone(), mlp_output)

    def mlp_input(self, layer: int) -> Tensor:
        """In the reference run. The last layer has only the scored rows."""
        is_last = layer + 1 == len(self.baselines)
        if self.network.graph.is_parallel:
            return self.baselines[layer].stream[self.rows.scored if is_last else slice(None)]
        return (self.final if is_last else self.baselines[layer + 1].stream) - self.baselines[
            layer
        ].mlp_output

    def between(self, share: float) -> Tensor:
        """The embedding, this share of the way from the reference's to the intact one."""
        return self.baselines[0].stream + share * self.change

    @cached_property
    def intact_final(self) -> Tensor:
        with torch.no_grad():
            return self.network.forward(self.between(1), self.rows, self.given)[0]

    @cached_property
    def _scored(self) -> Scored:
        return Scored(self.batch, self.final.device)

    def measured(self, readout: Readout, final: Tensor) -> Tensor:
        """A readout [stream, prompt, ...] of one final stream or several."""
        if readout.needs_intact and self._scored.intact is None:
            self._scored.intact = self.network.outputs(self.intact_final)
            if self._scored.intact.fits:
                with torch.no_grad():
                    self._scored.intact.whole  # noqa: B018 (kept from now on)
        return readout.compute(self.network.outputs(final), self._scored)
