"""Attention schemes: functions from prompts to prompts that set the mask and the positions."""

from collections.abc import Callable
from dataclasses import replace

import torch

from interp_icl.checks import one_of
from interp_icl.prompts.core import Prompts

Scheme = str | Callable[[Prompts], Prompts]


def causal(prompts: Prompts) -> Prompts:
    """Every token sees itself and all earlier tokens."""
    count, width = prompts.roles.shape
    return replace(prompts, mask=None, positions=torch.arange(width).expand(count, width))


SCHEMES: dict[str, Callable[[Prompts], Prompts]] = {"causal": causal}


def under(prompts: Prompts, scheme: Scheme | None) -> Prompts:
    """Apply a scheme. None leaves the prompts as they were made, which is the model's own scheme."""
    if scheme is None:
        return prompts
    if not callable(scheme):
        one_of("scheme", scheme, SCHEMES)
        scheme = SCHEMES[scheme]
    changed = scheme(prompts)
    return replace(changed, settings=changed.settings | {"scheme": getattr(scheme, "__name__", "custom")})
