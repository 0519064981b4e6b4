"""What a worker does, be it a process or a thread: read the items of one batch from the user's dataset."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple

import monai.data as md
import numpy as np
from torch.utils.data import IterableDataset

from monai_gpu.data.datasets.cache_reads import is_cached, read_cached
from monai_gpu.data.datasets.chains import DatasetChain
from monai_gpu.data.datasets.copies import Copies
from monai_gpu.data.datasets.marks import UNMARKED, Marker, Marks, Stateful, restore
from monai_gpu.data.datasets.members import (
    add_item_context,
    head_of,
    holds_in_memory,
    locate_all,
    members,
    name_item,
    reads_as_stock,
)
from monai_gpu.data.datasets.plan import Plan
from monai_gpu.data.datasets.reading import Reading
from monai_gpu.data.datasets.unfinished import Item, detached, substituted
from monai_gpu.data.workers.collate import Collate, collate_quickly, is_users
from monai_gpu.data.workers.tasks import Response, Task
from monai_gpu.data.workers.threads import Cancelled, defer_pauses
from monai_gpu.integrations.private import thread_worker
from monai_gpu.transforms.device import defer_copies
from monai_gpu.utils.errors import add_context, stop_iteration_is_an_error
from monai_gpu.utils.generators import GLOBAL, GLOBAL_SLOTS, Turn, generator_keys, global_states
from monai_gpu.utils.objects import Opaque
from monai_gpu.utils.profiling import profiled

_INDICES = frozenset({int, np.int64})
_NOTHING = nullcontext()


class Way(NamedTuple):
    """How a member is read.

    Attributes:
        chain: the one that makes its whole items, if it is a stock dataset.
        may_stop: the numbers of the chains that may stop.
        by_hand: whether the user's code gets their results.
        items: the list that holds them as they are at the boundary, if there is one.
    """

    chain: DatasetChain | None
    may_stop: Container[int]
    by_hand: bool = False
    items: Sequence[Any] | None = None


def way_of(plan: Plan, member: Any) -> Way:
    if not reads_as_stock(member):
        lazy = {chain.number for chain in plan.chains if chain.cut and chain.cut.is_lazy}
        return Way(None, lazy, not plan.trusts_datasets)
    may_stop = {chain.number for chain in plan.chains_of(member) if chain.cut}
    if (chain := plan.by_compose.get(id(head_of(member)))) is None:
        return Way(None, may_stop, items=member if type(member) is list else None)
    is_cache = isinstance(member, md.CacheDataset)
    at_hand = chain.start == (chain.cached if is_cache else 0) and holds_in_memory(member)
    items = (member._cache if is_cache else member.data) if at_hand and not vars(member).get("hash_as_key") else None
    return Way(chain, may_stop, items=items)


class Reader(Opaque):
    """Turns tasks into responses.

    Args:
        plan: the epoch's.
        collate: makes the batch here, as in MONAI's loader, if no item needs a tail. None leaves that to the caller.
        drop_last: whether to drop the short batch at the end of an iterable dataset.
        batched: False for `batch_size=None`, where torch does not use a dataset's `__getitems__`.
    """

    may_write_ahead = True  # whether a thread may fill a dataset's cache with items that the loop may never take

    def __init__(self, plan: Plan, collate: Collate | None, drop_last: bool = False, batched: bool = True) -> None:
        self.plan, self.collate, self._drop_last = plan, collate, drop_last
        self._collate_may_draw = collate is not None and is_users(collate)
        self._batched = batched
        self._is_one_member = any(one is plan.dataset for one in plan.members)
        self._is_stream = isinstance(plan.dataset, IterableDataset)
        parts = plan.dataset, *members(plan.dataset)  # a `Subset` has `__getitems__` even if its dataset has none
        self._together = batched and not self._is_stream and all(getattr(part, "__getitems__", None) for part in parts)
        self.reads_single_items = not (self._is_stream or self._together)
        self._stream: Iterator[tuple[int, list[Any]]] | None = None
        self._ways: dict[int, Way] = plan.ways
        self._turn: AbstractContextManager[Any] = _NOTHING

    def begin(
        self,
        copies: Copies,
        marks: Marks | None = None,
        ask: Callable[[], Marks] | None = None,
        init: Callable[[], Any] | None = None,
        owns_globals: bool = False,
    ) -> None:
        """Start to read with these steps.

        Args:
            copies: the steps.
            marks: to go on from. With None, no marks are made either.
            ask: as for `Reading`.
            init: the user's `worker_init_fn`.
            owns_globals: whether no other thread uses the global generators, so that they are marked too.
        """
        plan, self._marker = self.plan, None if marks is None else Marker()
        self.reading = reading = Reading(plan, copies, self._marker, ask)
        self.owns_globals = owns_globals
        if self.collate is md.list_data_collate:
            self.collate = partial(collate_quickly, to_send=owns_globals)
        self._gate: Callable[[], AbstractContextManager[Any]] = nullcontext if copies.settings is None else defer_pauses
        self._outer = Stateful(dict(GLOBAL_SLOTS)).add(plan.outer) if owns_globals else plan.outer
        self._turn = Turn(plan.shared.slots) if copies.seeds and plan.shared.slots else _NOTHING
        self._stream = self._stream if ask is None else None
        with self._turn:
            copies.seed_shared()
            if init is not None:
                for chain in plan.chains:
                    reading.note_settings(chain)
                with _NOTHING if owns_globals else reading:
                    init()
                starts = {f"tail {name}": state for name, state in global_states().items() if owns_globals}
                reading.starts |= {name: state for name, state in starts.items() if name not in (marks or ())}
            if marks:
                restore(marks, self._outer)
                for chain in plan.chains:
                    restore(marks, copies.stateful(chain, chain.head))
                    if copies.settings is None or chain.has_copied_tail:
                        restore(marks, copies.stateful(chain, chain.tail))
            for chain in () if init is None else plan.cut_chains:  # now, as an item that is looked up never stops
                reading.observe(chain)
            self._listed = self.way(plan.dataset).items if self._batched and self._is_one_member else None
            if self._marker is not None:
                self._marker.follow(self._outer)
                self._holders = [*itertools.filterfalse(reads_as_stock, plan.datasets), *plan.stateful.keepers.values()]
                self._generators = self._count_generators()

    def _count_generators(self) -> int:
        """Those of the user's own objects, which may make one on first use."""
        return sum(len(generator_keys(holder)) for holder in self._holders)

    def restart(self) -> None:
        """Start another epoch, from where the last one ended."""
        self._stream = None

    @stop_iteration_is_an_error
    def read(self, task: Task, cancelled: Callable[[], bool]) -> Response:
        start = time.perf_counter()
        with profiled("monai_gpu.read"):
            if (items := self._look_up(task)) is not None:
                response = self._respond(Response(items), [item.sample for item in items])
                response.used = list({item.tail for item in items if item.tail is not None})
            else:
                with self._turn, self.reading, defer_copies() as called:
                    response = self._read(task, cancelled)
                response.deferred = list({id(boundary): boundary for boundary in called}.values())
        response.starts, self.reading.starts = self.reading.starts, {}
        response.seconds = time.perf_counter() - start
        return response

    @stop_iteration_is_an_error
    def read_as_monai(self, task: Task) -> Any:
        """The batch, by the shortest way. That is for the loop's thread, where no chain is cut."""
        dataset, reading, samples = self.plan.dataset, self.reading, []
        if (listed := self._listed) is not None:
            with suppress(LookupError, TypeError):
                samples = [listed[index] for index in task]
        reading.is_reading = True
        with reading if reading.composes and not samples else _NOTHING:
            for index in () if samples else task:  # `map` would take the dataset's `StopIteration` for the end
                samples.append(self._fetch(index))
            try:
                return self.collate(samples)  # type: ignore[misc]
            except Exception as error:
                add_batch_context(error, dataset, list(map(Item, samples, task)))
                raise

    def way(self, member: Any) -> Way:
        if id(member) not in self._ways:
            self._ways[id(member)] = way_of(self.plan, member)
        return self._ways[id(member)]

    def stand_in(self) -> Reader:
        """Keep the records as they are now, as a worker process would."""
        self._ways = {id(member): self.way(member) for member in self.plan.members}
        for key, way in self._ways.items():
            records = way.items and [one.copy() if type(one) is dict else one for one in way.items]
            self._ways[key] = way._replace(items=records)
        return self

    def _look_up(self, task: Task) -> list[Item] | None:
        """The items, if all of them only have to be taken from a list."""
        if self._is_stream or self.reading.settled or not _INDICES.issuperset(map(type, task)):
            return None
        items, last, appended = [], None, self.plan.appended
        try:
            for (member, k), index in zip(locate_all(self.plan.dataset, task), task, strict=True):
                if member is not last:
                    last, (chain, _, _, listed) = member, self.way(member)
                    tail = appended.number if appended else chain.number if chain and chain.cut else None
                if listed is None or listed[k] is None:
                    return None
                items.append(Item(listed[k], index, tail))
        except (LookupError, TypeError):  # the dataset will say what is wrong
            return None
        return items

    def _read(self, task: Task, cancelled: Callable[[], bool]) -> Response:
        reading, response = self.reading, Response([])
        reading.waiting, reading.is_reading, reading.may_stop = [], True, ()
        if self._together:
            samples = self._fetch_together(task)
            # Such a dataset may return a finished batch, in any form, for its own `collate_fn` to pass on.
            is_collated = self.collate is not None and self.plan.appended is None
            items = [] if is_collated else [self._item(*pair) for pair in zip(samples, task, strict=True)]
        else:
            items = self._items(task, cancelled)
            reading.may_stop = ()
            reading.end_batch()
            response.has_ended = self._is_stream and len(items) < (len(task) if self._drop_last else 1)
        self._mark_outer(response)
        if not self._together:
            response.in_parts = bool(reading.waiting) and sum(map(self._unwrap, items)) > 0
            samples = [item.sample for item in items]
        response.items = items
        if not response.has_ended:
            self._respond(response, samples)
            self._mark_outer(response)
        marks, response.used = reading.mark()
        response.marks |= marks
        return response

    def _mark_outer(self, response: Response) -> None:
        """Mark what is outside of the chains."""
        if self._marker is None:
            return
        response.marks |= self._marker(self._outer)
        if self._count_generators() > self._generators:
            response.marks[UNMARKED] = True
        if not GLOBAL.keys().isdisjoint(response.marks) and self._collate_may_draw:
            for chain in self.plan.cut_chains:  # the collate function may draw too, so it has to run here
                if chain.cut and chain.cut.is_automatic and not chain.mixes():
                    self.reading.settle(chain)

    def _respond(self, response: Response, samples: Any) -> Response:
        # A function that may draw stays in one process, or two copies of a generator would give it the same numbers.
        may_draw = self._collate_may_draw and self.owns_globals and not self._together
        if self.collate is not None and not ((may_draw and self.reading.leaves_work()) or response.needs_tails):
            try:
                with self._gate(), thread_worker(None):  # in a worker, torch would stack into shared memory
                    response.batch, response.items = self.collate(samples), None
            except Exception as error:
                add_batch_context(error, self.plan.dataset, response.items or ())
                raise
        return response

    def _items(self, task: Task, cancelled: Callable[[], bool]) -> list[Item]:
        items = []
        for index in task:
            if cancelled():
                raise Cancelled
            first = len(self.reading.waiting)
            with self._gate():
                if self._is_stream:
                    self._stream = self._stream or self._iterate()
                    index, holder = next(self._stream, (0, []))
                else:
                    holder = [self._fetch(index)]
            if not holder:
                break
            items.append(self._item(self.reading.claim(holder, first), index))
        return items

    def _item(self, sample: Any, index: Any) -> Item:
        if self.plan.appended is None or sample is None:
            return Item(sample, index)
        return Item(detached(sample) if self.plan.reads_users_code else sample, index, self.plan.appended.number)

    def _unwrap(self, item: Item) -> bool:
        """Put in what was finished after all. Says whether parts of the item are not."""
        parts: list[Item] = []

        def finished(one: Item) -> Any:
            parts.extend([] if one.tail is None else [one])
            return one.sample if one.tail is None else one

        sample = item.sample = substituted(item.sample, finished)
        if not parts:
            return False
        cut = self.plan.chains[parts[0].tail or 0].cut
        if sample is parts[0] or (cut and cut.with_class and type(sample) is tuple):
            item.tail, item.seed = parts[0].tail, parts[0].seed
            item.sample = parts[0].sample if sample is parts[0] else (parts[0].sample, *item.sample[1:])
            return False
        return True

    def _fetch(self, index: Any) -> Any:
        dataset, reading = self.plan.dataset, self.reading
        reading.item_seed = None
        try:
            if not reading.composes and reading.copies.settings is None:
                return dataset[index]
            try:
                member, place = (dataset, index) if self._is_one_member else locate_all(dataset, [index])[0]
            except (LookupError, TypeError):  # a list of indices, or one that the dataset will refuse
                member, place = None, index
            chain, reading.may_stop, reading.by_hand, _ = self.way(member) if member is not None else Way(None, ())
            if chain and type(place) in _INDICES and isinstance(member, md.CacheDataset | md.PersistentDataset):
                if not (self.may_write_ahead or reading.copies.settings is None or is_cached(member, place)):
                    raise LookupError("The item is left to the loop's thread, as reading it fills a cache.")
                stops = reading.stops(chain) and chain.cached <= chain.start
                end = chain.start if stops else None
                read = partial(read_cached, member, place, reading.steps_of(chain), end, lend=stops)
                return reading.stop(chain, reading.head(chain, read)) if stops else reading.head(chain, read, False)
            return dataset[index]
        except Exception as error:
            add_item_context(error, dataset, index)
            raise

    def _fetch_together(self, task: Task) -> Any:
        try:
            with self._gate():
                return self.plan.dataset.__getitems__(task)
        except Exception as error:
            add_context(error, f"Failed to load items {list(task)}")
            raise

    def _iterate(self) -> Iterator[tuple[int, list[Any]]]:
        """Each item with its position, in a list that holds the only reference to it."""
        position = 0
        try:
            for member in members(self.plan.dataset):
                way, items = self.way(member), None
                while True:
                    self.reading.may_stop, self.reading.by_hand = way.may_stop, way.by_hand
                    self.reading.item_seed = None
                    items = iter(member) if items is None else items
                    if not (holder := list(itertools.islice(items, 1))):
                        break
                    yield position, holder
                    position += 1
        except Exception as error:
            add_item_context(error, None, position)
            raise


def add_batch_context(error: BaseException, dataset: Any, items: Sequence[Item]) -> None:
    names = ", ".join(name_item(dataset, item.index, item.sample) for item in items[:8])
    add_context(error, f"Failed to collate {names or 'a batch'}{', ...' if len(items) > 8 else ''}")
