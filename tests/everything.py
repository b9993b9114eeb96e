"""Every analysis that runs a model, as tensors. ``python everything.py FOLDER`` is a launched process."""

import os
import sys
from pathlib import Path
from unittest import mock

import tiny
import torch

import interp_icl as icl
from interp_icl.engine.placement import Editor

SMALL = icl.TrainConfig.preset("linear-5d", steps=12, batch_size=15, log_every=4, model={"layers": 2})


def analyses(device="cpu"):
    model = icl.load_model(tiny.hf_model("llama"), tokenizer=tiny.tokenizer(), device=device)
    task, heads = icl.TextTask.builtin("antonym"), [(0, 1), (1, 2), (2, 0)]
    given, many = (model, tiny.prompts(model, n=5, shots=3)), (model, tiny.prompts(model, n=30))
    small = icl.descent_model(3, 2, 0.3).to(device)
    examples = small, icl.RegressionTask("linear", 3).prompts(small, n=21, shots=4)
    found = {
        "one prompt": icl.evaluate(model, given[1][0]).values,
        "shared": icl.ablate_heads(model, tiny.prompts(model, n=7, shared=True), positions="query").values,
        "plain": icl.ablate_heads(*given, fast=False, batch_size=2).values,
        "function": icl.ablate_heads(*given, metric=lambda outputs, _: outputs[:, 3].sum()).values,
        "in parts": icl.ablate_heads(*given, memory_gb=1e-4).values,
        "estimate": icl.estimate_heads(*given, method="mean").values,
        "paths": icl.patch_paths(*given, heads, method="resample").values,
        "patched": icl.patch_layers(*given).values,
        "scores": icl.score_heads(*given).values,
        "patterns": icl.attention_patterns(*given, heads).patterns,
        "attribution": icl.attribute_logits(*given).values,
        "probes": icl.probe_layers(*many).scores,
        "dual": icl.dual_model(*given, through_mlp=True).updates,
        "stacked": icl.stacked_dual(*given).values,
        "tuning": icl.compare_fine_tuning(*given, rate=0.01, orders=2)["similarity"].values,
        "orders": icl.order_sensitivity(*given, orders=2).values,
        "text": torch.tensor(list("".join(icl.generate(*given, 3)).encode())),
        "algorithms": icl.compare_algorithms(*examples, ["ridge"]).values,
    }
    for method in ("zero", "mean", "resample"):
        found[method] = icl.ablate_heads(*given, method=method).values
    for method in ("heads", "state"):
        vector = icl.concept_vector(model, task, method=method, shots=2, n=8)
        found |= {f"{method} vector": vector.vector, f"{method} scores": vector.values}
    return found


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
        effects = icl.ablate_heads(model, prompts)
    effects.save(folder / "effects")
    effects.save(folder / f"effects-{rank}")
    with icl.alone():
        alone = icl.evaluate(model, own)
    alone.save(folder / f"alone-{rank}")

    def metric(outputs, targets):
        return outputs if rank else outputs.sum()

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
        "in one": failure(lambda: icl.evaluate(model, prompts, metric=metric)),
    }
    torch.save((analyses(), trainings(folder, base), notes), folder / f"{rank}.pt")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
