"""Each private name of another library that we use is listed, and losing it is a fallback or a clear error."""

import ast
import gzip
import runpy

import monai.data as md
import numpy as np
import pytest
import torch
from isal import isal_zlib

import monai_gpu
from monai_gpu.integrations import private
from monai_gpu.lowering.io import loading
from monai_gpu.tracing.registry import LOWERINGS
from tests.test_imports import TREES, imported

# The integrations hold the list. A numba backend that cannot be loaded gives way to torch, and benchmarks may fail.
EXEMPT = ("integrations.", "backends.numba_backend.", "bench.")
DOCUMENTED = {"_replace", "_asdict", "_fields", "_field_defaults", "_make", "_exit", "_getframe"}  # by Python
ONLY_SET = {"_tracing"}  # which does no harm in the versions of MONAI that lack it


def is_private(name):
    return name.startswith("_") and not name.startswith("__")


def defined(node):
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return node.name
    if isinstance(getattr(node, "ctx", None), ast.Store):
        is_own = isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in ("self", "cls")
        return node.attr if is_own else getattr(node, "id", None)
    return None


def test_all_are_listed():
    nodes = [(name, node) for name, tree in TREES.items() for node in ast.walk(tree)]
    listed = {name for names in private.MEMBERS.values() for name in names.split()}
    listed |= {name for lowering in LOWERINGS.values() for path in lowering.needs for name in path.split(".")}
    known = listed | DOCUMENTED | ONLY_SET | {defined(node) for _, node in nodes}
    checked = [(module, node) for module, node in nodes if not module.startswith(EXEMPT)]
    read = {
        (module, node.attr) for module, node in checked if isinstance(node, ast.Attribute) and is_private(node.attr)
    }
    assert len({name for _, name in read} & listed) > 15
    assert {(module, name) for module, name in read if name not in known} == set()
    imports = {(module, path) for module, node in checked for path in imported([node])}
    foreign = {(module, path) for module, path in imports if not path.startswith("monai_gpu")}
    assert {(module, path) for module, path in foreign if any(map(is_private, path.split(".")))} == set()


@pytest.mark.parametrize("path", private.MEMBERS)
def test_the_installed_libraries_have_them(path):
    private.require(private.find(path))


def test_a_dataset_that_lost_one_is_refused_by_name(monkeypatch):
    class Own(md.CacheDataset):
        pass

    monkeypatch.setitem(private.MEMBERS, "monai.data:CacheDataset", "_cache _gone")
    with pytest.raises(ImportError, match=r"needs monai\.data\.CacheDataset\._gone, which monai 1\..* does not have"):
        monai_gpu.DataLoader(Own([torch.ones(1, 2, 2)], progress=False), device="cpu")


def test_losing_an_essential_one_is_an_error_that_names_it(monkeypatch):
    monkeypatch.delattr(torch.overrides, "_pop_mode")
    with pytest.raises(ImportError, match=r"needs torch\.overrides\._pop_mode, which torch \d"):
        runpy.run_path(private.__file__)


def test_a_file_is_inflated_without_isals_own_reader(monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        patch.delattr(isal_zlib, "_GzipReader")
        instead = runpy.run_path(private.__file__)["open_gzip"]
    assert instead is not private.open_gzip
    monkeypatch.setattr(private, "open_gzip", instead)
    (tmp_path / "a.gz").write_bytes(gzip.compress(bytes(range(200))))
    loading._inflate(str(tmp_path / "a.gz"), 50, memory := np.zeros(150, np.uint8))
    assert memory.tolist() == list(range(50, 200))
