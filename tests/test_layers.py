"""Imports point down the layers."""

import re
from pathlib import Path

import interp_icl

LAYERS = [
    "__main__",
    "cli stored",
    "methods",
    "training",
    "engine",
    "models tasks",
    "prompts learners",
    "results",
    "views",
]
LEVEL = {name: level for level, names in enumerate(LAYERS) for name in names.split()}


def test_no_import_points_up():
    root, upward = Path(interp_icl.__file__).parent, []
    for path in root.rglob("*.py"):
        own = LEVEL.get(path.relative_to(root).parts[0].removesuffix(".py"), len(LAYERS))
        imported = re.findall(r"^\s*from interp_icl\.(\w+)", path.read_text(), re.MULTILINE)
        upward += [(path.name, name) for name in imported if LEVEL.get(name, len(LAYERS)) < own]
    assert not upward
