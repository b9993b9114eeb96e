"""What does each head and MLP write directly toward the answer?"""

from typing import Unpack

import torch
from torch import Tensor
from transformer_lens import TransformerBridge

from interp_icl.engine.calls import RunOptions, analysis
from interp_icl.engine.finite import require_finite
from interp_icl.engine.metrics import LOGIT_DIFF, MetricLike, fit, resolved
from interp_icl.engine.readouts import widen
from interp_icl.engine.runner import Engine
from interp_icl.engine.writes import head_writes, require_sum
from interp_icl.methods.references import control_prompts
from interp_icl.models.anatomy import UnsupportedError, head_counts
from interp_icl.models.writes import output_rows, read_through
from interp_icl.prompts.answers import Decision, decision
from interp_icl.prompts.core import Prompts, Scheme
from interp_icl.results.grids import Grid

_AT_ONCE = 64


@analysis
def attribute_logits(
    model: TransformerBridge,
    prompts: Prompts,
    *,
    metric: MetricLike = None,
    reference: Prompts | None = None,
    scheme: Scheme | None = None,
    seed: int = 0,
    **options: Unpack[RunOptions],
) -> Grid:
    """Direct logit attribution at the last token [1, layer, head or MLP], with norms held at their scale.

    For tokens, a part's value is what it adds to the logit of the answer's first token, less a mean logit,
    before any soft cap. If the answers all start alike, or with a lone space, the token after that is used.
    For regression it is what a part adds to the prediction, times the target's sign.

    Args:
        metric: With ``logit_diff`` that mean is over the foil or the wrong labels, which is the default if
            there are any. With ``logprob`` it is over the vocabulary. No other metric is a sum of parts.
        reference: The prompts whose attribution is the control; by default with random labels.
    """
    engine = Engine(model, **options).quiet()
    prompts = prompts.under(scheme)
    identity = resolved(metric, prompts, model).identity
    if identity not in (LOGIT_DIFF.identity, fit(prompts).identity):
        raise ValueError("Attribution splits an output into a sum, so its metric is logit_diff or logprob.")
    against_rivals = identity == LOGIT_DIFF.identity

    def contributions(version: Prompts) -> Tensor:
        batches = (version[start : start + _AT_ONCE] for start in range(0, len(version), _AT_ONCE))
        return torch.cat([_direct(engine, batch, against_rivals) for batch in batches], -1)[None]

    engine.check(prompts, [])
    values = contributions(prompts)
    control = control_prompts(prompts, reference, seed)
    compared = "prompts with random labels" if reference is None else "the reference prompts"
    return Grid(
        values=values,
        control=None if control is None else contributions(control),
        control_name=None if control is None else f"the same on {compared}",
        measures=["direct contribution"],
        helpful_sign=1,
        rows=[str(layer) for layer in range(len(model.blocks))],
        columns=[*map(str, range(max(head_counts(model)))), "MLP"][: values.shape[2]],
        names=["layer", "head"],
        heading="Direct attribution of the output",
        explanation=f"What each part writes toward {_aim(prompts, against_rivals)}. With the embedding and "
        "biases, the parts sum to that, which is an identity. Effects through later layers are not counted.",
        queries=prompts.queries,
        settings={"reference": reference and reference.describe(), "seed": seed} | engine.describe(prompts),
    )


def _aim(prompts: Prompts, against_rivals: bool) -> str:
    if prompts.output == "number":
        return "the prediction times the target's sign"
    if against_rivals:
        return "the right answer's logit minus the wrong answers' mean, where they first differ"
    return "the logit of the answer's first token that is not blank, minus the mean logit"


def _direct(engine: Engine, prompts: Prompts, against_rivals: bool) -> Tensor:
    """[layer, head or MLP, prompt]"""
    model = engine.model
    counts = head_counts(model)
    if not all(counts):
        raise UnsupportedError("Attribution needs attention in every layer, and this model is a hybrid.")
    layers = range(len(counts))
    has_mlps = not model.cfg.attn_only
    writers = ["attn_out", "mlp_out"] if has_mlps else ["attn_out"]
    summands = [("resid_pre", 0), *((site, layer) for site in writers for layer in layers)]
    final = "resid_post", layers[-1]
    places = [*summands, final, *(("z", layer) for layer in layers)]
    decided = decision(prompts, against_rivals)
    read = dict(zip(places, engine.record(prompts, places, decided.token), strict=True))
    total = torch.stack([widen(read[place]) for place in summands]).sum(0)
    problem = "Attribution needs a residual stream that is the sum of its parts, and it is not"
    require_sum(total, read[final], model, problem)
    direction = read_through(
        getattr(model, "ln_final", None), read[final][:, 0], _direction(model, prompts, decided)
    )
    require_finite(direction, "The directions of the output")
    values = direction.new_full((len(counts), max(counts) + has_mlps, len(prompts)), torch.nan)
    for layer, count in enumerate(counts):
        writes = head_writes(model, layer, read["z", layer], read["attn_out", layer])
        values[layer, :count] = torch.einsum("phm,pm->hp", writes, direction)
        if has_mlps:
            values[layer, -1] = (read["mlp_out", layer][:, 0] * direction).sum(1)
    return values.cpu()


def _direction(model: TransformerBridge, prompts: Prompts, decided: Decision) -> Tensor:
    """What the final norm's output is multiplied by [prompt, width]."""
    targets = prompts.targets[decided.token]
    if prompts.output == "number":
        rows = output_rows(model, torch.zeros(len(targets), dtype=torch.long))
        return rows * targets.sign()[:, None].to(rows.device)
    direction = output_rows(model, targets)
    if any(decided.rivals):  # the mean row cancels
        rows = output_rows(model, torch.tensor([token for wrong in decided.rivals for token in wrong]))
        by_prompt = rows.split([len(wrong) for wrong in decided.rivals])
        direction -= torch.stack([wrong.sum(0) / max(1, len(wrong)) for wrong in by_prompt])
    return direction
