"""Random erasing in 2D and 3D."""

from __future__ import annotations

import math
import operator
from collections.abc import Hashable, Mapping, Sequence
from numbers import Real
from typing import Any

import monai.transforms as mt
import numpy as np
from monai.config import KeysCollection
from monai.utils import ensure_tuple

from monai_gpu.core.ops import Code, Pointwise, Region
from monai_gpu.core.rows import Each, Shape, Subset, each, listed
from monai_gpu.engine.single.samples import run_alone
from monai_gpu.tracing import draws
from monai_gpu.tracing.call import Call
from monai_gpu.tracing.registry import lowers
from monai_gpu.tracing.volumes import Volumes, only
from monai_gpu.transforms.checks import images_of, probability
from monai_gpu.utils.arrays import value_range

Fill = Sequence[float] | float | str
Box = tuple[Shape, Shape]
_ATTEMPTS = 10


class RandErase(mt.RandomizableTransform):
    """Random erasing (Zhong et al., 2020), as torchvision's `RandomErasing` but also in 3D: fill one random box.

    Each sample gets a box of its own, and keeps its dtype. Where torchvision gives up after ten boxes that do not fit,
    the last one is squeezed into the image, so that thin volumes are erased too.

    Args:
        prob: the chance of erasing.
        scale: the least and the greatest share of the voxels that the box covers.
        ratio: the least and the greatest length of one side over that of a later side, in voxels.
        value: a number, one for each channel, or "random" for standard normal noise.

    Example:
        >>> RandErase(prob=1.0, scale=(0.25, 0.25), ratio=(1, 1))(torch.ones(1, 8, 8)).count_nonzero().item()
        48
    """

    backend = mt.RandFlip.backend

    def __init__(
        self,
        prob: float = 0.5,
        scale: tuple[float, float] = (0.02, 0.33),
        ratio: tuple[float, float] = (0.3, 3.3),
        value: Fill = 0.0,
    ) -> None:
        mt.RandomizableTransform.__init__(self, probability(self, "prob", prob))
        if not (_is_range(scale) and scale[0] >= 0 and scale[1] <= 1):
            raise ValueError(f"{type(self).__name__} got scale={scale!r}. Give a rising pair of shares from 0 to 1.")
        if not (_is_range(ratio) and ratio[0] > 0):
            raise ValueError(f"{type(self).__name__} got ratio={ratio!r}. Give a rising pair of positive numbers.")
        self.scale, self.ratio = scale, ratio
        self._fills = [self._fill(value)]

    def _fill(self, value: Any) -> list[float] | None:
        """The fill for all channels or for each, or None for noise."""
        if isinstance(value, str) and value == "random":
            return None
        numbers = ensure_tuple(value.tolist() if hasattr(value, "tolist") else value)
        if not (numbers and all(isinstance(one, Real) for one in numbers)):
            raise ValueError(
                f'{type(self).__name__} got value={value!r}. Give a number, one for each channel, or "random".'
            )
        return [float(one) for one in numbers]

    def _draw_box(self, size: Shape) -> Box | None:
        (least, most), lengths = self.scale, [length for length in size if length > 1]
        for _ in range(_ATTEMPTS):
            share, first, second, *places = self.R.random_sample(3 + len(size)).tolist()
            voxels = math.prod(size) * (least + share * (most - least))
            exact = _scaled(self._proportions(first, second, len(lengths)), voxels)
            sides = list(map(round, exact))
            if all(map(operator.lt, sides, lengths)):
                break
        else:
            sides = _squeezed(exact, lengths, voxels)
        if len(sides) < len(size):
            sides = [sides.pop(0) if length > 1 else 1 for length in size]
        lows = tuple([int(place * (n - side + 1)) for place, n, side in zip(places, size, sides, strict=True)])
        return (lows, tuple(map(operator.add, lows, sides))) if all(sides) else None

    def _proportions(self, first: float, second: float, rank: int) -> list[float]:
        """Sides of which each pair keeps to `ratio`, from two uniform numbers."""
        low, high = map(math.log, self.ratio)
        outer = low + first * (high - low)
        if rank < 3:
            return [math.exp(outer), 1.0][:rank]
        least, most = max(low, outer - high), min(high, outer - low)
        return [math.exp(outer), math.exp(least + second * (most - least) if least < most else outer / 2), 1.0]

    def _lower(self, call: Call) -> None:
        images = images_of(call)
        for image in images:
            self._check_fill(image, self._fills[image.slot])
        noisy = [image for image in images if self._fills[image.slot] is None]

        def draw(size: Shape) -> tuple[Box, list[int]] | None:
            box = self._draw_box(size) if draws.open_gate(self) and images else None
            return box and (box, [draws.seed(self.R) for _ in noisy])

        drawn = each(draw, Each(listed(images[0].size if images else (), call.count)))
        if not (erased := Subset.of(np.array([row is not None for row in drawn]))):
            return
        boxes, seeds = zip(*filter(None, drawn), strict=True)
        region, seeds_of_keys = Region(np.array(boxes)[:, None]), zip(*seeds, strict=True)
        for image in only(images, erased):
            dtype, fill = image.make_exact(), self._fills[image.slot]
            values = fill or [0.0]
            ops = [Pointwise(Code.MIX, d=values if len(values) > 1 else values[0], region=region)]
            if fill is None:
                ops.append(Pointwise(Code.NOISE, stream=draws.stream(next(seeds_of_keys), image.shape), region=region))
            image.compute(*ops)
            image.cast(dtype)

    def _check_fill(self, image: Volumes, fill: list[float] | None) -> None:
        name, subject = type(self).__name__, "the image" if image.key is None else f"key {image.key!r}"
        if fill and len(fill) not in (1, image.channels[0]):
            raise ValueError(
                f"{name} has {len(fill)} fill values, but {subject} has {image.channels[0]} channels. Give one "
                "value, or one for each channel. For a value for each key, give a dictionary."
            )
        if image.dtype.is_floating_point:
            return
        low, high = value_range(image.dtype)
        if fill is None or not all(value.is_integer() and low <= value <= high for value in fill):
            raise ValueError(
                f"{name} cannot fill {subject}, of {image.dtype}, with {fill or 'normal noise'}. Give whole numbers "
                f"from {low} to {high}, or make the image float32 first."
            )

    def __call__(self, data: Any) -> Any:
        return run_alone(RandErase._lower, self, data)


class RandErased(RandErase, mt.MapTransform):
    """The dictionary form of `RandErase`: one box for all keys. Its other arguments are the array form's.

    Args:
        keys: the images, all of one spatial size.
        value: a number, one for each channel, or "random". Or a dictionary with one of those for each key.
        allow_missing_keys: skip keys that a sample lacks.

    Example:
        >>> erase = RandErased(["image", "label"], prob=1.0, value={"image": "random", "label": 255})
        >>> erase({"image": torch.rand(1, 9, 9), "label": torch.zeros(1, 9, 9)})["label"].max().item()
        255.0
    """

    def __init__(
        self,
        keys: KeysCollection,
        prob: float = 0.5,
        scale: tuple[float, float] = (0.02, 0.33),
        ratio: tuple[float, float] = (0.3, 3.3),
        value: Mapping[Hashable, Fill] | Fill = 0.0,
        allow_missing_keys: bool = False,
    ) -> None:
        mt.MapTransform.__init__(self, keys, allow_missing_keys)
        RandErase.__init__(self, prob, scale, ratio)
        if isinstance(value, Mapping) and set(value) != set(self.keys):
            raise ValueError(
                f"{type(self).__name__} got values for {list(value)}. Give one for each of the keys {list(self.keys)}."
            )
        self._fills = [self._fill(value[key] if isinstance(value, Mapping) else value) for key in self.keys]


def _is_range(pair: Any) -> bool:
    ends = ensure_tuple(pair)
    return len(ends) == 2 and all(isinstance(end, Real) and math.isfinite(end) for end in ends) and ends[0] <= ends[1]


def _scaled(sides: list[float], voxels: float) -> list[float]:
    """Sides in the same proportions, whose product is `voxels`."""
    product = math.prod(sides)
    return [side * (voxels / product) ** (1 / len(sides)) for side in sides] if product else sides


def _squeezed(sides: list[float], lengths: list[int], voxels: float) -> list[int]:
    """Cut the sides that are too long, and grow the others to make up for it."""
    for _ in lengths:  # growing may make one more side too long
        free = [axis for axis, length in enumerate(lengths) if sides[axis] < length]
        rest = voxels / math.prod(length for axis, length in enumerate(lengths) if axis not in free)
        grown = dict(zip(free, _scaled([sides[axis] for axis in free], rest), strict=True))
        sides = [grown.get(axis, length) for axis, length in enumerate(lengths)]
    return [min(round(side), length) for side, length in zip(sides, lengths, strict=True)]


lowers(RandErase, RandErased)(RandErase._lower)
RandEraseD = RandEraseDict = RandErased
