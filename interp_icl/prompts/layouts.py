"""Recognise the layout of bare input vectors, so that a small model can apply its own scheme to them."""

from functools import lru_cache

import torch
from torch import Tensor

from interp_icl.prompts.core import Prompts
from interp_icl.prompts.vectors import Examples, Reader, VectorOrigin, typed_labels

_SLACK = 0.1  # inputs may be perturbed, as for a finite difference


def recognised(reader: Reader, inputs: Tensor) -> Prompts | None:
    """One prompt with the mask and positions that ``inputs`` [prompt, token, feature] were made with.

    A token's last feature says whether it holds a label. None is for other inputs to a causal model.
    """
    flags = inputs[..., -1].detach().cpu()
    copies = 2 if reader.scheme.startswith("invicl") else 1
    shots = int((flags[0] > 0.5).sum()) // copies
    queries = inputs.shape[1] - copies * shots * reader.tokens_per_example
    if queries >= 0:  # without a query, the examples are laid out as they are before one
        like = _blank(reader, shots, max(1, queries))
        if (flags - like.inputs[:, : inputs.shape[1], -1]).abs().max() < _SLACK:
            return like
    if reader.scheme == "causal":
        return None
    raise ValueError(
        f"This model attends under the {reader.scheme} scheme, and cannot tell the examples from the queries "
        "in this input. Pass prompts.inputs, or give attention_mask [prompt, 1, query, key] and position_ids."
    )


@lru_cache(maxsize=4)
@torch.inference_mode(False)
def _blank(reader: Reader, shots: int, queries: int) -> Prompts:
    xs, ys = torch.zeros(1, shots + queries, reader.dim), torch.zeros(1, shots + queries)
    return VectorOrigin(reader, typed_labels(Examples(xs, ys, ys), reader.classes), shots).build()
