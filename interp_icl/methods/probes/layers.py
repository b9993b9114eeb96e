"""What can be read from each layer?"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Unpack

import torch
from torch import Tensor
from transformer_lens import TransformerBridge

from interp_icl.checks import whole_number
from interp_icl.engine.calls import RunOptions, analysis
from interp_icl.engine.runner import Engine
from interp_icl.methods.heads.ablator import checked_heads
from interp_icl.methods.probes import splits
from interp_icl.methods.probes.fitting import Prober, errors_of
from interp_icl.methods.probes.sights import possible_examples, sight_of, token_name
from interp_icl.methods.probes.states import states_at
from interp_icl.methods.probes.targets import Targets, as_fitted, from_examples
from interp_icl.methods.scoring.regression import evenly_spaced
from interp_icl.prompts.core import Positions, Prompts, Scheme, positions_name
from interp_icl.results.heads import Head
from interp_icl.results.probes import PROBE, SHUFFLED, LayerProbes, ProbeMap


@analysis
def hidden_states(
    model: TransformerBridge,
    prompts: Prompts,
    *,
    positions: Positions = "last",
    example: int | None = None,
    heads: Iterable[Head] | None = None,
    scheme: Scheme | None = None,
    **options: Unpack[RunOptions],
) -> Tensor:
    """The states that ``probe_layers`` reads [row, prompt, width]. Narrower rows are padded with zeros."""
    engine = Engine(model, **options)
    sight = sight_of(prompts.under(scheme), positions, example)
    return states_at(engine, [sight], _checked(model, heads))[0]


def _checked(model: TransformerBridge, heads: Iterable[Head] | None) -> list[Head] | None:
    return None if heads is None else checked_heads(model, heads)


@analysis
def probe_layers(
    model: TransformerBridge,
    prompts: Prompts,
    targets: Targets = None,
    *,
    positions: Positions = "last",
    example: int | None = None,
    heads: Iterable[Head] | None = None,
    untrained: bool = False,
    groups: Any = None,
    scheme: Scheme | None = None,
    seed: int = 0,
    **options: Unpack[RunOptions],
) -> LayerProbes:
    """Fit a linear probe to the embedding and to each layer's output, and score it on held-out prompts.

    Args:
        targets: ``answer`` (the default), ``task``, ``weights``, ``preprocessed``, ``posterior``, an
            ``icl.learner``, an array with a row for each prompt, or a dict from each of a task's pairs to its
            value. Floats get ridge; the rest are classes.
        positions: A name or a mask, of which the last token in each prompt is read. If that token lies in
            one demonstration, as for ``inputs`` and ``labels``, named targets treat it as the query.
        example: How many examples come before that token. By default as many as can.
        heads: Probe these heads' outputs in place of the residual stream.
        untrained: Add a control with freshly initialised weights. That takes a second model's memory.
        groups: A label for each prompt, equal for those that must stay on one side of the split. By default
            repeats of a query do, and repeats of a task unless it is the target.
    """
    engine = Engine(model, **options)
    prober = Prober(engine, targets, _checked(model, heads), groups, whole_number("seed", seed, 0))
    [probes] = prober.probe([sight_of(prompts.under(scheme), positions, example)], untrained)
    where = {"positions": positions_name(positions), "example": example}
    return replace(probes, settings=probes.settings | where)


def read_answers(engine: Engine, prompts: Prompts, seed: int) -> tuple[LayerProbes, Tensor]:
    """The default probes, and their predictions for all of the prompts, from one pass."""
    prober = Prober(engine, seed=whole_number("seed", seed, 0))
    [task] = prober.tasks([sight_of(prompts, "last", None)])
    [states] = states_at(engine, [task.sight], None)
    probes = prober.fit(task, states)
    return probes, probes.predict(states)


@analysis
def probe_examples(
    model: TransformerBridge,
    prompts: Prompts,
    targets: Targets = None,
    *,
    positions: Positions = "last",
    examples: Iterable[int] | None = None,
    heads: Iterable[Head] | None = None,
    untrained: bool = False,
    groups: Any = None,
    scheme: Scheme | None = None,
    seed: int = 0,
    **options: Unpack[RunOptions],
) -> ProbeMap:
    """``probe_layers`` for several values of ``example``; by default up to eleven, evenly spaced.

    Tokens of the demonstrations take one pass in all. Others take one for each number of examples.
    """
    engine = Engine(model, **options)
    prober = Prober(engine, targets, _checked(model, heads), groups, whole_number("seed", seed, 0))
    prompts = prompts.under(scheme)
    if examples is None:
        fewest = 1 if from_examples(targets) else 0
        examples = evenly_spaced(
            [count for count in possible_examples(prompts, positions) if count >= fewest]
        )
    counts = sorted(
        {whole_number("Each of examples", count, 0, int(prompts.shots.min())) for count in examples}
    )
    whole_number("The number of examples to probe at", len(counts), 1)
    sights = [sight_of(prompts, positions, count) for count in counts]
    at_each_count = dict(zip(map(str, counts), prober.probe(sights, untrained), strict=True))
    axis = "examples seen" if sights[0].follows_its_examples else "place of the example"
    return ProbeMap.of(at_each_count, axis, token=token_name(positions), **engine.describe(prompts))


@analysis
def apply_probes(
    probes: LayerProbes,
    model: TransformerBridge,
    prompts: Prompts,
    targets: Targets = None,
    *,
    positions: Positions | None = None,
    scheme: Scheme | None = None,
    **options: Unpack[RunOptions],
) -> LayerProbes:
    """Score fitted probes, unchanged, on those of the prompts whose queries they were not fitted to.

    Args:
        targets: As when they were fitted.
        positions: By default those that they were fitted at. Probes that were fitted at a mask need one
            for these prompts.
    """
    engine = Engine(model, **options)
    about = probes.settings
    fitted_scheme = about["prompts"].get("scheme", "causal")
    if scheme is None and prompts.scheme != fitted_scheme:
        raise ValueError(
            f"These probes were fitted under {fitted_scheme}, not {prompts.scheme}. Say which with scheme=."
        )
    if positions is None:
        positions = about["positions"]
        if about["positions"].startswith("masked ("):
            raise ValueError("These probes were fitted at a mask. Pass one for these prompts as positions=.")
    sight = sight_of(prompts.under(scheme), positions, about["example"])
    truth = as_fitted(probes, model, sight.asked, targets)
    met = splits.met_in_fitting(probes, sight, targets)
    unseen = torch.ones(len(truth), dtype=torch.bool) if met is None else ~met
    if unseen.sum() < 2:
        raise ValueError(
            f"The probes were fitted to the queries or functions of {int((~unseen).sum())} of these "
            f"{len(unseen)} prompts, which leaves too few to score. Give prompts with other queries."
        )
    [states] = states_at(engine, [sight], _checked(model, about["heads"]))
    guesses = probes.predict(states)
    real = errors_of(guesses, truth, unseen)
    shuffled = errors_of(guesses, splits.shuffled_within(truth, unseen, about["seed"]), unseen)
    kept = {key: value for key, value in about.items() if key != "edits"}
    applied = {
        "positions": positions_name(positions),
        "token": sight.name,
        "fitted_on": about.get("fitted_on") or {"model": about["model"], "prompts": about["prompts"]},
        "left_out": None if met is None else int(met.sum()),
    }
    return replace(
        probes,
        errors=torch.stack([real.errors, shuffled.errors]),
        totals=torch.stack([real.totals, shuffled.totals]),
        groups=splits.group_numbers(sight.asked, targets).where(unseen, -1),
        conditions=[PROBE, SHUFFLED],
        settings=kept | applied | engine.describe(sight.prompts),
    )
