"""Ask a question of your own: sweep edits, read activations, take gradients."""

import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, Unpack

import torch
from torch import Tensor
from transformer_lens import TransformerBridge

from interp_icl.checks import check_result_size, one_of, whole_number
from interp_icl.engine.batches import Batch, Reads
from interp_icl.engine.calls import RunOptions, analysis
from interp_icl.engine.edits import Edit, Variant, sharing_masks
from interp_icl.engine.gradients import token_gradients
from interp_icl.engine.metrics import MetricLike, resolved
from interp_icl.engine.readouts import widen
from interp_icl.engine.runner import Engine
from interp_icl.engine.sites import (
    SITES,
    Place,
    SiteName,
    heads_at,
    hook_point,
    is_live,
    layers_with,
    width_at,
)
from interp_icl.prompts.core import Positions, Prompts, Role, Scheme, positions_name
from interp_icl.prompts.selection import ROLE_NAMES
from interp_icl.results.activations import Activations
from interp_icl.results.sweeps import Sweep


@analysis
def sweep(
    model: TransformerBridge,
    prompts: Prompts,
    variants: Mapping[Any, Edit | Sequence[Edit]],
    *,
    metric: MetricLike = None,
    scheme: Scheme | None = None,
    smallest_effect: float | None = None,
    **options: Unpack[RunOptions],
) -> Sweep:
    """Run the prompts under each variant alone. An effect is the metric edited minus the metric intact.

    Args:
        variants: For each name, the edits to make together. A name is text, a number, or a tuple of those,
            such as ``(layer, head)``; the result's ``grid`` lays tuples out.
        metric: As for ``evaluate``, but the default for prompts with foils or few answers is ``logit_diff``.
        smallest_effect: The size that an effect must clearly pass to be significant; by default the metric's.
    """
    engine = Engine(model, **options)
    prompts = prompts.under(scheme)
    named = _checked_variants(variants)
    record = resolved(metric, prompts, model, several=True, smallest_effect=smallest_effect)
    edited = sharing_masks([variant for variant in named.values() if variant])
    rows = engine.sweep(prompts, edited, record)
    effects = rows.new_zeros(len(named), *rows.shape[1:]) + 0 * rows[0]
    effects[[bool(variant) for variant in named.values()]] = rows[1:] - rows[0]
    return Sweep(
        values=effects,
        baseline=rows[0].clone(),
        variants=list(named),
        queries=prompts.queries,
        settings=record.settings() | {"smallest_effect": record.smallest_effect} | engine.describe(prompts),
    )


def _checked_variants(variants: Any) -> dict[Any, Variant]:
    if not isinstance(variants, Mapping) or not variants:
        raise ValueError(
            "variants must be a non-empty dict of names and edits, as {'no MLP 3': [icl.Edit('mlp_out', 3)]}."
        )
    named: dict[Any, Variant] = {}
    for name, given in variants.items():
        edits = list(given) if isinstance(given, Iterable) else [given]
        if not all(isinstance(edit, Edit) for edit in edits):
            raise ValueError(f"The variant {name!r} must be an icl.Edit or a list of them.")
        named[tuple(map(_plain_name, name)) if isinstance(name, tuple) else _plain_name(name)] = edits
    if len(named) < len(variants):
        raise ValueError("Two variants have the same name.")
    return named


def _plain_name(name: Any) -> str | float:
    plain = name.item() if getattr(name, "ndim", None) == 0 else name
    if not isinstance(plain, str | numbers.Real):
        raise ValueError(f"A variant's name must be text, a number, or a tuple of those, not {name!r}.")
    return plain  # type: ignore[return-value]


@analysis
def activations(
    model: TransformerBridge,
    prompts: Prompts,
    site: SiteName,
    *,
    layers: Iterable[int] | None = None,
    positions: Positions = "all",
    scheme: Scheme | None = None,
    **options: Unpack[RunOptions],
) -> Activations:
    """Read a site [layer, token, ...] at the tokens of ``prompts.select(positions)``, row by row.

    The other axes are [head, width] inside attention, [head, key] at ``scores`` and ``pattern``, and else
    [width] or [neuron].

    Args:
        layers: By default all that have the site.
    """
    engine = Engine(model, **options)
    prompts = prompts.under(scheme)
    stack = _Stack(engine, prompts, site, layers, positions)
    if site == "scores" and not all(is_live(model, place) for place in stack.places):
        raise ValueError(f"TransformerLens does not give the attention scores of {model.cfg.architecture}.")
    engine.read(prompts, Reads(stack.places, stack.wanted, stack.store), journal=True)
    return stack.result("activations", engine.describe(prompts))


@analysis
@torch.inference_mode(False)
def gradients(
    model: TransformerBridge,
    prompts: Prompts,
    site: SiteName,
    *,
    layers: Iterable[int] | None = None,
    positions: Positions = "all",
    metric: MetricLike = None,
    scheme: Scheme | None = None,
    **options: Unpack[RunOptions],
) -> Activations:
    """The gradient of each prompt's metric with respect to its ``activations``, in the same shape.

    The default metric is that of ``sweep``. The model's weights get no gradient.
    """
    return slopes_at(Engine(model, **options), prompts.under(scheme), site, layers, positions, metric)


@torch.inference_mode(False)
def slopes_at(
    engine: Engine,
    prompts: Prompts,
    site: SiteName,
    layers: Iterable[int] | None,
    positions: Positions,
    metric: MetricLike,
    times_activation: bool = False,
) -> Activations:
    """The work of ``gradients``. The same pass can multiply each gradient by its activation."""
    stack = _Stack(engine, prompts, site, layers, positions)
    edits = [Edit(*place) for place in stack.places]
    engine.check(prompts, edits)  # where edits are ignored, no gradient flows back
    record = resolved(metric, prompts, engine.model)
    token_gradients(engine, prompts, stack.places, stack.wanted, record, stack.add, times_activation)
    return stack.result("gradients", record.settings() | engine.describe(prompts))


class _Stack:
    """Collects one site's values for some layers and tokens in one tensor, as batches arrive."""

    def __init__(
        self, engine: Engine, prompts: Prompts, site: str, layers: Any, positions: Positions
    ) -> None:
        model = engine.model
        one_of("site", site, SITES)
        engine.check(prompts, [])
        self.prompts, self.site, self.positions = prompts, site, positions
        self.layers = layers_with(model, site) if layers is None else _checked_layers(model, layers)
        self.places = [(site, layer) for layer in self.layers]
        for place in self.places:
            hook_point(model, place)
        self.wanted = prompts.select(positions)
        if not self.wanted.any():
            raise ValueError(f"These prompts have no {positions_name(positions)} positions.")
        self._slots = (self.wanted.flatten().cumsum(0) - 1).view_as(self.wanted)
        self._keys = prompts.roles.shape[1] if SITES[site].has_keys else None
        sizes = [
            heads_at(model, place) * self._keys if self._keys else width_at(model, place)
            for place in self.places
        ]
        check_result_size(int(self.wanted.sum()) * sum(sizes))
        self._values: Tensor | None = None

    def store(self, batch: Batch, read: dict[Place, Tensor]) -> None:
        slots = self._slots[batch.ids, : batch.width][batch.select(self.wanted)]
        for stacked, rows in self._beside(read, -torch.inf if self.site == "scores" else 0):
            if self.site == "scores":
                rows = rows.masked_fill(rows < torch.finfo(torch.float16).min / 2, -torch.inf)
            stacked[slots] = rows

    def add(self, slots: Tensor, terms: dict[Place, Tensor]) -> None:
        for stacked, rows in self._beside(terms, 0):
            stacked[slots] += rows

    def _beside(self, read: dict[Place, Tensor], blank: float) -> Iterable[tuple[Tensor, Tensor]]:
        """Each layer's part of the whole, and a batch's rows for it. A short batch has fewer keys."""
        for index, place in enumerate(self.places):
            rows = widen(read[place].cpu())[..., : self._keys]
            shape = rows.shape[1], self._keys or rows.shape[2]
            if self._values is None:
                self._values = rows.new_full((len(self.places), int(self.wanted.sum()), *shape), blank)
            if shape != self._values.shape[2:]:
                raise ValueError(
                    f"The layers differ in their shape at {self.site}. Read them apart, with layers=."
                )
            yield self._values[index, ..., : rows.shape[2]], rows

    def result(self, kind: Literal["activations", "gradients"], settings: dict[str, Any]) -> Activations:
        assert self._values is not None
        prompt, position = self.wanted.nonzero().T.contiguous()
        names = self.prompts.origin.selected_names(self.prompts, self.wanted)
        return Activations(
            values=self._values if SITES[self.site].has_heads else self._values[:, :, 0],
            site=self.site,
            layers=self.layers,
            prompt=prompt.clone(),
            position=position.clone(),
            role=self.prompts.roles[self.wanted].long(),
            role_names=[ROLE_NAMES.get(role, "padding") for role in Role],
            tokens=names,
            kind=kind,
            queries=self.prompts.queries,
            settings={"positions": positions_name(self.positions)} | settings,
        )


def _checked_layers(model: TransformerBridge, layers: Any) -> list[int]:
    listed = list(layers) if isinstance(layers, Iterable) else [layers]
    whole_number("The number of layers", len(listed), 1)
    return list(dict.fromkeys(whole_number("A layer", layer, 0, len(model.blocks) - 1) for layer in listed))
