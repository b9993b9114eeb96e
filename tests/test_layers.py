"""Imports point down the layers, with no circles."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import interp_icl

LAYERS = [
    "__init__ __main__",
    "cli stored",
    "overviews",
    "theory",
    "methods",
    "training",
    "engine",
    "models tasks",
    "prompts learners",
    "results",
    "views",
    "checks cluster progress settings",
]
LEVEL = {name: level for level, names in enumerate(LAYERS) for name in names.split()}
ROOT = Path(interp_icl.__file__).parent
MODULES = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in ROOT.rglob("*.py")}


def imported(node):
    """The package's modules that some code imports when it runs. The package itself is ``__init__``."""
    if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
        return
    names = []
    if isinstance(node, ast.Import):
        names = [alias.name for alias in node.names]
    elif isinstance(node, ast.ImportFrom):
        assert not node.level, "relative imports would escape this check"
        full = [f"{node.module}.{alias.name}" for alias in node.names]
        names = [name if name.removeprefix("interp_icl.") in MODULES else node.module for name in full]
    yield from (name.partition(".")[2] or "__init__" for name in names if name.startswith("interp_icl"))
    for child in ast.iter_child_nodes(node):
        yield from imported(child)


GRAPH = {name: set(imported(ast.parse(path.read_text()))) for name, path in MODULES.items()}


def level(module):
    return LEVEL[module.partition(".")[0]]


def test_no_import_points_up():
    """Only the top layer may use the public names."""
    upward = {(own, other) for own, others in GRAPH.items() for other in others if level(other) < level(own)}
    assert {(own, other) for own, other in upward if level(own) > 1 or other != "__init__"} == set()


def test_there_is_no_circle():
    order = list(TopologicalSorter(GRAPH).static_order())
    assert order.index("engine.runner") < order.index("methods.heads.ablation")
