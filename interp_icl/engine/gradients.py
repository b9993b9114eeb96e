"""Gradients of a metric with respect to activations, and first-order estimates of edits."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from interp_icl.engine.borrowing import faster_forwards, replaced
from interp_icl.engine.edits import Edit
from interp_icl.engine.metrics import Metric, MetricLike, Scored, measure, widen
from interp_icl.engine.placement import Batch, Editor, Reads
from interp_icl.engine.plain import forward
from interp_icl.engine.sweep import Engine
from interp_icl.models.anatomy import Place, units, weight_like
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
    metric: Metric,
    receive: Callable[[Batch, Tensor, dict[Place, Tensor], list[dict[Place, Tensor]]], None],
) -> None:
    """Call ``receive(batch, metric values [prompt, ...], activations, gradients)`` for each batch.

    There is one dict of gradients for each number that the metric gives per prompt. Activations and
    gradients have the shape of their hook point. Parameters get no gradient.
    """
    if not metric.smooth:
        raise ValueError(f"The metric {metric.name} has no useful gradient. Use logprob, prob or logit_diff.")
    model, reads = engine.model, Reads(places, "last", lambda *_: None)
    engine.note_plain("gradients take a whole backward pass")
    with engine.borrowed(prompts, engine.standing) as advance:
        for ids in engine.planner.plain(prompts, len(model.blocks), reads):
            batch = Batch(prompts, ids)
            editor = _Tapping(model, batch, engine.standing, [], reads)
            with torch.enable_grad(), replaced(faster_forwards(engine.modules)):
                values = metric.compute(forward(editor, None), Scored(batch, weight_like(model).device))[0]
                editor.finish()
                if not values.requires_grad:
                    raise ValueError(f"The metric {metric.name} is not differentiable.")
                totals, taps = values.reshape(len(ids), -1).sum(0).unbind(), list(editor.taps.values())
                found = [torch.autograd.grad(t, taps, retain_graph=t is not totals[-1]) for t in totals]
            activations = {place: tap.detach() for place, tap in editor.taps.items()}
            receive(
                batch, values.detach(), activations, [dict(zip(editor.taps, g, strict=True)) for g in found]
            )
            advance(len(ids))


def first_order(engine: Engine, prompts: Prompts, edits: Sequence[Edit], metric: MetricLike) -> Tensor:
    """Estimate a sweep over single heads from one backward pass [1 + head, prompt].

    Each edit covers a whole layer and gives one row for each of its heads. Row 0 is the exact metric.
    """
    model, parts = engine.model, []

    def receive(
        batch: Batch, values: Tensor, seen: dict[Place, Tensor], grads: list[dict[Place, Tensor]]
    ) -> None:
        editor = Editor(model, batch, [], [edits], None)
        editor.focus(range(1), torch.arange(batch.prompts.roles.numel()))
        rows = [values[None]]
        for place, activation in seen.items():
            change = widen(editor.visit(place, activation)) - widen(activation)
            shape = (len(values), batch.width, units(model, place), -1)
            slopes = torch.stack([(change * grad[place]).reshape(shape).sum((1, 3)).T for grad in grads], -1)
            rows.append(values + slopes.reshape(-1, *values.shape))
        parts.append((batch.ids, torch.cat(rows).cpu()))

    def run(version: Prompts, direct: Metric) -> Tensor:
        engine.check(version, edits)
        parts.clear()
        gradients(engine, version, [edit.place for edit in edits], direct, receive)
        return torch.cat([rows for _, rows in parts], 1)[:, torch.cat([ids for ids, _ in parts]).argsort()]

    return measure(run, prompts, metric)


def query_sensitivities(engine: Engine, prompts: Prompts) -> tuple[Tensor, Tensor]:
    """A small model's predictions [prompt], and their gradients with respect to the query [prompt, dim]."""
    network, place, parts = engine.model.original_model, ("resid_pre", 0), []
    reading = engine.model.embed.original_component.weight.detach()[:, : network.reader.dim]

    def receive(batch: Batch, values: Tensor, _: Any, grads: list[dict[Place, Tensor]]) -> None:
        parts.append((batch.ids, values.cpu(), (grads[0][place][batch.select("last")] @ reading).cpu()))

    gradients(
        engine, prompts, [place], Metric("prediction", lambda outputs, _: outputs.whole[..., 0]), receive
    )
    ids, values, slopes = (torch.cat(column) for column in zip(*parts, strict=True))
    return values[ids.argsort()].double(), slopes[ids.argsort()].double()
