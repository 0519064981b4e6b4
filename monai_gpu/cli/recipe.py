"""The demo's chain, fitted to the scans that it is given."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import monai.transforms as mt
import nibabel
import numpy as np
import torch

from monai_gpu.checks.synthetic import synthetic_label
from monai_gpu.cli.pairing import Case
from monai_gpu.cli.scans import describe, read_image
from monai_gpu.transforms.rotate_flip import rotation_input_size
from monai_gpu.utils.errors import InputError

_LARGEST_PATCH = {2: (128, 128), 3: (64, 64, 24)}
_ANGLE = math.pi / 6
_MOST_CLASSES = 256
_AIR, _SOFT_TISSUE = -900, (-200, 300)  # in Hounsfield units


@dataclass(frozen=True)
class Recipe:
    """Load, turn upright, scale and crop; then rotate in the axial plane, flip and vary the intensity."""

    items: list[dict[str, Any]]
    channels: int
    patch: tuple[int, ...]
    label_values: tuple[int, ...]  # as in the files, whose values may be sparse; class k is label_values[k]
    synthetic: bool

    @classmethod
    def fit(cls, cases: Sequence[Case], make_labels: bool) -> Recipe:
        """``make_labels`` gives cases that have no label a synthetic one."""
        forms = [_form(case) for case in cases]
        channels, shape = forms[0]
        for case, (other_channels, other_shape) in zip(cases, forms, strict=True):
            if (other_channels, len(other_shape)) != (channels, len(shape)):
                raise InputError(
                    f"{case.images[0]}: is {len(other_shape)}D with {other_channels} channel(s), but "
                    f"{cases[0].images[0].name} is {len(shape)}D with {channels}"
                )
        sizes = np.min([_LARGEST_PATCH[len(shape)], *(shape for _, shape in forms)], axis=0)
        patch = tuple(int(size if size < 8 else size - size % 4) for size in sizes)  # the network halves it twice
        items = [{"image": case.image} | ({"label": str(case.label)} if case.label else {}) for case in cases]
        synthetic = make_labels and cases[0].label is None
        return cls(items, channels, patch, (0, 1, 2) if synthetic else _label_values(cases), synthetic)

    def chain(self) -> mt.Compose:
        """In MONAI's own transforms."""
        keys = ("image", "label") if self.label_values else ("image",)
        angles = (_ANGLE, 0.0, 0.0) if len(self.patch) == 2 else (0.0, 0.0, _ANGLE)
        return mt.Compose(
            [
                *self._preparation(),
                # Cropping wider than the patch keeps padding out of its corners, where the scan is large enough.
                mt.RandSpatialCropd(keys, rotation_input_size(self.patch, *angles)),
                mt.RandRotated(keys, *angles, prob=1.0, mode=("bilinear", "nearest")[: len(keys)]),
                mt.CenterSpatialCropd(keys, self.patch),
                *(mt.RandFlipd(keys, 0.5, axis) for axis in (0, 1)),
                mt.RandAdjustContrastd("image", 0.5, (0.7, 1.5)),
                mt.RandScaleIntensityd("image", 0.1, prob=0.5),
                mt.RandShiftIntensityd("image", 0.05, prob=0.5),
            ]
        )

    def _preparation(self) -> list[Any]:
        steps: list[Any] = [mt.LoadImaged(list(self.items[0]), ensure_channel_first=True)]
        if len(self.patch) == 3:
            steps.append(mt.Orientationd(list(self.items[0]), "RAS", labels=(("L", "R"), ("P", "A"), ("I", "S"))))
        steps.append(mt.Lambdad("image", _to_unit_range))
        if self.synthetic:
            steps.append(mt.Lambdad("image", synthetic_label, overwrite="label"))
        elif self.label_values:
            steps.append(mt.Lambdad("label", _ToClasses(self.label_values)))
        return steps


def _form(case: Case) -> tuple[int, tuple[int, ...]]:
    """The number of channels, and the spatial shape once upright."""
    path, size, channels, affine = describe(case.images[0])
    if len(size) not in (2, 3) or math.prod(channels[1:]) > 1:
        raise InputError(f"{path}: has the shape {(*size, *channels)}; a CONFIG must say which axes are channels")
    if len(size) == 3 and affine is not None:
        size = tuple(size[axis] for axis in np.argsort(nibabel.io_orientation(affine)[:, 0]))
    return len(case.images) * math.prod(channels), size


def _label_values(cases: Sequence[Case]) -> tuple[int, ...]:
    found: set[float] = set()
    for case in cases:
        if case.label is None:
            return ()
        label = read_image(case.label).numpy()
        values = np.unique(label)
        found |= {0, *values.tolist()}
        whole = np.isfinite(values).all() and (values == values.round()).all()
        if not whole or len(found) > _MOST_CLASSES or len(label) > 1 or math.prod(label.shape[4:]) > 1:
            raise InputError(
                f"{case.label}: is no map of up to {_MOST_CLASSES} class numbers ({len(values)} values in the shape "
                f"{label.shape}); are --images and --labels swapped?"
            )
    return tuple(sorted(map(int, found), key=lambda value: (value != 0, value)))


def _to_unit_range(image: torch.Tensor) -> torch.Tensor:
    image = image.nan_to_num(0.0, 0.0, 0.0)
    scale: mt.Transform = mt.ScaleIntensityRangePercentiles(0.5, 99.5, 0.0, 1.0, clip=True, channel_wise=True)
    if len(image) == 1 and (image < _AIR).float().mean() > 0.01:  # a CT, in which air would use up most of the range
        scale = mt.ScaleIntensityRange(*_SOFT_TISSUE, 0.0, 1.0, clip=True)
    return torch.as_tensor(scale(image))


@dataclass(frozen=True)
class _ToClasses:
    """Number sparse label values 0, 1, 2, ..., so that the network needs no channel for the unused ones."""

    values: tuple[int, ...]

    def __call__(self, label: torch.Tensor) -> torch.Tensor:
        values, classes = torch.tensor(self.values, dtype=label.dtype).sort()
        return classes.to(torch.uint8)[torch.bucketize(label.contiguous(), values)]
