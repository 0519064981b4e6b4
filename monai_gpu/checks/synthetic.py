"""Scans that need no download: the MRI that nibabel installs, with made-up labels, and a made-up CT."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from pathlib import Path

import monai.transforms as mt
import nibabel
import numpy as np
import torch
from monai.data import MetaTensor
from torch.nn.functional import interpolate

from monai_gpu.utils.errors import InputError

KEYS = ("image", "label")
MODES = ("bilinear", "nearest")
EXAMPLE = "the brain MRI that nibabel installs, with synthetic labels made by thresholding"

Files = dict[str, str]


def synthetic_label(image: torch.Tensor) -> torch.Tensor:
    """Three classes by brightness: below the mean, above it, and the brightest sixth of that. Not anatomy."""
    smooth = torch.as_tensor(mt.GaussianSmooth(1.0)(image[:1].float().nan_to_num()))
    bright = smooth > smooth.mean()
    if not bright.any():
        return bright.to(torch.uint8)
    return bright.to(torch.uint8) + (smooth > float(np.quantile(smooth[bright].numpy(), 5 / 6)))


@cache
def mri(time_point: int = 0) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """One of the two time points of nibabel's functional MRI, its label and its affine."""
    source = Path(nibabel.__file__).parent / "tests" / "data" / "example4d.nii.gz"
    if not source.is_file():
        raise InputError(f"{source}: this install of nibabel lacks its example scan; give your own with --images")
    series = nibabel.Nifti1Image.from_filename(source)
    image = np.asarray(series.dataobj[..., time_point])
    return image, synthetic_label(torch.tensor(image[None]))[0].numpy(), series.affine


def pair(size: Sequence[int], channels: int = 1) -> dict[str, MetaTensor]:
    """The MRI, from 0 to 1, and its uint8 label, resized to `size` (a middle slice for 2D)."""
    image, label, affine = map(torch.tensor, mri())
    image, label = (image / image.max())[None, None], label.float()[None, None]
    if len(size) == 2:
        image, label = (one[..., one.shape[-1] // 2] for one in (image, label))
    image = interpolate(image, size, mode="bilinear" if len(size) == 2 else "trilinear")[0]
    image = torch.cat([image * (1 + channel) for channel in range(channels)]).contiguous()
    label = interpolate(label, size, mode="nearest-exact")[0].to(torch.uint8).contiguous()
    return {"image": MetaTensor(image, affine=affine), "label": MetaTensor(label, affine=affine.clone())}


def ct(shape: Sequence[int], millimetres: Sequence[float] = (1.0, 0.8, 2.5), organs: int = 4) -> tuple[np.ndarray, ...]:
    """An int16 trunk with up to four organs, their uint8 label, and an affine in LPS. Noise makes it hard to pack."""
    x, y, z = np.meshgrid(*(np.linspace(-1, 1, side, dtype=np.float32) for side in shape), indexing="ij", sparse=True)
    label = np.zeros(shape, np.uint8)
    centres = (-0.4, 0, 0.3), (0.4, 0.1, 0.2), (0, -0.4, -0.4), (0.1, 0.5, -0.5)
    for number, (a, b, c) in enumerate(centres[:organs], 1):
        label[(x - a) ** 2 + (y - b) ** 2 + (z - c) ** 2 < 0.08] = number
    image = np.where((x / 0.98) ** 2 + (y / 0.94) ** 2 < 1, label * np.float32(45), np.float32(-1000))
    image += 12 * np.random.default_rng(0).standard_normal(shape, np.float32)
    return image.astype(np.int16), label, np.diag(np.multiply([*millimetres, 1], (-1, -1, 1, 1)))


def in_ras(keys: str | Sequence[str]) -> mt.Orientationd:
    return mt.Orientationd(keys, "RAS", labels=(("L", "R"), ("P", "A"), ("I", "S")))


def write_scan(folder: Path | str, name: str, scan: Sequence[np.ndarray]) -> Files:
    """Write an image, its label and their affine as NIfTI files, such as "a.nii.gz" and "a_label.nii.gz"."""
    files = {"image": str(Path(folder, name)), "label": str(Path(folder, name.replace(".", "_label.", 1)))}
    *volumes, affine = scan
    for file, voxels in zip(files.values(), volumes, strict=True):
        nibabel.save(nibabel.Nifti1Image(voxels, affine), file)
    return files
