"""Small models of tokens: their network, their training, and what forms in it."""

import json

import numpy as np
import pytest
import tiny
import torch
import torch.nn.functional as F
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

import interp_icl as icl
from interp_icl.models.small import SmallTransformer

SHORT = {"steps": 3, "shots": 6, "batch_size": 4, "log_checkpoints": 0, "model": {"width": 8}}


def weights_of(run, step=None):
    return {name: weight.detach() for name, weight in icl.load_model(run, step=step).named_parameters()}


@pytest.mark.parametrize("reads", [{"vocabulary": 7}, {"dim": 3}])
def test_rotary_positions(reads):
    model = icl.small_model(**reads, rotary=True, width=16, heads=2, layers=2)
    task = icl.MarkovChains(7) if "vocabulary" in reads else icl.RegressionTask(dim=3)
    prompts = task.prompts(model, 4, 5)
    q, k = (
        tiny.cached(model, prompts, 0, f"blocks.1.attn.hook_{site}").transpose(0, 1)[None] for site in "qk"
    )
    angles = (torch.arange(q.shape[2])[:, None] * 1000 ** -(torch.arange(4) / 4)).repeat(1, 2)[None]
    q, k = apply_rotary_pos_emb(q, k, angles.cos(), angles.sin())
    scores = (q @ k.mT)[0] / 8**0.5 + torch.full(q.shape[2:3] * 2, -torch.inf).triu(1)
    tiny.close(tiny.cached(model, prompts, 0, "blocks.1.attn.hook_pattern"), scores.softmax(-1))
    fast, plain = (icl.ablate_heads(model, prompts, fast=way) for way in (True, False))
    assert fast.settings["path"] == "fast" and not any(icl.check_model(model).problems.values())
    tiny.close(fast.values, plain.values)
    everything = icl.score_edges(model, prompts).to_frame()["edge"]
    tiny.close(icl.evaluate_circuit(model, prompts, everything).values, fast.baseline)


def test_head_scores_on_three_tokens():
    model = icl.small_model(vocabulary=3, rotary=True)
    prompts = icl.MarkovChains().prompts(model, 2, 9)
    found = icl.score_heads(model, prompts).sel(measure="induction", layer=1, head=2).values
    for index, tokens in enumerate(prompts.inputs.tolist()):
        pattern = tiny.cached(model, prompts, index, "blocks.1.attn.hook_pattern")[2]
        keys = [
            [key for key in range(1, place + 1) if tokens[key - 1] == tokens[place]] for place in range(10)
        ]
        tiny.close(
            found[index],
            torch.stack([pattern[place, at].sum() for place, at in enumerate(keys) if at]).mean(),
        )
    raw = icl.token_prompts(model, [[0, 1, 2, 1]], [[False, False, True, True]])
    assert icl.score_heads(model, raw).mean[1].isfinite().all()


@pytest.mark.parametrize("edits", [[], [icl.Edit("z", 0, [1], "labels", value=torch.arange(4.0))]])
def test_a_step_of_plain_sgd_is_that_of_autograd(tmp_path, edits):
    optimizer = {"name": "sgd", "lr": 0.3, "warmup": 0, "decay": 0, "clip": 0}
    config = icl.TrainConfig.preset("markov", **SHORT, optimizer=optimizer, checkpoint_every=1, edits=edits)
    run = icl.train(config, tmp_path)
    for step in range(2):
        model = icl.load_model(run, step=step)
        tokens = config.task.sample(4, 6, stream="training", step=step).tokens

        def hold(z, hook):
            z = z.clone()
            z[:, :-1, 1] = torch.arange(4.0)
            return z

        logits = model.run_with_hooks(tokens[:, :-1], fwd_hooks=[("blocks.0.attn.hook_z", hold)] * len(edits))
        F.cross_entropy(logits.mT, tokens[:, 1:]).backward()
        expected = {name: (weight - 0.3 * weight.grad).detach() for name, weight in model.named_parameters()}
        tiny.close(weights_of(run, step + 1), expected, 1e-5)
    prompts = config.task.prompts(model, 4)
    hooks = [("blocks.0.attn.hook_z", hold)] * len(edits)
    tiny.close(icl.evaluate(model, prompts).values, tiny.plain_logprob(model, prompts, lambda _: hooks))


def test_edits_are_stored_or_refused(tmp_path):
    hidden = icl.Edit("scores", 0, positions="last", keys="labels[0]", value=-torch.inf)
    config = icl.TrainConfig.preset("markov", **SHORT, edits=[hidden])
    run = icl.train(config, tmp_path / "run")
    assert run.config == config and "Infinity" not in (run.path / "run.json").read_text()
    model = icl.load_model(run)
    patterns = icl.activations(model, config.task.prompts(model, 2), "pattern", layers=[0], positions="last")
    assert not patterns.values[..., 0].any() and "under edits" in repr(run.curve())
    with pytest.raises(ValueError, match="cannot store"):
        config.changed(edits=[icl.Edit("z", 0, value=torch.sin)])
    with pytest.raises(ValueError, match="layer must be between 0 and 1"):
        icl.train(config.changed(edits=[{"site": "z", "layer": 5}]), tmp_path / "never")
    assert not (tmp_path / "never").exists()


@pytest.mark.parametrize("preset", ["markov", "item-label", "hidden-markov"])
def test_a_stopped_run_ends_as_an_unbroken_one(tmp_path, monkeypatch, preset):
    config = icl.TrainConfig.preset(preset, **SHORT, min_shots=2, checkpoint_every=1)
    whole, batch = icl.train(config, tmp_path / "whole"), icl.TokenTask.sample
    with monkeypatch.context() as patched, pytest.raises(ZeroDivisionError):
        patched.setattr(
            icl.TokenTask, "sample", lambda *a, **k: 1 / 0 if k.get("step") == 2 else batch(*a, **k)
        )
        icl.train(config, tmp_path / "stopped")
    tiny.close(weights_of(icl.train(config, tmp_path / "stopped", resume=True)), weights_of(whole), 0)
    first, last = (icl.load_model(whole, step=step).W_E for step in (0, 3))
    assert torch.equal(first, last) == config.frozen_embedding


def test_a_samplers_mask_chooses_the_tokens_of_the_loss(tmp_path):
    def second_half(rng, n, length):
        return rng.integers(4, size=(n, length)), np.tile(np.arange(length) >= 5, (n, 1))

    task = icl.SampledSequences(second_half, 4)
    run = icl.train(icl.TrainConfig.preset("markov", **SHORT, task=task), tmp_path)
    tokens = task.sample(1024, 6, stream="validation").tokens
    loss = F.cross_entropy(icl.load_model(run)(tokens[:, :-1])[:, 4:].mT, tokens[:, 5:])
    assert run.log()["error"].iloc[-1] == pytest.approx(loss.item(), abs=1e-5)
    with pytest.raises(ValueError, match="your own sampler second_half"):
        run.config  # noqa: B018


def test_the_initial_scale_is_applied_and_recorded(tmp_path):
    usual, small = (SmallTransformer(icl.ModelConfig(init_scale=scale), 3) for scale in (1, 0.1))
    tiny.close(small.layers[0].attn.q.weight, 0.1 * usual.layers[0].attn.q.weight, 1e-7)
    run = icl.train(icl.TrainConfig.preset("markov", **SHORT).changed(model={"init_scale": 0.1}), tmp_path)
    assert run.about()["config"]["model"]["init_scale"] == 0.1 and "0.1 times" in repr(run.curve())


def test_an_older_run_does_not_resume_with_a_newer_setting(tmp_path):
    config = icl.TrainConfig.preset("linear-5d", steps=1)
    about = icl.train(config, tmp_path).path / "run.json"
    stored = json.loads(about.read_text())
    del stored["config"]["model"]["rotary"]
    about.write_text(json.dumps(stored))
    icl.train(config, tmp_path, resume=True)
    with pytest.raises(ValueError, match="rotary was False"):
        icl.train(config.changed(model={"rotary": True}), tmp_path, resume=True)


def test_an_induction_circuit_forms(command):
    config = icl.TrainConfig.preset("markov", steps=300, shots=40, log_checkpoints=4, log_every=300)
    run = icl.train(config, "run")
    assert run.checkpoints == [0, 1, 7, 45, 300]
    formation = icl.study_formation(run, n=64)["formation"]
    assert formation.nearest_rules[0] != "bigram" and formation.nearest_rules[300] == "bigram"
    model = icl.load_model(run, step=45)
    distances = icl.rule_distances(model, config.task.prompts(model, 64))
    tiny.close(formation["bigram"][3], distances.late[2])
    cuts = formation.values[np.char.endswith(formation.quantities, "edge")].mean(2)
    assert cuts[:, -1].max() > 10 * cuts[:, 0].max() and len(formation.plot().axes) == 4

    code, printed, _ = command("eval --model run --n 64 --shift concentration=0.3,shots=9")
    assert code == 0 and "nearest rule is 'bigram'" in printed and "concentration=0.3" in printed
    for line in ("ablate", "probe", "circuits --no-edges"):
        assert command(f"{line} --model run --n 32 --shots 8")[0] == 0
    for line in ("concept --model run", "regret --model run", "eval --model run --task linear"):
        code, _, error = command(line)
        assert code == 1 and error.startswith("Error")
