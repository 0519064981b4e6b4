"""`Backend.pack` as one launch for all labels of a dtype, whatever their shapes and strides.

The table starts with the fields of each `Selection`. Then each search has a row: the label's address and its strides
for c, z, y and x; the same for the image; the sizes z, y and x; the number of tiles; the addresses of its bits and of
its counts; and the threshold as a float64.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from functools import cache, partial
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from monai_gpu.backends import fallback, table, torch_backend
from monai_gpu.backends.triton_backend import launch
from monai_gpu.backends.triton_backend.numerics import pointer_at, read
from monai_gpu.core.searches import TILE_VOXELS, Masks, Search, Selection
from monai_gpu.utils import transfer

Dtypes = tuple[torch.dtype, torch.dtype]  # of a label and its image


@triton.jit
def _pointers(words: tl.tensor, z: tl.tensor, y: tl.tensor, x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return pointer_at(words, DTYPE) + (z * tl.load(words + 2) + y * tl.load(words + 3) + x * tl.load(words + 4))


@triton.jit
def _store_plane(bits: tl.tensor, ones: tl.tensor, TILE: tl.constexpr) -> None:
    """With `TILE // 8` threads, each holds the eight voxels of its byte."""
    shifted = ones << (tl.arange(0, TILE) // (TILE // 8))
    tl.store(bits + tl.arange(0, TILE // 8), tl.sum(tl.reshape(shifted, (8, TILE // 8)), 0).to(tl.uint8))


@triton.jit(do_not_specialize=["start", "programs", "selections", "planes", "numbered", "block_tiles", "channels"])
def count(
    words: tl.tensor,
    start: tl.tensor,
    programs: tl.tensor,
    selections: tl.tensor,
    planes: tl.tensor,
    numbered: tl.tensor,
    block_tiles: tl.tensor,
    channels: tl.tensor,
    LABEL: tl.constexpr,
    IMAGE: tl.constexpr,
    LABEL_WORK: tl.constexpr,
    IMAGE_WORK: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Write one tile's bits, and add to its block's counts. Each row has `programs`; `channels` are the image's."""
    row, tile = words + start + (tl.program_id(0) // programs).to(tl.int64) * 17, tl.program_id(0) % programs
    if tile < tl.load(row + 13):
        height, width = tl.load(row + 11), tl.load(row + 12)
        first = tile.to(tl.int64) * TILE
        line = first // width
        x = (first % width).to(tl.int32) + tl.arange(0, TILE)
        y = (line % height).to(tl.int32) + x // width.to(tl.int32)
        z = (line // height).to(tl.int32) + y // height.to(tl.int32)
        x, y, live = x % width.to(tl.int32), y % height.to(tl.int32), z < tl.load(row + 10).to(tl.int32)

        image, valid, channel = _pointers(row + 5, z, y, x, IMAGE), z < 0, tile * 0
        threshold = tl.load(row + 16).to(tl.float64, bitcast=True).to(IMAGE_WORK)
        while channel < channels:
            valid |= read(image + channel * tl.load(row + 6), live, IMAGE).to(IMAGE_WORK) > threshold
            channel += 1

        label = _pointers(row, z, y, x, LABEL)
        block, pitch = (tile // block_tiles).to(tl.int64), block_tiles * TILE // 8
        bits = pointer_at(row + 14, tl.uint8) + (block * planes * pitch + tile % block_tiles * (TILE // 8))
        counts, plane = pointer_at(row + 15, tl.int32) + block * selections, tile * 0
        if numbered != 0:
            value = read(label, live, LABEL).to(LABEL_WORK)
            number = tl.where((value >= 0) & (value < selections), value, 0).to(tl.int32)
            code = tl.where(live & (valid | (tl.load(words + 4) == 0)) & (number == value), number + 1, 0)
            while plane < planes:
                _store_plane(bits + plane * pitch, (code >> plane) & 1, TILE)
                plane += 1
            highest = tl.max(code, 0)
            while highest > 0:  # a tile holds few of the classes
                tl.atomic_add(counts + (highest - 1), tl.sum((code == highest).to(tl.int32), 0), sem="relaxed")
                highest = tl.max(tl.where(code < highest, code, 0), 0)
        else:
            while plane < planes:
                selection = words + plane * 5
                tested, same = tl.load(selection), live
                while tested < tl.load(selection + 1):
                    voxels = read(label + tested * tl.load(row + 1), live, LABEL).to(LABEL_WORK)
                    same &= voxels == tl.load(selection + 2).to(LABEL_WORK)
                    tested += 1
                chosen = (same ^ (tl.load(selection + 3) == 0)) & live & (valid | (tl.load(selection + 4) == 0))
                _store_plane(bits + plane * pitch, chosen.to(tl.int32), TILE)
                tl.atomic_add(counts + plane, tl.sum(chosen.to(tl.int32), 0), sem="relaxed")
                plane += 1


def pack(masks: Masks) -> None:
    groups = _groups(masks)
    if not (groups and fallback.attempt("label counts", partial(_check_and_enqueue, masks, groups))):
        torch_backend.pack(masks)


def _groups(masks: Masks) -> dict[Dtypes, list[int]]:
    """The searches that share a launch. There are none if the kernel cannot read all."""
    groups = defaultdict(list)
    for number, (label, image, _) in enumerate(masks.searches):
        other = label if image is None else image
        if label.is_neg() or other.is_neg() or not 2 < label.ndim < 5 or max(label.shape) > launch.LONGEST_AXIS:
            return {}
        groups[label.dtype, torch.float32 if image is None else image.dtype].append(number)
    return groups if table.DTYPES.issuperset(itertools.chain(*groups)) else {}


def _check_and_enqueue(masks: Masks, groups: dict[Dtypes, list[int]]) -> None:
    for dtypes in groups:
        _check(dtypes, masks.memory.device)
    _enqueue(masks, groups)


def _enqueue(masks: Masks, groups: dict[Dtypes, list[int]]) -> None:
    device, block_tiles, image = masks.memory.device, masks.block // TILE_VOXELS, masks.searches[0].image
    order = list(itertools.chain(*groups.values()))
    rows = np.array([_row(masks.searches[number]) for number in order], np.int64)
    starts = np.array(masks.starts, np.int64)
    rows[:, 13] = np.diff(starts)[order] * block_tiles
    for column, part in ((14, masks.bits), (15, masks.counts)):
        rows[:, column] = part.data_ptr() + starts[order] * (part.stride(0) * part.itemsize)
    rows.view(np.float64)[:, 16] = [masks.searches[number].threshold for number in order]
    head = np.array(masks.selections, np.int64).ravel()
    words, done = transfer.upload_array(np.concatenate([head, rows.ravel()]), device), 0
    facts = len(masks.selections), masks.planes, int(masks.numbered), block_tiles, 0 if image is None else len(image)
    masks.counts.zero_()
    with launch.launching_on(device):
        for dtypes, group in groups.items():
            start, programs = len(head) + done * rows.shape[1], int(rows[done : done + len(group), 13].max())
            count[(len(group) * programs,)](words, start, programs, *facts, **_constants(dtypes))
            done += len(group)


def _row(search: Search) -> list[int]:
    """A search's row, with zeros after its sizes. A 2D label is a 3D one of one plane."""
    words, missing = [], 4 - search.label.ndim
    for tensor in search[:2]:
        strides = (0,) * search.label.ndim if tensor is None else tensor.stride()
        words += [0 if tensor is None else tensor.data_ptr(), strides[0], *[0] * missing, *strides[1:]]
    return [*words, *[1] * missing, *search.label.shape[1:], 0, 0, 0, 0]


@cache
def _constants(dtypes: Dtypes) -> dict[str, Any]:
    types = [launch.TYPES[dtype] for dtype in (*dtypes, *map(table.exact_work_dtype, dtypes))]
    constants = dict(zip(("LABEL", "IMAGE", "LABEL_WORK", "IMAGE_WORK"), types, strict=True))
    return constants | {"TILE": TILE_VOXELS, "num_warps": 4, "enable_fp_fusion": False}


@cache
def _check(dtypes: Dtypes, device: torch.device) -> None:
    """Raise unless the kernel for `dtypes` writes what torch does on the CPU, in both of its branches."""
    values = torch.from_numpy(np.random.default_rng(0).integers(0, 6, (2, 2, 5, 19, 23)))
    label, image = values[0].to(dtypes[0]), (values[1] // 3).to(dtypes[1])
    classes = [Selection(0, 1, number, equal=True, masked=True) for number in range(5)]
    sides = [Selection(1, 2, 0, equal=False, masked=False), Selection(0, 2, 0, equal=True, masked=True)]

    def searches(label: torch.Tensor, image: torch.Tensor) -> list[Search]:
        return [Search(label[:, 1:3].transpose(2, 3), image[:, 3:].transpose(2, 3), 0.0), Search(label, image, 0.0)]

    for selections in (classes, sides):
        found = Masks(searches(label.to(device), image.to(device)), selections, 2 * TILE_VOXELS)
        expected = Masks(searches(label, image), selections, found.block)
        _enqueue(found, _groups(found))
        torch_backend.pack(expected)
        if not torch.equal(found.memory.cpu(), expected.memory):
            raise RuntimeError("its self-test differs from torch's result")
