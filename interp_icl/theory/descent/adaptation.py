"""Fine-tune keys and values on each prompt's own demonstrations, without touching a weight.

A step of SGD changes a projection by a sum of outer products: of each token's gradient and its input. So the
tuned projection is the old one plus those terms, and each prompt of a batch can carry its own.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from interp_icl.engine.borrowing import faster_forwards, hooked, replaced
from interp_icl.engine.fast.blocks import unembed
from interp_icl.engine.jobs.dispatch import Found, Piece
from interp_icl.engine.placement import Batch, Editor, Reads
from interp_icl.engine.plain import forward
from interp_icl.engine.readouts import LOGPROB, Readout, Scored, widen
from interp_icl.engine.runner import Engine
from interp_icl.engine.sites import hook_point
from interp_icl.models.anatomy import projection, weight_like
from interp_icl.prompts.core import Prompts


class _Projection:
    """One layer's keys or values, and the terms that tuning has added."""

    def __init__(self, model: Any, site: str, layer: int) -> None:
        self.points = projection(model, (site, layer)).hook_in, hook_point(model, (site, layer))
        self.terms: tuple[Tensor, Tensor] | None = None

    def add(self, inputs: Tensor, steps: Tensor) -> None:
        """Each [prompt, token, width]."""
        if self.terms is not None:
            inputs, steps = torch.cat([self.terms[0], inputs], 1), torch.cat([self.terms[1], steps], 1)
        self.terms = inputs, steps

    def hooks(self) -> dict[nn.Module, Callable[[Tensor], Tensor]]:
        return dict(zip(self.points, (self._read, self._shift), strict=True))

    def _read(self, x: Tensor) -> Tensor:
        self.x = widen(x)
        return x

    def _shift(self, y: Tensor) -> Tensor:
        if self.terms is not None:
            y = y + (self.x @ self.terms[0].mT @ self.terms[1]).view_as(y).to(y)
        self.y = y if y.requires_grad or not torch.is_grad_enabled() else y.detach().requires_grad_()
        return self.y


def _step(engine: Engine, batch: Batch, projections: list[_Projection], layer_causal: bool) -> list[Tensor]:
    """The gradient of each prompt's log-probability at each projection's output [prompt, token, width]."""
    model, states = engine.model, []
    scored = Scored(batch, weight_like(model).device)
    hooks: dict[nn.Module, Callable[[Tensor], Tensor]] = {}

    def keep(state: Tensor) -> Tensor:
        states.append(state[batch.prompts.scored].to(scored.targets.device))
        return state

    for layer in range(len(model.blocks)) if layer_causal else ():
        hooks[hook_point(model, ("resid_pre", layer))] = Tensor.detach
        hooks[hook_point(model, ("resid_post", layer))] = keep
    with torch.enable_grad(), hooked(hooks):
        outputs = forward(Editor(model, batch, engine.standing, [], None), None)
        outputs = unembed(model, torch.stack(states), whole=True) if layer_causal else outputs
        total = LOGPROB.compute(outputs, scored).sum()
        return [widen(g).flatten(2) for g in torch.autograd.grad(total, [own.y for own in projections])]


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
    model, shots = engine.model, int(prompts.shots.min())
    if prompts.output != "token" or shots < 1 or prompts.shots.max() > shots:
        raise ValueError("Fine-tuning takes text prompts that all have the same number of demonstrations.")
    lessons, asked = [prompts.asking(index).zero_shot() for index in range(shots)], prompts.zero_shot()
    longest = max([asked, *lessons], key=lambda own: int(own.lengths.sum()))
    home = weight_like(model).device
    engine.note_plain("fine-tuning takes backward passes")

    def work(piece: Piece, advance: Callable[[float], None]) -> Found:
        ids, norms = piece.ids, []
        projections = [_Projection(model, site, i) for i in range(len(model.blocks)) for site in "kv"]
        with hooked({point: hook for own in projections for point, hook in own.hooks().items()}):
            for index, lesson in enumerate(lessons):
                slopes = _step(engine, Batch(lesson, ids), projections, sizes is not None)
                pairs = [(own.x.detach(), g) for own, g in zip(projections, slopes, strict=True)]
                squares = [((x @ x.mT) * (g @ g.mT)).sum((1, 2)).to(home) for x, g in pairs]
                size = torch.stack(squares).sum(0).sqrt()
                norms.append(rate * size if sizes is None else sizes[ids, index].to(size))
                factor = (norms[-1] / size).where(size != 0, 0)[:, None, None]
                for own, (x, slope) in zip(projections, pairs, strict=True):
                    own.add(x, factor.to(slope.device) * slope)
                advance(1 / shots)
            editor = Editor(model, Batch(asked, ids), engine.standing, [], reads)
            outputs = forward(editor, None)
        values = readout.compute(outputs, Scored(editor.batch, home))[0]
        return Found(torch.column_stack([*norms, values]).cpu()[None], editor.finish())

    with engine.borrowed(asked, []), replaced(faster_forwards(engine.modules)):
        depth = len(model.blocks)
        unembedded = 2 * (1 if sizes is None else depth)  # with their gradients
        batches = engine.planner.plain(longest, depth * (2 + shots // 8), reads, unembedded)
        found = engine.dispatch(asked, map(Piece, batches), work, (prompts, rate, sizes), reads=reads)[0]
    return found[:, shots:].squeeze(1).clone(), found[:, :shots]
