"""The wheel holds every file, and works away from the sources."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent

USE = """
import sys
from importlib.metadata import distributions
from pathlib import Path

target, model = sys.argv[1:]
[installed] = distributions(path=[target])
main = installed.entry_points["interp-icl"].load()
for arguments in (
    "demo --steps 5 --out demo".split(),
    [*"ablate --task antonym --n 4 --shots 2 --positions last --out ablation --model".split(), model],
):
    try:
        main(arguments)
    except SystemExit as stop:
        assert not stop.code, arguments
for name, module in list(sys.modules.items()):
    if name.partition(".")[0] == "interp_icl":
        assert Path(module.__file__).is_relative_to(target), module
"""


def python(*arguments, cwd, **environment):
    done = subprocess.run(
        [sys.executable, *arguments], cwd=cwd, env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from a copy, since a build leaves files beside its sources."""
    copy = tmp_path_factory.mktemp("sources")
    shutil.copytree(ROOT / "interp_icl", copy / "interp_icl", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, copy)
    python("-c", "from setuptools.build_meta import build_wheel; build_wheel('dist')", cwd=copy)
    [path] = copy.glob("dist/*.whl")
    return path


def test_the_wheel_holds_every_file(wheel):
    paths = [path.relative_to(ROOT) for path in (ROOT / "interp_icl").rglob("*") if path.is_file()]
    sources = {p.as_posix() for p in paths if "__pycache__" not in p.parts and not p.name.startswith(".")}
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == sources


def test_the_installed_copy_runs(wheel, model_folder, tmp_path):
    target = tmp_path / "installed"
    python("-m", "pip", "install", "--no-deps", "--no-index", "--target", target, wheel, cwd=tmp_path)
    python("-c", USE, target, model_folder, cwd=tmp_path, PYTHONPATH=str(target), HF_HUB_OFFLINE="1")
    for out in ("demo", "ablation"):
        assert "</html>" in (tmp_path / out / "report.html").read_text(encoding="utf-8")
