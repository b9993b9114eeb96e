"""Can a language model find the informative arm of a bandit from a few examples?"""

from collections.abc import Sequence
from typing import Unpack

from transformer_lens import TransformerBridge

from interp_icl.checks import whole_number
from interp_icl.engine.branching import score_versions
from interp_icl.engine.calls import RunOptions, analysis
from interp_icl.engine.runner import Engine
from interp_icl.prompts.core import MAX_PROMPTS
from interp_icl.results.lines import Lines
from interp_icl.theory.bayes.bandit_prompts import bandit_prompts


@analysis
def informative_bandit(
    model: TransformerBridge,
    *,
    n: int = 64,
    shots: int | Sequence[int] = (0, 1, 3, 6),
    seed: int = 0,
    **options: Unpack[RunOptions],
) -> Lines:
    """The accuracy of naming a new instance's best arm, which only the informative arm's reward reveals."""
    engine, counts = (
        Engine(model, **options),
        sorted(
            {
                whole_number("Each of shots", k, 0, 999)
                for k in (shots if isinstance(shots, Sequence) else [shots])
            }
        ),
    )
    whole_number("The number of values in shots", len(counts), 1)
    size = whole_number("n", n, 1, MAX_PROMPTS), counts[-1], whole_number("seed", seed, 0)
    conditions = {
        "model": bandit_prompts(model, *size, hint=True, informative=True),
        "model, no hint": bandit_prompts(model, *size, hint=False, informative=True),
        "model, no informative arm": bandit_prompts(model, *size, hint=True, informative=False),
    }
    lines = {
        name: score_versions(engine, [own.prompts.first(k) for k in counts])
        for name, own in conditions.items()
    }
    return Lines.of(
        lines | {"exact posterior": conditions["model"].exact[counts]},
        counts,
        labels=["examples", "accuracy"],
        rates=[*lines],
        base="model",
        heading="The informative-arm bandit",
        explanation="Accuracy is over the whole number. The query hides the best arm. Copying one of its "
        "five rewards at random scores about 0.2, so only more than that shows that the arm was found.",
        settings={"seed": seed} | engine.describe(conditions["model"].prompts),
    )
