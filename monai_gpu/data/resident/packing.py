"""The workers' share of keeping an item: find what goes to the device, and make it small."""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from monai_gpu.data.datasets.cuts import DatasetChain
from monai_gpu.data.datasets.members import locate_all, reseeds_for_each_item, skip_item
from monai_gpu.data.datasets.plan import Plan
from monai_gpu.data.resident.narrowing import narrowed
from monai_gpu.data.workers.reader import Reader
from monai_gpu.data.workers.tasks import Item, Response, Task
from monai_gpu.tracing.reading import Stored, can_trace
from monai_gpu.transforms.device import CopyToDevice, CopyToDeviced
from monai_gpu.utils.arrays import from_numpy
from monai_gpu.utils.generators import global_states, own_state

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
    def of(chain: DatasetChain) -> Placement:
        if chain.boundary is not None and type(chain.boundary) not in (CopyToDevice, CopyToDeviced):
            raise TypeError(
                f"The loader cannot keep items on the device for {type(chain.boundary).__name__}, which may do more "
                "than copy. Use CopyToDeviced itself, and put the rest in a step before or after it."
            )
        return Placement(getattr(chain.boundary, "keys", None), int(chain.compose.map_items))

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
    """

    def __init__(self, indices: Iterable[Any]) -> None:
        super().__init__(indices)
        self.hits: dict[int, CacheHit] = {}
        self.wanted: set[int] = set()


class CacheHit(int):
    """Stands in for an item that is on the device, by a number."""

    __slots__ = ()


@dataclass
class PackedItem:
    """A packed item. ``drew_from`` names a generator that was used in making it, if that can be known."""

    sample: Any
    drew_from: str | None


class PackingReader(Reader):
    """Answers a `Request` with a `CacheHit`, a `PackedItem` or a plain sample for each item.

    Args:
        around: gives the context for reading an item in the main process.
    """

    def __init__(
        self, plan: Plan, batched: bool = True, around: Callable[[], AbstractContextManager[Any]] = nullcontext
    ) -> None:
        super().__init__(plan, collate=None, batched=batched)
        self._around = around

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_around": nullcontext}

    def read(self, task: Task, cancelled: Callable[[], bool]) -> Response:
        assert isinstance(task, Request)
        whole, plan = Response(), self.plan
        items: list[Item] = []
        places = iter(locate_all(plan.dataset, [task[position] for position in task.hits]))
        for position, index in enumerate(task):
            if position in task.hits:
                items.append(self._hit(task.hits[position], index, next(places)[0]))
                continue
            before = self._states() if position in task.wanted else None
            with nullcontext() if self.owns_globals else self._around():
                response = super().read([index], cancelled)
            if not response.items:
                return response
            items.append(item := response.items[0])
            if before is not None and not self.reading.settled:  # or the item has been through its tail
                drew_from = next((name for name, state in self._states().items() if state != before[name]), None)
                chain = plan.cut_chains[0] if item.tail is None else plan.appended or plan.chains[item.tail]
                with self._gate():
                    item.sample = PackedItem(Placement.of(chain).pack(item.sample), drew_from)
            whole.deferred += response.deferred
            whole.seconds += response.seconds
            whole.marks |= response.marks
            whole.starts |= response.starts
        if task.hits and self._marker is not None:
            with self._turn:
                whole.marks |= self._marker(self._outer)
        whole.items, whole.used = items, [chain.number for chain in plan.cut_chains]
        whole.starts, self.reading.starts = whole.starts | self.reading.starts, {}
        return whole

    def _hit(self, hit: CacheHit, index: Any, member: Any) -> Item:
        chain = self.plan.appended or self.way(member).chain
        if chain is None or chain.cut is None:
            return Item(hit, index)
        with self._turn:
            seed = skip_item(member)
        return Item(hit, index, chain.number, None if chain is self.plan.appended else seed)

    def _states(self) -> dict[str, Any]:
        """Of the generators that the user's code before the boundary may draw from, and no other thread does."""
        if not self.plan.reads_users_code:
            return {}
        slots = {name: slot for name, slot in self.plan.shared.slots.items() if not reseeds_for_each_item(slot.holder)}
        with self._turn:
            states = {f"its generator `{name}`": own_state(slot.generator) for name, slot in slots.items()}
        is_alone = self.reading.copies.settings is None
        return states | {f"the global generator of `{name}`": one for name, one in global_states().items() if is_alone}
