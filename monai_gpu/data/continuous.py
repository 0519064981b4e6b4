"""The loader for slow or endless sources: it checks its arguments and wires a pool to an epoch."""

from __future__ import annotations

import inspect
import itertools
import math
import threading
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from monai.data import list_data_collate
from torch.utils.data import IterableDataset, IterDataPipe
from tqdm import tqdm

from monai_gpu.data.datasets.marks import restore
from monai_gpu.data.datasets.members import Calls
from monai_gpu.data.datasets.plan import Plan
from monai_gpu.data.datasets.seeding import Seeds, draw_seed
from monai_gpu.data.datasets.snapshot import Snapshot
from monai_gpu.data.datasets.unfinished import Item
from monai_gpu.data.device.batch_maker import BatchMaker
from monai_gpu.data.epoch import Background, Epoch, Progress, Source
from monai_gpu.data.from_workers import Team
from monai_gpu.data.loader import Lifetime, Loader, with_options
from monai_gpu.data.placement import check_cut, cut_chains
from monai_gpu.data.resident.cache import made_from
from monai_gpu.data.resident.item import PackingReader
from monai_gpu.data.resident.pool import POLL, Pool, Refill
from monai_gpu.data.stats import PoolStats
from monai_gpu.data.workers.collate import Collate
from monai_gpu.data.workers.tasks import InitFn, Response, Task, Workers


class _Lifetime(Lifetime):
    """It keeps the "pool" and its "refill"."""

    made_from: Snapshot | None = None  # what the pool's samples were
    adapted: tuple[Any, Any] | None = None  # the source, and the dataset that was made of it

    def __init__(self) -> None:
        super().__init__()
        self.stats: PoolStats = PoolStats()


@with_options
class ContinuousDataLoader(Loader):
    """Draws batches from a pool of samples on the device, which workers refill in the background.

    For sources that are slower than training, such as simulators and huge archives. Each sample is copied to the device
    once, and augmented afresh for every batch that it is in. Which samples a batch holds depends on timing, so a seed
    does not fix it. The pool and the workers last from epoch to epoch, until `close`.

    Args:
        dataset: a map-style dataset, which is read over and over; an iterable; or a function that returns a new sample
            on each call. Samples are dictionaries, arrays or `(image, label)` tuples. A dataset's chain is split at
            `CopyToDeviced`.
        batch_size: samples in a batch, all different.
        min_data_size: how many samples the first batch waits for.
        max_data_size: the most that the pool holds. A new sample then replaces the most-used one.
        steps_per_epoch: batches in an epoch.
        max_uses: wait for new samples rather than use one more often than this. None never waits.
        num_workers: processes that produce samples. With 0, and for a plain iterable, one background thread does.
        use_thread_workers: make the workers threads.
        device: where the pool is. None leaves it to the chain's `CopyToDeviced`, else takes the current accelerator.
        device_transform: a transform, list or `Compose` to run on each batch, if the dataset's chain is not split.
        shuffle: read a map-style dataset in a new random order each time.
        progress: show a bar while the pool first fills.
        buffer_size: how many finished batches may wait for the loop, besides the one being made.
        timeout: raise if the workers produce nothing for this many seconds. 0 waits for ever.
        collate_fn: as in `DataLoader`, like `worker_init_fn`, `multiprocessing_context` and `generator`.
        lazy: as in `BatchCompose`, like `strict`, `backend`, `track_meta` and `memory_format`.

    Example:
        >>> from monai.transforms import RandFlip
        >>> def simulate():
        ...     return torch.rand(1, 8, 8), 1
        >>> with ContinuousDataLoader(simulate, 2, 4, 16, 3, device_transform=RandFlip(0.5), progress=False) as loader:
        ...     [tuple(images.shape) for images, labels in loader]
        [(2, 1, 8, 8), (2, 1, 8, 8), (2, 1, 8, 8)]
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        min_data_size: int,
        max_data_size: int,
        steps_per_epoch: int,
        max_uses: int | None = None,
        *,
        num_workers: int = 0,
        shuffle: bool = True,
        progress: bool = True,
        timeout: float = 0,
        collate_fn: Collate | None = None,
        worker_init_fn: InitFn = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        **options: Any,
    ) -> None:
        self._take_options(options)
        if options:
            raise TypeError(f"ContinuousDataLoader takes no argument {next(iter(options))!r}.")
        self.dataset, self.batch_size, self.steps_per_epoch = dataset, batch_size, steps_per_epoch
        self.min_data_size, self.max_data_size, self.max_uses = min_data_size, max_data_size, max_uses
        self.num_workers, self.timeout, self.collate_fn = num_workers, timeout, collate_fn or list_data_collate
        self.shuffle, self.progress, self.generator = shuffle, progress, generator
        if isinstance(multiprocessing_context, str):
            multiprocessing_context = torch.multiprocessing.get_context(multiprocessing_context)
        self.worker_init_fn, self.multiprocessing_context = worker_init_fn, multiprocessing_context
        self._plan().check_limits()

    @cached_property
    def _lifetime(self) -> _Lifetime:
        return _Lifetime()

    @property
    def stats(self) -> PoolStats:
        """How long the loop waited in the current or last epoch, and how often samples are reused. It prints."""
        return self._lifetime.stats

    def __len__(self) -> int:
        return self.steps_per_epoch

    def __iter__(self) -> Epoch:
        epoch, lifetime, plan = Epoch(self), self._lifetime, self._plan()
        for earlier in list(lifetime.epochs):
            earlier.close()
        stats, streams, options = PoolStats(), lifetime.streams, self._options()
        maker = BatchMaker(plan, self.collate_fn, options, self.device, False, streams, lifetime.reported, stats)
        seed, lifetime.stats = draw_seed(self.generator), stats
        streams.begin()
        self._fill(maker, seed).report(stats)
        source = _FromPool(lifetime.closing, maker, _team(plan, 1, seed), self)
        epoch.begin(source, Progress(), stats)
        return epoch

    def _plan(self) -> Plan:
        """The source, cut at its boundary, once the arguments are known to fit it and each other."""
        self._check_counts()
        if self._lifetime.adapted is None or self._lifetime.adapted[0] is not self.dataset:
            self._lifetime.adapted = self.dataset, as_dataset(self.dataset)
        dataset = self._lifetime.adapted[1]
        if not isinstance(dataset, Calls | IterableDataset) and len(dataset) < self.min_data_size:
            raise ValueError(
                f"The dataset has {len(dataset)} items, but min_data_size is {self.min_data_size}. Lower it, or pass a "
                "function if every call makes a new sample."
            )
        cut_chains(plan := Plan(dataset, self.device_transform), None, any_dataset=False, keeps_items=True)
        check_cut(plan, "ContinuousDataLoader")
        return plan if plan.cut_chains else Plan(dataset, [])

    def _check_counts(self) -> None:
        if isinstance(self.num_workers, bool) or not hasattr(self.num_workers, "__index__") or self.num_workers < 0:
            raise ValueError(f"num_workers must be a whole number of at least 0, not {self.num_workers!r}.")
        if not 0 <= self.timeout < math.inf:
            raise ValueError(f"timeout must be a number of seconds, or 0 for none, not {self.timeout!r}.")
        names = ["batch_size", "min_data_size", "max_data_size", "steps_per_epoch"]
        names += [] if self.max_uses is None else ["max_uses"]
        self._check_options({name: getattr(self, name) for name in names}, self.timeout, self.num_workers)
        for fewer, more in itertools.pairwise(names[:3]):
            if getattr(self, fewer) > getattr(self, more):
                raise ValueError(
                    f"{fewer}={getattr(self, fewer)} is more than {more}={getattr(self, more)}, but a batch takes "
                    "different samples from a pool that has to fill first. Lower the one or raise the other."
                )

    def _fill(self, maker: BatchMaker, seed: int) -> Pool:
        """The pool, with its refill running. It is the last epoch's, unless what it was made from has changed."""
        lifetime, plan, sizes = self._lifetime, maker.plan, (self.min_data_size, self.max_data_size, self.max_uses)
        snapshot = made_from(maker, sizes, indices=True)
        if lifetime.made_from is None or not lifetime.made_from.matches(snapshot):
            lifetime.close()
        lifetime.made_from = snapshot
        pool: Pool = lifetime.closing.setdefault("pool", Pool(*sizes))
        refill = lifetime.closing.get("refill")
        if not (pool.ended or pool.error) and (refill is None or refill.is_stopped):
            indices = indices_of(plan.dataset, self.shuffle, Seeds.of(seed).own, pool.totals.produced)
            lifetime.keep("refill", Refill(pool, self._hired(plan, seed).begin(), indices, maker, self.timeout))
        return pool

    def _hired(self, plan: Plan, seed: int) -> Team:
        count, in_threads = self.num_workers, self.use_thread_workers or isinstance(plan.dataset, Iterated)
        is_one = not count or (in_threads and isinstance(plan.dataset, IterableDataset))  # threads cannot shard it
        team = _team(plan, 1 if is_one else count, seed)
        kind, init_fn = "thread" if in_threads or not count else "process", self.worker_init_fn if count else None
        team.hire(PackingReader, kind, init_fn, self.multiprocessing_context)
        return team


def _team(plan: Plan, size: int, seed: int) -> Team:
    team = Team(plan, size, seed, owns_globals=False)
    team.reseed(Seeds.of(seed), {})
    return team


class _Draws(Workers):
    """The pool in the role of an epoch's only worker: it answers each task with a batch's samples.

    It stops the `refill` if the epoch does not hand it back in good order.
    """

    def __init__(self, pool: Pool, refill: Refill, seed: int, loader: ContinuousDataLoader) -> None:
        self._pool, self._refill, self._count, self._stats = pool, refill, loader.batch_size, loader.stats
        self._rng = np.random.default_rng([seed, 1])  # the source's order comes from the seed alone
        is_hidden = not loader.progress or bool(loader.stats.uses)
        self._bar = tqdm(desc="Filling the pool", total=self._pool.minimum, disable=is_hidden)

    def send(self, worker: int, task: Task) -> None:
        """All tasks are alike."""

    def receive(self, workers: Sequence[int], timeout: float) -> tuple[int, Response] | None:
        try:
            response = self._pool.draw(self._count, self._rng, timeout)
        finally:
            self._pool.report(self._stats)
            self._bar.update(min(self._stats.produced, self._pool.minimum) - self._bar.n)
        if response is None:
            return None
        self._bar.close()
        response.items = [Item(one.sample.sample(), one.index, one.tail) for one in response.items or ()]
        return 0, response

    def close(self, grace: float) -> None:
        self._bar.close()
        self._refill.stop(grace=grace)


class _FromPool(Source):
    """One epoch's draws. A whole epoch leaves the workers running, and any other stops them."""

    def __init__(self, kept: dict[str, Any], maker: BatchMaker, team: Team, loader: ContinuousDataLoader) -> None:
        self._pool, self._plan = kept["pool"], maker.plan
        draws = _Draws(self._pool, kept["refill"], Seeds.of(team.seed).own, loader)
        tasks = itertools.repeat(range(loader.batch_size), loader.steps_per_epoch)
        self._background = Background(draws, tasks, POLL, maker, team.tails, loader.buffer_size + 1)

    @property
    def is_over(self) -> bool:
        return self._background.is_over

    def take(self) -> tuple[Any, int]:
        response, rest = self._background.take()
        batch, marks = rest()
        restore({name: value for name, value in marks.items() if ":" in name}, self._plan.stateful)
        if self.is_over:
            self._background.stop(keeps_workers=True)
        self._background.refill()
        return batch, response.number

    def stop(self, error: BaseException | None = None) -> None:
        self._background.stop(error)
        if error is not None:  # after a `break`, an error that the loop has not seen waits for the next epoch
            self._pool.error = None


class Iterated(IterableDataset[Any]):
    """A plain iterable. It cannot be shared out among workers, and goes on where it was when its reader restarts."""

    def __init__(self, iterable: Iterable[Any]) -> None:
        self._lock, self._items = threading.Lock(), iter(iterable)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        with self._lock:  # the reader of an epoch that was stopped may still be inside
            return next(self._items)


def as_dataset(source: Any) -> Any:
    """``source`` as a map-style or iterable dataset."""
    if isinstance(source, IterDataPipe):
        raise TypeError("DataPipes are not supported. Use a monai.data.IterableDataset, which shards by worker.")
    if isinstance(source, IterableDataset) or (hasattr(source, "__getitem__") and hasattr(source, "__len__")):
        return source
    if isinstance(source, Iterable):
        return Iterated(source)
    if inspect.isgeneratorfunction(source):
        raise TypeError("The source is a generator function, whose calls return no sample. Pass its result: `f()`.")
    if callable(source):
        return Calls(source)
    raise TypeError(
        f"The source must be a dataset with a length, an iterable, or a function that returns a sample, not "
        f"{type(source).__name__}."
    )


def indices_of(dataset: Any, shuffle: bool, seed: int, start: int) -> Iterator[int]:
    """What to read, without end: all items over and over, or running numbers where there are no indices."""
    if isinstance(dataset, Calls | IterableDataset):
        return itertools.count(start)
    size, rng = len(dataset), np.random.default_rng(seed)
    if not shuffle:
        return (number % size for number in itertools.count(start))
    return (int(index) for _ in itertools.count() for index in rng.permutation(size))
