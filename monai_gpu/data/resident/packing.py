"""The workers' share of keeping an item: find what goes to the device, and make it small."""

from __future__ import annotations

import copy
import multiprocessing
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from monai_gpu.data.datasets.members import locate_all, skip_item
from monai_gpu.data.datasets.split import SplitDataset
from monai_gpu.data.device.tail import Tail
from monai_gpu.data.resident.narrowing import narrowed
from monai_gpu.data.workers.pausing import defer_pauses
from monai_gpu.data.workers.reader import Item, Reader, Response, Task
from monai_gpu.tracing.reading import Stored, can_trace
from monai_gpu.transforms.device import CopyToDevice, CopyToDeviced
from monai_gpu.utils.arrays import from_numpy
from monai_gpu.utils.generators import global_states

_SMALL = 4096  # bytes; classes and boxes are stacked on the host, and cross in one piece for the whole batch


@dataclass
class Packed:
    """An array of an item: its voxels, the dtype that they stand for, and whether they belong on the device.

    Attributes:
        kind, state: as in `Stored`.
    """

    voxels: Tensor
    dtype: torch.dtype
    kind: type
    state: dict[str, Any] | None
    moves: bool


@dataclass(frozen=True)
class Placement:
    """What a tail's boundary copies.

    Attributes:
        keys: its keys, or None for all.
        depth: how many levels of lists hold samples.
    """

    keys: tuple[Hashable, ...] | None
    depth: int

    @staticmethod
    def of(tail: Tail) -> Placement:
        if tail.boundary is not None and type(tail.boundary) not in (CopyToDevice, CopyToDeviced):
            raise TypeError(
                f"The loader cannot keep items on the device for {type(tail.boundary).__name__}, which may do more "
                "than copy. Use CopyToDeviced itself, and put the rest in a step before or after it."
            )
        return Placement(getattr(tail.boundary, "keys", None), tail.map_items)

    def pack(self, sample: Any, level: int = 0) -> Any:
        """``sample`` with `Packed` in the place of each array that the tail would make a volume of."""
        if isinstance(sample, list | tuple) and level < self.depth:
            pair = isinstance(sample, tuple)  # its chain runs on the first part and on images, not on classes
            parts = [
                part if pair and k and getattr(part, "ndim", 0) < 3 else self.pack(part, level + 1)
                for k, part in enumerate(sample)
            ]
            return getattr(sample, "_make", type(sample))(parts)
        if isinstance(sample, dict) and (self.keys is not None or type(sample) is dict):
            packed = copy.copy(sample)
            packed.update(
                {key: _pack(value, self.keys is None or key in self.keys, key) for key, value in sample.items()}
            )
            return packed
        return _pack(sample, self.keys is None, None)


def _pack(value: Any, moves: bool, key: Hashable) -> Any:
    if not can_trace(value) or (isinstance(value, np.ndarray) and not moves):
        return value
    if value.ndim < 3 and (value.nbytes < _SMALL or str(key).endswith("_indices")):  # the host picks crop centres
        return value
    stored = Stored.of(from_numpy(value) if isinstance(value, np.ndarray) else value)
    voxels = narrowed(stored.voxels) if stored.voxels.ndim > 2 else stored.voxels
    return Packed(voxels.contiguous(), stored.dtype, stored.kind, stored.state, moves)


class Request(list[Any]):
    """A task that says which of its items need no reading, and which are to be packed.

    Attributes:
        hits: by position, what to answer in the place of an item that is on the device already.
        wanted: the positions of the items to pack.
        placements: one for each tail.
    """

    def __init__(self, indices: Iterable[Any], placements: list[Placement]) -> None:
        super().__init__(indices)
        self.placements = placements
        self.hits: dict[int, CacheHit] = {}
        self.wanted: set[int] = set()


class CacheHit(int):
    """Stands in for an item that is on the device, by a number."""

    __slots__ = ()


@dataclass
class PackedItem:
    """A packed item. ``drew_from`` names a global generator that was used in making it, if that can be known."""

    sample: Any
    drew_from: str | None


class PackingReader(Reader):
    """Answers a `Request` with a `CacheHit`, a `PackedItem` or a plain sample for each item."""

    def __init__(self, split: SplitDataset, batched: bool = True) -> None:
        super().__init__(split, collate=None, drop_last=False, batched=batched)
        self._made_in = multiprocessing.current_process().pid

    def read(self, task: Task, cancelled: Callable[[], bool]) -> Response | None:
        assert isinstance(task, Request)
        whole = Response([], None, [], 0.0)
        items: list[Item] = []
        places = iter(locate_all(self.split.dataset, [task[position] for position in task.hits]))
        for position, index in enumerate(task):
            if position in task.hits:
                member = next(places)[0]
                seed, tail = skip_item(member), self._tails[id(member)]
                items.append(Item(task.hits[position], index, tail, None if tail is None else seed))
                continue
            wanted = position in task.wanted
            before = self._global_states() if wanted else {}
            response = super().read([index], cancelled)
            if response is None or not response.items:
                return None
            item = response.items[0]
            if wanted:
                drew_from = next((name for name, state in self._global_states().items() if state != before[name]), None)
                with defer_pauses():
                    item.sample = PackedItem(task.placements[item.tail or 0].pack(item.sample), drew_from)
            items.append(item)
            whole.deferred += response.deferred
            whole.seconds += response.seconds
        whole.items = items
        return whole

    def _global_states(self) -> dict[str, Any]:
        if multiprocessing.current_process().pid == self._made_in:
            return {}  # a thread shares them with the training loop, so a change says nothing
        return global_states()
