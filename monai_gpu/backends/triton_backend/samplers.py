"""Where each output voxel reads, and the sums over its taps. The general and the lean kernel add in the same order."""

import triton
import triton.language as tl

from monai_gpu.backends import table
from monai_gpu.backends.triton_backend.numerics import divide, read, round_to_even, three
from monai_gpu.core import ops


@triton.jit
def _within(index: tl.tensor, size: tl.tensor) -> tl.tensor:
    return index.to(tl.uint32) < size.to(tl.uint32)  # negative indices wrap past any size


@triton.jit
def in_window(job: tl.tensor, k: tl.tensor, j: tl.tensor, i: tl.tensor) -> tl.tensor:
    depth, height, width = three(job + table.WINDOW, tl.int32)
    return _within(k, depth) & _within(j, height) & _within(i, width)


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
    z: tl.tensor,
    y: tl.tensor,
    x: tl.tensor,
    METHOD: tl.constexpr,
    PADDING: tl.constexpr,
    PLANAR: tl.constexpr,
    DISPLACED: tl.constexpr,
    POINT: tl.constexpr,
) -> tuple:
    """The first index that a warp reads along `AXIS`, and how far past it the point lies.

    The index is inside the window, or under zero padding at most two voxels from it. The general kernel gives a
    `PADDING` of -1, which means the job's.
    """
    padding = tl.load(job + table.MODE).to(tl.int32) if PADDING < 0 else tl.full((), PADDING, tl.int32)
    row = (job + table.MATRIX).to(tl.pointer_type(POINT)) + 4 * AXIS
    point = tl.load(row + 3)
    if not PLANAR:
        point = point + z.to(POINT) * tl.load(row)
    point = point + y.to(POINT) * tl.load(row + 1) + x.to(POINT) * tl.load(row + 2)
    if DISPLACED:
        point += _shift(job, AXIS, z, y, x, PLANAR).to(POINT)
    last = (tl.load(job + table.WINDOW + AXIS).to(tl.int32) - 1).to(POINT)
    if (padding == ops.Padding.REFLECTION) | (padding == ops.Padding.MIRROR):
        edge = tl.where(padding == ops.Padding.REFLECTION, 0.5, 0.0).to(POINT)
        period = tl.maximum(2 * last + 4 * edge, 1.0)
        shifted = point + edge
        point = tl.abs(shifted - period * tl.floor(shifted * (1.0 / period) + 0.5)) - edge
    # Zeros are clamped too, beyond the reach of any tap, so that the index fits an integer.
    margin = tl.where(padding == ops.Padding.ZEROS, 2.0, 0.0).to(POINT)
    point = tl.minimum(tl.maximum(point, -margin), last + margin)
    whole = tl.floor(point) if METHOD == "linear" else round_to_even(point)
    index = whole.to(tl.int32)
    if METHOD == "nearest" and PADDING >= 0:  # this sum is rounded to even, and its low bits are the index
        index = (point + 1.5 * 2.0**23).to(tl.int32, bitcast=True) - 0x4B400000
    return index * (AXIS > 0 or not PLANAR), point - whole  # a 2D warp stays in plane 0


@triton.jit
def interpolate(
    job: tl.tensor,
    source: tl.tensor,
    offsets: tl.tensor,
    k: tl.tensor,
    j: tl.tensor,
    i: tl.tensor,
    k_past: tl.tensor,
    j_past: tl.tensor,
    i_past: tl.tensor,
    PADDING: tl.constexpr,
    PLANAR: tl.constexpr,
    SOURCE: tl.constexpr,
) -> tl.tensor:
    """Blend the cell at `offsets`. As in `grid_sample`, taps inside the window always count, and others never."""
    depth, height, width = three(job + table.WINDOW, tl.int32)
    k_stride, j_stride, i_stride = three(job + table.SOURCE_STRIDES + 1, offsets.dtype)
    CLAMPED: tl.constexpr = PADDING > ops.Padding.ZEROS  # then a tap past the end reads the edge, and needs no mask
    plane, total = i_past, i_past  # their first turns replace these
    behind, below, beside = k < depth - 1, j < height - 1, i < width - 1
    for deep in tl.static_range(1 if PLANAR else 2):
        for down in tl.static_range(2):
            if CLAMPED:
                row = offsets + tl.where(behind, deep * k_stride, 0) + tl.where(below, down * j_stride, 0)
                left, right = (
                    read(source + row, None, SOURCE),
                    read(source + (row + tl.where(beside, i_stride, 0)), None, SOURCE),
                )
            else:
                row = source + offsets + deep * k_stride + down * j_stride
                inside = _within(k + deep, depth) & _within(j + down, height)
                left = read(row, inside & _within(i, width), SOURCE)
                right = read(row + i_stride, inside & _within(i + 1, width), SOURCE)
            line = _blend(left.to(i_past.dtype), right.to(i_past.dtype), i_past, beside | (not CLAMPED))
            plane = _blend(plane, line, j_past, below | (not CLAMPED)) if down else line
        total = _blend(total, plane, k_past, behind | (not CLAMPED)) if deep else plane
    return total


@triton.jit
def _blend(near: tl.tensor, far: tl.tensor, past: tl.tensor, has_far: tl.tensor) -> tl.tensor:
    part = near * (1 - past)
    return tl.where(has_far, tl.fma(far, past, part), part)


@triton.jit
def _taps(words: tl.tensor, job: tl.tensor, axis: tl.tensor, output: tl.tensor, STEP: tl.constexpr = tl.int64) -> tuple:
    """The column of `Taps.packed` for each `output`, the step between its rows, and the most taps of any output."""
    entry = job + table.TAPS + 4 * axis
    column = (words + tl.load(entry)).to(tl.pointer_type(tl.int32)) + tl.load(entry + 3) + output
    return column, tl.load(entry + 1).to(STEP), tl.load(entry + 2).to(tl.int32)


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
        used = wanted & (k < count) & _within(first + k, size)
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
        x_used = (i < x_count) & _within(x_first + i, width)
        plane, j = tl.full(x.shape, 0, WORK), tl.full((), 0, tl.int32)
        while j < y_most:
            used = x_used & (j < y_count) & _within(y_first + j, height)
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
def _tap(words: tl.tensor, job: tl.tensor, AXIS: tl.constexpr, output: tl.tensor, NUMBER: tl.constexpr) -> tuple:
    """The offset of one tap along `AXIS`, whether it is read, and where its weight is."""
    column, step, _ = _taps(words, job, AXIS, output, tl.int32)
    size, stride = tl.load(job + table.WINDOW + AXIS), tl.load(job + table.SOURCE_STRIDES + 1 + AXIS)
    index = tl.load(column) + NUMBER
    used = (tl.load(column + step) > NUMBER) & _within(index, size)
    return index * stride.to(tl.int32), used, (column + (3 + NUMBER) * step).to(tl.pointer_type(tl.float32))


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
    """`sum_box` as straight-line code, for at most `DEEP` taps along z and `TAPS` along y and x. Equal loads merge."""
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
    return total
