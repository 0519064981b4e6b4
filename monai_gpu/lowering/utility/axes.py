"""Transforms that repeat, move, split or join axes. None of them follows that in the affine, but for `SplitDim`."""

from __future__ import annotations

import copy
from collections.abc import Callable
from functools import cache, partial
from operator import methodcaller
from typing import Any

import monai.transforms as mt
import numpy as np
import torch
from monai.data import MetaTensor

from monai_gpu.core.ops import Apply
from monai_gpu.core.rows import Each, each, first, listed, shared
from monai_gpu.core.tensors import Tensors
from monai_gpu.core.views import View
from monai_gpu.lowering.records import Recorded
from monai_gpu.lowering.spatial.flips import transposition
from monai_gpu.lowering.utility.items import array_items, tensor_items
from monai_gpu.tracing.call import Call, repeat_rows, require_even
from monai_gpu.tracing.context import as_arrays
from monai_gpu.tracing.history import push, record
from monai_gpu.tracing.reading import Uneven
from monai_gpu.tracing.registry import Decline, lowers, undoes
from monai_gpu.tracing.volumes import Volumes
from monai_gpu.utils.arrays import torch_dtype


def _require_one_shape(columns: list[Volumes]) -> None:
    """For steps that make channels or patches of a spatial axis."""
    for volumes in columns:
        require_even(volumes)
        if type(volumes.size) is Each:
            raise Uneven(volumes.size)


@lowers(mt.RepeatChannel, mt.RepeatChanneld)
def repeat_channel(t: Any, call: Call) -> None:
    repeats = getattr(t, "repeater", t).repeats
    for image in call.images():
        shape = each((image.channels[0] * repeats,).__add__, image.size)
        image.apply(Apply(partial(_repeat, repeats), shape, image.dtype, free=image.channels == (1,)))


def _repeat(repeats: int, image: torch.Tensor) -> torch.Tensor:
    return image[:, None].expand(-1, repeats, *image.shape[1:]).flatten(0, 1)


@lowers(mt.RemoveRepeatedChannel, mt.RemoveRepeatedChanneld)
def remove_repeated_channel(t: Any, call: Call) -> None:
    repeats, images = getattr(t, "repeater", t).repeats, call.images()
    if any(image.channels[0] < 2 for image in images):
        raise Decline("an image has only one channel")
    for image in images:
        shape = each((-(-image.channels[0] // repeats),).__add__, image.size)
        image.apply(Apply(methodcaller("__getitem__", slice(None, None, repeats)), shape, image.dtype, free=True))


def _permute(call: Call, order_for: Callable[[int], Any]) -> list[Volumes]:
    images = call.images()
    orders = [[axis + image.ndim * (axis < 0) for axis in order_for(image.ndim)] for image in images]
    if any(sorted(order) != list(range(image.ndim)) for image, order in zip(images, orders, strict=True)):
        raise Decline("its axes do not suit the image")
    _require_one_shape([image for image, order in zip(images, orders, strict=True) if order[0]])
    for image, order in zip(images, orders, strict=True):
        shape = each(lambda shape, order: tuple(shape[axis] for axis in order), image.shape, order)
        if order[0]:
            image.apply(Apply(methodcaller("permute", order), shape, image.dtype, free=True))
        else:
            axes = tuple(axis - 1 for axis in order[1:])
            image.view(View.stack(each(transposition, image.size, axes)), moves=False)
    return images


@lowers(mt.Transpose, mt.Transposed)
def transpose(t: Any, call: Call) -> None:
    given = getattr(t, "transform", t).indices
    for image in _permute(call, lambda count: given or range(count)[::-1]):
        if call.keys is not None:
            push(image, record(call.header(t), image.size, {"indices": given or range(image.ndim)[::-1]}))


@undoes(mt.Transposed)
def undo_transpose(t: Any, recorded: Recorded) -> None:
    image, orders = recorded.image, recorded.extra("indices")
    if any(sorted(order) != list(range(image.ndim)) or order[0] for order in orders):
        raise Decline("it moves the channels")
    axes = Each(tuple(np.argsort(order[1:]).tolist()) for order in orders)
    image.view(View.stack(each(transposition, image.size, axes)), moves=False)


@lowers(mt.AsChannelLast, mt.AsChannelLastd)
def as_channel_last(t: Any, call: Call) -> None:
    moved = getattr(t, "converter", t).channel_dim
    _permute(call, lambda count: [*(axis for axis in range(count) if axis != moved % count), moved])


@lowers(mt.ConcatItemsd)
def concat_items(t: Any, call: Call) -> None:
    parts = [item if item.arrays else call.volumes(slot, key, item) for slot, key, item in array_items(call)]
    if not parts:
        return
    like = parts[0]
    if len({(part.ndim, part.device, bool(part.metadata), bool(part.arrays)) for part in parts}) > 1:
        raise Decline("its keys differ in class, device or number of axes")
    if not -like.ndim <= t.dim < like.ndim:
        raise Decline(f"its keys have no axis {t.dim}")
    if t.dim % like.ndim or not like.channels:
        _require_one_shape(parts)
    rows = [call.voxels(part, f"it is a part of {t.name!r}", like.device) for part in parts]
    if like.arrays:  # NumPy promotes dtypes differently from torch
        dtype = torch_dtype(np.result_type(*(str(part.dtype).removeprefix("torch.") for part in parts)))
        rows = [each(methodcaller("to", dtype), own) for own in rows]
    joined = Volumes(Tensors.of(each(lambda *row: torch.cat(row, t.dim), *rows)))
    joined.metadata, joined.key = like.metadata and like.metadata.copy(), t.name
    if like.arrays:
        as_arrays(joined, call.context)
    call.put(t.name, joined)


@lowers(mt.GridSplit, mt.GridSplitd)
def grid_split(t: Any, call: Call) -> None:
    images, grid, boxes = tensor_items(call), np.array(t.grid), []
    if grid.shape != (2,) or grid.min() < 1 or any(image.ndim != 3 for image in images):
        raise Decline("it is for a grid over 2D images")
    for image in images:
        size, given = np.array(listed(image.size, call.count)), t.size if call.keys is None else t.size[image.key]
        shape = size // grid if given is None else np.broadcast_to(given, size.shape)
        if (shape > size).any() or shape.min() < 1:
            raise Decline("its patches are empty, or larger than the image")
        starts = ((size - shape) // np.maximum(grid - 1, 1))[:, None] * np.indices(t.grid).reshape(2, -1).T
        boxes.append(View.crop(starts.reshape(-1, 2), shared(Each(map(tuple, shape.repeat(grid.prod(), 0).tolist())))))
    repeat_rows(call, int(grid.prod()))
    for (_, _, image), box in zip(call.items(), boxes, strict=True):
        image.view(box, moves=False)


@cache
def _shift_of_slices(dim: int, keepdim: bool, ndim: int, order: int) -> np.ndarray:
    """How far MONAI moves an affine of `order` from one slice to the next. Its versions differ."""
    image = MetaTensor(torch.empty((2,) * ndim, device="cpu"), affine=torch.eye(order, device="cpu"))
    second: Any = mt.SplitDim(dim, keepdim)(image)[1]
    shift: np.ndarray = second.affine[:-1, -1].numpy()
    return shift


def _split_off(s: mt.SplitDim, image: Volumes, places: Any) -> Volumes:
    """Keep of each row the slice at its place."""
    dim, (*shape,) = s.dim % image.ndim, first(image.shape)
    shape[dim : dim + 1] = [1] * s.keepdim
    functions = each(
        lambda place: methodcaller(*("narrow", dim, place, 1) if s.keepdim else ("select", dim, place)), places
    )
    ndim = image.ndim
    image.apply(Apply(functions, tuple(shape), image.dtype, free=True))
    if s.update_meta and (metadata := image.metadata):
        affines = metadata.current_affines()
        shift = _shift_of_slices(s.dim, s.keepdim, ndim, affines.shape[-1])
        affines[..., -1] += affines[..., :-1] @ shift * np.reshape(places, (-1, 1))
        if dim or not s.keepdim:
            metadata.set_affines(affines, min(affines.shape[-1] - 1 if dim else metadata.rank, image.ndim - 1))
    return image


@lowers(mt.SplitDim, mt.SplitDimd)
def split_dim(t: Any, call: Call) -> None:
    s, images = getattr(t, "splitter", t), tensor_items(call)
    _require_one_shape(images)
    if not images or not all(image.ndim in (3, 4) and -image.ndim <= s.dim < image.ndim for image in images):
        raise Decline(f"its keys are no images with an axis {s.dim}")
    if any(image.metadata and image.metadata.affines.shape[-1] <= s.dim % image.ndim for image in images):
        raise Decline("an affine has fewer axes than its image")
    counts, as_list = [image.shape[s.dim] for image in images], call.keys is None or t.list_output
    names = [
        [f"{image.key}_{postfix}" for postfix in (range(count) if t.output_postfixes is None else t.output_postfixes)]
        for image, count in zip(images, counts, strict=True)
        if not as_list
    ]
    if 0 in counts or (
        not as_list and (list(map(len, names)) != counts or call.group.data.keys() & set().union(*names))
    ):
        raise Decline("it has nothing to split, or its new keys do not suit the sample")
    for image in images:
        call.voxels(image, "its slices share this work", image.device)
    if as_list:
        repeat_rows(call, min(counts))
        for _, _, image in call.items():
            _split_off(s, image, Each(list(range(min(counts))) * call.count))
    for image, own in zip(images, names, strict=False):
        for place, name in enumerate(own):
            call.put(name, _split_off(s, copy.deepcopy(image), place))
