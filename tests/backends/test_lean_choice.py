"""When the lean Triton kernel is chosen, how many variants that takes, and that it gives way to the general one."""

import itertools
import warnings

import numpy as np
import pytest
import torch

from monai_gpu import backends
from monai_gpu.backends import fallback, selftest
from monai_gpu.core.ops import Cast, Code, Padding, Pointwise, Warp
from monai_gpu.core.views import View
from tests.backends.engines import needs_triton
from tests.backends.harness import (
    assert_close,
    blur,
    check,
    displaced,
    job_for,
    noise,
    padded,
    skew,
    smoothing,
    voxels,
)

pytestmark = [needs_triton, pytest.mark.usefixtures("gpu_tiles")]
SHAPE = (8, 32, 32)
SAMPLERS = {
    "copy": View.flip(SHAPE, (0,)),
    "nearest": skew(SHAPE, SHAPE, False, Padding.ZEROS),
    "linear": skew(SHAPE, SHAPE, True, Padding.BORDER),
    "take": padded(SHAPE, 0, 0),
    "filter": blur(SHAPE, 2),
    "sweep": smoothing(SHAPE, 9),
}


def blank(*shape, strides=None, dtype=torch.float32):
    """An array without memory."""
    dense = torch.empty(shape, dtype=dtype, device="meta")
    return dense if strides is None else torch.empty_strided(shape, strides, dtype=dtype, device="meta")


@pytest.fixture
def chosen(launches, use_lean):
    """Whether each launch of some jobs is lean."""
    use_lean(True, least_fill=0.5)

    def ask(*jobs):
        launches.clear()
        backends.load("triton").run(jobs)
        return [bool(one.lean) for one in launches]

    return ask


@pytest.mark.parametrize("method", SAMPLERS)
@pytest.mark.parametrize(
    ("source", "target", "fits"),
    [
        ((2**30, 2**26, 32, 1), (2**30, 1024, 32, 1), True),
        ((2**31, 1024, 32, 1), None, False),
        ((1024, 2**31 // 7 + 1, 32, 1), None, False),
        ((2**30, 2**30 // 7 + 1, 32, 1), None, False),  # only the sum is too large
        ((1024, 32, 2**31 // 31 + 1, 1), None, False),
        ((1024, 2**32 + 1024, 32, 1), None, False),  # whose low half looks harmless
        (None, (2**31, 1024, 32, 1), False),
    ],
)
def test_offsets_past_32_bits_take_the_general_kernel(chosen, method, source, target, fits):
    ops = [SAMPLERS[method]]
    job = job_for(blank(2, *SHAPE, strides=source), ops, blank(2, *SHAPE, strides=target))
    found = chosen(job_for(blank(2, *SHAPE), ops), job)
    assert found[-1 if source is None else 0] == fits  # of three sweeps, the one that meets that array


def test_the_offsets_of_int64_s_low_halves_count_double(chosen):
    source = blank(2, *SHAPE, strides=(2**30, 1024, 32, 1), dtype=torch.int64)
    assert chosen(job_for(source, [])) == [True]
    assert chosen(job_for(source, [Cast(torch.uint8)])) == [False]


@pytest.mark.parametrize(("stride", "is_lean"), [(2**31 - 200, True), (2**31 + 8, False)])
def test_voxels_arrive_from_either_side_of_the_limit(triton_engine, use_lean, watched, stride, is_lean):
    use_lean(True)
    memory = torch.empty(stride + 32, dtype=torch.uint8, device=triton_engine.device)  # only two pages are touched
    x = voxels((2, 4, 8), torch.uint8)
    job = job_for(memory.as_strided(x.shape, (stride, 8, 1)).copy_(x), [View.flip((4, 8), (0,))])
    backends.load("triton").run([job])
    assert_close(job.target.tensor(0).cpu(), x.flip(1))
    assert [bool(one.lean) for one in watched] == [is_lean]


def test_what_the_lean_kernel_has_no_code_for_takes_the_general_one(chosen):
    x, warp = blank(2, *SHAPE), SAMPLERS["linear"]
    bent = job_for(torch.empty(2, *SHAPE), [displaced(warp)])
    unlike = {
        "two sizes": [job_for(x, []), job_for(blank(2, 8, 32, 36), [])],
        "two paddings": [job_for(x, [warp]), job_for(x, [warp._replace(padding=Padding.ZEROS)])],
        "a target with gaps": [job_for(x, [], blank(2, 8, 32, 33)[..., :32])],
        "channels last": [job_for(x, [], blank(*SHAPE, 2).movedim(-1, 0))],
        "float64 arithmetic": [job_for(x.double(), [Pointwise(Code.SCALE, 1.0)])],
        "a displacement": [bent],
        "a NaN in the matrix": [job_for(x, [warp._replace(matrix=warp.matrix * np.nan)])],
        "too long an axis to round along": [job_for(blank(1, 1, 2**22), [Warp((32, 32), np.eye(3), False, 0)])],
        "too many voxels to divide": [job_for(blank(1, 1025, 1024, 1024), [])],
        "too many channels for a grid": [job_for(blank(2**16, 32, 32), [])],
        "too many steps": [job_for(x, [Pointwise(Code.ROUND)] * 13)],
        "too many taps": [job_for(blank(1, 32, 32, 32), [smoothing((32, 32, 32), 19)])],
        "weights of each voxel's own": [job_for(x, [blur(SHAPE, 9)])],
        "mostly empty blocks": [job_for(blank(1, 8, 8), [])],
    }
    assert [name for name, jobs in unlike.items() if any(chosen(*jobs))] == []


def test_only_aligned_rows_are_moved_four_at_a_time(chosen, launches):
    memory = torch.empty(2 * 1024 + 8)
    for start, stride, width in [(0, 1024, 4), (1, 1024, 1), (0, 1026, 1), (4, 1028, 4)]:
        target = memory.as_strided((2, 32, 32), (stride, 32, 1), start)
        assert chosen(job_for(torch.empty(2, 32, 32), [], target)) == [True]
        assert launches[0].lean.constants["X"] == width
        assert chosen(job_for(torch.empty(2, 32, 32), []), job_for(torch.empty(2, 32, 32), [], target)) == [True]
        assert launches[0].lean.constants["X"] <= width
        assert chosen(job_for(target, [smoothing((32, 32), 9)])) == [True, True]
        assert launches[0].lean.constants["X"] == width


def test_reciprocals_divide_exactly():
    from monai_gpu.backends.triton_backend.lean import reciprocal

    top = 2**30 - 1
    for divisor in [*range(1, 3000), *(2**power + step for power in range(12, 30) for step in (-1, 0, 1)), top + 1]:
        factor, shift = reciprocal(divisor)
        last = top // divisor * divisor
        assert factor < 2**31
        for number in (0, divisor - 1, max(last - 1, 0), last, top):
            assert number * factor >> 30 + shift == number // divisor


def compilations(launches):
    """The distinct lean variants, and the distinct general ones that would stand in for them."""
    lean = {tuple(one.lean.constants.values()) for one in launches if one.lean}
    return lean, {(one.variant, one.bits) for one in launches}


def test_sizes_and_gates_soon_stop_asking_for_variants(launches, use_lean):
    use_lean(True)
    rng = np.random.default_rng(0)
    steps = [Pointwise(Code.SCALE, c=2.0), Pointwise(Code.SCALE, d=1.0), Pointwise(Code.CLAMP, -1.0, 9.0)]
    steps += [Pointwise(Code.POWER, 1.5), noise((1, 1, 1, 1)), Pointwise(Code.SCALE, 1.0, 2.0)]
    for _ in range(300):
        x = blank(1, *(4 * rng.integers(8, 60, 3)).tolist())
        programs = [list(itertools.compress(steps, rng.random(6) < 0.3)) for _ in range(rng.integers(1, 4))]
        backends.load("triton").run([job_for(x, program) for program in programs])
    assert all(one.lean for one in launches)
    lean, general = compilations(launches)
    assert len(lean) <= 8  # of 64 programs
    assert len(general) == 2
    assert compilations(launches[:100])[0] == lean


def test_no_run_compiles_more_than_the_stated_number_of_lean_variants(launches, use_lean):
    from monai_gpu.backends.triton_backend import variants

    use_lean(True, most=variants.Selector().most)
    rng = np.random.default_rng(0)
    for _ in range(300):
        shape = tuple(rng.integers(1, 70, rng.integers(2, 4)).tolist())
        warp = skew(shape, shape, rng.random() < 0.5, Padding(rng.integers(4)))
        sampler = [View.whole(shape), warp, padded(shape, 1, 2), smoothing(shape, rng.integers(1, 18))][rng.integers(4)]
        steps = [Pointwise(Code.SCALE, *rng.integers(0, 3, 4).tolist()) for _ in range(rng.integers(4))]
        backends.load("triton").run([job_for(blank(1, *shape), [sampler, *steps])])
    assert len(compilations(launches)[0]) == 32


def test_a_general_kernel_has_the_stated_number_of_tiles():
    from monai_gpu.backends.triton_backend import launch

    for method, long_axis in [("copy", 2), ("nearest", 2), ("linear", 2), ("filter", 2), ("sweep", 0), ("sweep", 1)]:
        variant = launch.Variant(method, *[torch.float32] * 3)
        sizes = list(itertools.product([2**power for power in range(11)], repeat=3))
        tiles = {size: launch.tile(variant, size, long_axis)[0] for size in sizes}
        assert len(set(tiles.values())) <= 55
        assert len({bits for size, bits in tiles.items() if min(size) >= 32}) == 1


@pytest.fixture
def caught(monkeypatch):
    monkeypatch.setattr(fallback, "_failed", set())
    with warnings.catch_warnings(record=True) as records:
        warnings.filterwarnings("always", "monai_gpu")
        yield records


@pytest.fixture
def sabotage(monkeypatch):
    """Has the lean kernel raise, or store nothing, for one method. Gives the methods that it is then launched for."""
    from monai_gpu.backends.triton_backend import lean_kernel

    kernel, methods = lean_kernel.lean_resample, []

    def spoil(method, error):
        class Faulty:
            def __getitem__(self, grid):
                def run(*arguments, **constants):
                    methods.append(constants["METHOD"])
                    if constants["METHOD"] != method:
                        kernel[grid](*arguments, **constants)
                    elif error:
                        raise error

                return run

        monkeypatch.setattr(lean_kernel, "lean_resample", Faulty())
        return methods

    return spoil


def copy_and_pad(engine):
    check(engine, [(voxels((1, 4, 8)), [View.flip((4, 8), (0,))]), (voxels((1, 4, 8)), [padded((4, 8), 1, 1)])])


@pytest.mark.backend_falls_back
@pytest.mark.parametrize("error", [None, RuntimeError("ptxas failed")], ids=["wrong", "raises"])
def test_a_lean_kernel_that_fails_the_self_test_gives_way(
    triton_engine, use_lean, caught, sabotage, monkeypatch, error
):
    cases = [case for case in selftest._essential_lean_cases() if case.name in ("lean nearest", "lean take")]
    monkeypatch.setattr(selftest, "_essential_cases", list)
    monkeypatch.setattr(selftest, "_essential_lean_cases", lambda: cases)
    selector, methods = use_lean(True), sabotage("take", error)
    assert selftest.first_use(*triton_engine) is None
    assert (methods, len(selector)) == (["nearest", "take"], 0)
    methods.clear()
    copy_and_pad(triton_engine)
    assert methods == ["copy"]
    (warning,) = caught
    assert "general kernel for lean take" in str(warning.message)
    assert ("ptxas failed" if error else "differs from torch's") in str(warning.message)


@pytest.mark.backend_falls_back
def test_a_lean_kernel_that_fails_later_gives_way_with_one_warning(triton_engine, use_lean, caught, sabotage):
    use_lean(True)
    methods = sabotage("copy", RuntimeError("ptxas failed"))
    for _ in range(2):
        copy_and_pad(triton_engine)
    assert methods == ["copy", "take", "take"]
    (warning,) = caught
    assert "general kernel for lean copy: RuntimeError: ptxas failed" in str(warning.message)


def test_the_self_test_s_lean_cases_launch_the_kernels_that_they_name(triton_engine, launches, use_lean):
    from monai_gpu.backends.triton_backend import lean

    use_lean(True)
    essential = list(selftest._essential_lean_cases())
    assert {case.name for case in essential} == {f"lean {method}" for method in lean._RULES}
    for case in essential:
        selftest._run(backends.load("triton"), triton_engine.device, case)
    assert len(compilations(launches)[0]) == 7  # as the manual says
    for case in [*essential, *selftest._further_lean_cases()]:
        launches.clear()
        selftest._run(backends.load("triton"), triton_engine.device, case)
        passes = [one for one in launches if one.variant.method != "reduction"]
        assert {one.lean and f"lean {one.variant.method}" for one in passes} == {case.name}
