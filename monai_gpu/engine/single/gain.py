"""Whether fusing some steps is quicker for one sample than running them as they are.

This is a rule on the steps and the sizes, so the same input always takes the same way. Its unit is what MONAI's
`RandShiftIntensityd` costs on a tiny MetaTensor. `monai-gpu bench fusing` measures each number here beside its value.
The passes are set low: MONAI's take many times as long whenever the allocator has to map new pages for them.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import monai.transforms as mt
import numpy as np
import torch
from monai.data import get_track_meta

from monai_gpu.engine.steps import Step
from monai_gpu.lowering.io.loading import Loaded
from monai_gpu.tracing.chains import both_forms, is_plain
from monai_gpu.tracing.registry import kind_of
from monai_gpu.utils.arrays import plain_torch

VOXELS_PER_UNIT = 1 << 18  # one pass over so many voxels, a read and a write, costs one unit
START, EACH_KEY, OWN_PASSES = 1.0, 1.5, 1.5  # what fusing costs: once, for each key, and for each of its voxels
_WITHOUT_METADATA = 0.3  # the share of MONAI's fixed costs that is left when metadata is not tracked


class Saving(NamedTuple):
    """What fusing a step saves for each of its keys: a `fixed` cost, and `passes` over the voxels."""

    fixed: float
    passes: float


SAVINGS = {
    "nothing": Saving(0, 0),
    "one pass": Saving(0.5, 0.5),
    "few passes": Saving(0.5, 3),
    "moving": Saving(2.5, 1),
    "slow": Saving(0.5, 20),
    "resampling": Saving(4, 40),
}
# Any other step is "moving" if it can be lazy, and else makes "few passes".
_STEPS = {
    "nothing": "ConcatItems MaskIntensity RepeatChannel RemoveRepeatedChannel Transpose RandCoarseDropout "
    "RandCoarseShuffle RandSmoothFieldAdjustContrast RandSmoothFieldAdjustIntensity MeanEnsemble VoteEnsemble",
    "one pass": "ShiftIntensity RandShiftIntensity RandScaleIntensity Activations Lambda RandLambda SignalFillEmpty "
    "GridSplit",
    "slow": "LoadImage Spacing SpatialResample ResampleToMatch RandSimulateLowResolution GridDistortion "
    "RandGridDistortion RandSmoothDeform GridPatch RandGridPatch RandBiasField RandHistogramShift HistogramNormalize "
    "ScaleIntensityRangePercentiles ClipIntensityPercentiles RandKSpaceSpikeNoise LabelFilter ComputeHoVerMaps "
    "KeepLargestConnectedComponent FillHoles RemoveSmallObjects TorchVision RandTorchVision",
    "resampling": "Rotate RandRotate Affine RandAffine Zoom RandZoom GaussianSmooth RandGaussianSmooth GaussianSharpen "
    "RandGaussianSharpen MedianSmooth RandCropByPosNegLabel RandCropByLabelClasses RandWeightedCrop Invert",
}
_CLASSES = {kind: name for name, kinds in _STEPS.items() for kind in both_forms(kinds)}
PLUMBING = both_forms(
    "Identity RandIdentity EnsureType ToTensor ToDevice CastToType SelectItems DeleteItems CopyItems SqueezeDim "
    "ApplyPending EnsureChannelFirst BoundingRect"
)
_REARRANGING = both_forms("AsChannelLast SplitDim ToNumpy FromMetaTensor ToMetaTensor")


def cost_class(transform: Any) -> str:
    """Its name in `SAVINGS`."""
    kind = kind_of(transform)
    if kind in PLUMBING or not kind.__module__.startswith("monai."):  # ours are fused when they run alone, too
        return "nothing"
    if kind in (mt.AsDiscrete, mt.AsDiscreted) and np.any(transform.argmax):  # which is slow in torch
        return "slow"
    return _CLASSES.get(kind, "moving" if isinstance(transform, mt.LazyTrait) else "few passes")


def only_rearranges(transform: Any) -> bool:
    """Whether MONAI's `transform` returns a view of another form than its input, which fusing would copy."""
    if kind_of(transform) in (mt.Transpose, mt.Transposed):
        return bool((getattr(transform, "transform", transform).indices or [-1])[0])  # the channels move
    return kind_of(transform) in _REARRANGING


class Gain:
    """The rule for some steps.

    Attributes:
        is_possible: whether any input could gain.
    """

    def __init__(self, steps: Sequence[Step]) -> None:
        self._fixed: Counter[Hashable] = Counter()
        self._passes: Counter[Hashable] = Counter()
        self._add(steps, 1.0)
        self._start = START + EACH_KEY * len(self._fixed)
        self._saved = sum(self._fixed.values())
        # A key's voxels are only moved if some step changes them.
        self._per_voxel = [
            (key, (passes - OWN_PASSES * min(passes, 1)) / VOXELS_PER_UNIT) for key, passes in self._passes.items()
        ]
        self.is_possible = self._saved > self._start or any(rate > 0 for _, rate in self._per_voxel)

    def _add(self, steps: Sequence[Step], share: float) -> None:
        for transform, _, children, *_ in steps:
            if children is not None:
                runs_all = is_plain(transform) or kind_of(transform) is mt.RandomOrder
                self._add(children, share if runs_all else share / max(len(children), 1))
                continue
            fixed, passes = SAVINGS[cost_class(transform)]
            fires = share * float(getattr(transform, "prob", 1))
            for key in getattr(transform, "keys", [None]):
                self._fixed[key] += fixed * (share + 3 * fires) / 4  # type: ignore[assignment]
                self._passes[key] += passes * fires  # type: ignore[assignment]

    def is_worth_it(self, data: Any, chain: mt.Compose) -> bool:
        count = 1
        if type(data) is list and data and chain.map_items:
            data, count = data[0], len(data)
        if type(data) is not dict:
            if not isinstance(data, torch.Tensor | np.ndarray | Loaded):
                return False
            data = {None: data}
        saved = self._saved if get_track_meta() else self._saved * _WITHOUT_METADATA
        return bool(
            count * (saved + sum([rate * _voxels(data.get(key)) for key, rate in self._per_voxel])) > self._start
        )


def _voxels(item: Any) -> int:
    if isinstance(item, torch.Tensor):
        with plain_torch():
            return item.numel()
    return item.size if isinstance(item, np.ndarray | Loaded) else 0
