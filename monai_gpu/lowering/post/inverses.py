"""The inverses of crops, pads, flips, turns and resizes, and of the steps that move no voxel."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import monai.transforms as mt
import numpy as np
import torch
from monai.data import MetaTensor
from monai.data.utils import no_collation
from monai.utils import TraceKeys

from monai_gpu.core.ops import Code, Pointwise
from monai_gpu.core.rows import Each, Shape, as_shapes, each, listed, shared
from monai_gpu.core.views import View
from monai_gpu.lowering.croppad.pads import add_padding, padding
from monai_gpu.lowering.post.predictions import is_neutral
from monai_gpu.lowering.post.records import Recorded, if_fired
from monai_gpu.lowering.spatial.flips import flip, spatial_axes
from monai_gpu.lowering.spatial.resizes import scale, scaling
from monai_gpu.tracing.arguments import resize_mode, working_dtype
from monai_gpu.tracing.history import RESTORED
from monai_gpu.tracing.registry import Decline, undoes
from monai_gpu.tracing.volumes import Volumes


@undoes(mt.Crop)
def _crop(t: Any, recorded: Recorded) -> None:
    def prepare(size: Shape, cropped: list[int]) -> Any:
        margins = [max(margin, 0) for margin in cropped]
        widths = tuple(zip(margins[::2], margins[1::2], strict=True))
        if len(widths) != len(size) or set(map(type, margins)) != {int}:
            raise Decline("its record is of an image with other axes")
        return widths, padding(size, widths, "constant") if any(margins) else None

    add_padding(recorded.image, each(prepare, recorded.image.size, recorded.extra("cropped")), "constant", None)


@undoes(mt.Pad)
def _pad(t: Any, recorded: Recorded) -> None:
    image, widths = recorded.image, np.array(recorded.extra("padded"))
    if widths.shape[1:] != (image.ndim, 2) or widths[:, 0].any() or widths.min() < 0:
        raise Decline("its record is of an image with other axes")
    if (shape := image.size - widths[:, 1:].sum(2)).min() < 1:
        raise Decline("it would leave no voxel")
    image.view(View.crop(widths[:, 1:, 0], as_shapes(shape)))


@undoes(mt.CropForeground)
def _crop_foreground(t: Any, recorded: Recorded) -> None:
    _pad(t, recorded.inner("pad_info", t.padder))
    _crop(t, recorded)


@undoes(mt.ResizeWithPadOrCrop)
def _refit(t: Any, recorded: Recorded) -> None:
    _pad(t, recorded.inner("pad_info", t and t.padder))
    _crop(t, recorded.inner("crop_info", t and t.cropper))


@undoes(mt.Flip)
def _flip(t: Any, recorded: Recorded) -> None:
    flip(recorded.image, spatial_axes(t.spatial_axis, recorded.whole.rank))


@undoes(mt.RandFlipd)
@if_fired
def _rand_flip_d(t: Any, recorded: Recorded) -> None:
    _flip(t.flipper, recorded)


@undoes(mt.RandAxisFlip)
@if_fired
def _rand_axis_flip(t: Any, recorded: Recorded) -> None:
    flip(recorded.image, each(spatial_axes, recorded.extra("axes"), recorded.whole.rank))


@undoes(mt.Rotate90)
def _rotate90(t: Any, recorded: Recorded) -> None:
    image = recorded.image
    planes, size = each(spatial_axes, recorded.extra("axes"), image.rank), image.size
    turns = Each(-int(k) % 4 for k in recorded.extra("k"))
    image.view(View.stack(each(View.rot90, size, turns, planes)), moves=False)
    image.move(np.array(each(_turn_matrix, size, turns, planes)))


@lru_cache(1024)
def _turn_matrix(size: Shape, k: int, plane: tuple[int, int]) -> np.ndarray:
    """MONAI's, with its rounding errors. They settle the ties of a new grid that is worked out from the affine."""
    image = MetaTensor(torch.empty((), device="cpu").expand(1, *size), torch.eye(len(size) + 1, device="cpu"))
    turned: Any = mt.Rotate90(k, plane)(image, lazy=True)
    return turned.peek_pending_affine().numpy()


def _resize_back(recorded: Recorded) -> None:
    for part, mode, aligned, dtype in recorded.by("mode", "align_corners", "dtype"):
        image, shape, corners = part.image, shared(part.sizes()), None if aligned == TraceKeys.NONE else aligned
        working_dtype(getattr(torch, dtype), image.dtype)
        scale(image, each(scaling, image.size, shape, shape, resize_mode(mode, corners, image.rank), bool(corners)))
    recorded.image.cast(torch.float32)


@undoes(mt.Resize)
def _resize(t: Any, recorded: Recorded) -> None:
    if any(recorded.extra("new_dim")):
        raise Decline("it added axes")
    _resize_back(recorded)


@undoes(mt.Zoom)
def _zoom(t: Any, recorded: Recorded) -> None:
    for refitted in recorded.where(recorded.extra("do_padcrop")):
        _refit(None, refitted.inner("padcrop"))
    _resize_back(recorded)


@undoes(mt.Transposed)
def _transpose(t: Any, recorded: Recorded) -> None:
    image = recorded.image

    def turn(size: Shape, indices: Any) -> View:
        if sorted(indices) != list(range(image.ndim)) or indices[0]:
            raise Decline("it moves the channels")
        axes = tuple(np.argsort(indices[1:]).tolist())
        return View.of(tuple(size[axis] for axis in axes), axes, (0,) * len(axes), (1,) * len(axes))

    image.view(View.stack(each(turn, image.size, recorded.extra("indices"))), moves=False)  # as in MONAI


@undoes(mt.ToTensord)
def _to_tensor(t: Any, recorded: Recorded) -> None:
    """Leaves plain tensors on the host, which the caller makes NumPy arrays of unless it wants tensors again.

    An image with more to undo stays a MetaTensor, as an array would lose that history.
    """
    if any(RESTORED in record for record in recorded.records):
        return
    if torch.bfloat16 in listed(recorded.whole.dtype, 1):
        raise Decline("NumPy has no bfloat16")
    recorded.whole.metadata = None
    recorded.whole.to(torch.device("cpu"))


@undoes(mt.Lambda)
def _lambda(t: Any, recorded: Recorded) -> None:
    if t.inv_func is not no_collation:
        raise Decline("its inv_func may do anything")


def _operands(recorded: list[Any], count: int, image: Volumes) -> list[float]:
    """The first `count` numbers of a normalisation's record, or its one array with a number for each channel."""
    if len(recorded) == 1 and getattr(recorded[0], "shape", ()) == (*image.channels, *[1] * image.rank):
        return [float(one) for one in recorded[0]]
    if len(recorded) < count or any(np.prod(np.shape(one)) != 1 for one in recorded):
        raise Decline("its record has other numbers than one for each channel")
    return [float(recorded[channel]) for channel in range(count)]


@undoes(mt.NormalizeIntensity)
def _normalize_intensity(t: Any, recorded: Recorded) -> None:
    for changed in recorded.where(not is_neutral(record) for record in recorded.records):
        _scale_back(changed)


def _scale_back(recorded: Recorded) -> None:
    for part, channel_wise, nonzero in recorded.by("channel_wise", "nonzero"):
        image = part.image
        if image.dtype not in (torch.float32, torch.float64):
            raise Decline(f"MONAI would compute in {image.dtype}")
        if nonzero and any(len(voxels) for row in part.extra("zeroed_idx") for voxels in row):
            raise Decline("it lists voxels that became 0")
        count = image.channels[0] if channel_wise else 1
        sub, div = (np.array([_operands(row, count, image) for row in part.extra(one)]) for one in ("sub", "div"))
        image.compute(Pointwise(Code.SCALE_NONZERO if nonzero else Code.SCALE, c=div, d=sub))


undoes(mt.RandFlip)(if_fired(_flip, nested=True))
undoes(mt.RandAxisFlipd)(if_fired(_rand_axis_flip, nested=True))
undoes(mt.RandRotate90, mt.RandRotate90d)(if_fired(_rotate90))
undoes(mt.RandZoom)(if_fired(_zoom))
undoes(mt.RandZoomd)(if_fired(if_fired(_zoom), nested=True))
