"""Run the manual's examples, with a tiny model in place of the pretrained one, and check its links."""

import re
import runpy
import shlex
from pathlib import Path

import pytest
import tiny

import interp_icl as icl
from interp_icl.cli.app import main

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
MODELS = r"HuggingFaceTB/SmolLM2-135M|openai-community/gpt2|\bMODEL\b"
MAKE_PICTURES = runpy.run_path(ROOT / "docs/make_pictures.py")
# These come last, so they replace the page's own values.
SHORTER = {
    "grid": "--steps 1 --seeds 1 --workers 1",
    "train": "--steps 3",
    "demo": "--steps 3",
    "check": "",
    "concept": "--n 4",
    "probe": "--n 24",
}


def blocks(page, language):
    return "".join(re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL))


def commands(page):
    lines = blocks(page, "sh").replace("\\\n", " ")
    return re.findall(r"(?:^interp-icl|-m interp_icl) (.*)", lines, re.MULTILINE)


@pytest.fixture(autouse=True)
def in_a_folder_with_pairs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    MAKE_PICTURES["copy_files"]()
    Path("contrast.csv").write_text(tiny.contrast_table().to_csv(index=False))


@pytest.fixture
def short_training(monkeypatch):
    """A preset trains for four steps, whatever an example says."""
    preset = icl.TrainConfig.preset
    monkeypatch.setattr(
        icl.TrainConfig, "preset", lambda name, **changes: preset(name, **changes | {"steps": 4})
    )


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name
)
def test_python_examples_run_and_draw_their_pictures(page, model_folder, short_training):
    text = re.sub(MODELS, model_folder.as_posix(), page.read_text())
    drawn = dict(MAKE_PICTURES["pictures"](text))
    assert list(drawn) == re.findall(r"\]\((pictures/[^ )]+)", text)
    assert all(figure.axes for figure in drawn.values())


@pytest.mark.parametrize("page", [*filter(commands, PAGES)], ids=lambda page: page.name)
def test_shell_examples_run(page, model_folder):
    """On few prompts, in one process on the CPU."""
    if any("RUN" in line for line in commands(page)):
        icl.train({"steps": 2, "model": {"layers": 1}}, "RUN")
    for line in commands(page):
        words = shlex.split(
            re.sub(MODELS, model_folder.as_posix(), line.replace("cuda", "cpu")), comments=True
        )
        small = any(word.startswith(("RUN", "runs/")) for word in words)
        with pytest.raises(SystemExit) as stop:
            main([*words, *SHORTER.get(words[0], "--n 40" if small else "--n 4").split()])
        assert not stop.value.code, line


def test_the_config_example_is_read():
    Path("my.toml").write_text(blocks(ROOT / "docs/training.md", "toml"))
    assert icl.read_config("my.toml").task.function == "sparse"


def test_the_reference_is_current():
    for page, lines in runpy.run_path(ROOT / "docs/make_reference.py")["PAGES"].items():
        assert (ROOT / "docs" / page).read_text() == "\n".join(lines()) + "\n", "run make reference"
    assert all(re.search(rf"\| `{name}\b", (ROOT / "docs/api.md").read_text()) for name in icl.__all__)


def test_links_lead_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)# ]*)#?([^) ]*)", page.read_text()):
            linked = page.parent / target if target else page
            assert linked.is_file(), (page.name, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings], (
                    anchor
                )
    assert all(f"(docs/{page.name})" in PAGES[0].read_text() for page in PAGES[2:])
