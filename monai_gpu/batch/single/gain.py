"""Whether fusing some steps is quicker for one sample than running them as they are.

This is a rule on the steps and the sizes, so the same input always takes the same way. Its unit is what a simple step
of MONAI's costs on a tiny MetaTensor. One read and write of `_VOXELS_PER_UNIT` voxels costs about as much.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any

import monai.transforms as mt
import numpy as np
import torch
from monai.data import get_track_meta

from monai_gpu.batch.steps import Step, is_plain
from monai_gpu.lowering.io.readers import Loaded
from monai_gpu.tracing.registry import kind_of
from monai_gpu.utils.arrays import plain_torch

_VOXELS_PER_UNIT = 1 << 18
_START, _EACH_KEY, _OWN_PASSES = 3.0, 0.8, 1.5  # what fusing costs: once, for each key, and for each of its voxels
_WITHOUT_METADATA = 0.3  # the share of MONAI's fixed costs that is left then


def _kinds(names: str) -> list[type]:
    return [getattr(mt, name + form) for name in names.split() for form in ("", "d") if hasattr(mt, name + form)]


_REARRANGING = frozenset(_kinds("AsChannelLast SplitDim ToNumpy FromMetaTensor ToMetaTensor"))
_DISCRETE, _INVERTS = _kinds("AsDiscrete"), _kinds("Invert")
_TORCHVISION = _kinds("TorchVision RandTorchVision")
_PLUMBING = "Identity RandIdentity EnsureType ToTensor ToDevice CastToType SelectItems DeleteItems CopyItems SqueezeDim"
# What fusing saves for each key: a fixed cost, and passes over its voxels.
_GEOMETRIC, _OTHER = (1.8, 1.0), (0.5, 2.0)
_SAVINGS = (
    dict.fromkeys(
        _kinds(_PLUMBING + " ApplyPending EnsureChannelFirst RandGibbsNoise GibbsNoise BoundingRect"), (0.0, 0.0)
    )
    | dict.fromkeys(_kinds("ShiftIntensity RandShiftIntensity RandScaleIntensity Activations"), (0.5, 1.0))
    | dict.fromkeys(_kinds("ScaleIntensityRange"), (0.8, 3.0))
    | dict.fromkeys(_kinds("NormalizeIntensity RandAdjustContrast AdjustContrast"), (-0.5, 3.0))
    | dict.fromkeys(_kinds("RandGaussianSmooth GaussianSmooth RandGaussianSharpen GaussianSharpen"), (3.0, 20.0))
    | dict.fromkeys(_kinds("RandBiasField RandHistogramShift RandGridDistortion"), (0.5, 10.0))
    | dict.fromkeys(_kinds("RandSimulateLowResolution"), (-1.0, 10.0))
    | dict.fromkeys(_kinds("ConcatItems MaskIntensity RepeatChannel RemoveRepeatedChannel Transpose"), (0.0, 0.0))
    | dict.fromkeys(_kinds("Lambda RandLambda"), (-0.3, 0.5))
    | dict.fromkeys(_kinds("SignalFillEmpty GridSplit"), (0.0, 1.0))
    | dict.fromkeys(_kinds("LabelToMask LabelFilter ConvertToMultiChannelBasedOnBratsClasses"), (0.5, 6.0))
    | dict.fromkeys(_kinds("ScaleIntensityRangePercentiles ClipIntensityPercentiles HistogramNormalize"), (0.5, 20.0))
    | dict.fromkeys(_kinds("Rotate RandRotate Affine RandAffine Zoom RandZoom GridDistortion"), (2.2, 10.0))
    | dict.fromkeys(_kinds("RandCropByPosNegLabel RandCropByLabelClasses"), (2.2, 10.0))
    | dict.fromkeys(_kinds("CropForeground"), (1.8, 3.0))
    | dict.fromkeys(_kinds("RandCoarseDropout RandCoarseShuffle"), (-1.5, 0.0))
    | dict.fromkeys(_kinds("RandSmoothFieldAdjustContrast RandSmoothFieldAdjustIntensity"), (-0.5, 0.0))
    | dict.fromkeys(_kinds("RandSmoothDeform GridPatch RandGridPatch"), (0.0, 20.0))
    | dict.fromkeys(_kinds("MedianSmooth"), (5.0, 500.0))
    | dict.fromkeys(_kinds("RandWeightedCrop"), (5.0, 1.0))
    | dict.fromkeys(_TORCHVISION, (-3.0, 0.0))
    | dict.fromkeys(
        _kinds("KeepLargestConnectedComponent FillHoles RandKSpaceSpikeNoise ComputeHoVerMaps"), (0.0, 20.0)
    )
    | dict.fromkeys(_kinds("Spacing SpatialResample ResampleToMatch"), (-1.5, 20.0))
    | dict.fromkeys(_kinds("LoadImage"), (-6.0, 10.0))
    | dict.fromkeys(_INVERTS, (5.0, 20.0))
)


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
        self._start = _START + _EACH_KEY * len(self._fixed)
        self._saved = sum(self._fixed.values())
        # A key's voxels are only moved if some step changes them.
        self._per_voxel = [
            (key, (passes - _OWN_PASSES * min(passes, 1)) / _VOXELS_PER_UNIT) for key, passes in self._passes.items()
        ]
        self.is_possible = self._saved > self._start or any(rate > 0 for _, rate in self._per_voxel)

    def _add(self, steps: Sequence[Step], share: float) -> None:
        for transform, _, children, *_ in steps:
            if children is not None:
                runs_all = is_plain(transform) or kind_of(transform) is mt.RandomOrder
                self._add(children, share if runs_all else share / max(len(children), 1))
                continue
            is_geometric = isinstance(transform, mt.LazyTrait)
            fixed, passes = _SAVINGS.get(kind_of(transform), _GEOMETRIC if is_geometric else _OTHER)
            if kind_of(transform) in _DISCRETE and np.any(transform.argmax):  # which is slow in torch
                passes = 100.0
            if kind_of(transform) in _TORCHVISION and transform.name == "ColorJitter":
                passes = 20.0
            if not kind_of(transform).__module__.startswith("monai."):  # ours are fused when they run alone, too
                fixed = passes = 0.0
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
