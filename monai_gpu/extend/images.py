"""The operations that a user's lowering is written in."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import torch

from monai_gpu.core.ops import Apply, Code, Measured, Operand, Pointwise, Region, Statistic
from monai_gpu.core.rows import Each, Shape, Subset, as_shapes, each, listed
from monai_gpu.core.views import View
from monai_gpu.lowering.intensity.scaling import smooth
from monai_gpu.lowering.spatial.flips import spatial_axes
from monai_gpu.tracing.call import Call, require_even
from monai_gpu.tracing.draws import everyone
from monai_gpu.tracing.registry import Decline, NoKeys
from monai_gpu.tracing.volumes import Volumes

_STATISTICS = {name.lower(): Statistic[name] for name in ("MIN", "MAX", "RANGE", "MEAN")} | {
    "std": Statistic.SAMPLE_STD
}


def tensors_of(call: Call, others: Sequence[Hashable] = ()) -> dict[Hashable, Volumes]:
    """The transform's items, and those under `others`. Declines unless all are tensors."""
    items = call.items()
    if not items:
        raise NoKeys("the sample has none of its keys")
    found = {}
    for slot, key, column in [*items, *((0, key, call.get(key)) for key in others)]:
        if type(column) is not Volumes or column.arrays:
            raise Decline(f"{'the sample' if key is None else repr(key)} is no tensor")
        require_even(column)
        found[key] = call.volumes(slot, key, column)
    return found


class Images:
    """What a lowering is handed. Iterate over it for an `Image` of each of the transform's keys."""

    def __init__(self, call: Call) -> None:
        self._images, self._count = [], call.count
        for key, volumes in tensors_of(call).items():
            metadata = volumes.metadata
            try:
                call.image(volumes.slot, key, volumes)
            finally:  # unlike MONAI's steps, this makes no MetaTensors
                volumes.metadata, volumes.checked = metadata, False
            self._images.append(Image(key, volumes, everyone(call.count)))

    def __iter__(self) -> Iterator[Image]:
        return iter(self._images)

    def draw(self, function: Callable[[Shape], Any]) -> list[tuple[Image, Any]]:
        """Call `function(size)` for each sample in turn, with the spatial size of its first key.

        It makes the draws that the transform would, from its `R`. It returns None to skip the sample, and else a
        value or a tuple of values. The result has a pair for each key: an `Image` of the samples that were not
        skipped, and the value, or the tuple of values, each as an array with a row for those samples.
        """
        drawn = [function(size) for size in listed(self._images[0]._whole.size, self._count)]
        fired = Subset.of(np.array([one is not None for one in drawn]))
        if not (drawn := [one for one in drawn if one is not None]):
            return []
        values = tuple(map(np.array, zip(*drawn, strict=True))) if isinstance(drawn[0], tuple) else np.array(drawn)
        return [(Image(image.key, image._whole, fired), values) for image in self._images]


@dataclass(frozen=True)
class _Statistic:
    """A number that stays on the device, for the operations of one image."""

    image: Image
    operand: Measured


Value = float | np.ndarray | _Statistic


class Image:
    """One key of some samples. An operation notes what is to be done to each sample `x`, and returns the image.

    A *value* is a number, an array of shape (samples,) or (samples, channels), or a `statistic`. Arithmetic keeps a
    float dtype and makes float32 of others. As with torch's functions, the affine and the history stay as they are.

    Attributes:
        key: in the samples, or None for an array transform.
    """

    def __init__(self, key: Hashable, whole: Volumes, rows: Subset) -> None:
        self.key, self._whole, self._rows = key, whole, rows

    @property
    def sizes(self) -> np.ndarray:
        """The spatial size of each sample, of shape (samples, axes)."""
        return np.array(listed(self._whole.only(self._rows).size, len(self._rows)))

    def add(self, value: Value) -> Image:
        """`x + value`."""
        return self._compute(Code.SCALE, d=value)

    def subtract(self, value: Value) -> Image:
        """`x - value`."""
        return self._compute(Code.SCALE, a=value)

    def multiply(self, value: Value) -> Image:
        """`x * value`."""
        return self._compute(Code.SCALE, c=value)

    def divide(self, value: Value) -> Image:
        """`x / value`."""
        return self._compute(Code.SCALE, b=value)

    def power(self, value: Value) -> Image:
        """`x ** value`. Negative voxels give NaN, unless `value` is one whole number, which takes a pass of its own."""
        if not (isinstance(value, Real) and float(value).is_integer()):
            return self._compute(Code.POWER, a=value)
        part = self._part()
        part.cast(dtype := part.dtype if part.dtype.is_floating_point else torch.float32)
        part.apply(Apply(partial(torch.pow, exponent=float(value)), part.shape, dtype))
        return self

    def clamp(self, low: Value = -math.inf, high: Value = math.inf) -> Image:
        """`x.clamp(low, high)`, in the dtype of `x`."""
        return self._choose(Code.CLAMP, a=low, b=high)

    def threshold(self, value: Value) -> Image:
        """`x >= value`, in the dtype of `x`."""
        return self._choose(Code.THRESHOLD, a=value)

    def replace(self, low: Value, high: Value, value: Value) -> Image:
        """`x[(low <= x) & (x <= high)] = value`."""
        return self._choose(Code.REPLACE, a=low, b=high, c=0, d=value)

    def fill(self, start: Any, size: Any, value: Value) -> Image:
        """Set a box to `value`. Its `start` and `size` have the shape (axes,) or (samples, axes)."""
        starts, sizes = self._box(start, size)
        boxes = np.stack([starts, starts + sizes], 1)[:, None]
        return self._choose(Code.MIX, Region(boxes), d=value)

    def crop(self, start: Any, size: Any) -> Image:
        """Keep a box, which is given as for `fill`. Like a slice, it ends at the image's edge."""
        starts, sizes = self._box(start, size)
        if not sizes.all():
            raise ValueError(
                f"The crop leaves nothing of a sample of size {self.sizes[sizes.min(1).argmin()].tolist()}."
            )
        self._part().view(View.crop(starts, as_shapes(sizes)), moves=False)
        return self

    def flip(self, *axes: int) -> Image:
        """Reverse these spatial axes, of which the first is 0."""
        part = self._part()
        try:
            part.view(View.stack(each(View.flip, part.size, spatial_axes(axes, part.rank))), moves=False)
        except Decline as declined:  # it is too late to fall back
            raise ValueError(f"{declined}.") from None
        return self

    def smooth(self, sigma: float | np.ndarray) -> Image:
        """MONAI's `GaussianSmooth(sigma)`, in float32. An array has the shape (samples,) or (samples, axes)."""
        part = self._part()
        sigmas = np.broadcast_to(self._columns(sigma, part.rank, "axes"), (part.count, part.rank))
        if not (sigmas >= 0).all():
            raise ValueError(f"A sigma cannot be {sigmas.min()}. Give one of 0 or more, in voxels.")
        smooth(part, sigmas, "erf")
        return self

    def cast(self, dtype: torch.dtype) -> Image:
        """`x.to(dtype)`."""
        if not isinstance(dtype, torch.dtype) or dtype.is_complex:
            raise TypeError(f"cast takes a real dtype of torch's, such as torch.float32, not {dtype!r}.")
        self._whole.only(self._rows).cast(dtype)
        return self

    def statistic(self, name: str, channel_wise: bool = False) -> Value:
        """The "min", "max", "range", "mean" or "std" of each sample as it is now, for this image's later operations."""
        if name not in _STATISTICS:
            raise ValueError(f"There is no statistic {name!r}. Use one of {', '.join(_STATISTICS)}.")
        return _Statistic(self, Measured(self._part().measure(channel_wise), _STATISTICS[name]))

    def _part(self) -> Volumes:
        part = self._whole.only(self._rows)
        if type(part.dtype) is Each:
            raise ValueError("An earlier operation changed the dtype of only some samples. Call cast first.")
        return part

    def _compute(self, code: Code, region: Region | None = None, **values: Value) -> Image:
        operands: dict[str, Any] = {name: self._operand(value) for name, value in values.items()}
        self._part().compute(Pointwise(code, region=region, **operands))
        return self

    def _choose(self, code: Code, region: Region | None = None, **values: Value) -> Image:
        dtype = self._part().make_exact()
        return self._compute(code, region, **values).cast(dtype)

    def _operand(self, value: Value) -> Operand:
        if not isinstance(value, _Statistic):
            return (
                float(value) if isinstance(value, Real) else self._columns(value, self._whole.channels[0], "channels")
            )
        if value.image is not self:
            raise ValueError("A statistic serves only the image that it was taken of. Use extend.on_batch instead.")
        return value.operand

    def _columns(self, value: Any, width: int, name: str) -> np.ndarray:
        """`value` with a row for each sample, which has one number or `width`."""
        array, count = np.array(value, float), len(self._rows)
        if array.shape not in [(), (count,), *((rows, own) for rows in (1, count) for own in (1, width))]:
            raise ValueError(
                f"A value for {count} samples with {width} {name} must have the shape ({count},), ({count}, {width}) "
                f"or (1, {width}), not {array.shape}."
            )
        array = array if array.ndim == 2 else array.reshape(-1, 1)
        return array if len(array) == count else array.repeat(count, 0)

    def _box(self, start: Any, size: Any) -> tuple[np.ndarray, np.ndarray]:
        whole, start, size = self.sizes, np.asarray(start), np.asarray(size)
        for one in (start, size):
            if one.dtype.kind not in "iu" or one.shape not in (whole.shape, whole.shape[1:]) or one.min() < 0:
                raise ValueError(
                    f"A box's start and size are whole numbers from 0, of shape {whole.shape[1:]} or {whole.shape}, "
                    f"not {one.tolist()!r:.80}."
                )
        starts = np.minimum(start.astype(np.int64), whole)
        return starts, np.minimum(size.astype(np.int64), whole - starts)
