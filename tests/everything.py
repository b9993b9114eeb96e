"""A small call of every public analysis. ``python everything.py FOLDER MODEL`` is a launched process."""

import os
import sys
from dataclasses import fields
from functools import cache, partial
from pathlib import Path
from unittest import mock

import tiny
import torch

import interp_icl as icl
from interp_icl.engine.placement import Editor

SMALL = icl.TrainConfig.preset("linear-5d", steps=12, batch_size=15, log_every=4, model={"layers": 2})
TINY = {
    "steps": 2,
    "batch_size": 4,
    "shots": 4,
    "checkpoint_every": 1,
    "model": {"layers": 2, "width": 8, "heads": 2},
}
HEADS = [(0, 1), (1, 2), (2, 0)]
EDGES = ["input->a1.h2<v>", "a1.h2->logits", "a1.h2->m2", "m2->logits"]


def calls(folder, device="cpu"):
    """For each analysis, its call. Further calls of one have a note after its name."""
    model = icl.load_model(
        tiny.hf_model("llama", max_position_embeddings=1024), tokenizer=tiny.tokenizer(), device=device
    )
    task, prompts = icl.TextTask.builtin("antonym"), tiny.prompts(model, n=5, shots=3)
    many, others = tiny.prompts(model, n=30), icl.TextTask.builtin("past-tense").prompts(model, 5, 2)
    clean, corrupted = tiny.contrast(model, 5)
    configs = {name: icl.TrainConfig.preset(name, **TINY) for name in ("linear-5d", "concepts")}
    runs = {name: icl.train(config, folder / name, device=device) for name, config in configs.items()}
    regressor, classifier = (icl.load_model(run, device=device) for run in runs.values())
    examples = icl.training_task(regressor).prompts(regressor, 40, 4)
    classes = icl.training_task(classifier).prompts(classifier, 40, 4)
    queries = icl.training_task(regressor).prompts(regressor, 8, 4, queries=4)
    chains = icl.TrainConfig.preset("markov", **TINY | {"log_checkpoints": 0, "checkpoint_every": 2})
    chain_run = icl.train(chains, folder / "markov", device=device)
    counter = icl.load_model(chain_run, device=device)
    # Under an edit, formation searches for no circuit, whose weakest edges rounding would reorder.
    edited_run = icl.train(chains.changed(edits=[icl.Edit("z", 0, [0])]), folder / "edited", device=device)
    numbers = torch.randn(6, 2, generator=torch.Generator().manual_seed(0))
    edits = {
        "from": icl.Edit("resid_mid", 1, positions="last", value=icl.From(others)),
        "mean": icl.Edit("mlp_post", 0, neurons=[3], value=icl.Mean(others)),
        "each prompt": icl.Edit("attn_out", 2, value=torch.linspace(0, 1, 5)[:, None]),
    }
    on_text = {
        "sweep": {"variants": edits},
        "sweep, a function": {"variants": {0: icl.Edit("mlp_pre", 1, value=torch.sin)}},
        "sweep, several numbers": {"variants": edits, "metric": lambda outputs, _: outputs[:, 3]},
        "activations": {"site": "k", "positions": "labels"},
        "gradients": {"site": "mlp_out", "positions": "query"},
        "evaluate": {},
        "evaluate_controls": {},
        "generate": {"tokens": 3},
        "ablate_heads": {},
        "ablate_heads, zero": {"method": "zero"},
        "ablate_heads, resample": {"method": "resample"},
        "ablate_heads, plain": {"fast": False, "batch_size": 2},
        "ablate_heads, a function": {"metric": lambda outputs, _: outputs[:, 3].sum()},
        "ablate_heads, in parts": {"memory_gb": 1e-4},
        "estimate_heads": {"check": 2},
        "ablate_groups": {"groups": {"three": HEADS}, "draws": 2},
        "ablate_top_heads": {"k": 2, "draws": 2},
        "study_heads": {"top": 1},
        "attention_patterns": {"heads": HEADS},
        "score_heads": {},
        "attention_shares": {"heads": HEADS},
        "attribute_logits": {},
        "ablate_mlps": {},
        "knock_out": {},
        "knock_out, ranges": {"layers": [range(2), 2]},
        "attention_saliency": {},
        "logit_lens": {},
        "logit_lens, labels": {"positions": "labels", "metric": "kl"},
        "function_vector_scores": {},
        "study_head_kinds": {"draws": 2},
        "error_curves, text": {"metric": "logprob"},
        "wrong_labels, text": {"metric": "logprob"},
        "patch_layers": {},
        "patch_heads": {},
        "patch_paths": {"heads": HEADS, "method": "resample"},
        "score_edges": {"steps": 2},
        "evaluate_circuit": {"edges": EDGES},
        "find_circuit": {"size": 5, "iterations": 2},
        "compare_circuits": {"circuits": {"all": EDGES, "some": EDGES[:2]}},
        "estimate_heads, steps": {"steps": 2, "check": 0},
        "keep_heads": {"heads": HEADS, "draws": 2},
        "prune_heads": {"draws": 2},
        "head_shares": {},
        "hidden_states": {},
        "dual_model": {"through_mlp": True},
        "dual_features": {"layer": 1, "counts": [8]},
        "dual_bound": {"head": (1, 2)},
        "stacked_dual": {},
        "fine_tuned": {"rate": 0.01},
        "compare_fine_tuning": {"rate": 0.01, "orders": 2},
        "order_sensitivity": {"orders": 2},
        "scheme_properties": {"schemes": "causal"},
        "position_effects": {"schemes": "causal"},
        "study_invariance": {"schemes": "invicl", "orders": 2},
    }
    on_examples = {
        "error_curves": {"learners": ["ridge"], "shots": [2, 4]},
        "regression_regret": {},
        "compare_algorithms": {"learners": ["ridge"]},
        "match_layers": {"learners": ["ridge"]},
        "probe_examples": {"examples": [1, 4]},
        "study_dual": {"layer": 1},
    }
    on_classes = {name: {} for name in ("bayes_kl", "bayes_regret", "wrong_labels", "study_bayes")}
    made = {
        name: partial(getattr(icl, name.split(",")[0]), *given, **options)
        for given, group in [
            ((model, prompts), on_text),
            ((regressor, examples), on_examples),
            ((classifier, classes), on_classes),
        ]
        for name, options in group.items()
    }
    vector = partial(icl.concept_vector, model, task, shots=2, n=8)
    return made | {
        "evaluate, one prompt": partial(icl.evaluate, model, prompts[0]),
        "ablate_heads, shared": partial(
            icl.ablate_heads, model, tiny.prompts(model, n=7, shared=True), positions="query"
        ),
        "gradients, foils": partial(icl.gradients, model, clean, "z", positions="last"),
        "study_circuit": partial(icl.study_circuit, model, clean, 2, reference=corrupted),
        "classify": partial(icl.classify, model, icl.TextTask.builtin("topic").prompts(model, 4, 2, sets=2)),
        "icl_score": partial(icl.icl_score, model, str(task.pairs), early=4, late=12, window=3, n=4),
        "probe_layers": partial(icl.probe_layers, model, many),
        "apply_probes": lambda: icl.apply_probes(icl.probe_layers(model, many), model, others),
        "concept_vector": vector,
        "concept_vector, state": partial(vector, method="state"),
        "study_gradients": partial(icl.study_gradients, model, prompts[:2].first(2), rate=0.01),
        "study_pruning": partial(icl.study_pruning, regressor, examples),
        "study_regression": partial(icl.study_regression, regressor, n=8, shifts={}, learners=["zero"]),
        "study_regret": partial(icl.study_regret, regressor, n=8),
        "series_regret": partial(icl.series_regret, model, n=2, length=4),
        "informative_bandit": partial(icl.informative_bandit, model, n=2, shots=(0, 1)),
        "p_probe": partial(icl.p_probe, regressor, queries, steps=[2]),
        "weight_sparsity": partial(icl.weight_sparsity, model),
        "kernel_ridge_attention": partial(icl.kernel_ridge_attention, lengths=[5], n=2),
        "descent_under_masks": partial(icl.descent_under_masks, 2, 3, layers=2, n=4),
        "simulate_gd": partial(icl.simulate_gd, numbers, numbers, [numbers[:2]]),
        "check_model": partial(icl.check_model, regressor),
        "over_checkpoints": partial(
            icl.over_checkpoints, runs["linear-5d"], partial(icl.evaluate, prompts=examples), device=device
        ),
        "fine_tune_pruned": lambda: icl.fine_tune_pruned(
            runs["linear-5d"], [(1, 0)], 1, folder / "pruned", device=device
        ).curve(),
        "pretraining_error": partial(
            icl.pretraining_error,
            folder / "depths",
            configs["concepts"],
            depths=[1],
            steps=[2],
            n=8,
            device=device,
        ),
        "rule_distances": partial(icl.rule_distances, counter, chains.task.prompts(counter, 8)),
        "error_curves, tokens": partial(icl.error_curves, counter, chains.task.prompts(counter, 8)),
        "error_curves, classes": partial(icl.error_curves, classifier, classes, shots=[4]),
        "study_formation": partial(icl.study_formation, edited_run, n=8, device=device),
        "train_grid": partial(
            icl.train_grid,
            chains,
            {"optimizer.name": ["sgd", "adamw"]},
            out=folder / "grid",
            seeds=2,
            workers=1,
            device=device,
        ),
        "demo": partial(icl.demo, folder / "demo", configs["linear-5d"], device=device),
    }


def outcomes(folder, device="cpu"):
    """What every call gives. The parts of a report stand under their own names."""
    return _outcomes(folder, device)


@cache  # apart from the default above, since a cache tells a default from the same value given
def _outcomes(folder, device):
    given = {}
    for name, call in calls(folder, device).items():
        outcome = call()
        is_report = isinstance(outcome, icl.Report)
        given |= (
            {f"{name}: {part}": result for part, result in outcome.results.items()}
            if is_report
            else {name: outcome}
        )
    return given


def tensors_of(outcome):
    if isinstance(outcome, icl.Result):
        stored = {
            field.name: getattr(outcome, field.name) for field in fields(outcome) if field.name != "seconds"
        }
        return {name: value for name, value in stored.items() if isinstance(value, torch.Tensor)}
    return torch.tensor(list("".join(outcome).encode())) if isinstance(outcome, list) else outcome


def analyses(folder, device="cpu"):
    return {name: tensors_of(outcome) for name, outcome in outcomes(folder, device).items()}


def trainings(folder, base):
    tuning = {"base": str(base), "tasks": ["parity"], "lora": 2, "shots": 2, "steps": 3, "batch_size": 3}
    found = {}
    for name, config in {"small": SMALL, "tuned": tuning | {"optimizer": {"lr": 0.03}}}.items():
        run = icl.train(config, folder / name)
        found[f"{name} weights"] = torch.cat([w.detach().flatten() for w in icl.load_model(run).parameters()])
        found[f"{name} log"] = torch.tensor(run.log()[["step", "loss", "error"]].to_numpy())
    return found


def failure(job):
    try:
        job()
    except ValueError as error:
        return str(error)
    return "no error"


def main(folder, base):
    rank, model = int(os.environ["RANK"]), tiny.model("llama")
    prompts, own = tiny.prompts(model, n=6), tiny.prompts(model, seed=rank)
    with mock.patch.object(Editor, "finish", autospec=True, side_effect=Editor.finish) as finish:
        effects = icl.ablate_heads(model, prompts, method="zero")
    effects.save(folder / "effects")
    effects.save(folder / f"effects-{rank}")
    with icl.alone():
        alone = icl.evaluate(model, own)
    alone.save(folder / f"alone-{rank}")

    def metric(outputs, targets):
        return outputs[:, :4].view(-1, 2, 2) if rank else outputs.sum()

    def with_hook():
        with model.hooks([("blocks.0.hook_mlp_out", lambda x, hook: x)] if rank else []):
            icl.ablate_heads(model, prompts)

    notes = {
        "other hooks": failure(with_hook),
        "other metric": failure(lambda: icl.evaluate(model, prompts, metric=lambda y, _: y.sum() + rank)),
        "ran": [index for call in finish.call_args_list for index in call.args[0].batch.ids.tolist()],
        "other prompts": failure(lambda: icl.evaluate(model, own)),
        "other edits": failure(lambda: icl.ablate_heads(model, prompts, heads=[(0, rank)])),
        "other config": failure(lambda: icl.train(SMALL.changed(seed=rank), folder / "never")),
        "other function": failure(
            lambda: icl.sweep(model, prompts, {0: icl.Edit("z", 1, value=lambda x: rank * x)})
        ),
        "in one": failure(lambda: icl.evaluate(model, prompts, metric=metric)),
        "in one piece": failure(
            lambda: icl.evaluate(model, prompts, metric=icl.Metric(metric, lower_is_better=True))
        ),
    }
    torch.save((analyses(folder / "runs"), trainings(folder, base), notes), folder / f"{rank}.pt")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
