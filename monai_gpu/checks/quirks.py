"""MONAI's known quirks, mostly rounding errors that it magnifies. They are taken out of its side of a comparison."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import monai.transforms as mt
import torch
from torch.nn.functional import grid_sample

from monai_gpu.checks.compare import Replacing
from monai_gpu.checks.copies import Step
from monai_gpu.integrations import private
from monai_gpu.tracing.chains import both_forms, steps_in
from monai_gpu.utils.errors import name_step

Found = Callable[[], object]  # called where a correction makes a difference

_WHOLE = 1e-3  # voxels, well above the error of a float32 coordinate
_NO_WEIGHT = 1e-10  # well above the error of a float64 coordinate
_NORMALIZERS = both_forms("NormalizeIntensity")
_ELASTIC = both_forms("Rand2DElastic Rand3DElastic")
_WARPS = (*_ELASTIC, *both_forms("Rotate RandRotate Affine RandAffine"))
_RESAMPLINGS = (*_WARPS, *both_forms("Spacing Resize Zoom RandZoom"))
_THRESHOLDS = both_forms("AsDiscrete CastToType ThresholdIntensity")
_FIND_BACKGROUND = both_forms("RandCropByPosNegLabel FgBgToIndices")
_LABEL_CROPS = both_forms("RandCropByPosNegLabel RandCropByLabelClasses")


def remove_quirks(chain: mt.Compose, note: Callable[[str], object]) -> None:
    """Change the steps of `chain`, a private copy. `note` is told of each quirk that it would have made."""
    steps: list[Any] = list(steps_in(chain))
    for place, step in enumerate(steps):
        name = name_step(step, with_keys=False)
        if type(step) in _NORMALIZERS:
            text = (
                f"{name} meets a constant image. MONAI divides the rounding errors of its mean and deviation, which "
                "often gives 1 or -1, where monai_gpu gives 0."
            )
            inner, found = getattr(step, "normalizer", step), partial(note, text)
            private.require(inner.__class__)
            inner._mean = partial(_statistic, inner._mean, lambda value: value, found)
            inner._std = partial(_statistic, inner._std, lambda _: 0.0, found)
        elif type(step) in _FIND_BACKGROUND and not getattr(step, "image_key", None):
            text = f"{name} meets a uint8 tensor. MONAI takes all of it for background, and monai_gpu only its zeros."
            run_under(step, Replacing(torch.any, partial(_boolean_any, partial(note, text))))
        elif type(step) in _WARPS and (misled := next(filter(_tells_zeros_apart, steps[place:]), None)):
            when = "even when it does not fire" if type(step) in _ELASTIC else "axes that it leaves in place"
            text = (
                f"{name} resamples {when}, and in bilinear mode MONAI leaves a residue of rounding errors in the "
                f"background.\n{name_step(misled, with_keys=False)} takes that for foreground. monai_gpu leaves none."
            )
            text += ' Give labels mode="nearest".' * (type(misled) in _LABEL_CROPS)
            run_under(step, Replacing(grid_sample, partial(_without_residue, partial(note, text))))


def _tells_zeros_apart(step: Any) -> bool:
    return _skips_zeros(step) or type(step) in (*_LABEL_CROPS, *both_forms("CropForeground"))


def _skips_zeros(step: Any) -> bool:
    return type(step) in _NORMALIZERS and bool(getattr(step, "normalizer", step).nonzero)


def skips_resampled_zeros(steps: Sequence[Step]) -> bool:
    """Where a resampling blends 3 with -3, rounding decides whether `nonzero=True` then finds a 0."""
    return any(map(_skips_zeros, itertools.dropwhile(lambda step: type(step) not in _RESAMPLINGS, steps)))


def normalise_zeros(steps: Sequence[Any]) -> None:
    """Set `nonzero=False` in private `steps`."""
    for step in filter(_skips_zeros, steps):
        getattr(step, "normalizer", step).nonzero = False


def run_under(step: Any, mode: Replacing) -> None:
    """Make a private `step` run in `mode`. Its class keeps its name, which its records carry."""
    stock = type(step)

    def call(*arguments: Any, **keywords: Any) -> Any:
        with mode:
            return stock.__call__(*arguments, **keywords)

    step.__class__ = type(stock.__name__, (stock,), {"__call__": call})


def _without_residue(found: Found, image: torch.Tensor, grid: torch.Tensor, **options: Any) -> torch.Tensor:
    """`grid_sample`, with 0 where that would give it if the coordinates that should be whole numbers were."""
    result = grid_sample(image, grid, **options)
    if options["mode"] == "bilinear":
        image, grid = (torch.Tensor.as_subclass(one, torch.Tensor) for one in (image, grid))
        grid = _with_whole_axes(grid.double(), image.shape[:1:-1], bool(options["align_corners"]))
        residue = (result != 0) & (grid_sample((image != 0).double(), grid, **options) < _NO_WEIGHT)
        if residue.any():
            found()
            result.masked_fill_(residue, 0)
    return result


def _boolean_any(found: Found, *arguments: Any, **keywords: Any) -> torch.Tensor:
    """`torch.any` gives bytes for bytes, and MONAI's `~` of those is never 0."""
    if (result := torch.any(*arguments, **keywords)).dtype is torch.uint8:
        found()
    return result.bool()


def _with_whole_axes(grid: torch.Tensor, sides: Sequence[int], align_corners: bool) -> torch.Tensor:
    size = grid.new_tensor(sides)
    scale, centre = (size - 1 if align_corners else size).clamp(min=1) / 2, (size - 1) / 2
    indices = grid * scale + centre
    is_whole = (indices - indices.round()).abs().flatten(0, -2).amax(0) < _WHOLE
    return torch.where(is_whole, (indices.round() - centre) / scale, grid)


def _statistic(stock: Callable[[Any], Any], exact: Callable[[float], float], found: Found, x: Any) -> Any:
    result, low = stock(x), float(x.min())
    if low != float(x.max()) or result == exact(low):
        return result
    found()
    return exact(low)


def known_cause(step: Step) -> str:
    """Why results may part at `step` through no fault of either side, in a way that cannot be taken out."""
    if type(step) in _NORMALIZERS:
        return "\nIt is none if the image is constant but for rounding: each side then magnifies its own errors."
    if type(step) in _LABEL_CROPS:
        return "\nIt is none if an earlier step interpolates the label: one voxel rounded otherwise moves the crop."
    if type(step) in _THRESHOLDS:
        return "\nIt is none if few voxels differ, and an earlier step computes them: rounding then decides their side."
    return ""
