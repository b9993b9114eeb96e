"""The published measures of how alike two runs change a language model's last token."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from interp_icl.engine.batches import Batch, Reads
from interp_icl.engine.readouts import ANSWER_AND_PROBABILITIES, widen
from interp_icl.engine.runner import Engine
from interp_icl.engine.sites import Place
from interp_icl.engine.sources import Recording
from interp_icl.prompts.choices import Choices
from interp_icl.prompts.core import Prompts
from interp_icl.theory.descent.adaptation import converged

MEASURES = (
    "SimAOU, original",
    "SimAOU, corrected",
    "SimAM, original",
    "SimAM, corrected",
    "top-10 overlap",
    "overlap cosine",
)
_TOP = 10
_ROUNDING = 1e-5
_HIDDEN = -1e4  # a key outside a sliding window scores below this


class Observed(NamedTuple):
    """One run, at the last token."""

    right: Tensor  # [prompt]
    probabilities: Tensor  # [prompt, output]
    outputs: Tensor  # of attention [prompt, layer, width]
    scores: Tensor  # before the softmax, on the query's tokens, the last first [prompt, layer, head, token]
    step_norms: Tensor | None  # if it was fine-tuned [prompt, step]


def labels_of(prompts: Prompts) -> Choices | None:
    """A task's few answers, if their first tokens tell them apart."""
    choices = prompts.origin.choices() if prompts.origin.has_few_answers else None
    if isinstance(choices, Choices) and len(choices.first_tokens.unique()) == len(choices.spelt):
        return choices
    return None


def observe(
    engine: Engine, span: Tensor, prompts: Prompts, rate: float | None = None, sizes: Tensor | None = None
) -> Observed:
    """Run in context or, given a rate, fine-tuned. ``span`` is how many tokens each query has."""
    layers = range(len(engine.model.blocks))
    back = torch.arange(int(span.max()))

    def on_query(batch: Batch, place: Place, rows: Tensor) -> Tensor:
        rows = widen(rows.cpu())
        if place[0] != "scores":
            return rows[:, 0]
        keys = (batch.prompts.last[:, None] - back).clamp(min=0)[:, None]
        scores = rows.gather(2, keys.expand(*rows.shape[:2], -1))
        in_query = (back < span[batch.ids, None])[:, None]
        return scores.where(in_query & (scores > _HIDDEN), 0)

    def by_layer(site: str) -> Tensor:
        return torch.stack([recording.tables[site, layer] for layer in layers], 1).cpu()

    asked = prompts if rate is None else prompts.zero_shot()
    recording = Recording(asked.last_tokens())
    places = [(site, layer) for site in ("attn_out", "scores") for layer in layers]
    reads = Reads(places, "last", recording.store, on_query)
    step_norms = None
    if rate is None:
        values = engine.score_and_read(prompts, ANSWER_AND_PROBABILITIES, reads)
    else:
        values, step_norms = converged(engine, prompts, rate, ANSWER_AND_PROBABILITIES, reads, sizes)
    right = values[:, 0].clone()  # a view would keep all probabilities alive
    probabilities = values[:, 1:]
    if (labels := labels_of(prompts)) is not None:
        margins = labels.margins(probabilities[None, :, labels.first_tokens], slice(None))[0]
        right = (margins > 0).to(right)
    return Observed(right, probabilities, by_layer("attn_out"), by_layer("scores"), step_norms)


def similarities(zero_shot: Observed, first: Observed, second: Observed) -> Tensor:
    """The ``MEASURES`` of two runs [measure, prompt]."""
    unit_outputs = [F.normalize(run.outputs, dim=-1) for run in (zero_shot, first, second)]
    return torch.stack(
        [
            _cosine(*unit_outputs),
            _cosine(zero_shot.outputs, first.outputs, second.outputs),
            _cosine(torch.zeros_like(zero_shot.scores), first.scores, second.scores),
            _cosine(zero_shot.scores, first.scores, second.scores),
            *_overlaps(first.probabilities, second.probabilities),
        ]
    )


def _cosine(origin: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """Of two changes from ``origin``, as a mean over layers and heads. One that is only rounding has none."""
    first, second = first - origin, second - origin
    floor = _ROUNDING * origin.norm(dim=-1)
    both_change = (first.norm(dim=-1) > floor) & (second.norm(dim=-1) > floor)
    cosines = F.cosine_similarity(first, second, -1, 1e-30)
    return cosines.where(both_change, torch.nan).flatten(1).nanmean(1)


def _overlaps(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Of two distributions, the share of the likeliest tokens that both have, and the cosine on those."""
    count = min(_TOP, first.shape[1])
    top = first.topk(count).indices
    common = (top[:, :, None] == second.topk(count).indices[:, None]).any(2)
    cosine = F.cosine_similarity(first.gather(1, top) * common, second.gather(1, top) * common, eps=1e-30)
    missing = (count - common.sum(1)).clamp(min=1)
    return common.to(first).mean(1), cosine / missing.sqrt()
