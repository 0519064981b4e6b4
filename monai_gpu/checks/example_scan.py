"""A real MRI that needs no download, and a label for it."""

from __future__ import annotations

from pathlib import Path

import monai.transforms as mt
import nibabel
import numpy as np
import torch

from monai_gpu.utils.errors import InputError


def example_series() -> nibabel.Nifti1Image:
    """The functional MRI that nibabel installs, which has two time points."""
    source = Path(nibabel.__file__).parent / "tests" / "data" / "example4d.nii.gz"
    if not source.is_file():
        raise InputError(f"{source}: this install of nibabel lacks its example scan; give your own with --images")
    return nibabel.Nifti1Image.from_filename(source)


def synthetic_label(image: torch.Tensor) -> torch.Tensor:
    """Three classes by brightness: below the mean, above it, and the brightest sixth of that. Not anatomy."""
    smooth = torch.as_tensor(mt.GaussianSmooth(1.0)(image[:1].float().nan_to_num()))
    bright = smooth > smooth.mean()
    if not bright.any():
        return bright.to(torch.uint8)
    return bright.to(torch.uint8) + (smooth > float(np.quantile(smooth[bright].numpy(), 5 / 6)))
