"""Settings shared by every test."""

import gc
import multiprocessing
import os
import signal

import pytest
import torch

import tests.backends.engines  # noqa: F401  # selects Triton's interpreter, which must precede its import
from monai_gpu.core import executor
from monai_gpu.core.rows import listed

pytest_plugins = ["tests.fallbacks"]


def pytest_addoption(parser):
    methods = multiprocessing.get_all_start_methods()
    parser.addoption(
        "--start-method", choices=methods, help="start workers as another Python or system does by default"
    )


def pytest_configure(config):
    if method := config.getoption("--start-method"):
        multiprocessing.set_start_method(method, force=True)
    if "forkserver" in multiprocessing.get_all_start_methods():  # or each worker spends seconds on importing it
        multiprocessing.set_forkserver_preload(["monai"])
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores Ctrl-C, which some tests send
    workers = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))
    if workers > 1:  # parallel runs would otherwise each claim every core
        torch.set_num_threads(max(1, torch.get_num_threads() // workers))


def pytest_collection_finish():
    gc.collect()
    gc.freeze()  # or each full collection, also in a forked worker, walks through every library that was imported


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(autouse=True)
def monai_finds_background():
    """MONAI takes all of a uint8 tensor for background, a listed difference. Tests of that `undo()` this."""
    from monai.transforms import utils  # not before the interpreter is selected, as it imports Triton

    stock = utils.any_np_pt
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(utils, "any_np_pt", lambda x, axis: _as_booleans(stock(x, axis)))
        yield patch


def _as_booleans(found):
    return found.bool() if isinstance(found, torch.Tensor) else found


@pytest.fixture
def forked():
    """Starts workers by a fork whatever the default is, for a test whose dataset cannot be pickled."""
    if "fork" not in multiprocessing.get_all_start_methods():
        pytest.skip("needs fork")
    before = multiprocessing.get_start_method()
    multiprocessing.set_start_method("fork", force=True)
    yield
    multiprocessing.set_start_method(before, force=True)


@pytest.fixture
def uploads(monkeypatch):
    """The shape of each window that is copied to a device for a pass."""
    shapes, upload = [], executor.upload

    def watched(*arguments):
        results = upload(*arguments)
        shapes.extend(shape for one in results for shape in listed(one.shape, len(one)))
        return results

    monkeypatch.setattr(executor, "upload", watched)
    return shapes
