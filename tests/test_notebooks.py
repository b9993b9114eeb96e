"""Run each notebook in its quick setting, with a tiny model in place of the pretrained one."""

import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

NOTEBOOKS = sorted(Path(__file__).parent.parent.glob("analyses/*.ipynb"))


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_runs_and_shows_results(path, model_folder, tmp_path):
    notebook = nbformat.read(path, 4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert not any(cell.outputs for cell in cells) and "FULL = False" in cells[0].source
    cells[0].source = re.sub(r'MODEL = ".*"', f'MODEL = "{model_folder.as_posix()}"', cells[0].source)
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()
    pages = [output.get("data", {}).get("text/html", "") for cell in cells for output in cell.outputs]
    assert any("data:image/png" in page for page in pages)
