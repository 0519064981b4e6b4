"""What each op means, one op at a time on the CPU. It shares no code with the planner or with any backend."""

import math

import numpy as np
import torch
from torch.nn.functional import grid_sample

from monai_gpu.core.ops import Apply, Cast, Code, Filter, Measure, Measured, Padding, Pointwise, Statistic, Warp
from monai_gpu.core.views import View

_SAME_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def bits(x):
    return x.view(_SAME_SIZE[x.itemsize])


def apply(ops, x):
    measured = {}
    for op in ops:
        if isinstance(op, View):
            x = _copy(x, _view(_numbered(x), op))
        elif isinstance(op, Warp):
            x = _warp(x.double(), op).to(_arithmetic(x)) if op.linear else _copy(x, _warp(_numbered(x).double(), op))
        elif isinstance(op, Filter):
            x = _filter(x.double(), op).to(_arithmetic(x)) if op.linear else _copy(x, _take(_numbered(x), op), op.fill)
        elif isinstance(op, Measure):
            measured[op] = statistics(x, op.channel_wise, op.nonzero)
        elif isinstance(op, Pointwise):
            x = _pointwise(x.to(_arithmetic(x)), op, measured)
        elif isinstance(op, Cast):
            x = x.to(op.dtype)
        else:
            assert isinstance(op, Apply)
            x = op.function(x)
    return x


def _arithmetic(x):
    return torch.float64 if x.dtype is torch.float64 else torch.float32


def _numbered(x):
    """Voxel numbers from 1. Moving these, and then copying by them, moves any dtype exactly."""
    return torch.arange(1, x.numel() + 1).view(x.shape)


def _copy(x, numbers, fill=0.0):
    voxels = [bits(torch.tensor([fill], dtype=torch.float64).to(x.dtype)), bits(x).flatten()]
    return torch.cat(voxels)[numbers.long()].view(x.dtype)


def _view(x, view):
    indices = np.stack([*np.indices(view.shape), np.ones(view.shape)])
    sources = np.tensordot(view.matrix[:-1], indices, 1).astype(int)
    assert (sources >= 0).all(), "the view leaves its input"
    return x[(slice(None), *map(torch.from_numpy, sources))]


def _warp(x, warp):
    indices = np.stack([*np.indices(warp.shape), np.ones(warp.shape)], -1)
    points, sizes = (indices @ warp.matrix.T)[..., :-1], np.array(x.shape[1:])
    if warp.displacement:
        shifts = _field(warp.displacement.field, (len(sizes), *warp.shape)).numpy()
        points = points + np.moveaxis(shifts, 0, -1) @ warp.displacement.directions.T
    corners = warp.padding is Padding.MIRROR
    grid = 2 * points / np.maximum(sizes - 1, 1) - 1 if corners else (2 * points + 1) / sizes - 1
    padding = ("zeros", "border", "reflection", "reflection")[warp.padding]
    grid = torch.from_numpy(grid).flip(-1)[None]
    return grid_sample(x[None], grid, "bilinear" if warp.linear else "nearest", padding, corners)[0]


def _field(field, shape):
    """NaN where the field does not reach."""
    values = apply(field.dense.ops, field.dense.source).double().flatten()
    places = torch.from_numpy(field.offset + np.tensordot(field.strides, np.indices(shape), 1))
    return torch.where((places >= 0) & (places < len(values)), values[places.clamp(0, len(values) - 1)], math.nan)


def _take(x, op):
    for axis, taps in enumerate(op.taps, 1):
        x = x.movedim(axis, -1)[..., torch.tensor(taps.first)] * torch.tensor(taps.count)
        x = x.movedim(-1, axis)
    return x


def _filter(x, op):
    for axis, taps in enumerate(op.taps, 1):
        x, outputs = x.movedim(axis, 0), []
        for i, (first, count) in enumerate(zip(taps.first, taps.count, strict=True)):
            terms = [taps.weights[k, i] * x[first + k] for k in range(count) if 0 <= first + k < len(x)]
            outputs.append(sum(terms, torch.zeros_like(x[0])) / (1 if taps.divisor is None else taps.divisor[i]))
        x = torch.stack(outputs).movedim(0, axis)
    return x


def statistics(x, channel_wise, nonzero):
    rows = []
    for voxels in x.double().reshape(len(x) if channel_wise else 1, -1):
        voxels = voxels[voxels != 0] if nonzero else voxels
        low, high, mean = voxels.min().item(), voxels.max().item(), voxels.mean().item()
        flat = low == high
        std = 0.0 if flat else voxels.std(correction=0).item()
        row = {
            Statistic.MIN: low,
            Statistic.MAX: high,
            Statistic.RANGE: high - low,
            Statistic.MEAN: mean,
            Statistic.STD: std,
            Statistic.SAMPLE_STD: std * math.sqrt(len(voxels) / (len(voxels) - 1)) if len(voxels) > 1 else math.nan,
            Statistic.RANGE_OR_ONE: 1.0 if flat else high - low,
            Statistic.STD_OR_ONE: 1.0 if flat else std,
            Statistic.FLAT_VALUE_OR_ONE: low if flat or math.isnan(low) else 1.0,
        }
        rows.append([row[statistic] for statistic in Statistic])
    return torch.tensor(rows, dtype=torch.float64)


def _pointwise(x, op, measured):
    def operand(value):
        if isinstance(value, Measured):
            value = (
                measured[value.measure][:, value.statistic] * torch.tensor(value.scale, dtype=torch.float64)
                + value.offset
            )
        return torch.as_tensor(value, dtype=torch.float64).to(x.dtype).view(-1, *[1] * (x.ndim - 1))

    a, b, c, d = map(operand, (op.a, op.b, op.c, op.d))
    formulas = {
        Code.SCALE: lambda: (x - a) / b * c + d,
        Code.SCALE_NONZERO: lambda: torch.where(x == 0, x, (x - a) / b * c + d),
        Code.CLAMP: lambda: torch.minimum(torch.maximum(x, a), b),
        Code.POWER: lambda: x**a,
        Code.NOISE: lambda: x + a + b * _normal(op.stream, x.shape).to(x.dtype),
        Code.THRESHOLD: lambda: (x >= a).to(x.dtype),
        Code.REPLACE: lambda: torch.where(torch.where(x.isnan(), c != 0, (a <= x) & (x <= b)), d, x),
        Code.ROUND: x.round,
        Code.QUADRATURE: lambda: torch.hypot(x, a + b * _normal(op.stream, x.shape).to(x.dtype)),
        Code.MIX: lambda: torch.where(a == 0, 0, a * x) + b * _supplied(op, x.shape).to(x.dtype) + d,
        Code.GAIN: lambda: x * _series(op, (int(op.c), *x.shape[1:])).exp().to(x.dtype),
        Code.CURVE: lambda: _curve((x - a) / b, op.field.dense.source.tolist()[: int(op.c) + 1]),
    }
    result = formulas[op.code]()
    return result if op.region is None else torch.where(_inside(op.region, x.shape[1:]), result, x)


def _supplied(op, shape):
    if op.field:
        return _field(op.field, shape)
    if op.stream is None:
        return torch.zeros(shape)
    return _random(op.stream, shape, lambda left, _: (left >> 8) / 2**24)


def _series(op, shape):
    return (_field(op.field, shape) * _field(op.factors, shape)).sum(0)


def _curve(share, knots):
    return torch.from_numpy(np.interp(share.numpy(), np.linspace(0, 1, len(knots)), knots)).to(share.dtype)


def _inside(region, size):
    indices, hit = np.moveaxis(np.indices(size), 0, -1), np.zeros(size, bool)
    for lows, highs in region.boxes:
        hit |= ((indices >= lows) & (indices < highs)).all(-1)
    return torch.from_numpy(hit != region.outside)


def philox(counter, key):
    left, right = counter % 2**32, counter // 2**32 % 2**32
    for step in range(10):
        high, low = divmod(left * 0xD256D193, 2**32)
        left, right = high ^ right ^ ((key + step * 0x9E3779B9) % 2**32), low
    return left, right


def box_muller(left, right):
    return math.sqrt(-2 * math.log(((left >> 8) + 1) / 2**24)) * math.cos(math.tau * (right >> 8) / 2**24)


def _normal(stream, shape):
    return _random(stream, shape, box_muller)


def _random(stream, shape, shape_words):
    steps = np.tensordot(stream.strides, np.indices(shape), 1).ravel().tolist()
    numbers = [shape_words(*philox(stream.counter + step, stream.key)) for step in steps]
    return torch.tensor(numbers, dtype=torch.float64).view(shape)
