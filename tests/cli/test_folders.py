"""Commands refuse a folder before the work, and leave other work alone."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import interp_icl as icl
from interp_icl.results import folders


@pytest.fixture
def ablate(command, model_folder):
    return lambda line: command(f"ablate --model {model_folder} --n 4 --shots 2 --top 0 {line}")


@pytest.fixture
def refused_at_once(command):
    """The model does not exist, so any other message would mean that the folder was accepted."""

    def run(line, message):
        code, printed, error = command(f"ablate --model ./absent --task antonym {line}")
        assert code == 1 and not printed and message in error

    return run


def test_a_users_files_are_not_overwritten(ablate, refused_at_once):
    shutil.copy(Path(icl.__file__).parent / "tasks/data/antonym.csv", "pairs.csv")
    for name in ("heads.csv", "controls.csv", "report.html"):
        Path(name).write_text("mine")
        refused_at_once("--out . --overwrite", name)
        assert Path(name).read_text() == "mine"
        Path(name).unlink()
    for _ in range(2):
        assert ablate("--task pairs.csv --out . --overwrite")[0] == 0
    assert len(icl.TextTask.from_file("pairs.csv")) == 171 and not list(Path().glob(".*"))


def test_folders_that_could_not_be_saved_to(refused_at_once):
    Path("link").symlink_to("nowhere")
    refused_at_once("--out link", "leads nowhere")
    refused_at_once("--out link/below", "leads nowhere")
    refused_at_once(f"--out {'x' * 300}", "too long")
    with folders.reserved(Path("busy"), [], False):
        refused_at_once("--out busy", "Another command")
    assert not Path("busy").exists()


def test_a_tilde_is_the_home_folder(ablate, refused_at_once, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert ablate("--task antonym --out ~/o")[0] == 0
    assert icl.load_result(tmp_path / "home/o").top(1) and not Path("~").exists()
    refused_at_once("--out ~/o", "already exists")


def test_resuming_a_finished_run_keeps_an_analysis_in_its_folder(command):
    assert command("train --preset linear-5d --steps 2 --out run")[0] == 0
    model = icl.load_model("run")
    icl.evaluate(model, icl.training_task(model).prompts(model, 4)).save("run", overwrite=True)
    code, _, error = command("train --out run --resume")
    assert code == 0 and "holds other results" in error and isinstance(icl.load_result("run"), icl.Scores)
    assert command("ablate --model run --n 8 --top 0 --out run --overwrite")[0] == 0
    assert command("train --out run --resume")[0] == 0
    assert isinstance(icl.load_result("run"), icl.HeadEffects) and Path("run/controls.csv").exists()


def test_targets_in_file_order_follow_their_rows(command, model_folder):
    words = [word for word, _ in icl.TextTask.builtin("capitalize").pairs[:80]]
    flags = np.random.default_rng(0).integers(2, size=80)
    rows = [
        f"{word} {'yes' if flag else 'no'},same{index}"
        for index, (word, flag) in enumerate(zip(words, flags, strict=True))
    ]
    Path("pairs.csv").write_text("\n".join(["input,output", *rows]))
    np.save("y.npy", flags)
    start = f"probe --model {model_folder} --task pairs.csv --shots 1 --positions inputs --target y.npy"
    for n in (80, 60):
        assert command(f"{start} --n {n} --out {n}")[0] == 0 and icl.load_result(str(n)).scores[0] == 1
    np.save("y.npy", flags[:70])
    assert "each of the 80 pairs" in command(f"{start} --n 60")[2]


def test_reading_options_hold_for_every_file(command, model_folder):
    pairs = icl.TextTask.builtin("antonym").pairs[:40]
    Path("bare.csv").write_text("\n".join(f"{x},{y}" for x, y in pairs))
    Path("named.csv").write_text("\n".join(["b,a", *(f"{y},{x}" for x, y in pairs)]))
    expected = f"40 pairs, such as {pairs[0]}"
    for file, reading in [("bare.csv", "--no-header"), ("named.csv", "--columns a b")]:
        for line, files in [
            (f"ablate --top 0 --task {file} --reference {file}", 2),
            (f"probe --n 20 --task antonym --versus {file}", 1),
            (f"concept --task {file} --other parity --rank-with {file} --heads 1 --layer 0", 2),
        ]:
            name, options = line.split(maxsplit=1)
            code, _, error = command(f"{name} --model {model_folder} --n 4 --shots 2 {options} {reading}")
            assert code == 0 and error.count(expected) == files
        Path("usual.csv").write_text("\n".join(["input,output", Path("bare.csv").read_text()]))
        line = f"ablate --model {model_folder} --n 4 --shots 2 --top 0 --task {file} --reference usual.csv"
        assert command(f"{line} {reading}")[2].count(expected) == 2
    assert "describes a file" in command(f"ablate --model {model_folder} --task antonym --no-header")[2]
