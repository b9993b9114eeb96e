"""Where do some heads look?"""

from collections.abc import Iterable
from typing import Unpack

import torch
from torch import Tensor
from transformer_lens import TransformerBridge

from interp_icl.checks import check_result_size, whole_number
from interp_icl.engine.batches import Reads
from interp_icl.engine.calls import RunOptions, analysis
from interp_icl.engine.readouts import widen
from interp_icl.engine.runner import Engine
from interp_icl.engine.sites import Place
from interp_icl.methods.heads.naming import by_layer, checked_heads
from interp_icl.prompts.core import Prompts, Scheme
from interp_icl.results.attention import Attention
from interp_icl.results.heads import Head, head_name


@analysis
def attention_patterns(
    model: TransformerBridge,
    prompts: Prompts,
    heads: Iterable[Head],
    *,
    index: int = 0,
    scheme: Scheme | None = None,
    **options: Unpack[RunOptions],
) -> Attention:
    """The attention of ``heads`` on the prompt numbered ``index``."""
    index = whole_number("index", index, -len(prompts), len(prompts) - 1)
    engine = Engine(model, **options)
    prompt = prompts[index].under(scheme)
    chosen = checked_heads(model, heads)
    check_result_size(len(chosen) * int(prompt.lengths) ** 2)
    layers = dict(by_layer(chosen))
    read: dict[Place, Tensor] = {}
    places = [("pattern", layer) for layer in layers]
    engine.read(prompt, Reads(places, "all", lambda _, kept: read.update(kept), heads=layers))
    patterns = [read["pattern", layer][:, layers[layer].index(head)] for layer, head in chosen]
    return Attention(
        patterns=widen(torch.stack(patterns).cpu()),
        heads=[head_name(head) for head in chosen],
        tokens=prompt.token_names(),
        last=int(prompt.last[0]),
        settings=engine.describe(prompt),
    )
