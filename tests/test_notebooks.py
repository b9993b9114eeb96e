"""Run each notebook in its quick setting, with a tiny model in place of the pretrained one."""

import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

NOTEBOOKS = sorted(Path(__file__).parent.parent.glob("analyses/*.ipynb"))
TUTORIALS = sorted(Path(__file__).parent.parent.glob("tutorials/*.ipynb"))
QUICK = {"N": 24, "STEPS": 4, "SEARCH": {"size": 10, "iterations": 2}}


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_runs_and_shows_results(path, model_folder, tmp_path):
    notebook = nbformat.read(path, 4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert not any(cell.outputs for cell in cells) and "FULL = False" in cells[0].source
    cells[0].source = re.sub(r'MODEL = ".*"', f'MODEL = "{model_folder.as_posix()}"', cells[0].source)
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()
    pages = [output.get("data", {}).get("text/html", "") for cell in cells for output in cell.outputs]
    assert any("data:image/png" in page for page in pages)


@pytest.mark.parametrize("path", TUTORIALS, ids=lambda path: path.stem)
def test_a_tutorial_holds_its_outputs_and_still_runs(path, model_folder, tmp_path, monkeypatch):
    settings, *cells = [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
    outputs = [output for cell in cells for output in cell.outputs]
    assert path.stat().st_size < 600_000 and all(output.output_type != "error" for output in outputs)
    assert sum("image/png" in output.get("data", {}) for output in outputs) >= 3
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(settings.source, names)
    names |= QUICK | {"MODEL": str(model_folder)}
    for cell in cells:
        exec(cell.source, names)
