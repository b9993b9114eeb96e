"""Are attention weights as sparse as the gradient-descent construction needs?"""

from collections.abc import Sequence

import torch
from transformer_lens import TransformerBridge

from interp_icl.checks import positive, whole_number
from interp_icl.engine.calls import analysis
from interp_icl.models.anatomy import attention_layers, describe_model, projection, weight_like
from interp_icl.models.weights import affine_map
from interp_icl.results.lines import Lines


@analysis
@torch.no_grad()
def weight_sparsity(
    model: TransformerBridge, thresholds: Sequence[float] = (1e-5, 1e-4, 1e-3, 1e-2, 1e-1)
) -> Lines:
    """The share of entries below each threshold in size. The last axis of the result is the layer."""
    limits = sorted(positive("Each threshold", value) for value in thresholds)
    whole_number("The number of thresholds", len(limits), 1)
    lines = {}
    layers = attention_layers(model)
    for name, site in {"W_Q": "q", "W_K": "k", "W_V": "v"}.items():
        shares, normal_shares = [], []
        for layer in layers:
            matrix = affine_map(projection(model, (site, layer)), weight_like(model))[0]
            sizes = matrix.float().abs()
            if not sizes.isfinite().all():
                raise ValueError(f"The model's {name} has NaN or infinite weights.")
            shares.append(torch.stack([(sizes < limit).float().mean() for limit in limits]).cpu())
            variance = sizes.square().mean().cpu()
            normal_shares.append((torch.tensor(limits) / (2 * variance).sqrt()).erf())
        lines[name] = torch.stack(shares, 1)
        lines[f"normal, of {name}'s size"] = torch.stack(normal_shares, 1)
    return Lines.of(
        lines,
        limits,
        labels=["threshold", "share of entries below it"],
        heading="Weight sparsity",
        explanation="Von Oswald's construction is almost all zeros. Sparsity depends on the basis, though: a "
        "rotated construction is dense, and computes the same.",
        settings={"model": describe_model(model), "over": f"{len(layers)} layers"},
    )
