"""Huge arrays that are mapped from a file, and can be mapped again instead of copied."""

from __future__ import annotations

import mmap
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from monai_gpu.integrations import private

HUGE = 64 << 20  # bytes; a smaller array is copied, so that a worker that slices a file also does the reading
# Linux refuses a private mapping that is larger than memory, unless told that little of it will be written.
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)
_MAPS = Path("/proc/self/maps")


class FileRegion(NamedTuple):
    """Where an array lies in a file: its first element is `start` bytes into the `length` that begin at `offset`."""

    file: Path
    inode: int
    offset: int
    length: int
    start: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype
    writeable: bool

    def open(self) -> np.ndarray:
        """The array as an `np.memmap` that shares the file, as the original does."""
        with self._reopen("r+b" if self.writeable else "rb") as file:
            whole = np.memmap(file, np.uint8, "r+" if self.writeable else "r", self.offset, (self.length,))
        array = np.ndarray.__new__(np.memmap, self.shape, self.dtype, whole, self.start, self.strides)
        array.__array_finalize__(whole)
        return array

    def open_private(self) -> np.ndarray:
        """The array in a mapping that may be written to. Only the pages that are written get copied."""
        skipped = self.offset % mmap.ALLOCATIONGRANULARITY
        how: Any = {"access": mmap.ACCESS_COPY} if os.name == "nt" else {"flags": mmap.MAP_PRIVATE | _NO_RESERVE}
        with self._reopen("rb") as file:
            pages = mmap.mmap(file.fileno(), skipped + self.length, offset=self.offset - skipped, **how)
        return np.ndarray(self.shape, self.dtype, pages, skipped + self.start, self.strides)

    def _reopen(self, mode: str) -> Any:
        if self.file.stat().st_ino != self.inode:
            raise OSError(f"{self.file} was replaced while an image was mapped from it. Leave it be while training.")
        return self.file.open(mode)


def region_of(array: np.ndarray) -> FileRegion | None:
    """The region of a huge array in the file that it is mapped from, if mapping that again gives the same values."""
    if array.nbytes < HUGE or array.dtype.hasobject:
        return None
    first = array.ctypes.data
    spans = [stride * (size - 1) for stride, size in zip(array.strides, array.shape, strict=True)]
    low = first + sum(span for span in spans if span < 0)
    high = first + sum(span for span in spans if span > 0) + array.itemsize
    found = _ask_linux(low, high) if _MAPS.exists() else _ask_numpy(array, low)
    if found is None or not found[0].is_file():  # one that was deleted or replaced has " (deleted)" after its name
        return None
    file, offset, writeable = found
    layout = first - low, array.shape, array.strides, array.dtype
    return FileRegion(file, file.stat().st_ino, offset, high - low, *layout, writeable and array.flags.writeable)


def region_of_tensor(tensor: torch.Tensor) -> FileRegion | None:
    """`region_of` for a dense tensor."""
    if tensor.nbytes < HUGE or tensor.dtype.is_complex or tensor.is_neg() or not tensor.is_cpu:
        return None
    bits = {2: torch.int16, 4: torch.int32, 8: torch.int64}.get(tensor.element_size(), torch.uint8)
    return region_of(tensor.detach().view(bits).numpy())


def _ask_linux(low: int, high: int) -> tuple[Path, int, bool] | None:
    """The file behind a range of addresses, the offset there, and whether it may be written."""
    for line in os.fsdecode(_MAPS.read_bytes()).splitlines():
        begin, end = (int(address, 16) for address in line.partition(" ")[0].split("-"))
        if begin <= low and high <= end:
            _, rights, offset, *_, name = line.split(maxsplit=5)
            # A private mapping may hold changes that its file lacks.
            return (Path(name), int(offset, 16) + low - begin, "w" in rights) if "s" in rights else None
    return None


def _ask_numpy(array: np.ndarray, low: int) -> tuple[Path, int, bool] | None:
    while isinstance(array.base, np.ndarray):
        array = array.base
    if not (isinstance(array, np.memmap) and array.filename and array.mode in ("r", "r+", "w+")):
        return None
    return Path(array.filename), array.offset + low - array.ctypes.data, array.mode != "r"


def private_copy(array: np.ndarray) -> np.ndarray:
    """A copy of `array` to write to. That of a huge mapped array is made page by page, as it is written."""
    region = region_of(array)
    return array.copy() if region is None else region.open_private()


@contextmanager
def spawning_by_name() -> Iterator[None]:
    """Have processes that are spawned meanwhile map huge arrays again, where NumPy would pickle their values."""
    reducers = private.process_reducers

    def reduce(array: np.ndarray) -> Any:
        region = region_of(array)
        return array.__reduce__() if region is None else (FileRegion.open, (region,))

    reducers.setdefault(np.memmap, reduce)
    try:
        yield
    finally:
        if reducers.get(np.memmap) is reduce:
            del reducers[np.memmap]
