"""Random patches of a huge image, centred where it has content."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from numbers import Integral, Real
from typing import Any

import monai.transforms as mt
import numpy as np
from monai.config import KeysCollection

from monai_gpu.backends.torch_backend.geometry import apply_view
from monai_gpu.batch.engine import run_alone
from monai_gpu.batch.materialize import materialize
from monai_gpu.core.ops import Shape, View
from monai_gpu.lowering.croppad.crops import crop
from monai_gpu.tracing.arguments import fit
from monai_gpu.tracing.clone import clone_chain
from monai_gpu.tracing.context import Call, Context, volumes_in
from monai_gpu.tracing.history import push
from monai_gpu.tracing.patches import fan_out
from monai_gpu.tracing.registry import lowers
from monai_gpu.tracing.valid_centres import ValidVoxels, is_read_in_place
from monai_gpu.tracing.volume import Volume
from monai_gpu.transforms.arguments import sizes
from monai_gpu.transforms.images import image_of, images_of
from monai_gpu.utils.arrays import HostArray


class _ValidCrop(mt.Randomizable, mt.TraceableTransform, mt.MultiSampleTrait):
    backend = mt.SpatialCrop.backend
    spatial_size: Shape | int
    threshold: float
    num_samples: int
    _lends = False  # set on the loader's own copy, where nothing can write to the patches

    def __init__(self, spatial_size: Sequence[int] | int, threshold: float, num_samples: int) -> None:
        name = type(self).__name__
        if not (isinstance(threshold, Real) and math.isfinite(threshold)):
            raise ValueError(f"{name} got threshold={threshold!r}. Give a finite number.")
        if not (isinstance(num_samples, Integral) and num_samples >= 1):
            raise ValueError(f"{name} got num_samples={num_samples!r}. Give a whole number of at least 1.")
        self.spatial_size = sizes(self, "spatial_size", spatial_size)
        self.threshold, self.num_samples = float(threshold), int(num_samples)

    def _run(self, lowering: Callable[..., None], sample: Any) -> Any:
        return run_alone(lowering, self, sample, _lend if self._lends else materialize)

    def _cut(self, call: Call, images: list[Volume], source: Volume, subject: str) -> None:
        """Replace the call's sample by its patches. `subject` names `source` in messages."""
        name, size = type(self).__name__, source.size
        roi = fit(self.spatial_size, size)
        if images and images[0].size != size:
            raise ValueError(
                f"{name} places its patches by {subject}, of size {size}, but the image has size {images[0].size}. "
                "Resample them to one size first."
            )
        if any(map(int.__gt__, roi, size)):
            raise ValueError(
                f"{name} has spatial_size={roi}, but {subject} has only {size}. Pad it first, with SpatialPad(d), or "
                "take smaller patches."
            )
        if not is_read_in_place(source):
            if call.context.lazy:
                call.context.merge([source, *volumes_in(call.data)])  # the sample may have lost `source`
            call.context.settle(source, "a crop reads it, which waits for the device")
        if source.stored.device.type == "meta":
            raise ValueError(f'{name} reads {subject}, but "meta" holds no values. Leave it on the CPU.')
        starts, header = self._draw_starts(source, roi, subject), call.header(self)
        boxes = [View.crop(tuple(start), roi) for start in starts.tolist()]
        centres = [tuple(centre) for centre in (starts + np.array(roi) // 2).tolist()]
        for index, patch in fan_out(call, self.num_samples):
            push(patch, crop(patch, boxes[index], header))
            if patch.metadata:
                patch.metadata.annotate(crop_center=centres[index])

    def _draw_starts(self, source: Volume, roi: Shape, subject: str) -> np.ndarray:
        name, valid = type(self).__name__, ValidVoxels(source, self.threshold)
        halves, slack = np.array(roi) // 2, np.array(source.size) - roi
        fitting = View.crop(tuple(halves.tolist()), tuple((slack + 1).tolist()))
        centres = valid.draw(fitting, self.num_samples, self.R)
        if not len(centres):
            centres = valid.draw(View.whole(source.size), self.num_samples, self.R)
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


def _lend(patch: Volume | list[Volume], context: Context) -> Any:
    """Like `materialize` for what a crop made, but as a view of the image."""
    if isinstance(patch, list):
        return [_lend(one, context) for one in patch]
    (box,), stored = patch.ops, patch.stored
    assert isinstance(box, View)
    window = stored.read(box.starts, box.shape) if isinstance(stored, HostArray) else apply_view(stored, box)
    return patch.metadata.wrap(window) if patch.metadata else window


def lending_last(steps: Sequence[Any]) -> tuple[Any, ...]:
    """`steps`, where a last one that is a valid crop returns views. Only for results that are never written to.

    A worker then sends a window of shared memory as a handle, and any other with one copy.
    """
    if not steps or type(steps[-1]) not in (RandValidCrop, RandValidCropd) or steps.count(steps[-1]) > 1:
        return tuple(steps)
    lender = clone_chain(steps[-1])
    lender._lends = True
    return (*steps[:-1], lender)


class RandValidCrop(_ValidCrop):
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

    def __init__(
        self, spatial_size: Sequence[int] | int, threshold: float = 0.5, num_samples: int = 1, source: Any = None
    ) -> None:
        super().__init__(spatial_size, threshold, num_samples)
        self.source = source

    def _lower(self, call: Call, source: Any = None) -> None:
        images = images_of(call, self.spatial_size)
        source = self.source if source is None else source
        if source is None:
            self._cut(call, images, images[0], "its input")
        else:
            self._cut(call, images, image_of(self, "its source", source, self.spatial_size), "its source")

    def __call__(self, img: Any, source: Any = None) -> Any:
        return self._run(partial(RandValidCrop._lower, source=source), img)


class RandValidCropd(_ValidCrop, mt.MapTransform):
    """The dictionary form of `RandValidCrop`: the same patches of all keys, which may differ in channels and dtype.

    Args:
        keys: the images to cut, all of one spatial size.
        source_key: the image that is held against `threshold`. Unless it is one of `keys`, the patches come without
            it, since a batch would otherwise hold all of it once for each patch.
        spatial_size: the size of a patch, in 2D or 3D. A size below 1 keeps that axis whole.
        threshold: a voxel is valid if any of its channels is at least this.
        num_samples: how many patches to return, in a list. They may overlap.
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
        _ValidCrop.__init__(self, spatial_size, threshold, num_samples)
        self.source_key = source_key

    def _lower(self, call: Call) -> None:
        images, key = images_of(call, self.spatial_size), self.source_key
        if key not in call.data:
            raise KeyError(
                f"{type(self).__name__} places its patches by source_key={key!r}, but the sample has only "
                f"{list(call.data)}."
            )
        source = call.data[key] if key in self.keys else call.data.pop(key)
        self._cut(call, images, image_of(self, f"key {key!r}", source, self.spatial_size), f"key {key!r}")

    def __call__(self, data: Any) -> Any:
        patches = self._run(RandValidCropd._lower, data)
        if not self._lends:  # a later step that writes in place must reach neither the input nor the other patches
            for patch in patches:
                patch.update(materialize({key: item for key, item in patch.items() if key not in self.keys}, Context()))
        return patches


lowers(RandValidCrop)(RandValidCrop._lower)
lowers(RandValidCropd)(RandValidCropd._lower)
RandValidCropD = RandValidCropDict = RandValidCropd
