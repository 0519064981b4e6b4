"""The two kernels: one runs passes and one gathers moments. Both take all their work from a job table.

A program serves one job, a tile at a time. Tiles are boxes of `BLOCK` voxels with sides that are powers of two, so
a voxel's position costs shifts and no division, and the lanes of a warp lie along x. Positions are 32-bit; strides,
and so all offsets, are 64-bit.

Loops with run-time bounds are `while` loops, since `range` fails in the interpreter of Triton 3.6 with NumPy 2.4.
"""

import math

import triton
import triton.language as tl

from monai_gpu.backends import table
from monai_gpu.backends.triton_backend.numerics import pointer_at, read, stored, three
from monai_gpu.backends.triton_backend.pointwise import run_program
from monai_gpu.backends.triton_backend.samplers import (
    divide_sums,
    filter_axis,
    in_window,
    interpolate,
    sum_box,
    sum_line,
    warp_axis,
)
from monai_gpu.core import backend

# Triton would otherwise compile again whenever one of these is 1 or a multiple of 16.
_VARYING = ["start", "programs"]


@triton.jit
def _count_tiles(job: tl.tensor, Z_BITS: tl.constexpr, Y_BITS: tl.constexpr, X_BITS: tl.constexpr) -> tuple:
    """How many tiles the job has in all, along y and along x."""
    depth, height, width = three(job + table.SIZE, tl.int32)
    down, across = ((height - 1) >> Y_BITS) + 1, ((width - 1) >> X_BITS) + 1
    return (((depth - 1) >> Z_BITS) + 1) * down * across, down, across


@triton.jit
def _voxels(
    job: tl.tensor,
    tile: tl.tensor,
    down: tl.tensor,
    across: tl.tensor,
    Z_BITS: tl.constexpr,
    Y_BITS: tl.constexpr,
    X_BITS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple:
    """The positions in a tile, and which are real. The others repeat the edge, so they are safe to read from."""
    depth, height, width = three(job + table.SIZE, tl.int32)
    lane, row = tl.arange(0, BLOCK), tile // across
    x = ((tile % across) << X_BITS) + (lane & ((1 << X_BITS) - 1))
    y = ((row % down) << Y_BITS) + ((lane >> X_BITS) & ((1 << Y_BITS) - 1))
    z = ((row // down) << Z_BITS) + (lane >> (X_BITS + Y_BITS))
    live = (z < depth) & (y < height) & (x < width)
    return tl.minimum(z, depth - 1), tl.minimum(y, height - 1), tl.minimum(x, width - 1), live


@triton.jit(do_not_specialize=_VARYING)
def resample(
    words: tl.tensor,
    start: tl.tensor,
    programs: tl.tensor,
    Z_BITS: tl.constexpr,
    Y_BITS: tl.constexpr,
    X_BITS: tl.constexpr,
    METHOD: tl.constexpr,
    PLANAR: tl.constexpr,
    DISPLACED: tl.constexpr,
    SOURCE: tl.constexpr,
    WORK: tl.constexpr,
    TARGET: tl.constexpr,
    POINT: tl.constexpr,
    PROGRAM: tl.constexpr,
    BUNDLE: tl.constexpr,
    BLOCK: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> None:
    """Run the jobs from word `start` on, with `programs` programs for each. `launch.Variant` explains the rest."""
    job = words + start + (tl.program_id(0) // programs).to(tl.int64) * table.JOB_WORDS
    tile = tl.program_id(0) % programs
    tiles, down, across = _count_tiles(job, Z_BITS, Y_BITS, X_BITS)
    while tile < tiles:
        z, y, x, live = _voxels(job, tile, down, across, Z_BITS, Y_BITS, X_BITS, BLOCK)

        # (k, j, i) is the first voxel of the window that (z, y, x) reads.
        k, j, i = z, y, x
        if METHOD == "nearest" or METHOD == "linear":
            k, k_past = warp_axis(job, 0, z, y, x, METHOD, -1, PLANAR, DISPLACED, POINT)
            j, j_past = warp_axis(job, 1, z, y, x, METHOD, -1, PLANAR, DISPLACED, POINT)
            i, i_past = warp_axis(job, 2, z, y, x, METHOD, -1, PLANAR, DISPLACED, POINT)
        elif METHOD == "take" or METHOD == "filter":
            k, k_count = filter_axis(words, job, 0, z)
            j, j_count = filter_axis(words, job, 1, y)
            i, i_count = filter_axis(words, job, 2, x)
        elif METHOD == "sweep":
            axis = tl.load(job + table.MODE).to(tl.int32)
            along = tl.where(axis == 0, z, tl.where(axis == 1, y, x))
            first, count = filter_axis(words, job, axis, along)
            k, j, i = tl.where(axis == 0, first, z), tl.where(axis == 1, first, y), tl.where(axis == 2, first, x)
        k_stride, j_stride, i_stride = three(job + table.SOURCE_STRIDES + 1, tl.int64)
        z_stride, y_stride, x_stride = three(job + table.TARGET_STRIDES + 1, tl.int64)
        source_offsets, target_offsets = j * j_stride + i * i_stride, y * y_stride + x * x_stride
        if not PLANAR:
            source_offsets += k * k_stride
            target_offsets += z * z_stride

        source, target = pointer_at(job + table.SOURCE, SOURCE), pointer_at(job + table.TARGET, TARGET)
        channels, channel = tl.load(job + table.CHANNELS), tl.full((), 0, tl.int64)
        if BUNDLE > 1:
            slots = tl.arange(0, BUNDLE)[None, :]
            bundle = tl.full((BLOCK, BUNDLE), 0, target.dtype.element_ty)
        while channel < channels:
            origin = source + channel * tl.load(job + table.SOURCE_STRIDES)
            pointers = origin + source_offsets
            if METHOD == "copy":
                value = read(pointers, live, SOURCE)
            elif METHOD == "nearest" or METHOD == "take":
                inside = in_window(job, k, j, i)
                value = read(pointers, inside, SOURCE)
            elif METHOD == "linear":
                value = interpolate(job, origin, source_offsets, k, j, i, k_past, j_past, i_past, -1, PLANAR, SOURCE)
            elif METHOD == "filter":
                value = sum_box(words, job, pointers, z, y, x, k, j, i, k_count, j_count, i_count, SOURCE, WORK)
                value = divide_sums(value, words, job, z, y, x)
            else:
                tl.static_assert(METHOD == "sweep")
                value = sum_line(words, job, axis, pointers, live, along, first, count, SOURCE, WORK)
                if axis == 2:  # the last sweep
                    value = divide_sums(value, words, job, z, y, x)

            # Without a program, voxels go straight to the target's type: no float holds every int64.
            if METHOD == "take":
                fill = tl.load((job + table.FILL).to(tl.pointer_type(WORK)))
            if PROGRAM:
                value = value.to(WORK)
                if METHOD == "take":
                    value = tl.where(inside, value, fill)
                value = run_program(value, words, job, channel, z, y, x)
            value = stored(value, TARGET)
            if METHOD == "take" and not PROGRAM:
                value = tl.where(inside, value, stored(fill, TARGET))

            if BUNDLE > 1:
                slot = channel % BUNDLE
                bundle = tl.where(slots == slot, value[:, None], bundle)
                if (slot == BUNDLE - 1) | (channel == channels - 1):
                    voxels = target + (channel - slot) + target_offsets
                    tl.store(voxels[:, None] + slots, bundle, mask=live[:, None] & (slots <= slot))
            else:
                tl.store(target + channel * tl.load(job + table.TARGET_STRIDES) + target_offsets, value, mask=live)
            channel += 1
        tile += programs


@triton.jit(do_not_specialize=[*_VARYING, "channels"])
def reduction(
    words: tl.tensor,
    start: tl.tensor,
    programs: tl.tensor,
    channels: tl.tensor,
    Z_BITS: tl.constexpr,
    Y_BITS: tl.constexpr,
    X_BITS: tl.constexpr,
    SOURCE: tl.constexpr,
    WORK: tl.constexpr,
    BLOCK: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> None:
    """Write `programs` partial moments for each channel of each job to the job's target.

    A lane sums its few voxels' distances from the first of them. That keeps the variance of data with a large mean,
    with no float64 arithmetic in the loop.
    """
    tile, line = tl.program_id(0) % programs, (tl.program_id(0) // programs).to(tl.int64)
    job, channel = words + start + line // channels * table.JOB_WORDS, line % channels
    result = pointer_at(job + table.TARGET, tl.float64) + (channel * programs + tile) * backend.MOMENTS
    source = pointer_at(job + table.SOURCE, SOURCE) + channel * tl.load(job + table.SOURCE_STRIDES)
    z_stride, y_stride, x_stride = three(job + table.SOURCE_STRIDES + 1, tl.int64)
    keeps_zeros = tl.load(job + table.MODE) == 0
    tiles, down, across = _count_tiles(job, Z_BITS, Y_BITS, X_BITS)

    count, pivot = tl.full((BLOCK,), 0, tl.int32), tl.full((BLOCK,), 0, WORK)
    total, squares = tl.full((BLOCK,), 0, WORK), tl.full((BLOCK,), 0, WORK)
    low, high = tl.full((BLOCK,), math.inf, WORK), tl.full((BLOCK,), -math.inf, WORK)
    while tile < tiles:
        z, y, x, live = _voxels(job, tile, down, across, Z_BITS, Y_BITS, X_BITS, BLOCK)
        value = read(source + (z * z_stride + y * y_stride + x * x_stride), live, SOURCE).to(WORK)
        counted = live & (keeps_zeros | (value != 0))
        pivot = tl.where(counted & (count == 0) & (tl.abs(value) < math.inf), value, pivot)
        distance = tl.where(counted, value - pivot, 0.0)
        count += counted.to(tl.int32)
        total += distance
        squares = tl.fma(distance, distance, squares)
        low = tl.where(counted & (value < low), value, low)
        high = tl.where(counted & (value > high), value, high)
        tile += programs

    counts, pivots, totals = count.to(tl.float64), pivot.to(tl.float64), total.to(tl.float64)
    number, whole = tl.sum(count, 0).to(tl.float64), tl.sum(totals + counts * pivots, 0)
    gaps = pivots - whole / tl.maximum(number, 1.0)
    moved = gaps * (2 * totals + counts * gaps)  # what a lane's squares gain when they are taken from the mean
    spread = tl.sum(squares.to(tl.float64) + tl.where(tl.abs(moved) < math.inf, moved, math.inf), 0)
    tl.store(result, number)
    tl.store(result + 1, whole)
    tl.store(result + 2, tl.where(spread < 0, 0.0, spread))
    tl.store(result + 3, tl.min(low, 0).to(tl.float64))
    tl.store(result + 4, tl.max(high, 0).to(tl.float64))
