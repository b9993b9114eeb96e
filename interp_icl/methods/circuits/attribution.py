"""What does each head and MLP write directly toward the answer?"""

from typing import Unpack

import torch
from torch import Tensor
from transformer_lens import TransformerBridge

from interp_icl.engine.calls import RunOptions, analysis
from interp_icl.engine.finite import require_finite
from interp_icl.engine.readouts import widen
from interp_icl.engine.runner import Engine
from interp_icl.engine.sources import activations
from interp_icl.engine.writes import head_writes, require_sum
from interp_icl.models.anatomy import UnsupportedError, head_counts
from interp_icl.models.writes import output_rows, read_through
from interp_icl.prompts.answers import decision
from interp_icl.prompts.core import Prompts, Scheme
from interp_icl.results.grids import Grid

_AT_ONCE = 64


@analysis
def attribute_logits(
    model: TransformerBridge,
    prompts: Prompts,
    *,
    scheme: Scheme | None = None,
    seed: int = 0,
    **options: Unpack[RunOptions],
) -> Grid:
    """Direct logit attribution at the last token [1, layer, head or MLP], with norms held at their scale.

    For tokens, a part's value is what it adds to the logit of the answer's first token, less the mean logit,
    before any soft cap. With few answers, that mean is over the wrong ones. If the answers all start alike,
    or with a lone space, the token after that is used. For regression it is what a part adds to the
    prediction, times the target's sign.
    """
    engine, prompts = Engine(model, **options), prompts.under(scheme)
    values, control = (
        torch.cat([_direct(engine.quiet(), own[i : i + _AT_ONCE]) for i in range(0, len(own), _AT_ONCE)], -1)
        for own in (prompts, prompts.random_labels(seed))
    )
    heads = max(head_counts(model))
    return Grid(
        values=values[None],
        control=control[None],
        control_name="the same on prompts with random labels",
        measures=["direct contribution"],
        rows=[str(layer) for layer in range(len(values))],
        columns=[*map(str, range(heads)), "MLP"][: values.shape[1]],
        names=["layer", "head"],
        heading="Direct attribution of the output",
        explanation=f"What each part writes toward {_aim(prompts)}. With the embedding and biases, the parts "
        "sum to that, which is an identity. Effects through later layers are not counted.",
        queries=prompts.queries,
        settings={"seed": seed} | engine.describe(prompts),
    )


def _aim(prompts: Prompts) -> str:
    if prompts.output == "number":
        return "the prediction times the target's sign"
    if prompts.origin.has_few_answers:
        return "the right answer's logit minus the wrong answers' mean, where they first differ"
    return "the logit of the answer's first token that is not blank, minus the mean logit"


def _direct(engine: Engine, prompts: Prompts) -> Tensor:
    model, (token, rivals) = engine.model, decision(prompts)
    counts, final = head_counts(model), ("resid_post", len(model.blocks) - 1)
    if not all(counts):
        raise UnsupportedError("Attribution needs attention in every layer, and this model is a hybrid.")
    sites = ["z", "attn_out", *([] if model.cfg.attn_only else ["mlp_out"])]
    places = [("resid_pre", 0), final, *((site, layer) for site in sites for layer in range(len(counts)))]
    found = dict(zip(places, activations(engine, prompts, places, token), strict=True))
    total = torch.stack(
        [widen(own) for (site, _), own in found.items() if site not in ("z", "resid_post")]
    ).sum(0)
    require_sum(
        total,
        found[final],
        model,
        "Attribution needs a residual stream that is the sum of its parts, and it is not",
    )
    targets = prompts.targets[token].to(found[final].device)
    numbers = targets.is_floating_point()
    direction = (
        output_rows(model, (targets * 0).long()) * targets.sign()[:, None]
        if numbers
        else output_rows(model, targets)
    )
    if any(rivals):  # the mean row cancels
        rows = output_rows(model, torch.tensor([token for wrong in rivals for token in wrong]))
        direction -= torch.stack(
            [own.sum(0) / max(1, len(own)) for own in rows.split(list(map(len, rivals)))]
        )
    direction = read_through(getattr(model, "ln_final", None), found[final][:, 0], direction)
    require_finite(direction, "The directions of the output")
    values = direction.new_full((len(counts), max(counts) + len(sites) - 2, len(prompts)), torch.nan)
    for layer, count in enumerate(counts):
        values[layer, :count] = torch.einsum(
            "phm,pm->hp", head_writes(model, layer, found["z", layer], found["attn_out", layer]), direction
        )
        if "mlp_out" in sites:
            values[layer, -1] = (found["mlp_out", layer][:, 0] * direction).sum(1)
    return values.cpu()
