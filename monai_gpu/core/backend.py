"""What a backend is given and what it answers: passes, reductions, grids, and what a crop looks for in a label."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch.nn.functional import affine_grid, grid_sample

from monai_gpu.core.ops import Measure, Padding
from monai_gpu.core.rows import Shape
from monai_gpu.core.stages import Contest, Pass, Reduction, Ties
from monai_gpu.core.tensors import Tensors
from monai_gpu.utils.devices import full_precision

MOMENTS = 5  # count, sum, spread (the sum of squared distances from their own mean), minimum, maximum
_FEWEST_POINTS = 64  # torch multiplies fewer with another kernel, which may round otherwise
TILE_VOXELS = 1024
COUNTED_BLOCK = 2048  # voxels; a block of each array stays in the first-level cache
_LARGEST_BLOCK = 1 << 15  # voxels; a lookup on the host unpacks one
_BITS = (1 << np.arange(8, dtype=np.uint8))[:, None]


class Selection(NamedTuple):
    """The voxels at which a label's channels from `start` to `stop` all hold `value`, or without `equal` the others.

    It is no op: crops count such voxels. If `masked`, only those count where an image exceeds a threshold.
    """

    start: int
    stop: int
    value: int
    equal: bool
    masked: bool


class Search(NamedTuple):
    """A label, and the image that masks it. The `threshold` must be a number that the image's dtype holds exactly."""

    label: torch.Tensor
    image: torch.Tensor | None
    threshold: float


def select(label: Any, image: Any, threshold: float, selections: Sequence[Selection]) -> Iterator[Any]:
    """The mask of each of `selections`, in NumPy or in torch."""
    valid = None
    for start, stop, value, equal, masked in selections:
        if stop - start == 1:
            mask = label[start] == value if equal else label[start] != value
        else:
            mask = (label[start:stop] == value).all(0) if equal else (label[start:stop] != value).any(0)
        if masked and valid is None:
            valid = exceeds(image, threshold)
        yield mask & valid if masked else mask


def exceeds(image: Any, threshold: float) -> Any:
    return image[0] > threshold if len(image) == 1 else (image > threshold).any(0)


class Masks:
    """Room for the masks of `searches`, which are on one device and have the same numbers of channels.

    One copy brings them all to the host. A label's voxels, in row-major order, are cut into blocks. A block has a count
    for each selection, and planes with a bit for each voxel. Within a plane, bit i of a tile's byte j is voxel
    `i * TILE_VOXELS // 8 + j` of that tile.

    Attributes:
        numbered: whether the selections are the classes 0, 1, ... of one channel. The planes then are the binary digits
            of 1 + a voxel's class, or of 0. Otherwise each selection has a plane.
        block: its length in voxels, which is a whole number of tiles. Unless it is given, it suits the labels.
        starts: each search's first block, and then the number of blocks.
        memory: the bytes of `bits`, shaped (block, plane, byte), and then of `counts`, shaped (block, selection).
    """

    def __init__(self, searches: Sequence[Search], selections: Sequence[Selection], block: int = 0) -> None:
        self.searches, self.selections = searches, selections
        self.numbered = all(one == (0, 1, number, True, selections[0].masked) for number, one in enumerate(selections))
        self.planes = len(selections).bit_length() if self.numbered else len(selections)
        voxels = [math.prod(search.label.shape[1:]) for search in searches]
        self.block = block or min(max(TILE_VOXELS, 1 << (max(voxels) - 1).bit_length()), _LARGEST_BLOCK)
        self.starts = list(itertools.accumulate((-(-count // self.block) for count in voxels), initial=0))
        size = self.starts[-1] * (self.planes * self.block // 8 + 4 * len(selections))
        self.memory = torch.empty(size, dtype=torch.uint8, device=searches[0].label.device)
        self.bits, self.counts = self.split(self.memory)

    def split(self, memory: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The bits and the counts in `memory`, or in a copy of it."""
        blocks = self.starts[-1]
        end = blocks * self.planes * self.block // 8
        return memory[:end].view(blocks, self.planes, -1), memory[end:].view(torch.int32).view(blocks, -1)

    def unpack(self, bits: np.ndarray, selection: int) -> np.ndarray:
        """One selection's mask in the block that has `bits`."""
        if self.numbered:
            digits = (selection + 1) >> np.arange(self.planes)[:, None] & 1
            packed = np.bitwise_and.reduce(bits ^ (digits - 1).astype(np.uint8))
        else:
            packed = bits[selection]
        return (packed.reshape(-1, 1, TILE_VOXELS // 8) & _BITS).ravel() != 0


class Job(NamedTuple):
    """A pass with the arrays that its rows read and write, and the `statistics` that its program reads."""

    source: Tensors
    stage: Pass
    target: Tensors
    statistics: Mapping[Measure, Tensors] = MappingProxyType({})


class Probe(NamedTuple):
    """A reduction with the arrays that its rows read."""

    source: Tensors
    stage: Reduction


class Sampling(NamedTuple):
    """How `grid_sample` is called. `mode` is one of `warp_mode`'s, and `dtype` that of the coordinates."""

    mode: str
    padding: Padding
    align_corners: bool
    dtype: torch.dtype

    def __call__(self, source: torch.Tensor, points: torch.Tensor) -> torch.Tensor:
        mode = "bilinear" if self.mode == "linear" else self.mode
        return grid_sample(source[None], points[None], mode, self.padding.name.lower(), self.align_corners)[0]


class Grid(NamedTuple):
    """The points of `shape` that `affine_grid` makes of `theta`, and how they are sampled."""

    theta: torch.Tensor
    shape: Shape
    sampling: Sampling

    def axes(self) -> list[torch.Tensor]:
        """The coordinates from -1 to 1 that `affine_grid` starts from, along each axis."""
        return [grid_line(1, 0, length, 2, self.sampling)[0, :, 0] for length in self.shape]


@full_precision()
def grid_line(scale: float, offset: float, length: int, rank: int, sampling: Sampling) -> torch.Tensor:
    """The `length` points of an `affine_grid` along its last axis. Their other coordinates are 0."""
    theta, align_corners = torch.zeros(1, rank, rank + 1, dtype=sampling.dtype, device="cpu"), sampling.align_corners
    theta[0, 0, 0], theta[0, 0, -1] = scale, offset
    across = [max(2, _FEWEST_POINTS // length), 2][: rank - 1]
    if length == 1 and align_corners:  # torch warns of these, and puts the one point at 0
        theta[0, 0, 0], length, align_corners = 0, 1, False
    points = affine_grid(theta, [1, 1, *across, length], align_corners)
    return points[0, :1] if rank == 2 else points[0, :1, :1]


class Backend(Protocol):
    """A module that runs planned stages, all on one device, without waiting for that device.

    Attributes:
        always_packs: whether labels on the host go through `pack` too, as those on a device do, and not `count`.
    """

    always_packs: bool

    def run(self, jobs: Sequence[Job]) -> None:
        """Fill each job's target."""

    def moments(self, probes: Sequence[Probe]) -> torch.Tensor:
        """Partial `MOMENTS` of sources with one number of channels, shaped (row, channel, any parts, moment).

        They are float64 wherever the device has it. A part without voxels is (0, 0, 0, inf, -inf). A NaN voxel must
        reach the spread, and may or may not reach the minimum and maximum. Nothing else makes a spread NaN or negative.
        """

    def summarise(self, moments: torch.Tensor, channel_wise: bool) -> torch.Tensor:
        """Turn what `moments` gave into (row, channel or 1, `Statistic`), contiguous and on the same device."""

    def sample(self, source: torch.Tensor, grid: Grid) -> torch.Tensor:
        """The channels of `source` at the points of `grid`, as float32 with any strides."""

    def argmax(self, scores: torch.Tensor, contest: Contest) -> torch.Tensor | None:
        """The winners, if one kernel can carry out the contest's ops too. Else None, and the classes `compete`."""

    def compete(
        self, scores: torch.Tensor, first: int, winners: torch.Tensor, best: torch.Tensor | None, ties: Ties
    ) -> None:
        """Let the contiguous `scores` of the classes from `first` on challenge the `winners` so far.

        `best` holds the winners' scores, and may be None if there are no other classes.
        """

    def count(self, search: Search, selections: Sequence[Selection]) -> np.ndarray | None:
        """How many voxels each selection has in each `COUNTED_BLOCK` of a search on the host, or None without a kernel.

        One more column, for the voxels after the last whole block, is the caller's to fill.
        """

    def pack(self, masks: Masks) -> None:
        """Write the bits and the counts of `masks`."""


BackendFor = Callable[[torch.device], Backend]
