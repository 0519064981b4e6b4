"""The self-test, and giving way to torch."""

import sys
import warnings

import pytest
import torch

from monai_gpu import backends
from monai_gpu.backends import fallback, selftest, torch_backend
from monai_gpu.core.ops import Code, Measure, Measured, Padding, Pointwise, Statistic
from monai_gpu.core.views import View
from tests import fallbacks
from tests.backends.harness import check, skew, voxels

CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)


@pytest.fixture
def caught(monkeypatch):
    """The warnings of a process that has not chosen any backend yet."""
    monkeypatch.setattr(fallback, "_failed", set())
    for cached in (backends.load, backends.choose, backends._default):
        cached.cache_clear()
    with warnings.catch_warnings(record=True) as records:
        warnings.filterwarnings("always", "monai_gpu")
        yield records
    for cached in (backends.load, backends.choose, backends._default):
        cached.cache_clear()


@pytest.fixture
def break_launches(monkeypatch, triton_engine):
    from monai_gpu.backends.triton_backend import launch

    def sabotage(error, methods):
        def enqueue(words, launches, real=launch.enqueue):
            if launches[0].variant.method in methods:
                raise error
            real(words, launches)

        monkeypatch.setattr(launch, "enqueue", enqueue)

    return sabotage


@pytest.mark.slow
def test_every_backend_passes_the_self_test(engine):
    assert selftest.difference(*engine) is None


def test_triton_passes_the_check_at_first_use_and_leaves_the_generator_alone(triton_engine):
    state = torch.get_rng_state()
    assert selftest.first_use(*triton_engine) is None
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("fault", ["no store", "one NaN", "padding", "moments"])
def test_the_self_test_finds_a_wrong_backend(monkeypatch, fault):
    class Faulty:
        summarise = staticmethod(torch_backend.summarise)

        def run(self, jobs):
            if fault == "padding":
                jobs[-1].stage.sampler = jobs[-1].stage.sampler._replace(padding=Padding.REFLECTION)
            torch_backend.run(jobs[:-1] if fault == "no store" else jobs)
            if fault == "one NaN":
                jobs[0].target.tensor(0)[-1, -1, -1, -1] = torch.nan

        def moments(self, probes):
            return torch_backend.moments(probes) + (fault == "moments")

    monkeypatch.setattr(backends, "load", lambda name: Faulty())
    assert "differs from torch's" in selftest.first_use("faulty", CPU)


@pytest.mark.parametrize(("name", "device"), [("numba", CPU), ("triton", CUDA)])
@pytest.mark.backend_falls_back
def test_a_missing_library_gives_way_to_torch_with_one_warning(monkeypatch, caught, name, device):
    for module in [module for module in sys.modules if module.startswith(f"monai_gpu.backends.{name}_backend")]:
        monkeypatch.delitem(sys.modules, module)
    monkeypatch.setitem(sys.modules, name, None)
    assert [backends.choose(asked, device) for asked in (None, name, None)] == ["torch"] * 3
    (warning,) = caught
    assert f"pip install {name}" in str(warning.message)


@pytest.mark.backend_falls_back
def test_a_failed_self_test_gives_way_to_torch_with_one_warning(caught, break_launches, triton_engine, monkeypatch):
    break_launches(RuntimeError("Failed to find C compiler"), {"linear"})
    monkeypatch.setitem(backends._DEFAULTS, triton_engine.device.type, "triton")
    assert [backends.choose(None, triton_engine.device) for _ in range(2)] == ["torch"] * 2
    (warning,) = caught
    assert "Failed to find C compiler" in str(warning.message)


@pytest.mark.backend_falls_back
@pytest.mark.parametrize("method", ["linear", "reduction"])
def test_a_kernel_that_fails_later_gives_way_with_one_warning(caught, break_launches, triton_engine, method):
    break_launches(RuntimeError("ptxas failed"), {method})
    x, measure = voxels((2, 5, 6)), Measure()
    shifted = [measure, Pointwise(Code.SCALE, Measured(measure, Statistic.MEAN))]
    for _ in range(2):
        check(triton_engine, [(x, [skew((5, 6), (7, 8), True, Padding.ZEROS)]), (x, shifted), (x, [])])
    (warning,) = caught
    assert "ptxas failed" in str(warning.message)
    assert str(warning.message).startswith(fallbacks.WARNING)


@pytest.mark.parametrize(
    "error",
    [torch.cuda.OutOfMemoryError("no room"), RuntimeError("Triton Error [CUDA]: out of memory"), MemoryError()],
    ids=["torch", "driver", "host"],
)
def test_running_out_of_memory_is_raised(caught, break_launches, triton_engine, error):
    break_launches(error, {"copy"})
    for _ in range(2):
        with pytest.raises(type(error)):
            check(triton_engine, [(voxels((1, 2, 3)), [View.flip((2, 3), (0,))])])
    assert not caught
