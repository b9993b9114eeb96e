"""The other prompts of an analysis: those that supply replacements, the corrupted run, or a control."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor

from interp_icl.engine.values import From, Mean
from interp_icl.prompts import corruption
from interp_icl.prompts.core import Positions, Prompts
from interp_icl.results.heads import OWN_REFERENCE

Method = Literal["mean", "resample", "zero"]
"""What an ablation puts in: the mean over reference prompts, the value on one of them, or zero."""


def under_schemes_of(prompts: Prompts, reference: Prompts) -> Prompts:
    """A given reference, attending as the prompts do."""
    if reference.schemes != prompts.schemes:
        for scheme in prompts.schemes:
            reference = reference.under(scheme)
    return reference


def ablation_reference(prompts: Prompts, method: Method, given: Prompts | None, seed: int) -> Prompts | None:
    """By default the same prompts without their task. Those that show no task are their own reference."""
    if method == "zero":
        if given is not None:
            raise ValueError("reference= is for method='mean' or 'resample'; zero ablation uses none.")
        return None
    if given is not None:
        return under_schemes_of(prompts, given)
    if prompts.shots.any():
        return prompts.random_labels(seed)
    if len(prompts.queries.unique()) < 2:
        raise ValueError(
            f"Prompts without demonstrations are their own reference, so {method} ablation of a single query "
            "would put back its own values. Give more prompts, reference=, or method='zero'."
        )
    reference = _of_other_queries(prompts, seed) if method == "resample" else prompts
    return replace(reference, settings=prompts.settings | {"control": OWN_REFERENCE})


def replacement(prompts: Prompts, method: Method, reference: Prompts | None) -> float | Mean | From:
    """The value of an edit that ablates. Resampling goes round a reference that has fewer prompts."""
    if reference is None:
        return 0.0
    return (
        Mean(reference) if method == "mean" else From(reference[torch.arange(len(prompts)) % len(reference)])
    )


def corrupted_run(prompts: Prompts, given: Prompts | None, seed: int) -> Prompts:
    """The prompts that patching starts from. They are scored on the answers of ``prompts``."""
    if given is not None:
        return under_schemes_of(prompts, given).answering(prompts)
    if prompts.shots.min() > 0:
        return with_wrong_labels(prompts, seed)
    if len(prompts.queries.unique()) < 2:
        raise ValueError("One query without demonstrations has no corrupted version. Give it as reference=.")
    others = _of_other_queries(prompts, seed).answering(prompts)
    return replace(others, settings=prompts.settings | {"control": OWN_REFERENCE})


def lined_up_reference(prompts: Prompts, given: Prompts | None, seed: int) -> Prompts:
    """The other run of an analysis that needs a counterpart of every token."""
    if given is not None:
        return corrupted_run(prompts, given, seed)
    if prompts.shots.min() < 1:
        raise ValueError(
            "Prompts without demonstrations have no labels to make random. Pass reference=, with a corrupted "
            "version of each prompt that has as many tokens."
        )
    return prompts.aligned_random_labels(seed)


def with_wrong_labels(prompts: Prompts, seed: int) -> Prompts:
    """The labels shuffled or, where a prompt has only one, replaced by a wrong one."""
    return prompts.corrupted(corruption.SHUFFLED if prompts.shots.min() > 1 else corruption.WRONG, seed)


def without_task(prompts: Prompts, seed: int, selections: Iterable[Positions] = ()) -> Prompts | None:
    """The prompts with random labels; None if they have no labels, or if a mask would not fit them."""
    if not prompts.shots.any():
        return None
    unrelated = prompts.random_labels(seed)
    return unrelated if carries_over(selections, prompts, unrelated) else None


def control_prompts(
    prompts: Prompts, given: Prompts | None, seed: int, selections: Iterable[Positions] = ()
) -> Prompts | None:
    """The prompts on which an analysis is repeated as its control, scored on the answers of ``prompts``."""
    if given is None:
        return without_task(prompts, seed, selections)
    control = corrupted_run(prompts, given, seed)
    require_carried(selections, prompts, control)
    return control


def control_name(given: Prompts | None) -> str:
    """What a result calls its repeat on ``control_prompts``."""
    return f"the same on {'prompts with random labels' if given is None else 'the reference prompts'}"


def require_carried(selections: Iterable[Positions], prompts: Prompts, other: Prompts) -> None:
    for name in (selection for selection in selections if not isinstance(selection, Tensor)):
        lacks_span = name in set(prompts.origin.span_names) - set(other.origin.span_names)
        if lacks_span or (prompts.select(name).any() and not other.select(name).any()):
            raise ValueError(
                f"The reference has no {name} tokens, and the prompts do. Choose other positions."
            )
    if not carries_over(selections, prompts, other):
        raise ValueError(
            "A position mask does not fit the other prompts of this analysis, whose tokens do not line up "
            "with the given ones. Give the positions as a role, or by another name."
        )


def carries_over(selections: Iterable[Positions], prompts: Prompts, other: Prompts) -> bool:
    """A name always does. A mask does only if the other prompts are laid out in the same way."""
    is_masked = any(isinstance(selection, Tensor) for selection in selections)
    return not is_masked or torch.equal(prompts.roles, other.roles)


def _of_other_queries(prompts: Prompts, seed: int) -> Prompts:
    """For each prompt, one of the others that asks another query."""
    distinct, query = prompts.queries.unique(return_inverse=True)
    cycle = torch.randperm(len(distinct), generator=torch.Generator().manual_seed(seed))
    following = cycle.roll(1)[cycle.argsort()]
    asked_by = query.new_zeros(len(distinct)).scatter_reduce_(0, query, torch.arange(len(query)), "amax")
    return prompts[asked_by[following[query]]]
