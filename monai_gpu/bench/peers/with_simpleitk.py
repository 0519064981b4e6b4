"""SimpleITK by hand. It takes part in `scans` only."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import SimpleITK
import torch

_SAMPLERS = {"image": SimpleITK.sitkLinear, "label": SimpleITK.sitkNearestNeighbor}


def prepare_scan(
    files: Mapping[str, str], window: Sequence[float], spacing: Sequence[float]
) -> dict[str, torch.Tensor]:
    """Window, crop to the foreground, and resample to RAS. The tensors keep ITK's order of axes, which saves a copy."""
    itk: Any = SimpleITK
    images = {"image": itk.ReadImage(files["image"], itk.sitkFloat32), "label": itk.ReadImage(files["label"])}
    images["image"] = itk.IntensityWindowing(images["image"], *window, 0.0, 1.0)
    mask = itk.GetArrayViewFromImage(images["image"]) > 0
    hits = [mask.any(others).nonzero()[0] for others in ((0, 1), (0, 2), (1, 2))]
    corners = [images["image"].TransformIndexToPhysicalPoint([int(axis[end]) for axis in hits]) for end in (0, -1)]
    direction = np.array([-1.0, -1.0, 1.0])  # RAS in ITK's LPS
    low, high = np.sort(np.multiply(corners, direction), 0)
    grid = {"size": np.rint((high - low) / spacing + 1).astype(int).tolist(), "outputSpacing": spacing}
    grid |= {"outputOrigin": (low * direction).tolist(), "outputDirection": np.diag(direction).ravel().tolist()}
    results = {key: itk.Resample(image, interpolator=_SAMPLERS[key], **grid) for key, image in images.items()}
    return {
        key: torch.from_numpy(itk.GetArrayFromImage(image)).permute(2, 1, 0)[None] for key, image in results.items()
    }


def restore_scan(scores: torch.Tensor, affine: np.ndarray, shape: Sequence[int], target: np.ndarray) -> torch.Tensor:
    """The best class on the grid of `shape` and `target`, one class at a time. ITK is given the axes in its order."""
    itk: Any = SimpleITK
    (origin, spacing, direction), grid = _grid(affine), _grid(target)
    winners, best = np.zeros(shape, np.uint8), np.full(shape, -np.inf, np.float32)
    for number, channel in enumerate(scores.numpy()):
        image = itk.GetImageFromArray(channel)
        image.SetOrigin(origin)
        image.SetSpacing(spacing)
        image.SetDirection(direction)
        resampled = itk.Resample(image, shape[::-1], itk.Transform(), itk.sitkLinear, *grid)
        score = itk.GetArrayViewFromImage(resampled)
        np.putmask(winners, score > best, number)
        np.maximum(best, score, out=best)
    return torch.from_numpy(winners)[None]


def _grid(affine: np.ndarray) -> tuple[list[float], ...]:
    axes = affine[:3, 2::-1]
    spacing = np.linalg.norm(axes, axis=0)
    return affine[:3, 3].tolist(), spacing.tolist(), (axes / spacing).ravel().tolist()
