"""The loaders that take the place of MONAI's: they check their arguments, and wire each epoch together."""

from __future__ import annotations

import collections
import copy
import itertools
import operator
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import monai.data
import torch
from monai.data import get_track_meta, list_data_collate
from monai.transforms import Compose
from torch.utils.data import BatchSampler, IterableDataset, IterDataPipe, default_collate, default_convert

from monai_gpu.data.background import Pace
from monai_gpu.data.datasets.cutting import cut_chains
from monai_gpu.data.datasets.marks import Marks, restore
from monai_gpu.data.datasets.plan import Plan
from monai_gpu.data.datasets.repeatable import check_repeatable
from monai_gpu.data.datasets.seeding import APART, Seeds, derive, peek_seed, rank, worker_globals
from monai_gpu.data.datasets.snapshot import Snapshot
from monai_gpu.data.device.batch_maker import BatchMaker
from monai_gpu.data.device.slow_steps import SlowSteps
from monai_gpu.data.epoch import Epoch, ResumedEpoch
from monai_gpu.data.explain import explain_loader
from monai_gpu.data.foreground import Foreground, Kit
from monai_gpu.data.loader import Lifetime, Loader, with_options
from monai_gpu.data.placement import Placer
from monai_gpu.data.resident.cache import CacheEpoch, DeviceCache
from monai_gpu.data.resident.packing import PackingReader
from monai_gpu.data.resuming.checkpoints import Checkpoints, Run, Start
from monai_gpu.data.resuming.version_1 import marks_of_version_1
from monai_gpu.data.sampling import can_guess
from monai_gpu.data.stats import LoaderStats
from monai_gpu.data.team import FromWorkers, Team
from monai_gpu.data.workers.collate import Collate, Unbatched, is_users
from monai_gpu.data.workers.dealing import InitFn
from monai_gpu.data.workers.reader import Reader, Task, way_of
from monai_gpu.engine.order import draws_as_stock
from monai_gpu.integrations.lightning import Fit, resumed_fit
from monai_gpu.integrations.rebuilding import PartAttribute, collate_part, worker_init_part
from monai_gpu.utils.bundles import without_short_name
from monai_gpu.utils.devices import parse_device
from monai_gpu.utils.memory import parse_size


class _Lifetime(Lifetime):
    """It keeps the persistent "team" and the device "cache".

    Attributes:
        plan: the last one that was made for an epoch without workers or thread, with the options that it was made by.
        seeded: the generators that the loader last gave the user's own steps.
    """

    def __init__(self) -> None:
        super().__init__()
        self.checkpoints = Checkpoints()
        self.plan: tuple[Plan, list[Any]] | None = None
        self.seeded: list[Any] = []


@with_options
class DataLoader(Loader[_Lifetime], monai.data.DataLoader):
    """MONAI's `DataLoader`, with its batches for a seed, and with the chain fused. Given `device`, they arrive there.

    Your own code runs where MONAI would run it. So do reading, cached steps and steps that cannot be fused. A crop goes
    where the least data travels, and the rest runs on whole batches on the device, while the loop trains on the last
    one. `explain()` says where that boundary is, and why. Errors name the item and the step.

    Args:
        dataset: any map-style or iterable dataset.
        num_workers: how many processes read items.
        device: where the batches go. With None, and no `CopyToDeviced` in the chain, they stay on the host. It also
            stands in for such a step's `device=None`.
        device_transform: a transform, list or `Compose` to run on the device after the dataset's own chain.
        device_cache: a budget in bytes, or with a unit as in "8GB", for keeping items on the device as they are just
            before the copy. Later epochs read only the others. No step before the copy may be random.
        use_thread_workers: make the workers threads instead of processes.
        buffer_size: how many finished batches may wait for the loop, besides the one being made.
        buffer_timeout: seconds between a waiting thread's checks that it should still wait.
        repeats: how many times in a row each batch is yielded.
        lazy: merge neighbouring geometric steps into one resampling, as in `BatchCompose`.
        strict: raise where a step would run per sample, as in `BatchCompose`.
        backend: "torch", "numba" or "triton"; None chooses by device.
        track_meta: False gives plain tensors from the device's steps; None follows MONAI's switch.
        memory_format: the layout of the device steps' output, such as `torch.channels_last`.
        **kwargs: the arguments of `torch.utils.data.DataLoader`. `collate_fn` applies after the last step, and
            `worker_init_fn` after the worker's transforms are seeded.

    Example:
        >>> from monai.data import Dataset
        >>> from monai.transforms import Compose, RandFlipd
        >>> dataset = Dataset([{"image": torch.rand(1, 8, 8)} for _ in range(4)], Compose([RandFlipd("image", 0.5)]))
        >>> [tuple(batch["image"].shape) for batch in DataLoader(dataset, batch_size=2, device="cpu")]
        [(2, 1, 8, 8), (2, 1, 8, 8)]
    """

    device_cache: int | float | str | None = None
    buffer_timeout: float = 0.01
    repeats: int = 1

    collate_fn = PartAttribute(collate_part)
    worker_init_fn = PartAttribute(worker_init_part)
    _reads_in_a_thread = False  # whatever the dataset is
    _skipped_repeats = 0  # of the first batch, where accelerate skips steps

    def __init__(self, dataset: Any, num_workers: int = 0, **kwargs: Any) -> None:
        self._take_options(kwargs)
        if kwargs.setdefault("collate_fn", list_data_collate) is None:  # MONAI leaves this to torch
            batches = kwargs.get("batch_size", 1) is not None or kwargs.get("batch_sampler") is not None
            kwargs["collate_fn"] = default_collate if batches else default_convert
        # Not MONAI's constructor, which rewinds the generator.
        torch.utils.data.DataLoader.__init__(self, dataset, num_workers=num_workers, **kwargs)
        plan = self._check()
        if not num_workers:
            self._seed(plan, Seeds.of(peek_seed(self.generator)), spares_seeded=not rank())
        self._lifetime.checkpoints.follow(self, plan)

    def _renew(self) -> None:
        self._lifetime = _Lifetime()

    def _check(self) -> Plan:
        counts = {
            "repeats": self.repeats,
            "prefetch_factor": 1 if self.prefetch_factor is None else self.prefetch_factor,
        }
        self._check_options(counts, self.timeout, self.num_workers)
        if isinstance(self.dataset, IterDataPipe):
            raise TypeError("DataPipes are not supported. Use a monai.data.IterableDataset, which shards by worker.")
        plan = self._plan(self.num_workers)
        plan.check_limits()
        return plan

    def _rebuilt(self, dataset: Any, skipped_repeats: int, *args: Any, **kwargs: Any) -> DataLoader:
        """A loader of this class and with these options, from the arguments of torch's. Like that, it seeds nothing."""
        twin = copy.copy(self)
        del vars(twin)["_DataLoader__initialized"]
        torch.utils.data.DataLoader.__init__(twin, dataset, *args, **kwargs)
        twin._skipped_repeats, twin._lifetime.seeded = skipped_repeats, self._lifetime.seeded
        twin._lifetime.checkpoints.follow(twin, twin._check())
        return twin

    @staticmethod
    def _seed_stock_worker(dataset: Any, seed: int, worker: int) -> None:
        Plan(dataset).seed(Seeds.of(seed), worker)

    @property
    def stats(self) -> LoaderStats:
        """How long the loop waited and each stage took, in the current or last epoch. It prints as a summary."""
        return self._lifetime.stats

    def __len__(self) -> int:
        return super().__len__() * self.repeats - self._skipped_repeats

    def state_dict(self) -> dict[str, Any]:
        """How far the loop has come, for `load_state_dict` in another process. What was read ahead does not count.

        It holds plain values alone, so `torch.load(weights_only=True)` reads it.
        """
        return self._lifetime.checkpoints.state(self)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next iteration give the rest of the stored epoch or, if that was over, the one after it.

        Raises:
            ValueError: if the state is not one of ours, or is from the middle of an epoch of a different loader.
        """
        if state_dict != {}:  # as in torchdata
            self._lifetime.checkpoints.follow(self, self._plan(self.num_workers))
            self._lifetime.checkpoints.load(self, state_dict, may_move_on=resumed_fit(self) is not None)
            self._lifetime.keep("team", None)

    def explain(self, samples: Sequence[Any] | None = None) -> str:
        """Say where each step runs, which steps share a pass, and what falls back. It consumes no random draws.

        Args:
            samples: outputs of the steps before the copy. By default the first batch is read to get some.
        """
        plan, count = self._plan(self.num_workers), self._count(self.num_workers)
        maker, kind = self._maker(plan, LoaderStats()), self._kind(plan, None) if count else "none"
        is_ahead = bool(count) or self._pace_ahead(plan, maker, None) is not None
        return explain_loader(maker, samples, self.batch_size or 1, count, kind, is_ahead, self._budget())

    def boundaries(self) -> list[tuple[Compose, int]]:
        """Each of the dataset's chains that is cut, with the number of its first step after the boundary."""
        plan = self._plan(self.num_workers)
        return [(chain.compose, chain.start) for chain in plan.cut_chains if chain is not plan.appended]

    def __iter__(self) -> Epoch | ResumedEpoch:  # type: ignore[override]
        if (fit := resumed_fit(self)) or self._lifetime.checkpoints.loaded:
            return ResumedEpoch(partial(self._resume, fit), self)
        return self._start(Start())

    def _resume(self, fit: Fit | None) -> Epoch | None:
        checkpoints = self._lifetime.checkpoints
        if fit is not None:
            self.load_state_dict(fit.take_state(self))
            fit.set_epoch(self)  # again, as the state may have been loaded only now
            checkpoints.catch_up(self, fit.epoch)
        start = checkpoints.next_start(self, None if fit is None else fit.trained)
        return None if start is None else self._start(start)

    def _start(self, start: Start) -> Epoch:
        started, lifetime = time.perf_counter(), self._lifetime
        stats = lifetime.stats = LoaderStats()
        count = self._count(self.num_workers if start.workers is None else start.workers)
        team = self._idle_team(count)
        plan = team.plan if team else self._plan(count, start.version_1)
        lifetime.checkpoints.follow(self, plan)
        in_order = not count or getattr(self, "in_order", True) or isinstance(self.dataset, IterableDataset)
        run = lifetime.checkpoints.begin(self, start, in_order, self._skipped_repeats)
        source: FromWorkers | Foreground
        if count:
            with run.drawing(self, count, team.seed if team else None):
                source = self._from_workers(team or self._team(plan, count, run), run, stats, run.tasks)
        else:
            source = self._foreground(plan, run, stats)
        run.started(source.marks)
        revive = partial(self._revived, run, stats) if count else None
        epoch = Epoch(source, run, self.repeats, stats, lifetime.streams, started, self, revive)
        lifetime.epochs.add(epoch)
        if start.discard is not None:
            collections.deque(itertools.islice(epoch, start.discard), maxlen=0)
            run.caught_up()
        return epoch

    # How the chains are cut

    def _plan(self, count: int, version_1: Mapping[str, Any] | None = None) -> Plan:
        lifetime, budget = self._lifetime, self._budget()
        made_by = [self.dataset, *(vars(self)[name] for name in (*self.option_names(), "collate_fn"))]
        if not count and version_1 is None and lifetime.plan is not None:
            plan, before = lifetime.plan
            if all(map(operator.is_, made_by, before)) and plan.is_current():
                return plan
        plan = Plan(
            self.dataset, self.device_transform, vars(self)["collate_fn"] if is_users(self._collate()) else None
        )
        any_dataset = self.device_transform is None and not budget and (version_1 is None or "tail" in version_1)
        cut_chains(plan, placer := self._placer(count, version_1 is not None), any_dataset, keeps_items=bool(budget))
        plan.stops_only_small_samples = bool(
            placer and placer.batch_size and not placer.always and plan.reads_users_code
        )
        plan.trusts_datasets = version_1 is not None
        if budget:
            if not plan.cut_chains and self.device is None:
                check_repeatable(plan)
                raise ValueError(
                    "device_cache keeps what is copied to a device, but nothing is. Add CopyToDeviced to the dataset's "
                    "chain, before its first random step, or pass device= or device_transform=."
                )
            plan = plan if plan.cut_chains else Plan(self.dataset, [])  # items are kept one by one
            check_repeatable(plan)
        is_lasting = not (count or version_1 is not None or self._reads_in_a_thread)
        is_lasting &= plan.reads_users_code or not plan.cut_chains  # or a thread is sure to need a fresh one
        lifetime.plan = (plan, made_by) if is_lasting else None
        return plan

    def _placer(self, count: int, is_version_1: bool) -> Placer | None:
        if self.device is None or self.device_transform is not None or self._reads_in_a_thread:
            return None
        is_asked_for = self._options() != type(self._options())(track_meta=self.track_meta) or is_version_1
        return Placer(
            keeps_items=bool(self._budget()),
            skips_workers=self._may_skip_workers(),
            lazy=self.lazy,
            always=is_asked_for or bool(self._budget()),
            collates=not is_users(self._collate()) and (bool(count) or not self._stays_on_the_host()),
            batch_size=self._batch_size() if not count and self._stays_on_the_host() else None,
            moves_any_step=is_version_1,
        )

    def _budget(self) -> int:
        return 0 if self.device_cache is None else parse_size(self.device_cache, "device_cache")

    def _batch_size(self) -> int:
        return self.batch_size or getattr(self.batch_sampler, "batch_size", None) or 1

    def _stays_on_the_host(self) -> bool:
        return (device := parse_device(self.device)) is None or device.type == "cpu"

    def _collate(self) -> Collate:
        function: Collate = vars(self)["collate_fn"]
        return Unbatched(function) if self.batch_sampler is None else function

    def _maker(self, plan: Plan, stats: LoaderStats) -> BatchMaker:
        lifetime, pins = self._lifetime, self.pin_memory and torch.cuda.is_available()
        lifetime.streams.begin()
        return BatchMaker(
            plan, self._collate(), self._options(), self.device, pins, lifetime.streams, lifetime.reported, stats
        )

    def _cache(self, maker: BatchMaker) -> CacheEpoch | None:
        """Put the device cache in `maker`'s way: the last epoch's, unless what it was made from has changed."""
        budget, cache = self._budget(), self._lifetime.closing.get("cache")
        if not (budget and cache and cache.fits(budget, maker)):
            self._lifetime.keep("cache", cache := DeviceCache(budget, maker) if budget else None)
        return None if cache is None else CacheEpoch(cache, maker)

    def _reader(self, cache: CacheEpoch | None, collate: Collate | None, plan: Plan) -> Reader:
        batched = self.batch_sampler is not None
        return (
            Reader(plan, collate, self.drop_last, batched)
            if cache is None
            else PackingReader(plan, batched, cache.reading)
        )

    def _poll(self) -> float:
        return max(self.buffer_timeout, 1e-3)

    # Without workers

    def _seed(self, plan: Plan, seeds: Seeds, spares_seeded: bool = False) -> None:
        plan.seed(seeds, 0, spares_seeded)
        self._lifetime.seeded = plan.lasting_generators()

    def _foreground(self, plan: Plan, run: Run, stats: LoaderStats) -> Foreground:
        """The user's generators go on from epoch to epoch. On other ranks than 0, each epoch must stand alone."""
        lifetime = self._lifetime
        kit = self._kit(stats, None, plan)._replace(is_fresh=lifetime.plan is None)
        with run.drawing(
            self, 0, None, guessing=kit.ahead is not None and (not self._reads_in_a_thread or can_guess(self))
        ):
            plan, marks = kit.plan, run.start.marks.get(0, {})
            is_as_left = rank() and list(map(id, lifetime.seeded)) == list(map(id, plan.lasting_generators()))
            if run.start.version_1 is not None:
                self._seed(plan, Seeds.of(run.seed))
                marks = marks_of_version_1(plan, run.start.version_1, run.seed, 1, run.start.discard is None)[0]
            elif (is_as_left or lifetime.checkpoints.needs_seeding) and not marks:
                self._seed(plan, Seeds.of(run.seed, run.number))
            lifetime.checkpoints.needs_seeding = False
            run.apply_changes()
            restore(marks, plan.stateful)
            run.marks_at_start = {0: plan.standing()} if isinstance(self.dataset, IterableDataset) else {}
            own = self._own_globals(plan, run)
            return Foreground(kit._replace(own_globals=own), partial(self._kit, stats, own), run.tasks, marks)

    def _own_globals(self, plan: Plan, run: Run) -> Marks | None:
        """Beside a thread, torchvision's and other stock steps after the boundary do not use the loop's generators."""
        tails = (chain.parts[place] for chain in plan.cut_chains for place in chain.tail if not chain.known[place])
        is_needed = self._reads_in_a_thread and any(map(draws_as_stock, tails))
        return worker_globals(derive(Seeds.of(run.seed).own, APART), 0) if is_needed else None

    def _kit(self, stats: LoaderStats, own_globals: Marks | None, plan: Plan | None = None) -> Kit:
        if plan is None:
            self._lifetime.plan = None
            self._lifetime.checkpoints.follow(self, plan := self._plan(0))
        maker, collate = self._maker(plan, stats), self._collate()
        cache = self._cache(maker)
        ahead = self._pace_ahead(plan, maker, cache)
        is_left = ahead is not None and is_users(collate) and not self._reads_in_a_thread
        reader = self._reader(cache, None if is_left else collate, plan)
        reader.may_write_ahead = self._reads_in_a_thread
        is_eager = self._reads_in_a_thread or bool(plan.cut_chains) or not self._stays_on_the_host()
        return Kit(plan, reader, maker, cache.request if cache else None, ahead, is_eager, True, own_globals)

    def _pace_ahead(self, plan: Plan, maker: BatchMaker, cache: CacheEpoch | None) -> Pace | None:
        """Given if a thread may read ahead without workers."""
        if not self._reads_in_a_thread:
            is_known = plan.reads_only_copies and not plan.reads_users_code
            if not (is_known or (cache and cache.holds_everything())) or isinstance(self.dataset, IterableDataset):
                return None
            if not can_guess(self):
                return None
        return Pace(self.buffer_size + 1, self.buffer_size + 1, self._poll())

    # With workers

    def _count(self, asked: int) -> int:
        """Threads would share an iterable dataset's source, which may be a single iterator."""
        return min(asked, 1) if self.use_thread_workers and isinstance(self.dataset, IterableDataset) else asked

    def _init_fn(self) -> InitFn:
        function: InitFn = vars(self)["worker_init_fn"]
        return None if function is monai.data.worker_init_fn else function  # seeded already

    def _may_skip_workers(self) -> bool:
        return self._init_fn() is None and not (self.batch_sampler is None and isinstance(self.sampler, BatchSampler))

    def _kind(self, plan: Plan, cache: CacheEpoch | None) -> str:
        """No workers start where they would only copy whole volumes, of which the tail reads a window."""
        ways = (way_of(plan, member) for member in plan.members)
        is_at_hand = all(way.items is not None and (way.may_stop or plan.appended) for way in ways)
        if (is_at_hand and self._may_skip_workers()) or (cache is not None and cache.holds_everything()):
            return "none"
        return "thread" if self.use_thread_workers else "process"

    def _snapshot(self) -> Snapshot:
        steps = self.device_transform
        own = [vars(self)["collate_fn"], *(steps if type(steps) is list else [steps])]
        settings = self.device, self._options(), self.device_cache, get_track_meta()
        return Snapshot(self.dataset, indices=True, records=True, settings=settings, objects=own)

    def _idle_team(self, count: int) -> Team | None:
        team: Team | None = self._lifetime.closing.get("team")
        if team is not None and not team.is_fit(count, self._snapshot()):
            self._lifetime.keep("team", team := None)
        return team

    def _team(self, plan: Plan, count: int, run: Run) -> Team:
        is_needed = is_users(self._collate()) or not all(chain.has_copied_tail for chain in plan.cut_chains)
        owns_globals = is_needed and (not self.use_thread_workers or self._own_globals(plan, run) is not None)
        team, marks = Team(plan, count, run.seed, owns_globals), run.start.marks
        if run.start.version_1 is not None:
            marks = marks_of_version_1(plan, run.start.version_1, run.seed, count, run.start.discard is None)
        team.shares_tails = run.start.shares_tails
        team.reseed(Seeds.of(run.seed, run.seeding)._replace(common=run.seed), marks)
        if self.persistent_workers and not self.use_thread_workers and count == self.num_workers:
            team.made_from = self._snapshot()
            self._lifetime.keep("team", team)
        return team

    def _from_workers(self, team: Team, run: Run, stats: LoaderStats, tasks: Iterator[Task]) -> FromWorkers:
        plan = team.plan
        if team.workers is not None and run.seeding:
            team.reseed(Seeds.of(team.seed, run.seeding), {})
        run.marks_at_start = {
            k: dict(one) for k, one in team.marks.items() if isinstance(plan.dataset, IterableDataset)
        }
        maker = self._maker(plan, stats)
        maker.slow_steps = None if self._reads_in_a_thread else SlowSteps(team.size, stats, self._lifetime.reported)
        cache = self._cache(maker)
        if team.kind != (kind := self._kind(plan, cache)):
            collate = None if kind == "none" else self._collate()
            reader: Callable[[Plan], Reader] = partial(self._reader, cache, collate)
            team.hire(reader, kind, self._init_fn(), self.multiprocessing_context)
        stats.starts_workers = kind == "process" and not self.persistent_workers
        run.apply_changes()
        # As many tasks as torch deals, and as MONAI's `ThreadDataLoader` holds besides.
        tasks_ahead = (
            (self.prefetch_factor or 2) * team.size + self.buffer_size + (1 if self._reads_in_a_thread else -1)
        )
        pace = Pace(tasks_ahead, self.buffer_size + 1, self._poll(), self.timeout)
        return FromWorkers(team, maker, tasks, pace, run.in_order, run.batches, cache.request if cache else None)

    def _revived(self, run: Run, stats: LoaderStats, source: FromWorkers) -> FromWorkers:
        """`source` or, if an error has stopped its workers or a later epoch has taken them, one with new workers."""
        if source.left is None:
            return source
        team = Team(
            self._plan(self.num_workers), self.num_workers, derive(run.seed, APART, run.number, run.batches), True
        )
        team.reseed(Seeds.of(team.seed), {})
        return self._from_workers(team, run, stats, source.left)


@with_options
class ThreadDataLoader(DataLoader):
    """MONAI's `ThreadDataLoader`. It cuts a chain only at `CopyToDeviced`, and reads ahead in a thread without workers.

    The copy and the steps after it run on whole batches, on a side stream, while the loop trains on the previous batch.

    Args:
        dataset: any map-style or iterable dataset.
        buffer_size: as in `DataLoader`, like all other arguments.

    Example:
        >>> from monai.data import Dataset
        >>> from monai.transforms import Compose, RandFlipd
        >>> from monai_gpu import CopyToDeviced
        >>> chain = Compose([CopyToDeviced("image"), RandFlipd("image", prob=0.5)])
        >>> dataset = Dataset([{"image": torch.rand(1, 8, 8)} for _ in range(4)], chain)
        >>> [tuple(batch["image"].shape) for batch in ThreadDataLoader(dataset, batch_size=2)]
        [(2, 1, 8, 8), (2, 1, 8, 8)]
    """

    _reads_in_a_thread = True

    def __init__(
        self,
        dataset: Any,
        buffer_size: int = 1,
        buffer_timeout: float = 0.01,
        repeats: int = 1,
        use_thread_workers: bool = False,
        **kwargs: Any,
    ) -> None:
        kwargs |= {"buffer_size": buffer_size, "buffer_timeout": buffer_timeout, "repeats": repeats}
        super().__init__(dataset, use_thread_workers=use_thread_workers, **kwargs)


__dir__ = without_short_name(globals(), "DataLoader", "ThreadDataLoader", "Compose")
