import json
import subprocess
import sys

import pytest
import tiny

import interp_icl as icl
from interp_icl.cli.app import main


@pytest.fixture
def ablate(model_folder, capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main(
                [
                    "ablate",
                    "--model",
                    str(model_folder),
                    "--task",
                    "antonym",
                    "--n",
                    "4",
                    "--shots",
                    "2",
                    *map(str, arguments),
                ]
            )
        return stop.value.code, *capsys.readouterr()

    return run


def test_help_does_not_import_torch():
    program = "import sys, atexit; atexit.register(lambda: print('torch' in sys.modules))\n"
    program += "from interp_icl.cli.app import main; main(['ablate', '--help'])"
    output = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    ).stdout
    assert "--positions" in output and output.endswith("False\n")


def test_the_command_gives_what_python_gives(ablate, llama, tmp_path):
    file, out = tmp_path / "pairs.csv", tmp_path / "out"
    file.write_text("Title\n\nid;word;opposite\n1;hot;cold\n2;up;down\n3;big;small\n4;yes;no\n")
    arguments = ["--task", file, "--columns", "word", "opposite", "--template", r"{x} {y}\n", "--out", out]
    code, printed, _ = ablate(*arguments, "--positions", "last", "--group", "pair=0.1,L2H3", "--json")
    task = icl.TextTask.from_file(file, columns=("word", "opposite"))
    expected = icl.ablate_heads(
        llama, task.prompts(llama, n=4, shots=2, template="{x} {y}\n"), positions="last"
    )
    tiny.close(icl.load_result(out).values, expected.values)
    table = json.loads(printed)["results"]["heads"]["table"]
    assert code == 0 and (table[0]["layer"], table[0]["head"]) == expected.top(1)[0]
    assert icl.load_result(out / "groups").groups == {"pair": [[0, 1], [2, 3]]}

    page = (out / "report.html").read_bytes()
    code, _, error = ablate(*arguments)
    assert code == 1 and "already exists" in error and (out / "report.html").read_bytes() == page
    assert ablate(*arguments, "--overwrite", "--method", "mean", "--reference", "parity")[0] == 0
    assert icl.load_result(out).settings["reference"]["task"] == "parity"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--shots", 150], "context holds 1024"),
        (["--shots", 500], "Too few pairs"),
        (["--heads", "9.9"], "Unknown head"),
        (["--heads", "first"], "Cannot read"),
        (["--template", "{x}"], "{y}"),
        (["--task", "antonyms"], "Choose from: antonym"),
        (["--task", "missing.csv"], "no pair file"),
        (["--model", "./not/a/model"], "Cannot load the model"),
    ],
)
def test_bad_input_gets_a_message_and_leaves_no_folder(ablate, tmp_path, arguments, message):
    code, printed, error = ablate(*arguments, "--out", tmp_path / "out")
    assert code == 1 and not printed and message in error.splitlines()[-1]
    assert not (tmp_path / "out").exists()
