"""When does a small model's circuit form, and what does the model do before that?"""

import os
from typing import Any

import torch
from torch import Tensor
from transformer_lens import TransformerBridge

from interp_icl.engine.calls import analysis
from interp_icl.engine.edges.jobs import EdgeEngine, distance_name
from interp_icl.engine.metrics import fit
from interp_icl.engine.runner import Engine
from interp_icl.methods.circuits.discovery import find_circuit
from interp_icl.methods.circuits.edges import mask_of, paired
from interp_icl.methods.heads.scores import score_heads
from interp_icl.methods.scoring.development import over_checkpoints
from interp_icl.methods.scoring.regression import training_task
from interp_icl.methods.scoring.rules import rule_curves, rule_distances
from interp_icl.models.loading import load_model
from interp_icl.prompts.core import Prompts
from interp_icl.results.base import Result
from interp_icl.results.formation import FROM_A_RULE, Formation
from interp_icl.results.heads import Head, head_name
from interp_icl.results.report import Report
from interp_icl.results.values import Values
from interp_icl.tasks.tokens.task import TokenTask

_PATTERNS = "previous token", "induction"
_HEADS_OF_A_KIND = 2
_EDGES = 6

Quantities = dict[str, dict[str, Tensor]]
"""For each kind of quantity, its named values [prompt]."""


@analysis
def study_formation(
    run: str | os.PathLike[str],
    task: Any = None,
    *,
    n: int = 256,
    seed: int = 0,
    device: str = "cpu",
    progress: bool = True,
) -> Report:
    """The loss, the nearest rule, head scores and the circuit at each kept checkpoint of a small model's run.

    The heads and the edges that are followed are chosen in the final model, on other prompts.

    Args:
        task: By default the run's own. Item-label pairs get swapped labels, so that their rules differ.
    """
    final = load_model(run, device=device)
    if task is None:
        task = training_task(final)
        task = task.shifted(**task.telling_changes()) if isinstance(task, TokenTask) else task
    training = final.cfg.training_run
    prompts, others = (task.prompts(final, n, training["shots"], number) for number in (seed, seed + 1))
    late_shots = range(max(training["min_shots"], (training["shots"] + 1) // 2), training["shots"] + 1)
    scores = score_heads(final, others, seed=seed, progress=False)
    heads = {pattern: scores.top(_HEADS_OF_A_KIND, pattern) for pattern in _PATTERNS}
    results: dict[str, Result] = {}
    edges = []
    if not training.get("edits"):  # a graph of edges has no place for them
        results["circuit"] = circuit = find_circuit(final, others, seed=seed, progress=progress)
        edges = circuit.top(_EDGES)
    quantities: dict[str, str] = {}

    def measure(model: TransformerBridge) -> Values:
        found = (
            _behaviour(model, prompts, late_shots) if isinstance(task, TokenTask) else _loss(model, prompts)
        )
        found |= _head_scores(model, prompts, heads, seed) | _cuts(model, prompts, edges, seed)
        quantities.update({line: quantity for quantity, lines in found.items() for line in lines})
        rows = [values.double() for lines in found.values() for values in lines.values()]
        return Values(torch.stack(rows), {"line": list(quantities)}, prompts=prompts)

    lines = over_checkpoints(run, measure, device=device, progress=progress)
    formation = Formation(
        values=lines.values,
        x=lines.x,
        lines=list(quantities),
        quantities=list(quantities.values()),
        labels=["step", "value"],
        heading="What forms over training",
        explanation="Step 0 is the untrained model, which is the control. Heads and edges were chosen in the "
        "final model, on other prompts. A cut edge carries its value from a prompt with random labels.",
        queries=prompts.queries,
        settings={"seed": seed} | Engine(final).describe(prompts),
    )
    return Report(f"Formation in {final.cfg.model_name}", {"formation": formation} | results, "formation")


def _loss(model: TransformerBridge, prompts: Prompts) -> Quantities:
    [scores] = Engine(model, progress=False).sweep(prompts, [], fit(prompts))
    return (
        {"squared error": {"model": scores}} if prompts.output == "number" else {"loss": {"model": -scores}}
    )


def _behaviour(model: TransformerBridge, prompts: Prompts, shots: range) -> Quantities:
    errors = rule_curves(Engine(model, progress=False), prompts, shots)
    distances = rule_distances(model, prompts, shots=shots, progress=False)
    return {
        errors.settings["measure"]: {"model": errors.values[0].mean(0)},
        FROM_A_RULE: dict(zip(distances.lines, distances.values.mean(1), strict=True)),
    }


def _head_scores(
    model: TransformerBridge, prompts: Prompts, heads: dict[str, list[Head]], seed: int
) -> Quantities:
    scores = score_heads(model, prompts, seed=seed, progress=False)
    by_pattern = dict(zip(scores.measures, scores.values, strict=True))
    lines = {
        f"{head_name(head)}, {pattern}": by_pattern[pattern][head]
        for pattern in heads
        for head in heads[pattern]
    }
    return {"share of attention": lines}


def _cuts(model: TransformerBridge, prompts: Prompts, edges: list[str], seed: int) -> Quantities:
    """How far the output moves when each edge alone is cut."""
    if not edges:
        return {}
    pairs = paired(prompts, None, None, seed)
    runner = EdgeEngine(model, pairs, progress=False)
    masks = [~mask_of(runner.graph, pairs.roles, [edge]) for edge in edges]
    distances = runner.distances(pairs, runner.runs(masks))
    return {f"{distance_name(prompts)} from cutting an edge": dict(zip(edges, distances, strict=True))}
