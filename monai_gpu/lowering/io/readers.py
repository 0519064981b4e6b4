"""Takes the array that any of MONAI's readers makes as it is: narrow, and in the order of its file.

MONAI's own step chooses the reader and makes the metadata, but meets only a corner of the image. So its copies, which
take far longer than the reading, are left to the pass that next uses the voxels.
"""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeVar

import monai.data as md
import monai.transforms as mt
import nibabel
import numpy as np
import torch
from isal import igzip, isal_zlib
from monai.data.utils import is_no_channel
from monai.utils import ensure_tuple, get_equivalent_dtype
from nibabel.arrayproxy import ArrayProxy
from nibabel.volumeutils import apply_read_scaling

from monai_gpu.integrations import private
from monai_gpu.utils import mapped
from monai_gpu.utils.arrays import plain_torch
from monai_gpu.utils.errors import add_context
from monai_gpu.utils.memory import allocate

_MOST_INFLATION = 1032  # the highest ratio that deflate can reach


def is_unread(image: Any) -> bool:
    """Whether `image` is a NIfTI file's, with voxels that are still in the file."""
    return isinstance(image, nibabel.Nifti1Image) and type(image.dataobj) is ArrayProxy and 0 not in image.shape


def read_voxels(image: Any) -> np.ndarray:
    """The voxels as the file holds them, without its scaling. Those of an uncompressed file are only mapped."""
    stored, name = image.dataobj, image.get_filename()
    if not name.lower().endswith(".gz"):
        return stored.get_unscaled()
    size = math.prod(stored.shape) * stored.dtype.itemsize
    try:
        if not 0 <= size <= _MOST_INFLATION * Path(name).stat().st_size:
            raise EOFError(f"it is too small for the {stored.shape} voxels that its header names")
        memory = allocate((size,), torch.uint8, torch.device("cpu")).numpy()
        _inflate(name, stored.offset, memory)
    except (EOFError, igzip.BadGzipFile, isal_zlib.error) as error:  # type: ignore[misc]
        raise OSError(f"{name} is damaged: {error}. Copy or export it again.") from error
    return memory.view(stored.dtype).reshape(stored.shape, order=stored.order)


def _inflate(name: str, offset: int, memory: np.ndarray) -> None:
    """Fill `memory` from `offset` on, and read on to the checksum, which nibabel does not reach."""
    with Path(name).open("rb", buffering=0) as file:
        inflated = private.open_gzip(file)
        try:
            inflated.seek(offset, os.SEEK_SET)
            if inflated.readinto(memory.data) < len(memory):
                raise EOFError("it ends too early")
            inflated.seek(0, os.SEEK_END)
        except (EOFError, igzip.BadGzipFile) as error:  # like nibabel, allow other bytes after the compressed ones
            is_no_gzip = isinstance(error, EOFError) or str(error).startswith("Not a gzipped file")
            if not (is_no_gzip and inflated.tell() == offset + len(memory)):
                raise


T = TypeVar("T")
UNSCALED = 1.0, 0.0
_FLOATS = torch.float32, torch.float64
_WORTH_MAPPING = 8 << 20  # bytes
WORTH_A_KERNEL = 1 << 20  # voxels; NumPy transposes fewer within the cache
_numpy_dtype = cache(partial(get_equivalent_dtype, data_type=np.ndarray))


@dataclass(slots=True)
class Loaded:
    """An image that was read but not yet converted. It stands for `array * slope + intercept`, as `dtype`.

    Attributes:
        corner: what MONAI's step made of a few of the voxels, with the class and the metadata of the result.
        scaling: the slope and the intercept.
    """

    array: np.ndarray
    scaling: tuple[float, float]
    dtype: torch.dtype
    corner: torch.Tensor

    @property
    def size(self) -> int:
        """The voxels that count in the rule on sizes: none, where `finish` is as quick as a kernel."""
        array = self.array
        is_slow = isinstance(array, np.memmap) or not array.flags.c_contiguous
        return array.size if is_slow and array.size >= WORTH_A_KERNEL else 0

    def finish(self) -> torch.Tensor:
        """What MONAI's step returns. It never shares the memory of a mapped file."""
        array = _scaled(self.array, self.scaling)
        is_own = array.flags.writeable and not isinstance(array, np.memmap)
        convert: Any = np.asarray if is_own else np.array
        tensor = torch.from_numpy(convert(array, _numpy_dtype(self.dtype), order="C"))
        with plain_torch():
            self.corner.data = tensor if self.corner.is_cpu else tensor.to(self.corner.device)
        return self.corner


def has_stock_readers(loader: mt.LoadImage) -> bool:
    """Whether all readers of `loader` are MONAI's own, and read to the host."""
    return all(
        type(one).__module__ == md.ImageReader.__module__ and not vars(one).get("to_gpu") for one in loader.readers
    )


class Loader:
    """Acts as a `LoadImage` with stock readers, but gives an image of real numbers as `Loaded`."""

    def __init__(self, stock: mt.LoadImage, maps: bool = True) -> None:
        self.stock, self.maps, self.image_only = stock, maps, stock.image_only

    def __call__(self, files: Any, _: None = None) -> Any:
        taken: list[tuple[np.ndarray, tuple[Any, Any], Any]] = []
        readers = [_Taker(reader, self.maps, taken) for reader in self.stock.readers]
        image, meta = with_attributes(self.stock, readers=readers, ensure_channel_first=False, image_only=False)(files)
        if taken:
            image = self._loaded(image, *taken[0])
        elif self.stock.ensure_channel_first:
            image = mt.EnsureChannelFirst()(image, meta)
            meta = getattr(image, "meta", meta)
        return image if self.image_only else (image, meta)

    def _loaded(self, corner: torch.Tensor, array: np.ndarray, scaling: tuple[Any, Any], channel_axis: Any) -> Loaded:
        with plain_torch():
            dtype = corner.dtype
        if scaling != UNSCALED and (dtype not in _FLOATS or _scaled(_corner(array), scaling).itemsize != 8):
            array, scaling = _scaled(array, scaling), UNSCALED
        if dtype not in _FLOATS and self.stock.dtype is not None:  # NumPy wraps and rounds in its own way
            wanted = get_equivalent_dtype(self.stock.dtype, np.ndarray)
            array = array if np.can_cast(array.dtype, wanted) else array.astype(wanted)
        if self.stock.ensure_channel_first:
            array = array[None] if is_no_channel(channel_axis) else np.moveaxis(array, int(channel_axis), 0)
        return Loaded(array, (float(scaling[0]), float(scaling[1])), dtype, corner)


class _Taker:
    """Stands for a `reader` during one load. It adds the array to `taken`, and hands MONAI a corner of it."""

    def __init__(self, reader: Any, maps: bool, taken: list[Any]) -> None:
        self.reader, self.maps, self.taken, self.verify_suffix = reader, maps, taken, reader.verify_suffix

    def __repr__(self) -> str:
        return repr(self.reader)

    def read(self, files: tuple[Any, ...]) -> Any:
        self.files, self.reader = files, with_attributes(self.reader)  # readers note the files on themselves
        with _naming(files):
            return self.reader.read(files, **_mapping_options(self.reader, files) if self.maps else {})

    def get_data(self, images: Any) -> tuple[Any, dict[Any, Any]]:
        with _naming(self.files):
            scaling = _read_niftis(ensure_tuple(images)) if type(self.reader) is md.NibabelReader else UNSCALED
            array, meta = self.reader.get_data(images)
        if not (array.dtype.kind in "iuf" and array.itemsize <= 8 and array.ndim and array.size):
            return _scaled(array, scaling), meta
        self.taken.append((_plain(array), scaling, meta["original_channel_dim"]))
        return _scaled(_corner(array), scaling), meta


def with_attributes(original: T, **changes: Any) -> T:
    """A shallow copy of `original`, with some attributes changed."""
    twin = object.__new__(type(original))
    vars(twin).update(vars(original), **changes)
    return twin


def _scaled(array: np.ndarray, scaling: tuple[Any, Any]) -> np.ndarray:
    return array if scaling == UNSCALED else apply_read_scaling(array, *scaling)


def _corner(array: np.ndarray) -> np.ndarray:
    return np.array(array[(slice(2),) * array.ndim], order="C")


def _plain(array: np.ndarray) -> np.ndarray:
    """`array` without ITK's class. That holds the memory, and NumPy's own views of it do not keep it alive."""
    if type(array) in (np.ndarray, np.memmap):
        return array
    return np.asarray(SimpleNamespace(__array_interface__=array.__array_interface__, owner=array))


def _read_niftis(images: tuple[Any, ...]) -> tuple[Any, Any]:
    """Give the images their voxels. Returns the slope and intercept that are left to apply, if all share them."""
    scalings = [(image.dataobj.slope, image.dataobj.inter) if is_unread(image) else UNSCALED for image in images]
    are_alike = len(set(scalings)) == 1
    for image, scaling in zip(images, scalings, strict=True):
        if is_unread(image):
            private.require(type(image))
            image._dataobj = _scaled(read_voxels(image), UNSCALED if are_alike else scaling)
    return scalings[0] if are_alike else UNSCALED


def _mapping_options(reader: Any, files: tuple[Any, ...]) -> dict[str, str]:
    """Have NumPy map a large file. Linux may refuse a huge mapping that can be written to."""
    if type(reader) is not md.NumpyReader or getattr(reader, "allow_pickle", False) or len(files) != 1:
        return {}
    size = Path(files[0]).stat().st_size if isinstance(files[0], str | os.PathLike) else 0
    return {"mmap_mode": "r" if size >= mapped.HUGE else "c"} if size >= _WORTH_MAPPING else {}


@contextmanager
def _naming(files: tuple[Any, ...]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not any(str(file) in str(error) for file in files):
            add_context(error, f"in reading {', '.join(map(str, files))}")
        raise
