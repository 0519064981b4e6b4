"""Rounding errors that stock MONAI magnifies and we do not make. They are taken out of its side of a comparison."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import monai.transforms as mt

from monai_gpu.checks.chains import Step, leaves
from monai_gpu.utils.errors import name_step

_RESIDUE = 1e-10  # of the largest magnitude; MONAI resamples in float64
_NORMALIZERS = (mt.NormalizeIntensity, mt.NormalizeIntensityd)
_ELASTIC = (mt.Rand2DElastic, mt.Rand2DElasticd, mt.Rand3DElastic, mt.Rand3DElasticd)
_LABEL_CROPS = (
    mt.RandCropByPosNegLabel,
    mt.RandCropByPosNegLabeld,
    mt.RandCropByLabelClasses,
    mt.RandCropByLabelClassesd,
)


def remove_artefacts(chain: mt.Compose, note: Callable[[str], object]) -> None:
    """Change the steps of `chain`, a private copy. `note` is told of each artefact that it would have made."""
    steps: list[Any] = list(leaves(chain))
    for place, step in enumerate(steps):
        name = name_step(step, with_keys=False)
        if type(step) in _NORMALIZERS:
            text = (
                f"{name} meets a constant image. MONAI divides the rounding errors of its mean and deviation, which "
                "often gives 1 or -1, where monai_gpu gives 0."
            )
            inner, found = getattr(step, "normalizer", step), partial(note, text)
            inner._mean = partial(_statistic, inner._mean, lambda value: value, found)
            inner._std = partial(_statistic, inner._std, lambda _: 0.0, found)
        elif type(step) in _ELASTIC and (crops := [one for one in steps[place:] if type(one) in _LABEL_CROPS]):
            text = (
                f"{name} resamples even when it does not fire, and in bilinear mode MONAI leaves a residue of about "
                f"1e-15 in the background.\n{name_step(crops[0], with_keys=False)} takes that for foreground. "
                'monai_gpu leaves none. Give labels mode="nearest".'
            )
            inner = getattr(step, "rand_2d_elastic", getattr(step, "rand_3d_elastic", step))
            inner.resampler = partial(_resample, inner.resampler, partial(note, text))


def _statistic(
    stock: Callable[[Any], Any], exact: Callable[[float], float], found: Callable[[], object], x: Any
) -> Any:
    result, low = stock(x), float(x.min())
    if low != float(x.max()) or result == exact(low):
        return result
    found()
    return exact(low)


def _resample(stock: Callable[..., Any], found: Callable[[], object], *arguments: Any, **keywords: Any) -> Any:
    image = stock(*arguments, **keywords)
    residue = (image != 0) & (image.abs() < _RESIDUE * image.nan_to_num(0, 0, 0).abs().max())
    if residue.any():
        found()
        image.masked_fill_(residue, 0)
    return image


def known_cause(step: Step) -> str:
    """Why results may part at `step` through no fault of either side, in a way that cannot be taken out."""
    if type(step) in _NORMALIZERS:
        return "\nIt is none if the image is constant but for rounding: each side then magnifies its own errors."
    if type(step) in _LABEL_CROPS:
        return "\nIt is none if an earlier step interpolates the label: one voxel rounded otherwise moves the crop."
    return ""
