"""A user's metric on outputs that are not the model's own: tuned, averaged or exact ones."""

from typing import Any

import torch
from torch import Tensor

from interp_icl.engine.metrics import Metric
from interp_icl.engine.readouts import Readout
from interp_icl.prompts.core import Prompts


def one_pass_readout(metric: Metric, prompts: Prompts, scored: str) -> Readout:
    """What gives the metric from one set of outputs. ``scored`` names those outputs in a refusal."""
    readout = metric.readout(prompts)
    if readout is None:
        raise ValueError(
            f"On these prompts {metric.name} takes a pass for each possible answer, so it cannot score "
            f"{scored}. Leave metric= out, or give a function of the outputs and targets."
        )
    if readout.needs_intact:
        raise ValueError(
            f"{metric.name} compares an edited run with an intact one. It cannot score {scored}."
        )
    return readout


def as_logits(probabilities: Tensor) -> Tensor:
    """Log-probabilities that stay finite, as a model's outputs must."""
    return probabilities.clamp(min=torch.finfo(probabilities.dtype).tiny).log_()


def metric_settings(metric: Metric) -> dict[str, Any]:
    """For a result that holds other measures too, and so lists its rates one by one."""
    return {"metric": metric.name, "lower_is_better": metric.lower_is_better}
