"""Random patches of a huge image, centred where it has content."""

from __future__ import annotations

import math
import warnings
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from numbers import Integral, Real
from typing import Any

import monai.transforms as mt
import numpy as np
from monai.config import KeysCollection

from monai_gpu.backends.torch_backend.geometry import apply_view
from monai_gpu.core.rows import Each, Shape, as_shapes, each, first, shared, take
from monai_gpu.core.tensors import Tensors
from monai_gpu.core.views import View
from monai_gpu.engine.limits import check_limits
from monai_gpu.engine.materialize import materialize_column
from monai_gpu.engine.single.samples import finish_volumes, run_alone
from monai_gpu.lowering.croppad.crops import crop
from monai_gpu.tracing.arguments import fit
from monai_gpu.tracing.call import Call, fan_out
from monai_gpu.tracing.context import Context
from monai_gpu.tracing.group import Group
from monai_gpu.tracing.history import push
from monai_gpu.tracing.reading import trace
from monai_gpu.tracing.registry import lowers
from monai_gpu.tracing.valid_centres import ValidVoxels, is_read_in_place
from monai_gpu.tracing.volumes import Volumes
from monai_gpu.tracing.wrapping import wrap_rows
from monai_gpu.transforms.checks import image_of, images_of, sizes
from monai_gpu.utils.arrays import HostArray

_lender: ContextVar[Any] = ContextVar("lender", default=None)


class RandValidCrop(mt.Randomizable, mt.TraceableTransform, mt.MultiSampleTrait):
    """Cut random patches whose centre reaches a threshold, at a cost that does not depend on the image's size.

    It tests random candidates, so it builds no index and never copies the image, which may be an `np.memmap`, a tensor
    in shared memory or one on a device. All valid centres that leave room for a patch are equally likely. An image in
    which candidates keep failing is scanned instead, and one with no valid voxel is an error.

    Args:
        spatial_size: the size of a patch, in 2D or 3D. A size below 1 keeps that axis whole.
        threshold: a voxel is valid if any of its channels is at least this.
        num_samples: how many patches to return, in a list. They may overlap.
        source: the image that is held against `threshold`, such as a mask. None is the image that is cut. A call may
            be given one too.

    Example:
        >>> image = torch.zeros(1, 1000, 1000)
        >>> image[0, 300, 700] = 1
        >>> [patch.meta["crop_center"] for patch in RandValidCrop((64, 64), threshold=1, num_samples=2)(image)]
        [(300, 700), (300, 700)]
    """

    backend = mt.SpatialCrop.backend

    def __init__(
        self, spatial_size: Sequence[int] | int, threshold: float = 0.5, num_samples: int = 1, source: Any = None
    ) -> None:
        name = type(self).__name__
        if not (isinstance(threshold, Real) and math.isfinite(threshold)):
            raise ValueError(f"{name} got threshold={threshold!r}. Give a finite number.")
        if not (isinstance(num_samples, Integral) and num_samples >= 1):
            raise ValueError(f"{name} got num_samples={num_samples!r}. Give a whole number of at least 1.")
        self.spatial_size: Shape | int = sizes(self, "spatial_size", spatial_size)
        self.threshold: float = float(threshold)
        self.num_samples: int = int(num_samples)
        self.source: Any = source
        check_limits(self)

    def __call__(self, img: Any, source: Any = None) -> Any:
        finish = _views if _lender.get() is self else finish_volumes
        return run_alone(partial(RandValidCrop._lower, given=source), self, img, finish)

    def _source(self, call: Call, given: Any) -> tuple[Any, str]:
        """The column that places the patches, and how messages name it."""
        source = self.source if given is None else given
        return (call.get(None), "its input") if source is None else (trace(Each([source] * call.count)), "its source")

    def _lower(self, call: Call, given: Any = None) -> None:
        images, (column, subject) = images_of(call, self.spatial_size), self._source(call, given)
        source = column if images and column is images[0] else image_of(self, subject, column, self.spatial_size)
        name, size = type(self).__name__, source.size
        roi = shared(each(self._fit, size, images[0].size if images else size, subject))
        if not is_read_in_place(source):
            call.context.end_runs(Group(call.group.paths, source), call.group)  # the sample may have lost `source`
            call.context.settle(source, "a crop reads it, which waits for the device")
        if any(type(entry.op) is Tensors and entry.op.device.type == "meta" for entry in source.ops):
            raise ValueError(f'{name} reads {subject}, but "meta" holds no values. Leave it on the CPU.')
        starts = np.concatenate(each(self._draw_starts, source, Each(range(call.count)), size, roi, subject))
        roi = take(roi, np.arange(call.count).repeat(self.num_samples))
        box, centres = View.crop(starts, roi), Each(map(tuple, (starts + np.array(roi) // 2).tolist()))
        for image in fan_out(call, self.num_samples):
            push(image, crop(image, box, call.header(self)))
            if image.metadata:
                image.metadata.annotate("crop_center", centres)

    def _fit(self, size: Shape, image_size: Shape, subject: str) -> Shape:
        """The size of the patches of one row, whose source has `size`."""
        name, roi = type(self).__name__, fit(self.spatial_size, size)
        if image_size != size:
            raise ValueError(
                f"{name} places its patches by {subject}, of size {size}, but the image has size {image_size}. "
                "Resample them to one size first."
            )
        if any(map(int.__gt__, roi, size)):
            raise ValueError(
                f"{name} has spatial_size={roi}, but {subject} has only {size}. Pad it first, with SpatialPad(d), or "
                "take smaller patches."
            )
        return roi

    def _draw_starts(self, source: Volumes, row: int, size: Shape, roi: Shape, subject: str) -> np.ndarray:
        name, valid = type(self).__name__, ValidVoxels(source, row, self.threshold)
        halves, slack = np.array(roi) // 2, np.array(size) - roi
        fitting = View.crop(tuple(halves.tolist()), tuple((slack + 1).tolist()))
        centres = valid.draw(fitting, self.num_samples, self.R)
        if not len(centres):
            centres = valid.draw(View.whole(size), self.num_samples, self.R)
            if not len(centres):
                raise ValueError(
                    f"{name} found no voxel of {subject} that reaches threshold={self.threshold:g}. Lower the "
                    "threshold, or leave empty images out of the dataset."
                )
            warnings.warn(
                f"{name}: {subject} reaches threshold={self.threshold:g} only within half a patch of its border, so "
                "the patches hold such a voxel off their centre. Pad the image to have it centred.",
                stacklevel=1,
            )
        starts: np.ndarray = np.clip(centres - halves, 0, slack)
        return starts


def _views(_: Hashable, patches: Any, context: Context) -> list[Any]:
    """Like `finish_volumes` for what a crop made, but as views of the image."""
    windows = []
    for row in range(patches.count):
        (source, _), (box, _) = patches.row_ops(row)
        base = first(source.bases)
        windows.append(
            base.read(as_shapes(box.starts), box.shape)
            if isinstance(base, HostArray)
            else apply_view(source.tensor(0), box)
        )
    return wrap_rows(windows, patches.metadata) if patches.metadata else windows


@contextmanager
def lending_views(step: Any) -> Iterator[None]:
    """Have `step`, if it is a valid crop, return views in this thread. Only for results that are never written to.

    A worker then sends a window of shared memory as a handle, and any other with one copy.
    """
    token = _lender.set(step)
    try:
        yield
    finally:
        _lender.reset(token)


class RandValidCropd(RandValidCrop, mt.MapTransform):
    """The dictionary form of `RandValidCrop`: the same patches of all keys, which may differ in channels and dtype.

    Its other arguments are the array form's.

    Args:
        keys: the images to cut, all of one spatial size.
        source_key: the image that is held against `threshold`. Unless it is one of `keys`, the patches come without
            it, since a batch would otherwise hold all of it once for each patch.
        allow_missing_keys: skip keys that a sample lacks. It must have `source_key`.

    Example:
        >>> slide = {"image": torch.rand(3, 500, 500), "tissue": torch.rand(1, 500, 500) > 0.9}
        >>> patches = RandValidCropd("image", "tissue", (64, 64), num_samples=8)(slide)
        >>> len(patches), list(patches[0]), patches[0]["image"].shape
        (8, ['image'], torch.Size([3, 64, 64]))
    """

    def __init__(
        self,
        keys: KeysCollection,
        source_key: Hashable,
        spatial_size: Sequence[int] | int,
        threshold: float = 0.5,
        num_samples: int = 1,
        allow_missing_keys: bool = False,
    ) -> None:
        mt.MapTransform.__init__(self, keys, allow_missing_keys)
        RandValidCrop.__init__(self, spatial_size, threshold, num_samples)
        self.source_key = source_key

    def _source(self, call: Call, given: Any) -> tuple[Any, str]:
        if (key := self.source_key) not in call.group.data:
            raise KeyError(
                f"{type(self).__name__} places its patches by source_key={key!r}, but the sample has only "
                f"{list(call.group.data)}."
            )
        column = call.get(key)
        if key not in self.keys:
            del call.group.data[key]
        return column, f"key {key!r}"

    def __call__(self, data: Any) -> Any:  # type: ignore[override]
        patches = RandValidCrop.__call__(self, data)
        if _lender.get() is not self:  # a step that writes in place must reach neither the input nor other patches
            for key in patches[0].keys() - self.keys:
                copies = materialize_column(Each([data[key]] * len(patches)), Context())
                for patch, item in zip(patches, copies, strict=True):
                    patch[key] = item
        return patches


lowers(RandValidCrop, RandValidCropd)(RandValidCrop._lower)
RandValidCropD = RandValidCropDict = RandValidCropd
