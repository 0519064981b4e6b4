"""Makes the pieces of a `DataLoader`'s epoch from its arguments, as they are when it starts."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from typing import Any

import monai.data
import torch
from torch.utils.data import BatchSampler, IterableDataset

from monai_gpu.data.datasets.plan import Plan
from monai_gpu.data.datasets.seeding import Seeds
from monai_gpu.data.device.batch_maker import BatchMaker
from monai_gpu.data.device.tail import Tails
from monai_gpu.data.epoch import Background
from monai_gpu.data.loader import Lifetime
from monai_gpu.data.resident.cache import CacheEpoch, DeviceCache
from monai_gpu.data.resident.item import PackingReader
from monai_gpu.data.resuming.checkpoints import Checkpoints
from monai_gpu.data.sampling import can_guess
from monai_gpu.data.stats import LoaderStats
from monai_gpu.data.workers.collate import Collate, Unbatched
from monai_gpu.data.workers.reader import Reader, way_of
from monai_gpu.data.workers.tasks import InitFn, Task, Workers
from monai_gpu.engine.engine import Options
from monai_gpu.engine.order import draws_as_stock
from monai_gpu.utils.devices import parse_device
from monai_gpu.utils.memory import parse_size
from monai_gpu.utils.objects import Opaque


class Kept(Lifetime):
    """What a `DataLoader` keeps between epochs, with its persistent "workers" and its device "cache".

    Attributes:
        plan: the last one that was made for an epoch without workers or thread, with the arguments that it was made by.
        seeded: the generators that the loader last gave the user's own steps.
    """

    def __init__(self) -> None:
        super().__init__()
        self.checkpoints = Checkpoints()
        self.plan: tuple[Plan, list[Any]] | None = None
        self.seeded: list[Any] = []

    def seed(self, plan: Plan, seeds: Seeds, spares_seeded: bool = False) -> None:
        """Seed the user's own objects, for epochs without workers."""
        plan.seed(seeds, 0, spares_seeded)
        self.seeded = plan.lasting_generators()


class Wiring(Opaque):
    """It holds the `loader` and what that has `kept` weakly, so that dropping the loader frees them at once.

    Attributes:
        in_a_thread: whether the user asked for reading in a thread, with `ThreadDataLoader`.
        budget: that of the device cache, in bytes.
        prepare: makes what a reader gets of a task, if there is a cache.
    """

    def __init__(self, loader: Any, kept: Kept, options: Options, in_a_thread: bool) -> None:
        self.loader: Any = weakref.proxy(loader)
        self.kept: Kept = weakref.proxy(kept)
        self.options, self.in_a_thread, self.stats = options, in_a_thread, LoaderStats()
        self.collate_fn, init_fn = vars(loader)["collate_fn"], vars(loader)["worker_init_fn"]
        self.init_fn: InitFn = None if init_fn is monai.data.worker_init_fn else init_fn  # we seed as that does
        self._is_batched = loader.batch_sampler is not None
        self.collate: Collate = self.collate_fn if self._is_batched else Unbatched(self.collate_fn)
        self.is_stream = isinstance(loader.dataset, IterableDataset)
        self.on_the_host = (device := parse_device(loader.device)) is None or device.type == "cpu"
        self.budget = 0 if loader.device_cache is None else parse_size(loader.device_cache, "device_cache")
        self._poll: float = max(loader.buffer_timeout, 1e-3)
        takes_lists = not self._is_batched and isinstance(loader.sampler, BatchSampler)
        self.may_skip_workers = self.init_fn is None and not takes_lists

    def equip(self, plan: Plan, with_cache: bool = True) -> None:
        """Make the `maker` of the plan's batches. Its `cache` is the last epoch's, if that would hold the same."""
        loader, kept, budget = self.loader, self.kept, self.budget
        kept.streams.begin()
        pins, device = loader.pin_memory and torch.cuda.is_available(), loader.device
        maker = BatchMaker(plan, self.collate, self.options, device, pins, kept.streams, kept.reported, self.stats)
        cache = kept.closing.get("cache") if with_cache else None
        if with_cache and not (budget and cache and cache.fits(budget, maker)):
            kept.keep("cache", cache := DeviceCache(budget, maker) if budget else None)
        self.plan, self.maker, self.cache = plan, maker, None if cache is None else CacheEpoch(cache, maker)
        self.prepare = self.cache.request if self.cache else None

    def reader(self, plan: Plan, collates: bool) -> Reader:
        if self.cache is not None:
            return PackingReader(plan, self._is_batched, self.cache.reading)
        return Reader(plan, self.collate if collates else None, self.loader.drop_last, self._is_batched)

    def background(
        self, workers: Workers, tasks: Iterator[Task], tails: Callable[[int], Tails], **options: Any
    ) -> Background:
        return Background(workers, tasks, self._poll, self.maker, tails, self.loader.buffer_size + 1, **options)

    def has_drawing_tails(self, plan: Plan) -> bool:
        """Whether torchvision's or other stock steps after the boundary would use the loop's generators in a thread."""
        tails = (chain.reached[place] for chain in plan.cut_chains for place in chain.tail if not chain.known[place])
        return self.in_a_thread and any(map(draws_as_stock, tails))

    def may_read_ahead(self) -> bool:
        """Whether a thread may, where there are no workers."""
        if self.in_a_thread:
            return True
        is_known = self.plan.reads_only_copies and not self.plan.reads_users_code
        is_harmless = is_known or (self.cache is not None and self.cache.holds_everything())
        return is_harmless and not self.is_stream and can_guess(self.loader)

    def count_workers(self, asked: int) -> int:
        """Threads would share an iterable dataset's source, which may be a single iterator."""
        return min(asked, 1) if self.loader.use_thread_workers and self.is_stream else asked

    def kind_of_workers(self) -> str:
        """As for `Team.hire`. None start where they would only copy whole volumes, of which the tail reads a window."""
        ways = (way_of(self.plan, member) for member in self.plan.members)
        is_at_hand = all(way.items is not None and (way.may_stop or self.plan.appended) for way in ways)
        if (is_at_hand and self.may_skip_workers) or (self.cache is not None and self.cache.holds_everything()):
            return "none"
        return "thread" if self.loader.use_thread_workers else "process"
