"""The CPU kernels' cache on disk, and numba's switches."""

import ctypes
import importlib
import pickle
import shutil
import sys
from unittest import mock

import numba
import pytest
import torch
from numba.core.registry import cpu_target

from monai_gpu import backends
from monai_gpu.backends.numba_backend import compiling
from monai_gpu.backends.numba_backend.tiles import words


def store_seven():
    def store(address):
        words(address)[0] = 7

    return store


def run_anew(factory=store_seven):
    """What a process that has no piece in memory gets: the value that it stores, and whether it came from disk."""
    compiling._digest.cache_clear()
    piece, value = compiling.piece(factory)(), ctypes.c_int64()
    piece.ctypes(ctypes.addressof(value))
    return value.value, bool(piece.cache_hits)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    yield tmp_path / "cache"
    compiling._digest.cache_clear()


DAMAGES = {
    "emptied": lambda data: b"",
    "cut short": lambda data: data[: len(data) // 2],
    "zeroed": lambda data: bytes(len(data)),
    "overwritten": lambda data: b"not a pickle",
}


@pytest.mark.parametrize("files", ["*.nbi", "*.nbc", "*.nb?"])
@pytest.mark.parametrize("damage", DAMAGES)
def test_damaged_files_are_written_anew(folder, damage, files):
    assert run_anew() == (7, False)
    for file in folder.rglob(files):
        file.write_bytes(DAMAGES[damage](file.read_bytes()))
    assert [run_anew(), run_anew()] == [(7, False), (7, True)]


def test_a_cache_that_cannot_be_mended_is_done_without(folder):
    run_anew()
    (index,) = folder.rglob("*.nbi")
    index.unlink()
    index.mkdir()
    assert run_anew() == (7, False)


@pytest.mark.parametrize("other", ["CPU", "numba"])
def test_machines_that_fill_one_folder_at_once_keep_their_own_code(folder, tmp_path, monkeypatch, other):
    run_anew()
    with monkeypatch.context() as theirs:
        theirs.setattr(numba.config, "CACHE_DIR", str(tmp_path / "theirs"))  # they too find their folder empty
        if other == "CPU":
            theirs.setattr(type(cpu_target.target_context.codegen()), "magic_tuple", lambda _: ("x", "newer", "+more"))
        else:
            theirs.setattr(numba, "__version__", "0.1")
        run_anew()
    (code,) = (tmp_path / "theirs").rglob("*.nbc")
    code.write_bytes(b"code that does not run here")
    shutil.copytree(tmp_path / "theirs", folder, ignore=shutil.ignore_patterns("*.nbi"), dirs_exist_ok=True)
    assert run_anew() == (7, True)


def test_equal_names_find_one_cached_piece():
    def named(first, second):
        def run(address):
            words(address)[0] = len(first) + len(second)

        return run

    def closure_of(*variant):
        with mock.patch.object(compiling, "_compile", lambda function: function):
            return pickle.dumps([cell.cell_contents for cell in compiling.piece(named)(*variant).__closure__])

    assert closure_of("uint8", "uint8") == closure_of(*compiling.names(torch.uint8, torch.uint8))


def test_a_fault_in_a_piece_is_raised(folder):
    with pytest.raises(numba.TypingError):
        run_anew(lambda: lambda address: address.missing)


@pytest.mark.backend_falls_back
def test_without_the_compiler_torch_takes_over(monkeypatch):
    monkeypatch.setattr(numba.config, "DISABLE_JIT", True)
    monkeypatch.setattr(backends, "load", lambda name: importlib.import_module(compiling.__name__))
    monkeypatch.delitem(sys.modules, compiling.__name__)
    with pytest.warns(UserWarning, match="not numba: NUMBA_DISABLE_JIT is set, [a-z ]+\\.$"):
        assert backends._default.__wrapped__(torch.device("cpu")) == "torch"
