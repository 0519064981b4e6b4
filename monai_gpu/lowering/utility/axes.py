"""Transforms that add, repeat, move, split or join axes."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Iterable
from functools import cache, partial
from operator import methodcaller
from typing import Any

import monai.transforms as mt
import numpy as np
import torch
from monai.data import MetaTensor
from monai.data.utils import is_no_channel

from monai_gpu.core.ops import Apply, Cast, Pointwise
from monai_gpu.core.rows import Each, Entry, Shape, as_shapes, distinct, each, first, listed, rows_of, shared
from monai_gpu.core.tensors import Tensors, split_shape
from monai_gpu.core.views import View
from monai_gpu.lowering.inverses import Recorded
from monai_gpu.lowering.spatial.flips import transposition
from monai_gpu.lowering.utility.items import array_items, even, on_copies, tensor_items
from monai_gpu.tracing.call import Call, repeat_rows, require_even
from monai_gpu.tracing.context import as_arrays
from monai_gpu.tracing.history import push, record
from monai_gpu.tracing.metadata import Metadata, State, meta_of
from monai_gpu.tracing.registry import Decline, declines, lowers, undoes
from monai_gpu.tracing.volumes import Volumes
from monai_gpu.utils.arrays import HostArray, torch_dtype

_NAME = "original_channel_dim"


def _of_even_channels(shape: Any) -> Any:
    """The `shape` of each row's result. The group is split if a spatial axis becomes channels that differ."""
    even(each(lambda one: split_shape(one)[0], shape))
    return shared(shape)


def shape_with(volumes: Volumes, axis: int, *length: int) -> Any:
    """The shape of `volumes` with another `length` of an axis, or without that axis."""
    return _of_even_channels(each(lambda shape: (*shape[:axis], *length, *shape[axis + 1 :]), volumes.shape))


@lowers(mt.EnsureChannelFirst, mt.EnsureChannelFirstd)
def ensure_channel_first(t: Any, call: Call) -> None:
    given, cases = getattr(t, "adjuster", t).input_channel_dim, []
    given = float("nan") if given == "no_channel" else given
    for slot, key, item in call.items():
        if type(item) is not Volumes or (given is None and not item.metadata):
            raise Decline("an item has no metadata that names its channels")
        axis = even(each(_axis, given, item.metadata.states if item.metadata else {}, item.ndim))
        require_even(item)
        cases.append((slot, key, item, axis, _of_even_channels(each(_moved_shape, item.shape, axis))))
    for slot, key, item, axis, shape in cases:
        volumes = call.volumes(slot, key, item)
        metadata = volumes.metadata or Metadata.blank(call.count, volumes.ndim - 1)
        if given is not None:
            _note_axis(call, metadata, given)
        if axis != 0:
            move_axis(volumes, axis, shape)
        if axis is None:
            affines = metadata.apply_moves()
            metadata.set_affines(affines, max(1, min(affines.shape[-1], volumes.ndim) - 1))
        volumes.metadata = metadata if call.context.follows else None


def _axis(given: Any, state: State, ndim: int) -> int | None:
    axis = meta_of(state).get(_NAME) if given is None else given
    if axis is not None and is_no_channel(axis):
        return None
    if axis is None or not -ndim <= int(axis) < ndim:
        raise Decline("the axis of its channels is unknown")
    return int(axis) % ndim


def _moved_shape(shape: Shape, axis: int | None) -> Shape:
    return (1, *shape) if axis is None else (shape[axis], *shape[:axis], *shape[axis + 1 :])


def _note_axis(call: Call, metadata: Metadata, axis: Any) -> None:
    """MONAI writes to the image's `meta`, which `LoadImaged` may have put into the sample as well."""
    metas = listed(each(meta_of, metadata.states), call.count)
    for key, column in call.group.data.items() if call.keys else ():
        if type(column) is Each and column[0] is metas[0]:
            call.put(key, Each({**meta, _NAME: axis} for meta in column))
    metadata.edit(lambda state: {**state, "_meta": {**meta_of(state), _NAME: axis}})


def _moved(array: Any, axis: int | None) -> Any:
    if type(array) is HostArray:
        return HostArray(array.array[None] if axis is None else np.moveaxis(array.array, axis, 0))
    return array[None] if axis is None else torch.movedim(array, axis, 0)


def move_axis(volumes: Volumes, axis: int | None, shape: Any) -> None:
    """Put `axis` first, or for None a new one, which gives `shape`."""
    if not all(type(entry.op) is Tensors or _ignores_axes(entry.op) for entry in volumes.ops):
        volumes.apply(Apply(partial(_moved, axis=axis), shape, volumes.dtype, free=True))
        return
    # The source itself is rearranged, so that a file's voxels are still read only once.
    volumes.ops = [_moved_entry(entry, axis, volumes.count) for entry in volumes.ops]
    volumes.channels, size = split_shape(first(shape))
    volumes.rank, volumes.size = len(size), shared(each(lambda one: split_shape(one)[1], shape))
    volumes.origins = None


def _moved_entry(entry: Entry, axis: int | None, count: int) -> Entry:
    """An unchanged op gets a new entry too, as joining groups sorts entries by age, and it must follow its source."""
    if type(entry.op) is not Tensors:
        return Entry(entry.op, entry.mask, entry.places, entry.steps)
    source = entry.at(rows_of(entry.mask))  # the rows of other groups may get other channels
    bases = enumerate(listed(source.bases, len(source)))
    moved = [_moved(base if type(base) is HostArray else source.tensor(row), axis) for row, base in bases]
    return Entry.on(Tensors.of(moved), entry.mask, count, entry.steps)


def _ignores_axes(op: Any) -> bool:
    if type(op) is Pointwise:
        return all(type(operand) is float for operand in op[1:5]) and not op.follows_places
    return type(op) is Cast


def _require_one_shape(columns: list[Volumes]) -> None:
    """For steps that make channels or patches of a spatial axis."""
    for volumes in columns:
        require_even(volumes)
        even(volumes.size)


@lowers(mt.RepeatChannel, mt.RepeatChanneld)
def repeat_channel(t: Any, call: Call) -> None:
    repeats = getattr(t, "repeater", t).repeats
    for image in call.images():
        shape = shape_with(image, 0, image.channels[0] * repeats)
        image.apply(Apply(partial(_repeat, repeats), shape, image.dtype, free=image.channels == (1,)))


def _repeat(repeats: int, image: torch.Tensor) -> torch.Tensor:
    return image[:, None].expand(-1, repeats, *image.shape[1:]).flatten(0, 1)


@lowers(mt.RemoveRepeatedChannel, mt.RemoveRepeatedChanneld)
def remove_repeated_channel(t: Any, call: Call) -> None:
    repeats, images = getattr(t, "repeater", t).repeats, call.images()
    if any(image.channels[0] < 2 for image in images):
        raise Decline("an image has only one channel")
    for image in images:
        shape = shape_with(image, 0, -(-image.channels[0] // repeats))
        image.apply(Apply(methodcaller("__getitem__", slice(None, None, repeats)), shape, image.dtype, free=True))


def _permute(image: Volumes, given: Iterable[int]) -> None:
    order = [axis + image.ndim * (axis < 0) for axis in given]
    if sorted(order) != list(range(image.ndim)):
        raise Decline("its axes do not suit the image")
    if order[0]:
        _require_one_shape([image])
        shape = tuple(image.shape[axis] for axis in order)
        image.apply(Apply(methodcaller("permute", order), shape, image.dtype, free=True))
    else:
        image.view(View.stack(each(transposition, image.size, tuple(axis - 1 for axis in order[1:]))), moves=False)


@lowers(mt.Transpose, mt.Transposed)
def transpose(t: Any, call: Call) -> None:
    for image in on_copies(call, call.images()):
        _permute(image, order := getattr(t, "transform", t).indices or range(image.ndim)[::-1])
        if call.keys is not None:
            push(image, record(call.header(t), image.size, {"indices": order}))


@undoes(mt.Transposed)
def undo_transpose(t: Any, recorded: Recorded) -> None:
    orders = set(map(tuple, recorded.extra("indices")))
    if len(orders) > 1 or sorted(order := orders.pop()) != list(range(recorded.whole.ndim)) or order[0]:
        raise Decline("it moves the channels")
    _permute(recorded.image, np.argsort(order).tolist())


@lowers(mt.AsChannelLast, mt.AsChannelLastd)
def as_channel_last(t: Any, call: Call) -> None:
    moved = getattr(t, "converter", t).channel_dim
    for image in on_copies(call, call.images()):
        _permute(image, [*(axis for axis in range(image.ndim) if axis != moved % image.ndim), moved])


@lowers(mt.SqueezeDim, mt.SqueezeDimd)
@declines("it has no dim", lambda s: s.dim is None, of="converter")
def squeeze_dim(t: Any, call: Call) -> None:
    converter = getattr(t, "converter", t)
    for volumes in on_copies(call, [call.tensors(*item, call.context.follows) for item in array_items(call)]):
        ndim, dim = volumes.ndim, converter.dim % max(volumes.ndim, 1)
        if not -ndim <= converter.dim < ndim or any(shape[dim] != 1 for shape in distinct(volumes.shape)):
            raise Decline(f"axis {converter.dim} is not of size 1")
        volumes.apply(Apply(partial(torch.squeeze, dim=dim), shape_with(volumes, dim), volumes.dtype))
        if volumes.metadata:
            before = affines = volumes.metadata.current_affines()
            if (squeezes := converter.update_meta and dim > 0) and affines.shape[1] > dim:
                affines = np.delete(np.delete(affines, dim - 1, 1), dim - 1, 2)
            for affine in before[np.linalg.det(affines) == 0] if squeezes else ():
                warnings.warn(f"After SqueezeDim, img.affine is ill-posed: \n{torch.from_numpy(affine)}.", stacklevel=1)
            volumes.metadata.set_affines(affines, max(1, min(affines.shape[1], volumes.ndim) - 1) if squeezes else None)


def join_keys(call: Call, parts: list[Volumes], name: Any, function: Callable[..., torch.Tensor]) -> Volumes:
    """Put under `name` what `function` makes of each row's `parts`, with the metadata of the first."""
    columns = [call.voxels(part, f"it is a part of {name!r}", parts[0].device) for part in parts]
    joined = Volumes(Tensors.of(each(function, Each(zip(*columns, strict=True)))))
    joined.metadata = parts[0].metadata and parts[0].metadata.copy()
    call.put(name, call.volumes(0, name, joined))
    return joined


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
    if like.arrays:  # NumPy promotes dtypes differently from torch
        dtype = torch_dtype(np.result_type(*(str(part.dtype).removeprefix("torch.") for part in parts)))
        joined = join_keys(call, parts, t.name, lambda row: torch.cat([one.to(dtype) for one in row], t.dim))
        as_arrays(joined, call.context)
    else:
        join_keys(call, parts, t.name, partial(torch.cat, dim=t.dim))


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
        boxes.append(View.crop(starts.reshape(-1, 2), as_shapes(shape.repeat(grid.prod(), 0))))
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
    dim, ndim = s.dim % image.ndim, image.ndim
    functions = each(methodcaller, "narrow", dim, places, 1) if s.keepdim else each(methodcaller, "select", dim, places)
    image.apply(Apply(functions, shape_with(image, dim, *[1] * s.keepdim), image.dtype, free=True))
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
    names_suit = as_list or (list(map(len, names)) == counts and call.group.data.keys().isdisjoint(set().union(*names)))
    if 0 in counts or not names_suit:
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
