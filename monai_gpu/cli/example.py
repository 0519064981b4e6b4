"""What the commands use when they are given no scans or no chain."""

from __future__ import annotations

from pathlib import Path

import monai.transforms as mt
import nibabel
import numpy as np
import torch

from monai_gpu.cli.errors import InputError
from monai_gpu.cli.pairing import Case

EXAMPLE = "the brain MRI that nibabel installs, with synthetic labels made by thresholding"


def example_series() -> nibabel.Nifti1Image:
    """The functional MRI that nibabel installs, which has two time points."""
    source = Path(nibabel.__file__).parent / "tests" / "data" / "example4d.nii.gz"
    if not source.is_file():
        raise InputError(f"{source}: this install of nibabel lacks its example scan; give your own with --images")
    return nibabel.Nifti1Image.from_filename(source)


def write_example(folder: Path) -> list[Case]:
    """Write the two time points of nibabel's functional MRI as two cases."""
    series = example_series()
    cases = []
    for index, volume in enumerate(np.moveaxis(np.asarray(series.dataobj), -1, 0)):
        image, label = folder / f"brain{index}.nii", folder / f"brain{index}_label.nii"
        classes = synthetic_label(torch.tensor(volume[None]))[0].numpy()
        nibabel.save(nibabel.Nifti1Image(volume, series.affine), image)
        nibabel.save(nibabel.Nifti1Image(classes, series.affine), label)
        cases.append(Case(f"brain{index}", (image,), label))
    return cases


def synthetic_label(image: torch.Tensor) -> torch.Tensor:
    """Three classes by brightness: below the mean, above it, and the brightest sixth of that. Not anatomy."""
    smooth = torch.as_tensor(mt.GaussianSmooth(1.0)(image[:1].float().nan_to_num()))
    bright = smooth > smooth.mean()
    if not bright.any():
        return bright.to(torch.uint8)
    return bright.to(torch.uint8) + (smooth > float(np.quantile(smooth[bright].numpy(), 5 / 6)))
