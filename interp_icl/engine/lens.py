"""Read out the residual stream after every layer, as if the model ended there."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from interp_icl.engine.batches import Batch, Reads
from interp_icl.engine.borrowing import evaluating
from interp_icl.engine.fast.blocks import unembed
from interp_icl.engine.finite import require_finite
from interp_icl.engine.readouts import EACH_OUTPUT, Readout, Scored
from interp_icl.engine.runner import Engine
from interp_icl.engine.sites import Place
from interp_icl.models.agreement import TOLERANCE, distance
from interp_icl.models.anatomy import UnsupportedError, weight_like
from interp_icl.prompts.core import Prompts


def at_scored_tokens(engine: Engine, prompts: Prompts, readout: Readout) -> Tensor:
    """A readout of each state [state, prompt, ...]."""
    found: dict[int, Tensor] = {}

    def receive(batch: Batch, read: dict[Place, Tensor]) -> None:
        values = _of_each_state(engine, _stacked(engine, read), batch, readout)
        found.update(zip(batch.ids.tolist(), values.unbind(1), strict=True))

    engine.read(prompts, Reads(_places(engine), prompts.scored, receive))
    return torch.stack([found[prompt] for prompt in range(len(prompts))], 1)


def at_other_tokens(
    engine: Engine, prompts: Prompts, wanted: Tensor, asked: Tensor, readout: Readout
) -> Tensor:
    """A readout [state, wanted token, ...] as if each wanted token stood where its prompt is ``asked``."""
    scored_there = replace(prompts, scored=asked)
    slots = (wanted.flatten().cumsum(0) - 1).view_as(wanted)
    found: dict[int, Tensor] = {}

    def receive(batch: Batch, read: dict[Place, Tensor]) -> None:
        row, position = batch.select(wanted).nonzero().T
        states = _stacked(engine, read)
        for tokens in torch.arange(len(row)).split(engine.planner.output_rows):
            owners = batch.ids[row[tokens]]
            values = _of_each_state(engine, states[:, tokens], Batch(scored_there, owners), readout)
            found.update(zip(slots[owners, position[tokens]].tolist(), values.unbind(1), strict=True))

    engine.read(prompts, Reads(_places(engine), wanted, receive))
    return torch.stack([found[slot] for slot in range(len(found))], 1)


def _places(engine: Engine) -> list[Place]:
    return [("resid_pre", 0), *(("resid_post", layer) for layer in range(len(engine.model.blocks)))]


def _stacked(engine: Engine, read: dict[Place, Tensor]) -> Tensor:
    """[state, token, width]"""
    return torch.stack([read[place][:, 0] for place in _places(engine)]).to(weight_like(engine.model))


def _of_each_state(engine: Engine, states: Tensor, batch: Batch, readout: Readout) -> Tensor:
    """Only as many states are unembedded at once as the memory budget allows. The last counts as intact."""
    scored = Scored(batch, states.device)

    def parts() -> Iterator[Tensor]:
        scored.intact = unembed(engine.model, states[-1:])
        for some in states.split(max(1, engine.planner.output_rows // states.shape[1])):
            yield readout.compute(unembed(engine.model, some), scored).cpu()

    with torch.no_grad():
        values = torch.cat(list(parts()))
    require_finite(values, "The metric's values")
    return values


def require_plain_ending(engine: Engine, prompts: Prompts) -> None:
    """Refuse a model that does more after its last layer than a norm and the unembedding."""
    if engine.obstacle(prompts, [], None) is None:  # the fast path ends in that way, and has been checked
        return
    bare = engine.quiet()
    bare.standing = []
    prompt = replace(prompts[0], scored=prompts[0].last_tokens())
    [final] = bare.record(prompt, _places(engine)[-1:], prompt.scored)
    with evaluating(engine.modules):
        found = unembed(engine.model, final.to(weight_like(engine.model))).whole.cpu()
    if distance(found, bare.score(prompt, [], EACH_OUTPUT)[0]) > TOLERANCE[weight_like(engine.model).dtype]:
        raise UnsupportedError(
            f"The final norm and the unembedding do not give the outputs of {engine.model.cfg.architecture} "
            "from its last layer, so they cannot be trusted with the other layers."
        )
