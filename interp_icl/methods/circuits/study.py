"""Which heads feed which, and how much do they do alone?"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any, Unpack

import torch
from torch import Tensor
from transformer_lens import TransformerBridge

from interp_icl.checks import whole_number
from interp_icl.engine.calls import RunOptions, analysis
from interp_icl.engine.edits import Edit, fitted
from interp_icl.engine.jobs.dispatch import Found, Piece
from interp_icl.engine.metrics import MetricLike
from interp_icl.engine.readouts import Readout
from interp_icl.engine.sites import is_live
from interp_icl.methods.circuits import cutting as paths
from interp_icl.methods.circuits import interventions
from interp_icl.methods.circuits.attribution import attribute_logits
from interp_icl.methods.heads import ablation
from interp_icl.methods.heads.ablation import RANDOM_DRAWS, AblationOptions
from interp_icl.methods.heads.ablator import Ablator, checked_heads
from interp_icl.methods.heads.attention import attention_patterns
from interp_icl.methods.heads.pruning import retention
from interp_icl.methods.heads.scores import attention_shares, score_heads
from interp_icl.methods.scoring.evaluation import evaluate_controls
from interp_icl.models.anatomy import UnsupportedError, head_counts
from interp_icl.prompts.core import Prompts, Scheme, split_queries
from interp_icl.results.base import Result
from interp_icl.results.circuits import Circuit
from interp_icl.results.heads import Head
from interp_icl.results.report import Report

MAX_HEADS = 32
_SCREEN = 4  # gradients pick this many candidates for each head that is wanted


@analysis
def patch_paths(
    model: TransformerBridge, prompts: Prompts, heads: Iterable[Head], **options: Unpack[AblationOptions]
) -> Circuit:
    """Cut each direct path from one of ``heads`` to a later one, or to the output.

    The options are those of ``ablate_heads``, and say what the path carries in place of the sender's output.
    Choose the heads on other prompts.
    """
    return circuit_among(ablation.ablator(model, prompts, options), checked_heads(model, heads))


def circuit_among(setup: Ablator, heads: list[Head]) -> Circuit:
    whole_number("The number of heads in a circuit", len(heads), 1, MAX_HEADS)
    heads, everyone = sorted(heads), checked_heads(setup.engine.model, None)
    edges = [[i, j] for i, a in enumerate(heads) for j, b in enumerate(heads) if a[0] < b[0]]
    edges += [[i, -1] for i in range(len(heads))]
    order = torch.randperm(len(everyone), generator=torch.Generator().manual_seed(setup.seed))
    others = {everyone[i][0]: everyone[i] for i in order if everyone[i] not in heads}
    real = [(heads[i], heads[j] if j >= 0 else None) for i, j in edges]
    controls = [(others.get(sender[0]), receiver) for sender, receiver in real]
    wanted = list(dict.fromkeys((sender, to) for sender, to in real + controls if sender))
    engine, prompts = setup.engine, setup.prompts

    def work(piece: Piece, advance: Callable[[float], None]) -> Found:
        own = setup.subset(piece.ids)

        def run(version: Prompts, readout: Readout) -> Tensor:
            def cut(sender: Head) -> Edit:
                return fitted([own.edits([sender])], own.prompts, version)[0][0]

            return paths.patch_paths(engine.quiet(), version, wanted, cut, readout)

        found = setup.metric.measure(run, own.prompts)
        advance(1)
        return Found(found)

    with engine.borrowed(prompts, edits := setup.edits(heads)):
        engine.obstacle(prompts, [*engine.standing, *edits], None)  # recorded even if no piece runs here
    batches = paths.batches(engine, prompts, wanted, prompts.select(setup.positions))
    pieces = [Piece(ids, torch.arange(1 + len(wanted))) for ids in batches]
    rows = engine.dispatch(prompts, pieces, work, (wanted, edits), metric=setup.metric.identity, journal=True)
    effects: dict[Any, Tensor] = dict(zip(wanted, rows[1:] - rows[0], strict=True))
    return Circuit(
        values=torch.stack([effects[path] for path in real]),
        control=torch.stack([effects.get(path, rows[0] * torch.nan) for path in controls]),
        heads=[list(head) for head in heads],
        edges=edges,
        queries=prompts.queries,
        settings=setup.settings(),
    )


def _top_heads(setup: Ablator, count: int) -> list[Head]:
    """By exact effect. Where that costs a pass for each of many heads, gradients pick the candidates."""
    heads = checked_heads(setup.engine.model, None)
    smooth = setup.metric.smooth and setup.metric.identity is not None  # a function may have no gradient
    if smooth and setup.positions not in ("last", "query") and len(heads) > 2 * _SCREEN * count:
        heads = ablation.estimated_effects(setup, heads, 0).top(_SCREEN * count)
    return ablation.exact_effects(setup, heads).top(count)


@analysis
def study_circuit(
    model: TransformerBridge,
    prompts: Prompts,
    top: int = 6,
    *,
    positions: str = "all",
    method: str = "mean",
    metric: MetricLike = None,
    scheme: Scheme | None = None,
    seed: int = 0,
    **options: Unpack[RunOptions],
) -> Report:
    """Every circuit analysis as one report. ``interp-icl circuits`` is this.

    The ``top`` heads are ranked on half of the queries. All that depends on them uses the other half.
    """
    prompts, top = prompts.under(scheme), whole_number("top", top, 1, MAX_HEADS)
    shuffled = prompts.shuffled(seed)  # refuses prompts without demonstrations before any work
    run: Any = options
    scoring: Any = {"metric": metric, "seed": seed} | run
    setup = ablation.ablator(model, prompts, {"method": method, "positions": positions} | scoring)
    ranking, held_out = split_queries(shuffled, seed)
    heads, rest = _top_heads(setup.subset(ranking), top), setup.subset(held_out)
    chosen = {"circuit": circuit_among(rest, heads)}
    kept = retention(rest, heads, checked_heads(model, None), RANDOM_DRAWS)
    results: dict[str, Result] = {"controls": evaluate_controls(model, prompts, seed=seed, **run)}
    for name, result in (chosen | {"retained": kept}).items():
        results[name] = replace(result, settings=result.settings | {"held_out": True})
    results["head_scores"] = score_heads(model, prompts, seed=seed, **run)
    for by in ("role", "demonstration"):
        results[f"attention_by_{by}"] = attention_shares(model, rest.prompts, heads, by=by, **run)
    with suppress(UnsupportedError):
        results["attribution"] = attribute_logits(model, prompts, seed=seed, **run)
    results["patched_heads"] = interventions.patch_heads(model, prompts, **scoring)
    results["patched_layers"] = interventions.patch_layers(model, prompts, **scoring)
    if all(head_counts(model)) and is_live(model, ("scores", 0)):
        pairs = [("query", role) for role in ("labels", "inputs") if prompts.select(role).any()]
        results["knockout"] = interventions.knock_out(model, prompts, pairs, **scoring)
    if not model.cfg.attn_only:
        results["mlps"] = interventions.ablate_mlps(model, prompts, **scoring)
    results["attention"] = attention_patterns(model, rest.prompts, heads[:6], **run)
    task = prompts.settings.get("task", "the given prompts")
    return Report(f"Circuit: {setup.settings()['model']['name']} on {task}", results, "circuit")
