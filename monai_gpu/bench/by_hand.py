"""Plain torch, as one would write it for speed.

All geometry is one batched `grid_sample` the size of the result, for the samples that need it. The rest is done in
place, and only where it fires.
"""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch.nn.functional import affine_grid, grid_sample, pad
from torch.utils.data import default_collate

from monai_gpu.bench.comparing import Contender
from monai_gpu.bench.workloads import Chance, Outline, Sample

_MODES = {"image": "bilinear", "label": "nearest"}


def amount(chance: Chance | None) -> float | None:
    """The amount of a step, or None if it does not fire."""
    return random.uniform(chance.low, chance.high) if chance and random.random() < chance.prob else None


def centre(data: torch.Tensor, size: Sequence[int]) -> torch.Tensor:
    """A view of the middle of the last axes."""
    for axis, length in enumerate(size, -len(size)):
        data = data.narrow(axis, data.shape[axis] // 2 - length // 2, length)
    return data


def build(outline: Outline) -> Contender:
    def finish(batch: Sample) -> Sample:
        for image in batch["image"] if outline.steps - {"rotate", "zoom", "flips"} else ():
            _adjust(image, outline)
        return batch

    if outline.rotate or outline.zoom:
        return Contender(lambda batch: finish(_warp(batch, outline)), default_collate)
    return Contender(lambda batch: finish(default_collate([part for one in batch for part in _patches(one, outline)])))


def flipped(outline: Outline) -> list[int]:
    return [axis for axis in outline.flips if random.random() < outline.flip_prob]


def _patches(sample: Sample, outline: Outline) -> Iterator[Sample]:
    size, half = np.array(sample["image"].shape[1:]), np.array(outline.size) // 2
    slack = size - outline.size
    starts = [[random.randint(0, room) for room in slack]]
    if outline.label_crops:
        foreground = sample["label"].flatten() > 0
        kinds = [mask.nonzero() for mask in (foreground, (sample["image"][0].flatten() > 0) & ~foreground)]
        picks = [int(random.choice(random.choice(kinds))) for _ in range(outline.label_crops)]
        starts = np.clip(np.transpose(np.unravel_index(picks, size)) - half, 0, slack).tolist()
    for start in starts:
        box = (slice(None), *(slice(at, at + length) for at, length in zip(start, outline.size, strict=True)))
        patch, axes, turns = {key: item[box] for key, item in sample.items()}, flipped(outline), amount(outline.turn)
        if axes:
            patch = {key: item.flip([axis + 1 for axis in axes]) for key, item in patch.items()}
        yield {key: item.rot90(int(turns), (1, 2)) for key, item in patch.items()} if turns else patch


def _warp(batch: Sample, outline: Outline) -> Sample:
    image = batch["image"]
    matrices = [_matrix(outline, image.shape[2:]) for _ in range(len(image))]
    fired = [index for index, matrix in enumerate(matrices) if matrix is not None]
    warped: Sample = {}
    if fired:
        theta = torch.tensor(np.array([matrices[index] for index in fired]), dtype=torch.float32).to(image.device)
        grid = affine_grid(theta, [len(fired), 1, *outline.size], align_corners=False)
        for key, item in batch.items():
            source = item if len(fired) == len(item) else item[fired]
            warped[key] = grid_sample(source.float(), grid, _MODES[key], "border", align_corners=False).to(item.dtype)
    if len(fired) == len(image):
        return warped
    result = {key: item.new_empty((*item.shape[:2], *outline.size)) for key, item in batch.items()}
    for index in set(range(len(image))) - set(fired):
        axes = [axis + 1 for axis in flipped(outline)]
        for key, item in batch.items():
            kept = centre(item[index], outline.size)
            result[key][index] = kept.flip(axes) if axes else kept
    for key, item in warped.items():
        result[key][fired] = item
    return result


def _matrix(outline: Outline, size: Sequence[int]) -> np.ndarray | None:
    """`affine_grid`'s matrix for a rotation, a zoom and flips, or None if neither of the first two fires."""
    rank, zoom = len(size), amount(outline.zoom)
    rotate = outline.rotate if amount(outline.rotate) else None
    if not (zoom or rotate):
        return None
    matrix = np.eye(rank) / (zoom or 1)
    for a, b in itertools.combinations(range(rank), 2):
        turn, angle = np.eye(rank), random.uniform(rotate.low, rotate.high) if rotate else 0.0
        turn[[a, a, b, b], [a, b, a, b]] = math.cos(angle), -math.sin(angle), math.sin(angle), math.cos(angle)
        matrix = matrix @ turn
    matrix[:, flipped(outline)] *= -1
    matrix *= np.array(outline.size) / np.array(size)[:, None]
    return np.hstack([matrix[::-1, ::-1], np.zeros((rank, 1))])


def _adjust(image: torch.Tensor, outline: Outline) -> None:
    if sigma := amount(outline.blur):
        image.copy_(_blur(image, sigma))
    for channel in image if outline.normalise else ():
        mask = channel != 0
        count = mask.count_nonzero()
        channel.sub_(channel.sum() / count).mul_(mask)
        channel.mul_(count.sqrt() / torch.linalg.vector_norm(channel))
    if factor := amount(outline.scale):
        image.mul_(factor)
    if offset := amount(outline.shift):
        image.add_(offset)
    if std := amount(outline.noise):
        image.add_(torch.randn_like(image), alpha=std)
    if gamma := amount(outline.gamma):
        low, high = image.aminmax()
        image.sub_(low).div_(high - low + 1e-7).pow_(gamma).mul_(high - low).add_(low)


def _blur(image: torch.Tensor, sigma: float) -> torch.Tensor:
    """Separable, as sums of shifted slices."""
    radius = int(4 * sigma + 0.5)
    weights = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)
    for axis in range(1, image.ndim):
        padded = pad(image, [0, 0] * (image.ndim - 1 - axis) + [radius, radius])
        image = torch.zeros_like(image)
        for tap, weight in enumerate((weights / weights.sum()).tolist()):
            image.add_(padded.narrow(axis, tap, image.shape[axis]), alpha=weight)
    return image
