"""The device cache: which items stay on the device, in what memory, and how an epoch reads around them."""

from __future__ import annotations

import contextlib
import itertools
import operator
import threading
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from monai.data import ImageDataset, ImageReader, get_track_meta
from torch import Tensor
from torch.utils.data import Subset

from monai_gpu.data.datasets.members import locate_all, records_of, reseeds_for_each_item
from monai_gpu.data.datasets.plan import Plan
from monai_gpu.data.datasets.snapshot import Snapshot
from monai_gpu.data.datasets.unfinished import Item
from monai_gpu.data.device.batch_maker import BatchMaker
from monai_gpu.data.device.streams import lasting_memory
from monai_gpu.data.device.tail import Tails
from monai_gpu.data.resident.item import CacheHit, PackedItem, Resident, copied_by, is_out_of_memory, size_of
from monai_gpu.data.workers.tasks import Task
from monai_gpu.utils.memory import format_size
from monai_gpu.utils.objects import Opaque, attributes_of
from monai_gpu.utils.settings import Settings

_STEP = 2 << 20
_SMALLEST, _LARGEST = 20 << 20, 512 << 20  # of the blocks that items share
_ALONE = 20 * _STEP  # rounding costs an item of this size less than sharing a block would
_GROWTH = 8  # a new block is this fraction of all the others, so that a small dataset leaves little of it unused
_FEW = 64  # entries of a list whose own entries the walk over objects yields
_KEPT_AFTER_OOM = 0.8  # a device that the cache has filled to the brim has no room for a batch
_DRAWS = "draws before the boundary"

Key = tuple[int, Hashable]
"""A member of the dataset, by its id, and an index into it. A `Subset` may change its indices without harm."""


@dataclass(eq=False)
class Block:
    """Memory on a CUDA device, of which so many `items` have `used` the first bytes. It is freed with the last of them.

    torch serves a tensor of 1 to 10 MiB from a segment of 20 MiB, and rounds a larger one up to 2 MiB. Items of their
    own would so take up to twice their size. Blocks are whole segments, so the budget counts what is really taken.
    """

    memory: Tensor
    used: int = 0
    items: int = 0


class _Entry(NamedTuple):
    resident: Resident
    block: Block | None
    others: int  # bytes outside of the block
    record: list[Any]


class DeviceCache(Opaque):
    """The items that fit into ``budget`` bytes, first come, first kept. Under shuffling no eviction would hit more.

    Attributes:
        refused: items that are not worth packing again.
        location_bytes: of the items that have foreground locations.
        filling: False once the device has run out of memory.
    """

    def __init__(self, budget: int, maker: BatchMaker) -> None:
        assert maker.target is not None
        self.budget, self.device, self._plan = budget, maker.target, maker.plan
        self._snapshot = made_from(maker, budget)  # it also keeps the members, and so their ids, alive
        self._settings: Settings | None = Settings(_deciding(maker.plan))
        self._lock = threading.RLock()  # two epochs may run at once
        self.entries: dict[Key, _Entry] = {}
        self.refused: set[Key] = set()
        self.location_bytes: dict[Key, int] = {}
        self._blocks: list[Block] = []
        self.nbytes, self.filling = 0, True

    def fits(self, budget: int, maker: BatchMaker) -> bool:
        """Whether a new cache would come to hold the same."""
        is_unchanged = self._settings is not None and not self._settings.changed()
        return is_unchanged and self._snapshot.matches(made_from(maker, budget))

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Around a read in this process. What that changes itself, such as an open file, is no new setting."""
        is_unchanged = self._settings is not None and not self._settings.changed()
        yield
        self._settings = Settings(_deciding(self._plan)) if is_unchanged else None

    def add(self, packed: PackedItem, record: list[Any]) -> None:
        """Keep an item, if there is room."""
        with self._lock:
            if (key := packed.key) in self.entries or not self.filling:
                return
            size, others = size_of(packed, self.device)
            room = self.budget - self.nbytes - others
            block = self._block_for(size, others, room) if size and room >= 0 else None
            if room < 0 or (size and block is None):
                self.refused.add(key)
                return
            resident = Resident(packed, self.device, block.memory[block.used :] if block else None)
            self.entries[key] = _Entry(resident, block, others, record)  # only now, as the copy may fail
            self.nbytes += others
            if block is not None:
                if not block.items:
                    self._blocks.append(block)
                    self.nbytes += len(block.memory)
                block.used, block.items = block.used + size, block.items + 1

    def _block_for(self, size: int, others: int, room: int) -> Block | None:
        """One that has `size` bytes left, or else a new one within the `room` that the item's `others` leave."""
        if block := next((one for one in self._blocks if one.used + size <= len(one.memory)), None):
            return block
        count = 1 if size >= _ALONE else -(-min(max(self.nbytes // _GROWTH, _SMALLEST), _LARGEST) // size)
        length = -(-count * size // _STEP) * _STEP
        share = (room + others) * size // (size + others)  # the block's items need room for their other bytes too
        if share < _SMALLEST:
            length = 0 if self._blocks else share  # a budget under one segment can only be taken at its word
        elif share - length < _SMALLEST:
            length = share // _STEP * _STEP
        return Block(lasting_memory(length, self.device)) if length >= size else None

    def drop(self, key: Key) -> None:
        with self._lock:
            if (entry := self.entries.pop(key, None)) is None:
                return
            self.location_bytes.pop(key, None)
            self.nbytes -= entry.others
            if (block := entry.block) is not None:
                block.items -= 1
                if not block.items:
                    self._blocks.remove(block)
                    self.nbytes -= len(block.memory)

    def back_off(self) -> None:
        """Stop filling, and give some memory back. A block goes as a whole, so the first stays unless this recurs."""
        with self._lock:
            was_filling, self.filling, reached = self.filling, False, self.nbytes
            for key, entry in reversed(list(self.entries.items())):
                is_spared = was_filling and entry.block in self._blocks[:1]
                if self.nbytes >= _KEPT_AFTER_OOM * reached and not is_spared:
                    self.drop(key)
        if was_filling:
            warnings.warn(
                f"{self.device} ran out of memory when device_cache held {format_size(reached)} of its "
                f"{format_size(self.budget)}. It stops filling and keeps {format_size(self.nbytes)}; the other "
                "items are read in every epoch. Lower device_cache to leave the model more room.",
                stacklevel=1,
            )

    def close(self) -> None:
        with self._lock:
            self.filling = False
            for key in list(self.entries):
                self.drop(key)


def made_from(maker: BatchMaker, sizes: Any, indices: bool = False) -> Snapshot:
    """What must stay the same for kept items to be of use. That includes the `indices` of subsets, if asked."""
    plan = maker.plan
    settings = sizes, maker.target, list(map(copied_by, plan.cut_chains)), get_track_meta()
    heads = [step for chain in plan.by_compose.values() for step in chain.steps[: chain.start]]
    return Snapshot(plan.dataset, indices=indices, settings=settings, objects=heads)


def _deciding(plan: Plan) -> list[Any]:
    """What the items depend on, besides the lists that have an entry for each."""
    columns = [vars(member)[name] for member in plan.members for name in _columns(member)]
    lists = {id(part) for column in columns for part in (column, *column[:_FEW])}
    selections = {id(part) for one in plan.datasets if isinstance(one, Subset) for part in (one, one.indices)}
    left_out = lists | selections | {id(one) for one in plan.datasets if reseeds_for_each_item(one)}
    own = [part for part in plan.outside if not callable(part) and id(part) not in left_out]
    steps = [*plan.loose, *(part for chain in plan.by_compose.values() for part in chain.reached_by(chain.head))]
    return [*own, *(part for part in steps if not isinstance(part, ImageReader))]  # a reader notes its last file


def _columns(member: Any) -> list[str]:
    size = len(member) if hasattr(member, "__len__") else None
    return [name for name, value in attributes_of(member).items() if type(value) is list and len(value) == size]


class CacheEpoch(Opaque):
    """One epoch's use of the cache. Hits go through the workers as hits, so order and seeds stay as they were."""

    def __init__(self, cache: DeviceCache, maker: BatchMaker) -> None:
        self._cache, self._dataset, self._stats, self.reading = cache, maker.plan.dataset, maker.stats, cache.reading
        maker.through, self._reported = self.make_batch, maker.reported
        self._members = {id(member): member for member in maker.plan.members}
        self._records = {number: records_of(member, _columns(member)) for number, member in self._members.items()}
        self._promised: dict[int, tuple[Key, Resident]] = {}
        self._numbers = itertools.count()
        # A list of files may have been edited or shuffled in place.
        for key, kept in list(cache.entries.items()):
            if list(map(id, kept.record)) != list(map(id, self._record(key))):
                cache.drop(key)
        self._report([])

    def holds_everything(self) -> bool:
        """Whether every item is resident. The workers of an `ImageDataset` still draw its seeds."""
        if not self._cache.entries or any(isinstance(member, ImageDataset) for member in self._members.values()):
            return False
        size = len(self._dataset) if hasattr(self._dataset, "__len__") else None
        return size is not None and all(key in self._cache.entries for key in self._keys(range(size)))

    def request(self, task: Task) -> Task:
        """What a `PackingReader` gets of `task`."""
        cache, asked = self._cache, list(task)
        for position, key in enumerate(self._keys(task)):
            if key is not None and (entry := cache.entries.get(key)):
                self._promised[number := next(self._numbers)] = key, entry.resident
                asked[position] = CacheHit(task[position], number)
            elif key is not None and cache.filling and key not in cache.refused:
                asked[position] = PackedItem(task[position], key)
        return asked

    def make_batch(self, items: list[Item], run: Callable[[list[Item]], Any], tails: Tails) -> Any:
        """Keep what is offered and fits, and make the batch with ``run``."""
        numbers = [item.sample.number for item in items if type(item.sample) is CacheHit]
        hits = {number: self._promised.pop(number) for number in numbers}
        offered = [item.sample for item in items if type(item.sample) is PackedItem]
        self._stats.cache_hits += len(hits)
        self._stats.cache_misses += len(items) - len(hits)
        rewind = tails.checkpoint({item.tail for item in items if item.tail is not None}) if offered else None

        def fetch(sample: Any) -> Any:
            if type(sample) is CacheHit:
                return hits[sample.number][1].sample()
            return sample.sample if type(sample) is PackedItem else sample

        while True:
            try:
                for packed in offered:
                    self._keep(packed)
                batch = run([Item(fetch(item.sample), item.index, item.tail, item.seed) for item in items])
                break
            except Exception as error:
                if rewind is None or not (is_out_of_memory(error) and (self._cache.entries or self._cache.filling)):
                    raise
            self._cache.back_off()  # out here, where the traceback no longer holds the failed batch
            rewind()
        self._report([key for key, _ in hits.values()] + [packed.key for packed in offered])
        return batch

    def _keep(self, packed: PackedItem) -> None:
        if packed.drew_from is None:
            self._cache.add(packed, self._record(packed.key))
            return
        self._cache.refused.add(packed.key)
        if _DRAWS not in self._reported:
            self._reported.add(_DRAWS)
            warnings.warn(
                f"{type(self._members[packed.key[0]]).__name__} drew from {packed.drew_from} before the "
                "copy to the device. device_cache does not keep such items, as that would freeze the draws. Move the "
                "random code after CopyToDeviced, or into device_transform.",
                stacklevel=1,
            )

    def _keys(self, indices: Sequence[Any]) -> list[Key | None]:
        with contextlib.suppress(Exception):  # a bad index is for the reader to report
            places = locate_all(self._dataset, indices)
            keys = [(id(member), k if isinstance(k, (int, str, bytes)) else operator.index(k)) for member, k in places]
            return [key if key[0] in self._members else None for key in keys]
        return [None] * len(indices)

    def _record(self, key: Key) -> list[Any]:
        """The objects that an item was made from when the epoch began, which is what worker processes see."""
        records, index = self._records.get(key[0], []), key[1]
        return [*records[index]] if isinstance(index, int) and -len(records) <= index < len(records) else []

    def _report(self, used: list[Key]) -> None:
        cache, stats = self._cache, self._stats
        for key in used:
            if (entry := cache.entries.get(key)) and (size := entry.resident.location_bytes):
                cache.location_bytes[key] = size
        stats.cache_items, stats.cache_bytes = len(cache.entries), cache.nbytes
        stats.location_bytes = sum(cache.location_bytes.values())
