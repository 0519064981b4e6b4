"""Where each output voxel reads, found once for all channels, and the sums over its taps."""

import triton
import triton.language as tl

from monai_gpu.backends import table
from monai_gpu.backends.triton_backend.numerics import divide, read, round_to_even
from monai_gpu.core import ops


@triton.jit
def within(index: tl.tensor, size: tl.tensor) -> tl.tensor:
    return index.to(tl.uint32) < size.to(tl.uint32)  # negative indices wrap past any size


@triton.jit
def _shift(
    job: tl.tensor, AXIS: tl.constexpr, z: tl.tensor, y: tl.tensor, x: tl.tensor, PLANAR: tl.constexpr
) -> tl.tensor:
    """The job's displacement along `AXIS`. All axes load the same words, which the compiler sees."""
    displacement = job + tl.load(job + table.DISPLACEMENT)
    strides = displacement + table.SHIFT_STRIDES
    field = tl.load(displacement + table.SHIFTS).to(tl.pointer_type(tl.float32))
    field += z * tl.load(strides + 1) + y * tl.load(strides + 2) + x * tl.load(strides + 3)
    factors = (displacement + table.DIRECTIONS).to(tl.pointer_type(tl.float32)) + 3 * AXIS
    total = tl.load(field) * tl.load(factors)
    for channel in tl.static_range(1, 2 if PLANAR else 3):
        total = tl.fma(tl.load(field + channel * tl.load(strides)), tl.load(factors + channel), total)
    return total


@triton.jit
def warp_axis(
    job: tl.tensor,
    AXIS: tl.constexpr,
    size: tl.tensor,
    z: tl.tensor,
    y: tl.tensor,
    x: tl.tensor,
    POINT: tl.constexpr,
    PLANAR: tl.constexpr,
    LINEAR: tl.constexpr,
    DISPLACED: tl.constexpr,
) -> tuple:
    """The first index that a warp reads along `AXIS`, and how far past it the point lies."""
    padding = tl.load(job + table.MODE).to(tl.int32)
    point = warp_point(job, AXIS, size, padding, z, y, x, POINT, PLANAR, DISPLACED)
    index = tl.floor(point) if LINEAR else round_to_even(point)
    return index.to(tl.int32), point - index


@triton.jit
def warp_point(
    job: tl.tensor,
    AXIS: tl.constexpr,
    size: tl.tensor,
    padding: tl.tensor,
    z: tl.tensor,
    y: tl.tensor,
    x: tl.tensor,
    POINT: tl.constexpr,
    PLANAR: tl.constexpr,
    DISPLACED: tl.constexpr,
) -> tl.tensor:
    """A warp's coordinate along `AXIS`: inside the window, or under zero padding at most two voxels from it."""
    row = (job + table.MATRIX).to(tl.pointer_type(POINT)) + 4 * AXIS
    point = tl.load(row + 3)
    if not PLANAR:
        point = point + z.to(POINT) * tl.load(row)
    point = point + y.to(POINT) * tl.load(row + 1) + x.to(POINT) * tl.load(row + 2)
    if DISPLACED:
        point += _shift(job, AXIS, z, y, x, PLANAR).to(POINT)
    last = (size - 1).to(POINT)
    if (padding == ops.Padding.REFLECTION) | (padding == ops.Padding.MIRROR):
        edge = tl.where(padding == ops.Padding.REFLECTION, 0.5, 0.0).to(POINT)
        period = tl.maximum(2 * last + 4 * edge, 1.0)
        shifted = point + edge
        point = tl.abs(shifted - period * tl.floor(shifted * (1.0 / period) + 0.5)) - edge
    # Zeros are clamped too, beyond the reach of any tap, so that the index fits an integer.
    margin = tl.where(padding == ops.Padding.ZEROS, 2.0, 0.0).to(POINT)
    return tl.minimum(tl.maximum(point, -margin), last + margin)


@triton.jit
def interpolate_plane(
    pointers: tl.tensor,
    wanted: tl.tensor,
    y: tl.tensor,
    x: tl.tensor,
    y_past: tl.tensor,
    x_past: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    y_stride: tl.tensor,
    x_stride: tl.tensor,
    SOURCE: tl.constexpr,
) -> tl.tensor:
    """Bilinear interpolation. As in `grid_sample`, taps outside are never loaded, and those inside always count."""
    left, right = within(x, width), within(x + 1, width)
    total = tl.full(y_past.shape, 0, y_past.dtype)
    for step in tl.static_range(2):
        row, inside = pointers + step * y_stride, wanted & within(y + step, height)
        line = read(row, inside & left, SOURCE).to(total.dtype) * (1 - x_past)
        line = tl.fma(read(row + x_stride, inside & right, SOURCE).to(total.dtype), x_past, line)
        total = tl.fma(line, y_past if step else 1 - y_past, total)
    return total


@triton.jit
def interpolate_inside(
    source: tl.tensor,
    offsets: tl.tensor,
    y: tl.tensor,
    x: tl.tensor,
    y_past: tl.tensor,
    x_past: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    y_stride: tl.tensor,
    x_stride: tl.tensor,
    SOURCE: tl.constexpr,
) -> tl.tensor:
    """`interpolate_plane` for points in the window. Taps past its end are read from the edge, and do not count."""
    below, right = y < height - 1, x < width - 1
    total = tl.full(y_past.shape, 0, y_past.dtype)
    for step in tl.static_range(2):
        line = read(source + offsets, None, SOURCE).to(total.dtype) * (1 - x_past)
        other = read(source + (offsets + tl.where(right, x_stride, 0)), None, SOURCE).to(total.dtype)
        line = tl.where(right, tl.fma(other, x_past, line), line)
        total = tl.where(below | (step == 0), tl.fma(line, y_past if step else 1 - y_past, total), total)
        offsets += tl.where(below, y_stride, 0)
    return total


@triton.jit
def _taps(words: tl.tensor, job: tl.tensor, axis: tl.tensor, output: tl.tensor) -> tuple:
    """The column of `Taps.packed` for each `output`, the step between its rows, and the most taps of any output."""
    entry = job + table.TAPS + 4 * axis
    column = (words + tl.load(entry)).to(tl.pointer_type(tl.int32)) + tl.load(entry + 3) + output
    return column, tl.load(entry + 1), tl.load(entry + 2).to(tl.int32)


@triton.jit
def filter_axis(words: tl.tensor, job: tl.tensor, axis: tl.tensor, output: tl.tensor) -> tuple:
    """The first index that a filter reads along `axis`, or -1 if it reads none, and how many it reads."""
    column, step, _ = _taps(words, job, axis, output)
    count = tl.load(column + step)
    return tl.where(count > 0, tl.load(column), -1), count


@triton.jit
def sum_line(
    words: tl.tensor,
    job: tl.tensor,
    axis: tl.tensor,
    pointers: tl.tensor,
    wanted: tl.tensor,
    output: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    SOURCE: tl.constexpr,
    WORK: tl.constexpr,
) -> tl.tensor:
    """The weighted sum along `axis`, from the first taps at `pointers`."""
    column, step, most = _taps(words, job, axis, output)
    size, stride = tl.load(job + table.WINDOW + axis).to(tl.int32), tl.load(job + table.SOURCE_STRIDES + 1 + axis)
    total, k = tl.full(output.shape, 0, WORK), tl.full((), 0, tl.int32)
    while k < most:
        used = wanted & (k < count) & within(first + k, size)
        weight = tl.load(column + (3 + k) * step, mask=used, other=0).to(tl.float32, bitcast=True)
        total = tl.fma(read(pointers + k * stride, used, SOURCE).to(WORK), weight.to(WORK), total)
        k += 1
    return total


@triton.jit
def sum_box(
    words: tl.tensor,
    job: tl.tensor,
    pointers: tl.tensor,
    z: tl.tensor,
    y: tl.tensor,
    x: tl.tensor,
    z_first: tl.tensor,
    y_first: tl.tensor,
    x_first: tl.tensor,
    z_count: tl.tensor,
    y_count: tl.tensor,
    x_count: tl.tensor,
    SOURCE: tl.constexpr,
    WORK: tl.constexpr,
) -> tl.tensor:
    """The weighted sum over all three axes. It adds in the order of three sweeps, so both give the same bits."""
    y_column, y_step, y_most = _taps(words, job, 1, y)
    x_column, x_step, x_most = _taps(words, job, 2, x)
    height, width = tl.load(job + table.WINDOW + 1).to(tl.int32), tl.load(job + table.WINDOW + 2).to(tl.int32)
    y_stride, x_stride = tl.load(job + table.SOURCE_STRIDES + 2), tl.load(job + table.SOURCE_STRIDES + 3)
    total, i = tl.full(x.shape, 0, WORK), tl.full((), 0, tl.int32)
    while i < x_most:
        x_used = (i < x_count) & within(x_first + i, width)
        plane, j = tl.full(x.shape, 0, WORK), tl.full((), 0, tl.int32)
        while j < y_most:
            used = x_used & (j < y_count) & within(y_first + j, height)
            start = pointers + (i * x_stride + j * y_stride)
            line = sum_line(words, job, 0, start, used, z, z_first, z_count, SOURCE, WORK)
            weight = tl.load(y_column + (3 + j) * y_step, mask=used, other=0).to(tl.float32, bitcast=True)
            plane = tl.fma(line, weight.to(WORK), plane)
            j += 1
        x_weight = tl.load(x_column + (3 + i) * x_step, mask=x_used, other=0).to(tl.float32, bitcast=True)
        total = tl.fma(plane, x_weight.to(WORK), total)
        i += 1
    return total


@triton.jit
def divide_sums(
    total: tl.tensor, words: tl.tensor, job: tl.tensor, z: tl.tensor, y: tl.tensor, x: tl.tensor
) -> tl.tensor:
    divisor = tl.full(total.shape, 1, total.dtype)
    for axis in tl.static_range(3):
        column, step, _most = _taps(words, job, axis, z if axis == 0 else y if axis == 1 else x)
        divisor *= tl.load(column + 2 * step).to(tl.float32, bitcast=True)
    return divide(total, divisor)
