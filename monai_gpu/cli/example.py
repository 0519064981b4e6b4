"""What the commands use when they are given no scans or no chain."""

from __future__ import annotations

from pathlib import Path

import nibabel
import numpy as np
import torch

from monai_gpu.checks.example_scan import example_series, synthetic_label
from monai_gpu.cli.pairing import Case

EXAMPLE = "the brain MRI that nibabel installs, with synthetic labels made by thresholding"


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
