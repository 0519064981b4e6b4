"""What the main process does with a response: copy it, run its tails, collate it."""

from __future__ import annotations

import itertools
import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from monai.data import MetaTensor, list_data_collate

from monai_gpu.data.datasets.cache_reads import copy_windows
from monai_gpu.data.datasets.marks import Marks
from monai_gpu.data.datasets.members import name_item
from monai_gpu.data.datasets.plan import Plan
from monai_gpu.data.datasets.unfinished import Item, substituted
from monai_gpu.data.device.streams import Handoff, SideStreams
from monai_gpu.data.device.tail import Tails, choose_device, runs_in_the_loop
from monai_gpu.data.stats import LoaderStats, SlowSteps
from monai_gpu.data.workers.collate import Collate, is_users
from monai_gpu.data.workers.reader import add_batch_context
from monai_gpu.data.workers.tasks import Response
from monai_gpu.engine.engine import Engine, Options
from monai_gpu.engine.inputs import Samples
from monai_gpu.integrations.private import pin_memory
from monai_gpu.transforms.device import copy_to_device
from monai_gpu.utils import transfer
from monai_gpu.utils.devices import DeviceLike
from monai_gpu.utils.objects import Opaque, map_leaves
from monai_gpu.utils.profiling import profiled

_UNREACHABLE = "a boundary that cannot be reached"

Finished = tuple[Any, list[Any] | None]
"""A batch, and all that its metadata may hold on a device, if that is known."""

Rest = Callable[[], tuple[Any, Marks]]
"""What is left for the loop's thread to do. It gives the batch, and what making that changed."""


@dataclass
class BatchMaker(Opaque):
    """Turns one epoch's responses into batches. The user's code is left to the loop's thread and stream.

    Attributes:
        device: the loader's argument.
        target: the device that batches go to, if any.
        reported: what this loader has warned of.
        through: if set, makes the batch of a response's items, given the function that finishes them and the tails.
        slow_steps: if set, is told how long the steps that fall back take.
        in_the_loop: whether the tails run in the loop's thread.
    """

    plan: Plan
    collate: Collate
    options: Options
    device: DeviceLike
    pin: bool
    streams: SideStreams
    reported: set[str]
    stats: LoaderStats = field(default_factory=LoaderStats)
    through: Callable[[list[Item], Callable[[list[Item]], Finished], Tails], Finished] | None = None
    slow_steps: SlowSteps | None = None

    def __post_init__(self) -> None:
        chains = self.plan.cut_chains
        boundaries = [chain.boundary for chain in chains if chain.boundary is not None]
        self.target = choose_device(boundaries, self.device) if chains or self.device is not None else None
        self.in_the_loop = any(map(runs_in_the_loop, chains))
        self.collates_in_the_loop = is_users(self.collate)
        # The user's boundary in a stock dataset's chain says what is copied.
        self._copies_all = not chains or any(
            one.boundary is None or (one.cut and (one.cut.is_part or one.cut.is_lazy)) or one is self.plan.appended
            for one in chains
        )
        self._only_collates = all(chain.cut and chain.cut.is_automatic and not chain.tail for chain in chains)
        self._take_turns = bool(self.plan.sharing) and not any(chain.mixes() for chain in chains)

    @property
    def does_nothing(self) -> bool:
        """Whether a reader's batches are finished as they are."""
        stays = self.target is None or (self.target.type == "cpu" and not torch.cuda.is_initialized())
        return stays and not (self.plan.cut_chains or self.pin or self.options.track_meta is False)

    def note(self, response: Response) -> None:
        """Take in how a response was read."""
        self.stats.workers += response.seconds
        self.stats.interpreter += response.interpreter
        if response.deferred:
            self.target = choose_device(response.deferred, self.target)  # also for batches that skip it
        if response.deferred and _UNREACHABLE not in self.reported:
            self.reported.add(_UNREACHABLE)
            warnings.warn(
                f"The loader cannot split this dataset's chain at {type(response.deferred[0]).__name__}, so the steps "
                "after it run per sample on the CPU and the batch is copied afterwards. To run them batched on the "
                "device, take them and the copy out of the chain and pass them to the loader as device_transform=.",
                stacklevel=1,
            )

    def __call__(self, response: Response, tails: Tails) -> Rest:
        """Do what any thread may."""
        self.note(response)
        tails.start_from(response.starts)
        if response.has_ended:
            return self._dropped(response, tails)
        if response.items is None:
            copied = self._timed(self._copy, response.batch)
            return lambda: (copied.accept(), {})
        if self.in_the_loop:
            return partial(self.in_loop, response, tails)
        handoff, marks = self._timed(self._finish, response, tails)
        if self.collates_in_the_loop:
            return partial(self._timed, self._collate_here, handoff, marks, response, tails)
        return lambda: (handoff.accept(), marks)

    def _dropped(self, response: Response, tails: Tails) -> Rest:
        """The items that `drop_last` leaves out of an iterable dataset use up their draws, as in MONAI."""

        def finish_here() -> tuple[None, Marks]:
            with tails.turn:
                marks = self._finish(response, tails, collate=list)[1]
            return None, marks | tails.mark_globals()

        draws = response.items and not any(chain.mixes() for chain in self.plan.cut_chains)
        if draws and self.in_the_loop:
            return finish_here
        marks = self._finish(response, tails, collate=list)[1] if draws else {}
        return lambda: (None, marks)

    def in_loop(self, response: Response, tails: Tails, arriving: Iterable[Item] | None = None) -> tuple[Any, Marks]:
        """Make the whole batch in the loop's thread. Items that are still `arriving` are each finished as they do."""
        with tails.turn:
            handoff, marks = self._timed(self._finish, response, tails, arriving)
        if self.collates_in_the_loop:
            return self._timed(self._collate_here, handoff, marks, response, tails)
        return handoff.accept(), marks | tails.mark_globals()

    def _timed(self, function: Callable[..., Any], *arguments: Any) -> Any:
        start, copying = time.perf_counter(), transfer.copying.seconds
        result = function(*arguments)
        copying = transfer.copying.seconds - copying
        self.stats.copy += copying
        if function != self._copy:
            self.stats.device_transforms += time.perf_counter() - start - copying
        return result

    def _copy(self, batch: Any) -> Handoff:
        """Of a batch that a reader has collated."""
        device, batch = self.target, self._as_asked(batch)
        if device is None:
            return Handoff(batch)
        with self.streams.running(device, batch):
            return Handoff(self._uploaded(batch), device)

    def _as_asked(self, batch: Any) -> Any:
        """A batch that the engine has not collated, with `track_meta` and `pin_memory` applied."""
        if self.options.track_meta is False:
            batch = map_leaves(lambda leaf: leaf.as_tensor() if isinstance(leaf, MetaTensor) else leaf, batch)
        return pin_memory(batch) if self.pin and self.target is None else batch

    def _uploaded(self, batch: Any) -> Any:
        if self.target is None or (self.target.type == "cpu" and not torch.cuda.is_initialized()):
            return batch
        with profiled("monai_gpu.copy"):
            return transfer.upload_batch(batch, self.target)

    def _finish(
        self, response: Response, tails: Tails, arriving: Iterable[Item] | None = None, collate: Collate | None = None
    ) -> tuple[Handoff, Marks]:
        """The batch or, for the user's collate function, its samples."""
        items, device = response.items, self.target
        assert items is not None
        is_finished = self.collates_in_the_loop and self._copies_all and not (response.needs_tails or arriving)
        if device is None or (not self.through and (is_finished or not self.plan.cut_chains)):
            return Handoff([item.sample for item in items]), {}
        collate = collate or (list if self.collates_in_the_loop else self.collate)
        run = partial(self._run_parts if response.in_parts else self._run_tails, tails, collate)
        running = self.streams.in_the_loop if self.in_the_loop else self.streams.running
        with running(device, [item.sample for item in items]), profiled("monai_gpu.device_transforms"):
            if arriving is not None:
                batch, in_metadata = self._run_tails(tails, collate, items, arriving)
            else:
                batch, in_metadata = self.through(items, run, tails) if self.through else run(items)
            if self._copies_all and not self.collates_in_the_loop:
                batch = self._uploaded(batch)
            used = rows_by_tail(items) if response.in_parts else {item.tail for item in items} - {None}
            return Handoff(batch, device, in_metadata), tails.mark(used)  # type: ignore[arg-type]

    def _collate_here(self, samples: Handoff, marks: Marks, response: Response, tails: Tails) -> tuple[Any, Marks]:
        try:
            with tails.turn:
                batch = Engine(self.options, reported=self.reported).on_batch(self.collate, samples.accept())
        except Exception as error:
            add_batch_context(error, self.plan.dataset, response.items or ())
            raise
        batch = self._as_asked(batch)
        return self._uploaded(batch) if self._copies_all else batch, marks | tails.mark_globals()

    def _run_tails(
        self, tails: Tails, collate: Collate, items: list[Item], arriving: Iterable[Item] | None = None
    ) -> Finished:
        def describe(number: int) -> str:
            return name_item(self.plan.dataset, items[number].index, items[number].sample)

        def seed(number: int) -> None:
            if (item := items[number]).tail is not None and item.seed is not None:
                tails.seed_item(item.tail, item.seed)

        def trace(tail: int | None, numbers: list[int]) -> None:
            assert self.target is not None
            chain, samples = tails.chain(tail, [items[number].sample for number in numbers], self.target)
            seeded = any(items[number].seed is not None for number in numbers)
            own = Samples.of(samples, bool(chain.compose.map_items), numbers)
            try:
                engine.trace(chain, own, seed if seeded else None)
            except Exception as error:
                # A `Compose` raises a `RuntimeError` from a step's error, and an automatic boundary must not show.
                is_automatic = any(one.cut and one.cut.is_automatic for one in self.plan.cut_chains)
                if is_automatic and not isinstance(error, RuntimeError | MemoryError):
                    raise RuntimeError(f"applying transform: {type(error).__name__}: {error}") from error
                raise

        def collate_with_gaps(samples: list[Any]) -> Any:
            finished = iter(samples)
            return collate([None if item.sample is None else next(finished) for item in items])

        engine = Engine(self.options, describe, self.reported)
        for item in arriving or ():
            items.append(item)
            if item.sample is not None:
                trace(item.tail, [len(items) - 1])
        present = [number for number, item in enumerate(items) if item.sample is not None]
        if len(present) < len(items) and collate is list_data_collate:
            missing = min(set(range(len(items))).difference(present))
            raise TypeError(f"The dataset gave None for {describe(missing)}. Pass a collate_fn that drops such items.")
        if not present:
            return collate_with_gaps([]), None
        if self._only_collates and any(_is_nested(item.sample) for item in items):
            return collate([copy_windows(item.sample) for item in items]), None
        for tail, numbers in self._by_tail(items, present) if arriving is None else ():
            trace(tail, numbers)
        if self.slow_steps is not None:
            self.slow_steps.add(engine.runner.fallbacks.seconds)
        batch = engine.collate(collate if len(present) == len(items) else collate_with_gaps)
        return batch, engine.device_data()

    def _run_parts(self, tails: Tails, collate: Collate, items: list[Item]) -> Finished:
        """For items whose parts have a tail each, such as an image and its mask."""
        rows, samples, run = rows_by_tail(items), _marked(items), partial(self._run_tails, tails)
        makes_lists = any(chain.makes_patches() for chain in self.plan.cut_chains)
        makes_lists |= any(isinstance(part.sample, list | tuple) for own in rows.values() for part in own)
        if collate is list_data_collate and not makes_lists and (columns := _columns(samples, rows)) is not None:
            batch = {
                place: (run(collate, column) if type(column[0]) is Item else collate([(one,) for one in column]))[0]
                for place, column in columns.items()
            }
            if isinstance(first := samples[0], tuple):
                return getattr(first, "_make", list)(batch.values()), None
            return batch if type(first) is dict else batch[None], None
        finished = {part: done for own in rows.values() for part, done in zip(own, run(list, own)[0], strict=True)}

        def finish(part: Any) -> Any:
            if isinstance(part, torch.Tensor):  # it may be stacked with finished ones
                return copy_to_device(part, self.target)
            return finished[part] if type(part) is Item else part

        return collate(map_leaves(finish, samples)), None

    def _by_tail(self, items: list[Item], numbers: list[int]) -> list[tuple[int | None, list[int]]]:
        """Each tail gets its items at once, as it may mix them. But tails that share a step take turns in order."""
        if self._take_turns:
            return [(tail, list(run)) for tail, run in itertools.groupby(numbers, lambda number: items[number].tail)]
        tails = dict.fromkeys([items[number].tail for number in numbers])
        return [(tail, [number for number in numbers if items[number].tail == tail]) for tail in tails]


def _is_nested(sample: Any) -> bool:
    """Whether it is like `((view, view), class)`, whose views a tail would take for patches."""
    return isinstance(sample, tuple) and any(isinstance(part, list | tuple) for part in sample)


def _marked(items: Sequence[Item]) -> list[Any]:
    return [one.sample if one.tail is None else one for one in items]


def rows_by_tail(items: Sequence[Item]) -> dict[int, list[Item]]:
    """For each tail, its parts in the order in which the chain returned them. They get the index of their item."""
    rows: dict[int, list[Item]] = {}
    for item, sample in zip(items, _marked(items), strict=True):
        parts: list[Item] = []
        substituted(sample, parts.append)
        for part in sorted(parts, key=lambda one: one.order):
            part.index = item.index
            rows.setdefault(part.tail or 0, []).append(part)
    return rows


def _columns(samples: list[Any], rows: dict[int, list[Item]]) -> dict[Any, list[Any]] | None:
    """The values at each place of the items, if each tail has one such column to itself."""
    opened: list[dict[Any, Any]] = [
        one if type(one) is dict else dict(enumerate(one)) if isinstance(one, tuple) else {None: one} for one in samples
    ]
    if any(one.keys() != opened[0].keys() or isinstance(one.get(None), list) for one in opened):
        return None
    columns = {place: [one[place] for one in opened] for place in opened[0]}
    tails = [{part.tail if type(part) is Item else None for part in column} for column in columns.values()]
    own = sorted(tail for found in tails if len(found) == 1 for tail in found if tail is not None)
    return columns if own == sorted(rows) and all(len(one) == len(samples) for one in rows.values()) else None
