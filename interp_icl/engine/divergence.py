"""KL divergence from the run on other prompts."""

import copy
from dataclasses import replace

import torch
from torch import Tensor

from interp_icl.engine import readouts
from interp_icl.engine.fast.blocks import unembed
from interp_icl.engine.metrics import KL, Metric
from interp_icl.engine.readouts import Outputs, Readout, Scored
from interp_icl.engine.runner import Engine
from interp_icl.prompts.core import Prompts, digest


def kl_from(engine: Engine, clean: Prompts) -> Metric:
    """``kl`` from the run on ``clean``, for prompts that pair with those and have their answers."""
    [states] = engine.record(clean, [("resid_post", len(engine.model.blocks) - 1)], clean.scored)
    by_prompt = states[:, 0].split(clean.scored.sum(1).tolist())

    def compute(outputs: Outputs, scored: Scored) -> Tensor:
        against_clean = copy.copy(scored)
        final = torch.cat([by_prompt[index] for index in scored.ids.tolist()])
        against_clean.intact = unembed(engine.model, final[None])
        return readouts.KL.compute(outputs, against_clean)

    return replace(KL, built=Readout(f"kl from {digest(states)}", compute))  # type: ignore[call-arg]
