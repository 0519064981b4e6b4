"""Counts a label's voxels of several kinds, block by block, in one read of the label and its image."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import torch

from monai_gpu.backends import table
from monai_gpu.backends.numba_backend.compiling import inline, names, piece
from monai_gpu.backends.numba_backend.memory import Pointer, claim, load, on_stack, pointer, prefetch, store, unpack
from monai_gpu.backends.numba_backend.threads import call, threads_for
from monai_gpu.backends.numba_backend.tiles import doubles, words
from monai_gpu.backends.numba_backend.vectors import LANES, Vector, convert, sum_of_lanes, where
from monai_gpu.core.searches import COUNTED_BLOCK as BLOCK
from monai_gpu.core.searches import Search, Selection

_READABLE = table.DTYPES - {torch.bfloat16}
_BLOCKS_PER_CLAIM = 128
_SELECTION_WORDS = len(Selection._fields)


def count(search: Search, selections: Sequence[Selection]) -> np.ndarray | None:
    label, image, threshold = search
    tensors = [label] if image is None else [label, image]
    if not all(one.dtype in _READABLE and one.is_contiguous() and not one.is_neg() for one in tensors):
        return None
    voxels = label.numel() // len(label)
    blocks = voxels // BLOCK
    result = torch.empty((len(selections), blocks + 1), dtype=torch.int64, device=label.device)
    arguments = voxels, result, label, image, 0 if image is None else len(image), np.array([threshold], float)
    dtypes = label.dtype, torch.float32 if image is None else image.dtype
    counter = counter_of(*names(*dtypes, *map(table.exact_work_dtype, dtypes)))
    call(counter, threads_for(blocks // _BLOCKS_PER_CLAIM), *arguments, np.array(selections), len(selections))
    return result.numpy()


@inline
def _mark_above(voxels: Pointer, threshold: Vector, marks: Pointer, keep: bool) -> int:
    """Mark the block's voxels above `threshold`, and count the marks. Earlier ones stay if they are to `keep`."""
    total = convert(0, marks)
    for i in range(0, BLOCK, LANES):
        prefetch(voxels + (i + BLOCK))
        marked = where(load(voxels + i) > threshold, 1, load(marks + i) if keep else convert(0, marks))
        store(marks + i, marked)
        total = total + marked
    return sum_of_lanes(total)


@inline
def _count_equal(voxels: Pointer, pitch: int, channels: int, value: Vector, marks: Pointer) -> tuple[int, int]:
    """How many of the block's voxels have `value` in all `channels`, and how many of those are marked."""
    total = marked = convert(0, marks)
    for i in range(0, BLOCK, LANES):
        prefetch(voxels + (i + BLOCK))
        equal = load(voxels + i) == value
        for c in range(1, channels):
            equal = equal & (load(voxels + (c * pitch + i)) == value)
        total, marked = where(equal, total + 1, total), where(equal, marked + load(marks + i), marked)
    return sum_of_lanes(total), sum_of_lanes(marked)


@piece
def counter_of(label_dtype: str, image_dtype: str, label_work: str, image_work: str) -> Callable[..., None]:
    def run(address: int) -> None:
        _, pitch, result, label, image, channels, bound, selections, kinds = unpack(address, 9)
        labels, images = pointer(label, label_dtype, label_work), pointer(image, image_dtype, image_work)
        blocks, marks, threshold = pitch // BLOCK, on_stack(BLOCK, "int32"), convert(doubles(bound)[0], images)
        for _ in range(0, blocks, _BLOCKS_PER_CLAIM):
            first = claim(words(address)) * _BLOCKS_PER_CLAIM
            for block in range(first, min(first + _BLOCKS_PER_CLAIM, blocks)):
                marked = equal = marked_equal = 0
                for c in range(channels):
                    marked = _mark_above(images + (c * pitch + block * BLOCK), threshold, marks, c > 0)
                tested = (-1, -1, -1)
                for kind in range(kinds):
                    start, stop, value, wants_equal, masked = unpack(selections + 8 * kind * _SELECTION_WORDS, 5)
                    if (start, stop, value) != tested:  # foreground and background share a test
                        voxels, wanted = labels + (start * pitch + block * BLOCK), convert(value, labels)
                        if stop - start == 1:  # as a constant, which takes the loop over channels out
                            equal, marked_equal = _count_equal(voxels, pitch, 1, wanted, marks)
                        else:
                            equal, marked_equal = _count_equal(voxels, pitch, stop - start, wanted, marks)
                    tested = start, stop, value
                    found, among = (marked_equal, marked) if masked else (equal, BLOCK)
                    words(result)[kind * (blocks + 1) + block] = found if wants_equal else among - found

    return run
