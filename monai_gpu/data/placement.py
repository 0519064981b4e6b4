"""Where `DataLoader` puts the boundary of a chain that has none. Only the chain and the dataset count, never timing."""

from __future__ import annotations

import math
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import monai.transforms as mt
import numpy as np
import torch
from monai.apps.detection.transforms import dictionary as dt

from monai_gpu.data.datasets.cuts import DatasetChain
from monai_gpu.data.datasets.cutting import Bound, Use
from monai_gpu.data.datasets.known import draws, leaves_of
from monai_gpu.data.datasets.members import holds_in_memory
from monai_gpu.engine.order import holds_foreign_code
from monai_gpu.engine.steps import Mixing, is_mixing, is_plain
from monai_gpu.lowering.utility.lambdas import variables_of
from monai_gpu.tracing.registry import draws_dense_field, has_users_lowering, kind_of, refusal
from monai_gpu.transforms.valid_crop import RandValidCrop, RandValidCropd
from monai_gpu.utils.errors import name_step
from monai_gpu.utils.nested import leaves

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
_TAKE_ANY_CLASS = (mt.Lambda, mt.Lambdad, mt.RandLambda)  # RandLambdad hands its function a MetaTensor
_GIVE_TENSORS = (*_READING, mt.LazyTransform, mt.EnsureType, mt.EnsureTyped, mt.ToTensor, mt.ToTensord)
_WORTH_A_BATCH = 16  # steps on small images, in a whole batch, that take MONAI as long as a batch takes us at least
_SMALL = 1 << 15  # voxels for which a step costs MONAI about as much as its Python does


@dataclass
class Placer:
    """Gives the number of steps that stay with the dataset and the reason, or None if the chain is left whole.

    Attributes:
        keeps_items: whether `device_cache` is on, so that no draw may come before the boundary.
        skips_workers: whether the loader can do without workers for items that are in memory.
        lazy: the loader's option.
        always: whether an option needs a boundary, even if that gains no time.
        collates: whether it gains to collate such items after the boundary, if no step is left.
        batch_size: the chain's share of a batch that is made on the host and without workers, if it is.
        movable: the identities of the steps that may come after the boundary although they are not known.
    """

    keeps_items: bool
    skips_workers: bool
    lazy: bool
    always: bool
    collates: bool
    batch_size: int | None
    movable: Container[int]

    def __call__(self, chain: DatasetChain, use: Use, least: Bound) -> Bound | None:
        steps, cached, compose = chain.steps, chain.cached, chain.compose
        latest, needs_it = self._latest(steps)
        bounds = [(0, "every step is fused"), (cached, "the steps before it are cached"), least]
        start, reason = max(
            [*bounds, *(one for one in self._bounds(chain) if one[0] <= latest)], key=lambda one: one[0]
        )
        while cached < start < latest and _is_lazy(steps[start - 1], compose) and _is_lazy(steps[start], compose):
            start, reason = start + 1, f"{name_step(steps[start])} shares a resampling with a step that cannot be fused"
        in_memory = (
            self.skips_workers and start == cached and bool(use.members) and all(map(holds_in_memory, use.members))
        )
        if in_memory:
            reason += ", and the items are in memory, from where only the windows that crops need are read"
        elif not (self.lazy or compose.lazy is not False):  # a cut between lazy steps would resample twice
            start, reason = _after_shrinking(steps, start, latest) or (start, reason)
        if needs_it:
            return (start, reason) if start != latest else (start, needs_it)
        if self.always:
            return start, reason
        if start == len(steps):
            return (start, reason) if in_memory and self.collates else None
        voxels = _voxels(use.members[0]) if in_memory else 0
        return None if self.batch_size and _is_slight(steps[start:], self.batch_size, voxels) else (start, reason)

    def _latest(self, steps: Sequence[Any]) -> tuple[int, str | None]:
        for index, step in enumerate(steps):
            if any(isinstance(one, Mixing) for one in leaves_of(step)):
                return index, f"{name_step(step)} needs the whole batch"
            if self.keeps_items and draws(step):
                return index, "device_cache keeps the items as they are before the first random step"
        return len(steps), None

    def _bounds(self, chain: DatasetChain) -> Iterator[Bound]:
        """The last step that must stay in the workers, for each end that the head may have."""
        for end, step in enumerate(chain.steps[chain.cached :], chain.cached + 1):
            for leaf in leaves_of(step):
                if isinstance(leaf, _READING):
                    yield end, "the steps before it read the files"
                elif not isinstance(leaf, Mixing) and (why := why_it_falls_back(leaf, chain.known[end - 1])):
                    yield end, f"{name_step(leaf)} cannot be fused: {why}"
                elif kind_of(leaf) in _TAKE_ANY_CLASS and not self._gets_tensors(leaf, _opened(chain.steps[:end])):
                    yield end, f"{name_step(leaf)} may get NumPy arrays, on which it may have to run on the host"
            if not (chain.known[end - 1] or id(step) in self.movable):
                yield end, f"{name_step(step)} may use a global generator or have other effects"

    def _gets_tensors(self, leaf: Any, steps: list[Any]) -> bool:
        """Whether `steps` before it make tensors of all its items, and none after those may make anything else."""
        places = [place for place, step in enumerate(steps) if any(one is leaf for one in leaves_of(step))]
        keys = set(getattr(leaf, "keys", [None]))
        for step in reversed(steps[: places[-1] + 1]):
            leaves = [one for one in leaves_of(step) if one is not leaf and not isinstance(one, _READING)]
            if any(_gives_arrays(one) or why_it_falls_back(one) for one in leaves):
                return False
            if isinstance(step, _GIVE_TENSORS) and not isinstance(step, mt.Compose):
                keys -= set(getattr(step, "keys", [None]))
            if not keys:
                return len(places) == 1
        return False


def _is_slight(steps: Sequence[Any], batch_size: int, voxels: int) -> bool:
    """Whether MONAI would be done with these steps before a batch of ours had paid its fixed cost."""
    own = [leaf for step in steps for leaf in leaves_of(step)]
    if any(draws_dense_field(leaf) or has_users_lowering(leaf) for leaf in own):  # which may gain far more
        return False
    patches = math.prod(getattr(getattr(leaf, "cropper", leaf), "num_samples", 1) for leaf in own)
    return len(own) * batch_size * patches * (1 + voxels / _SMALL) < _WORTH_A_BATCH


def _voxels(member: Any) -> int:
    """Of the first item that a member has in memory."""
    items = vars(member).get("_cache") or member.data
    first = items[0] if type(items) in (list, tuple) and items else None
    return sum(math.prod(leaf.shape) for leaf in leaves(first) if isinstance(leaf, torch.Tensor | np.ndarray))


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
        crops = [leaf for leaf in leaves_of(step) if isinstance(leaf, CROPS)]
        if any(map(draws, crops)):
            found = index
            break
        if (crops or any(isinstance(leaf, _RESIZES) for leaf in leaves_of(step))) and (found is None or not drew):
            found = index
        drew = drew or draws(step)
    if found is None or found < start:
        return None
    return found + 1, f"the workers then send only what {name_step(steps[found])} leaves"


def why_it_falls_back(step: Any, is_known: bool = False) -> str | None:
    """Why a step that is no container would not be fused after the boundary, as far as it shows without samples.

    One that `is_known` holds none of the user's code, which saves the search for that.
    """
    if is_mixing(step):
        return "MONAI runs it on each sample"
    if (reason := refusal(step)) or is_known or has_users_lowering(step):
        return reason
    if variables := variables_of(step):
        return f"its function reads `{variables[0]}`, which each worker may have its own value of"
    return "it calls your own code" if holds_foreign_code(step) else None
