"""Does in-context learning change a language model as fine-tuning on the same demonstrations does?"""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any, Unpack

import torch
from torch import Tensor
from transformer_lens import TransformerBridge

from interp_icl.checks import positive, whole_number
from interp_icl.engine.calls import RunOptions, analysis
from interp_icl.engine.metrics import MetricLike, fit, resolved
from interp_icl.engine.readouts import LOGPROB
from interp_icl.engine.runner import Engine
from interp_icl.engine.sites import is_live
from interp_icl.methods.scoring.evaluation import commonest_answer
from interp_icl.methods.scoring.rescoring import one_pass_readout
from interp_icl.models.anatomy import head_counts
from interp_icl.models.loading import untrained_like
from interp_icl.progress import progress_bar
from interp_icl.prompts.core import Prompts, Role
from interp_icl.results.base import Result
from interp_icl.results.report import Report
from interp_icl.results.scores import COMMONEST, Comparison, Scores
from interp_icl.theory.descent.adaptation import adapted, converged
from interp_icl.theory.descent.similarity import MEASURES, labels_of, observe, similarities
from interp_icl.theory.invariance.orders import MAX_ORDERS

RATES = (1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1)
_TUNING_PROMPTS = 16
_ZERO_SHOT = "zero-shot"
_CONTEXT = "in context"
_TUNED = "fine-tuning"
_LAYER_CAUSAL = "layer-causal fine-tuning"

_Rows = dict[str, Tensor]
"""The values [..., prompt] of each condition."""


@analysis
def fine_tuned(
    model: TransformerBridge,
    prompts: Prompts,
    rate: float,
    *,
    metric: MetricLike = None,
    **options: Unpack[RunOptions],
) -> Scores:
    """Score each query with no demonstrations, after SGD on that prompt's demonstrations.

    The key and value matrices take one step on each demonstration's label. No weight of the model changes.

    Args:
        metric: By default the answer's log-probability. The steps climb the labels' whatever this is.
    """
    engine = Engine(model, **options)
    rate = positive("rate", rate)
    record = resolved(fit(prompts) if metric is None else metric, prompts, model)
    readout = LOGPROB if metric is None else one_pass_readout(record, prompts, "a fine-tuned run")
    values, _ = converged(engine, prompts, rate, readout)
    settings = record.settings() | {"rate": rate} | engine.describe(prompts)
    return Scores(values=values, queries=prompts.queries, settings=settings)


def _query_length(prompts: Prompts) -> Tensor:
    return (prompts.select("query") & (prompts.roles != Role.ANSWER)).sum(1)


def _tables(
    engine: Engine, untrained: Engine, prompts: Prompts, rate: float, orders: list[list[int]], seed: int
) -> dict[str, _Rows]:
    """All that is measured on some prompts, few enough that every run's probabilities can be held."""
    bare = prompts.zero_shot()
    span = torch.minimum(_query_length(bare), _query_length(prompts))
    run, run_untrained = partial(observe, engine, span), partial(observe, untrained, span)
    zero_shot = run(bare)
    context = run(prompts)
    tuned = run(prompts, rate)
    layer_causal = run(prompts, rate, tuned.step_norms)
    shuffled = run(prompts.shuffled(seed))
    random = run(prompts.random_labels(seed))
    reordered = [prompts.reordered(order) for order in orders]
    in_each_order = {
        _CONTEXT: [context, *map(run, reordered)],
        _TUNED: [tuned, *(run(version, rate) for version in reordered)],
    }
    triples = {
        _TUNED: (zero_shot, context, tuned),
        _LAYER_CAUSAL: (zero_shot, context, layer_causal),
        "control: shuffled labels in context": (zero_shot, shuffled, tuned),
        "control: random labels in context": (zero_shot, random, tuned),
        "control: untrained model": (
            run_untrained(bare),
            run_untrained(prompts),
            run_untrained(prompts, rate),
        ),
        "reference: another order in context": (zero_shot, context, in_each_order[_CONTEXT][1]),
    }
    tables: dict[str, _Rows] = defaultdict(dict)
    tables["accuracy"] = {
        _ZERO_SHOT: zero_shot.right,
        _CONTEXT: context.right,
        _TUNED: tuned.right,
        _LAYER_CAUSAL: layer_causal.right,
        "shuffled labels": shuffled.right,
        "random labels": random.right,
    }
    for name, (before, first, second) in triples.items():
        tables["similarity"][name] = similarities(before, first, second)
        is_fixed = (before.right == 0) & (second.right == 1)
        tables["recall"][name] = first.right.where(is_fixed, torch.nan)
    for name, runs in in_each_order.items():
        tables["order"][name] = torch.stack([observed.probabilities for observed in runs]).std(0).sum(1)
    return tables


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
    engine = Engine(model, **options)
    orders = whole_number("orders", orders, 2, MAX_ORDERS)
    if not all(head_counts(model)) or not is_live(model, ("scores", 0)):
        raise ValueError(
            f"TransformerLens does not give attention scores in every layer of {model.cfg.architecture}."
        )
    other_orders = prompts.other_orders(orders - 1, seed)
    orders = 1 + len(other_orders)
    if rate is None:
        tuning = prompts.halves(seed)[0][:_TUNING_PROMPTS]
        logprobs = torch.stack([adapted(engine.quiet(), tuning, tried, LOGPROB)[0].mean() for tried in RATES])
        rate = RATES[int(logprobs.nan_to_num(-torch.inf).argmax())]
        prompts = prompts[~torch.isin(prompts.queries, tuning.queries)]
    rate = positive("rate", rate)
    untrained = Engine(untrained_like(model, seed), **options).quiet()
    chunks = []
    with progress_bar(len(prompts), engine.options.progress) as bar:
        for ids in engine.planner.holding_outputs(prompts, 10 + 4 * orders):
            chunks.append(_tables(engine.quiet(), untrained, prompts[ids], rate, other_orders, seed))
            bar.update(len(ids))
    tables = {table: _joined([chunk[table] for chunk in chunks]) for table in chunks[0]}
    settings = {"rate": rate, "orders": orders, "seed": seed} | engine.describe(prompts)
    settings["labels_right"] = prompts.shuffled(seed).settings["labels_right"]
    results = _results(tables, prompts, settings)
    return Report(
        f"In-context learning against fine-tuning: {model.cfg.model_name}",
        results,
        "similarity",
        list(results),
    )


def _joined(chunks: list[_Rows]) -> _Rows:
    return {name: torch.cat([rows[name] for rows in chunks], -1) for name in chunks[0]}


def _results(tables: dict[str, _Rows], prompts: Prompts, settings: dict[str, Any]) -> dict[str, Result]:
    among_labels = labels_of(prompts) is not None
    accuracy = "label_accuracy" if among_labels else "accuracy"
    choice_note = " The choice is among the labels' first tokens." if among_labels else ""
    right = tables["accuracy"]
    # Where answers repeat, beating zero-shot may show no more than that the kind of answer was learnt.
    if (commonest := commonest_answer(prompts)) is not None:
        right = {COMMONEST: commonest} | right
    counts = ", ".join(str(int(row.isfinite().sum())) for row in tables["recall"].values())
    baseline = right[_CONTEXT].where(right[_ZERO_SHOT] == 0, torch.nan)

    def comparison(rows: _Rows, measures: Sequence[str], heading: str, text: str) -> Comparison:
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

    return {
        "accuracy": comparison(
            right,
            [accuracy],
            "Does either way learn the task?",
            f"Keys and values take one step of SGD on each label, at the rate {settings['rate']:g}. "
            "Layer-causal steps are scaled to the same norms. "
            f"Of the shuffled labels, {settings['labels_right']:.0%} stayed right.{choice_note}",
        ),
        "similarity": comparison(
            tables["similarity"],
            MEASURES,
            "How like fine-tuning is in-context learning?",
            "SimAOU compares attention outputs and SimAM attention scores, at the last token. All subtract "
            "or share the zero-shot run, so they are above zero by construction: read them against the "
            "controls.",
        ),
        "recall": comparison(
            tables["recall"] | {"baseline: in context, where zero-shot is wrong": baseline},
            ["Rec2FTP"],
            "Does in-context learning fix what fine-tuning fixes?",
            "Of the zero-shot errors that fine-tuning fixes, the share fixed in context too. The rows rest "
            f"on {counts} such prompts, and are empty for none. It is high whenever the baseline is.",
        ),
        "order": comparison(
            tables["order"],
            ["order sensitivity"],
            "Does the order of the demonstrations matter alike?",
            f"Each token's standard deviation of probability over {settings['orders']} orders, summed.",
        ),
    }
