"""Batches without workers: made inside `next()` as in MONAI, or read ahead by a thread on a guess that is checked."""

from __future__ import annotations

import math
import operator
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from monai.data import CacheDataset, get_track_meta
from torch.utils.data import IterableDataset

from monai_gpu.data.background import Background, Pace
from monai_gpu.data.datasets.copies import Copies
from monai_gpu.data.datasets.cuts import Stateful
from monai_gpu.data.datasets.marks import Marks, restore, standing
from monai_gpu.data.datasets.members import holds_in_memory, locate_all, opened
from monai_gpu.data.datasets.plan import Plan
from monai_gpu.data.device.batch_maker import BatchMaker
from monai_gpu.data.device.tail import Tails
from monai_gpu.data.sampling import Tasks
from monai_gpu.data.workers.dealing import Dealer
from monai_gpu.data.workers.prefetch import join_overdue
from monai_gpu.data.workers.reader import Item, Reader, Response, Task
from monai_gpu.data.workers.threads import InlineWorkers
from monai_gpu.utils.arrays import plain_torch
from monai_gpu.utils.devices import without_default_device
from monai_gpu.utils.generators import State, global_states, own_state
from monai_gpu.utils.objects import Opaque

# Seconds. A thread costs about 0.3 ms a batch, so it needs a slow batch, or a loop with work of its own to overlap.
_SLOW_BATCH, _WORTH_OVERLAPPING = 0.01, 0.001
_WORTH_GUESSING = 4  # batches that a guess must have served for another to be made


class Kit(NamedTuple):
    """What makes batches by one plan.

    Attributes:
        prepare: makes what the reader gets of a task.
        ahead: set if a thread may read ahead.
        is_eager: whether it should, however quick the batches are.
        is_fresh: whether the plan was made for this epoch, and so knows every step as it is now.
        own_globals: as for `Tails`.
    """

    plan: Plan
    reader: Reader
    maker: BatchMaker
    prepare: Callable[[Task], Task] | None
    ahead: Pace | None
    is_eager: bool
    is_fresh: bool
    own_globals: dict[str, State] | None


class Foreground(Opaque):
    """One epoch on the user's own objects. Its first batch is always made in the loop's thread.

    If that moved no global generator and the kit allows it, a `Guess` makes the next ones, once that gains time.

    Args:
        equip: gives a kit by the objects as they are now. It is called again when a chain or dataset was replaced.
        marks: where the tails' own global generators go on from.
    """

    is_over = False  # the sampler is not asked ahead

    def __init__(self, kit: Kit, equip: Callable[[], Kit], tasks: Tasks, marks: Marks) -> None:
        self._equip, self._tasks, self._count = equip, tasks, 0
        self._guess: Guess | None = None
        self._tail_globals, self._left_at = marks, math.inf
        join_overdue()  # a dataset need not bear two readers at once
        self._use(kit)

    def _use(self, kit: Kit) -> None:
        plan = kit.plan
        self._kit, self._may_guess, self._is_stream = (
            kit,
            kit.ahead is not None,
            isinstance(plan.dataset, IterableDataset),
        )
        copies, self._has_guessed = Copies(plan), False
        self._tails = Tails(plan, copies, own_globals=kit.own_globals)
        self._tails.start_globals(self._tail_globals)
        # The user's code on both sides of the boundary may share anything, so each item goes all the way in its turn.
        self._in_turns = kit.maker.in_the_loop and plan.reads_users_code and not (kit.prepare or kit.own_globals)
        self._in_turns &= kit.reader.reads_single_items and all(
            one.cut and not (one.cut.is_part or one.cut.is_lazy or one.mixes()) for one in plan.cut_chains
        )
        kit.reader.collate = None if self._in_turns else kit.reader.collate
        kit.reader.begin(copies)
        self._is_direct = kit.maker.does_nothing and not (kit.prepare or plan.has_boundary)
        self._is_direct &= kit.reader.reads_single_items and kit.reader.collate is not None

    @property
    def can_go_on(self) -> bool:
        return not self._is_stream

    def marks(self) -> dict[int, Marks]:
        marks = self._kit.plan.standing() | self._tails.mark_globals()
        return {0: marks | (self._guess.taken if self._guess else {})}

    def take(self) -> tuple[Any, int]:
        task = next(self._tasks)
        self._count += 1
        if self._guess is not None:
            if (found := self._guess.take(task)) is not None:
                return found[0], self._count - 1
            served = self._guess.served
            self.stop()
            self._renew()
            self._may_guess &= served >= _WORTH_GUESSING
        elif self._has_guessed or not self._kit.plan.is_current():
            self._renew()
        kit, start = self._kit, time.perf_counter()
        may_draw = self._may_guess and (kit.plan.reads_users_code or kit.maker.collates_in_the_loop)
        before = global_states() if may_draw else None
        batch = kit.reader.read_as_monai(task) if self._is_direct else self._make(task)
        idle, self._left_at = start - self._left_at, time.perf_counter()
        busy = self._left_at - start
        kit.maker.stats.workers += busy * self._is_direct
        if self._may_guess and (kit.is_eager or busy > _SLOW_BATCH or min(busy, idle) > _WORTH_OVERLAPPING):
            self._start_guessing(before)
        return batch, self._count - 1

    def _start_guessing(self, before: dict[str, State] | None) -> None:
        if not self._kit.is_fresh:
            self._renew()
        if self._may_guess and (before is None or before == global_states()):
            self._guess, self._has_guessed = Guess(self._kit, self._tasks, self._tails), True
        self._may_guess = False

    def _renew(self) -> None:
        self._tail_globals = self._tails.mark_globals()
        if not self._is_stream:
            self._use(self._equip())

    @without_default_device()
    def _make(self, task: Task) -> Any:
        _, reader, maker, prepare, *_ = self._kit
        if self._in_turns:
            return maker.in_loop(Response([]), self._tails, self._arriving(task))[0]
        response = reader.read(task if prepare is None else prepare(task), bool)
        batch, _ = maker(response, self._tails)()
        if response.has_ended:
            raise StopIteration
        return batch

    def _arriving(self, task: Task) -> Iterator[Item]:
        for index in task:
            response = self._kit.reader.read([index], bool)
            self._kit.maker.note(response)
            self._kit.maker.stats.device_transforms -= response.seconds  # this runs inside of that stage
            yield from response.items or ()

    def stop(self, error: BaseException | None = None) -> None:
        guess, self._guess = self._guess, None
        if guess is not None:
            guess.stop(error)

    def drop(self) -> None:
        guess, self._guess = self._guess, None
        if guess is not None:
            guess.stop(None, is_dropped=True)


class Guess(Opaque):
    """A thread that makes batches with copies of the known steps, supposing that the loop changes nothing.

    The user's own generators count as advanced when the loop takes a batch.

    Attributes:
        taken: where all that the thread changes stood after the last batch that the loop took.
        served: how many it has.
    """

    def __init__(self, kit: Kit, tasks: Tasks, own_tails: Tails) -> None:
        plan, reader, maker, self._prepare, pace, *_ = kit
        assert pace is not None
        self._plan, self._with_tails = plan, not maker.in_the_loop
        self._settings, self._tracks = plan.settings(self._with_tails), get_track_meta()
        self._copies = Copies(plan, self._settings)
        self._is_checked = not isinstance(plan.dataset, IterableDataset)  # whose items cannot be read again
        self._lists = {id(one): found for one in plan.members if (found := _records(one)) is not None}
        self._records: deque[list[Any]] = deque()
        self.taken, self.served = standing(plan.shared), 0
        reader.begin(self._copies, {})
        tails = Tails(plan, self._copies, {}) if self._with_tails else own_tails
        workers = InlineWorkers(reader)
        dealer = Dealer(workers, tasks.guesses(), prepare=self._dealt)
        self._background = Background(workers, dealer, maker, lambda _: tails, pace)

    def _dealt(self, task: Task) -> Task:
        self._records.append(self._records_of(task))
        return task if self._prepare is None else self._prepare(task)

    def _records_of(self, task: Task) -> list[Any]:
        """What tells whether one of these items was replaced or edited."""
        try:
            places = locate_all(self._plan.dataset, task) if self._lists and self._is_checked else ()
            found = [(self._lists[id(one)], k) for one, k in places if id(one) in self._lists]
            parts = [
                part for (records, is_cache), k in found for part in ([records[k]] if is_cache else opened(records[k]))
            ]
        except (LookupError, TypeError):  # the dataset will say what is wrong
            return []
        with plain_torch():
            versions = [part._version for part in parts if isinstance(part, torch.Tensor) and not part.is_inference()]
        return [versions, *parts]

    def take(self, task: Task) -> tuple[Any] | None:
        """The batch of `task`, or None if the guess was wrong."""
        background = self._background
        if self._is_checked and not (
            _is_same(task, next(iter(background.dealer.waiting.values()), ())) and self._holds(task)
        ):
            return None
        try:
            response, rest = background.take()
        except Exception:
            if self._plan.reads_users_code or not self._is_checked:
                raise
            return None  # it may come from a setting that has changed since
        if self._is_checked and not all(map(self._is_unchanged, response.used)):
            return None
        batch, marks = rest()
        marks = response.marks | marks
        self.taken |= marks
        self.served += 1
        restore({name: marks[name] for name in marks.keys() & self._copies.origins.keys()}, self._plan.stateful)
        if response.has_ended:
            raise StopIteration
        background.refill()
        return (batch,)

    def _holds(self, task: Task) -> bool:
        then, now = self._records.popleft(), self._records_of(task)
        is_same = then[:1] == now[:1] and len(then) == len(now) and all(map(operator.is_, then[1:], now[1:]))
        return is_same and self._plan.is_current() and self._tracks == get_track_meta()

    def _is_unchanged(self, number: int) -> bool:
        chain, origins = self._plan.chains[number], self._copies.origins
        slots = chain.stateful_of(chain.whole if self._with_tails else chain.head).slots
        return not self._settings[number].changed() and all(
            own_state(slot.generator) == self.taken.get(name, origins[name])
            for name, slot in slots.items()
            if name in origins
        )

    def stop(self, error: BaseException | None, is_dropped: bool = False) -> None:
        """Take back what was drawn for batches that the loop will not get, and hand the copies' attributes over."""
        plan, is_ahead = self._plan, not self._background.is_over
        self._background.drop() if is_dropped else self._background.stop(error)
        keepers = {name: one for name, one in plan.stateful.keepers.items() if name not in plan.shared.keepers}
        restore(self.taken, Stateful(plan.shared.slots if is_ahead else {}, keepers))


def _records(member: Any) -> tuple[list[Any], bool] | None:
    """The list that a member makes its items from as they are read, if it has one, and whether that is its cache."""
    is_cache = isinstance(member, CacheDataset) and holds_in_memory(member) and not member.hash_as_key
    records = member if type(member) is list else getattr(member, "__dict__", {}).get("_cache" if is_cache else "data")
    return (records, is_cache) if type(records) is list else None


def _is_same(task: Task, guess: Task) -> bool:
    return task is guess or repr(task) == repr(guess) if task and type(task[0]) is not int else task == guess
