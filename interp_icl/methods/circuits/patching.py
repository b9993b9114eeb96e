"""Activation patching: run corrupted prompts, and put back a part of the intact run."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Unpack

from transformer_lens import TransformerBridge

from interp_icl.engine.calls import RunOptions, analysis
from interp_icl.engine.divergence import kl_from
from interp_icl.engine.edits import Edit
from interp_icl.engine.metrics import KL, MetricLike, resolved
from interp_icl.engine.questions import sweep
from interp_icl.engine.runner import Engine
from interp_icl.engine.values import From
from interp_icl.methods import references
from interp_icl.methods.circuits.grids import layer_grid, named_selections
from interp_icl.methods.heads.naming import checked_heads
from interp_icl.prompts.core import Positions, Prompts, Scheme, positions_name
from interp_icl.prompts.corruption import RESHUFFLED
from interp_icl.results.grids import Grid
from interp_icl.results.sweeps import Sweep


@analysis
def patch_layers(
    model: TransformerBridge,
    prompts: Prompts,
    *,
    positions: Positions | Sequence[Positions] | None = None,
    metric: MetricLike = None,
    reference: Prompts | None = None,
    scheme: Scheme | None = None,
    seed: int = 0,
    **options: Unpack[RunOptions],
) -> Grid:
    """Run corrupted prompts, and put back the intact residual stream after one layer.

    Args:
        positions: By default the labels, the query and the last token or, in free text, the text, each
            span and the last token.
        reference: The corrupted version of each prompt, which is scored on the intact prompt's answer. By
            default the labels are shuffled or, without demonstrations, another query's prompt is taken.
    """
    prompts = prompts.under(scheme)
    selections = named_selections(_usual_positions(prompts) if positions is None else positions)
    targets = {
        (layer, name): Edit("resid_post", layer, positions=selection)
        for layer in range(len(model.blocks))
        for name, selection in selections.items()
    }
    grid = _patched(model, prompts, targets, "positions", metric, reference, seed, options)
    identity = (
        "Patching the query after the final layer restores all of the difference: that is an identity, not "
        "a finding."
    )
    return replace(
        grid, heading=f"Patching intact states {grid.heading}", explanation=f"{grid.explanation} {identity}"
    )


@analysis
def patch_heads(
    model: TransformerBridge,
    prompts: Prompts,
    *,
    positions: Positions = "last",
    metric: MetricLike = None,
    reference: Prompts | None = None,
    scheme: Scheme | None = None,
    seed: int = 0,
    **options: Unpack[RunOptions],
) -> Grid:
    """Run corrupted prompts, and put back one head's intact output. See ``patch_layers``."""
    targets = {
        (layer, head): Edit("z", layer, [head], positions) for layer, head in checked_heads(model, None)
    }
    grid = _patched(model, prompts.under(scheme), targets, "head", metric, reference, seed, options)
    settings = {"positions": positions_name(positions)} | grid.settings
    return replace(grid, heading=f"Patching intact heads {grid.heading}", settings=settings)


def _usual_positions(prompts: Prompts) -> list[str]:
    if prompts.shots.any():
        return ["labels", "query", "last"]
    earlier = ["text", *prompts.origin.span_names, "query_input"]
    return [*(name for name in earlier if (prompts.select(name) & ~prompts.select("last")).any()), "last"]


def _patched(
    model: TransformerBridge,
    prompts: Prompts,
    targets: dict[Any, Edit],
    column: str,
    metric: MetricLike,
    reference: Prompts | None,
    seed: int,
    options: RunOptions,
) -> Grid:
    """Make each of ``targets`` with the intact values, and with those of labels that carry no mapping."""
    engine = Engine(model, **options)
    engine.check(prompts, list(targets.values()))
    record = resolved(metric, prompts, model)
    if record.identity == KL.identity:
        record = kl_from(engine, prompts)
    corrupted = references.corrupted_run(prompts, reference, seed)
    references.require_carried([edit.positions for edit in targets.values()], prompts, corrupted)

    def patched_from(donors: Prompts) -> Sweep:
        variants = {name: replace(edit, value=From(donors)) for name, edit in targets.items()}
        return sweep(model, corrupted, variants, metric=record, **options)

    unmapped = prompts.corrupted(RESHUFFLED, seed) if prompts.shots.min() > 1 else None
    effects = patched_from(prompts)
    about = {"reference": corrupted.describe(), "seed": seed}
    if "labels_right" in corrupted.settings:
        about["labels_right"] = corrupted.settings["labels_right"]
    source, explanation = _described(prompts, corrupted, is_given=reference is not None)
    return layer_grid(
        range(len(model.blocks)),
        replace(effects, settings=effects.settings | {"prompts": prompts.describe()}),
        None if unmapped is None else patched_from(unmapped),
        about,
        restores=True,
        control_name=unmapped
        and "patching from other labels that carry no mapping "
        f"({unmapped.settings['labels_right']:.0%} of them are right by chance)",
        names=["layer", column],
        heading=f"into {source}",
        explanation=explanation,
    )


def _described(prompts: Prompts, corrupted: Prompts, is_given: bool) -> tuple[str, str]:
    """What the corrupted prompts are, and how to read an effect."""
    if not is_given and prompts.shots.min() > 0:
        labels, right = corrupted.settings["control"], corrupted.settings["labels_right"]
        return f"prompts with {labels}", (
            f"The metric patched, minus the metric with {labels}, of which {right:.0%} stayed right. "
            "Changing labels can also change how common each is, so only the excess is due to the mapping."
        )
    source = "the reference prompts" if is_given else "the prompts of other queries"
    explanation = f"The metric patched, minus the metric on {source}. Both score the intact prompt's answer."
    if not prompts.shots.any() and (uneven := int((prompts.last != corrupted.last).sum())):
        explanation += (
            f" {uneven} pairs differ in length; their tokens are matched by role and span, from the end."
        )
    return source, explanation
