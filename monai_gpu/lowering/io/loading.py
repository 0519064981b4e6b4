"""Loading NIfTI files. MONAI's own step makes the metadata, of a stand-in with a few voxels."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any, NamedTuple

import monai.transforms as mt
import numpy as np
import torch
from monai.data import MetaTensor, NibabelReader
from monai.data.utils import is_no_channel
from monai.utils import get_equivalent_dtype

from monai_gpu.core.ops import Cast, Code, Pointwise
from monai_gpu.core.rows import Each, Subset, each
from monai_gpu.lowering.io.nifti import CheckedReader, Voxels, files_of, read_voxels, reader_of
from monai_gpu.tracing.call import Call
from monai_gpu.tracing.reading import Stored, trace
from monai_gpu.tracing.registry import Decline, lowers
from monai_gpu.tracing.volumes import Volumes
from monai_gpu.utils.arrays import for_reading, plain_torch
from monai_gpu.utils.memory import allocate

LOADERS = mt.LoadImage, mt.LoadImaged
_FLOATS = torch.float32, torch.float64


def loader_of(t: Any) -> mt.LoadImage:
    loader: mt.LoadImage = getattr(t, "_loader", t)
    return loader


def nifti_reader(t: Any, items: Iterable[Any]) -> NibabelReader | None:
    """The reader with which `t` loads all `items`, if they are NIfTI files and it is one that can be fused."""
    names = list(map(files_of, items))
    return reader_of(loader_of(t), [file for files in names for file in files]) if names and all(names) else None


class _Recorder(CheckedReader):
    """Keeps the voxels of each item with the axis of its channels, and hands MONAI a corner of them."""

    items: list[tuple[Voxels, int | None]]
    _files: list[Voxels]

    def get_data(self, img: Any) -> tuple[np.ndarray, dict[Any, Any]]:
        self._files = []
        corner, meta = super().get_data(img)
        axis = None if is_no_channel(meta["original_channel_dim"]) else int(meta["original_channel_dim"])
        self.items.append((_joined(self._files, axis or 0, corner.ndim), axis))
        return corner, meta

    def _get_array_data(self, img: Any, filename: Any) -> np.ndarray:
        dtype = img.dataobj.dtype
        if dtype.kind not in "iuf" or dtype.itemsize > 8 or 0 in img.shape:
            raise Decline(f"{filename} holds no real numbers that torch has")
        voxels = read_voxels(img, os.fspath(filename))
        shape = voxels.array.shape
        single = [axis for axis in range(3, len(shape)) if shape[axis] == 1 and self.squeeze_non_spatial_dims]
        self._files.append(voxels._replace(array=voxels.array.squeeze(tuple(single))))
        return voxels._replace(array=np.zeros([min(length, 2) for length in shape], dtype)).scaled()


def _joined(files: list[Voxels], axis: int, ndim: int) -> Voxels:
    """The channels of several files along one `axis` of `ndim`, each in the order of its file."""
    if len(files) == 1:
        return files[0]
    if len({(one.slope, one.intercept) for one in files}) > 1:
        files = [Voxels(one.scaled()) for one in files]
    parts = [np.moveaxis(one.array, axis, 0) if one.array.ndim == ndim else one.array[None] for one in files]
    dtype, shape = np.result_type(*parts).newbyteorder("="), (*parts[0].shape[1:], sum(map(len, parts)))
    memory = allocate((int(np.prod(shape)) * dtype.itemsize,), torch.uint8, torch.device("cpu")).numpy()
    whole = np.moveaxis(memory.view(dtype).reshape(shape, order="F"), -1, 0)
    return files[0]._replace(array=np.moveaxis(np.concatenate(parts, out=whole), 0, axis))


class _Image(NamedTuple):
    """One row's voxels, and what is left to do to them."""

    stored: Stored
    slope: float
    intercept: float
    dtype: torch.dtype


def _image(loader: mt.LoadImage, corner: torch.Tensor, voxels: Voxels, axis: int | None) -> _Image:
    with plain_torch():
        dtype = corner.dtype
    is_scaled = (voxels.slope, voxels.intercept) != (1, 0)
    if is_scaled and (
        dtype not in _FLOATS or Voxels(np.zeros(1, voxels.array.dtype), *voxels[1:]).scaled().itemsize != 8
    ):
        voxels = Voxels(voxels.scaled())
    array = np.asarray(voxels.array)
    if dtype not in _FLOATS and loader.dtype is not None:  # NumPy wraps and rounds in its own way
        wanted = get_equivalent_dtype(loader.dtype, np.ndarray)
        array = array if np.can_cast(array.dtype, wanted) else array.astype(wanted)
    if not array.dtype.isnative and not isinstance(voxels.array, np.memmap):
        array = array.astype(array.dtype.newbyteorder("="))
    if loader.ensure_channel_first:
        array = array[None] if axis is None else np.moveaxis(array, axis, 0)
    source, is_meta = for_reading(array), isinstance(corner, MetaTensor)
    stored = Stored(source, source.dtype, type(corner), vars(corner) if is_meta else None)
    return _Image(stored, float(voxels.slope), float(voxels.intercept), dtype)


def _volumes(images: Each) -> Volumes:
    volumes = trace(Each(image.stored for image in images))
    assert isinstance(volumes, Volumes)
    return volumes


def _convert(volumes: Volumes, images: Each) -> None:
    recipes = [(image.stored.dtype, *image[1:]) for image in images]
    for recipe in dict.fromkeys(recipes):
        part, (own, slope, intercept, dtype) = (
            volumes.only(Subset.of(np.array([one == recipe for one in recipes]))),
            recipe,
        )
        if (slope, intercept) != (1, 0):
            is_whole = own.itemsize <= 2 and slope == 1 and intercept.is_integer() and abs(intercept) < 2**22
            part.cast(torch.float32 if is_whole else torch.float64)
            product, total = Pointwise(Code.SCALE, c=slope), Pointwise(Code.SCALE, d=intercept)  # each rounds
            part.compute(*[product] * (slope != 1), *[total] * (intercept != 0))
        if part.dtype is dtype:  # as an op, so that the result is never the file's own memory
            part.ops.append(part.entry(Cast(dtype)))
        part.cast(dtype)


@lowers(mt.LoadImage)
@lowers(mt.LoadImaged, needs="_loader")
def load_image(t: Any, call: Call) -> None:
    loader, items, data = loader_of(t), call.items(), call.group.data
    reader = nifti_reader(t, (one for _, _, item in items for one in (item if type(item) is Each else [None])))
    if reader is None:
        raise Decline("only NIfTI files that nibabel reads are fused")
    if t is loader and not t.image_only:
        raise Decline("it returns a tuple")

    def load(row: int) -> tuple[Any, list[tuple[Voxels, int | None]]]:
        recorder = _Recorder.like(reader)
        recorder.items = []
        if t is loader:
            return {None: t(data[row], recorder)}, recorder.items
        return t(data | {key: item[row] for _, key, item in items}, recorder), recorder.items

    results, found = zip(*each(load, Each(range(call.count))), strict=True)
    images = [
        Each(_image(loader, result[key], *own[place]) for result, own in zip(results, found, strict=True))
        for place, (_, key, _) in enumerate(items)
    ]
    columns = list(map(_volumes, images))  # which may have the group split
    for key in () if t is loader else results[0]:
        if results[0][key] is not data.get(key):  # its metadata
            call.put(key, Each(result[key] for result in results))
    for (slot, key, _), volumes, own in zip(items, columns, images, strict=True):
        call.put(key, call.volumes(slot, key, volumes))
        _convert(volumes, own)
