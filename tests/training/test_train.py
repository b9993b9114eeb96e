import errno
import os
import signal
import subprocess
import sys
import time

import pytest
import torch
from filelock import FileLock
from safetensors.torch import load_file, save_file
from tiny import close

import interp_icl as icl
from interp_icl.training.objective import RegressionObjective
from interp_icl.training.optimizers import Muon

QUICK = icl.TrainConfig(
    task={"dim": 3},
    model={"width": 16, "layers": 2, "heads": 2, "mlp": 2},
    optimizer={"warmup": 5, "lr": 0.01},
    curriculum={"steps": 30, "dim": 1, "shots": 2},
    steps=40,
    shots=6,
    batch_size=16,
    log_every=10,
)


def weights(run):
    return {
        name: tensor
        for name, tensor in load_file(run / "model.safetensors").items()
        if name != "trainer/seconds"
    }


def assert_same(one, other):
    torch.testing.assert_close(weights(one), weights(other), rtol=0, atol=0)


def at_step(monkeypatch, step, action):
    batch = RegressionObjective.batch

    def watched(self, now):
        if now == step:
            action(self)
        return batch(self, now)

    monkeypatch.setattr(RegressionObjective, "batch", watched)


@pytest.mark.parametrize(
    "changes",
    [{}, {"model": {"layout": "merged", "scheme": "context"}, "queries": 4, "optimizer": {"name": "adamw"}}],
)
def test_training_learns_in_context(tmp_path, changes):
    before = torch.get_rng_state()
    config = QUICK.changed(
        steps=400, batch_size=64, log_every=200, checkpoint_every=200, min_shots=3, **changes
    )
    run = icl.train(config, tmp_path)
    model = icl.load_model(run)
    assert (
        torch.equal(before, torch.get_rng_state())
        and run.config == config
        and run.checkpoints == [0, 200, 400]
    )
    prompts = config.task.prompts(model, shots=6)
    scores = icl.evaluate(model, prompts)
    assert scores.mean / 3 < 0.35 and icl.evaluate(model, prompts.random_labels()).mean / 3 > 0.9
    assert icl.evaluate(icl.load_model(run, step=0), prompts).mean / 3 > 0.8
    assert scores.settings["model"]["training"]["optimizer"]["name"] == config.optimizer.name
    validation = config.task.sample(1024, 7, stream="validation")
    logged = icl.evaluate(model, icl.regression_prompts(model, validation.xs, validation.ys)).mean / 3
    assert run.log()["error"].iloc[-1] == pytest.approx(logged, rel=1e-4)


def test_kill_9_and_resume_across_a_curriculum(tmp_path):
    config = QUICK.changed(steps=600, checkpoint_every=20, log_every=100, curriculum={"steps": 580})
    program = f"import interp_icl as icl; icl.train({config.to_dict()!r}, {str(tmp_path / 'a')!r})"
    with subprocess.Popen([sys.executable, "-c", program]) as process:
        while process.poll() is None and 60 not in icl.Run(tmp_path / "a").checkpoints:
            time.sleep(0.01)
        process.kill()
    assert 0 < weights(tmp_path / "a")["trainer/step"] < 290
    resumed, unbroken = icl.train(config, tmp_path / "a", resume=True), icl.train(config, tmp_path / "b")
    assert_same(resumed.path, unbroken.path)
    assert resumed.log().drop(columns="seconds").equals(unbroken.log().drop(columns="seconds"))


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_ctrl_c_saves(tmp_path, monkeypatch, optimizer):
    config, handler = QUICK.changed(optimizer={"name": optimizer}), signal.getsignal(signal.SIGINT)
    icl.train(config, tmp_path / "b")
    at_step(monkeypatch, 13, lambda _: os.kill(os.getpid(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt, match="step 14"):
        icl.train(config, tmp_path / "a")
    assert weights(tmp_path / "a")["trainer/step"] == 14 and signal.getsignal(signal.SIGINT) is handler
    icl.train(config, tmp_path / "a", resume=True)
    assert_same(tmp_path / "a", tmp_path / "b")


def test_a_full_disk_leaves_the_last_checkpoint(tmp_path, monkeypatch):
    def full(descriptor):
        os.ftruncate(descriptor, 100)
        raise OSError(errno.ENOSPC, "No space left on device")

    config = QUICK.changed(checkpoint_every=10)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space left"):
        at_step(patch, 25, lambda _: patch.setattr(os, "fsync", full))
        icl.train(config, tmp_path / "a")
    assert icl.load_model(tmp_path / "a").cfg.training_run["step"] == 20
    assert_same(icl.train(config, tmp_path / "a", resume=True).path, icl.train(config, tmp_path / "b").path)


def test_divergence_keeps_the_last_good_state(tmp_path, monkeypatch):
    with pytest.raises(icl.DivergenceError, match="from step 0"):
        icl.train(QUICK.changed(optimizer={"lr": 300.0}), tmp_path / "a")
    at_step(monkeypatch, 25, lambda objective: objective.network.read_in.weight.data.fill_(torch.nan))
    with pytest.raises(icl.DivergenceError, match="from step 20"):
        icl.train(QUICK, tmp_path / "b")
    assert icl.load_model(tmp_path / "b").cfg.training_run["step"] == 20


def test_a_finished_run_continues_as_a_new_one(tmp_path):
    constant = QUICK.changed(optimizer={"warmup": 0, "decay": 0})  # so the longer run is a plain extension
    parent = icl.train(constant, tmp_path / "a")
    child = icl.train(constant.changed(steps=60), tmp_path / "b", start_from=parent)
    assert_same(child.path, icl.train(constant.changed(steps=60), tmp_path / "c").path)
    assert child.log()["step"].tolist() == [40, 50, 60] and weights(parent.path)["trainer/step"] == 40
    for changes, message in [
        ({}, "must be more"),
        ({"steps": 60, "model": {"attention": "relu"}}, "model.attention"),
    ]:
        with pytest.raises(ValueError, match=message):
            icl.train(constant.changed(**changes), tmp_path / "d", start_from=parent)
    assert not (tmp_path / "d").exists()


def test_folders_are_protected(tmp_path):
    run = icl.train(QUICK, tmp_path / "a")
    saved = (run.path / "model.safetensors").read_bytes()
    with pytest.raises(FileExistsError, match="already holds a run"):
        icl.train(QUICK, run)
    with pytest.raises(FileExistsError, match="is not a run"):
        icl.train(QUICK, tmp_path, resume=True)
    with FileLock(run.path / ".lock"), pytest.raises(FileExistsError, match="Another trainer"):
        icl.train(QUICK, run, resume=True)
    with pytest.raises(ValueError, match=r"optimizer.lr was 0.01, and is now 0.02"):
        icl.train(QUICK.changed(optimizer={"lr": 0.02}), run, resume=True)
    icl.train(QUICK, run, resume=True)
    assert (run.path / "model.safetensors").read_bytes() == saved


def test_damaged_checkpoints(tmp_path):
    run, path = icl.train(QUICK, tmp_path), tmp_path / "model.safetensors"
    whole, tensors = path.read_bytes(), {name: tensor.clone() for name, tensor in load_file(path).items()}
    damages = {
        "truncated": lambda: path.write_bytes(whole[:-50]),
        "lacks the weight 'read_in.bias'": lambda: save_file(
            {k: v for k, v in tensors.items() if k != "read_in.bias"}, path
        ),
        "does not fit": lambda: save_file(tensors | {"read_in.bias": torch.zeros(3)}, path),
        "NaN": lambda: save_file(tensors | {"read_in.bias": torch.full((16,), torch.nan)}, path),
        "is missing": path.unlink,
    }
    for message, damage in damages.items():
        damage()
        for use in (icl.load_model, lambda run: icl.train(QUICK, run, resume=True)):
            with pytest.raises((ValueError, FileNotFoundError), match=message):
                use(run)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("stpes = 5", "Unknown key 'stpes'.*Did you mean 'steps'"),
        ("[model]\nwidht = 8", r"'widht' in \[model\]"),
        ("[model]\nattention = 'soft'", "attention cannot be 'soft'"),
        ("[optimizer]\nlr = nan", "lr cannot be nan"),
        ("steps = 0", "steps cannot be 0"),
        ("[model]\nheads = 5", "not a multiple"),
        ("[model]\npositions = 8", "21 tokens.*holds 8"),
        ("preset = 'linear'", "Choose from: .*linear-20d"),
        ("steps = ", "Invalid value"),
    ],
)
def test_bad_configs(tmp_path, text, message):
    (tmp_path / "c.toml").write_text(text)
    with pytest.raises(ValueError, match=f"c.toml.*{message}"):
        icl.train(tmp_path / "c.toml", tmp_path / "run")


def test_a_run_with_a_users_sampler_and_classes(tmp_path):
    config = QUICK.changed(
        task={"function": lambda rng, xs: xs[..., 0] > 0}, model={"classes": 2}, precision="bfloat16"
    )
    model = icl.load_model(icl.train(config, tmp_path))
    assert icl.evaluate(model, config.task.prompts(model), metric="accuracy").mean > 0.9
    with pytest.raises(ValueError, match="your own sampler"):
        icl.training_task(model)


def test_muon_agrees_with_pytorchs():
    generator = torch.Generator().manual_seed(0)
    ours, theirs = (
        [torch.nn.Parameter(torch.ones(shape)) for shape in [(8, 24), (24, 8), (16, 16)]] for _ in range(2)
    )
    optimizers = (
        Muon(ours, 0.1, 0.9, 0.1),
        torch.optim.Muon(theirs, 0.1, 0.1, 0.9, adjust_lr_fn="match_rms_adamw"),
    )
    for _ in range(3):
        for one, other in zip(ours, theirs, strict=True):
            one.grad = torch.randn(one.shape, generator=generator)
            other.grad = one.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    close(ours, theirs, 5e-3)  # PyTorch's iterates in bfloat16; the weights have moved by about 0.1


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_mixed_precision_on_a_gpu(tmp_path):
    errors = icl.train(QUICK.changed(steps=400, batch_size=64), tmp_path, device="cuda").log()["error"]
    assert errors.iloc[-1] < 0.4


def test_a_blow_up_in_the_final_step_is_not_saved_as_good(tmp_path, monkeypatch):
    at_step(monkeypatch, 39, lambda objective: objective.network.read_out.bias.data.fill_(1e4))
    with pytest.raises(icl.DivergenceError, match="from step 30"):
        icl.train(QUICK, tmp_path)


def test_the_callers_default_dtype_does_not_matter(tmp_path):
    torch.set_default_dtype(torch.float64)
    try:
        errors = icl.train(QUICK, tmp_path).log()["error"]
    finally:
        torch.set_default_dtype(torch.float32)
    assert errors.iloc[-1] < errors.iloc[0]


def test_one_batch_that_overflows_is_skipped(tmp_path, monkeypatch):
    losses = RegressionObjective.losses

    def overflowing(self, prompts):
        return losses(self, prompts) * (torch.inf if torch.is_grad_enabled() and next(steps) == 1 else 1)

    steps = iter(range(100))
    monkeypatch.setattr(RegressionObjective, "losses", overflowing)
    log = icl.train(QUICK.changed(log_every=1), tmp_path).log()
    assert log["error"][2] == log["error"][1] != log["error"][3] and log["loss"].isna()[2]
    assert log["error"].iloc[-1] < log["error"][0]


@pytest.mark.parametrize(
    "model",
    [
        {},
        {"layers": 1, "rotary": True},
        {"layout": "merged", "scheme": "context", "attention": "linear"},
        {"scheme": "invicl"},
        {"variant": "negative"},
    ],
)
def test_leaving_out_needless_tokens_changes_no_loss_or_gradient(model, monkeypatch):
    objective = RegressionObjective(QUICK.changed(model=model, queries=3), torch.device("cpu"))
    weights = list(objective.network.parameters())

    def losses_and_gradients():
        losses = objective.losses(objective.batch(35))
        return losses, torch.autograd.grad(losses.sum(), weights)

    lean = losses_and_gradients()
    monkeypatch.setattr(type(objective.network), "_needs", lambda *_: {})
    torch.testing.assert_close(lean, losses_and_gradients(), rtol=1e-4, atol=1e-4)
