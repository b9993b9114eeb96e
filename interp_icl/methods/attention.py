"""Where do some heads look?"""

from collections.abc import Iterable
from typing import Any, Unpack

import torch
from torch import Tensor

from interp_icl.engine.metrics import widen
from interp_icl.engine.placement import Reads
from interp_icl.engine.sweep import Engine, RunOptions
from interp_icl.methods.ablator import checked_heads
from interp_icl.models.anatomy import Place
from interp_icl.prompts.core import Prompts, Scheme
from interp_icl.results.attention import Attention
from interp_icl.results.heads import Head, head_name


def attention_patterns(
    model: Any,
    prompts: Prompts,
    heads: Iterable[Head],
    *,
    index: int = 0,
    scheme: Scheme | None = None,
    **options: Unpack[RunOptions],
) -> Attention:
    """The attention of ``heads`` on the prompt numbered ``index``."""
    engine, prompt = Engine(model, **options), prompts.under(scheme)[index]
    chosen = checked_heads(model, heads)
    found: dict[Place, Tensor] = {}
    engine.read(
        prompt, Reads([("pattern", layer) for layer, _ in chosen], "all", lambda _, kept: found.update(kept))
    )
    return Attention(
        patterns=widen(torch.stack([found["pattern", layer][:, head] for layer, head in chosen]).cpu()),
        heads=[head_name(head) for head in chosen],
        tokens=prompt.token_names(),
        last=int(prompt.last[0]),
        settings=engine.describe(prompt),
    )
