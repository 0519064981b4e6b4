import pytest

from tests.backends.engines import ENGINES, TRITON_PARAM


def pytest_configure(config):
    # The interpreter computes in NumPy, which remarks on every NaN and infinity.
    config.addinivalue_line("filterwarnings", "ignore::RuntimeWarning:triton.runtime.interpreter")


@pytest.fixture(params=ENGINES)
def engine(request):
    return request.param


@pytest.fixture(params=[TRITON_PARAM])
def triton_engine(request):
    return request.param


@pytest.fixture
def gpu_tiles(monkeypatch, request):
    """Give the interpreter the small tiles of a GPU, so that small inputs span several."""
    if "engine" in request.fixturenames and request.getfixturevalue("engine").name != "triton":
        yield
        return
    from monai_gpu.backends.triton_backend import launch

    monkeypatch.setattr(launch, "BLOCK", 512)
    launch.tile.cache_clear()
    yield
    launch.tile.cache_clear()
