"""Keeps MONAI's faults out of the steps that are not fused, so that a result does not depend on which ones are.

A step that writes to its input gets a copy. One that would give a wrong result for an input is fused after all.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Mapping
from functools import partial
from typing import Any

import monai.transforms as mt
import numpy as np
import torch
from monai.apps.detection.transforms.dictionary import BoxToMaskd, MaskToBoxd
from monai.data import MetaTensor

from monai_gpu.lowering.croppad.foreground import is_unsafe_selection
from monai_gpu.lowering.io.saving import save
from monai_gpu.lowering.post.invert import stock_invert
from monai_gpu.lowering.utility.lambdas import LAMBDAS, may_write, only_computes
from monai_gpu.tracing.chains import both_forms, keys_of, makes_patches
from monai_gpu.tracing.history import stock_to_tensor
from monai_gpu.tracing.metadata import copy_item
from monai_gpu.tracing.registry import LOWERINGS, has_users_lowering, kind_of
from monai_gpu.utils.arrays import from_numpy, plain_torch
from monai_gpu.utils.objects import rebuilt

_ARRAYS = torch.Tensor, np.ndarray
INVERTS = both_forms("Invert")
_NORMALISATIONS, _AFFINES = both_forms("NormalizeIntensity"), both_forms("RandAffine")
_WRITE_VOXELS = both_forms(
    "StdShiftIntensity RandStdShiftIntensity RandRicianNoise RandCoarseDropout RandCoarseShuffle "
    "KeepLargestConnectedComponent FillHoles ProbNMS Invert"
)
_WRITE_METADATA = (mt.TraceableTransform, *both_forms("EnsureChannelFirst ToTensor"))
_GEOMETRY = (
    "monai.transforms.spatial",
    "monai.transforms.smooth_field",
    "monai.transforms.lazy",
    "monai.apps.detection",
)
_FLIPS = both_forms("Flip RandFlip RandAxisFlip")
_ON_POINTS, _FOREGROUND = both_forms("ApplyTransformToPoints"), both_forms("CropForeground")
# Those that docs/transforms.md lists as differing for ordinary inputs. MONAI's are slow, so fusing costs little.
_ALWAYS_FUSED = (
    *both_forms("Rotate RandRotate Affine RandAffine Zoom RandZoom Spacing SpatialResample ResampleToMatch"),
    *both_forms("MedianSmooth RandWeightedCrop RandCropByPosNegLabel FgBgToIndices Invert"),
    mt.RandGridDistortiond,
    BoxToMaskd,
)


class Guard:
    """Gives a step items that it may write to. The key None stands for all of a sample.

    Args:
        metadata: the keys that need metadata and a history of their own.
        voxels: those that need a copy of their voxels too.
    """

    __slots__ = ("_keys",)

    def __init__(self, metadata: Collection[Hashable], voxels: Collection[Hashable]) -> None:
        self._keys = dict.fromkeys(metadata, False) | dict.fromkeys(voxels, True)

    def __call__(self, data: Any) -> Any:
        keys = self._keys
        if type(data) is dict:
            data = data.copy()
        elif isinstance(data, _ARRAYS):
            return _own(data, keys[None]) if None in keys else data
        elif isinstance(data, list | tuple):
            return rebuilt(data, map(self, data))
        elif isinstance(data, Mapping):
            data = data.copy() if isinstance(data, dict) else dict(data)
        else:
            return data
        for key, voxels in (dict.fromkeys(data, keys[None]) | keys if None in keys else keys).items():
            if key in data:
                item = data[key] = _own(data[key], voxels)
                if type(item) is not MetaTensor:  # its history and metadata may lie beside it
                    for name in data.keys() & (f"{key}_transforms", f"{key}_meta_dict"):
                        data[name] = _own_meta(data[name]) if type(data[name]) is dict else copy_item(data[name])
        return data


def _own(item: Any, voxels: bool) -> Any:
    if not isinstance(item, MetaTensor):
        return copy_item(item) if voxels else item
    with plain_torch():
        twin = (torch.Tensor.clone(item) if voxels else item).as_subclass(type(item))
    twin.__dict__ = state = item.__dict__.copy()
    state["_meta"] = _own_meta(state["_meta"])
    for name in "_applied_operations", "_pending_operations":
        state[name] = state[name][:]
    return twin


def _own_meta(meta: dict[Any, Any]) -> dict[Any, Any]:
    """MONAI replaces the other items, but writes into `pixdim`."""
    meta = meta.copy()
    if (pixdim := meta.get("pixdim")) is not None:
        meta["pixdim"] = pixdim.copy() if type(pixdim) is np.ndarray else copy_item(pixdim)
    return meta


def writes_metadata(transform: Any) -> Collection[Hashable]:
    """The keys whose `meta` or history `transform` may change in the caller's own MetaTensor."""
    makes_new = isinstance(transform, _NORMALISATIONS) or (
        kind_of(transform) in LAMBDAS[:2] and only_computes(transform)
    )
    if makes_new or type(transform).__module__.startswith("monai_gpu."):
        return ()
    return keys_of(transform) if isinstance(transform, _WRITE_METADATA) or makes_patches(transform) else ()


def writes_voxels(transform: Any) -> Collection[Hashable]:
    """The keys whose voxels `transform` may write to, as far as is known."""
    if isinstance(transform, _NORMALISATIONS):
        how: Any = getattr(transform, "normalizer", transform)
        return keys_of(transform) if how.nonzero or how.channel_wise else ()
    if isinstance(transform, LAMBDAS):
        functions = transform.func if isinstance(transform, mt.MapTransform) else [transform.func]
        return [key for key, function in zip(keys_of(transform), functions, strict=True) if may_write(function)]
    if isinstance(transform, MaskToBoxd):
        return tuple(transform.box_mask_keys)
    is_from_apps = type(transform).__module__.startswith("monai.apps.") and type(transform) not in LOWERINGS
    writes = isinstance(transform, _WRITE_VOXELS) or is_from_apps or has_users_lowering(transform)
    return keys_of(transform) if writes else ()


def computes_coordinates(transform: Any) -> bool:
    """Whether `transform` is MONAI's, and multiplies matrices that autocast or TF32 would coarsen."""
    kind = kind_of(transform)
    return kind in _ON_POINTS or (kind.__module__.startswith(_GEOMETRY) and kind not in _FLIPS)


def _stock_elastic(t: Any, data: Any) -> Any:
    """MONAI resamples also if it does not fire, which leaves traces in the background that count as foreground."""
    result = t(data)
    pairs = (
        [(data[key], result[key]) for key in t.keys if key in data] if isinstance(data, Mapping) else [(data, result)]
    )
    with plain_torch():
        for before, after in () if t._do_transform else pairs:
            if before.shape == after.shape and not after.requires_grad:
                after.copy_(from_numpy(before) if isinstance(before, np.ndarray) else before)
    return result


_STAND_INS: dict[type, Callable[[Any, Any], Any]] = {
    mt.ToTensord: stock_to_tensor,
    **dict.fromkeys(INVERTS, stock_invert),
    **dict.fromkeys(both_forms("SaveImage"), save),
    **dict.fromkeys(both_forms("Rand2DElastic Rand3DElastic"), _stock_elastic),
}


def needs_mending(transform: Any) -> bool:
    return kind_of(transform) in _STAND_INS or isinstance(transform, _AFFINES)


def mended(transform: Any) -> Any:
    """What to call next in the place of `transform`."""
    if stand_in := _STAND_INS.get(kind_of(transform)):
        return partial(stand_in, transform)
    if isinstance(transform, _AFFINES):  # if it does not fire, it records the matrix that it holds
        inner: Any = getattr(transform, "rand_affine", transform)
        inner.rand_affine_grid.affine = torch.eye(4, dtype=torch.float64, device="cpu")
    return transform


def fault_of(transform: Any) -> Callable[[Any], bool] | None:
    """What tells whether MONAI's own `transform` may give a wrong result for some data. None if it never does."""
    kind = kind_of(transform)
    if kind in _ALWAYS_FUSED or (kind in _FOREGROUND and is_unsafe_selection(getattr(transform, "cropper", transform))):
        return lambda _: True
    if kind in _NORMALISATIONS:
        how = getattr(transform, "normalizer", transform)
        is_given = how.subtrahend is not None and how.divisor is not None
        return None if is_given else partial(_any_item, partial(_may_be_constant, how), keys_of(transform))
    return partial(_any_item, _FAULTS[kind], keys_of(transform)) if kind in _FAULTS else None


def _any_item(test: Callable[[Any], bool], keys: Collection[Hashable], data: Any) -> bool:
    if isinstance(data, dict):
        for key in keys:  # noqa: SIM110  # quicker than `any`
            if isinstance(item := data.get(key), _ARRAYS) and test(item):
                return True
        return False
    if isinstance(data, list | tuple):
        return any(_any_item(test, keys, item) for item in data)
    return isinstance(data, _ARRAYS) and test(data)


def _may_be_constant(how: mt.NormalizeIntensity, item: Any) -> bool:
    """MONAI divides one rounding error by another then. Voxels on a device are not waited for."""
    if isinstance(item, torch.Tensor):
        with plain_torch():
            if not item.is_cpu or item.dtype is torch.bfloat16:
                return True
            item = item.numpy(force=item.requires_grad)
    for part in item if how.channel_wise and item.ndim > 1 else [item]:
        if not part.size:
            continue
        one, other = (part.item(*[side // share for side in part.shape]) for share in (2, 3))
        if one != other and not (how.nonzero and 0 in (one, other)):  # which settles it for most images
            continue
        values = part[part != 0] if how.nonzero else part
        if values.size and values.min() == values.max():
            return True
    return False


def _is_integer(item: Any) -> bool:
    return item.dtype.kind != "f" if isinstance(item, np.ndarray) else not item.dtype.is_floating_point


def _is_on_device(item: Any) -> bool:
    with plain_torch():
        return isinstance(item, torch.Tensor) and not item.is_cpu


_FAULTS = (
    dict.fromkeys(both_forms("RandHistogramShift RandKSpaceSpikeNoise"), _is_integer)  # they cast NaN, or overflow
    | dict.fromkeys(both_forms("AsDiscrete VoteEnsemble"), _is_on_device)  # a stray label ends the CUDA context
)
