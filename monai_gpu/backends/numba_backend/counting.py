"""Counts a label's voxels of several kinds, block by block, in one read of the label and its image."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch

from monai_gpu.backends import table
from monai_gpu.backends.numba_backend.compiling import inline, names, piece
from monai_gpu.backends.numba_backend.memory import address_of, claim, load, on_stack, pointer, prefetch, store
from monai_gpu.backends.numba_backend.threads import call, threads_for
from monai_gpu.backends.numba_backend.tiles import words
from monai_gpu.backends.numba_backend.vectors import LANES, convert, sum_of_lanes, where
from monai_gpu.core.ops import Selection
from monai_gpu.core.searches import COUNTED_BLOCK as BLOCK
from monai_gpu.core.searches import Search

_READABLE = table.DTYPES - {torch.bfloat16}
_BLOCKS_PER_CLAIM = 128

# A request. Its selections follow, each with the fields of a `Selection`.
_CLAIMED, _VOXELS, _BLOCKS, _RESULT, _LABEL, _IMAGE, _IMAGE_CHANNELS, _KINDS, _THRESHOLD, _SELECTIONS = range(10)
_START, _STOP, _VALUE, _EQUAL, _MASKED, _SELECTION_WORDS = range(6)


def count(search: Search, selections: Sequence[Selection]) -> np.ndarray | None:
    label, image, threshold = search
    tensors = [label] if image is None else [label, image]
    if not all(one.dtype in _READABLE and one.is_contiguous() and not one.is_neg() for one in tensors):
        return None
    voxels = label.numel() // len(label)
    blocks = voxels // BLOCK
    result = torch.empty((len(selections), blocks + 1), dtype=torch.int64, device=label.device)
    head = 0, voxels, blocks, result, label, image, 0 if image is None else len(image), len(selections)
    dtypes = label.dtype, torch.float32 if image is None else image.dtype
    counter = counter_of(*names(*dtypes, *map(table.exact_work_dtype, dtypes)))
    call(counter, threads_for(blocks // _BLOCKS_PER_CLAIM), *head, float(threshold), *map(int, chain(*selections)))
    return result.numpy()


@inline
def _mark_above(voxels: Any, threshold: Any, marks: Any, keep: bool) -> int:
    """Mark the block's voxels above `threshold`, and count the marks. Earlier ones stay if they are to `keep`."""
    total = convert(0, marks)
    for i in range(0, BLOCK, LANES):
        prefetch(address_of(voxels + (i + BLOCK)))
        marked = where(load(voxels + i) > threshold, 1, load(marks + i) if keep else convert(0, marks))
        store(marks + i, marked)
        total = total + marked
    return sum_of_lanes(total)


@inline
def _count_equal(voxels: Any, pitch: int, channels: int, value: Any, marks: Any) -> tuple[int, int]:
    """How many of the block's voxels have `value` in all `channels`, and how many of those are marked."""
    total = marked = convert(0, marks)
    for i in range(0, BLOCK, LANES):
        prefetch(address_of(voxels + (i + BLOCK)))
        equal = load(voxels + i) == value
        for c in range(1, channels):
            equal = equal & (load(voxels + (c * pitch + i)) == value)
        total, marked = where(equal, total + 1, total), where(equal, marked + load(marks + i), marked)
    return sum_of_lanes(total), sum_of_lanes(marked)


@piece
def counter_of(label_dtype: str, image_dtype: str, label_work: str, image_work: str) -> Callable[..., None]:
    def run(address: int) -> None:
        request, marks = words(address), on_stack(BLOCK, "int32")
        blocks, pitch = request[_BLOCKS], request[_VOXELS]
        labels = pointer(request[_LABEL], label_dtype, label_work)
        images = pointer(request[_IMAGE], image_dtype, image_work)
        threshold = convert(pointer(address, "float64", "float64")[_THRESHOLD], images)
        for _ in range(0, blocks, _BLOCKS_PER_CLAIM):
            first = claim(request + _CLAIMED) * _BLOCKS_PER_CLAIM
            for block in range(first, min(first + _BLOCKS_PER_CLAIM, blocks)):
                marked = equal = marked_equal = 0
                for c in range(request[_IMAGE_CHANNELS]):
                    marked = _mark_above(images + (c * pitch + block * BLOCK), threshold, marks, c > 0)
                tested = (-1, -1, -1)
                for kind in range(request[_KINDS]):
                    selection = request + (_SELECTIONS + kind * _SELECTION_WORDS)
                    start, stop, value = selection[_START], selection[_STOP], selection[_VALUE]
                    if (start, stop, value) != tested:  # foreground and background share a test
                        voxels = labels + (start * pitch + block * BLOCK)
                        equal, marked_equal = _count_equal(voxels, pitch, stop - start, convert(value, labels), marks)
                    tested = start, stop, value
                    found, among = (marked_equal, marked) if selection[_MASKED] else (equal, BLOCK)
                    words(request[_RESULT])[kind * (blocks + 1) + block] = found if selection[_EQUAL] else among - found

    return run
