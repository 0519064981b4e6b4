"""A group's rows, each with its own values and gates, must come out as each would alone."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from monai_gpu.core import executor
from monai_gpu.core.ops import (
    Apply,
    Cast,
    Code,
    Filter,
    Measured,
    Padding,
    Pointwise,
    RandomStream,
    Region,
    Statistic,
    Warp,
)
from monai_gpu.core.rows import Each, Subset, listed, shared
from monai_gpu.core.views import View
from monai_gpu.tracing.context import Context
from monai_gpu.tracing.reading import trace
from tests.backends import oracle
from tests.backends.engines import ENGINES, NUMBA, TORCH
from tests.backends.harness import assert_close, blur, noise, padded, skew, voxels
from tests.core.test_planner import random_view


def column(values):
    return np.array(values, float)[:, None]


def add_view(rng, part, sizes):
    views = Each(random_view(rng, size) for size in sizes)
    part.view(View.stack(views))
    return [[view] for view in views]


def add_warp(rng, part, sizes):
    linear, padding, shapes = bool(rng.integers(2)), Padding(rng.integers(4)), rng.integers(3, 9, np.shape(sizes))
    warps = [
        skew(size, shape.tolist(), linear, padding, shape.sum()) for size, shape in zip(sizes, shapes, strict=True)
    ]
    part.resample(Warp(shared(Each(one.shape for one in warps)), np.array([w.matrix for w in warps]), linear, padding))
    return [[warp] for warp in warps]


def add_filter(rng, part, sizes):
    pads, width = rng.integers(2), int(rng.choice([2, 6]))
    filters = Each(padded(size, row % 3, 1, 2.0) if pads else blur(size, width, row) for row, size in enumerate(sizes))
    part.resample(Filter.stack(filters))
    return [[one] for one in filters]


def add_clamp(rng, part, sizes):
    lows = rng.integers(-40, 0, (len(sizes), 2)) / 2
    part.compute(Pointwise(Code.CLAMP, lows, 70.25))
    return [[Pointwise(Code.CLAMP, low, 70.25)] for low in lows.tolist()]


def add_measured(rng, part, sizes):
    measure, scales = part.measure(rng.integers(2)), rng.uniform(0, 1, len(sizes)).tolist()
    part.compute(Pointwise(Code.SCALE, Measured(measure, Statistic.MEAN, column(scales))))
    return [[own := replace(measure), Pointwise(Code.SCALE, Measured(own, Statistic.MEAN, one))] for one in scales]


def add_noise_in_a_box(rng, part, sizes):
    ops = []
    for size in sizes:
        box = np.sort(rng.integers(0, np.add(size, 1), (2, len(size))), 0).tolist()
        ops.append(noise((2, *size), key=int(rng.integers(1 << 31)))._replace(region=Region([box])))
    stream = RandomStream(*map(np.array, zip(*(op.stream for op in ops), strict=True)))
    part.compute(ops[0]._replace(stream=stream, region=Region(np.array([op.region.boxes for op in ops]))))
    return [[op] for op in ops]


def add_function(rng, part, sizes):
    functions = Each(lambda x, shift=row: x.float().roll(shift, 1) for row in range(len(sizes)))
    part.apply(Apply(functions, part.shape, torch.float32))
    return [[Apply(function, None, torch.float32)] for function in functions]


def add_cast(rng, part, sizes):
    part.cast_each(lambda dtype: torch.float64)
    return [[Cast(torch.float64)]] * len(sizes)


STEPS = [*[add_view] * 3, add_warp, add_filter, add_clamp, add_measured, add_noise_in_a_box, add_function, add_cast]


def check_random_group(engine, seed, wrap=lambda x: x):
    rng = np.random.default_rng(seed)
    count, rank, dtype = rng.choice([2, 5, 13]), rng.integers(2, 4), [torch.int16, torch.float32][rng.integers(2)]
    sizes = np.broadcast_to(rng.integers(3, 12, (rng.choice([1, count]), rank)), (count, rank))
    inputs = [voxels((2, *size), dtype, seed + row) for row, size in enumerate(sizes)]
    volumes, ops = trace(Each(map(wrap, inputs))), [[] for _ in inputs]
    volumes.to(engine.device)
    for step in rng.choice(STEPS, 6):
        flags = rng.random(count) < rng.choice([0.5, 1])
        for dtype in sorted(set(dtypes := listed(volumes.dtype, count)), key=str):  # as a lowering meets them
            if rows := Subset.of(flags & [one is dtype for one in dtypes]):
                part = volumes.only(rows)
                for row, added in zip(rows.rows, step(rng, part, listed(part.size, len(rows))), strict=True):
                    ops[row] += added
    for row, found in enumerate(Context(engine.name).tensors(volumes)):
        assert_close(found.cpu(), oracle.apply(ops[row], inputs[row]), f"seed {seed}, row {row}")


@pytest.mark.parametrize("engine", [TORCH, NUMBA], ids=["torch", "numba"])
def test_each_row_equals_its_own_ops(engine):
    for seed in range(40):
        check_random_group(engine, seed)


def test_rows_of_which_only_a_window_is_read_equal_their_own_ops():
    for seed in range(40, 80):
        check_random_group(TORCH, seed, lambda x: x.numpy().astype(x.numpy().dtype.newbyteorder()))


def test_rows_that_go_a_few_at_a_time_equal_their_own_ops(monkeypatch):
    monkeypatch.setattr(executor, "_CHUNK_VOXELS", 500)
    for seed in range(80, 120):
        check_random_group(TORCH, seed)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ENGINES)
def test_each_row_equals_its_own_ops_on_every_backend(engine):
    for seed in range(120, 140):
        check_random_group(engine, seed)
