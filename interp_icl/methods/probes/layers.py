"""What can be read from each layer?"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Unpack

import numpy as np
import torch
import torch.nn.functional as F
import xxhash
from torch import Tensor
from transformer_lens import TransformerBridge

from interp_icl import cluster
from interp_icl.checks import whole_number
from interp_icl.engine.calls import RunOptions, analysis
from interp_icl.engine.readouts import widen
from interp_icl.engine.runner import Engine
from interp_icl.engine.sources import activations
from interp_icl.learners.probes import Probe, fit_probes
from interp_icl.methods.heads.ablator import checked_heads
from interp_icl.methods.probes.targets import Target, from_examples, resolve
from interp_icl.models.loading import untrained_like
from interp_icl.progress import progress_bar
from interp_icl.prompts.core import Prompts, Scheme, digest, related
from interp_icl.results.heads import Head, head_name
from interp_icl.results.probes import PROBE, SHUFFLED, UNTRAINED, LayerProbes, ProbeMap, predictions

HELD_OUT = 0.3
MIN_GROUPS = 10
_TOKENS = {"last": "the last token", "inputs": "the input", "labels": "the label"}


@dataclass(frozen=True)
class _View:
    """One token of each prompt, and the prompts whose query and answer go with that token."""

    prompts: Prompts
    token: Tensor
    asked: Prompts
    name: str

    @classmethod
    def of(cls, prompts: Prompts, positions: str, example: int | None) -> "_View":
        if positions == "last":
            prompts = prompts if example is None else prompts.first(example)
            seen = "" if example is None else f" after {example} examples"
            return cls(prompts, prompts.token_at("last"), prompts, _TOKENS["last"] + seen)
        example = int(prompts.shots.min()) - 1 if example is None else example
        token = prompts.token_at(positions, example)
        name = f"{_TOKENS[positions]} of example {example}"
        if prompts.scheme != "causal":
            leak = (
                "its own label included"
                if prompts.scheme.startswith(("prefix", "context"))
                else "in any place"
            )
            name += f" (it sees what {prompts.scheme} lets it, {leak})"
        return cls(prompts, token, prompts.asking(example), name)

    @property
    def follows_its_examples(self) -> bool:
        """Whether the token has seen just the examples of ``asked``."""
        return self.asked is self.prompts or self.prompts.scheme.startswith("causal")


def _states(
    engine: Engine, prompts: Prompts, tokens: Sequence[Tensor], heads: Sequence[Head] | None
) -> Tensor:
    """[token, row, prompt, width] from one pass. The masks are in order of position."""
    layers = range(len(engine.model.blocks)) if heads is None else [layer for layer, _ in heads]
    places = [("resid_pre", 0), *(("resid_post" if heads is None else "z", layer) for layer in layers)]
    found = activations(engine, prompts, places, torch.stack(list(tokens)).any(0))
    units = [0] * len(places) if heads is None else [0, *(head for _, head in heads)]
    rows = [widen(own[:, unit].cpu()) for own, unit in zip(found, units, strict=True)]
    width = max(row.shape[1] for row in rows)
    states = torch.stack([F.pad(row, (0, width - row.shape[1])) for row in rows])
    return states.unflatten(1, (len(prompts), len(tokens))).permute(2, 0, 1, 3)


@analysis
def hidden_states(
    model: TransformerBridge,
    prompts: Prompts,
    *,
    positions: str = "last",
    example: int | None = None,
    heads: Iterable[Head] | None = None,
    scheme: Scheme | None = None,
    **options: Unpack[RunOptions],
) -> Tensor:
    """The states that ``probe_layers`` reads [row, prompt, width]. Narrower rows are padded with zeros."""
    engine, view = Engine(model, **options), _View.of(prompts.under(scheme), positions, example)
    return _states(engine, view.prompts, [view.token], _checked(model, heads))[0]


def _checked(model: TransformerBridge, heads: Iterable[Head] | None) -> list[Head] | None:
    return None if heads is None else checked_heads(model, heads)


@analysis
def probe_layers(
    model: TransformerBridge,
    prompts: Prompts,
    targets: Any = None,
    *,
    positions: str = "last",
    example: int | None = None,
    heads: Iterable[Head] | None = None,
    untrained: bool = False,
    groups: Any = None,
    scheme: Scheme | None = None,
    seed: int = 0,
    **options: Unpack[RunOptions],
) -> LayerProbes:
    """Fit a linear probe to the embedding and to each layer's output, and score it on held-out prompts.

    Args:
        targets: ``answer`` (the default), ``task``, ``weights``, ``preprocessed``, ``posterior``, an
            ``icl.learner``, an array with a row for each prompt, or a dict from each of a task's pairs to its
            value. Floats get ridge; the rest are classes.
        positions: ``last``, or the end of a demonstration's ``inputs`` or ``labels``. There, named targets
            treat that demonstration as the query.
        example: How many examples come before that token. By default as many as can.
        heads: Probe these heads' outputs in place of the residual stream.
        untrained: Add a control with freshly initialised weights. That takes a second model's memory.
        groups: A label for each prompt, equal for those that must stay on one side of the split. By default
            repeats of a query do, and repeats of a task unless it is the target.
    """
    engine, view = Engine(model, **options), _View.of(prompts.under(scheme), positions, example)
    [found] = _probe(engine, [view], targets, _checked(model, heads), untrained, groups, seed)
    return replace(found, settings=found.settings | {"positions": positions, "example": example})


def read_answers(engine: Engine, prompts: Prompts, seed: int) -> tuple[LayerProbes, Tensor]:
    """The default probes, and their predictions for all of the prompts, from one pass."""
    view = _View.of(prompts, "last", None)
    states = _states(engine, prompts, [view.token], None)
    [probes] = _probe(engine, [view], None, None, False, None, seed, [states])
    return probes, probes.predict(states[0])


@analysis
def probe_examples(
    model: TransformerBridge,
    prompts: Prompts,
    targets: Any = None,
    *,
    positions: str = "last",
    examples: Iterable[int] | None = None,
    heads: Iterable[Head] | None = None,
    untrained: bool = False,
    groups: Any = None,
    scheme: Scheme | None = None,
    seed: int = 0,
    **options: Unpack[RunOptions],
) -> ProbeMap:
    """``probe_layers`` for several values of ``example``; by default up to eleven, evenly spaced.

    ``inputs`` and ``labels`` take one pass in all, and ``last`` takes one for each number of examples.
    """
    engine, prompts = Engine(model, **options), prompts.under(scheme)
    most = int(prompts.shots.min()) - (positions != "last")
    fewest = int(from_examples(targets))
    spaced = torch.linspace(fewest, most, 11).round().long().tolist() if examples is None else examples
    counts = sorted({whole_number("Each of examples", count, 0, most) for count in spaced})
    whole_number("The number of examples to probe at", len(counts), 1)
    views = [_View.of(prompts, positions, count) for count in counts]
    found = _probe(engine, views, targets, _checked(model, heads), untrained, groups, seed)
    parts = dict(zip(map(str, counts), found, strict=True))
    return ProbeMap.of(
        parts,
        "examples seen" if views[0].follows_its_examples else "place of the example",
        token=_TOKENS[positions],
        **engine.describe(prompts),
    )


@analysis
def apply_probes(
    probes: LayerProbes,
    model: TransformerBridge,
    prompts: Prompts,
    targets: Any = None,
    *,
    scheme: Scheme | None = None,
    **options: Unpack[RunOptions],
) -> LayerProbes:
    """Score fitted probes, unchanged, on those of the prompts whose queries they were not fitted to.

    Give ``targets`` as when they were fitted.
    """
    engine, about = Engine(model, **options), probes.settings
    if scheme is None and prompts.scheme != (fitted := about["prompts"].get("scheme", "causal")):
        raise ValueError(
            f"These probes were fitted under {fitted}, not {prompts.scheme}. Say which with scheme=."
        )
    view = _View.of(prompts.under(scheme), about["positions"], about["example"])
    target = resolve(model, view.asked, targets, bool(probes.classes))
    if target.name != about["target"] or not (
        target.classes or target.values.shape[1] == probes.bias.shape[1]
    ):
        raise ValueError(
            f"These probes were fitted to {about['target']}. Pass that target, in the same form."
        )
    values = target.values
    if probes.classes:
        if not set(probes.classes) & set(target.classes):
            raise ValueError(f"These probes know the classes {probes.classes}, and none of {target.classes}.")
        values = torch.tensor([[*probes.classes, name].index(name) for name in target.classes])[values]
    repeated = _repeats_fitted(probes, view, targets)
    unseen = torch.ones(len(values), dtype=torch.bool) if repeated is None else ~repeated
    if unseen.sum() < 2:
        raise ValueError(
            f"The probes were fitted to the queries or functions of {int((~unseen).sum())} of these "
            f"{len(unseen)} prompts, which leaves too few to score. Give prompts with other queries."
        )
    guesses = probes.predict(_states(engine, view.prompts, [view.token], _checked(model, about["heads"]))[0])
    shuffled = _shuffled_within(values, unseen, about["seed"])
    errors, totals = zip(*(_errors(guesses, truth, unseen) for truth in (values, shuffled)), strict=True)
    origin = {"fitted_on": about.get("fitted_on") or {key: about[key] for key in ("model", "prompts")}}
    origin["left_out"] = None if repeated is None else int(repeated.sum())
    return replace(
        probes,
        errors=torch.stack(errors),
        totals=torch.stack(totals),
        groups=_groups(view, targets, None).where(unseen, -1),
        conditions=[PROBE, SHUFFLED],
        settings={key: about[key] for key in about if key != "edits"}
        | origin
        | engine.describe(view.prompts),
    )


def _is_identity(targets: Any) -> bool:
    """Whether the target is which task a prompt has, so that tasks must lie on both sides of a split."""
    return isinstance(targets, str) and targets in ("task", "posterior")


def _fingerprints(view: _View, with_function: bool) -> Tensor:
    """Of each prompt's query and, if it has parameters, of its function [prompt, 1 or 2]."""
    asked = view.asked
    columns = [asked.origin.questions(asked)]
    if with_function and (parameters := getattr(asked, "parameters", None)):
        flat = torch.cat([own.reshape(len(asked), -1).double() for own in parameters.values()], 1)
        columns.append([row.tobytes() for row in flat.numpy()])
    return torch.tensor([[xxhash.xxh3_64_intdigest(key) >> 1 for key in column] for column in columns]).T


def _repeats_fitted(probes: LayerProbes, view: _View, targets: Any) -> Tensor | None:
    """Which prompts the probes have met [prompt]. Probes of format 1 know only their very own prompts."""
    if probes.fitted is not None:
        return torch.isin(_fingerprints(view, not _is_identity(targets)), probes.fitted).any(1)
    same = (
        "fitted_on" not in probes.settings
        and view.prompts.describe()["digest"] == probes.settings["prompts"]["digest"]
    )
    return probes.groups < 0 if same else None


def _groups(view: _View, targets: Any, given: Any) -> Tensor:
    if given is None:
        return related(view.asked.queries, None if _is_identity(targets) else view.asked.origin.task_ids())
    if np.shape(given) != (len(view.prompts),):
        raise ValueError(f"groups needs one label for each of {len(view.prompts)} prompts.")
    return torch.from_numpy(np.unique(np.asarray(given), return_inverse=True)[1])


def _held_out(target: Target, groups: Tensor, seed: int) -> Tensor:
    """Whole groups, about ``HELD_OUT`` of them [prompt]."""
    distinct = groups.unique()
    if len(distinct) < MIN_GROUPS:
        raise ValueError(
            f"Too few samples: a probe takes at least {MIN_GROUPS} independent prompts, and there are "
            f"{len(distinct)}. Repeats of a query or of a task count once; groups= changes that."
        )
    order = torch.randperm(len(distinct), generator=torch.Generator().manual_seed(seed))
    held = torch.isin(groups, distinct[order[: round(HELD_OUT * len(order))]])
    for where, part in (("all", target.values), ("the training", target.values[~held])):
        if (part == part[0]).all():
            what = "has a single class" if target.classes else "is constant"
            raise ValueError(f"The target {what} over {where} prompts, so there is nothing to probe for.")
    return held


def _errors(guesses: Tensor, truth: Tensor, held: Tensor) -> tuple[Tensor, Tensor]:
    """Each probe's error [row, prompt], and what a score compares it with [prompt]."""
    if not truth.is_floating_point():
        return (guesses != truth).double(), torch.ones(len(truth), dtype=torch.float64)
    if (truth[held] == truth[held][0]).all():
        raise ValueError("The target is constant over the held-out prompts, so R^2 has no meaning.")
    truth = truth.double()
    return (guesses - truth).square().sum(-1), (truth - truth[held].mean(0)).square().sum(-1)


def _probe(
    engine: Engine,
    views: Sequence[_View],
    targets: Any,
    heads: Sequence[Head] | None,
    untrained: bool,
    given_groups: Any,
    seed: int,
    read: list[Tensor] | None = None,
) -> list[LayerProbes]:
    model, seed = engine.model, whole_number("seed", seed, 0)
    if from_examples(targets) and not views[0].follows_its_examples:
        raise ValueError(
            "That target is computed from the earlier examples, and under this scheme a demonstration sees "
            "others. Probe the last token, or pass an array."
        )
    final = resolve(model, views[-1].asked, targets)
    aims = [*(resolve(model, view.asked, targets, bool(final.classes)) for view in views[:-1]), final]
    groups = [_groups(view, targets, given_groups) for view in views]
    splits = [_held_out(aim, own, seed) for aim, own in zip(aims, groups, strict=True)]
    engines = [engine, *([Engine(untrained_like(model, seed), **vars(engine.options))] if untrained else [])]
    one_pass = all(view.prompts is views[0].prompts for view in views)
    read = read or [
        _states(e, views[0].prompts, [v.token for v in views], heads) for e in engines if one_pass
    ]
    rows = [f"layer {i}" for i in range(len(model.blocks))] if heads is None else list(map(head_name, heads))
    results = []
    with progress_bar(len(views), engine.options.progress) as bar:
        for index, (view, aim, own, held) in enumerate(zip(views, aims, groups, splits, strict=True)):
            states = [r[index] for r in read] or [
                _states(e, view.prompts, [view.token], heads)[0] for e in engines
            ]
            about: dict[str, Any] = {
                "target": aim.name,
                "score": "accuracy" if aim.classes else "R²",
                "token": view.name,
            }
            about |= {"heads": None if heads is None else [list(head) for head in heads], "seed": seed}
            results.append(
                LayerProbes(
                    **_fit(states, aim, own, held, seed),
                    rows=["embedding", *rows],
                    conditions=[PROBE, SHUFFLED, UNTRAINED][: 1 + len(engines)],
                    classes=aim.classes,
                    fitted=_fingerprints(view, given_groups is None and not _is_identity(targets))[
                        ~held
                    ].unique(),
                    settings=about | engine.describe(view.prompts),
                )
            )
            bar.update()
    return results


def _shuffled_within(values: Tensor, held: Tensor, seed: int) -> Tensor:
    """The targets shuffled among the held-out prompts, and among the others."""
    shuffled, generator = values.clone(), torch.Generator().manual_seed(seed)
    for side in (held, ~held):
        shuffled[side] = shuffled[side][torch.randperm(int(side.sum()), generator=generator)]
    return shuffled


def _fit(states: list[Tensor], target: Target, groups: Tensor, held: Tensor, seed: int) -> dict[str, Any]:
    """The tensors of ``LayerProbes``. ``states`` are the model's, and those of any untrained one."""
    shuffled = _shuffled_within(target.values, held, seed)
    cluster.require_same(lambda: digest(target.values, groups, held, shuffled))

    def fit_row(truths: list[Tensor], row: Tensor) -> tuple[Probe, Tensor]:
        """The probe for the first of ``truths``, and the predictions for each of them."""
        probes = fit_probes(row[~held], [y[~held] for y in truths], groups[~held], len(target.classes))
        guesses = [predictions(row[None], p.weight[None], p.bias[None], bool(target.classes)) for p in probes]
        return probes[0], torch.cat(guesses)

    scored = []
    fitted: dict[str, Any] = {}
    for own, truths in zip(states, ([target.values, shuffled], [target.values]), strict=False):
        probes, guesses = zip(
            *(found for _, found in cluster.spread(own, partial(fit_row, truths))), strict=True
        )
        scored += [_errors(g, truth, held) for g, truth in zip(torch.stack(guesses, 1), truths, strict=True)]
        fitted = fitted or {
            "weights": torch.stack([probe.weight for probe in probes]),
            "bias": torch.stack([probe.bias for probe in probes]),
            "penalties": torch.tensor([probe.penalty for probe in probes]),
        }
    errors, totals = (torch.stack(part) for part in zip(*scored, strict=True))
    return fitted | {"errors": errors, "totals": totals, "groups": groups.where(held, -1)}
