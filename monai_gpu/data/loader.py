"""The loader: it checks its arguments and wires one epoch together."""

from __future__ import annotations

import collections
import copy
import itertools
import time
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import monai.data
import torch
from monai.data import get_track_meta, list_data_collate
from torch.utils.data import IterableDataset, IterDataPipe

from monai_gpu.batch.engine import Options
from monai_gpu.data.datasets.cuts import Placing
from monai_gpu.data.datasets.members import is_resident, members
from monai_gpu.data.datasets.repeatable import check_repeatable
from monai_gpu.data.datasets.seeding import draw_epoch_seed
from monai_gpu.data.datasets.snapshot import Snapshot
from monai_gpu.data.datasets.split import SplitDataset
from monai_gpu.data.device.batch_maker import BatchMaker
from monai_gpu.data.device.slow_steps import SlowSteps
from monai_gpu.data.device.tail import DeviceTransform, cuts_for, tails_for
from monai_gpu.data.epoch import Epoch, Pipeline, ResumedEpoch, TaskFeed
from monai_gpu.data.explain import explain_loader
from monai_gpu.data.lightning import Run, resumed_run
from monai_gpu.data.parts import PartAttribute, collate_part, worker_init_part
from monai_gpu.data.resident.cache import CacheEpoch
from monai_gpu.data.resident.packing import PackingReader
from monai_gpu.data.resuming.checkpoints import Start
from monai_gpu.data.resuming.tasks import Tasks
from monai_gpu.data.session import Session
from monai_gpu.data.stats import LoaderStats
from monai_gpu.data.wiring import Loader, check_timeout, start_producer, start_workers
from monai_gpu.data.workers.collate import Unbatched
from monai_gpu.data.workers.reader import Reader, Task
from monai_gpu.data.workers.threads import InitFn, Workers
from monai_gpu.tracing.clone import Cloner
from monai_gpu.utils import transfer
from monai_gpu.utils.bundles import without_short_name
from monai_gpu.utils.devices import DeviceLike, parse_device
from monai_gpu.utils.sizes import parse_size


class ThreadDataLoader(Loader[Session], monai.data.DataLoader):
    """Runs a dataset's chain in workers up to `CopyToDeviced`, and from there on whole batches on the device.

    The copy and the steps after it run in a thread of the main process, on a side stream, while the loop trains on the
    previous batch. Without such a step, this is a drop-in replacement for MONAI's `ThreadDataLoader`. Errors reach the
    loop, and name the item and the step. The dataset and its transforms are never reseeded.

    Args:
        dataset: any map-style or iterable dataset.
        buffer_size: how many finished batches may wait for the loop, besides the one being made.
        buffer_timeout: seconds between a waiting thread's checks that it should still wait.
        repeats: how many times in a row each batch is yielded.
        use_thread_workers: make the workers threads instead of processes.
        device: copy batches to this device. It also stands in for a `CopyToDeviced` step's `device=None`.
        device_transform: a transform, list or `Compose` to run on the device after the dataset's own chain.
        device_cache: a budget in bytes, or with a unit as in "8GB", for keeping items on the device as they are just
            before the copy. Later epochs read only the others. No step before the copy may be random.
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
        >>> from monai_gpu import CopyToDeviced
        >>> chain = Compose([CopyToDeviced("image"), RandFlipd("image", prob=0.5)])
        >>> dataset = Dataset([{"image": torch.rand(1, 8, 8)} for _ in range(4)], chain)
        >>> [tuple(batch["image"].shape) for batch in ThreadDataLoader(dataset, batch_size=2)]
        [(2, 1, 8, 8), (2, 1, 8, 8)]
    """

    collate_fn: Any = PartAttribute(collate_part)
    worker_init_fn: Any = PartAttribute(worker_init_part)
    _warns_of_slow_steps = False
    _skipped_repeats = 0  # of the first batch, where accelerate skips steps

    def __init__(
        self,
        dataset: Any,
        buffer_size: int = 1,
        buffer_timeout: float = 0.01,
        repeats: int = 1,
        use_thread_workers: bool = False,
        *,
        device: DeviceLike = None,
        device_transform: DeviceTransform = None,
        device_cache: int | float | str | None = None,
        lazy: bool = False,
        strict: bool = False,
        backend: str | None = None,
        track_meta: bool | None = None,
        memory_format: torch.memory_format | None = None,
        **kwargs: Any,
    ) -> None:
        kwargs["collate_fn"] = kwargs.get("collate_fn") or list_data_collate
        # Not MONAI's constructor, which reseeds the dataset and rewinds the generator.
        torch.utils.data.DataLoader.__init__(self, dataset, **kwargs)
        # Lightning rebuilds a loader from the attributes that are named like its arguments.
        self.buffer_size, self.buffer_timeout, self.repeats = buffer_size, buffer_timeout, repeats
        self.use_thread_workers, self.device, self.device_transform = use_thread_workers, device, device_transform
        self.device_cache, self.lazy, self.strict, self.backend = device_cache, lazy, strict, backend
        self.track_meta, self.memory_format = track_meta, memory_format
        self._renew()
        self._check(dataset)

    def _renew(self) -> None:
        self._session = Session()

    def _check(self, dataset: Any) -> None:
        counts = {"buffer_size": self.buffer_size, "repeats": self.repeats, "prefetch_factor": self.prefetch_factor}
        for name, value in counts.items():
            if not (isinstance(value, int) and value >= 1) and (value is not None or name != "prefetch_factor"):
                raise ValueError(f"{name} must be a whole number of at least 1, not {value!r}.")
        check_timeout(self.timeout, self.num_workers)
        if isinstance(dataset, IterDataPipe):
            raise TypeError("DataPipes are not supported. Use a monai.data.IterableDataset, which shards by worker.")
        parse_device(self.device)
        self._options()
        split = self._split()
        split.check_limits()
        self._follow(split)
        self._budget(split)

    def _split(self) -> SplitDataset:
        return SplitDataset(self.dataset, self._placing(), self.device_transform is None and not self._cache_bytes())

    def _placing(self) -> Placing | None:
        return None

    def _cache_bytes(self) -> int:
        return 0 if self.device_cache is None else parse_size(self.device_cache, "device_cache")

    def _follow(self, split: SplitDataset) -> None:
        """Show the checkpoints what may change from epoch to epoch."""
        clone = Cloner()
        for cut in cuts_for(split, self.device_transform) if self.device_transform is not None else ():
            clone(cut.chain)
        self._session.checkpoints.follow(self, [*split.steps, *(step for step, _ in clone.pairs)])

    def _rebuilt(self, dataset: Any, skipped_repeats: int, *args: Any, **kwargs: Any) -> ThreadDataLoader:
        """A loader of this class and with these options, from the arguments of torch's."""
        twin = copy.copy(self)
        del vars(twin)["_DataLoader__initialized"]
        torch.utils.data.DataLoader.__init__(twin, dataset, *args, **kwargs)
        twin._skipped_repeats = skipped_repeats
        twin._check(dataset)
        return twin

    def _budget(self, split: SplitDataset) -> int:
        """The bytes that the device cache may take, once it is sure that keeping items changes no batch."""
        if budget := self._cache_bytes():
            check_repeatable(split)
            if not split.cuts and self.device_transform is None and self.device is None:
                raise ValueError(
                    "device_cache keeps what is copied to a device, but nothing is. Add CopyToDeviced to the dataset's "
                    "chain, before its first random step, or pass device= or device_transform=."
                )
        return budget

    @property
    def stats(self) -> LoaderStats:
        """How long the loop waited and each stage took, in the current or last epoch. It prints as a summary."""
        return self._session.stats

    def __len__(self) -> int:
        return super().__len__() * self.repeats - self._skipped_repeats

    def state_dict(self) -> dict[str, Any]:
        """How far the loop has come, for `load_state_dict` in another process. What was read ahead does not count.

        It holds plain values alone, so `torch.load(weights_only=True)` reads it.
        """
        return self._session.checkpoints.state(self)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next iteration give the rest of the stored epoch or, if that was over, the one after it.

        Raises:
            ValueError: if the state is not one of ours, or is from the middle of an epoch of a different loader.
        """
        if state_dict != {}:  # as in torchdata
            self._follow(self._split())
            self._session.checkpoints.load(self, state_dict, may_move_on=resumed_run(self) is not None)

    def __iter__(self) -> Epoch | ResumedEpoch:  # type: ignore[override]
        if (run := resumed_run(self)) or self._session.checkpoints.loaded:
            return ResumedEpoch(partial(self._resume, run), self)
        return self._start(Start())

    def _resume(self, run: Run | None) -> Epoch | None:
        session = self._session
        if run is not None:
            self.load_state_dict(run.take_state(self))
            run.set_epoch(self)  # again, as the state may have been loaded only now
            session.checkpoints.catch_up(self, run.epoch)
        start = session.checkpoints.next_start(self, None if run is None else run.trained)
        return None if start is None else self._start(start)

    def _start(self, start: Start) -> Epoch:
        started, session = time.perf_counter(), self._session
        split = self._split()
        budget = self._budget(split)
        maker = self._batch_maker(split, budget)
        cache = self._session.open_cache(budget, self.dataset, maker)
        session.checkpoints.follow(self, [*split.steps, *(step for tail in maker.tails for step, _ in tail.pairs)])
        count = start.worker_count(self._worker_count(split, maker, cache))
        depth = self.prefetch_factor or 1 if count else 1
        slots = self.buffer_size + 1  # as in MONAI, one more is in the making; it evens out slow and fast batches
        in_order = getattr(self, "in_order", True)
        progress = start.progress(in_order or isinstance(self.dataset, IterableDataset), self._skipped_repeats)
        tasks = Tasks()
        with session.checkpoints.starting(start, count, tasks, progress) as on_step:
            tasks.begin(self._tasks())
            seed = draw_epoch_seed(self.generator)  # before the sampler's first draw, as in torch
            if start.skipped is not None:
                tasks.skip(start.skipped)
            feed = TaskFeed(tasks, ahead=depth * max(count, 1) + slots + 1)
        session.stats = maker.stats
        maker.slow_steps = SlowSteps(count, maker.stats, session.reported) if self._warns_of_slow_steps else None

        # Without a tail, workers collate.
        settings = [tail.cut.start for tail in maker.tails], vars(self)["collate_fn"], get_track_meta()
        snapshot = (
            Snapshot(self.dataset, indices=True, records=True, settings=settings) if self.persistent_workers else None
        )
        workers = self._session.take(snapshot, count) or self._start_workers(split, maker, count, cache)
        pipeline = Pipeline(workers, feed, keep=lambda workers: session.keep(workers, snapshot))
        requests = map(cache.request, feed) if cache else iter(feed)
        poll, first = max(self.buffer_timeout, 1e-3), progress.batches
        start_producer(pipeline, maker, requests, seed, slots, poll, depth, in_order, self.timeout, first, start.marks)
        session.pipelines.add(pipeline)
        epoch = Epoch(pipeline, progress, self.repeats, maker.stats, maker.streams, started, self, on_step)
        collections.deque(itertools.islice(epoch, start.discard or 0), maxlen=0)
        return epoch

    def explain(self, samples: Sequence[Any] | None = None) -> str:
        """Say where each step runs, which steps share a pass, and what falls back. It consumes no random draws.

        Args:
            samples: outputs of the steps before the copy. By default the first batch is read to get some.
        """
        split = self._split()
        budget = self._budget(split)
        maker = self._batch_maker(split, budget)
        count = self._worker_count(split, maker, None)
        kind = "thread" if self.use_thread_workers else "process"
        return explain_loader(split, maker, samples, self.batch_size or 1, count, kind, budget)

    def boundaries(self) -> list[tuple[Any, int]]:
        """Each of the dataset's chains that is cut, with the number of its first step after the boundary."""
        return [(cut.chain, cut.start) for cut in self._split().cuts]

    def close(self) -> None:
        """Stop all epochs and workers, and free the device cache and pinned memory. Iterating starts anew."""
        self._session.close()
        transfer.release_pinned_memory()

    def _options(self) -> Options:
        return Options(self.lazy, self.strict, self.backend, self.track_meta, self.memory_format)

    def _batch_maker(self, split: SplitDataset, budget: int) -> BatchMaker:
        steps, collate = self.device_transform, vars(self)["collate_fn"]
        if steps is None and budget and not split.cuts:
            steps = []  # items are kept one by one, so they are collated on the device
        return BatchMaker(
            dataset=split.dataset,
            tails=tails_for(split, steps, self.device),
            from_dataset=bool(split.cuts),
            collate=Unbatched(collate) if self.batch_sampler is None else collate,
            options=self._options(),
            device=self.device,
            pin=self.pin_memory and torch.cuda.is_available(),
            streams=self._session.streams,
            reported=self._session.reported,
        )

    def _tasks(self) -> Iterator[Task]:
        if isinstance(self.dataset, IterableDataset):
            return itertools.repeat(range(self.batch_size or 1))
        if self.batch_sampler is None:
            return ([index] for index in self.sampler)
        return map(list, self.batch_sampler)  # a copy, since we read ahead and the sampler may reuse its list

    def _init_fn(self) -> InitFn:
        function: InitFn = vars(self)["worker_init_fn"]
        return None if function is monai.data.worker_init_fn else function  # seeded already

    def _worker_count(self, split: SplitDataset, maker: BatchMaker, cache: CacheEpoch | None) -> int:
        if cache is not None and self.num_workers and cache.needs_no_workers():
            return 0
        if maker.tails and self._init_fn() is None and all(map(is_resident, members(split.dataset))):
            return 0  # workers would have nothing to do but copy whole volumes that the tail reads a window of
        if self.use_thread_workers and isinstance(self.dataset, IterableDataset):
            return min(self.num_workers, 1)  # threads would share its source, which may be a single iterator
        return self.num_workers

    def _start_workers(self, split: SplitDataset, maker: BatchMaker, count: int, cache: CacheEpoch | None) -> Workers:
        def reader(split: SplitDataset) -> Reader:
            batched = self.batch_sampler is not None
            if cache is not None:
                return PackingReader(split, batched)
            return Reader(split, maker.collate if collates else None, self.drop_last, batched)

        threads, context = self.use_thread_workers, self.multiprocessing_context
        collates = not maker.tails or (count > 0 and not threads and maker.can_take_batches())
        return start_workers(reader, split, count, threads, self._init_fn(), context, self.persistent_workers)


__dir__ = without_short_name(globals(), "ThreadDataLoader")
