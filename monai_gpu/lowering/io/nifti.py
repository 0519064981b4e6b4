"""MONAI's reader for NIfTI files, with the voxels inflated by `isal`. nibabel reads the header."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeVar

import monai.transforms as mt
import nibabel
import numpy as np
import torch
from isal import isal_zlib
from monai.data import NibabelReader
from nibabel.arrayproxy import ArrayProxy
from nibabel.volumeutils import apply_read_scaling

from monai_gpu.utils.errors import add_context
from monai_gpu.utils.memory import allocate

Reader = TypeVar("Reader", bound="CheckedReader")
_GZIP = 31  # as zlib's `wbits`
_CHUNK = 1 << 18  # bytes, which are inflated into the cache and copied from there
_MOST_INFLATION = 1032  # no stream of deflate grows by more


class Voxels(NamedTuple):
    """An image as its file holds it: narrow, mostly in Fortran order, and standing for `array * slope + intercept`."""

    array: np.ndarray
    slope: Any = 1.0
    intercept: Any = 0.0

    def scaled(self) -> np.ndarray:
        return np.asanyarray(apply_read_scaling(self.array, self.slope, self.intercept))


def read_voxels(image: Any, name: str) -> Voxels:
    """The voxels of what nibabel opened. Those of an uncompressed file are only mapped."""
    stored = image.dataobj
    if type(stored) is not ArrayProxy or not isinstance(image, nibabel.Nifti1Image) or 0 in stored.shape:
        return Voxels(np.asanyarray(stored))
    array = _inflate(stored, name) if name.lower().endswith(".gz") else stored.get_unscaled()
    return Voxels(array, stored.slope, stored.inter)


def _inflate(stored: ArrayProxy, name: str) -> np.ndarray:
    size = int(np.prod(stored.shape, dtype=object)) * stored.dtype.itemsize
    try:
        if not 0 <= size <= _MOST_INFLATION * Path(name).stat().st_size:
            raise EOFError(f"it is too small for the {stored.shape} voxels that its header names")
        memory = allocate((size,), torch.uint8, torch.device("cpu")).numpy()
        with Path(name).open("rb", buffering=0) as file:
            _fill(memory.data, file, stored.offset)
    except (EOFError, isal_zlib.error) as error:  # type: ignore[misc]
        raise OSError(f"{name} is damaged: {error}. Copy or export it again.") from error
    return memory.view(stored.dtype).reshape(stored.shape, order=stored.order)


def _fill(memory: memoryview, file: BinaryIO, offset: int) -> None:
    """Inflate from `offset` on, up to the checksum that follows. Like nibabel, ignore whatever comes after that."""
    place, inflater = -offset, isal_zlib.decompressobj(_GZIP)
    while place < len(memory) or not inflater.eof:
        packed = inflater.unconsumed_tail
        if inflater.eof:  # another member follows
            packed, inflater = inflater.unused_data.lstrip(b"\0"), isal_zlib.decompressobj(_GZIP)
            while not packed and (more := file.read(_CHUNK // 4)):  # zeros may pad a member
                packed = more.lstrip(b"\0")
        packed = packed or file.read(_CHUNK // 4)
        part = memoryview(inflater.decompress(packed, _CHUNK))
        if not (part or packed or inflater.eof):
            raise EOFError("it ends too early")
        start, stop = max(place, 0), min(place + len(part), len(memory))
        if start < stop:
            memory[start:stop] = part[start - place : stop - place]
        place += len(part)


class CheckedReader(NibabelReader):
    """Gives what MONAI's reader does, but checks a compressed file's checksum, and names the file in each error."""

    @classmethod
    def like(cls: type[Reader], reader: NibabelReader) -> Reader:
        """One with the options of `reader`. It serves one thread."""
        twin = object.__new__(cls)
        vars(twin).update(vars(reader))
        return twin

    def read(self, data: Any, **kwargs: Any) -> Any:
        images = []
        for name in data:
            try:
                images.append(super().read(name, **kwargs))
            except Exception as error:
                if str(name) not in str(error):
                    add_context(error, f"in the header of {name}")
                raise
        self.filenames = data
        return images

    def _get_array_data(self, img: Any, filename: Any) -> np.ndarray:
        return read_voxels(img, os.fspath(filename)).scaled()


def files_of(item: Any) -> list[str]:
    """The files of one item of a sample, if it names NIfTI files and nothing else."""
    names = item if isinstance(item, list | tuple) else [item]
    files = [os.fspath(name) for name in names if isinstance(name, str | os.PathLike)]
    is_nifti = all(type(file) is str and file.lower().endswith((".nii", ".nii.gz")) for file in files)
    return files if is_nifti and len(files) == len(names) else []


def voxel_bytes(name: str) -> int:
    """About how large a file is once inflated, which gzip notes at its end. 0 if it cannot be read."""
    try:
        with Path(name).expanduser().open("rb", buffering=0) as file:
            size = file.seek(-4, os.SEEK_END)
            return max(size, int.from_bytes(file.read(4), "little")) if name.lower().endswith(".gz") else size
    except OSError:
        return 0


def reader_of(loader: mt.LoadImage, files: list[str]) -> NibabelReader | None:
    """The reader that `loader` would try first on `files`, if that is MONAI's own for nibabel."""
    readers = (one for one in reversed(loader.readers) if not loader.auto_select or one.verify_suffix(files))
    reader = next(readers, None)
    return reader if type(reader) is NibabelReader and not getattr(reader, "to_gpu", False) else None
