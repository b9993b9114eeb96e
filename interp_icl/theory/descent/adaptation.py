"""Fine-tune keys and values on each prompt's own demonstrations, without touching a weight.

A step of SGD changes a projection by a sum of outer products: of each token's gradient and its input. So the
tuned projection is the old one plus those terms, and each prompt of a batch can carry its own.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from interp_icl.engine.batches import Batch, Reads
from interp_icl.engine.borrowing import faster_forwards, hooked, replaced
from interp_icl.engine.fast.blocks import unembed
from interp_icl.engine.finite import NotFiniteError
from interp_icl.engine.jobs.dispatch import Found, Piece
from interp_icl.engine.placement import Editor
from interp_icl.engine.plain import forward
from interp_icl.engine.readouts import LOGPROB, Readout, Scored, widen
from interp_icl.engine.runner import Engine
from interp_icl.engine.sites import Place, hook_point
from interp_icl.models.anatomy import projection, weight_like
from interp_icl.prompts.core import Prompts

_Hooks = dict[nn.Module, Callable[[Tensor], Tensor]]


class _Projection:
    """One layer's keys or values, and the terms that tuning has added. Tensors are [prompt, token, ...]."""

    def __init__(self, model: Any, place: Place) -> None:
        self.points = projection(model, place).hook_in, hook_point(model, place)
        self.terms: tuple[Tensor, Tensor] | None = None

    def hooks(self) -> _Hooks:
        return dict(zip(self.points, (self._read, self._shift), strict=True))

    def squared_norm(self, slope: Tensor) -> Tensor:
        """Of the matrix's gradient in the last pass, from the gradient at its output [prompt]."""
        return ((self.input @ self.input.mT) * (slope @ slope.mT)).sum((1, 2))

    def add(self, step: Tensor) -> None:
        """Add the outer products of ``step`` and the last pass's input."""
        inputs = self.input
        if self.terms is not None:
            inputs = torch.cat([self.terms[0], inputs], 1)
            step = torch.cat([self.terms[1], step], 1)
        self.terms = inputs, step

    def _read(self, activation: Tensor) -> Tensor:
        self._live_input = widen(activation)
        self.input = self._live_input.detach()
        return activation

    def _shift(self, output: Tensor) -> Tensor:
        if self.terms is not None:
            inputs, steps = self.terms
            output = output + (self._live_input @ inputs.mT @ steps).view_as(output).to(output)
        if torch.is_grad_enabled() and not output.requires_grad:
            output = output.detach().requires_grad_()
        self.output = output
        return output


def _slopes(engine: Engine, batch: Batch, projections: list[_Projection], layer_causal: bool) -> list[Tensor]:
    """The gradient of each prompt's log-probability at each projection's output [prompt, token, width]."""
    model = engine.model
    scored = Scored(batch, weight_like(model).device)
    states = []

    def keep(state: Tensor) -> Tensor:
        states.append(state[batch.prompts.scored].to(scored.targets.device))
        return state

    hooks: _Hooks = {}
    if layer_causal:
        for layer in range(len(model.blocks)):
            hooks[hook_point(model, ("resid_pre", layer))] = Tensor.detach
            hooks[hook_point(model, ("resid_post", layer))] = keep
    with torch.enable_grad(), hooked(hooks):
        outputs = forward(Editor(model, batch, engine.standing, [], None), None)
        if layer_causal:
            outputs = unembed(model, torch.stack(states), whole=True)
        total = LOGPROB.compute(outputs, scored).sum()
        slopes = torch.autograd.grad(total, [matrix.output for matrix in projections])
    return [widen(slope).flatten(2) for slope in slopes]


@torch.inference_mode(False)
def adapted(
    engine: Engine,
    prompts: Prompts,
    rate: float,
    readout: Readout,
    reads: Reads | None = None,
    sizes: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """A step on each demonstration's label in turn; then the readout without demonstrations [prompt, ...].

    Also gives the norm of each step [prompt, step]. Given such ``sizes``, the steps have those norms and are
    layer-causal: each block learns from its own output, read through the final norm and the unembedding.
    """
    model = engine.model
    shots = int(prompts.shots.min())
    if prompts.output != "token" or shots < 1 or prompts.shots.max() > shots:
        raise ValueError("Fine-tuning takes text prompts that all have the same number of demonstrations.")
    lessons = [prompts.asking(index).zero_shot() for index in range(shots)]
    asked = prompts.zero_shot()
    depth = len(model.blocks)
    device = weight_like(model).device
    forwards = faster_forwards(engine.modules)
    layer_causal = sizes is not None

    def learn(projections: list[_Projection], ids: Tensor, index: int) -> Tensor:
        """Take the step on one demonstration, and give its norm [prompt]."""
        slopes = _slopes(engine, Batch(lessons[index], ids), projections, layer_causal)
        pairs = list(zip(projections, slopes, strict=True))
        squares = [matrix.squared_norm(slope).to(device) for matrix, slope in pairs]
        gradient_norm = torch.stack(squares).sum(0).sqrt()
        step_norm = rate * gradient_norm if sizes is None else sizes[ids, index].to(gradient_norm)
        factor = (step_norm / gradient_norm).where(gradient_norm != 0, 0)[:, None, None]
        for matrix, slope in pairs:
            matrix.add(factor.to(slope.device) * slope)
        return step_norm

    def tune(piece: Piece, advance: Callable[[float], None]) -> Found:
        projections = [_Projection(model, (site, layer)) for layer in range(depth) for site in "kv"]
        hooks = {point: hook for matrix in projections for point, hook in matrix.hooks().items()}
        norms = []
        with replaced(forwards), hooked(hooks):
            for index in range(shots):
                norms.append(learn(projections, piece.ids, index))
                advance(1 / shots)
            editor = Editor(model, Batch(asked, piece.ids), engine.standing, [], reads)
            values = readout.compute(forward(editor, None), Scored(editor.batch, device))[0]
        return Found(torch.column_stack([*norms, values]).cpu()[None], editor.finish())

    engine.note_plain("fine-tuning takes backward passes")
    longest = max([asked, *lessons], key=lambda version: int(version.lengths.sum()))
    unembedded = 2 * depth if layer_causal else 2  # with their gradients
    pieces = map(Piece, engine.planner.plain(longest, depth * (2 + shots // 8), reads, unembedded))
    [table] = engine.run(asked, pieces, tune, (prompts, rate, sizes), metric=readout.identity, reads=reads)
    return table[:, shots:].squeeze(1).clone(), table[:, :shots]


def converged(engine: Engine, prompts: Prompts, rate: float, *arguments: Any) -> tuple[Tensor, Tensor]:
    """``adapted``, refusing a run that has diverged."""
    with suppress(NotFiniteError):
        values, norms = adapted(engine, prompts, rate, *arguments)
        if values.isfinite().all():
            return values, norms
    engine.score(prompts.zero_shot(), [], LOGPROB)  # if the model is at fault, this says so
    raise ValueError(f"Fine-tuning diverged at the rate {rate:g}. Give a lower one.")
