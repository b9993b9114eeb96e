"""Which exact rule does a small model of tokens follow, and how does its error compare with theirs?"""

from collections.abc import Callable, Sequence
from typing import Unpack

import torch
from torch import Tensor
from transformer_lens import TransformerBridge

from interp_icl.engine.calls import RunOptions, analysis
from interp_icl.engine.readouts import EACH_OUTPUT
from interp_icl.engine.runner import Engine
from interp_icl.methods.scoring.regression import checked_counts
from interp_icl.prompts.core import Prompts
from interp_icl.prompts.sequences import SequenceOrigin, Sequences
from interp_icl.results.curves import ErrorCurves, RuleDistances
from interp_icl.tasks.tokens.task import divergence

MODEL = "model"
_NUMBERS_AT_ONCE = 2**23

Measure = Callable[[dict[str, Tensor], Sequences, Tensor], dict[str, Tensor]]
"""From the model's and each rule's log-probabilities at some places, to named values [prompt, place]."""


@analysis
def rule_distances(
    model: TransformerBridge,
    prompts: Prompts,
    *,
    shots: Sequence[int] | None = None,
    **options: Unpack[RunOptions],
) -> RuleDistances:
    """The KL divergence of the model's prediction from each exact rule of a token task.

    Args:
        shots: The numbers of examples after which both predict the sequence; by default all that the
            model was trained with.
    """
    engine = Engine(model, **options)
    most = _origin(prompts).shots
    fewest = min(getattr(model.cfg, "training_run", {}).get("min_shots", 0), most)
    counts = checked_counts(range(fewest, most + 1) if shots is None else shots, most)

    def distances(logprobs: dict[str, Tensor], *_: object) -> dict[str, Tensor]:
        of_model = logprobs.pop(MODEL)
        return {name: divergence(of_rule.exp(), of_model) for name, of_rule in logprobs.items()}

    return RuleDistances.of(
        _measured(engine, prompts, counts, distances),
        counts,
        labels=["examples", "KL in nats"],
        heading="Distance from each exact rule",
        explanation="Predicting as a rule does is no proof that the model computes it in the same way.",
        log=True,
        queries=prompts.queries,
        settings=engine.describe(prompts),
    )


def rule_curves(engine: Engine, prompts: Prompts, shots: Sequence[int] | None) -> ErrorCurves:
    """``error_curves`` for a token task."""
    origin = _origin(prompts)
    counts = checked_counts(shots, origin.shots)

    def errors(logprobs: dict[str, Tensor], sequences: Sequences, places: Tensor) -> dict[str, Tensor]:
        return {
            name: origin.task.errors(predicted, sequences, places) for name, predicted in logprobs.items()
        }

    curves = _measured(engine, prompts, counts, errors)
    return ErrorCurves(
        values=torch.stack(list(curves.values())),
        shots=torch.tensor(counts),
        learners=list(curves),
        chosen={},
        best=None,
        condition=origin.task.name,
        queries=prompts.queries,
        settings={"error_scale": 1, "measure": origin.task.measure} | engine.describe(prompts),
    )


def _origin(prompts: Prompts) -> SequenceOrigin:
    if not isinstance(prompts.origin, SequenceOrigin):
        raise ValueError(
            "Exact rules belong to a token task, such as icl.MarkovChains. Draw the prompts from one."
        )
    if prompts.schemes or not prompts.is_causal:
        raise ValueError("The rules predict each token from all before it, so these prompts must be causal.")
    return prompts.origin


def _measured(engine: Engine, prompts: Prompts, counts: list[int], measure: Measure) -> dict[str, Tensor]:
    """Each of a measure's values [count, prompt], from some prompts at a time."""
    engine.check(prompts, [])
    task = _origin(prompts).task
    places = torch.tensor([task.pattern.asking(count) for count in counts])
    size = max(1, _NUMBERS_AT_ONCE // (task.numbers_per_token * prompts.roles.shape[1]))
    parts = []
    for ids in torch.arange(len(prompts)).split(size):
        part = prompts[ids]
        origin = _origin(part)
        logits = engine.score(part.arrange(origin.build(places.tolist())), [], EACH_OUTPUT)[0]
        of_rules = {name: shares.log() for name, shares in task.rules(origin.sequences, places).items()}
        parts.append(measure({MODEL: logits.double().log_softmax(2)} | of_rules, origin.sequences, places))
    return {name: torch.cat([part[name] for part in parts]).T for name in parts[0]}
