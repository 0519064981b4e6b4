"""The kernel for the common case: what `kernels.resample` makes of the same table, in a fraction of its instructions.

`lean.py` holds the conditions. All rows have one output size, and offsets within a row fit 32 bits. A program serves
one block of voxels, and its pointwise steps are straight-line code. Sizes are still read at run time, so the divisions
that place a block are multiplications by factors from the host.
"""

import triton
import triton.language as tl

from monai_gpu.backends import table
from monai_gpu.backends.triton_backend.numerics import pointer_at, read, stored, three
from monai_gpu.backends.triton_backend.pointwise import run_steps
from monai_gpu.backends.triton_backend.samplers import (
    divide_sums,
    filter_axis,
    in_window,
    interpolate,
    slide,
    sum_taps,
    warp_axis,
)
from monai_gpu.core import ops


@triton.jit(do_not_specialize=["start", "x_factor", "x_shift", "y_factor", "y_shift"])
def lean_resample(
    words: tl.tensor,
    start: tl.tensor,
    x_factor: tl.tensor,
    x_shift: tl.tensor,
    y_factor: tl.tensor,
    y_shift: tl.tensor,
    METHOD: tl.constexpr,
    MODE: tl.constexpr,
    REACH: tl.constexpr,
    PLANAR: tl.constexpr,
    SOURCE: tl.constexpr,
    WORK: tl.constexpr,
    TARGET: tl.constexpr,
    FORMS: tl.constexpr,
    DENSE: tl.constexpr,
    Z: tl.constexpr,
    Y: tl.constexpr,
    X: tl.constexpr,
    BLOCK: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> None:
    """Run the jobs from word `start` on, in a grid of (blocks, channels, jobs). `lean.Lean` explains the rest."""
    WARP: tl.constexpr = METHOD == "nearest" or METHOD == "linear"
    FLAT: tl.constexpr = Z * Y * X < BLOCK
    WIDE: tl.constexpr = X if FLAT else 1
    job = words + start + tl.program_id(2).to(tl.int64) * table.JOB_WORDS
    channel, channels = tl.program_id(1), tl.load(job + table.CHANNELS).to(tl.int32)
    depth, height, width = three(job + table.SIZE, tl.int32)

    # Voxels past the end repeat real ones, so they are safe to read from.
    lane, across, down = tl.arange(0, BLOCK), _count(width, X), _count(height, Y)
    if FLAT:
        tile, tiles = tl.program_id(0) * (BLOCK // X) + lane // X, depth * down * across
        live, tile = tile < tiles, tl.minimum(tile, tiles - 1)
    else:
        tile = tl.program_id(0)
    row = _quotient(tile, x_factor, x_shift)
    z = _quotient(row, y_factor, y_shift)
    y, x = row - z * down, (tile - row * across) * X + lane % X
    if FLAT:
        places = tl.program_id(0) * BLOCK + lane
    else:
        z, y = z * Z + lane // (X * Y), y * Y + lane // X % Y
        live, places = (z < depth) & (y < height) & (x < width), (z * height + y) * width + x
        if FORMS != 0 or not WARP:  # a warp clamps its own points
            z, y, x = tl.minimum(z, depth - 1), tl.minimum(y, height - 1), tl.minimum(x, width - 1)
    if not DENSE:
        z_stride, y_stride, x_stride = three(job + table.TARGET_STRIDES + 1, tl.int32)
        places = z * z_stride + y * y_stride + x * x_stride

    if channel < channels:
        source = _channel(job + table.SOURCE, channel, SOURCE, WIDE if METHOD == "sweep" else 1)
        k_stride, j_stride, i_stride = three(job + table.SOURCE_STRIDES + 1, tl.int32)
        if METHOD == "filter":
            value = sum_taps(words, job, source, z, y, x, 1 if PLANAR else REACH, REACH, SOURCE)
            value = divide_sums(value, words, job, z, y, x)
        elif WARP or METHOD == "take":
            if WARP:
                k, k_past = warp_axis(job, 0, z, y, x, METHOD, MODE, PLANAR, False, tl.float32)
                j, j_past = warp_axis(job, 1, z, y, x, METHOD, MODE, PLANAR, False, tl.float32)
                i, i_past = warp_axis(job, 2, z, y, x, METHOD, MODE, PLANAR, False, tl.float32)
            else:
                k, _ = filter_axis(words, job, 0, z)
                j, _ = filter_axis(words, job, 1, y)
                i, _ = filter_axis(words, job, 2, x)
                fill = tl.load((job + table.FILL).to(tl.pointer_type(WORK)))
            offsets = j * j_stride + i * i_stride + k * k_stride
            if METHOD == "linear":
                value = interpolate(job, source, offsets, k, j, i, k_past, j_past, i_past, MODE, PLANAR, SOURCE)
            else:
                inside = in_window(job, k, j, i) | (MODE != ops.Padding.ZEROS)
                value = read(source + offsets, inside, SOURCE)
        else:
            if METHOD == "sweep" and (WIDE > 1 or MODE == 2):  # the source is dense too
                pointers = source + (tile * X + lane % X)
                k_stride, j_stride, i_stride = down * across * X, across * X, tl.full((), 1, tl.int32)
            elif FLAT:  # needs neither remainder; the terms may wrap around, but their sum is in range
                step = X * i_stride
                pointers = source + (tile * step + row * (j_stride - across * step) + z * (k_stride - down * j_stride))
                pointers += lane % X * i_stride
            else:
                pointers = source + (z * k_stride + y * j_stride + x * i_stride)
            if METHOD == "copy":
                value = read(pointers, None, SOURCE)
            else:
                tl.static_assert(METHOD == "sweep")
                along = z if MODE == 0 else y if MODE == 1 else x
                stride = k_stride if MODE == 0 else j_stride if MODE == 1 else i_stride
                value = slide(words, job, pointers, along, stride, MODE, REACH, WIDE if MODE == 2 else 1, SOURCE)
        if FORMS != 0:
            value = value.to(WORK)
            if METHOD == "take":
                value = tl.where(inside, value, fill)
            value = run_steps(value, words, job, channel, z, y, x, FORMS)
        value = stored(value, TARGET)
        if METHOD == "take" and FORMS == 0:
            value = tl.where(inside, value, stored(fill, TARGET))
        tl.store(_channel(job + table.TARGET, channel, TARGET, WIDE) + places, value, mask=live)


@triton.jit
def _count(size: tl.tensor, SIDE: tl.constexpr) -> tl.tensor:
    return ((size + (SIDE - 1)).to(tl.uint32) // SIDE).to(tl.int32)


@triton.jit
def _quotient(number: tl.tensor, factor: tl.tensor, shift: tl.tensor) -> tl.tensor:
    """`number` over the divisor whose `lean.reciprocal` is `factor` and `shift`."""
    product = (number.to(tl.uint32) << 2).to(tl.uint64) * factor.to(tl.uint32)  # Triton cannot see through `umulhi`
    return ((product >> 32).to(tl.uint32) >> shift.to(tl.uint32)).to(tl.int32)


@triton.jit
def _channel(word: tl.tensor, channel: tl.tensor, DTYPE: tl.constexpr, ALIGNMENT: tl.constexpr) -> tl.tensor:
    """The start of `channel`, by the address in `word` and the stride after it: a multiple of `ALIGNMENT` voxels."""
    like = pointer_at(word, DTYPE)
    BYTES: tl.constexpr = tl.constexpr(like.dtype.element_ty.primitive_bitwidth) // 8
    # A sum of pointers would be merged with the next one, and lose the hint.
    address = tl.load(word) + (channel * tl.load(word + 1).to(tl.int32)).to(tl.int64) * BYTES
    return tl.multiple_of(address.to(like.dtype), ALIGNMENT * BYTES)
