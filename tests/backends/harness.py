"""Inputs, and a runner that on every call also checks that nothing but the targets was written to."""

import math

import numpy as np
import torch

from monai_gpu import backends
from monai_gpu.backends.torch_backend import summarise
from monai_gpu.core.backend import Job, Probe
from monai_gpu.core.ops import (
    Code,
    Dense,
    Displacement,
    Field,
    Filter,
    Measure,
    Pointwise,
    RandomStream,
    Region,
    Taps,
    Warp,
)
from monai_gpu.core.planner import plan
from monai_gpu.core.rows import Entry
from monai_gpu.core.stages import Application, Pass, Reduction
from monai_gpu.core.tensors import Tensors
from monai_gpu.core.views import View
from tests.backends import oracle
from tests.backends.oracle import bits

DTYPES = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.uint16, torch.int32, torch.int64]
DTYPES += [torch.float16, torch.bfloat16, torch.float32, torch.float64]
_GUARD, _GUARD_BYTES = 0xA5, 256


def voxels(shape, dtype=torch.float32, seed=0):
    """Random values of moderate size, negative too where `dtype` allows."""
    values = torch.from_numpy(np.random.default_rng(seed).uniform(-100, 100, shape))
    if dtype is torch.bool:
        return values > 0
    return (values if dtype.is_signed else 2 * values.abs()).to(dtype)


def any_bits(shape, dtype, seed=0):
    """Every bit pattern: for floats that includes signalling NaNs and subnormal numbers."""
    raw = np.random.default_rng(seed).integers(0, 2 if dtype is torch.bool else 256, math.prod(shape) * dtype.itemsize)
    return torch.from_numpy(raw.astype(np.uint8)).view(dtype).view(shape)


def skew(inputs, outputs, linear, padding, seed=0):
    """A warp that leaves the input on every side. Its points are exact in float32, and none is whole or a tie."""
    rank, rng = len(inputs), np.random.default_rng(seed)
    matrix = np.eye(rank + 1)
    matrix[:-1, :-1] = np.diag(1.5 * np.array(inputs) / outputs) + rng.uniform(-0.5, 0.5, (rank, rank))
    matrix[:-1, -1] = (np.array(inputs) - 1) / 2 - matrix[:-1, :-1] @ (np.array(outputs) - 1) / 2
    matrix = np.round(matrix * 8) / 8
    matrix[:-1, -1] += 1 / 32
    return Warp(tuple(outputs), matrix, linear, padding)


def padded(shape, before, after, fill=0.0):
    return Filter(tuple(Taps.copying(np.array([-1] * before + [*range(size)] + [-1] * after)) for size in shape), fill)


def blur(shape, width, seed=0):
    """A filter with its own count, weights and divisor for every output."""
    rng, taps = np.random.default_rng(seed), []
    for size in shape:
        count, weights = rng.integers(width - 1, width + 1, size), rng.integers(1, 9, (width, size)) / 8
        taps.append(Taps(np.arange(size) - width // 2, count, weights, weights.sum(0)))
    return Filter(tuple(taps))


def smoothing(shape, width, seed=0):
    """A filter with one lopsided kernel for each axis."""
    rng = np.random.default_rng(seed)
    return Filter(tuple(Taps.sliding(size, rng.uniform(0, 2 / width, width).tolist()) for size in shape))


def noise(full_shape, key=0x9234ABCD, counter=2**32 - 50):
    strides = tuple(math.prod(full_shape[axis + 1 :]) for axis in range(len(full_shape)))
    return Pointwise(Code.NOISE, 1.0, 5.0, stream=RandomStream(key, counter, strides))


def field(full_shape, seed=0):
    """Quarters from -3 to 3, which keep `skew`'s points exact."""
    values = torch.from_numpy(np.random.default_rng(seed).integers(-12, 13, full_shape).astype(np.float32) / 4)
    return Field.of(Dense(tuple(full_shape), values))


def every_step(shape):
    """One op of each `Code`, for two channels."""
    values, stream = field((2, *shape)), noise((2, *shape)).stream
    box = Region((((1,) * len(shape), tuple(size - 1 for size in shape)),))
    return [
        Pointwise(Code.SCALE_NONZERO, 3.0, [7.0, -0.3]),
        Pointwise(Code.CURVE, -400.0, 800.0, 6.0, field=Field(values.dense, 0, (0,) * (len(shape) + 1))),
        Pointwise(Code.GAIN, c=2.0, field=values, factors=values),
        Pointwise(Code.THRESHOLD, 0.5, region=box),
        Pointwise(Code.MIX, 0.5, 2.0, d=1.0, field=values),
        noise((2, *shape)),
        Pointwise(Code.ROUND, region=box),
        Pointwise(Code.QUADRATURE, 0.1, 2.0, stream=stream),
        Pointwise(Code.CLAMP, 0.25, [9.0, 11.0]),
        Pointwise(Code.POWER, 1.5),
        Pointwise(Code.REPLACE, 0.0, 0.13, 0.0, 5.0),
        Pointwise(Code.SCALE, c=0.3, d=-1.0),
    ]


def displaced(warp, seed=0):
    rank = len(warp.shape)
    directions = np.random.default_rng(seed).integers(-3, 4, (rank, rank)) / 2
    return warp._replace(displacement=Displacement(field((rank, *warp.shape), seed), directions))


def on_device(x, device):
    """`x` on `device` with the same strides."""
    if x.device == device:
        return x
    storage = torch.empty(0, dtype=torch.uint8).set_(x.untyped_storage()).to(device).untyped_storage()
    return torch.empty(0, dtype=x.dtype, device=device).set_(storage, x.storage_offset(), x.shape, x.stride())


def _guarded(shape, dtype, device, layout):
    """A target amid guard bytes, and a function that says whether those are intact."""
    room = [size + 2 for size in shape] if layout == "gaps" else list(shape)
    nbytes = math.prod(room) * dtype.itemsize
    memory = torch.full((nbytes + 2 * _GUARD_BYTES,), _GUARD, dtype=torch.uint8, device=device)

    def carve(raw):
        inner = raw[_GUARD_BYTES : _GUARD_BYTES + nbytes].view(dtype)
        if layout == "channels_last":
            return inner.view(*room[1:], room[0]).movedim(-1, 0)
        return inner.view(room)[(slice(1, -1),) * len(room)] if layout == "gaps" else inner.view(room)

    def intact():
        copy = memory.clone()
        bits(carve(copy)).copy_(bits(carve(torch.full_like(memory, _GUARD))))
        return bool((copy == _GUARD).all())

    return carve(memory), intact


def plan_for(x, ops):
    """The stages of one tensor's ops, where it is."""
    return plan([Entry(op, 1) for op in (Tensors.of([x]), *ops)], 1, x.device)


def job_for(source, ops, target=None):
    """The one job that `ops` make."""
    (stage,) = plan_for(source, ops)
    target = source.new_empty(stage.channels + stage.size, dtype=stage.dtype) if target is None else target
    return Job(Tensors.of([source]), stage, Tensors.of([target]))


def probe_for(source, window=None, **options):
    return Probe(Tensors.of([source]), Reduction(1, window or View.whole(tuple(source.shape[1:])), Measure(**options)))


def run_stages(engine, sources, plans, layout="contiguous"):
    """The results, on the CPU. The samples' n-th passes share one call of the backend."""
    backend, statistics = backends.load(engine.name), {}
    data = [on_device(source, engine.device) for source in sources]
    for step in range(max(map(len, plans))):
        jobs, checks = [], []
        for index, stages in enumerate(plans):
            stage, source = stages[step] if step < len(stages) else None, data[index]
            if isinstance(stage, Pass):
                for dense in stage.needs():
                    dense.result = dense.source.to(engine.device)
                target, intact = _guarded(stage.channels + stage.size, stage.dtype, engine.device, layout)
                jobs.append(Job(Tensors.of([source]), stage, Tensors.of([target]), statistics))
                checks.append((intact, source, bits(source).clone()))
                data[index] = target
            elif isinstance(stage, Application):
                data[index] = stage.op.function(source)
            elif stage is not None:
                moments = backend.moments([Probe(Tensors.of([source]), stage)])
                statistics[stage.measure] = Tensors.of_batch(summarise(moments, stage.measure.channel_wise))
        if jobs:
            backend.run(jobs)
        for intact, source, before in checks:
            assert intact(), "memory outside the target was written to"
            assert torch.equal(bits(source), before), "the source was written to"
    return [result.cpu() for result in data]


def run(engine, samples, layout="contiguous"):
    """The results for `samples`, which are pairs of a tensor and its ops."""
    return run_stages(engine, [x for x, _ in samples], [plan_for(*sample) for sample in samples], layout)


def assert_same_bits(found, expected, label=""):
    assert found.dtype is expected.dtype, f"{label}: {found.dtype}, not {expected.dtype}"
    torch.testing.assert_close(bits(found), bits(expected), rtol=0, atol=0, msg=lambda text: f"{label}: {text}")


def assert_close(found, expected, label="", tolerance=1e-5):
    """Equal to within `tolerance` of the largest finite value, or one rounding of a half. Integers must be equal."""
    rtol = atol = 0
    if expected.is_floating_point() and expected.numel():
        atol = tolerance * expected.double().nan_to_num(0, 0, 0).abs().max().item()
        rtol = torch.finfo(expected.dtype).eps if tolerance else 0
    torch.testing.assert_close(found, expected, rtol=rtol, atol=atol, equal_nan=True, msg=lambda t: f"{label}: {t}")


def check(engine, samples, layout="contiguous", tolerance=1e-5):
    """Compare with the oracle: bit for bit where voxels are only moved."""
    for index, (found, (x, ops)) in enumerate(zip(run(engine, samples, layout), samples, strict=True)):
        expected, label = oracle.apply(ops, x), f"sample {index}, {x.dtype} {tuple(x.shape)}"
        if expected.dtype is x.dtype and not any(isinstance(op, Pointwise) or getattr(op, "linear", 0) for op in ops):
            assert_same_bits(found, expected, label)
        else:
            assert_close(found, expected, label, tolerance)
