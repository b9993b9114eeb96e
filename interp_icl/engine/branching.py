"""Merge passes over versions of the same prompts, so that what they share is computed once."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby

import torch
from torch import Tensor

from interp_icl.engine import readouts
from interp_icl.engine.batches import Batch
from interp_icl.engine.edits import Edit
from interp_icl.engine.plans import Pass
from interp_icl.engine.readouts import Outputs, Readout, Scored
from interp_icl.engine.sources import EachPrompt, RoleMeans
from interp_icl.engine.values import Source
from interp_icl.prompts.core import Prompts, digest
from interp_icl.prompts.trees import Tree, joined


def by_version(passes: Sequence[Pass]) -> list[Pass]:
    """Neighbours that run the same prompts as one pass, with their values side by side."""
    merged = []
    for prompts, group in groupby(passes, lambda step: step.prompts):
        first, *others = (step.readout for step in group)
        merged.append(Pass(prompts, readouts.together([first, *others]) if others else first))
    return merged


def as_tree(passes: Sequence[Pass], edits: Sequence[Edit]) -> Pass | None:
    """All as one pass, with their values side by side. None if an edit would mean something else there."""
    versions = [step.prompts for step in passes]
    if not all(version.is_causal for version in versions) or any(edit.has_mask for edit in edits):
        return None
    tree = joined(versions, same_roles=bool(edits))
    if not (_selections_agree(tree, versions, edits) and _sources_agree(tree, edits)):
        return None
    return Pass(tree.prompts, _of_branches(tree, passes))


def _selections_agree(tree: Tree, versions: Sequence[Prompts], edits: Sequence[Edit]) -> bool:
    """Whether every name that the edits use selects the same tokens in the tree as in each version."""
    names = {name for edit in edits for name in (edit.positions, edit.keys) if name is not None}
    if any(isinstance(edit.value, Source) for edit in edits):
        names.add("last")  # which has replacement values of its own
    for name in names:
        in_tree = tree.prompts.select(name)
        for version, places in zip(versions, tree.places, strict=True):
            if not torch.equal(in_tree.gather(1, places * version.real) & version.real, version.select(name)):
                return False
    return True


def _sources_agree(tree: Tree, edits: Sequence[Edit]) -> bool:
    """Other prompts' activations are matched by their place in an answer, which a tree does not show."""
    matched = {
        edit.positions
        for edit in edits
        if isinstance(edit.value, Source) and not isinstance(edit.value, RoleMeans | EachPrompt)
    }
    answers = tree.prompts.select("answer")
    return not any((tree.prompts.select(positions) & answers).any() for positions in matched)


def _of_branches(tree: Tree, passes: Sequence[Pass]) -> Readout:
    """Each pass's readout of its own branch."""

    @lru_cache(maxsize=1)  # a batch's variants come in several parts
    def branches(scored: Scored) -> list[tuple[Tensor, Scored]]:
        """For each pass, which of the batch's scored tokens are its own, and its targets there."""
        is_scored = tree.prompts.scored[scored.ids]
        rows = (is_scored.flatten().cumsum(0) - 1).view_as(is_scored)
        found = []
        for step, places in zip(passes, tree.places, strict=True):
            prompt, position = step.prompts.scored[scored.ids].nonzero().T
            tokens = rows[prompt, places[scored.ids[prompt], position]]
            found.append((tokens, Scored(Batch(step.prompts, scored.ids), scored.targets.device)))
        return found

    def compute(outputs: Outputs, scored: Scored) -> Tensor:
        values = []
        for step, (tokens, branch) in zip(passes, branches(scored), strict=True):
            branch.intact = scored.intact and scored.intact.at(tokens)
            values.append(step.readout.compute(outputs.at(tokens), branch))
        return readouts.side_by_side(values)

    whole = readouts.together([step.readout for step in passes])
    asked = digest(*tree.places, *(step.prompts.targets * step.prompts.scored for step in passes))
    return Readout(whole.identity and f"{whole.identity} of {asked}", compute, whole.needs_intact)
