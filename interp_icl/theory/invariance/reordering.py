"""Run the same prompts with their demonstrations in several orders, and compare the outputs."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from interp_icl.engine.metrics import Metric
from interp_icl.engine.readouts import ACCURACY, EACH_OUTPUT, SQUARED_ERROR, rescored
from interp_icl.engine.runner import Engine
from interp_icl.methods.scoring.rescoring import as_logits, one_pass_readout
from interp_icl.prompts.core import Prompts

_COPIES = 10  # of the outputs, while orders are compared
_SCORED = "outputs that are averaged over orders"


class Compared(NamedTuple):
    """``scores`` is [order, prompt], the given order first. The others are [prompt]."""

    scores: Tensor
    score_of_average: Tensor
    largest_change: Tensor
    flip_rate: Tensor
    largest_output: Tensor


def over_orders(
    engine: Engine,
    prompts: Prompts,
    orders: list[list[int]],
    metric: Metric | None = None,
    advance: Callable[[int], object] = lambda count: None,
) -> Compared:
    """Compare the given order with other ``orders``. The score is by default accuracy or squared error."""
    if metric is not None:
        one_pass_readout(metric, prompts, _SCORED)  # refuses before any work
    chunks = []
    for ids in engine.planner.holding_outputs(prompts, _COPIES):
        chunks.append(_compare(engine, prompts[ids], orders, metric))
        advance(len(ids))
    return Compared(*(torch.cat(field, -1) for field in zip(*chunks, strict=True)))


def _compare(engine: Engine, prompts: Prompts, orders: list[list[int]], metric: Metric | None) -> Compared:
    numbers = prompts.output == "number"
    usual = SQUARED_ERROR if numbers else ACCURACY
    readout = usual if metric is None else one_pass_readout(metric, prompts, _SCORED)
    scores, changes, flips = [], [], []

    def run(version: Prompts) -> Tensor:
        """Note the score, and give the predicted numbers or the log-probabilities."""
        outputs = engine.score(version, [], EACH_OUTPUT)[0]
        scores.append(rescored(readout, prompts, outputs))
        return outputs if numbers else outputs.log_softmax(2)

    given = run(prompts)
    total = given.clone() if numbers else given.exp()
    for order in orders:
        other = run(prompts.reordered(order))
        total += other if numbers else other.exp()
        changes.append((other - given).abs().amax((1, 2)))
        flips.append((other.argmax(2) != given.argmax(2)).any(1).to(other))
    average = total.div_(len(scores))
    return Compared(
        scores=torch.stack(scores),
        score_of_average=rescored(readout, prompts, average if numbers else as_logits(average)),
        largest_change=torch.stack(changes).amax(0),
        flip_rate=torch.stack(flips).mean(0),
        largest_output=given.abs().amax((1, 2)),
    )
