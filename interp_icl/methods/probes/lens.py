"""What would the model answer if it stopped after each layer?"""

from typing import Unpack

import torch
from torch import Tensor
from transformer_lens import TransformerBridge

from interp_icl.checks import whole_number
from interp_icl.engine import lens, metrics, readouts
from interp_icl.engine.calls import RunOptions, analysis
from interp_icl.engine.metrics import Metric, MetricLike
from interp_icl.engine.plans import Plan
from interp_icl.engine.readouts import Outputs, Readout, Scored
from interp_icl.engine.runner import Engine
from interp_icl.methods import references
from interp_icl.models.anatomy import output_count
from interp_icl.prompts.answers import decision
from interp_icl.prompts.core import Positions, Prompts, Scheme, positions_name
from interp_icl.results.lens import LogitLens

MOST_TOP = 100


@analysis
def logit_lens(
    model: TransformerBridge,
    prompts: Prompts,
    *,
    positions: Positions = "last",
    metric: MetricLike = None,
    top: int = 5,
    reference: Prompts | None = None,
    scheme: Scheme | None = None,
    seed: int = 0,
    **options: Unpack[RunOptions],
) -> LogitLens:
    """The metric after the embedding and after each layer, through the final norm and the unembedding.

    Args:
        positions: At ``last`` the whole answer is scored, so the last row is what ``evaluate`` gives.
            Anywhere else, the value is the mean over those tokens of the metric of the answer's first token.
        metric: As for ``sweep``. ``kl`` is the divergence from the last layer's prediction.
        top: How many of the likeliest tokens to keep, at the last of each prompt's ``positions``.
        reference: The prompts on which the same lens is the control; by default with random labels.
    """
    engine = Engine(model, **options)
    prompts = prompts.under(scheme)
    record = metrics.resolved(metric, prompts, model)
    count = min(whole_number("top", top, 0, MOST_TOP), output_count(model)) * (prompts.output != "number")
    control = references.control_prompts(prompts, reference, seed, [positions])
    lens.require_plain_ending(engine, prompts)
    values, likeliest = _read(engine, prompts, positions, record, count)
    ids, probabilities = likeliest.split([count, count], 2)
    known, places = ids.long().unique(return_inverse=True)
    return LogitLens(
        values=values,
        control=None if control is None else _read(engine, control, positions, record, 0)[0],
        control_name=None if control is None else references.control_name(reference),
        top=places,
        probabilities=probabilities.contiguous(),
        tokens=prompts.origin.output_names(known),
        queries=prompts.queries,
        settings=record.settings()
        | {
            "positions": positions_name(positions),
            "reference": reference and reference.describe(),
            "seed": seed,
        }
        | engine.describe(prompts),
    )


def _read(
    engine: Engine, prompts: Prompts, positions: Positions, metric: Metric, top: int
) -> tuple[Tensor, Tensor]:
    """The metric [state, prompt], and ``_likeliest`` [state, prompt, number]."""
    extra = [_likeliest(top)] if top else []
    wanted = prompts.select(positions)
    if not wanted.any(1).all():
        raise ValueError(f"Some prompts have no {positions_name(positions)} positions.")
    if torch.equal(wanted, prompts.last_tokens()):
        plan = Plan.all_of([metric.plan(prompts), *(Plan.single(prompts, readout) for readout in extra)])
        passes = [lens.at_scored_tokens(engine, *step) for step in engine.merged(plan, prompts)]
        values, *likeliest = plan.value_of_merged(passes)
        return values, likeliest[0] if top else values.new_zeros(*values.shape, 0)
    readout = metric.first_token_readout(prompts)
    if readout is None:
        raise ValueError(
            f"Away from the last token, only the answer's first token is scored, and on these prompts that "
            f"does not tell {metric.name}. Use positions='last', or another metric."
        )
    asked = decision(prompts, against_rivals=False).token
    of_tokens = lens.at_other_tokens(engine, prompts, wanted, asked, readouts.together([readout, *extra]))
    counts = wanted.sum(1)
    totals = of_tokens.new_zeros(len(of_tokens), len(prompts)).index_add_(
        1, wanted.nonzero()[:, 0], of_tokens[..., 0]
    )
    return totals / counts, of_tokens[:, counts.cumsum(0) - 1, 1:]


def _likeliest(count: int) -> Readout:
    """At each prompt's first scored token: the numbers of the likeliest outputs, then their probabilities."""

    def compute(outputs: Outputs, scored: Scored) -> Tensor:
        logits = outputs.at(scored.counts.cumsum(0) - scored.counts).whole
        largest, ids = logits.topk(count)
        return torch.cat([ids.to(largest), (largest - logits.logsumexp(-1, keepdim=True)).exp()], -1)

    return Readout(f"top {count}", compute, width=2 * count)
