"""The scripts behind docs/claims.md run, in their quick setting."""

import runpy
from pathlib import Path

import pytest

FOLDER = Path(__file__).parent.parent / "analyses" / "papers"


@pytest.mark.parametrize("name", sorted({path.stem for path in FOLDER.glob("*.py")} - {"protocol"}))
def test_runs_and_prints_figures(name, tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(FOLDER)
    monkeypatch.setattr("sys.argv", [name, "--quick", "--workers", "1", "--out", str(tmp_path)])
    monkeypatch.setattr("interp_icl.training.objective.VALIDATION_PROMPTS", 8)
    runpy.run_path(FOLDER / f"{name}.py", run_name="__main__")
    printed = capsys.readouterr().out
    assert printed.startswith("validation error: ") and " minus " in printed
