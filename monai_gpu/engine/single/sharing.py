"""Which results of fused steps are the caller's own arrays, or slices of them: only some that are so in MONAI too."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import monai.transforms as mt
import torch

from monai_gpu.backends.torch_backend.geometry import apply_view
from monai_gpu.core.rows import Each, take
from monai_gpu.core.tensors import Tensors
from monai_gpu.core.views import View
from monai_gpu.engine.materialize import materialize_column
from monai_gpu.tracing.chains import both_forms, keys_of, makes_patches
from monai_gpu.tracing.context import Context
from monai_gpu.tracing.group import Column
from monai_gpu.tracing.registry import kind_of
from monai_gpu.tracing.volumes import Volumes
from monai_gpu.tracing.wrapping import wrap_rows
from monai_gpu.utils.arrays import plain_torch

SLICING = both_forms(
    "SpatialCrop CenterSpatialCrop RandSpatialCrop RandSpatialCropSamples CenterScaleCrop RandScaleCrop "
    "RandCropByPosNegLabel RandCropByLabelClasses RandWeightedCrop"
)
PLUMBING = both_forms(
    "Identity RandIdentity EnsureType ToTensor ToDevice CastToType SelectItems DeleteItems CopyItems SqueezeDim "
    "ApplyPending EnsureChannelFirst BoundingRect"
)
_PASSING_ON = both_forms("SelectItems DeleteItems CopyItems BoundingRect")
_MAY_DO_NOTHING = both_forms("SpatialPad BorderPad DivisiblePad FgBgToIndices ClassesToIndices")
_COPY_UNFIRED = both_forms("RandZoom RandLambda RandTorchVision")


def _may_return_input(transform: Any) -> bool:
    """Whether MONAI's `transform` makes no copy of an image to which its lowering adds no op, or only a crop."""
    kind = kind_of(transform)
    if issubclass(kind, mt.RandomizableTransform) and getattr(transform, "prob", 1) < 1:
        return kind not in _COPY_UNFIRED
    return kind in SLICING or kind in PLUMBING or kind in _MAY_DO_NOTHING or kind.__module__.startswith("monai_gpu.")


class Sharing:
    """Finishes the columns that some steps leave."""

    def __init__(self, transforms: Sequence[Any]) -> None:
        self._makes_patches = any(map(makes_patches, transforms))
        self._copies = {name for one in transforms if kind_of(one) is mt.CopyItemsd for name in one.names}
        self._last = {key: one for one in transforms if kind_of(one) not in _PASSING_ON for key in keys_of(one)}
        self._written = {key for one in transforms if not _may_return_input(one) for key in keys_of(one)}

    def __call__(self, key: Hashable, column: Column, context: Context) -> list[Any]:
        is_made = key in self._copies
        if isinstance(column, Volumes):
            is_made = is_made or key in self._written or (column.step is not None and key not in self._last)
            if not (is_made or column.arrays) and (tensors := self._slices(key, column)):
                return wrap_rows(tensors, column.metadata) if column.metadata else tensors
        items = column if isinstance(column, Each) else column.arrays
        return materialize_column(column, context) if is_made or self._makes_patches or not items else items

    def _slices(self, key: Hashable, volumes: Volumes) -> list[torch.Tensor] | None:
        """Each row as a slice of the tensor that it starts from. MONAI's steps copy one that is not contiguous."""
        last = self._last.get(key)
        crop = (last,) if kind_of(last) in SLICING else None
        if not all(type(one.op) is Tensors or (type(one.op) is View and one.steps == crop) for one in volumes.ops):
            return None
        tensors = []
        for row in range(volumes.count):
            (source, _), *views = volumes.row_ops(row)
            is_own = isinstance(take(source.bases, 0), torch.Tensor) and source.device == take(volumes.device, row)
            if not is_own or (self._makes_patches and not views):
                return None
            with plain_torch():
                if not (tensor := source.tensor(0)).is_contiguous() and last is not None:
                    return None
            tensors.append(apply_view(tensor, views[0][0]) if views else tensor)
        return tensors
