"""How much input a rotated patch needs."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from monai_gpu.transforms.arguments import AngleRange, angle_ranges

_ANGLES_PER_AXIS = {0: 1, 1: 20_001, 2: 513, 3: 65}  # by the number of axes that turn


def rotation_input_size(
    spatial_size: Sequence[int], range_x: AngleRange = math.pi, range_y: AngleRange = 0.0, range_z: AngleRange = 0.0
) -> tuple[int, ...]:
    """The size to crop before `RandRotateFlip`, so that no padding shows in its result at any angle.

    Args:
        spatial_size: the size of the result, in 2D or 3D.
        range_x: as in `RandRotateFlip`.
        range_y: as in `RandRotateFlip`.
        range_z: as in `RandRotateFlip`.

    Example:
        >>> rotation_input_size((512, 512))
        (724, 724)
        >>> rotation_input_size((96, 96, 32), range_x=0, range_z=0.3)
        (120, 120, 32)
    """
    if np.ndim(spatial_size) != 1 or len(spatial_size) not in (2, 3) or not all(side >= 1 for side in spatial_size):
        raise ValueError(f"rotation_input_size got spatial_size={spatial_size!r}. Give two or three positive sizes.")
    ranges = angle_ranges("rotation_input_size", range_x, range_y, range_z)
    planes = [(0, 1)] if len(spatial_size) == 2 else [(1, 2), (2, 0), (0, 1)]
    turning = [(plane, min(ends), max(ends)) for plane, ends in zip(planes, ranges, strict=False) if any(ends)]
    count = _ANGLES_PER_AXIS[len(turning)]
    halves = (np.array(spatial_size) - 1) / 2
    edges = np.diag(halves)  # columns: from the centre to the middle of each face
    spacing = 0.0
    for (a, b), low, high in reversed(turning):
        angles = np.linspace(low, min(high, low + math.tau), count)
        turn = np.tile(np.eye(len(halves)), (count, 1, 1))
        turn[:, a, a] = turn[:, b, b] = np.cos(angles)
        turn[:, b, a], turn[:, a, b] = np.sin(angles), -np.sin(angles)
        edges = turn @ edges[..., None, :, :]
        spacing += angles[1] - angles[0]
    reach = np.abs(edges).sum(-1).reshape(-1, len(halves)).max(0)
    # Between the tried angles a corner gets further out by no more than this, and never past its own distance.
    radius = np.linalg.norm(halves)
    moves = np.isin(np.arange(len(halves)), [plane for plane, _, _ in turning])
    reach = np.minimum(reach + moves * radius * spacing**2 / 8, radius)
    # Whole voxels on each side, so that the kept centre is the centre of rotation.
    return tuple(
        int(side + 2 * max(0, math.ceil(gap - 1e-9))) for side, gap in zip(spatial_size, reach - halves, strict=True)
    )
