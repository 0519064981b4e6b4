"""Makes the pieces of a `DataLoader`'s epoch from its arguments, as they are when it starts."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Mapping
from typing import Any

import monai.data
import torch
from torch.utils.data import BatchSampler, IterableDataset

from monai_gpu.data.datasets.members import is_known_dataset
from monai_gpu.data.datasets.plan import Plan
from monai_gpu.data.datasets.seeding import Seeds
from monai_gpu.data.device.batch_maker import BatchMaker
from monai_gpu.data.loader import Lifetime
from monai_gpu.data.placement import Placer, check_repeatable, cut_chains
from monai_gpu.data.resident.cache import CacheEpoch, DeviceCache
from monai_gpu.data.resident.packing import PackingReader
from monai_gpu.data.resuming.checkpoints import Checkpoints
from monai_gpu.data.sampling import can_guess
from monai_gpu.data.stats import LoaderStats
from monai_gpu.data.workers.collate import Collate, Unbatched, is_users
from monai_gpu.data.workers.reader import Reader, way_of
from monai_gpu.data.workers.tasks import InitFn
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
        poll: seconds between a waiting thread's checks that it should still wait.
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
        self.poll: float = max(loader.buffer_timeout, 1e-3)

    def plan(self, workers: int, version_1: Mapping[str, Any] | None = None) -> Plan:
        """The dataset's chains with their cuts. The marks of a state of `version_1` ask for the cuts that it had."""
        loader, may_last = self.loader, not (workers or version_1 is not None or self.in_a_thread)
        made_by = [loader.dataset, self.collate_fn, *map(vars(loader).get, loader.option_names())]
        if may_last and self.kept.plan is not None:
            plan, before = self.kept.plan
            if all(map(operator.is_, made_by, before)) and plan.is_current():
                return plan
        plan = self._cut(workers, version_1)
        may_last &= plan.reads_users_code or not plan.cut_chains  # or a thread is sure to need a fresh one
        self.kept.plan = (plan, made_by) if may_last else None
        self.kept.checkpoints.follow(loader, plan)
        return plan

    def _cut(self, workers: int, version_1: Mapping[str, Any] | None) -> Plan:
        loader = self.loader
        collate_fn = self.collate_fn if is_users(self.collate) else None
        plan = Plan(loader.dataset, loader.device_transform, collate_fn, self.init_fn if workers else None)
        any_dataset = loader.device_transform is None and not self.budget and (version_1 is None or "tail" in version_1)
        cut_chains(
            plan,
            placer := self._placer(plan, workers, version_1 is not None),
            any_dataset,
            keeps_items=bool(self.budget),
        )
        may_gain_nothing = placer is not None and placer.batch_size is not None and not placer.always
        plan.stops_only_small_samples = may_gain_nothing and plan.reads_users_code
        plan.trusts_datasets = version_1 is not None
        if self.budget:
            check_repeatable(plan)
            if not plan.cut_chains and loader.device is None:
                raise ValueError(
                    "device_cache keeps what is copied to a device, but nothing is. Add CopyToDeviced to the dataset's "
                    "chain, before its first random step, or pass device= or device_transform=."
                )
            return plan if plan.cut_chains else Plan(loader.dataset, [])  # items are kept one by one
        return plan

    def _placer(self, plan: Plan, workers: int, is_version_1: bool) -> Placer | None:
        loader = self.loader
        if loader.device is None or loader.device_transform is not None or self.in_a_thread or plan.holds_collate:
            return None
        is_alone = self.on_the_host and not workers
        batch_size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None) or 1
        always = self.options != Options(track_meta=loader.track_meta) or is_version_1 or bool(self.budget)
        unknown = [(chain, k) for chain in plan.chains for k in chain.whole if not chain.known[k]]
        # The only step that uses the global generators gets the same numbers anywhere, but costs the loop's thread.
        may_move = len(unknown) == 1 and (always or not (self.on_the_host and workers)) and self._draws_alone(plan)
        return Placer(
            keeps_items=bool(self.budget),
            skips_workers=self._may_skip_workers(),
            lazy=loader.lazy,
            always=always,
            collates=not (is_users(self.collate) or is_alone),
            batch_size=max(batch_size // max(len(plan.chains), 1), 1) if is_alone else None,
            movable={
                id(chain.steps[k])
                for chain, k in unknown
                if is_version_1 or (may_move and draws_as_stock(chain.reached[k]))
            },
        )

    def _draws_alone(self, plan: Plan) -> bool:
        return is_known_dataset(plan.dataset) and not (plan.loose or plan.sharing or is_users(self.collate))

    def maker(self, plan: Plan) -> BatchMaker:
        loader, kept = self.loader, self.kept
        kept.streams.begin()
        pins = loader.pin_memory and torch.cuda.is_available()
        return BatchMaker(
            plan, self.collate, self.options, loader.device, pins, kept.streams, kept.reported, self.stats
        )

    def cache(self, maker: BatchMaker) -> CacheEpoch | None:
        """Put the device cache in `maker`'s way: the last epoch's, unless what it was made from has changed."""
        budget, cache = self.budget, self.kept.closing.get("cache")
        if not (budget and cache and cache.fits(budget, maker)):
            self.kept.keep("cache", cache := DeviceCache(budget, maker) if budget else None)
        return None if cache is None else CacheEpoch(cache, maker)

    def reader(self, plan: Plan, cache: CacheEpoch | None, collates: bool) -> Reader:
        if cache is not None:
            return PackingReader(plan, self._is_batched, cache.reading)
        return Reader(plan, self.collate if collates else None, self.loader.drop_last, self._is_batched)

    def has_drawing_tails(self, plan: Plan) -> bool:
        """Whether torchvision's or other stock steps after the boundary would use the loop's generators in a thread."""
        tails = (chain.reached[place] for chain in plan.cut_chains for place in chain.tail if not chain.known[place])
        return self.in_a_thread and any(map(draws_as_stock, tails))

    def may_read_ahead(self, plan: Plan, cache: CacheEpoch | None) -> bool:
        """Whether a thread may, where there are no workers."""
        if self.in_a_thread:
            return True
        is_known = plan.reads_only_copies and not plan.reads_users_code
        is_harmless = is_known or (cache is not None and cache.holds_everything())
        return is_harmless and not self.is_stream and can_guess(self.loader)

    def count_workers(self, asked: int) -> int:
        """Threads would share an iterable dataset's source, which may be a single iterator."""
        return min(asked, 1) if self.loader.use_thread_workers and self.is_stream else asked

    def kind_of_workers(self, plan: Plan, cache: CacheEpoch | None) -> str:
        """As for `Team.hire`. None start where they would only copy whole volumes, of which the tail reads a window."""
        ways = (way_of(plan, member) for member in plan.members)
        is_at_hand = all(way.items is not None and (way.may_stop or plan.appended) for way in ways)
        if (is_at_hand and self._may_skip_workers()) or (cache is not None and cache.holds_everything()):
            return "none"
        return "thread" if self.loader.use_thread_workers else "process"

    def _may_skip_workers(self) -> bool:
        return self.init_fn is None and (self._is_batched or not isinstance(self.loader.sampler, BatchSampler))
