"""What the producer thread does with a response: copy it, run its tail, collate it."""

from __future__ import annotations

import itertools
import time
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from monai.data import MetaTensor, list_data_collate
from torch.utils.data._utils.pin_memory import pin_memory

from monai_gpu.batch.chain import Chain
from monai_gpu.batch.engine import Engine, Options
from monai_gpu.batch.inputs import Samples
from monai_gpu.data.datasets.cache_reads import copy_windows
from monai_gpu.data.datasets.item_errors import name_item
from monai_gpu.data.datasets.marks import Assignments, Marker
from monai_gpu.data.datasets.members import members, tail_number
from monai_gpu.data.datasets.seeding import transforms_in
from monai_gpu.data.device.parts import Rows, finish_parts
from monai_gpu.data.device.slow_steps import SlowSteps
from monai_gpu.data.device.streams import Handoff, SideStreams
from monai_gpu.data.device.tail import Tail, choose_device, must_take_turns
from monai_gpu.data.device.upload import upload_batch
from monai_gpu.data.stats import LoaderStats
from monai_gpu.data.workers.collate import Collate
from monai_gpu.data.workers.pausing import defer_pauses
from monai_gpu.data.workers.reader import Item, Response
from monai_gpu.utils import transfer
from monai_gpu.utils.devices import DeviceLike
from monai_gpu.utils.nested import map_leaves
from monai_gpu.utils.profiling import interpreter_seconds, profiled

_UNREACHABLE = "a boundary that cannot be reached"

Finished = tuple[Any, list[Any] | None]
"""A batch, and all that its metadata may hold on a device, if that is known."""


@dataclass
class BatchMaker:
    """Turns one epoch's responses into batches.

    Attributes:
        dataset: the split's dataset, to name items by.
        tails: one for each cut.
        from_dataset: whether they were cut from the dataset's chains. The user's boundaries then say what is copied.
        device: the loader's argument.
        reported: what this loader has warned of.
        through: if set, is called with a response's items and the function that finishes them, and returns the batch.
        slow_steps: if set, is told how long the steps that fall back take.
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
    through: Callable[[list[Item], Callable[[list[Item]], Finished]], Finished] | None = None
    slow_steps: SlowSteps | None = None

    def __post_init__(self) -> None:
        self._device = self.tails[0].device if self.tails else None
        if self._device is None and self.device is not None:
            self._device = choose_device([], self.device)
        self._interpreter = 0.0
        self.in_parts = any(tail.cut.is_part for tail in self.tails)
        self._copies_all = not self.from_dataset or any(
            tail.cut.reason or tail.cut.is_part or tail.cut.copies for tail in self.tails
        )
        # A `collate_fn` that was written for MONAI's loader may need NumPy's arrays. The batch is copied after it.
        alone = len(self.tails) == 1 and not self.in_parts and None not in map(tail_number, members(self.dataset))
        self._spares = alone and bool(self.tails[0].cut.reason) and self.collate is not list_data_collate
        self._only_collates = all(tail.cut.reason and not tail.steps for tail in self.tails)
        self._take_turns = must_take_turns(self.tails)

    def can_take_batches(self) -> bool:
        """Whether the tails would only collate and copy, so that worker processes may do the first."""
        return self._only_collates and not self.in_parts and self.options.memory_format is None

    def begin(self, seed: int, stored: Mapping[str, Any] | None = None) -> None:
        """Start the epoch, or go on with it from a `stored` mark."""
        for tail in self.tails:
            tail.seed_epoch(seed)
        steps = [step for tail in self.tails for step in tail.steps]
        assignments = Assignments((pair for tail in self.tails for pair in tail.pairs), steps)
        self.mark = Marker([*self.tails, *transforms_in(steps)], assignments, stored)
        self.streams.begin()

    def __call__(self, response: Response) -> Handoff:
        start, copying = time.perf_counter(), transfer.seconds_copying()
        with defer_pauses(uses_device=True):
            handoff = self._make(response)
        copying = transfer.seconds_copying() - copying
        self.stats.workers += response.seconds
        self.stats.copy += copying
        before, self._interpreter = self._interpreter, interpreter_seconds()  # the thread is as old as the epoch
        self.stats.interpreter += self._interpreter - before + response.interpreter
        if response.items is not None:
            self.stats.device_transforms += time.perf_counter() - start - copying
        return handoff

    def _make(self, response: Response) -> Handoff:
        device, batch = self._device, response.batch
        if self.options.track_meta is False:
            batch = map_leaves(lambda leaf: leaf.as_tensor() if isinstance(leaf, MetaTensor) else leaf, batch)
        if response.deferred:
            device = self._device = choose_device(response.deferred, device)  # also for batches that skip it
            self._report_unreachable(type(response.deferred[0]).__name__)
        if device is None:
            return Handoff(pin_memory(batch) if self.pin else batch)
        in_metadata = None
        with self.streams.running(device, batch if response.items is None else [one.sample for one in response.items]):
            if response.items is not None:
                with profiled("monai_gpu.device_transforms"):
                    run = self._run_parts if self.in_parts else self._run_tails
                    batch, in_metadata = self.through(response.items, run) if self.through else run(response.items)
            if self._copies_all:
                with profiled("monai_gpu.copy"):
                    batch = upload_batch(batch, device)
            return Handoff(batch, device, in_metadata)

    def _run_tails(self, items: list[Item]) -> Finished:
        def describe(number: int) -> str:
            return name_item(self.dataset, items[number].index, items[number].sample)

        def seed(number: int) -> None:
            if (item := items[number]).tail is not None and item.seed is not None:
                self.tails[item.tail].seed_item(item.seed)

        def collate_with_gaps(samples: list[Any]) -> Any:
            finished = iter(samples)
            return self.collate([None if item.sample is None else next(finished) for item in items])

        engine = Engine(self.options, describe, self.reported)
        present = [number for number, item in enumerate(items) if item.sample is not None]
        if len(present) < len(items) and self.collate is list_data_collate:
            missing = min(set(range(len(items))).difference(present))
            raise TypeError(f"The dataset gave None for {describe(missing)}. Pass a collate_fn that drops such items.")
        if not present:
            return collate_with_gaps([]), None
        if self._only_collates and any(_is_nested(item.sample) for item in items):
            return self.collate([copy_windows(item.sample) for item in items]), None
        for tail, numbers in self._by_tail(items, present):
            chain, samples = self.chain_for(tail, [items[number].sample for number in numbers])
            seeded = any(items[number].seed is not None for number in numbers)
            engine.trace(chain, Samples.of(samples, bool(chain.compose.map_items), numbers), seed if seeded else None)
        batch = self._collated(engine, self.collate if len(present) == len(items) else collate_with_gaps)
        return batch, engine.device_data()

    def _run_parts(self, items: list[Item]) -> Finished:
        def run(tail: int, rows: Rows, collate: Collate) -> Any:
            def describe(row: int) -> str:
                return name_item(self.dataset, items[rows[row][0]].index, rows[row][1])

            def seed(row: int) -> None:
                if (own := items[rows[row][0]].seed) is not None and (not row or rows[row - 1][0] != rows[row][0]):
                    self.tails[tail].seed_item(own)

            engine, parts = Engine(self.options, describe, self.reported), [part for _, part in rows]
            chain, seeded = self.tails[tail].chain(parts), any(item.seed is not None for item in items)
            engine.trace(chain, Samples.of(parts, bool(chain.compose.map_items)), seed if seeded else None)
            return self._collated(engine, collate)

        return finish_parts(items, run, self.collate, self.tails[0].device), None

    def _collated(self, engine: Engine, collate: Collate) -> Any:
        if self.slow_steps is not None:
            self.slow_steps.add(engine.tracer.fallbacks.seconds)
        return engine.collate(collate)

    def _by_tail(self, items: list[Item], numbers: list[int]) -> list[tuple[int | None, list[int]]]:
        """Each tail gets its items at once, as it may mix them. But tails that share a step take turns in order."""
        if self._take_turns:
            return [(tail, list(run)) for tail, run in itertools.groupby(numbers, lambda number: items[number].tail)]
        tails = dict.fromkeys([items[number].tail for number in numbers])
        return [(tail, [number for number in numbers if items[number].tail == tail]) for tail in tails]

    def chain_for(self, tail: int | None, samples: list[Any]) -> tuple[Chain, list[Any]]:
        """The chain that finishes `samples`, whose items name `tail`, and the samples as it takes them."""
        if tail is None and self.from_dataset:  # a member without a boundary must still join the batch
            return self.tails[0].copy_only, samples
        own = self.tails[tail or 0]
        samples = own.inputs(samples)
        return own.chain(samples, self._spares), samples

    def _report_unreachable(self, name: str) -> None:
        if _UNREACHABLE not in self.reported:
            self.reported.add(_UNREACHABLE)
            warnings.warn(
                f"The loader cannot split this dataset's chain at {name}, so the steps after it run per sample on the "
                "CPU and the batch is copied afterwards. To run them batched on the device, take them and the copy "
                "out of the chain and pass them as ThreadDataLoader(..., device_transform=).",
                stacklevel=1,
            )


def _is_nested(sample: Any) -> bool:
    """Whether it is like `((view, view), class)`, whose views a tail would take for patches."""
    return isinstance(sample, tuple) and any(isinstance(part, list | tuple) for part in sample)
