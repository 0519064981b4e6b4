"""An item's way to the device: a worker packs it, and the main process keeps a copy that is never written to."""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from torch import Tensor

from monai_gpu.data.datasets.chains import DatasetChain
from monai_gpu.data.datasets.members import locate_all, reseeds_for_each_item, skip_item
from monai_gpu.data.datasets.plan import Plan
from monai_gpu.data.datasets.unfinished import Item
from monai_gpu.data.workers.reader import Reader
from monai_gpu.data.workers.tasks import Response, Task
from monai_gpu.tracing.origins import Origin
from monai_gpu.tracing.reading import Stored, can_trace
from monai_gpu.transforms.device import CopyToDevice, CopyToDeviced
from monai_gpu.utils import transfer
from monai_gpu.utils.arrays import from_numpy
from monai_gpu.utils.devices import supported_dtype
from monai_gpu.utils.generators import global_states, own_state
from monai_gpu.utils.memory import allocate
from monai_gpu.utils.objects import leaves, map_leaves, rebuilt
from monai_gpu.utils.profiling import profiled

_SMALL = 4096  # bytes; classes and boxes are stacked on the host, and cross in one piece for the whole batch
_NARROW = (torch.uint8, torch.int8, torch.int16, torch.uint16, torch.int32)
_BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
_WIDE = (torch.int16, torch.int32, torch.int64, torch.float16, torch.bfloat16, torch.float32, torch.float64)
_CHUNK = 1 << 18  # voxels: they stay in the cache, and an image with fractions is given up at the first that has one
_CUDA_GRANULE = 512  # bytes; the allocator rounds up to it
_SAFE = (Stored, Tensor, np.ndarray, str, int, float, type(None), np.generic)  # immutable, or copied by the engine


@dataclass(slots=True)
class CacheHit:
    """Stands for an item that is on the device already: in a task, and then as its sample."""

    index: Any
    number: int


@dataclass
class PackedItem:
    """In a task it asks for the item at `index` to be packed. It comes back filled in, as the sample.

    Attributes:
        key: the item's in the cache.
        sample: has a `Stored` in the place of each array that the tail would make a volume of.
        moving: those of them that go to the device.
        drew_from: names a generator that went into it.
    """

    index: Any
    key: Any = None
    sample: Any = None
    moving: list[Stored] = field(default_factory=list)
    drew_from: str | None = None


def copied_by(chain: DatasetChain) -> tuple[tuple[Hashable, ...] | None, int]:
    """The keys that a chain's boundary copies, or None for all, and how many levels of lists hold samples."""
    if chain.boundary is not None and type(chain.boundary) not in (CopyToDevice, CopyToDeviced):
        raise TypeError(
            f"The loader cannot keep items on the device for {type(chain.boundary).__name__}, which may do more "
            "than copy. Use CopyToDeviced itself, and put the rest in a step before or after it."
        )
    return getattr(chain.boundary, "keys", None), int(chain.compose.map_items)


def _packed(sample: Any, keys: tuple[Hashable, ...] | None, depth: int, moving: list[Stored]) -> Any:
    """The sample of a `PackedItem`. Adds to its `moving`."""

    def pack(value: Any, key: Hashable, moves: bool) -> Any:
        if not can_trace(value) or (isinstance(value, np.ndarray) and not moves):
            return value
        if value.ndim < 3 and (value.nbytes < _SMALL or str(key).endswith("_indices")):  # the host picks crop centres
            return value
        stored = Stored.of(from_numpy(value) if isinstance(value, np.ndarray) else value)
        stored.voxels = (narrowed(stored.voxels) if value.ndim > 2 else stored.voxels).contiguous()
        moving.extend([stored] if moves else [])
        return stored

    if isinstance(sample, list | tuple) and depth:
        pair = isinstance(sample, tuple)  # its chain runs on the first part and on images, not on classes
        parts = ((one, pair and k and getattr(one, "ndim", 0) < 3) for k, one in enumerate(sample))
        return rebuilt(sample, [one if is_class else _packed(one, keys, depth - 1, moving) for one, is_class in parts])
    if isinstance(sample, dict) and (keys is not None or type(sample) is dict):
        packed = copy.copy(sample)
        packed.update({key: pack(value, key, keys is None or key in keys) for key, value in sample.items()})
        return packed
    return pack(sample, None, keys is None)


def narrowed(tensor: Tensor) -> Tensor:
    """``tensor`` in the smallest integer dtype that converts back to the very same bits, or else as it is.

    A fraction, NaN, an infinity or -0.0 anywhere rules that out.
    """
    if tensor.dtype not in _WIDE or not tensor.is_cpu or tensor.numel() == 0 or tensor.requires_grad:
        return tensor
    order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    ordered = tensor.permute(order)
    flat = ordered.reshape(-1)
    low, high = (bound.item() for bound in torch.aminmax(flat))
    smaller = (dtype for dtype in _NARROW if dtype.itemsize < tensor.dtype.itemsize)
    dtype = next((one for one in smaller if torch.iinfo(one).min <= low and high <= torch.iinfo(one).max), None)
    if dtype is None:
        return tensor
    result, bits = torch.empty(len(flat), dtype=dtype, device="cpu"), _BITS[tensor.dtype.itemsize]
    for wide, narrow in zip(flat.split(_CHUNK), result.split(_CHUNK), strict=True):
        if not torch.equal(narrow.copy_(wide).to(wide.dtype).view(bits), wide.view(bits)):
            return tensor
    return result.view(ordered.shape).permute([order.index(axis) for axis in range(tensor.ndim)])


class PackingReader(Reader):
    """Reads tasks that may have a `CacheHit` or a `PackedItem` in the place of an index.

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
        whole, plan, hits = Response(), self.plan, [one.index for one in task if type(one) is CacheHit]
        items, places = [], iter(locate_all(plan.dataset, hits))
        for asked in task:
            if type(asked) is CacheHit:
                items.append(self._hit(asked, next(places)[0]))
                continue
            index, before = (asked.index, self._states()) if type(asked) is PackedItem else (asked, None)
            with nullcontext() if self.owns_globals else self._around():
                response = super().read([index], cancelled)
            if not response.items:
                return response
            items.append(item := response.items[0])
            if before is not None and not self.reading.settled:  # or the item has been through its tail
                drew_from = next((name for name, state in self._states().items() if state != before[name]), None)
                chain = plan.cut_chains[0] if item.tail is None else plan.appended or plan.chains[item.tail]
                with self._gate():
                    sample = _packed(item.sample, *copied_by(chain), moving := list[Stored]())
                item.sample = PackedItem(index, asked.key, sample, moving, drew_from)
            whole.deferred += response.deferred
            whole.seconds += response.seconds
            whole.marks |= response.marks
            whole.starts |= response.starts
        if hits and self._marker is not None:
            with self._turn:
                whole.marks |= self._marker(self._outer)
        whole.items, whole.used = items, [chain.number for chain in plan.cut_chains]
        whole.starts, self.reading.starts = whole.starts | self.reading.starts, {}
        return whole

    def _hit(self, hit: CacheHit, member: Any) -> Item:
        chain = self.plan.appended or self.way(member).chain
        if chain is None or chain.cut is None:
            return Item(hit, hit.index)
        with self._turn:
            seed = skip_item(member)
        return Item(hit, hit.index, chain.number, None if chain is self.plan.appended else seed)

    def _states(self) -> dict[str, Any]:
        """Of the generators that the user's code before the boundary may draw from, and no other thread does."""
        if not self.plan.reads_users_code:
            return {}
        slots = {name: slot for name, slot in self.plan.shared.slots.items() if not reseeds_for_each_item(slot.holder)}
        with self._turn:
            states = {f"its generator `{name}`": own_state(slot.generator) for name, slot in slots.items()}
        is_alone = self.reading.copies.settings is None
        return states | {f"the global generator of `{name}`": one for name, one in global_states().items() if is_alone}


class Resident:
    """A packed item, copied to memory of its own: a view would keep a worker's whole message, and its file, alive.

    Make it and read it on one stream. It shares its `Origin`s with the packed item, so that what a label crop finds
    there on the host, without waiting for the device, holds for both.

    Args:
        memory: bytes of a CUDA device, at least as many as `size_of` says, to hold the arrays that go there.
    """

    def __init__(self, packed: PackedItem, device: torch.device, memory: Tensor | None = None) -> None:
        self.nbytes, moving = sum(size_of(packed, device)), set(map(id, packed.moving))
        self._origins: list[Origin] = []

        def keep(leaf: Any) -> Any:
            nonlocal memory
            if type(leaf) is not Stored:
                return _own(leaf)
            leaf.origin = Origin()
            self._origins.append(leaf.origin)
            if memory is not None and id(leaf) in moving:
                voxels, memory = transfer.copy_into(memory, leaf.voxels), memory[_aligned(leaf.voxels) :]
            else:
                voxels = _place(leaf.voxels, device if id(leaf) in moving else leaf.voxels.device)
            return replace(leaf, voxels=voxels, state=map_leaves(_own, leaf.state))

        with profiled("monai_gpu.copy"):
            self._sample = map_leaves(keep, packed.sample)
        self._is_safe = all(isinstance(leaf, _SAFE) for leaf in leaves(self._sample))

    def sample(self) -> Any:
        """The item, for one batch."""
        if self._is_safe:
            return self._sample
        return map_leaves(lambda leaf: leaf if isinstance(leaf, _SAFE) else _own(leaf), self._sample)

    @property
    def location_bytes(self) -> int:
        return sum([mask.nbytes for origin in self._origins for masks in origin.answers.values() for mask in masks])


def size_of(packed: PackedItem, device: torch.device) -> tuple[int, int]:
    """The bytes of a packed item's arrays on a CUDA device, and elsewhere. Those count too, or nothing limits them."""
    parts = [leaf.voxels if type(leaf) is Stored else leaf for leaf in leaves(packed.sample)]
    arrays = [one for one in parts if isinstance(one, np.ndarray) or can_trace(one)]
    on_cuda = [stored.voxels for stored in packed.moving if device.type == "cuda"]
    return sum(map(_aligned, on_cuda)), sum(one.nbytes for one in arrays) - sum(one.nbytes for one in on_cuda)


def _aligned(voxels: Tensor) -> int:
    return -(-voxels.nbytes // _CUDA_GRANULE) * _CUDA_GRANULE


def is_out_of_memory(error: BaseException) -> bool:
    """Whether ``error`` says that an allocation failed. Only CUDA has a type for it."""
    said = isinstance(error, RuntimeError) and any(s in str(error) for s in ("out of memory", "can't allocate memory"))
    return said or isinstance(error, MemoryError | torch.cuda.OutOfMemoryError)


def _place(voxels: Tensor, device: torch.device) -> Tensor:
    voxels = voxels.to(supported_dtype(voxels.dtype, device))
    if voxels.device == device:
        return allocate(tuple(voxels.shape), voxels.dtype, device).copy_(voxels)
    return transfer.upload([voxels], device)[0]


def _own(leaf: Any) -> Any:
    if isinstance(leaf, MetaTensor):
        twin = leaf.as_subclass(Tensor).clone().as_subclass(type(leaf))
        vars(twin).update(map_leaves(_own, vars(leaf)))
        return twin
    if isinstance(leaf, Tensor):
        return leaf.clone()
    try:
        return copy.deepcopy(leaf)
    except TypeError:  # an open file or a lock, which is no data
        return leaf
