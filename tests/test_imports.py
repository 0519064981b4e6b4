"""Imports point one way."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import monai_gpu

ROOT = Path(monai_gpu.__file__).parent
LAYERS = [
    "integrations.private",
    "utils",
    "core",
    "backends",
    "tracing",
    "lambdas",
    "lowering",
    "engine",
    "transforms",
    "inferers",
    "integrations",
    "data.stats",
    "data.datasets",
    "data.workers",
    "data.device",
    "data.resident",
    "data",
    "checks",
    "extend",
    "bench",
    "cli",
]
MODULES = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in ROOT.glob("*/**/*.py")}
MODULES = {name.removesuffix(".__init__"): path for name, path in MODULES.items()}


def layer_of(module):
    return LAYERS.index(longest_prefix(module, LAYERS))


def longest_prefix(name, among):
    return max((one for one in among if f"{name}.".startswith(f"{one}.")), key=len, default=None)


def imported(nodes):
    """The full names that `nodes` import."""
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def own_modules(nodes):
    names = (name.removeprefix("monai_gpu.") for name in imported(nodes) if name.startswith("monai_gpu."))
    return {longest_prefix(name, MODULES) or name for name in names} - {"__version__"}


TREES = {name: ast.parse(path.read_text(encoding="utf-8")) for name, path in MODULES.items()}


def test_no_module_imports_from_a_layer_above_its_own():
    pairs = [(name, other) for name, tree in TREES.items() for other in own_modules(ast.walk(tree))]
    assert len(pairs) > 100
    assert [(name, other) for name, other in pairs if layer_of(other) > layer_of(name)] == []


def test_no_modules_import_each_other():
    graph = {name: own_modules(tree.body) for name, tree in TREES.items()}
    assert set(TopologicalSorter(graph).static_order()) == set(MODULES)


def test_the_core_and_the_backends_know_nothing_of_monai():
    below = {name: tree for name, tree in TREES.items() if name.startswith(("core", "backends"))}
    assert "core.planner" in below
    packages = {name: {one.split(".")[0] for one in imported(ast.walk(tree))} for name, tree in below.items()}
    assert [name for name, found in packages.items() if "monai" in found] == []
