"""`LoadImage(d)`. The voxels are the source of the ops as the file has them, with the scaling and the cast as ops."""

from __future__ import annotations

from typing import Any

import monai.transforms as mt
import numpy as np
import torch
from monai.data import MetaTensor

from monai_gpu.core.ops import Cast, Code, Pointwise
from monai_gpu.core.rows import Each, Subset, each
from monai_gpu.lowering.io.readers import UNSCALED, Loaded, Loader, has_stock_readers, with_attributes
from monai_gpu.tracing.call import Call
from monai_gpu.tracing.group import Column
from monai_gpu.tracing.reading import Stored, Uneven, trace
from monai_gpu.tracing.registry import Decline, declines, lowers
from monai_gpu.tracing.volumes import Volumes
from monai_gpu.utils.arrays import for_reading

LOADERS = mt.LoadImage, mt.LoadImaged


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
    if not _is_loaded(column):
        return column
    if not all(kinds := [type(item) is Loaded for item in column]):
        raise Uneven(kinds)
    return trace(Each(map(_stored, column)))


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
