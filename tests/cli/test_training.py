import json

import pytest
import tiny

import interp_icl as icl


def test_train_evaluate_and_ablate(command, tmp_path):
    (tmp_path / "c.toml").write_text('preset = "linear-5d"\n[model]\nlayers = 2\n[optimizer]\nname = "adamw"')
    assert command("train c.toml --out a --steps 20 --seed 3 --checkpoint-every 10")[0] == 0
    assert command("train --out a --resume")[0] == 0
    assert command("train --from a --steps 30 --out b")[0] == 0
    assert icl.Run("b").config.seed == 3 and icl.load_result("b").step[-1] == 30

    code, printed, _ = command(
        "eval --model a --step 10 --n 16 --shift scale=2.5,shots=4 --learner ridge --out e --json"
    )
    results = json.loads(printed)["results"]
    assert (
        code == 0
        and list(results) == ["errors", "shift_1"]
        and "trained with adamw" in results["errors"]["notes"][-1]
    )
    shifted = icl.load_result("e/shift_1")
    assert (
        shifted.settings["prompts"]["distribution"]["scale"] == 2.5
        and shifted.settings["model"]["training"]["step"] == 10
    )

    assert command("ablate --model b --n 16 --out h")[0] == 0
    model = icl.load_model("b")
    tiny.close(
        icl.load_result("h").values, icl.ablate_heads(model, icl.RegressionTask().prompts(model, n=16)).values
    )

    for line, message in [
        ("train --preset linear-5d --out a", "already holds a run"),
        ("train --out a --resume --steps 99", "steps was 20"),
        ("train --out z", "Say what to train"),
        ("eval --model nowhere", "not a small model's run"),
        ("eval --model a --shift scal=2", "Did you mean 'scale'"),
        ("eval --model a --step 7", "It kept: [0, 10, 20]"),
        ("ablate --model a --chat", "for language models"),
    ]:
        code, _, error = command(line)
        assert code == 1 and message in error


def test_the_demo_writes_one_report(command, tmp_path):
    assert command("demo --steps 20 --out d")[0] == 0
    page = (tmp_path / "d" / "report.html").read_text()
    assert all(title in page for title in ("Training", "in distribution", "Effect of each head"))
    assert "already exists" in command("demo --steps 20 --out d")[2]


@pytest.mark.parametrize(
    "name", ["linear-5d", "linear-20d", "linear-20d-long", "sparse", "sparse-16d", "relu-network"]
)
def test_presets_are_listed_and_valid(command, name):
    assert name in "".join(command("train --help")[1].split())
    assert icl.TrainConfig.preset(name).task.function in name
