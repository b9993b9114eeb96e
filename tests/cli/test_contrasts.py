import json
from itertools import permutations

import numpy as np
import pandas as pd
import pytest
import tiny

import interp_icl as icl
from interp_icl.tasks.contrast import Contrast

WORDS = ["hot", "cold", "big", "small", "up"]
FRAME = pd.DataFrame(
    [(f"{a} and {b}, so {a} to", f"{a} and {b}, so yes to", b, a) for a, b in permutations(WORDS, 2)],
    columns=["clean", "corrupted", "answer", "foil"],
)


@pytest.fixture(autouse=True)
def files(command):
    """In the folder that ``command`` moves to."""
    FRAME.to_csv("c.csv", index=False)
    FRAME.drop(columns="corrupted").to_csv("foils.csv", index=False)
    years = [(f"13{year} to 13", "1301 to 13", year) for year in range(20, 24)]
    pd.DataFrame(years, columns=["clean", "corrupted", "label"]).to_csv("years.csv", index=False)


@pytest.mark.parametrize("method", ["mean", "resample", "zero"])
def test_ablate_draws_on_the_corrupted_texts(command, model_folder, llama, method):
    line = f"ablate --model {model_folder} --task c.csv --n 6 --seed 2 --metric logit_diff --method {method}"
    code, _, error = command(f"{line} --top 2 --out o")
    assert code == 0 and "Contrast 'c'" in error
    clean, corrupted = Contrast.from_file("c.csv").prompts(llama, 6, seed=2)
    reference = None if method == "zero" else corrupted
    expected = icl.ablate_heads(llama, clean, reference=reference, method=method, metric="logit_diff", seed=2)
    tiny.close(icl.load_result("o").values, expected.values)


@pytest.mark.parametrize("file", ["c.csv", "foils.csv", "years.csv --separator="])
@pytest.mark.parametrize("name", ["ablate", "circuits"])
def test_whole_reports(command, model_folder, name, file):
    code, printed, error = command(
        f"{name} --model {model_folder} --task {file} --n 4 --top 1 --json --out o"
    )
    assert code == 0, error
    assert json.loads(printed)["results"]
    if file != "foils.csv":
        assert icl.load_result("o").settings["reference"]["control"] == "corrupted texts"


def test_circuits_takes_another_task_as_its_reference(command, model_folder):
    line = f"circuits --model {model_folder} --task antonym --reference past-tense --n 4 --shots 2 --top 1"
    code, _, error = command(f"{line} --out o")
    assert code == 0, error
    assert icl.load_result("o").settings["reference"]["task"] == "past-tense"


def test_probe_reads_the_clean_texts(command, model_folder, llama):
    start = f"probe --model {model_folder} --task c.csv"
    assert command(start)[0] == 0
    lengths = FRAME["clean"].str.len().to_numpy(float)
    np.save("t.npy", lengths)
    assert command(f"{start} --target t.npy --out o")[0] == 0
    clean, _ = Contrast.from_file("c.csv").prompts(llama)
    expected = icl.probe_layers(llama, clean, [float(len(item.query)) for item in clean.items])
    assert icl.load_result("o").scores == pytest.approx(expected.scores, abs=1e-3)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        *(
            (f"{name} --task c.csv", f"The {name} command needs demonstrations")
            for name in ("concept", "dual", "gradients", "invariance")
        ),
        ("ablate --task c.csv --shots 0", "--shots is for a task of pairs"),
        ("ablate --task c.csv --template {x}{y}", "--template is for"),
        ("ablate --task c.csv --shared", "--shared is for"),
        ("ablate --task c.csv --chat", "--chat is for"),
        ("ablate --task c.csv --no-header", "--no-header is for"),
        ("ablate --task c.csv --reference antonym", "--reference is for"),
        ("circuits --task c.csv --scheme bag", "--scheme is for"),
        ("circuits --task c.csv --positions labels[0]", "--positions labels[0] is for"),
        ("probe --task c.csv --versus antonym", "--versus is for"),
        ("probe --task c.csv --by-examples", "--by-examples is for"),
        ("probe --task c.csv --target weights", "--target weights is for"),
        ("ablate --task years.csv", "--separator ''"),
        ("ablate --task antonym --separator=", "--separator is for a file of clean and corrupted texts"),
        ("ablate --task antonym --reference c.csv", "holds clean and corrupted texts, not pairs"),
    ],
)
def test_mistakes_are_refused_before_the_model_is_loaded(command, line, message):
    code, _, error = command(f"{line} --model ./absent")
    assert code == 1 and message in error
