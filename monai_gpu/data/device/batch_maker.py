"""What the producer thread does with a response: copy it, run its tail, collate it."""

from __future__ import annotations

import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from monai.transforms import Compose
from torch.profiler import record_function
from torch.utils.data._utils.pin_memory import pin_memory

from monai_gpu.batch import collector
from monai_gpu.batch.engine import Engine, Options
from monai_gpu.data.datasets.item_errors import name_item
from monai_gpu.data.device.streams import Handoff, SideStreams
from monai_gpu.data.device.tail import Tail, choose_device
from monai_gpu.data.device.upload import upload_batch
from monai_gpu.data.stats import LoaderStats
from monai_gpu.data.workers.collate import Collate
from monai_gpu.data.workers.forking import defer_forks
from monai_gpu.data.workers.reader import Item, Response
from monai_gpu.utils import transfer
from monai_gpu.utils.devices import DeviceLike


@dataclass
class BatchMaker:
    """Turns one epoch's responses into batches.

    Attributes:
        dataset: the split's dataset, to name items by.
        tails: one for each cut.
        from_dataset: whether they were cut from the dataset's chains. Then they say what is copied; otherwise all is.
        device: the loader's argument.
        reported: names of the unreachable boundaries that this loader has warned of.
        through: if set, is called with a response's items and the function that finishes them, and returns the batch.
    """

    dataset: Any
    tails: list[Tail]
    from_dataset: bool
    collate: Collate
    options: Options
    device: DeviceLike
    pin: bool
    streams: SideStreams
    reported: set[str]
    stats: LoaderStats = field(default_factory=LoaderStats)
    through: Callable[[list[Item], Callable[[list[Item]], Any]], Any] | None = None

    def __post_init__(self) -> None:
        self._device = self.tails[0].device if self.tails else None
        if self._device is None and self.device is not None:
            self._device = choose_device([], self.device)

    def begin(self, seed: int) -> None:
        """Start the epoch."""
        for tail in self.tails:
            tail.seed_epoch(seed)
        self.streams.begin()

    def __call__(self, response: Response) -> Handoff:
        start, copying = time.perf_counter(), transfer.seconds_copying()
        with defer_forks():
            handoff = self._make(response)
        copying = transfer.seconds_copying() - copying
        self.stats.workers += response.seconds
        self.stats.copy += copying
        if response.items is not None:
            self.stats.device_transforms += time.perf_counter() - start - copying
        return handoff

    def _make(self, response: Response) -> Handoff:
        device, batch = self._device, response.batch
        if response.deferred:
            device = self._device = choose_device(response.deferred, device)  # also for batches that skip it
            self._report_unreachable(type(response.deferred[0]).__name__)
        if device is None:
            return Handoff(pin_memory(batch) if self.pin else batch)
        with self.streams.running(device, response):
            if response.items is not None:
                with record_function("monai_gpu.device_transforms"), collector.patient(len(response.items)):
                    run = self._run_tails
                    batch = self.through(response.items, run) if self.through else run(response.items)
            if not self.from_dataset:
                with record_function("monai_gpu.copy"):
                    batch = upload_batch(batch, device)
            return Handoff(batch, device)

    def _run_tails(self, items: list[Item]) -> Any:
        groups: dict[int | None, list[Item]] = {}  # a tail gets all its items at once, as it may mix them
        for item in items:
            groups.setdefault(item.tail, []).append(item)
        drawn = {}
        for tail, group in groups.items():
            run = self._run(group)
            drawn[tail] = iter(run.draw([item.sample for item in group], before=partial(self._seed_item, group)))
        results = [next(drawn[item.tail]) for item in items]
        return (run if len(groups) == 1 else self._run(items)).collate(results, self.collate)

    def _run(self, items: Sequence[Item]) -> Engine:
        def describe(i: int) -> str:
            return name_item(self.dataset, items[i].index, items[i].sample)

        return Engine(self.chain_for(items), self.options, describe)

    def _seed_item(self, items: Sequence[Item], i: int) -> None:
        item = items[i]
        if item.tail is not None and item.seed is not None:
            self.tails[item.tail].seed_item(item.seed)

    def chain_for(self, items: Sequence[Item]) -> Compose:
        """The chain that finishes the first of these items."""
        item, tail = items[0], self.tails[items[0].tail or 0]
        if item.tail is None and self.from_dataset:  # a member without a boundary must still join the batch
            return tail.copy_only()
        return tail.chain([item.sample for item in items])

    def _report_unreachable(self, name: str) -> None:
        if not self.reported:
            self.reported.add(name)
            warnings.warn(
                f"The loader cannot split this dataset's chain at {name}, so the steps after it run per sample on the "
                "CPU and the batch is copied afterwards. To run them batched on the device, take them and the copy "
                "out of the chain and pass them as ThreadDataLoader(..., device_transform=).",
                stacklevel=1,
            )
