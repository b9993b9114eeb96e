"""Turn the values that users give to edits into sources that the engine can look up."""

import copy
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from interp_icl.engine.batches import Batch
from interp_icl.engine.edits import Edit, Variant
from interp_icl.engine.sites import layers_with
from interp_icl.engine.sources import Donors, EachPrompt, Pairing, Reader, RoleMeans
from interp_icl.engine.values import From, Mean, Source
from interp_icl.prompts.core import Prompts

KnownMeans = dict[Any, list[RoleMeans]]


def bound(
    model: Any, reader: Reader, variants: Sequence[Variant], prompts: Prompts | None, known: KnownMeans
) -> Sequence[Variant]:
    """The variants with a source in place of each value that needs one. Equal values share theirs.

    Args:
        prompts: Those that the edits are for; None for standing edits, which may meet any.
        known: Means that the present analysis has computed. New ones are added.
    """
    users: dict[From | Mean | Tensor, list[Edit]] = defaultdict(list)
    for variant in variants:
        for edit in variant:
            if edit.needs_source:
                users[edit.value].append(edit)  # type: ignore[index]
    replacements: dict[Edit, Edit] = {}
    for value, edits in users.items():
        if isinstance(value, Mean):
            source: Source = _means(model, reader, value.reference, edits, prompts, known)
        else:
            source = _paired(reader, value, prompts)
        replacements |= {edit: _with_source(edit, source) for edit in edits}
    return [[replacements.get(edit, edit) for edit in variant] for variant in variants]


def _with_source(edit: Edit, source: Source) -> Edit:
    """A copy that is not checked again, since a sweep may have a hundred thousand edits."""
    changed = copy.copy(edit)
    vars(changed)["value"] = source
    return changed


def _paired(reader: Reader, value: From | Tensor, prompts: Prompts | None) -> Source:
    pairing = Pairing(
        len(value.reference if isinstance(value, From) else value), by_numbering=prompts is None
    )
    if prompts is not None:
        pairing.require(len(prompts))
    if isinstance(value, From):
        return Donors(reader, value.reference.numbered(), pairing)
    return EachPrompt(value, pairing)


def _means(
    model: Any,
    reader: Reader,
    reference: Prompts,
    edits: list[Edit],
    prompts: Prompts | None,
    known: KnownMeans,
) -> RoleMeans:
    """They are taken in every layer, since an analysis often comes back for more."""
    selected = None if prompts is None else Batch(prompts, torch.arange(len(prompts))).union(edits)
    arranged = reference if prompts is None else reference.attending_as(prompts)
    needed = RoleMeans.kinds_needed(arranged, prompts, selected)
    sites = sorted({edit.site for edit in edits})
    places = [(site, layer) for site in sites for layer in layers_with(model, site)]
    earlier = known.setdefault((model, reference, arranged.schemes, *reader.edits), [])
    for means in earlier:
        if means.covers(places, needed):
            return means
    earlier.append(RoleMeans(reader, arranged.numbered(), places, needed))
    return earlier[-1]
