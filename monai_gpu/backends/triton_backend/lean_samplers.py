"""The lean kernel's warps and filters. Each does the arithmetic of the general kernel, in the same order."""

import triton
import triton.language as tl

from monai_gpu.backends import table
from monai_gpu.backends.triton_backend.numerics import divide, read, three
from monai_gpu.backends.triton_backend.samplers import interpolate_inside, interpolate_plane, warp_point, within
from monai_gpu.core import ops


@triton.jit
def warp(
    job: tl.tensor,
    source: tl.tensor,
    z: tl.tensor,
    y: tl.tensor,
    x: tl.tensor,
    LINEAR: tl.constexpr,
    PADDING: tl.constexpr,
    PLANAR: tl.constexpr,
    SOURCE: tl.constexpr,
) -> tl.tensor:
    depth, height, width = three(job + table.WINDOW, tl.int32)
    k_stride, j_stride, i_stride = three(job + table.SOURCE_STRIDES + 1, tl.int32)
    j, j_past = _locate(job, 1, height, z, y, x, LINEAR, PADDING, PLANAR)
    i, i_past = _locate(job, 2, width, z, y, x, LINEAR, PADDING, PLANAR)
    k, offsets = tl.full(x.shape, 0, tl.int32), j * j_stride + i * i_stride
    if not PLANAR:
        k, k_past = _locate(job, 0, depth, z, y, x, LINEAR, PADDING, PLANAR)
        offsets += k * k_stride
    if not LINEAR:
        inside = within(k, depth) & within(j, height) & within(i, width)
        value = read(source + offsets, inside | (PADDING != ops.Padding.ZEROS), SOURCE)
    elif PADDING == ops.Padding.ZEROS:
        pointers, inside = source + offsets, within(k, depth)
        value = interpolate_plane(pointers, inside, j, i, j_past, i_past, height, width, j_stride, i_stride, SOURCE)
        if not PLANAR:
            pointers, inside = pointers + k_stride, within(k + 1, depth)
            far = interpolate_plane(pointers, inside, j, i, j_past, i_past, height, width, j_stride, i_stride, SOURCE)
            value = tl.fma(far, k_past, value * (1 - k_past))
    else:
        value = interpolate_inside(source, offsets, j, i, j_past, i_past, height, width, j_stride, i_stride, SOURCE)
        if not PLANAR:
            offsets += tl.where(k < depth - 1, k_stride, 0)
            far = interpolate_inside(source, offsets, j, i, j_past, i_past, height, width, j_stride, i_stride, SOURCE)
            value *= 1 - k_past
            value = tl.where(k < depth - 1, tl.fma(far, k_past, value), value)
    return value


@triton.jit
def _locate(
    job: tl.tensor,
    AXIS: tl.constexpr,
    size: tl.tensor,
    z: tl.tensor,
    y: tl.tensor,
    x: tl.tensor,
    LINEAR: tl.constexpr,
    PADDING: tl.constexpr,
    PLANAR: tl.constexpr,
) -> tuple:
    """What `warp_axis` gives."""
    point = warp_point(job, AXIS, size, tl.full((), PADDING, tl.int32), z, y, x, tl.float32, PLANAR, False)
    if LINEAR:
        whole = tl.floor(point)
        index, point = whole.to(tl.int32), point - whole
    else:  # this sum has no fraction, so it is rounded to even, and its low bits are the index
        index = (point + 1.5 * 2.0**23).to(tl.int32, bitcast=True) - 0x4B400000
    return index, point


@triton.jit
def slide(
    words: tl.tensor,
    job: tl.tensor,
    pointers: tl.tensor,
    along: tl.tensor,
    stride: tl.tensor,
    AXIS: tl.constexpr,
    REACH: tl.constexpr,
    WIDE: tl.constexpr,
    SOURCE: tl.constexpr,
) -> tl.tensor:
    """What `sum_line` gives for `Taps.sliding` that reach at most `REACH` voxels from those at `pointers`."""
    offset, size, count = three(job + table.TAPS + 4 * AXIS, tl.int32)
    weights, before = (words + offset).to(tl.pointer_type(tl.float32)) + 3 * size, count >> 1
    total = tl.full(along.shape, 0, tl.float32)
    for step in tl.static_range(-REACH, REACH + 1):
        # Taps of neighbours along x that fall into one run of `WIDE` voxels share their test.
        tap, shift = before + step, (tl.arange(0, along.shape[0]) % WIDE + step) & -WIDE
        if step < 0:
            tap, used = tl.maximum(tap, 0), (along & -WIDE) >= tl.where(tap >= 0, -shift, size)
        else:
            tap, used = tl.minimum(tap, count - 1), (along & -WIDE) < tl.where(tap < count, size - shift, 0)
        value = read(pointers + step * stride, used | (step == 0), SOURCE)
        total = tl.fma(value.to(tl.float32), tl.load(weights + tap * size), total)
    return total


@triton.jit
def _taps(words: tl.tensor, job: tl.tensor, AXIS: tl.constexpr, output: tl.tensor) -> tuple:
    """The column of `Taps.packed` for each `output`, and the step between its rows."""
    entry = job + table.TAPS + 4 * AXIS
    rows = (words + tl.load(entry)).to(tl.pointer_type(tl.int32)) + tl.load(entry + 3)
    return rows + output, tl.load(entry + 1).to(tl.int32)


@triton.jit
def _tap(words: tl.tensor, job: tl.tensor, AXIS: tl.constexpr, output: tl.tensor, NUMBER: tl.constexpr) -> tuple:
    """The offset of one tap along `AXIS`, whether it is read, and where its weight is."""
    column, step = _taps(words, job, AXIS, output)
    size, stride = tl.load(job + table.WINDOW + AXIS), tl.load(job + table.SOURCE_STRIDES + 1 + AXIS)
    index = tl.load(column) + NUMBER
    used = (tl.load(column + step) > NUMBER) & within(index, size)
    return index * stride.to(tl.int32), used, (column + (3 + NUMBER) * step).to(tl.pointer_type(tl.float32))


@triton.jit
def take(
    words: tl.tensor, job: tl.tensor, source: tl.tensor, z: tl.tensor, y: tl.tensor, x: tl.tensor, SOURCE: tl.constexpr
) -> tuple:
    """The voxels of a filter without weights, and which of them are no fill."""
    k, k_used, _ = _tap(words, job, 0, z, 0)
    j, j_used, _ = _tap(words, job, 1, y, 0)
    i, i_used, _ = _tap(words, job, 2, x, 0)
    inside = k_used & j_used & i_used
    return read(source + (k + j + i), inside, SOURCE), inside


@triton.jit
def sum_taps(
    words: tl.tensor,
    job: tl.tensor,
    source: tl.tensor,
    z: tl.tensor,
    y: tl.tensor,
    x: tl.tensor,
    DEEP: tl.constexpr,
    TAPS: tl.constexpr,
    SOURCE: tl.constexpr,
) -> tl.tensor:
    """`sum_box` and `divide_sums` for at most `DEEP` taps along z and `TAPS` along y and x. Equal loads merge."""
    total = tl.full(x.shape, 0, tl.float32)
    for across in tl.static_range(TAPS):
        i, i_used, i_weight = _tap(words, job, 2, x, across)
        plane = tl.full(x.shape, 0, tl.float32)
        for down in tl.static_range(TAPS):
            j, j_used, j_weight = _tap(words, job, 1, y, down)
            line = tl.full(x.shape, 0, tl.float32)
            for deep in tl.static_range(DEEP):
                k, k_used, k_weight = _tap(words, job, 0, z, deep)
                value = read(source + (k + j + i), k_used & j_used & i_used, SOURCE)
                line = tl.fma(value.to(tl.float32), tl.load(k_weight, mask=k_used, other=0), line)
            plane = tl.fma(line, tl.load(j_weight, mask=j_used, other=0), plane)
        total = tl.fma(plane, tl.load(i_weight, mask=i_used, other=0), total)
    divisor = tl.full(x.shape, 1, tl.float32)
    for axis in tl.static_range(3):
        column, step = _taps(words, job, axis, z if axis == 0 else y if axis == 1 else x)
        divisor *= tl.load(column + 2 * step).to(tl.float32, bitcast=True)
    return divide(total, divisor)
