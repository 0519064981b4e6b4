"""TorchIO: one subject at a time, resampled by SimpleITK. A 2D image is a volume of one slice."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torchio as tio

from monai_gpu.bench.comparing import Contender
from monai_gpu.bench.outline import Chance, Outline, Sample, amount, centre, stack

STEPS = {"rotate", "zoom", "blur", "scale", "shift", "noise", "gamma", "flips"}
_KINDS = {"image": tio.ScalarImage, "label": tio.LabelMap}


def build(outline: Outline) -> Contender:
    planar = len(outline.size) == 2
    size = (*outline.size, 1) if planar else outline.size
    steps = [*_warps(outline, planar), lambda subject: _cut(subject, size), *_intensity(outline)]
    steps.append(tio.RandomFlip(outline.flips, outline.flip_prob, copy=False))

    def prepare(samples: list[Sample]) -> list[Any]:
        return [
            tio.Subject({key: _KINDS[key](tensor=item[..., None] if planar else item) for key, item in sample.items()})
            for sample in samples
        ]

    def augment(subject: Any) -> Sample:
        for step in steps:
            subject = step(subject)
        result = {key: subject[key].data[..., 0] if planar else subject[key].data for key in _KINDS if key in subject}
        return {key: item.to(torch.uint8) if key == "label" else item for key, item in result.items()}

    return Contender(lambda subjects: stack([augment(subject) for subject in subjects]), prepare)


def prepare_scan(files: Mapping[str, str], window: tuple[float, float], spacing: Any) -> Sample:
    """Window, crop to the foreground, turn to RAS and resample."""
    subject: Any = tio.Subject({key: _KINDS[key](file) for key, file in files.items()})
    subject = tio.RescaleIntensity((0, 1), in_min_max=window, copy=False)(tio.Clamp(*window, copy=False)(subject))
    mask = (subject["image"].data[0] > 0).numpy()
    hits = [mask.any(others) for others in ((1, 2), (0, 2), (0, 1))]
    margins: Any = tuple(int(axis[::step].argmax()) for axis in hits for step in (1, -1))
    for step in tio.Crop(margins, copy=False), tio.ToCanonical(copy=False), tio.Resample(spacing, copy=False):
        subject = step(subject)
    return {key: subject[key].data for key in files}


def restore_scan(scores: torch.Tensor, affine: Any, shape: Any, target: Any) -> torch.Tensor:
    """The best class on the grid of `shape` and `target`. NumPy's argmax is quicker than torch's."""
    resampled = tio.Resample((shape, target), copy=False)(tio.ScalarImage(tensor=scores, affine=affine))
    return torch.from_numpy(resampled.numpy().argmax(0))[None]


def _warps(outline: Outline, planar: bool) -> list[Any]:
    rotate, zoom = outline.rotate, outline.zoom
    turn: dict[str, Any] = {}
    grow: dict[str, Any] = {}
    if rotate:
        ends = math.degrees(rotate.low), math.degrees(rotate.high)
        turn = {"degrees": (0, 0, 0, 0, *ends) if planar else ends, "p": rotate.prob}
    if zoom:
        grow = {"scales": zoom[1:], "p": zoom.prob}
    parts = [turn | grow] if rotate and zoom and rotate.prob == zoom.prob == 1 else [turn, grow]
    fixed: dict[str, Any] = {"scales": 0, "degrees": 0, "isotropic": True, "default_pad_value": 0, "copy": False}
    return [tio.RandomAffine(**fixed | part) for part in parts if part]


def _logs(chance: Chance) -> tuple[float, float]:
    return math.log(chance.low), math.log(chance.high)


def _cut(subject: Any, size: tuple[int, ...]) -> Any:
    if subject.spatial_shape != size:  # a view, where tio.CropOrPad would copy
        for image in subject.get_images(intensity_only=False):
            image.set_data(centre(image.data, size))
    return subject


def _intensity(outline: Outline) -> list[Any]:
    def apply(function: Callable[..., torch.Tensor], chance: Chance) -> Any:
        always = chance._replace(prob=1)
        return tio.Lambda(lambda data: function(data, amount(always)), [tio.INTENSITY], p=chance.prob, copy=False)

    makers: list[tuple[Chance | None, Any]] = [
        (outline.blur, lambda chance: tio.RandomBlur(chance[1:], p=chance.prob, copy=False)),
        (outline.scale, lambda chance: apply(torch.mul, chance)),
        (outline.shift, lambda chance: apply(torch.add, chance)),
        (outline.noise, lambda chance: tio.RandomNoise(0, chance[1:], p=chance.prob, copy=False)),
        (outline.gamma, lambda chance: tio.RandomGamma(_logs(chance), p=chance.prob, copy=False)),
    ]
    return [make(chance) for chance, make in makers if chance]
