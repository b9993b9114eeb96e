"""Which heads feed which?"""

from collections.abc import Callable, Iterable
from typing import Unpack

import torch
from torch import Tensor
from transformer_lens import TransformerBridge

from interp_icl.checks import whole_number
from interp_icl.engine.calls import analysis
from interp_icl.engine.edits import fitted
from interp_icl.engine.jobs.dispatch import Found, Piece
from interp_icl.engine.readouts import Readout
from interp_icl.engine.runner import Engine
from interp_icl.methods.circuits.cutting import Path, batches, cut_paths
from interp_icl.methods.heads.ablator import AblationOptions, Ablator
from interp_icl.methods.heads.naming import checked_heads
from interp_icl.prompts.core import Prompts
from interp_icl.results.circuits import Circuit
from interp_icl.results.heads import Head

MAX_HEADS = 32
_OUTPUT = -1


@analysis
def patch_paths(
    model: TransformerBridge, prompts: Prompts, heads: Iterable[Head], **options: Unpack[AblationOptions]
) -> Circuit:
    """Cut each direct path from one of ``heads`` to a later one, or to the output.

    The options are those of ``ablate_heads``, and say what the path carries in place of the sender's output.
    Choose the heads on other prompts.
    """
    return circuit_among(Ablator.of(model, prompts, **options), checked_heads(model, heads))


def circuit_among(ablator: Ablator, heads: list[Head]) -> Circuit:
    whole_number("The number of heads in a circuit", len(heads), 1, MAX_HEADS)
    heads = sorted(heads)
    numbers = range(len(heads))
    edges = [[start, end] for start in numbers for end in numbers if heads[start][0] < heads[end][0]]
    edges += [[start, _OUTPUT] for start in numbers]
    paths = [(heads[start], None if end == _OUTPUT else heads[end]) for start, end in edges]
    bystanders = _bystanders(ablator, heads)
    controls = {path: (bystanders[path[0][0]], path[1]) for path in paths if path[0][0] in bystanders}
    engine = Engine(ablator.model, **ablator.options)
    effects = _path_effects(engine, ablator, list(dict.fromkeys([*paths, *controls.values()])))
    values = torch.stack([effects[path] for path in paths])
    return Circuit(
        values=values,
        control=torch.stack(
            [effects[controls[path]] if path in controls else values[0] * torch.nan for path in paths]
        ),
        heads=[list(head) for head in heads],
        edges=edges,
        queries=ablator.prompts.queries,
        settings=ablator.settings(engine.describe(ablator.prompts)),
    )


def _bystanders(ablator: Ablator, heads: list[Head]) -> dict[int, Head]:
    """For each layer, a random head that is not among these."""
    everyone = ablator.all_heads
    order = torch.randperm(len(everyone), generator=torch.Generator().manual_seed(ablator.seed))
    return {everyone[index][0]: everyone[index] for index in order if everyone[index] not in heads}


def _path_effects(engine: Engine, ablator: Ablator, paths: list[Path]) -> dict[Path, Tensor]:
    prompts = ablator.prompts
    senders = list(dict.fromkeys(sender for sender, _ in paths))

    def cut(piece: Piece, advance: Callable[[float], None]) -> Found:
        part = ablator.subset(piece.ids)
        ablations = engine.bound(part.prompts, [part.edits([sender]) for sender in senders])

        def run(version: Prompts, readout: Readout) -> Tensor:
            edits = [edit for [edit] in fitted(ablations, part.prompts, version)]
            return cut_paths(engine.quiet(), version, paths, dict(zip(senders, edits, strict=True)), readout)

        scores = ablator.metric.measure(run, part.prompts)
        advance(1)
        return Found(scores)

    [edits] = engine.bound(prompts, [ablator.edits(senders)])  # all processes compute any means together
    engine.obstacle(prompts, [*engine.standing, *edits], None)  # recorded even if no piece runs here
    rows = torch.arange(1 + len(paths))
    pieces = [Piece(ids, rows) for ids in batches(engine, prompts, paths, prompts.select(ablator.positions))]
    scores = engine.run(prompts, pieces, cut, (paths, edits), metric=ablator.metric.identity, journal=True)
    return dict(zip(paths, scores[1:] - scores[0], strict=True))
