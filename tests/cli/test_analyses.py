import json

import numpy as np
import pytest
import tiny

import interp_icl as icl


def test_probe(command, model_folder, tmp_path):
    start = f"probe --model {model_folder} --task antonym --n 40 --shots 2"
    code, printed, _ = command(f"{start} --versus parity --by-examples --untrained --out p --json")
    assert code == 0 and list(json.loads(printed)["results"]) == ["probes", "by_examples"]
    target = np.random.default_rng(0).normal(size=40)
    np.save(tmp_path / "t.npy", target)
    assert command(f"{start} --target t.npy --heads 1.2 --out q")[0] == 0
    model = tiny.model("llama")
    expected = icl.probe_layers(model, tiny.prompts(model, n=40), target, heads=[(1, 2)])
    assert icl.load_result("q").scores == pytest.approx(expected.scores, abs=1e-3)
    assert "for regression prompts" in command(f"{start} --target ridge")[2]
    assert "Choose from" in command(f"{start} --target answr")[2]


def test_circuits(command, model_folder, tmp_path):
    assert command(f"circuits --model {model_folder} --task antonym --n 4 --shots 2 --top 1 --out c")[0] == 0
    page = (tmp_path / "c" / "report.html").read_text()
    assert all(title in page for title in ("Paths between heads", "Attention knockout", "Direct attribution"))


def test_concept(command, model_folder):
    start = f"concept --model {model_folder} --task antonym --shots 2 --n 4"
    code, printed, _ = command(f"{start} --heads 2 --layer 1 --other parity --out v")
    vector = icl.load_result("v")
    assert code == 0 and "does not work" in printed
    assert (len(vector.heads), vector.layer, vector.settings["other tasks"]) == (2, 1, ["parity"])


def test_regret(command, model_folder):
    assert command(f"regret --model {model_folder} --n 2 --length 5 --out r")[0] == 0
    assert icl.load_result("r").values.shape == (6, 5, 2)
    assert command("train --preset linear-5d --steps 2 --out run")[0] == 0
    assert "plateau of least squares" in command("regret --model run --n 16")[1]


@pytest.mark.parametrize(("name", "parts"), [("dual", 5), ("gradients", 5), ("invariance", 3)])
def test_on_a_language_model(command, model_folder, name, parts):
    code, printed, _ = command(f"{name} --model {model_folder} --task antonym --n 6 --shots 2 --out o --json")
    assert code == 0 and len(json.loads(printed)["results"]) == parts and icl.load_result("o").plot()


@pytest.mark.parametrize(
    ("name", "text"), [("dual", "untrained"), ("gradients", "nearest to"), ("invariance", "not inv")]
)
def test_on_a_run(command, name, text):
    assert command("train --preset linear-5d --steps 2 --out run")[0] == 0
    code, printed, _ = command(f"{name} --model run --n 64")
    assert code == 0 and text in printed


@pytest.mark.parametrize("line", ["concept --heads 2 --layer 1", "invariance --scheme causal --orders 2"])
def test_the_metric_is_passed_on(command, model_folder, line):
    code, _, error = command(
        f"{line} --model {model_folder} --task antonym --n 4 --shots 2 --metric prob --out o"
    )
    assert code == 0, error
    assert icl.load_result("o").settings["metric"] == "prob"


def test_relabel(command, model_folder):
    start = f"ablate --model {model_folder} --task animal-or-country --n 4 --shots 2 --top 0 --relabel"
    code, printed, _ = command(f"{start} symbols --json")
    assert code == 0 and json.loads(printed)["settings"]["prompts"]["task"] == "animal-or-country, symbols"
    assert "symbols" in command(f"{start} signs")[2].splitlines()[-1]
