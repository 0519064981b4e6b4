"""The loader for slow or endless sources: it checks its arguments and wires a pool to an epoch."""

from __future__ import annotations

import itertools
import math
import time
import weakref
from numbers import Integral
from typing import Any

import torch
from monai.data import get_track_meta, list_data_collate
from torch.utils.data import IterableDataset

from monai_gpu.batch.engine import Options
from monai_gpu.data.datasets.repeatable import check_split
from monai_gpu.data.datasets.seeding import draw_epoch_seed
from monai_gpu.data.datasets.snapshot import Snapshot
from monai_gpu.data.datasets.sources import Calls, Stream, as_dataset, indices_of
from monai_gpu.data.datasets.split import SplitDataset
from monai_gpu.data.device.batch_maker import BatchMaker
from monai_gpu.data.device.streams import SideStreams
from monai_gpu.data.device.tail import DeviceTransform, cuts_for, tails_for
from monai_gpu.data.epoch import Epoch, Pipeline, TaskFeed
from monai_gpu.data.progress import Progress
from monai_gpu.data.resident.packing import PackingReader, Placement
from monai_gpu.data.resident.pool import Pool
from monai_gpu.data.resident.refill import GRACE, POLL, Draws, Refill
from monai_gpu.data.stats import PoolStats
from monai_gpu.data.wiring import Loader, check_timeout, start_producer, start_workers
from monai_gpu.data.workers.collate import Collate
from monai_gpu.data.workers.threads import InitFn, Workers
from monai_gpu.utils import transfer
from monai_gpu.utils.devices import DeviceLike, parse_device


class ContinuousDataLoader(Loader["_Session"]):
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
        collate_fn: as in `ThreadDataLoader`, like `worker_init_fn`, `multiprocessing_context` and `generator`.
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
        use_thread_workers: bool = False,
        device: DeviceLike = None,
        device_transform: DeviceTransform = None,
        shuffle: bool = True,
        progress: bool = True,
        buffer_size: int = 1,
        timeout: float = 0,
        collate_fn: Collate | None = None,
        worker_init_fn: InitFn = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        lazy: bool = False,
        strict: bool = False,
        backend: str | None = None,
        track_meta: bool | None = None,
        memory_format: torch.memory_format | None = None,
    ) -> None:
        self.dataset, self.batch_size, self.steps_per_epoch = dataset, batch_size, steps_per_epoch
        self.min_data_size, self.max_data_size, self.max_uses = min_data_size, max_data_size, max_uses
        self.num_workers, self.use_thread_workers, self.timeout = num_workers, use_thread_workers, timeout
        self.device, self.device_transform, self.collate_fn = device, device_transform, collate_fn or list_data_collate
        self.shuffle, self.progress, self.buffer_size, self.generator = shuffle, progress, buffer_size, generator
        if isinstance(multiprocessing_context, str):
            multiprocessing_context = torch.multiprocessing.get_context(multiprocessing_context)
        self.worker_init_fn, self.multiprocessing_context = worker_init_fn, multiprocessing_context
        self._options = Options(lazy, strict, backend, track_meta, memory_format)
        self._renew()
        self._split()

    def _renew(self) -> None:
        self._session = _Session()
        weakref.finalize(self, self._session.close).atexit = False  # the threads have handlers of their own for that

    @property
    def stats(self) -> PoolStats:
        """How long the loop waited in the current or last epoch, and how often samples are reused. It prints."""
        return self._session.stats

    def __len__(self) -> int:
        return self.steps_per_epoch

    def __iter__(self) -> Epoch:
        started, session, split = time.perf_counter(), self._session, self._split()
        session.end_epoch()
        steps = [] if self.device_transform is None and not split.cuts else self.device_transform
        tails, stats = tails_for(split, steps, self.device), PoolStats()
        maker = BatchMaker(
            split.dataset, tails, bool(split.cuts), self.collate_fn, self._options, self.device, False, session.streams,
            session.reported, stats,
        )  # fmt: skip
        seed = draw_epoch_seed(self.generator)
        session.stats = stats
        pool = self._fill(split, [Placement.of(tail) for tail in tails], tails[0].device, seed)
        pool.report(stats)

        slots = self.buffer_size + 1
        feed = TaskFeed(itertools.repeat(range(self.batch_size), self.steps_per_epoch), ahead=slots + 2)
        ending = _Ending(session, pool, feed)
        draws = Draws(pool, stats, self.progress, ending.close)
        pipeline = session.pipeline = Pipeline(draws, feed, ending.keep)
        start_producer(pipeline, maker, iter(feed), seed, slots, POLL)
        return Epoch(pipeline, Progress(), 1, stats, session.streams, started, owner=self)

    def close(self) -> None:
        """Stop the workers, and free the pool and pinned memory. Iterating again fills a new pool."""
        self._session.close()
        transfer.release_pinned_memory()

    def _split(self) -> SplitDataset:
        """The source, split at its boundary, once the arguments are known to fit it and each other."""
        self._check_counts()
        parse_device(self.device)
        dataset = self._session.adapt(self.dataset)
        if not isinstance(dataset, Calls | IterableDataset) and len(dataset) < self.min_data_size:
            raise ValueError(
                f"The dataset has {len(dataset)} items, but min_data_size is {self.min_data_size}. Lower it, or pass a "
                "function if every call makes a new sample."
            )
        check_timeout(self.timeout, self.num_workers)
        split = SplitDataset(dataset)
        cuts_for(split, self.device_transform)
        split.check_limits()
        check_split(split, "ContinuousDataLoader")
        return split

    def _check_counts(self) -> None:
        names = ["batch_size", "min_data_size", "max_data_size", "steps_per_epoch", "buffer_size", "num_workers"]
        for name in names if self.max_uses is None else [*names, "max_uses"]:
            value, least = getattr(self, name), 0 if name == "num_workers" else 1
            if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
                raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}.")
        if not 0 <= self.timeout < math.inf:
            raise ValueError(f"timeout must be a number of seconds, or 0 for none, not {self.timeout!r}.")
        if self.min_data_size > self.max_data_size:
            raise ValueError(
                f"min_data_size={self.min_data_size} is more than max_data_size={self.max_data_size}, so the pool "
                "could never start. Lower the one or raise the other."
            )
        if self.batch_size > self.min_data_size:
            raise ValueError(
                f"batch_size={self.batch_size} is more than min_data_size={self.min_data_size}, but a batch needs that "
                "many different samples. Raise min_data_size."
            )

    def _fill(self, split: SplitDataset, placements: list[Placement], device: torch.device, seed: int) -> Pool:
        """The pool, with its refill running. It is the last epoch's, unless what it was made from has changed."""
        session, sizes = self._session, (self.min_data_size, self.max_data_size, self.max_uses)
        settings = sizes, placements, device, get_track_meta()
        snapshot = Snapshot(session.adapt(self.dataset), indices=True, settings=settings)
        if session.made_from is None or not session.made_from.matches(snapshot):
            session.close()
        pool = session.pool = session.pool or Pool(*sizes)
        session.made_from = snapshot
        if not (pool.ended or pool.error) and (session.refill is None or session.refill.stopped):
            indices = indices_of(split.dataset, self.shuffle, seed, pool.produced)
            session.refill = Refill(pool, self._start_workers(split), session.streams, device)
            try:
                session.refill.start(seed, indices, placements, self.timeout)
            except BaseException:
                session.refill.stop(0)
                raise
        return pool

    def _start_workers(self, split: SplitDataset) -> Workers:
        count, source = self.num_workers, self._session.adapt(self.dataset)
        threads = self.use_thread_workers or isinstance(source, Stream)
        if isinstance(source, Stream) and not self.timeout:
            count = 0
        elif threads and isinstance(source, IterableDataset):
            count = min(count, 1)  # threads cannot be told apart to shard it
        init_fn, context = self.worker_init_fn, self.multiprocessing_context
        return start_workers(PackingReader, split, count, threads, init_fn, context)


class _Session:
    """What the loader keeps between epochs. Nothing that runs refers to the loader, so dropping it stops them all."""

    def __init__(self) -> None:
        self.stats = PoolStats()
        self.streams = SideStreams()
        self.reported: set[str] = set()
        self.pool: Pool | None = None
        self.made_from: Snapshot | None = None
        self.refill: Refill | None = None
        self.pipeline: Pipeline | None = None
        self._adapted: tuple[Any, Any] | None = None

    def adapt(self, source: Any) -> Any:
        """``source`` as a dataset, and always the same one."""
        if self._adapted is None or self._adapted[0] is not source:
            self._adapted = source, as_dataset(source)
        return self._adapted[1]

    def end_epoch(self) -> None:
        pipeline, self.pipeline = self.pipeline, None
        if pipeline is not None:
            pipeline.stop()

    def pause(self, grace: float = GRACE) -> None:
        if self.refill is not None:
            self.refill.stop(grace)

    def close(self) -> None:
        self.end_epoch()
        self.pause()
        if self.pool is not None:
            self.pool.clear()
        self.pool = self.made_from = self.refill = None


class _Ending:
    """What the end of an epoch does to the workers: a whole epoch leaves them running, and any other stops them."""

    def __init__(self, session: _Session, pool: Pool, feed: TaskFeed) -> None:
        self._session, self._pool, self._feed = session, pool, feed
        self._failed = True

    def keep(self, workers: Workers) -> bool:
        self._failed = False
        return self._feed.done

    def close(self, grace: float) -> None:
        self._session.pause(grace)
        if self._failed:  # after a `break`, an error that the loop has not seen waits for the next epoch
            self._pool.error = None
