"""Two CPU processes on loopback, against one."""

import json
import os
import socket
import subprocess
import sys
import time

import everything
import pytest
import tiny
import torch

import interp_icl as icl

ENV = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def finished(*arguments):
    done = subprocess.run(
        [sys.executable, "-m", *map(str, arguments)], env=ENV, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout


@pytest.fixture(scope="module")
def launched(tmp_path_factory, model_folder):
    folder = tmp_path_factory.mktemp("launched")
    address = ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    finished(
        "torch.distributed.run", *address, "--nproc-per-node", 2, everything.__file__, folder, model_folder
    )
    return folder, *zip(*(torch.load(folder / f"{rank}.pt") for rank in (0, 1)), strict=True)


def test_analyses_equal_those_of_one_process(launched, runs_folder):
    first, second = launched[1]
    torch.testing.assert_close(first, second, atol=1e-14, rtol=0, equal_nan=True)
    torch.testing.assert_close(first, everything.analyses(runs_folder), atol=2e-4, rtol=1e-4, equal_nan=True)


def test_training_agrees_with_one_process(launched, tmp_path, model_folder):
    """Neither batch size is even, so the processes' shares have different weights."""
    expected = everything.trainings(tmp_path, model_folder)
    for own in launched[2]:
        torch.testing.assert_close(own, expected, atol=2e-4, rtol=1e-4, equal_nan=True)
    untrained = torch.cat([w.flatten() for w in icl.load_model(model_folder).parameters()])
    assert (expected["tuned weights"] - untrained).abs().max() > 2e-3


def test_prompts_are_split_and_one_process_writes(launched, llama):
    folder, ran = launched[0], [notes["ran"] for notes in launched[3]]
    assert sorted(ran[0] + ran[1]) == list(range(6)) and len(ran[0]) == 3
    assert icl.load_result(folder / "effects").settings["processes"] == 2
    assert (folder / "effects-0").exists() and not (folder / "effects-1").exists()
    for rank in (0, 1):
        expected = icl.evaluate(llama, tiny.prompts(llama, seed=rank))
        tiny.close(icl.load_result(folder / f"alone-{rank}").values, expected.values)


def test_different_work_is_refused_and_errors_reach_all(launched):
    for notes in launched[3]:
        assert all(
            "icl.alone()" in notes[f"other {what}"]
            for what in ("prompts", "edits", "config", "hooks", "metric", "function")
        )
        assert "returns one number" in notes["in one"] and "returns one number" in notes["in one piece"]
    assert not (launched[0] / "never").exists()


def test_a_command_under_accelerate_prints_and_saves_once(model_folder, llama, tmp_path):
    launcher = ["accelerate.commands.launch", "--multi_gpu", "--num_processes", 2, "--num_machines", 1]
    launcher += ["--main_process_ip", "127.0.0.1", "--main_process_port", free_port(), "-m", "interp_icl"]
    job = ["ablate", "--model", model_folder, "--task", "antonym", "--n", 4, "--shots", 2]
    printed = finished(*launcher, *job, "--json", "--out", tmp_path)
    assert json.loads(printed)["settings"]["processes"] == 2
    tiny.close(icl.load_result(tmp_path).values, icl.ablate_heads(llama, tiny.prompts(llama)).values)


@pytest.mark.parametrize("victim", [0, 1])
def test_a_killed_worker_fails_the_job_and_loses_no_checkpoint(tmp_path, victim):
    """With no launcher to end the other process, as when it is on another machine."""
    config, run = tmp_path / "config.toml", icl.Run(tmp_path / "run")
    config.write_text("steps = 1000000\ncheckpoint_every = 5\n[model]\nlayers = 1\nwidth = 8\n")
    env = ENV | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": "2"}
    command = [sys.executable, "-m", "interp_icl", "train", config, "--out", run.path]
    workers = [
        subprocess.Popen(
            command, env=env | {"RANK": rank, "LOCAL_RANK": rank}, stderr=subprocess.PIPE, text=True
        )
        for rank in "01"
    ]
    try:
        while len(run.checkpoints) < 4:
            assert all(worker.poll() is None for worker in workers)
            time.sleep(0.05)
        kept = run.checkpoints
        workers[victim].kill()
        message = workers[1 - victim].communicate(timeout=30)[1]
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()
    assert workers[1 - victim].returncode != 0 and "Another process of this job stopped" in message
    assert set(kept) <= set(run.checkpoints)
    steps = [icl.load_model(run, step=step).cfg.training_run["step"] for step in (kept[-1], None)]
    assert steps[0] == kept[-1] and steps[1] >= kept[-2]
    longer = icl.train(run.config.changed(steps=steps[1] + 2), tmp_path / "longer", start_from=run)
    assert longer.rows()[-1]["step"] == steps[1] + 2
