"""The patches of a grid as one tensor for each sample. Only those that are kept travel to the device."""

from __future__ import annotations

import math
from types import SimpleNamespace
from typing import Any

import monai.transforms as mt
import numpy as np
import torch
from monai.data import MetaTensor
from monai.utils import PatchKeys, ensure_tuple_rep

from monai_gpu.backends.torch_backend.geometry import movable, restored
from monai_gpu.core.rows import Each, Shape, distinct, each, listed
from monai_gpu.lowering.croppad.pads import add_padding, check_padding, prepare_padding
from monai_gpu.tracing.arguments import values_of
from monai_gpu.tracing.call import Call, require_even
from monai_gpu.tracing.registry import Decline, foresees, lowers
from monai_gpu.tracing.volumes import Volumes
from monai_gpu.tracing.wrapping import wrap_rows
from monai_gpu.utils import transfer


def _patch_and_steps(p: mt.GridPatch, size: Shape) -> tuple[Shape, Shape]:
    patch, overlaps = tuple(map(min, p.patch_size, size)), ensure_tuple_rep(p.overlap, 1 + len(size))[1:]
    return patch, tuple(round(side * (1.0 - overlap)) for side, overlap in zip(patch, overlaps, strict=True))


def _padding(p: mt.GridPatch, size: Shape, image: Volumes) -> Any:
    widths = tuple((0, side if p.pad_mode else 0) for side in _patch_and_steps(p, size)[0])
    return prepare_padding(widths, size, image, p.pad_mode, p.pad_kwargs)


def _reads_voxels(p: mt.GridPatch) -> bool:
    return p.threshold is not None or bool(p.num_patches and p.sort_fn in ("min", "max"))


def _grid(p: mt.GridPatch, image: torch.Tensor, size: Shape) -> tuple[torch.Tensor, np.ndarray]:
    """A view with the axes of the grid and then those of a patch, and where each patch starts."""
    starts = []
    for axis, (whole, offset, side, step) in enumerate(zip(size, p.offset, *_patch_and_steps(p, size), strict=True), 1):
        starts.append(range(offset, whole if p.pad_mode else whole - side + 1, step))
        if not starts[-1]:
            raise ValueError(
                f"No patch of {p.patch_size} fits an image of size {size} from the offset {p.offset} on. Use a "
                "smaller offset, or give a pad_mode."
            )
        image = image.narrow(axis, offset, starts[-1][-1] - offset + side).unfold(axis, side, step)
    return image.movedim(0, len(size)), np.stack(np.meshgrid(*starts, indexing="ij"), -1).reshape(-1, len(size))


def _cut(p: mt.GridPatch, image: torch.Tensor, size: Shape) -> tuple[torch.Tensor, np.ndarray]:
    """The patches that `p` keeps, and their locations. Its own methods choose them, from a sum for each."""
    grid, locations = _grid(p, image, size)
    counts, chosen = grid.shape[: len(size)], np.arange(len(locations))
    sums: Any = np.zeros((len(chosen), 1))
    if _reads_voxels(p):
        sums = grid.reshape(math.prod(counts), -1).contiguous().sum(1, keepdim=True).cpu()
    if p.threshold is not None:
        sums, chosen = p.filter_threshold(sums, chosen)
    if p.num_patches:
        _, chosen = p.filter_count(sums, chosen)
    if np.array_equal(chosen, np.arange(len(locations))):
        return grid.flatten(0, len(size) - 1), locations
    places = transfer.upload_array(np.stack(np.unravel_index(chosen, counts)), grid.device)
    return restored(movable(grid)[tuple(places)], grid), locations[chosen]


def _patches(p: mt.GridPatch, image: torch.Tensor, size: Shape, device: torch.device) -> MetaTensor:
    patches, locations = _cut(p, image.as_subclass(torch.Tensor), size)
    (patches,) = transfer.upload([patches], device)
    if p.threshold is None and (missing := (p.num_patches or 0) - len(patches)) > 0:
        blank = patches.new_full((missing, *patches.shape[1:]), p.pad_kwargs.get("constant_values", 0))
        patches, locations = torch.cat([patches, blank]), np.pad(locations, ((0, missing), (0, 0)))
    meta = (vars(image)["_meta"] if isinstance(image, MetaTensor) else MetaTensor.get_default_meta()) | {
        PatchKeys.LOCATION: locations.T,
        PatchKeys.COUNT: len(locations),
        "spatial_shape": np.tile(p.patch_size, (len(locations), 1)).T,
        "offset": p.offset,
    }
    result = MetaTensor(patches, meta=meta)
    result.is_batch = True
    return result


def _check(p: mt.GridPatch, item: Any) -> None:
    if type(item) is not Volumes or not item.channels or item.rank > 3 or (item.arrays and _reads_voxels(p)):
        raise Decline("an item is no 2D or 3D image, or is sorted as a NumPy array")
    require_even(item)
    offsets = [getattr(p, "min_offset", None) or 0] if isinstance(p, mt.RandGridPatch) else p.offset
    if not all(isinstance(side, int | np.integer) and side > 0 for side in p.patch_size) or np.min(offsets) < 0:
        raise Decline("a side of its patches is no positive whole number, or an offset is negative")
    if len(p.patch_size) != item.rank or len(p.offset) != item.rank:
        raise Decline("its patch_size or offset has not a number for each axis")
    if any(min(_patch_and_steps(p, size)[1]) < 1 for size in distinct(item.size)):
        raise Decline("its patches overlap wholly")


@lowers(mt.GridPatch, mt.GridPatchd, mt.RandGridPatch, mt.RandGridPatchd)
@foresees(lambda t: check_padding(values_of(t, "pad_mode"), values_of(t, "pad_kwargs")[0]))
def grid_patch(t: Any, call: Call) -> None:
    p, items = getattr(t, "patcher", t), call.items()
    for _, _, item in items:
        _check(p, item)
    columns, paddings = [], [each(_padding, p, item.size, item) for _, _, item in items]
    for (slot, key, item), padding in zip(items, paddings, strict=True):
        image, sizes, metadata = call.volumes(slot, key, item), listed(item.size, call.count), item.metadata
        image.metadata = None  # the padding leaves the affine alone
        add_padding(image, padding, p.pad_mode, None)
        rows = call.voxels(image, "its patches share this work")
        rows = Each(wrap_rows(rows, metadata)) if metadata else rows
        columns.append(Each(zip(rows, sizes, [image.device] * call.count, strict=True)))

    def cut(*images: tuple[torch.Tensor, Shape, torch.device]) -> list[MetaTensor]:
        if isinstance(p, mt.RandGridPatch):
            p.randomize(SimpleNamespace(shape=(1, *images[0][1])))
        return [_patches(p, *image) for image in images]

    results = each(cut, *columns) if columns else []
    for place, (_, key, _) in enumerate(items):
        call.put(key, Each(row[place] for row in results))
