"""Stops a dataset's chains at the boundary, and finishes the waiting samples once the user's code could tell."""

from __future__ import annotations

import itertools
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Container
from functools import cache, partial
from typing import Any

import monai.transforms as mt
import numpy as np
from monai.data import get_track_meta
from monai.utils import MAX_SEED, get_seed

from monai_gpu.data.datasets.chains import DatasetChain
from monai_gpu.data.datasets.copies import Copies
from monai_gpu.data.datasets.marks import Marker, Marks, Stateful, restore
from monai_gpu.data.datasets.plan import Plan
from monai_gpu.data.datasets.unfinished import (
    Item,
    Waiting,
    WaitingDict,
    WaitingList,
    detached,
    is_guarded,
    size_of,
    substituted,
)
from monai_gpu.engine.steps import bind
from monai_gpu.tracing.chains import plain
from monai_gpu.transforms.valid_crop import lending_views
from monai_gpu.utils.objects import CACHES, Opaque, reach
from monai_gpu.utils.settings import Settings

_SMALL = 1 << 18  # bytes of a sample whose copy costs less than its Python
_READER = "monai_gpu.data.workers.reader"
_lock = threading.Lock()
_readers: Counter[int] = Counter()  # of each `Compose`


class Reading(Opaque):
    """One worker's use of the plan's chains. Enter it around each read.

    A chain stops only while its tail can wait without anything being able to tell. Once something can, the chain is
    *settled*: the samples that wait are finished here, in their order, and from then on it runs whole.

    Args:
        plan: the epoch's.
        copies: the steps to run.
        marker: follows what those change, if that is to be known.
        ask: is given if other objects run the tails, and then says where their generators are now.

    Attributes:
        may_stop: the numbers of the chains that may stop for the item at hand.
        by_hand: whether a hand-written dataset reads that.
        item_seed: for the chains of the item at hand, if `count` has drawn one.
        settled: the numbers of the chains that no longer stop.
        starts: where the tails' generators stand, for the main process to start from.
    """

    def __init__(
        self, plan: Plan, copies: Copies, marker: Marker | None = None, ask: Callable[[], Marks] | None = None
    ) -> None:
        self.plan, self.copies, self._marker, self._ask = plan, copies, marker, ask
        self.may_stop: Container[int] = ()
        self.by_hand = self.is_reading = False
        self.watches = plan.reads_users_code
        self.starts: Marks = {}
        self.used: dict[int, DatasetChain] = {}
        self.waiting: list[tuple[Item, weakref.ref[Waiting] | None]] = []
        self.settled: set[int] = set()
        self._left: set[int] = set()  # the chains of which a sample has left unfinished
        self._planned: dict[int, Settings] = {}
        self._watched: dict[int, tuple[Settings, Marks]] = {}
        self._seeds: dict[int, int] = {}
        self._order, self._tracks_meta = itertools.count(), get_track_meta()
        self.item_seed: int | None = None
        self.composes = [chain.compose for chain in plan.by_compose.values() if chain.steps or chain.cut]

    def __enter__(self) -> None:
        with _lock:
            for compose in self.composes:
                _readers[id(compose)] += 1
                compose.__class__ = _stopping(getattr(type(compose), "_own_class", type(compose)))
        self._outer, active.reading = active.reading, self

    def __exit__(self, *error: object) -> None:
        active.reading = self._outer
        with _lock:
            for compose in self.composes:
                _readers[id(compose)] -= 1
                if not _readers[id(compose)]:
                    del _readers[id(compose)]
                    compose.__class__ = getattr(type(compose), "_own_class", type(compose))

    def steps_of(self, chain: DatasetChain) -> Any:
        """The chain that runs in the place of the user's."""
        if chain.number not in self.used:
            self.used[chain.number] = chain
            if self._marker is not None:
                self._marker.follow(self._stateful(chain))
            if self._ask is not None and self.watches:
                self.note_settings(chain)
        return self.copies.whole(chain)

    def note_settings(self, chain: DatasetChain) -> None:
        """Take the tail's settings for those that the main process has."""
        if chain.cut is not None and chain.number not in self._planned:
            self._planned[chain.number] = self._settings(chain)

    def run(
        self,
        chain: DatasetChain,
        input_: Any,
        start: int = 0,
        end: int | None = None,
        threading: bool = False,
        lazy: Any = None,
    ) -> Any:
        """`Compose.__call__`."""
        steps, data = self.steps_of(chain), input_
        if isinstance(data, Waiting | Item) or (self.by_hand and self.may_stop):
            data = substituted(data, self._finished)
        is_plain_call = end is None and not threading and lazy is None and start <= chain.start
        if is_plain_call and self.stops(chain) and not (self.by_hand and is_guarded(sys._getframe(), _READER)):
            return self.stop(chain, self.head(chain, partial(steps, data, start, chain.start)))
        if (len(chain.steps) if end is None else end) > chain.start:
            self.settle(chain)
        return self.head(chain, partial(steps, data, start, end, threading, lazy), lends=False)

    def _finished(self, given: Waiting | Item) -> Any:
        """What a chain returned, once it has been through the tail."""
        if isinstance(given, Waiting):
            return given.plain()
        if given.tail is not None:
            self.settle(self.plan.chains[given.tail])
        if given.tail is not None:
            raise RuntimeError("This sample cannot be finished, as its chain has failed. See the earlier error.")
        return given.sample

    def stops(self, chain: DatasetChain) -> bool:
        return chain.number in self.may_stop and chain.number not in self.settled

    def leaves_work(self) -> bool:
        """Whether any sample has left unfinished, or may do so."""
        return bool(self._left) or any(chain.number not in self.settled for chain in self.plan.cut_chains)

    def head(self, chain: DatasetChain, run: Callable[[], Any], lends: bool = True) -> Any:
        """Call `run`, in which no chain stops."""
        may_stop, self.may_stop = self.may_stop, ()
        try:
            if not (lends and chain.start and chain.tail):
                return run()
            with lending_views(self.copies.whole(chain).transforms[chain.start - 1]):
                return run()
        finally:
            self.may_stop = may_stop

    def stop(self, chain: DatasetChain, sample: Any) -> Any:
        """What the dataset gets for a `sample` that has been through the head."""
        assert chain.cut is not None
        if sample is None:
            return None
        if self.watches or self._ask is not None:
            self.observe(chain)
        form = self._form(chain, sample)
        if form is None or chain.number in self.settled:
            self.settle(chain)
            return self._finish(chain, detached(sample) if chain.tail else sample, self._seeds.pop(chain.number, None))
        if self.plan.reads_users_code:
            sample = detached(sample)
        if form is list:
            return [self._wait(chain, patch) for patch in sample]
        return self._wait(chain, sample, form)

    def _form(self, chain: DatasetChain, sample: Any) -> Any:
        """What can stand for the finished `sample`: a class, `list` for one `Item` a patch, or None."""
        if get_track_meta() != self._tracks_meta:
            return None
        if self.plan.stops_only_small_samples and size_of(sample) > _SMALL and not chain.needs_a_batch():
            return None
        is_list = isinstance(sample, list | tuple) and bool(chain.compose.map_items)
        if self.by_hand:
            if not all(type(one) is dict for one in (sample if is_list else [sample])):
                return None
            return WaitingList if is_list or chain.makes_patches() else WaitingDict
        if is_list and chain.cut is not None and chain.cut.is_part:
            takes_lists = any(bind(chain.steps[place]).takes_lists for place in chain.tail)
            return None if takes_lists or type(sample) is not list else list
        return Item

    def _wait(self, chain: DatasetChain, sample: Any, form: Any = Item) -> Any:
        item = Item(sample, None, chain.number, self._seeds.pop(chain.number, None), next(self._order))
        if form is Item:
            self.waiting.append((item, None))
            return item
        waiting = form.of(partial(self._finished, item))
        waiting.item = item
        self.waiting.append((item, weakref.ref(waiting)))
        return waiting

    def _settings(self, chain: DatasetChain) -> Settings:
        whole = self.copies.whole(chain)
        tail = tuple(whole.transforms)[chain.start :]
        known = [step for step, is_known in zip(tail, chain.known[chain.start :], strict=False) if is_known]
        return Settings([whole, whole.transforms, *tail, *reach(known)])

    def observe(self, chain: DatasetChain) -> None:
        """Settle the chain if the user's code has changed its tail. The first time, note where that starts from."""
        if self.copies.settings is not None and not chain.has_copied_tail:
            return  # the loop's thread is using it
        tail = self.copies.stateful(chain, chain.tail)
        if chain.number in self._watched:
            settings, states = self._watched[chain.number]
            if self.watches and ((now := tail.states()) != states or settings.changed()):
                with settings.restored():
                    self.settle(chain, states)
                restore({name: state for name, state in now.items() if state != states[name]}, tail)
            return
        steps = tuple(self.copies.whole(chain).transforms)
        is_stale = self.copies.settings is None and list(map(id, steps)) != list(map(id, chain.steps))
        if is_stale or (chain.number in self._planned and self._planned[chain.number].changed()):
            self.settle(chain)
            return
        states = tail.states()
        self._watched[chain.number] = self._settings(chain) if self.watches else Settings(()), states
        self.starts |= states if self._ask is not None else {}

    def settle(self, chain: DatasetChain, states: Marks | None = None) -> None:
        """Finish what waits for this chain, with its generators in `states`, and let it stop no more."""
        if chain.cut is None or chain.number in self.settled or chain is self.plan.appended:
            return
        chains = [one for one in self.plan.by_compose.values() if one.cut] if self.plan.sharing else [chain]
        numbers = {one.number for one in chains}
        self.settled |= numbers
        states = {**(states or {}), **(self._ask() if self._ask is not None and numbers & self._left else {})}
        for one in chains:
            restore(states, self.copies.stateful(one, one.tail))
            self.steps_of(one)
            if self._marker is not None:
                self._marker.follow(self._stateful(one))
        for item, reference in self.waiting:
            if item.tail is not None and item.tail in numbers:
                item.sample = self._finish(self.plan.chains[item.tail], detached(item.sample), item.seed)
                item.tail = None
                if reference is not None and (waiting := reference()) is not None:
                    waiting.fill()

    def _finish(self, chain: DatasetChain, sample: Any, seed: int | None) -> Any:
        if seed is not None:
            self.copies.span(chain, chain.tail).set_random_state(seed=seed)
        return self.head(chain, partial(self.copies.whole(chain), sample, chain.start), lends=False)

    def seed(self, chain: DatasetChain, seed: int | None = None, state: Any = None) -> mt.Compose:
        """`Compose.set_random_state`. The seed that a stock dataset sets for an item goes with it to the tail."""
        steps = self.steps_of(chain)
        if self.stops(chain) and not self.by_hand and seed is not None:
            self._seeds[chain.number], steps = seed, self.copies.span(chain, chain.head)
        else:
            self.touch(chain)
        steps.set_random_state(seed=seed, state=state)
        return chain.compose

    def touch(self, chain: DatasetChain) -> Any:
        """The steps, for the user's code to do anything with."""
        steps = self.steps_of(chain).transforms
        if self.is_reading:
            self.settle(chain)
        return steps

    def replace(self, chain: DatasetChain, steps: Any) -> None:
        self.touch(chain)
        vars(self.steps_of(chain))["transforms"] = steps

    def index_of_first(self, chain: DatasetChain, predicate: Callable[[Any], bool]) -> Any:
        return self.steps_of(chain).get_index_of_first(predicate)

    def count(self, chain: DatasetChain) -> int:
        """`len(compose)`, as in `if self.transform:`. After `set_determinism`, MONAI's gives the steps that seed again.

        So every item would get the same draws. But an image's and a mask's chain may rely on that to stay in step, and
        where there are several, they get one seed for each item.
        """
        steps = self.steps_of(chain)
        slots = self.copies.stateful(chain, chain.head).slots or self.copies.stateful(chain, chain.tail).slots
        if slots and get_seed() is not None and self.is_reading and self.plan.has_several_random_chains:
            self.settle(chain)
            if self.item_seed is None:
                generators = (one.generator for one in slots.values() if type(one.generator) is np.random.RandomState)
                self.item_seed = next((int(one.randint(MAX_SEED, dtype="uint32")) for one in generators), 0)
            steps.flatten().set_random_state(seed=self.item_seed)
        return len(steps)

    def claim(self, holder: list[Any], first: int) -> Any:
        """The item in `holder`, which a hand-written dataset returned, with an `Item` for each untouched `Waiting`.

        Samples wait from number `first` on. One that the dataset has kept, dropped or returned twice is finished.
        """
        if not (self.by_hand and self.may_stop):
            return holder.pop()
        returned = Counter[Item]()

        def unwrap(waiting: Waiting) -> Any:
            if waiting.source is None:
                return waiting.plain()
            returned[waiting.item] += 1
            return waiting.item

        whole = substituted(holder.pop(), unwrap)
        for item, reference in self.waiting[first:]:
            if item.tail is not None and reference is not None:
                chain = self.plan.chains[item.tail]
                if reference() is not None or returned[item] != 1 or (whole is not item and chain.mixes()):
                    self.settle(chain)
        return whole

    def end_batch(self) -> None:
        """Look once more whether a tail was changed."""
        for chain in list(self.used.values()) if self.watches else ():
            if chain.number in self._watched and chain.number not in self.settled:
                self.observe(chain)

    def mark(self) -> tuple[Marks, list[int]]:
        """What has changed in this batch, and the numbers of the chains that it used. The samples that wait leave."""
        self._left.update(item.tail for item, _ in self.waiting if item.tail is not None)
        marks: Marks = {}
        for chain in self.used.values() if self._marker is not None else ():
            marks |= self._marker(self._stateful(chain))  # type: ignore[misc]
        used, self.used, self.waiting = list(self.used), {}, []
        if self._ask is None:  # the tails run on these very steps, which changes them
            self._watched = {}
        return marks, used

    def _stateful(self, chain: DatasetChain) -> Stateful:
        head, is_whole = self.copies.stateful(chain, chain.head), chain.number in self.settled
        return Stateful().add(head, self.copies.stateful(chain, chain.tail)) if is_whole else head


class _Active(threading.local):
    reading: Reading | None = None


active = _Active()


@cache
def _stopping(kind: Any) -> type:
    """The class that a `Compose` of this `kind` has while it is read. In any other thread it is what it was."""

    def redirected(method: Callable[..., Any], otherwise: Callable[..., Any]) -> Callable[..., Any]:
        def call(compose: mt.Compose, *args: Any, **kwargs: Any) -> Any:
            if (reading := active.reading) is not None and (chain := reading.plan.by_compose.get(id(compose))):
                return method(reading, chain, *args, **kwargs)
            return otherwise(compose, *args, **kwargs)

        return call

    class Stopping(kind):
        _own_class = kind
        __call__, __len__ = redirected(Reading.run, kind.__call__), redirected(Reading.count, kind.__len__)
        set_random_state = redirected(Reading.seed, kind.set_random_state)
        get_index_of_first = redirected(Reading.index_of_first, kind.get_index_of_first)
        transforms = property(
            redirected(Reading.touch, lambda compose: vars(compose)["transforms"]),
            redirected(Reading.replace, lambda compose, steps: compose.__dict__.update(transforms=steps)),
        )

        def __reduce_ex__(self, protocol: Any) -> Any:
            state = {name: value for name, value in vars(self).items() if name not in CACHES}
            return object.__new__, (kind,), state | {"transforms": self.transforms}

    Stopping.__name__, Stopping.__qualname__, Stopping.__module__ = kind.__name__, kind.__qualname__, kind.__module__
    return plain(Stopping)
