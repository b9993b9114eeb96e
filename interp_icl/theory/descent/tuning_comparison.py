"""Does in-context learning change a language model as fine-tuning on the same demonstrations does?"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Unpack

import torch
import torch.nn.functional as F
from torch import Tensor
from transformer_lens import TransformerBridge

from interp_icl.checks import positive, whole_number
from interp_icl.engine.calls import RunOptions, analysis
from interp_icl.engine.finite import NotFiniteError
from interp_icl.engine.placement import Batch, Reads
from interp_icl.engine.readouts import ANSWER_AND_PROBABILITIES, LOGPROB, widen
from interp_icl.engine.runner import Engine
from interp_icl.engine.sites import Place, is_live
from interp_icl.engine.sources import Recording
from interp_icl.methods.scoring.evaluation import commonest_answer
from interp_icl.models.anatomy import head_counts
from interp_icl.models.loading import untrained_like
from interp_icl.progress import progress_bar
from interp_icl.prompts.choices import Choices
from interp_icl.prompts.core import Prompts, Role
from interp_icl.results.base import Result
from interp_icl.results.report import Report
from interp_icl.results.scores import COMMONEST, Comparison, Scores
from interp_icl.theory.descent.adaptation import adapted
from interp_icl.theory.invariance.orders import MAX_ORDERS

RATES = (1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1)
MEASURES = (
    "SimAOU, original",
    "SimAOU, corrected",
    "SimAM, original",
    "SimAM, corrected",
    "top-10 overlap",
    "overlap cosine",
)
_TUNING_PROMPTS = 16
_TOP = 10
_ROUNDING = 1e-5
_ZERO, _CONTEXT, _TUNED = "zero-shot", "in context", "fine-tuning"


@dataclass
class _Run:
    """At the last token. ``scores`` are before the softmax, on the query's own tokens, the last first."""

    right: Tensor
    probabilities: Tensor
    outputs: Tensor  # [prompt, layer, width]
    scores: Tensor  # [prompt, layer, head, token]
    norms: Tensor | None


@analysis
def fine_tuned(
    model: TransformerBridge, prompts: Prompts, rate: float, **options: Unpack[RunOptions]
) -> Scores:
    """Each answer's log-probability with no demonstrations, after SGD on that prompt's demonstrations.

    The key and value matrices take one step on each demonstration's label. No weight of the model changes.
    """
    engine = Engine(model, **options)
    values = _tuned(engine, prompts, positive("rate", rate), LOGPROB)[0]
    return Scores(
        values=values,
        queries=prompts.queries,
        settings={"metric": "logprob", "rate": rate} | engine.describe(prompts),
    )


def _tuned(engine: Engine, prompts: Prompts, rate: float, *what: Any) -> tuple[Tensor, Tensor]:
    """``adapted``, refusing a run that has diverged."""
    with suppress(NotFiniteError):
        values, norms = adapted(engine, prompts, rate, *what)
        if values.isfinite().all():
            return values, norms
    engine.score(prompts.zero_shot(), [], LOGPROB)  # if the model is at fault, this says so
    raise ValueError(f"Fine-tuning diverged at the rate {rate:g}. Give a lower one.")


def _run(
    engine: Engine, prompts: Prompts, span: Tensor, rate: float | None = None, sizes: Tensor | None = None
) -> _Run:
    """In context or, given a rate, fine-tuned. ``span`` is how many tokens each query has."""
    layers, back = range(len(engine.model.blocks)), torch.arange(int(span.max()))
    sites, found = (
        ("attn_out", "scores"),
        Recording((prompts if rate is None else prompts.zero_shot()).token_at("last")),
    )

    def on_query(batch: Batch, place: Place, rows: Tensor) -> Tensor:
        rows = widen(rows.cpu())
        if place[0] != "scores":
            return rows[:, 0]
        keys = (batch.prompts.last[:, None] - back).clamp(min=0)[:, None]
        scores = rows.gather(2, keys.expand(*rows.shape[:2], -1))
        return scores.where((back < span[batch.ids, None])[:, None] & (scores > -1e4), 0)  # inside any window

    reads, norms = Reads([(site, i) for site in sites for i in layers], "last", found.store, on_query), None
    if rate is None:
        values = engine.score_and_read(prompts, ANSWER_AND_PROBABILITIES, reads)
    else:
        values, norms = _tuned(engine, prompts, rate, ANSWER_AND_PROBABILITIES, reads, sizes)
    outputs, scores = (torch.stack([found.tables[site, i] for i in layers], 1).cpu() for site in sites)
    right, probabilities = values[:, 0].clone(), values[:, 1:]  # a view would keep all probabilities alive
    if (choices := _labels(prompts)) is not None:
        right = (choices.margins(probabilities[None, :, choices.first_tokens], slice(None))[0] > 0).to(right)
    return _Run(right, probabilities, outputs, scores, norms)


def _labels(prompts: Prompts) -> Choices | None:
    """A task's few answers, if their first tokens tell them apart."""
    choices = prompts.origin.choices() if prompts.origin.has_few_answers else None
    return choices if choices and len(choices.first_tokens.unique()) == len(choices.spelt) else None


def _cosine(first: Tensor, second: Tensor, origin: Tensor) -> Tensor:
    """Of two changes from ``origin``, as a mean over layers and heads. One that is only rounding has none."""
    changes, floor = (first - origin, second - origin), _ROUNDING * origin.norm(dim=-1)
    real = (changes[0].norm(dim=-1) > floor) & (changes[1].norm(dim=-1) > floor)
    return F.cosine_similarity(changes[0], changes[1], -1, 1e-30).where(real, torch.nan).flatten(1).nanmean(1)


def _similarities(zero: _Run, first: _Run, second: _Run) -> Tensor:
    """``MEASURES``, then whether both runs fix a zero-shot error, and whether the second does."""
    units = [F.normalize(run.outputs, dim=-1) for run in (zero, first, second)]
    tops = [run.probabilities.topk(min(_TOP, run.probabilities.shape[1])).indices for run in (first, second)]
    common = (tops[0][:, :, None] == tops[1][:, None]).any(2)
    chances = [run.probabilities.gather(1, tops[0]) * common for run in (first, second)]
    missing = (common.shape[1] - common.sum(1)).clamp(min=1)
    fixed = (1 - zero.right) * second.right
    rows = [
        _cosine(units[1], units[2], units[0]),
        _cosine(first.outputs, second.outputs, zero.outputs),
        _cosine(first.scores, second.scores, 0 * zero.scores),
        _cosine(first.scores, second.scores, zero.scores),
        common.to(fixed).mean(1),
        F.cosine_similarity(chances[0], chances[1], eps=1e-30) / missing.sqrt(),
    ]
    return torch.stack([*rows, fixed * first.right, fixed])


def _chunk(
    engine: Engine, blank: Engine, prompts: Prompts, rate: float, orders: int, seed: int
) -> list[dict[str, Any]]:
    """Similarities by comparison, accuracy by run, and order sensitivity by method."""
    bare, others = prompts.zero_shot(), list(map(prompts.reordered, prompts.other_orders(orders - 1, seed)))
    asked = [own.select("query") & (own.roles != Role.ANSWER) for own in (bare, prompts)]
    span = torch.minimum(asked[0].sum(1), asked[1].sum(1))
    zero, context, tuned = (
        _run(engine, bare, span),
        _run(engine, prompts, span),
        _run(engine, prompts, span, rate),
    )
    runs = {
        _ZERO: zero,
        _CONTEXT: context,
        _TUNED: tuned,
        "layer-causal fine-tuning": _run(engine, prompts, span, rate, tuned.norms),
        "shuffled labels": _run(engine, prompts.shuffled(seed), span),
        "random labels": _run(engine, prompts.random_labels(seed), span),
    }
    again = {_CONTEXT: [_run(engine, own, span) for own in others]}
    again[_TUNED] = [_run(engine, own, span, rate) for own in others]
    triples = {
        _TUNED: (zero, context, tuned),
        "layer-causal fine-tuning": (zero, context, runs["layer-causal fine-tuning"]),
        "control: shuffled labels in context": (zero, runs["shuffled labels"], tuned),
        "control: random labels in context": (zero, runs["random labels"], tuned),
        "control: untrained model": (
            _run(blank, bare, span),
            _run(blank, prompts, span),
            _run(blank, prompts, span, rate),
        ),
        "reference: another order in context": (zero, context, again[_CONTEXT][0]),
    }
    spreads = {
        name: torch.stack([run.probabilities for run in (runs[name], *own)]).std(0).sum(1)
        for name, own in again.items()
    }
    found = {name: _similarities(*triple) for name, triple in triples.items()}
    return [found, {name: run.right for name, run in runs.items()}, spreads]


@analysis
def compare_fine_tuning(
    model: TransformerBridge,
    prompts: Prompts,
    *,
    rate: float | None = None,
    orders: int = 5,
    seed: int = 0,
    **options: Unpack[RunOptions],
) -> Report:
    """Compare each prompt with ``fine_tuned`` on its demonstrations, by the published metrics.

    Args:
        rate: By default it is chosen on up to 16 prompts, and the others are reported.
        orders: How many orders of the demonstrations the order sensitivity takes.
    """
    engine, orders = Engine(model, **options), whole_number("orders", orders, 2, MAX_ORDERS)
    if not all(head_counts(model)) or not is_live(model, ("scores", 0)):
        raise ValueError(
            f"TransformerLens does not give attention scores in every layer of {model.cfg.architecture}."
        )
    orders = 1 + len(prompts.other_orders(orders - 1, seed))
    if rate is None:
        tuning = prompts.halves(seed)[0][:_TUNING_PROMPTS]
        tried = [adapted(engine.quiet(), tuning, own, LOGPROB)[0].mean() for own in RATES]
        rate = RATES[int(torch.stack(tried).nan_to_num(-torch.inf).argmax())]
        prompts = prompts[~torch.isin(prompts.queries, tuning.queries)]
    rate, blank, chunks = positive("rate", rate), Engine(untrained_like(model, seed), **options).quiet(), []
    with progress_bar(len(prompts), engine.options.progress) as bar:
        for ids in engine.planner.holding_outputs(prompts, 10 + 4 * orders):
            chunks.append(_chunk(engine.quiet(), blank, prompts[ids], rate, orders, seed))
            bar.update(len(ids))
    found, right, spreads = (
        {name: torch.cat([part[name] for part in parts], -1) for name in parts[0]}
        for parts in zip(*chunks, strict=True)
    )
    settings = {"rate": rate, "orders": orders, "seed": seed} | engine.describe(prompts)
    settings["labels_right"] = prompts.shuffled(seed).settings["labels_right"]
    results = _results(found, right, spreads, prompts, settings)
    return Report(f"In-context learning against fine-tuning: {model.cfg.model_name}", results, "similarity")


def _results(
    found: dict[str, Tensor],
    right: dict[str, Tensor],
    spreads: dict[str, Tensor],
    prompts: Prompts,
    settings: dict[str, Any],
) -> dict[str, Result]:
    accuracy = "accuracy" if _labels(prompts) is None else "label_accuracy"
    commonest = commonest_answer(prompts)
    # Where answers repeat, beating zero-shot may show no more than that the kind of answer was learnt.
    accuracies = right if commonest is None else {COMMONEST: commonest} | right

    def comparison(rows: dict[str, Tensor], measures: Sequence[str], heading: str, text: str) -> Comparison:
        values = torch.stack([row.view(len(measures), -1).double() for row in rows.values()], 1)
        return Comparison(
            values=values,
            measures=list(measures),
            conditions=list(rows),
            rates=[measure for measure in measures if measure in (accuracy, "Rec2FTP")],
            base=next(iter(rows)),
            queries=prompts.queries,
            heading=heading,
            explanation=text,
            settings=settings,
        )

    wrong = 1 - right[_ZERO]  # prompts outside a share's denominator become NaN
    recall = {name: own[-2] / own[-1] for name, own in found.items()}
    recall["baseline: in context, where zero-shot is wrong"] = wrong * right[_CONTEXT] / wrong
    counts = ", ".join(str(int(own[-1].sum())) for own in found.values())
    return {
        "accuracy": comparison(
            accuracies,
            [accuracy],
            "Does either way learn the task?",
            f"Keys and values take one step of SGD on each label, at the rate {settings['rate']:g}. "
            "Layer-causal steps are scaled to the same norms. "
            f"Of the shuffled labels, {settings['labels_right']:.0%} stayed right."
            + " The choice is among the labels' first tokens."
            * (accuracy == "label_accuracy"),
        ),
        "similarity": comparison(
            {name: own[:-2] for name, own in found.items()},
            MEASURES,
            "How like fine-tuning is in-context learning?",
            "SimAOU compares attention outputs and SimAM attention scores, at the last token. All subtract "
            "or share the zero-shot run, so they are above zero by construction: read them against the "
            "controls.",
        ),
        "recall": comparison(
            recall,
            ["Rec2FTP"],
            "Does in-context learning fix what fine-tuning fixes?",
            "Of the zero-shot errors that fine-tuning fixes, the share fixed in context too. The rows rest "
            f"on {counts} such prompts, and are empty for none. It is high whenever the baseline is.",
        ),
        "order": comparison(
            spreads,
            ["order sensitivity"],
            "Does the order of the demonstrations matter alike?",
            f"Each token's standard deviation of probability over {settings['orders']} orders, summed.",
        ),
    }
