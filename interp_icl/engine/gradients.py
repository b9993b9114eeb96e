"""Gradients of a metric with respect to activations, and first-order estimates of edits."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from interp_icl.checks import whole_number
from interp_icl.engine.batches import Batch, Reads
from interp_icl.engine.borrowing import faster_forwards, hooked, replaced
from interp_icl.engine.edits import Edit, fitted, resized
from interp_icl.engine.finite import require_finite
from interp_icl.engine.jobs.dispatch import Found, Piece
from interp_icl.engine.metrics import Metric
from interp_icl.engine.placement import Editor
from interp_icl.engine.plain import forward, within
from interp_icl.engine.readouts import Readout, Scored, widen
from interp_icl.engine.runner import Engine
from interp_icl.engine.sites import SITES, Place, heads_at
from interp_icl.models.anatomy import weight_like, windows
from interp_icl.prompts.core import Prompts

MAX_STEPS = 1000
_EMBEDDING = "resid_pre", 0


class Slopes(NamedTuple):
    """One batch's values [prompt], with activations and gradients in the shapes of their hook points."""

    batch: Batch
    values: Tensor
    activations: dict[Place, Tensor]
    gradients: dict[Place, Tensor]


class Way(NamedTuple):
    """Where gradients are averaged: at these shares of the way from a reference's embedding to the intact."""

    reference: Prompts
    shares: list[float]


class _Tapping(Editor):
    """Keeps the activation at some places as a node of the autograd graph. It may replace the embedding."""

    def __init__(
        self, engine: Engine, batch: Batch, tapped: Sequence[Place], embedding: Tensor | None = None
    ) -> None:
        super().__init__(engine.model, batch, engine.standing, [], Reads(tapped, "last", lambda *_: None))
        self.taps: dict[Place, Tensor] = {}
        self.embedding = embedding

    def visit(self, place: Place, tensor: Tensor) -> Tensor:
        tensor = super().visit(place, tensor)
        if place == _EMBEDDING and self.embedding is not None:
            tensor = self.embedding.to(tensor)
        if self.kept.pop(place, None) is not None:
            tensor = tensor.view_as(tensor) if tensor.requires_grad else tensor.detach().requires_grad_()
            self.taps[place] = tensor
        return tensor


def backward(
    engine: Engine,
    prompts: Prompts,
    places: Sequence[Place],
    readout: Readout,
    summarise: Callable[[Slopes], Found],
    about: Any = None,
    reads: Reads | None = None,
    *,
    journal: bool = False,
    way: Way | None = None,
) -> Tensor:
    """The values [row, prompt, ...] that ``summarise`` makes of each batch. Parameters get no gradient.

    Whatever else it keeps goes to ``reads.receive``.
    """
    model = engine.model
    engine.note_plain("gradients take a whole backward pass")

    def differentiate(piece: Piece, advance: Callable[[float], None]) -> Found:
        batch = Batch(prompts, piece.ids)
        if way is None:
            slopes = _slopes(engine, batch, places, readout)
        else:
            slopes = _slopes_along(way, engine, batch, places, readout)
        advance(1)
        require_finite(slopes.values, "The metric's values")
        summary = summarise(slopes)
        for part in (summary.values, *(summary.kept or {}).values()):
            require_finite(part, "The gradients")
        return summary._replace(values=summary.values.cpu())

    engine.check(prompts, [])
    batches = engine.planner.plain(prompts, len(model.blocks), Reads(places, "all", lambda *_: None))
    return engine.run(
        prompts,
        map(Piece, batches),
        differentiate,
        (places, about, way),
        metric=readout.identity,
        reads=reads,
        journal=journal,
    )


def _slopes(
    engine: Engine, batch: Batch, places: Sequence[Place], readout: Readout, embedding: Tensor | None = None
) -> Slopes:
    model, editor = engine.model, _Tapping(engine, batch, places, embedding)
    recomputed = () if engine.planner.keeps_all_blocks(batch.prompts) else model.blocks
    blocks = {block: partial(checkpoint, block.forward, use_reentrant=False) for block in recomputed}
    with torch.enable_grad(), replaced({**faster_forwards(engine.modules), **blocks}):
        values = readout.compute(forward(editor, None), Scored(batch, weight_like(model).device))[0]
        editor.finish()
        if not values.requires_grad:
            raise ValueError("The metric is not differentiable.")
        taps = dict(editor.taps)
        with hooked(editor.hooks()):  # for the blocks that are computed again
            gradients = torch.autograd.grad(values.sum(), [*taps.values()], materialize_grads=True)
    return Slopes(
        batch,
        values.detach(),
        {place: tap.detach().to(values.device) for place, tap in taps.items()},
        {place: gradient.to(values.device) for place, gradient in zip(taps, gradients, strict=True)},
    )


def _slopes_along(
    way: Way, engine: Engine, batch: Batch, places: Sequence[Place], readout: Readout
) -> Slopes:
    """The intact run's values and activations, with the mean of the gradients on the way."""
    tapped = [_EMBEDDING, *places]
    intact, other = (_Tapping(engine, side, tapped) for side in (batch, Batch(way.reference, batch.ids)))
    with replaced(faster_forwards(engine.modules)):
        forward(other, None)
        values = readout.compute(forward(intact, None), Scored(batch, weight_like(engine.model).device))[0]
    start, end = (side.taps[_EMBEDDING].detach() for side in (other, intact))
    means: dict[Place, Tensor] = {}
    for share in way.shares:
        gradients = _slopes(engine, batch, tapped, readout, start.lerp(end, share)).gradients
        means = {place: means.get(place, 0) + gradients[place] / len(way.shares) for place in places}
    return Slopes(
        batch, values, {place: intact.taps[place].detach().to(values.device) for place in places}, means
    )


def steps_toward_intact(steps: int) -> list[float]:
    """Where integrated gradients are taken, as shares of the way from the reference to the intact run."""
    return [step / steps for step in range(whole_number("steps", steps, 1, MAX_STEPS))]


def require_smooth(metric: Metric) -> None:
    if not metric.smooth:
        raise ValueError(f"The metric {metric.name} has no useful gradient. Use logprob, prob or logit_diff.")


def first_order(
    engine: Engine, prompts: Prompts, edits: Sequence[Edit], metric: Metric, way: Way | None = None
) -> Tensor:
    """Estimate a sweep over single heads from gradients [1 + head, prompt].

    Each edit covers a whole layer and gives one row for each of its heads. Row 0 is the exact metric.
    """
    require_smooth(metric)
    [edits] = engine.bound(prompts, [edits])

    def estimates(edits: Sequence[Edit], slopes: Slopes) -> Found:
        batch, values = slopes.batch, slopes.values
        editor = Editor(engine.model, batch, [], [edits], None)
        editor.focus(range(1), torch.arange(batch.prompts.roles.numel()))
        rows = [values[None]]
        for place, activation in slopes.activations.items():
            change = widen(editor.visit(place, activation)) - widen(activation)
            by_head = (change * slopes.gradients[place]).reshape(
                len(values), batch.width, heads_at(engine.model, place), -1
            )
            rows.append(values + by_head.sum((1, 3)).T)
        return Found(torch.cat(rows).T[None])

    def run(version: Prompts, readout: Readout) -> Tensor:
        [for_version] = fitted([edits], prompts, version)
        engine.check(version, for_version)
        places = [edit.place for edit in for_version]
        answered = way and way._replace(reference=way.reference.answering(version))
        summarise = partial(estimates, for_version)
        return backward(engine, version, places, readout, summarise, for_version, way=answered)[0].T

    return metric.measure(run, prompts)


def token_gradients(
    engine: Engine,
    prompts: Prompts,
    places: Sequence[Place],
    wanted: Tensor,
    metric: Metric,
    add: Callable[[Tensor, dict[Place, Tensor]], None],
    times_activation: bool = False,
) -> None:
    """Give ``add`` the slots of some ``wanted`` tokens, and terms of their gradients [token, head, width].

    A metric that compares answers of several tokens takes a pass for each. Its gradient is then the sum of
    theirs, each weighted as the metric depends on that pass.
    """
    require_smooth(metric)
    slots = (wanted.flatten().cumsum(0) - 1).view_as(wanted)
    for version, readout, weights in weighted_passes(engine, prompts, metric):
        shared = resized(wanted, version) & _same_tokens(prompts, version)
        added = torch.zeros(len(prompts), dtype=torch.bool)  # a resumed job may bring a prompt twice

        def at_tokens(slopes: Slopes, shared: Tensor = shared, weights: Tensor = weights) -> Found:
            batch, kept = slopes.batch, {}
            selected = batch.select(shared)
            factors = weights[batch.ids][selected.nonzero()[:, 0], None, None].to(slopes.values)
            for place, gradient in slopes.gradients.items():
                if times_activation:
                    gradient = gradient * slopes.activations[place]
                by_token = gradient.transpose(1, 2) if SITES[place[0]].has_keys else gradient
                rows = by_token.reshape(*selected.shape, heads_at(engine.model, place), -1)[selected]
                if SITES[place[0]].has_keys:
                    near = within(
                        windows(engine.model)[place[1]], batch.prompts.positions, batch.prompts.positions
                    )
                    seen = (batch.prompts.visible(layer=place[1]) & near)[selected]
                    rows = rows.where(seen[:, None].to(rows.device), 0)
                kept[place] = factors * rows
            return Found(slopes.values[None], kept)

        def receive(
            batch: Batch, terms: dict[Place, Tensor], shared: Tensor = shared, added: Tensor = added
        ) -> None:
            row, position = batch.select(shared).nonzero().T
            is_new = ~added[batch.ids[row]]
            add(
                slots[batch.ids[row], position][is_new],
                {place: rows[is_new] for place, rows in terms.items()},
            )
            added[batch.ids] = True

        about = weights, times_activation
        backward(
            engine, version, places, readout, at_tokens, about, Reads(places, shared, receive), journal=True
        )


def weighted_passes(
    engine: Engine, prompts: Prompts, metric: Metric
) -> list[tuple[Prompts, Readout, Tensor]]:
    """The passes that a metric takes, each with the metric's slope in that pass's value [prompt]."""
    if (readout := metric.readout(prompts)) is not None:
        return [(prompts, readout, torch.ones(len(prompts)))]
    passes = []

    def run(version: Prompts, readout: Readout) -> Tensor:
        passes.append((version, readout, engine.score(version, [], readout).clone().requires_grad_()))
        return passes[-1][2]

    with torch.inference_mode(False), torch.enable_grad():
        total = metric.measure(run, prompts).sum()
        slopes = torch.autograd.grad(total, [values for *_, values in passes])
    weighted = zip(passes, slopes, strict=True)
    return [(version, readout, slope[0]) for (version, readout, _), slope in weighted if slope.any()]


def _same_tokens(prompts: Prompts, version: Prompts) -> Tensor:
    """How far a version with other answers has the same tokens as the prompts [prompt, pos]."""
    width = min(prompts.roles.shape[1], version.roles.shape[1])
    equal = (prompts.inputs[:, :width] == version.inputs[:, :width]).reshape(len(prompts), width, -1).all(2)
    return resized(equal.cumprod(1).bool(), version) & version.real


def query_sensitivities(engine: Engine, prompts: Prompts) -> tuple[Tensor, Tensor]:
    """A small model's predictions [prompt], and their gradients with respect to the query [prompt, dim]."""
    reading = engine.model.embed.original_component.weight.detach()[
        :, : engine.model.original_model.reader.dim
    ]

    def joined(slopes: Slopes) -> Found:
        at_query = slopes.gradients[_EMBEDDING][slopes.batch.select("last")]
        return Found(torch.column_stack([slopes.values, at_query @ reading])[None])

    prediction = Readout("prediction", lambda outputs, _: outputs.whole[..., 0])
    columns = backward(engine, prompts, [_EMBEDDING], prediction, joined)[0].double()
    return columns[:, 0], columns[:, 1:]
