"""Which variant of the general kernel serves a group of jobs, with which tiles, and its launch or a lean one's."""

from __future__ import annotations

import math
import os
import threading
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import torch
import triton.language as tl

from monai_gpu.backends import fallback, table
from monai_gpu.backends.triton_backend import kernels, lean_kernel
from monai_gpu.core import backend
from monai_gpu.core.ops import Code, Padding
from monai_gpu.core.rows import Shape

# Voxels to a tile. The interpreter's time goes by tiles rather than by voxels.
BLOCK = 8192 if os.environ.get("TRITON_INTERPRET") == "1" else 512
MOST_PROGRAMS = 1 << 18  # beyond this programs take several tiles each, so one large job wastes few on small ones
LONGEST_AXIS = 1 << 30  # kernels hold a position along one axis in 32 bits
TILES_PER_PART = 16  # of a reduction: few enough for float32 sums

# Triton's disk cache does not see constants that kernels read from other modules, so their digest is an argument.
_CONSTANTS = [(name, value) for name, value in vars(table).items() if name.isupper() and type(value) is int]
_LAYOUT = zlib.crc32(repr((_CONSTANTS, list(Code), list(Padding), backend.MOMENTS)).encode())
# Contracting a * b + c would move points across ties, and results off torch's. Kernels ask for `fma` by name.
OPTIONS: dict[str, Any] = {"LAYOUT": _LAYOUT, "num_warps": 4, "enable_fp_fusion": False}
TYPES = {
    dtype: tl.int1 if dtype is torch.bool else getattr(tl, str(dtype).removeprefix("torch.")) for dtype in table.DTYPES
}
_lock = threading.Lock()  # neither Triton's first compilation nor its interpreter is safe across threads


class Variant(NamedTuple):
    """One compiled kernel. Sizes, strides, paddings and programs are read from the table."""

    method: str  # copy, take, filter, sweep, nearest, linear or reduction
    source: torch.dtype
    work: torch.dtype
    target: torch.dtype
    point: torch.dtype = torch.float32  # of a warp's coordinates
    planar: bool = False  # whether a warp is 2D
    program: bool = False
    channels_last: bool = False  # whether channels are held back and stored side by side
    displaced: bool = False  # whether a warp has a displacement


class LeanLaunch(NamedTuple):
    """The lean kernel's grid, its arguments after the table's, and its compile-time arguments and options."""

    grid: Shape
    arguments: tuple[int, ...]
    constants: dict[str, Any]


class Launch(NamedTuple):
    """`jobs` neighbouring rows of a table from word `start`, each with `programs` programs for tiles of `2**bits`."""

    variant: Variant
    start: int
    jobs: int
    programs: int
    bits: Shape
    channels: int = 1  # of a reduction, which has programs for each
    lean: LeanLaunch | None = None  # runs in its place, unless it fails


def block_size(variant: Variant) -> int:
    """Enough voxels to keep several loads in flight for each thread, and few enough to stay in registers."""
    heavy = variant.method in ("linear", "filter") or variant.channels_last
    return BLOCK // 2 if heavy else BLOCK


@lru_cache(1024)
def tile(variant: Variant, size: Shape, long_axis: int = 2) -> tuple[Shape, int]:
    """The logarithms of a tile's sides for jobs of up to `size`, and how many tiles cover that.

    Rows are as wide as a warp of threads. The rest makes a box, so that turned reads and neighbouring taps meet in the
    cache, or goes along `long_axis`. Each shape of tile is compiled, but all sizes from 32 up get the same.
    """
    needed = [(length - 1).bit_length() for length in size]
    # A turned row crosses a cache line at every voxel, so those are shorter, yet still fill the target's sectors.
    turned = variant.method in ("nearest", "linear") and variant.target.itemsize > 1
    bits = [0, 0, min(needed[2], 4 if turned else 5)]
    while sum(bits) < block_size(variant).bit_length() - 1:
        short = [axis for axis in (1, 0) if bits[axis] < needed[axis]]
        bits[long_axis if long_axis in short else min(short, key=bits.__getitem__, default=2)] += 1
    return tuple(bits), math.prod(((length - 1) >> side) + 1 for length, side in zip(size, bits, strict=True))


def lay_out(variant: Variant, start: int, jobs: int, size: Sequence[int], long_axis: int = 2) -> Launch:
    """The launch of a pass for jobs of up to `size`."""
    bits, tiles = tile(variant, tuple(size), long_axis)
    return Launch(variant, start, jobs, max(1, min(tiles, MOST_PROGRAMS // jobs)), bits)


@cache
def specialise(variant: Variant, bits: Shape) -> tuple[Any, dict[str, Any]]:
    """The kernel of `variant`, and its compile-time arguments and options."""
    constants = {"SOURCE": TYPES[variant.source], "WORK": TYPES[variant.work]}
    constants |= {"Z_BITS": bits[0], "Y_BITS": bits[1], "X_BITS": bits[2], "BLOCK": 1 << sum(bits)} | OPTIONS
    large = variant.program or variant.displaced or variant.method in ("take", "filter", "sweep")
    if large and not torch.version.hip:
        constants["maxnreg"] = 255  # left to itself, ptxas spills from these to fit in one more block
    if variant.method == "reduction":
        return kernels.reduction, constants
    constants |= {"METHOD": variant.method, "TARGET": TYPES[variant.target], "POINT": TYPES[variant.point]}
    constants |= {"PLANAR": variant.planar, "PROGRAM": variant.program, "BUNDLE": 4 if variant.channels_last else 1}
    return kernels.resample, constants | {"DISPLACED": variant.displaced}


@contextmanager
def launching_on(device: torch.device) -> Iterator[None]:
    with _lock, torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        yield


def enqueue(words: torch.Tensor, launches: Sequence[Launch]) -> None:
    """Queue `launches` on the current stream of the device that holds the table `words`."""
    with launching_on(words.device):
        for variant, start, jobs, programs, bits, channels, lean in launches:
            if lean:
                run = partial(lean_kernel.lean_resample[lean.grid], words, start, *lean.arguments, **lean.constants)
                if fallback.attempt(f"lean {variant.method}", run, fallback.GENERAL):
                    continue
            kernel, constants = specialise(variant, bits)
            extra = (channels,) if variant.method == "reduction" else ()
            kernel[(jobs * channels * programs,)](words, start, programs, *extra, **constants)
