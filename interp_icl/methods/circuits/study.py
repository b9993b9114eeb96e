"""Every circuit analysis of one task, as one report."""

from contextlib import suppress
from dataclasses import replace
from typing import Any, Unpack

from transformer_lens import TransformerBridge

from interp_icl.checks import whole_number
from interp_icl.engine.calls import analysis
from interp_icl.engine.sites import is_live
from interp_icl.methods.circuits.attribution import attribute_logits
from interp_icl.methods.circuits.flow import knock_out
from interp_icl.methods.circuits.mlps import ablate_mlps
from interp_icl.methods.circuits.patching import patch_heads, patch_layers
from interp_icl.methods.circuits.paths import MAX_HEADS, circuit_among
from interp_icl.methods.heads.ablation import RANDOM_DRAWS, estimated_effects, exact_effects
from interp_icl.methods.heads.ablator import AblationOptions, Ablator
from interp_icl.methods.heads.attention import attention_patterns
from interp_icl.methods.heads.pruning import retention
from interp_icl.methods.heads.scores import attention_shares, score_heads
from interp_icl.methods.heads.study import controls_for
from interp_icl.methods.references import corrupted_run
from interp_icl.models.anatomy import UnsupportedError, head_counts
from interp_icl.prompts.core import Prompts, split_queries
from interp_icl.results.base import Result
from interp_icl.results.heads import Head
from interp_icl.results.report import Report

_SCREEN = 4  # gradients pick this many candidates for each head that is wanted
_HEADS_SHOWN = 6


@analysis
def study_circuit(
    model: TransformerBridge, prompts: Prompts, top: int = 6, **options: Unpack[AblationOptions]
) -> Report:
    """The analyses of heads and their paths as one report, as ``interp-icl circuits`` gives after its edges.

    The ``top`` heads are ranked on half of the queries. All that depends on them uses the other half.

    Args:
        reference: The corrupted version of each prompt. It supplies the ablations' values, the run that is
            patched, and the control of attribution and knockout.
    """
    top = whole_number("top", top, 1, MAX_HEADS)
    reference = options.get("reference")
    for_ablation: Any = options | {"reference": None} if options.get("method") == "zero" else options
    ablator = Ablator.of(model, prompts, **for_ablation)
    prompts, run = ablator.prompts, ablator.options
    corrupted_run(prompts, reference, ablator.seed)  # refuses what cannot be patched, before any work
    ranking, held_out = split_queries(prompts, ablator.seed)
    heads = _top_heads(ablator.subset(ranking), top)
    rest = ablator.subset(held_out)
    results: dict[str, Result] = {
        "controls": controls_for(ablator, reference),
        "circuit": _held_out(circuit_among(rest, heads)),
        "retained": _held_out(retention(rest, heads, ablator.all_heads, RANDOM_DRAWS)),
        "head_scores": score_heads(model, prompts, seed=ablator.seed, **run),
        "attention_by_role": attention_shares(model, rest.prompts, heads, **run),
    }
    if prompts.shots.any():
        results["attention_by_demonstration"] = attention_shares(
            model, rest.prompts, heads, by="demonstration", **run
        )
    contrast: Any = {"reference": reference, "seed": ablator.seed, **run}
    with suppress(UnsupportedError):
        results["attribution"] = attribute_logits(model, prompts, **contrast)
    contrast["metric"] = ablator.metric
    results["patched_heads"] = patch_heads(model, prompts, **contrast)
    results["patched_layers"] = patch_layers(model, prompts, **contrast)
    if all(head_counts(model)) and is_live(model, ("scores", 0)):
        results["knockout"] = knock_out(model, prompts, **contrast)
    if not model.cfg.attn_only:
        results["mlps"] = ablate_mlps(model, prompts, **contrast)
    results["attention"] = attention_patterns(model, rest.prompts, heads[:_HEADS_SHOWN], **run)
    task = prompts.settings.get("task", "the given prompts")
    leading = "controls", "circuit", "retained", "patched_heads"
    return Report(f"Circuit: {model.cfg.model_name} on {task}", results, "circuit", leading)


def _held_out(result: Result) -> Result:
    return replace(result, settings=result.settings | {"held_out": True})


def _top_heads(ablator: Ablator, count: int) -> list[Head]:
    """By exact effect. Where that costs a pass for each of many heads, gradients pick the candidates."""
    heads = ablator.all_heads
    is_smooth = (
        ablator.metric.smooth and ablator.metric.identity is not None
    )  # a function may have no gradient
    is_cheap = isinstance(ablator.positions, str) and ablator.positions in ("last", "query")
    if is_smooth and not is_cheap and len(heads) > 2 * _SCREEN * count:
        heads = estimated_effects(ablator, heads, 0).top(_SCREEN * count)
    return exact_effects(ablator, heads).top(count)
