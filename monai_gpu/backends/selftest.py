"""Check a backend against the torch one on tiny inputs, on the device that it is to serve."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from monai_gpu import backends
from monai_gpu.backends import fallback, torch_backend
from monai_gpu.core import ops
from monai_gpu.core.backend import Backend, Job, Probe
from monai_gpu.core.ops import Code, Field, Filter, Measured, Op, Padding, Pointwise, RandomStream, Statistic, Taps
from monai_gpu.core.planner import plan
from monai_gpu.core.rows import Entry, Shape
from monai_gpu.core.stages import Pass, Reduction
from monai_gpu.core.tensors import Tensors
from monai_gpu.core.views import View, contiguous_strides

_CHANNELS = 2
_VOLUME, _PLANE = (5, 9, 19), (11, 21)
_WIDE_VOLUME = (5, 13, 36)  # more than a lean kernel's block, in rows that it stores by fours
_CPU = torch.device("cpu")


class _Case(NamedTuple):
    """Chains of ops for the samples of one call. Each chain is one pass, after at most one reduction."""

    name: str
    dtype: torch.dtype
    shape: Shape
    chains: list[list[Op]]
    channels_last: bool = False


def difference(name: str, device: torch.device) -> str | None:
    """How backend `name` on `device` differs from torch on the CPU, over every sampler, op and moment. None if not."""
    cases = [*_essential_cases(), *_further_cases()]
    cases += [*_essential_lean_cases(), *_further_lean_cases()] if name == "triton" else []
    return next(filter(None, (_problem(name, device, case) for case in cases)), None)


def first_use(name: str, device: torch.device) -> str | None:
    """Why backend `name` should not be trusted on `device`, or None. It compiles only a few much-used kernels.

    A lean kernel that fails is no such reason: it gives way to the general one, with a warning.
    """
    for case in _essential_cases():
        if problem := _problem(name, device, case):
            return problem
    lean_cases = _essential_lean_cases() if name == "triton" else ()
    problems = {case.name: problem for case in lean_cases if (problem := _problem(name, device, case))}
    fallback.give_up(list(problems), "; ".join(problems.values()), fallback.GENERAL)
    return None


def _problem(name: str, device: torch.device, case: _Case) -> str | None:
    try:
        with fallback.forbidden(), _triton_kernel_for(case, device) if name == "triton" else nullcontext():
            found = [one.cpu() for one in _run(backends.load(name), device, case)]
    except Exception as error:  # whatever went wrong, a slower kernel can still do the work
        return f"its {case.name} failed the self-test ({fallback.describe(error)})"
    for mine, reference in zip(found, _run(torch_backend, _CPU, case), strict=True):
        gaps = (mine.double() - reference.double()).abs()
        tolerance = 1e-4 * reference.abs().max().item() if reference.is_floating_point() else 0
        if not (gaps <= tolerance).all():
            return f"its {case.name} differs from torch's by up to {gaps.max().item():.3g}"
    return None


def _triton_kernel_for(case: _Case, device: torch.device) -> AbstractContextManager[object]:
    from monai_gpu.backends.triton_backend import variants

    if device.type == "cuda":
        _say_if_cold(device)
    return variants.using(variants.Selector(least_fill=0) if case.name.startswith("lean") else variants.Selector(0))


@cache
def _say_if_cold(device: torch.device) -> None:
    """Triton does not tell when it compiles, so a file in its cache notes that our kernels have been there."""
    import triton
    from triton.runtime.cache import get_cache_manager

    sources = [file.read_bytes() for file in sorted(Path(__file__).parent.glob("triton_backend/*.py"))]
    versions = sources, triton.__version__, torch.cuda.get_device_capability(device)
    folder = get_cache_manager(hashlib.sha256(repr(versions).encode()).hexdigest())
    if not folder.get_file("monai_gpu"):
        fallback.say_compiling()
        folder.put(b"", "monai_gpu")


def _run(backend: Backend, device: torch.device, case: _Case) -> list[torch.Tensor]:
    """The statistics and the outputs of `case`."""
    full_shape = (_CHANNELS, *case.shape)
    voxels = np.random.default_rng(0).integers(0, 100, full_shape)
    source = Tensors.of([torch.from_numpy(voxels).to(case.dtype).to(device)])
    results, jobs, statistics = [], [], {}
    for chain in case.chains:
        for stage in plan([Entry(op, 1) for op in (source, *chain)], 1, source.device):
            if isinstance(stage, Reduction):
                results.append(backend.summarise(backend.moments([Probe(source, stage)]), stage.measure.channel_wise))
                statistics[stage.measure] = Tensors.of_batch(results[-1])
            elif isinstance(stage, Pass):
                for dense in stage.needs():
                    dense.result = None if dense.source is None else dense.source.to(device)
                target = torch.zeros((_CHANNELS, *stage.size), dtype=stage.dtype, device=device)
                results.append(target.movedim(0, -1).contiguous().movedim(-1, 0) if case.channels_last else target)
                jobs.append(Job(source, stage, Tensors.of(results[-1:]), statistics))
    backend.run(jobs)
    return results


def _program(shape: Shape) -> tuple[ops.Measure, list[Op]]:
    """The commonest steps, and the statistics that they read."""
    measure, strides = ops.Measure(channel_wise=True, nonzero=True), contiguous_strides((_CHANNELS, *shape))
    return measure, [
        Pointwise(Code.SCALE_NONZERO, Measured(measure, Statistic.MEAN), Measured(measure, Statistic.STD), 0.5, 1.0),
        Pointwise(Code.CLAMP, 0.25, [1.5, 1.75]),
        Pointwise(Code.POWER, 1.5),
        Pointwise(Code.NOISE, 0.1, 0.5, stream=RandomStream(0x89ABCDEF, (1 << 40) - 99, strides)),
    ]


def _steps_with_fields(shape: Shape) -> list[Op]:
    field, holes = _field(_CHANNELS, shape), (((1, 2, 3), (4, 7, 18)), ((0, 5, -2), (2, 12, 6)))
    strides = contiguous_strides((_CHANNELS, *shape))
    return [
        Pointwise(Code.CURVE, 0.0, 100.0, 6.0, field=Field(field.dense, 0, (0,) * 4)),
        Pointwise(Code.GAIN, c=2.0, field=field, factors=Field(field.dense, 0, (7, 0, 0, 1))),
        Pointwise(Code.MIX, 0.5, 2.0, d=1.0, field=field, region=ops.Region(holes)),
        Pointwise(Code.MIX, 1.0, 3.0, stream=RandomStream(7, 99, strides), region=ops.Region(holes, outside=True)),
        Pointwise(Code.QUADRATURE, 0.1, 2.0, stream=RandomStream(8, 99, strides)),
    ]


def _essential_cases() -> Iterator[_Case]:
    (measure, program), others, warps = _program(_VOLUME), _steps_with_fields(_VOLUME), _warps(_VOLUME, linear=True)
    chains: list[list[Op]] = [[measure, *warps[Padding.BORDER], *program], [*warps[Padding.BORDER], *others]]
    yield _Case("linear 3D warp", torch.float32, _VOLUME, chains + warps)
    yield _Case("nearest 3D warp", torch.uint8, _VOLUME, _warps(_VOLUME, linear=False))


def _further_cases() -> Iterator[_Case]:
    yield _Case("linear 2D warp", torch.uint8, _PLANE, _warps(_PLANE, linear=True), channels_last=True)
    yield _Case("nearest 2D warp", torch.int64, _PLANE, _warps(_PLANE, linear=False))
    for shape, linear in ((_VOLUME, True), (_VOLUME, False), (_PLANE, True), (_PLANE, False)):
        displacement = ops.Displacement(_field(len(shape), shape), np.tri(len(shape)) - 0.5)
        warp = ops.Warp(shape, np.eye(len(shape) + 1), linear, Padding.REFLECTION, displacement)
        yield _Case(f"displaced {len(shape)}D warp", torch.float32, shape, [[warp, View.flip(shape, (1,))]])
    turn = View.rot90(_VOLUME, 1, (1, 2))
    halve = Pointwise(Code.SCALE, 50.0, 2.0)
    lasts = Pointwise(Code.ROUND), Pointwise(Code.THRESHOLD, 3.0), Pointwise(Code.REPLACE, -4.0, 3.0, 0.0, 9.0)
    yield _Case("rounding", torch.bfloat16, _VOLUME, [[turn, halve, last, ops.Cast(torch.int16)] for last in lasts])
    yield _Case("padding", torch.int16, _VOLUME, [[_padding(_VOLUME, -7.0)]])
    for name, width in (("narrow filter", 2), ("wide filter", 5)):
        yield _Case(name, torch.float32, _VOLUME, [[Filter(tuple(_ramp(size, width) for size in _VOLUME)), turn]])


def _essential_lean_cases() -> Iterator[_Case]:
    """Each has the name that `fallback` knows its kernel by."""
    shape, (measure, program) = _WIDE_VOLUME, _program(_WIDE_VOLUME)
    flip = View.flip(shape, (0, 2))
    yield _Case("lean copy", torch.float32, shape, [[flip, measure, *program], [flip, *program[1::2]], []])
    yield _Case("lean linear", torch.float32, shape, [_warps(shape, linear=True)[Padding.BORDER]])
    yield _Case("lean nearest", torch.uint8, shape, [_warps(shape, linear=False)[Padding.BORDER]])
    yield _Case("lean filter", torch.float32, shape, [[Filter(tuple(_ramp(size, 2) for size in shape)), flip]])
    yield _Case("lean take", torch.uint8, shape, [[_padding(shape, 7.0), View.flip((7, 15, 38), (1,))]])
    yield _Case("lean sweep", torch.float32, shape[1:], [[_blur(shape[1:], width)] for width in (7, 9)])


def _further_lean_cases() -> Iterator[_Case]:
    yield _Case("lean copy", torch.int16, _VOLUME, [[View.flip(_VOLUME, (1,))]])
    turn = View.rot90(_VOLUME, 1, (1, 2))
    yield _Case("lean copy", torch.float32, _VOLUME, [[turn, *_steps_with_fields(turn.shape)]])
    for method, dtype in (("linear", torch.float32), ("nearest", torch.int64)):
        for shape, padding in ((_VOLUME, Padding.ZEROS), (_PLANE, Padding.REFLECTION)):
            yield _Case(f"lean {method}", dtype, shape, [_warps(shape, method == "linear")[padding]])
    yield _Case("lean sweep", torch.float32, _WIDE_VOLUME, [[_blur(_WIDE_VOLUME, 9), Pointwise(Code.SCALE, c=2.0)]])
    yield _Case("lean filter", torch.uint8, _PLANE, [[Filter(tuple(_ramp(size, 3) for size in _PLANE))]])
    yield _Case("lean sweep", torch.uint8, _PLANE, [[_blur(_PLANE, 13), View.flip(_PLANE, (1,))]])


def _padding(shape: Shape, fill: float) -> Filter:
    return Filter(tuple(Taps.copying(np.array([-1, *range(size), -1])) for size in shape), fill)


def _blur(shape: Shape, width: int) -> Filter:
    return Filter(tuple(Taps.sliding(size, np.arange(1.0, width + 1).tolist()) for size in shape))


def _warps(shape: Shape, linear: bool) -> list[list[Op]]:
    """A sheared zoom that leaves the input on every side, with each padding. Eighths are exact, so ties are ties."""
    matrix = np.eye(len(shape) + 1)
    matrix[:-1, :-1] = 1.25 * np.eye(len(shape)) + 0.125 * np.eye(len(shape))[::-1]
    matrix[:-1, -1] = -2.5
    return [[ops.Warp(shape, matrix, linear, padding)] for padding in Padding]


def _field(channels: int, shape: Shape) -> Field:
    """Quarters from -2 to 2."""
    values = np.random.default_rng(1).integers(-8, 9, (channels, *shape)).astype(np.float32) / 4
    return Field.of(ops.Dense(values.shape, torch.from_numpy(values)))


def _ramp(size: int, width: int) -> Taps:
    weights = np.tile(np.arange(1.0, width + 1)[:, None], size)
    return Taps(np.arange(size) - width // 2, np.full(size, width), weights, weights.sum(0))
