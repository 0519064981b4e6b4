"""`LoadImage(d)`. The array that a reader makes is the source of the ops as it is: narrow, and in its file's order.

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
from monai.data import MetaTensor
from monai.data.utils import is_no_channel
from monai.utils import ensure_tuple, get_equivalent_dtype
from nibabel.arrayproxy import ArrayProxy
from nibabel.volumeutils import apply_read_scaling

from monai_gpu.core.ops import Cast, Code, Pointwise
from monai_gpu.core.rows import Each, Subset, each
from monai_gpu.integrations import private
from monai_gpu.lowering.utility.items import even
from monai_gpu.tracing.call import Call
from monai_gpu.tracing.group import Column
from monai_gpu.tracing.reading import Stored, trace
from monai_gpu.tracing.registry import Decline, declines, lowers
from monai_gpu.tracing.volumes import Volumes
from monai_gpu.utils import mapped
from monai_gpu.utils.arrays import for_reading, plain_torch
from monai_gpu.utils.errors import add_context
from monai_gpu.utils.memory import allocate

_MOST_INFLATION = 1032  # the highest ratio that deflate can reach
LOADERS = mt.LoadImage, mt.LoadImaged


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
            private.require(image.__class__)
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


def can_read(t: Any, sample: Any) -> bool:
    """Whether `read_sample` may stand for `t`. A chain would call that for each item of a list."""
    fits = not isinstance(sample, list | tuple) if isinstance(t, mt.LoadImage) else type(sample) is dict
    return fits and has_stock_readers(getattr(t, "_loader", t))


def read_sample(t: Any, sample: Any, maps: bool = True) -> Any:
    """What `t` makes of `sample`, with its images as `Loaded`. The lowering goes on from there, or `finish_sample`.

    NumPy reads a whole file quicker than it `maps` it, so that pays only before a step that may crop.
    """
    if isinstance(t, mt.LoadImage):
        return Loader(t, maps)(sample)
    return with_attributes(t, _loader=Loader(t._loader, maps))(sample)


def is_unfinished(sample: Any) -> bool:
    return Loaded in map(type, sample.values() if type(sample) is dict else [sample])


def finish_sample(sample: Any) -> Any:
    """`sample` with its images converted, for those that are too small to gain from fusing."""
    if type(sample) is dict:
        return {key: item.finish() if type(item) is Loaded else item for key, item in sample.items()}
    if type(sample) is tuple:
        return finish_sample(sample[0]), sample[1]
    return sample.finish() if type(sample) is Loaded else sample


@lowers(mt.LoadImage)
@lowers(mt.LoadImaged, needs="_loader")
@declines(
    "it has a reader that is not MONAI's, or that reads to a GPU", lambda s: not has_stock_readers(s), of="_loader"
)
@declines("it returns a tuple", lambda t: not getattr(t, "image_only", True))
def load_image(t: Any, call: Call) -> None:
    items, data = call.items(), call.group.data

    def read(row: int) -> Any:
        if call.keys is None:
            return {None: read_sample(t, data[row])}
        return read_sample(t, data | {key: item[row] for _, key, item in items})

    columns = {key: item for _, key, item in items}
    if not any(map(_is_loaded, columns.values())):
        if set(map(type, columns.values())) != {Each}:
            raise Decline("the sample names no files")
        results = each(read, Each(range(call.count)))
        made = [key for key, item in results[0].items() if key in columns or item is not data.get(key)]
        columns = {key: Each(result[key] for result in results) for key in made}
    traced = {key: _trace(column) for key, column in columns.items()}  # this may raise `Uneven`
    for key, column in traced.items():
        call.put(key, column)
    for slot, key, _ in items:
        if _is_loaded(columns[key]):
            _convert(call.volumes(slot, key, traced[key]), columns[key])


def _is_loaded(column: Column) -> bool:
    return type(column) is Each and Loaded in map(type, column)


def _trace(column: Any) -> Any:
    is_loaded = type(column) is Each and even(Each(type(item) is Loaded for item in column))
    return trace(Each(map(_stored, column))) if is_loaded else column


def _stored(image: Loaded) -> Stored:
    array, corner = np.asarray(image.array), image.corner
    if not array.dtype.isnative and not isinstance(image.array, np.memmap):
        array = array.astype(array.dtype.newbyteorder("="))
    source = for_reading(array)
    return Stored(source, source.dtype, type(corner), vars(corner) if isinstance(corner, MetaTensor) else None)


def _convert(volumes: Volumes, images: Each) -> None:
    recipes = [(image.array.dtype, image.scaling, image.dtype) for image in images]
    for recipe in dict.fromkeys(recipes):
        part = volumes.only(Subset.of(np.array([one == recipe for one in recipes])))
        own, (slope, intercept), dtype = recipe
        if (slope, intercept) != UNSCALED:
            is_small = own.kind != "f" and own.itemsize <= 2 and abs(intercept) < 2**22
            part.cast(torch.float32 if is_small and slope == 1 and intercept.is_integer() else torch.float64)
            product, total = Pointwise(Code.SCALE, c=slope), Pointwise(Code.SCALE, d=intercept)  # each rounds
            part.compute(*[product] * (slope != 1), *[total] * (intercept != 0))
        if part.dtype is dtype:  # as an op, so that the result is never the file's own memory
            part.ops.append(part.entry(Cast(dtype)))
        part.cast(dtype)
