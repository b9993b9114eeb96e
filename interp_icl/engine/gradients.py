"""Gradients of a metric with respect to activations, and first-order estimates of edits."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from interp_icl.engine.borrowing import faster_forwards, hooked, replaced
from interp_icl.engine.edits import Edit, fitted
from interp_icl.engine.finite import require_finite
from interp_icl.engine.jobs.dispatch import Found, Piece
from interp_icl.engine.metrics import Metric
from interp_icl.engine.placement import Batch, Editor, Reads
from interp_icl.engine.plain import forward
from interp_icl.engine.readouts import Readout, Scored, widen
from interp_icl.engine.runner import Engine
from interp_icl.engine.sites import Place, heads_at
from interp_icl.models.anatomy import weight_like
from interp_icl.prompts.core import Prompts


class _Tapping(Editor):
    """Keeps the activation at each place that is read, as a node of the autograd graph."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.taps: dict[Place, Tensor] = {}

    def visit(self, place: Place, tensor: Tensor) -> Tensor:
        tensor = super().visit(place, tensor)
        if self.kept.pop(place, None) is not None:
            tensor = tensor.view_as(tensor) if tensor.requires_grad else tensor.detach().requires_grad_()
            self.taps[place] = tensor
        return tensor


def gradients(
    engine: Engine,
    prompts: Prompts,
    places: Sequence[Place],
    readout: Readout,
    summarise: Callable[[Batch, Tensor, dict[Place, Tensor], list[dict[Place, Tensor]]], Tensor],
    about: Any = None,
) -> Tensor:
    """``summarise(batch, metric values, activations, gradients)`` of all batches, each [prompt, ...].

    There is one dict of gradients for each number that the metric gives per prompt. Activations and
    gradients have the shape of their hook point. Parameters get no gradient.
    """
    model, reads = engine.model, Reads(places, "last", lambda *_: None)
    engine.note_plain("gradients take a whole backward pass")

    def work(piece: Piece, advance: Callable[[float], None]) -> Found:
        batch = Batch(prompts, piece.ids)
        editor = _Tapping(model, batch, engine.standing, [], reads)
        recomputed = () if engine.planner.keeps_all_blocks(batch.prompts) else model.blocks
        blocks = {block: partial(checkpoint, block.forward, use_reentrant=False) for block in recomputed}
        with torch.enable_grad(), replaced({**faster_forwards(engine.modules), **blocks}):
            values = readout.compute(forward(editor, None), Scored(batch, weight_like(model).device))[0]
            editor.finish()
            if not values.requires_grad:
                raise ValueError("The metric is not differentiable.")
            totals, taps = values.reshape(len(values), -1).sum(0).unbind(), dict(editor.taps)
            with hooked(editor.hooks()):  # for the blocks that are computed again
                found = [
                    torch.autograd.grad(t, [*taps.values()], retain_graph=t is not totals[-1]) for t in totals
                ]
        activations = {place: tap.detach().to(values.device) for place, tap in taps.items()}
        slopes = [
            {place: grad.to(values.device) for place, grad in zip(taps, own, strict=True)} for own in found
        ]
        advance(1)
        require_finite(values, "The metric's values")
        summary = summarise(batch, values.detach(), activations, slopes)
        require_finite(summary, "The gradients")
        return Found(summary.cpu()[None])

    with engine.borrowed(prompts, engine.standing):
        batches = engine.planner.plain(prompts, len(model.blocks), reads)
        return engine.dispatch(prompts, map(Piece, batches), work, (places, about), metric=readout.identity)[
            0
        ]


def first_order(engine: Engine, prompts: Prompts, edits: Sequence[Edit], metric: Metric) -> Tensor:
    """Estimate a sweep over single heads from one backward pass [1 + head, prompt].

    Each edit covers a whole layer and gives one row for each of its heads. Row 0 is the exact metric.
    """
    if not metric.smooth:
        raise ValueError(f"The metric {metric.name} has no useful gradient. Use logprob, prob or logit_diff.")
    model = engine.model

    def estimates(
        edits: Sequence[Edit],
        batch: Batch,
        values: Tensor,
        seen: dict[Place, Tensor],
        grads: list[dict[Place, Tensor]],
    ) -> Tensor:
        editor = Editor(model, batch, [], [edits], None)
        editor.focus(range(1), torch.arange(batch.prompts.roles.numel()))
        rows = [values[None]]
        for place, activation in seen.items():
            change = widen(editor.visit(place, activation)) - widen(activation)
            shape = (len(values), batch.width, heads_at(model, place), -1)
            slopes = torch.stack([(change * grad[place]).reshape(shape).sum((1, 3)).T for grad in grads], -1)
            rows.append(values + slopes.reshape(-1, *values.shape))
        return torch.cat(rows).transpose(0, 1)

    def run(version: Prompts, readout: Readout) -> Tensor:
        [own] = fitted([edits], prompts, version)
        engine.check(version, own)
        places = [edit.place for edit in own]
        return gradients(engine, version, places, readout, partial(estimates, own), own).transpose(0, 1)

    return metric.measure(run, prompts)


def query_sensitivities(engine: Engine, prompts: Prompts) -> tuple[Tensor, Tensor]:
    """A small model's predictions [prompt], and their gradients with respect to the query [prompt, dim]."""
    network, place = engine.model.original_model, ("resid_pre", 0)
    reading = engine.model.embed.original_component.weight.detach()[:, : network.reader.dim]

    def joined(batch: Batch, values: Tensor, _: Any, grads: list[dict[Place, Tensor]]) -> Tensor:
        return torch.cat([values[:, None], grads[0][place][batch.select("last")] @ reading], 1)

    prediction = Readout("prediction", lambda outputs, _: outputs.whole[..., 0])
    found = gradients(engine, prompts, [place], prediction, joined).double()
    return found[:, 0], found[:, 1:]
