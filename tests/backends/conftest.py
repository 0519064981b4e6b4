import pytest

from monai_gpu import backends
from tests.backends.engines import ENGINES, TRITON, TRITON_PARAM


def pytest_configure(config):
    # The interpreter computes in NumPy, which remarks on every NaN and infinity.
    config.addinivalue_line("filterwarnings", "ignore::RuntimeWarning:triton.runtime.interpreter")


@pytest.fixture
def use_lean(monkeypatch):
    """Has every thread take the lean kernel wherever it can serve, or nowhere. Gives the new selector."""

    def use(wanted, **options):
        from monai_gpu.backends.triton_backend import variants

        selector = variants.Selector(**{"most": 1000 if wanted else 0, "least_fill": 0} | options)
        monkeypatch.setattr(variants, "_default", selector)
        return selector

    return use


@pytest.fixture(params=ENGINES)
def engine(request, use_lean):
    """Triton runs its general kernels here. The lean one has tests of its own."""
    if request.param is TRITON:
        use_lean(False)
    return request.param


@pytest.fixture(params=[TRITON_PARAM])
def triton_engine(request):
    return request.param


@pytest.fixture
def launches(monkeypatch):
    """Records Triton's launches and runs none."""
    from monai_gpu.backends.triton_backend import launch

    recorded = []
    monkeypatch.setattr(launch, "enqueue", lambda words, launches: recorded.extend(launches))
    return recorded


@pytest.fixture
def watched(monkeypatch):
    """Records Triton's launches, and runs them."""
    from monai_gpu.backends.triton_backend import launch

    backends.choose(*TRITON)  # on a GPU this runs the self-test, whose launches are not to be recorded
    recorded, enqueue = [], launch.enqueue
    monkeypatch.setattr(launch, "enqueue", lambda words, ones: recorded.extend(ones) or enqueue(words, ones))
    return recorded


@pytest.fixture
def gpu_tiles(monkeypatch, request):
    """Give the interpreter the small tiles of a GPU, so that small inputs span several."""
    if "engine" in request.fixturenames and request.getfixturevalue("engine").name != "triton":
        yield
        return
    from monai_gpu.backends.triton_backend import launch, lean

    monkeypatch.setattr(launch, "BLOCK", 512)
    for cached in (launch.tile, lean._choose, lean._constants):
        cached.cache_clear()
    yield
    for cached in (launch.tile, lean._choose, lean._constants):
        cached.cache_clear()
