"""What only the Triton backend promises: few launches, little scratch, and kernels that suit real chips."""

import json

import pytest
import torch

from monai_gpu import backends
from monai_gpu.core.ops import Cast, Code, Measure, Padding, Pointwise
from monai_gpu.core.views import View
from monai_gpu.utils import transfer
from tests.backends import oracle
from tests.backends.engines import INTERPRETED, needs_triton
from tests.backends.harness import assert_close, blur, check, job_for, padded, probe_for, skew, voxels

pytestmark = needs_triton
needs_gpu = pytest.mark.skipif(INTERPRETED, reason="the interpreter cannot reach a GPU's memory")


@pytest.mark.parametrize("batch", [1, 40])
def test_launches_and_uploads_do_not_grow_with_the_batch(monkeypatch, launches, batch):
    uploads = []
    monkeypatch.setattr(transfer, "upload_array", lambda words, device: uploads.append(words) or words)
    jobs, probes = [], []
    for n in range(batch):
        shape = (8 + n % 3, 9 + n % 5, 10 + n)
        x, program = torch.empty(2, *shape), [Pointwise(Code.SCALE, n)] * (n % 3)
        warps = [skew(shape, shape, linear, Padding(n % 4), n) for linear in (False, True)]
        samplers = [View.flip(shape, (n % 3,)), padded(shape, n, 1), *warps, blur(shape, 2), blur(shape, 9 + n % 5)]
        jobs += [job_for(x, [op, *program]) for op in samplers]
        probes.append(probe_for(x, nonzero=n % 2 == 0))
    backends.load("triton").run(jobs)
    backends.load("triton").moments(probes)
    methods = [launch.variant.method for launch in launches]
    assert methods == ["copy", "take", "nearest", "linear", "filter", "sweep", "sweep", "sweep", "reduction"]
    assert len(uploads) == 2


@pytest.mark.parametrize(("shape", "dtype"), [((9, 10, 11), torch.float32), ((20, 30), torch.float16)])
def test_smoothing_needs_one_copy_of_the_output_as_scratch(monkeypatch, launches, shape, dtype):
    from monai_gpu.backends.triton_backend import sweeps

    planned = []
    monkeypatch.setattr(sweeps, "plan", lambda *args, real=sweeps.plan: planned.append(real(*args)) or planned[-1])
    jobs = [job_for(torch.empty(2, *shape), [blur(shape, 13), Cast(dtype)]) for _ in range(3)]
    backends.load("triton").run(jobs)
    assert planned[0].scratch.nbytes == sum(job.source.tensor(0).nbytes for job in jobs)


def test_programs_take_several_tiles_where_the_grid_would_grow_too_large(monkeypatch, triton_engine, gpu_tiles):
    from monai_gpu.backends.triton_backend import launch

    monkeypatch.setattr(launch, "MOST_PROGRAMS", 4)
    check(triton_engine, [(voxels((1, *shape)), [View.flip(shape, (0,))]) for shape in [(5, 9, 33), (2, 3), (40, 9)]])


def test_an_axis_too_long_for_the_kernels_goes_to_torch(monkeypatch, launches, triton_engine):
    monkeypatch.setattr("monai_gpu.backends.triton_backend.launch.LONGEST_AXIS", 8)
    check(triton_engine, [(voxels((1, 2, 9)), [Measure(), View.flip((2, 9), (1,))])])
    assert not launches


def compiled(capability, kind):
    from monai_gpu.backends.triton_backend import offline

    return json.loads(offline.run_module("tests.backends.compile_for_gpu", str(capability), kind))


@pytest.mark.slow
@pytest.mark.timeout(2400)
@pytest.mark.parametrize("capability", [80, 90])
def test_every_family_of_kernels_compiles_without_spills(capability):
    report = compiled(capability, "general")
    kernels = report["kernels"]
    methods = {kernel.get("METHOD", "reduction") for kernel in kernels}
    assert methods == {"copy", "take", "nearest", "linear", "filter", "sweep", "reduction"}
    assert {kernel["METHOD"] for kernel in kernels if kernel.get("DISPLACED") == "True"} == {"nearest", "linear"}
    assert [kernel for kernel in kernels if kernel["spilled"]] == []
    assert report["compiled_again"] == 0, "another size or batch size needed another kernel"
    assert all(kernel["ieee"] for kernel in kernels if kernel.get("PROGRAM") == "True")
    plain = [kernel for kernel in kernels if kernel.get("PROGRAM") == "False" and kernel["WORK"] == "fp32"]
    assert [kernel for kernel in plain if kernel["float64"] and "fp64" not in kernel.values()] == []


@pytest.mark.slow
@pytest.mark.timeout(2400)
@pytest.mark.parametrize("capability", [80, 90])
def test_lean_kernels_compile_without_spills_and_once_for_all_sizes(capability):
    report = compiled(capability, "lean")
    kernels = report["kernels"]
    assert {kernel["name"] for kernel in kernels} == {"lean_resample"}
    assert {kernel["METHOD"] for kernel in kernels} == {"copy", "take", "nearest", "linear", "filter", "sweep"}
    assert [kernel for kernel in kernels if kernel["spilled"]] == []
    assert report["compiled_again"] == 0, "another size or batch size needed another kernel"


@pytest.mark.cuda
@needs_gpu
def test_kernels_follow_the_current_stream_of_their_device_and_never_wait():
    device, shape = torch.device("cuda", torch.cuda.device_count() - 1), (20, 30, 40)
    x, ops = voxels((2, *shape)), [blur(shape, 9)]
    resident, backend = x.to(device), backends.load("triton")
    backend.run([job_for(resident, ops)])  # compiling may wait
    stream = torch.cuda.Stream(device)
    torch.cuda.synchronize(device)
    with torch.cuda.stream(stream):
        late = job_for(torch.zeros_like(resident), ops)
        torch.cuda._sleep(2 * 10**9)
        late.source.tensor(0).copy_(resident)
        with torch.cuda.device(0):
            backend.run([late])
    assert not stream.query()
    stream.synchronize()
    assert_close(late.target.tensor(0).cpu(), oracle.apply(ops, x))


@pytest.mark.cuda
@pytest.mark.slow
@needs_gpu
def test_more_than_two_to_the_31_voxels():
    shape = (1300, 1300, 1300)
    planes = torch.arange(shape[0], device="cuda").remainder(251).to(torch.uint8).view(1, -1, 1, 1)
    flip = job_for(planes.expand(1, *shape), [View.flip(shape, (0,))])
    backends.load("triton").run([flip])
    assert torch.equal(flip.target.tensor(0).amin((2, 3)), planes.flip(1).flatten(1))
    assert torch.equal(flip.target.tensor(0).amax((2, 3)), planes.flip(1).flatten(1))
