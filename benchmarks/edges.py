"""Circuits of edges on GPT-2: quality and speed against plain EAP-IG, and two published answers.

python benchmarks/edges.py [--task FILE_OR_NAME ...] [--indirect-objects FILE] [--greater-than FILE]
                           [--memory] [--out DIR]

The two files of texts are those of github.com/hannamw/EAP-IG, with the names spelt out.
"""

import argparse
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import pandas as pd
import plain_edges
import torch
from measuring import flop_rates, machine, peak_gb, seconds

import interp_icl as icl
from interp_icl.engine.edges.jobs import EdgeEngine
from interp_icl.methods.circuits import discovery
from interp_icl.methods.circuits.edges import STEPS, mask_of, paired
from interp_icl.results.mib import MIB_SHARES

PROMPTS = 96
TIMED_TOKENS = 640  # that can differ between a pair, in all of the pairs that are timed
PLAIN_TIMED_TOKENS = 140
WANG_HEADS = "9.9 9.6 10.0 10.7 11.10 7.3 7.9 8.6 8.10 5.5 5.8 5.9 6.9 0.1 0.10 3.0"


def timed_search(model: Any, prompts: icl.Prompts, reference: Any) -> tuple[icl.EdgeCircuit, float, float]:
    """The default call, the seconds of its ranking with EAP-IG's scores, and those of all of it."""
    search, rankings, circuits, search_seconds = discovery.search, [], [], []

    def timed(*arguments: Any) -> Any:
        search_seconds.append(seconds(lambda: rankings.append(search(*arguments))))
        return rankings[0]

    with mock.patch.object(discovery, "search", timed):
        whole = seconds(lambda: circuits.append(icl.find_circuit(model, prompts, reference=reference)))
    return circuits[0], search_seconds[0], whole


def quality(circuit: icl.EdgeCircuit) -> dict[str, str]:
    kl = circuit.curve().pivot(index="size", columns="ranking", values="kl")
    ours, theirs = kl["search"], kl["EAP-IG"]
    matching = np.exp(np.interp(-ours[200], -theirs.cummin(), np.log(kl.index)))
    return {
        "KL with no edges": f"{circuit.empty_kl.mean():.2f}",
        **{f"KL at {size} edges": f"{ours[size]:.3f}" for size in (200, 500)},
        **{f"Over EAP-IG's at {size}": f"{ours[size] / theirs[size]:.2f}" for size in (200, 500)},
        "EAP-IG edges that match our 200": f"{matching:,.0f}",
        "Default size": f"{circuit.size:,}",
    }


def needed_flops(model: Any, pairs: Any, edges: int) -> float:
    """Of the weight products in scoring: the reference run, the intact one, the steps, and the edges."""
    width, live = model.cfg.d_model, int(pairs.live.sum())
    in_block = 2 * width * (4 * width + 2 * model.cfg.d_mlp)
    passes = int(pairs.prompts.lengths.sum()) + live * (1 + 2 * STEPS)
    unembedded = 0 if pairs.prompts.origin.has_rivals else 2 * STEPS * int(pairs.prompts.scored.sum())
    return passes * in_block * model.cfg.n_layers + 2 * width * (
        live * edges + unembedded * model.cfg.d_vocab
    )


def column(model: Any, prompts: icl.Prompts, reference: Any) -> tuple[icl.EdgeCircuit, dict[str, str]]:
    circuit, search_seconds, whole_seconds = timed_search(model, prompts, reference)
    pairs = paired(prompts, reference, None, 0)
    pairs = pairs.spread(round(TIMED_TOKENS / pairs.live.sum(1).float().mean().item()))
    few = pairs.spread(round(PLAIN_TIMED_TOKENS / prompts.lengths.float().mean().item()))
    plain = plain_edges.PlainEdges(model, same_kernels=True)
    metric = plain_edges.logit_diff if prompts.origin.has_rivals else plain_edges.logprob
    plain_scores = partial(plain.mean_scores, few.prompts, few.reference, metric)
    batch_sizes = len(few) // 2, len(few)
    plain_pair = min(seconds(partial(plain_scores, batch_size=size)) for size in batch_sizes) / len(few)
    scoring = seconds(
        partial(icl.score_edges, model, pairs.prompts, reference=pairs.reference, progress=False)
    )
    limit = needed_flops(model, pairs, len(circuit.graph)) / flop_rates()[1]

    at_sizes = [circuit.top(int(share * len(circuit.graph))) for share in MIB_SHARES]
    cuts = [plain.cut(edges) for edges in at_sizes]
    plain_curve = seconds(partial(plain.runs, few.prompts, few.reference, cuts)) / len(few)
    with torch.no_grad():
        runner = EdgeEngine(model, pairs, progress=False)
        runs = runner.runs([mask_of(runner.graph, pairs.roles, edges) for edges in at_sizes])
        curve = seconds(partial(runner.distances, pairs, runs)) / len(pairs)
    return circuit, quality(circuit) | {
        "Plain EAP-IG, seconds a pair": f"{plain_pair:.2f}",
        "The search, in those pairs": f"{search_seconds / plain_pair:.0f}",
        "The whole call, in those pairs": f"{whole_seconds / plain_pair:.0f}",
        "`score_edges`": f"{plain_pair * len(pairs) / scoring:.1f}x, {limit / scoring:.0%} of the limit",
        "A curve over MIB's sizes": f"{plain_curve / curve:.1f}x",
    }


def wang_heads(circuit: icl.EdgeCircuit) -> str:
    known = {head: "a{}.h{}".format(*head.split(".")) for head in WANG_HEADS.split()}
    nodes = {end.partition("<")[0] for edge in circuit.top(200) for end in edge.split("->")}
    missed = [head for head, name in known.items() if name not in nodes]
    heads = sum(".h" in node for node in nodes)
    return f"The best 200 edges join {heads} heads. Of Wang et al.'s {len(known)}, they miss {missed}."


def greater_than(model: Any, path: Path) -> str:
    table = pd.read_csv(path)
    years = torch.tensor(
        [model.tokenizer.encode(f"{year:02}", add_special_tokens=False)[0] for year in range(100)]
    )
    prompts, reference = (
        icl.free_text_prompts(
            model, [[text, f"{year:02}"] for text, year in zip(texts, table["label"], strict=True)]
        )
        for texts in (table["clean"], table["corrupted"])
    )

    def later_minus_others(outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        is_later = torch.arange(100) > (years == targets[0]).int().argmax()
        return (outputs[0].softmax(-1)[years] * (2 * is_later - 1)).sum()

    given = {"reference": reference, "metric": icl.Metric(later_minus_others, lower_is_better=False)}
    intact = icl.evaluate(model, prompts, metric=given["metric"]).values.mean()
    edges = icl.score_edges(model, prompts, **given).top(200)
    kept = icl.evaluate_circuit(model, prompts, edges, **given).values.mean()
    return f"Greater-than, {len(prompts)} pairs: {intact:.4f} intact, {kept:.4f} with EAP-IG's 200 edges."


def memory() -> str:
    model = icl.load_model("HuggingFaceTB/SmolLM2-135M")
    task = icl.TextTask.builtin("past-tense")
    peaks = [
        peak_gb(
            partial(icl.find_circuit, model, task.prompts(model, n, 10), size=50, iterations=n // 8, exact=5)
        )
        for n in (8, 32)
    ]
    return f"SmolLM2-135M at 10 shots peaks at {peaks[0]:.2f} GB for 8 prompts, and {peaks[1]:.2f} for 32."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--task", nargs="*", default=["past-tense", "country-capital"], help="run at 3 shots")
    parser.add_argument("--indirect-objects", type=Path)
    parser.add_argument("--greater-than", type=Path)
    parser.add_argument("--memory", action="store_true")
    parser.add_argument("--out", type=Path, help="save the circuits here")
    args = parser.parse_args()
    print(machine())
    if args.memory:
        print(memory(), flush=True)
    model = icl.load_model("openai-community/gpt2")
    cases = {}
    if args.indirect_objects:
        cases["indirect objects"] = icl.Contrast.from_file(args.indirect_objects).prompts(model, PROMPTS)
    for name in args.task:
        task = icl.TextTask.from_file(name) if Path(name).is_file() else icl.TextTask.builtin(name)
        cases[Path(name).stem] = task.prompts(model, PROMPTS, 3), None
    for name, case in cases.items():
        circuit, rows = column(model, *case)
        print(
            f"\n| | {name} |\n|---|---|",
            *(f"| {row} | {cell} |" for row, cell in rows.items()),
            sep="\n",
            flush=True,
        )
        if name == "indirect objects":
            print(wang_heads(circuit))
        if args.out:
            circuit.save(args.out / name)
    if args.greater_than:
        print(greater_than(model, args.greater_than))


if __name__ == "__main__":
    main()
