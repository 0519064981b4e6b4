"""Where `DataLoader` puts the boundary of a chain that has none. Only the chain and the dataset count, never timing."""

from __future__ import annotations

import itertools
import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import monai.data as md
import monai.transforms as mt
import numpy as np
import torch
from monai.apps.detection.transforms import dictionary as dt
from monai.utils import ensure_tuple

from monai_gpu.batch.chain import Chain
from monai_gpu.batch.engine import Engine, Options
from monai_gpu.batch.global_draws import GlobalDraws
from monai_gpu.batch.inputs import Samples
from monai_gpu.batch.order import holds_foreign_code
from monai_gpu.batch.steps import Mixing, bind, is_plain, walk
from monai_gpu.data.datasets.endings import can_finish_a_part
from monai_gpu.data.datasets.members import cached_steps, holds_in_memory
from monai_gpu.data.datasets.seeding import draws, transforms_in
from monai_gpu.lowering.utility.lambdas import variables_of
from monai_gpu.tracing.clone import clone_chain
from monai_gpu.tracing.registry import has_users_lowering, kind_of
from monai_gpu.transforms.valid_crop import RandValidCrop, RandValidCropd
from monai_gpu.utils.default_device import without_default_device
from monai_gpu.utils.errors import name_step

_READING = (mt.LoadImage, mt.LoadImaged, mt.EnsureChannelFirst, mt.EnsureChannelFirstd)
CROPS = (
    *(mt.Crop, mt.Cropd, mt.ResizeWithPadOrCrop, mt.ResizeWithPadOrCropd, RandValidCrop, RandValidCropd),
    *(mt.GridPatch, mt.GridPatchd),
    *(
        getattr(mt, f"Rand{name}{form}")
        for name in ("SpatialCropSamples", "WeightedCrop", "CropByPosNegLabel", "CropByLabelClasses", "GridPatch")
        for form in ("", "d")
    ),
    dt.RandCropBoxByPosNegLabeld,
)
_RESIZES = (mt.Resize, mt.Resized, mt.Spacing, mt.Spacingd, mt.SpatialResample, mt.ResampleToMatchd)
_FITTED = (mt.SqueezeDim, mt.SqueezeDimd, mt.MaskIntensity, mt.MaskIntensityd, mt.ResampleToMatchd)
_TAKE_ANY_CLASS = (mt.Lambda, mt.Lambdad, mt.RandLambda)  # RandLambdad hands its function a MetaTensor
_GIVE_TENSORS = (*_READING, mt.LazyTransform, mt.EnsureType, mt.EnsureTyped, mt.ToTensor, mt.ToTensord)
_POINTS = tuple(
    getattr(mt, name + form)
    for name in ("ApplyTransformToPoints", "ConvertBoxToPoints", "ConvertPointsToBoxes")
    for form in ("", "d")
)
_TRIED_SIZE = 16


@dataclass
class Placer:
    """Gives the number of steps that stay with the dataset and the reason, or None if all do.

    Attributes:
        keeps_items: whether `device_cache` is on, so that no draw may come before the boundary.
        skips_workers: whether the loader can do without workers for items that are in memory.
        lazy: the loader's option.
        tried: by identity, steps with why they would fall back. It lasts from epoch to epoch.
    """

    keeps_items: bool
    skips_workers: bool
    lazy: bool
    tried: dict[int, tuple[Any, str | None]] = field(default_factory=dict)

    def __call__(self, dataset: Any, chain: mt.Compose, is_part: bool) -> tuple[int, str] | None:
        steps, cached = chain.transforms, cached_steps(dataset)
        latest, needs_it = self._latest(steps)
        bounds = [(cached, "the steps before it are cached")] if cached else []
        bounds += [bound for bound in self._bounds(steps, is_part) if bound[0] <= latest]
        start, reason = max(bounds, default=(0, "every step is fused"), key=lambda bound: bound[0])
        while cached < start < latest and _is_lazy(steps[start - 1], chain) and _is_lazy(steps[start], chain):
            start, reason = start + 1, f"{name_step(steps[start])} shares a resampling with a step that cannot be fused"
        in_memory = self.skips_workers and start == cached and holds_in_memory(dataset)
        if in_memory:
            reason += ", and the items are in memory, from where only the windows that crops need are read"
        elif not (self.lazy or chain.lazy is not False):  # a cut between lazy steps would resample twice
            start, reason = _after_shrinking(steps, start, latest) or (start, reason)
        while start < latest and (shared := _shared(steps[:start], steps[start:])):
            start, reason = (
                start + shared,
                f"{name_step(steps[start + shared - 1])} has a random step of an earlier one",
            )
        if start >= latest and needs_it:
            return max(latest, cached), needs_it
        return start, reason

    def _latest(self, steps: Sequence[Any]) -> tuple[int, str | None]:
        for index, step in enumerate(steps):
            if any(isinstance(one, Mixing) for one in _leaves(step)):
                return index, f"{name_step(step)} needs the whole batch"
            if self.keeps_items and draws(step):
                return index, "device_cache keeps the items as they are before the first random step"
        return len(steps), None

    def _bounds(self, steps: Sequence[Any], is_part: bool) -> Iterator[tuple[int, str]]:
        """The last step that must stay in the workers, for each end that the head may have."""
        for end, step in enumerate(steps, 1):
            for leaf in _leaves(step):
                if isinstance(leaf, _READING):
                    yield end, "the steps before it read the files"
                elif not isinstance(leaf, Mixing) and (why := self._falls_back(leaf)):
                    yield end, f"{name_step(leaf)} cannot be fused: {why}"
                elif kind_of(leaf) in _TAKE_ANY_CLASS and not self._gets_tensors(leaf, _opened(steps[:end])):
                    yield end, f"{name_step(leaf)} may get NumPy arrays, which the copy would make tensors of"
            if is_part and not can_finish_a_part(step):
                yield end, f"{name_step(step)} stays in the workers, to keep the parts of an item in line"

    def _gets_tensors(self, leaf: Any, steps: list[Any]) -> bool:
        """Whether `steps` before it make tensors of all its items, and none after those may make anything else."""
        places = [place for place, step in enumerate(steps) if any(one is leaf for one in _leaves(step))]
        keys = set(getattr(leaf, "keys", [None]))
        for step in reversed(steps[: places[-1] + 1]):
            leaves = [one for one in _leaves(step) if one is not leaf and not isinstance(one, _READING)]
            if any(_gives_arrays(one) or self._falls_back(one) for one in leaves):
                return False
            if isinstance(step, _GIVE_TENSORS) and not isinstance(step, mt.Compose):
                keys -= set(getattr(step, "keys", [None]))
            if not keys:
                return len(places) == 1
        return False

    def _falls_back(self, step: Any) -> str | None:
        if id(step) not in self.tried:
            self.tried[id(step)] = step, why_it_falls_back(step)
        return self.tried[id(step)][1]


def _leaves(step: Any) -> list[Any]:
    return [one.transform for _, one in walk([bind(step)]) if one.children is None]


def _opened(steps: Sequence[Any]) -> list[Any]:
    return [one for step in steps for one in (_opened(step.transforms) if is_plain(step) else [step])]


def _gives_arrays(step: Any) -> bool:
    converter = getattr(step, "converter", step)
    return isinstance(converter, mt.ToNumpy) or getattr(converter, "data_type", "tensor") != "tensor"


def _is_lazy(step: Any, chain: mt.Compose) -> bool:
    return isinstance(step, mt.LazyTrait) and bool(step.lazy if chain.lazy is None else chain.lazy)


def _after_shrinking(steps: Sequence[Any], start: int, end: int) -> tuple[int, str] | None:
    """After the first random crop, or else after the last crop or resize that comes before any draw."""
    found, drew = None, False
    for index, step in enumerate(steps[:end]):
        crops = [leaf for leaf in _leaves(step) if isinstance(leaf, CROPS)]
        if any(map(draws, crops)):
            found = index
            break
        if (crops or any(isinstance(leaf, _RESIZES) for leaf in _leaves(step))) and (found is None or not drew):
            found = index
        drew = drew or draws(step)
    if found is None or found < start:
        return None
    return found + 1, f"the workers then send only what {name_step(steps[found])} leaves"


def _shared(head: Sequence[Any], tail: Sequence[Any]) -> int:
    """How many steps of `tail` it takes to have all random transforms that `head` has too."""
    known = {id(one) for one in transforms_in(head) if draws(one)}
    return max((end for end, step in enumerate(tail, 1) if known & set(map(id, transforms_in([step])))), default=0)


class _FallsBack(BaseException):
    """Leaves a trial before the stock step runs."""


@without_default_device()
def why_it_falls_back(step: Any) -> str | None:
    """Some steps fall back for their arguments, such as spline modes. A trial on tiny images tells."""
    bound = bind(step)
    if bound.mixes:
        return "MONAI runs it on each sample"
    if isinstance(bound.lowering, str):
        return bound.lowering
    if has_users_lowering(step):
        return None
    if variables := variables_of(step):
        return f"its function reads `{variables[0]}`, which each worker may have its own value of"
    if holds_foreign_code(step):
        return "it calls your own code"
    if isinstance(step, (*CROPS, *_FITTED, *_POINTS)):  # a tiny image would not suit them
        return None
    reasons = []
    for dtype, channels, rank in itertools.product((torch.float32, torch.int32), (1, 3, 2, 4), (3, 2)):
        try:
            _try(step, (channels, *[_TRIED_SIZE] * rank), dtype)
            return None
        except _FallsBack as reason:
            reasons += [str(reason)] * dtype.is_floating_point  # which most images are
        except Exception:  # it is not made for such an image, which says nothing
            continue
    return reasons[0] if reasons else None


def _keys(step: Any, name: str) -> tuple[Any, ...]:
    return ensure_tuple(getattr(step, name, ()))


def _try(step: Any, shape: tuple[int, ...], dtype: torch.dtype) -> None:
    def watch(transform: Any, reason: str | None) -> None:
        if reason:
            raise _FallsBack(reason)

    def image() -> md.MetaTensor:
        return md.MetaTensor(torch.arange(math.prod(shape)).remainder(2).to(dtype).view(shape))

    chain, twin = mt.Compose(), clone_chain(step)
    chain.transforms = (twin,)
    if getattr(twin, "prob", 0):
        twin.prob = 1.0
    named = [value for name, value in vars(step).items() if name.endswith("_key") and isinstance(value, str)]
    sample: Any = {key: image() for key in (*step.keys, *named)} if isinstance(step, mt.MapTransform) else image()
    if type(step).__module__ == dt.__name__:
        sample |= {key: image() for name in ("box_ref_image_keys", "box_mask_keys") for key in _keys(step, name)}
        box = torch.tensor([[2.0, 8]]).repeat_interleave(len(shape) - 1, 1)
        sample |= dict.fromkeys(_keys(step, "box_keys") or step.keys, box)
        sample |= dict.fromkeys(_keys(step, "label_keys"), torch.ones(1))
    engine = Engine(Options(backend="torch"))
    engine.tracer.watch = watch
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        engine.trace(Chain(chain, GlobalDraws(np.random.RandomState(0))), Samples.of([sample], True))
