"""Can a language model find the informative arm of a bandit from a few examples?"""

from collections.abc import Sequence
from functools import partial
from typing import Unpack

from transformer_lens import TransformerBridge

from interp_icl.checks import whole_number
from interp_icl.engine.calls import RunOptions, analysis
from interp_icl.engine.metrics import ACCURACY, PROB, MetricLike, resolved
from interp_icl.engine.runner import Engine
from interp_icl.methods.scoring.rescoring import metric_settings
from interp_icl.prompts.core import MAX_PROMPTS
from interp_icl.results.lines import Lines
from interp_icl.theory.bayes.bandit_prompts import bandit_prompts


@analysis
def informative_bandit(
    model: TransformerBridge,
    *,
    n: int = 64,
    shots: int | Sequence[int] = (0, 1, 3, 6),
    metric: MetricLike = None,
    seed: int = 0,
    **options: Unpack[RunOptions],
) -> Lines:
    """The accuracy of naming a new instance's best arm, which only the informative arm's reward reveals.

    Args:
        metric: In place of accuracy. The exact posterior is shown beside ``accuracy`` and ``prob`` only.
    """
    engine = Engine(model, **options)
    listed = shots if isinstance(shots, Sequence) else [shots]
    counts = sorted({whole_number("Each of shots", count, 0, 999) for count in listed})
    whole_number("The number of values in shots", len(counts), 1)
    draw = partial(bandit_prompts, model, whole_number("n", n, 1, MAX_PROMPTS), counts[-1], seed)
    prompts, exact = draw(hint=True, informative=True)
    conditions = {
        "model": prompts,
        "model, no hint": draw(hint=False, informative=True).prompts,
        "model, no informative arm": draw(hint=True, informative=False).prompts,
    }
    metric = resolved(ACCURACY if metric is None else metric, prompts, model)
    lines = {
        name: engine.score_versions([asked.first(count) for count in counts], metric)
        for name, asked in conditions.items()
    }
    rates = list(lines) if metric.rate else []
    if metric in (ACCURACY, PROB):
        lines["exact posterior"] = exact[counts]
    return Lines.of(
        lines,
        counts,
        labels=["examples", metric.name],
        rates=rates,
        base="model",
        heading="The informative-arm bandit",
        explanation="The whole number is scored. The query hides the best arm. Copying one of its five "
        "rewards at random has an accuracy of about 0.2, so only more than that shows that the arm was "
        "found.",
        settings={"seed": seed} | metric_settings(metric) | engine.describe(prompts),
    )
