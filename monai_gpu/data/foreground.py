"""An epoch without workers: its batches are made inside `next()` as in MONAI, until reading ahead gains time."""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Iterator
from typing import Any

from monai.data import get_track_meta

from monai_gpu.data.datasets.copies import Copies
from monai_gpu.data.datasets.marks import Marks, Stateful, restore
from monai_gpu.data.datasets.plan import Plan
from monai_gpu.data.datasets.seeding import APART, Seeds, derive, rank, worker_globals
from monai_gpu.data.datasets.snapshot import ItemWatch, Seen
from monai_gpu.data.datasets.unfinished import Item
from monai_gpu.data.device.tail import Tails
from monai_gpu.data.epoch import Source
from monai_gpu.data.placement import plan_for
from monai_gpu.data.resuming.checkpoints import Run
from monai_gpu.data.resuming.version_1 import marks_of_version_1
from monai_gpu.data.sampling import Tasks, can_guess
from monai_gpu.data.wiring import Kept, Wiring
from monai_gpu.data.workers.kinds import InlineWorkers
from monai_gpu.data.workers.reader import Reader
from monai_gpu.data.workers.tasks import Response, Task
from monai_gpu.data.workers.threads import join_overdue
from monai_gpu.utils.devices import without_default_device
from monai_gpu.utils.generators import State, global_states, own_state
from monai_gpu.utils.objects import Opaque

# Seconds. A thread costs about 0.3 ms a batch, so it needs a slow batch, or a loop with work of its own to overlap.
_SLOW_BATCH, _WORTH_OVERLAPPING = 0.01, 0.001
_WORTH_COPYING = 0.04  # seconds of reading beside which the copy of one more chain is negligible
_WORTH_GUESSING = 4  # batches that a guess must have served for another to be made


class Foreground(Source):
    """One epoch on the user's own objects. Its first batch is always made in the loop's thread.

    If that moved no global generator and all that runs is known, a `Guess` makes the next ones.
    """

    is_over = False  # the sampler is not asked ahead

    def __init__(self, wiring: Wiring, plan: Plan, run: Run) -> None:
        self._wiring, self._left_at = wiring, math.inf
        self._guess: Guess | None = None
        self._left_with: Marks = {}  # the attributes of steps when the loop let go, which a thread may have moved on
        self._equip(plan)
        self._is_fresh = wiring.kept.plan is None  # whether the plan knows every step as it is now
        guessing = self._may_guess and (not wiring.in_a_thread or can_guess(wiring.loader))
        with run.drawing(wiring.loader, 0, None, guessing):
            self._tasks, marks = run.tasks, _set_generators(wiring.kept, plan, run)
            run.marks_at_start = {0: plan.stateful.states()} if wiring.is_stream else {}
            has_own = wiring.has_drawing_tails(plan)
            self._own_globals = worker_globals(derive(Seeds.of(run.seed).own, APART), 0) if has_own else None
            join_overdue()  # a dataset need not bear two readers at once
            self._begin(marks)

    def _equip(self, plan: Plan) -> None:
        wiring = self._wiring
        wiring.equip(plan)
        self._plan, self._maker, self._prepare = plan, wiring.maker, wiring.prepare
        self._may_guess, self._has_guessed = wiring.may_read_ahead(), False
        self._is_eager = wiring.in_a_thread or bool(plan.cut_chains) or not wiring.on_the_host

    def _begin(self, tail_globals: Marks) -> None:
        wiring, plan, maker, copies = self._wiring, self._plan, self._maker, Copies(self._plan)
        leaves_collating = self._may_guess and maker.collates_in_the_loop and not wiring.in_a_thread
        self._reader = reader = wiring.reader(plan, collates=not leaves_collating)
        reader.may_write_ahead = wiring.in_a_thread
        self._tails = Tails(plan, copies, own_globals=self._own_globals)
        self._tails.start_globals(tail_globals)
        is_plain = reader.reads_single_items and self._prepare is None
        # The user's code on both sides of the boundary may share anything, so each item goes all the way in its turn.
        self._in_turns = is_plain and maker.in_the_loop and plan.reads_users_code and self._own_globals is None
        self._in_turns &= all(chain.can_take_turns() for chain in plan.cut_chains)
        reader.collate = None if self._in_turns else reader.collate
        reader.begin(copies)
        self._is_direct = is_plain and maker.does_nothing and reader.collate is not None and not plan.has_boundary

    def _renew(self) -> None:
        """Go on with the objects as they are now."""
        if not self._wiring.is_stream:
            self._wiring.kept.plan, self._is_fresh = None, True
            self._equip(plan_for(self._wiring, 0))
            self._begin(self._tails.mark_globals())
        elif not self._plan.is_current():  # a stream cannot be begun anew
            for chain in self._plan.cut_chains:
                self._reader.reading.settle(chain)

    @property
    def can_go_on(self) -> bool:
        return not self._wiring.is_stream

    def marks(self) -> dict[int, Marks]:
        marks = self._plan.stateful.states() | self._tails.mark_globals()
        return {0: marks | (self._guess.taken if self._guess else self._left_with)}

    def take(self) -> tuple[Any, int]:
        task = next(self._tasks)
        if self._guess is not None:
            if (found := self._guess.take(task)) is not None:
                return found[0], 0
            served = self._guess.served
            self.stop()
            self._renew()
            self._may_guess &= served >= _WORTH_GUESSING
        elif self._has_guessed or not self._plan.is_current():
            self._renew()
        may_draw = self._may_guess and (self._plan.reads_users_code or self._maker.collates_in_the_loop)
        before, start = global_states() if may_draw else None, time.perf_counter()
        batch = self._reader.read_as_monai(task) if self._is_direct else self._make(task)
        idle, self._left_at = start - self._left_at, time.perf_counter()
        busy = self._left_at - start
        self._wiring.stats.workers += busy * self._is_direct
        is_slow = busy > _SLOW_BATCH or min(busy, idle) > _WORTH_OVERLAPPING
        is_repaid = self._wiring.stats.workers >= _WORTH_COPYING * (len(self._plan.chains) - 1)
        if self._may_guess and (self._is_eager or (is_slow and is_repaid)):
            self._start_guessing(task, before)
        return batch, 0

    def _start_guessing(self, last: Task, before: dict[str, State] | None) -> None:
        if not self._is_fresh:
            self._renew()
        wiring, plan = self._wiring, self._plan
        is_on_trust = wiring.in_a_thread or self._prepare is not None  # the user has asked for a thread, or a cache
        watch = ItemWatch(plan.dataset, [] if is_on_trust else plan.members)
        can_check = self._may_guess and watch.is_unchanged(last, watch.look(last))
        if can_check and (before is None or before == global_states()):
            self._guess, self._has_guessed = Guess(wiring, self._reader, self._tails, self._tasks, watch), True
        self._may_guess = False

    @without_default_device()
    def _make(self, task: Task) -> Any:
        if self._in_turns:
            return self._maker.in_loop(Response([]), self._tails, self._arriving(task))[0]
        response = self._reader.read(task if self._prepare is None else self._prepare(task), bool)
        batch, _ = self._maker(response, self._tails)()
        if response.has_ended:
            raise StopIteration
        return batch

    def _arriving(self, task: Task) -> Iterator[Item]:
        for index in task:
            response = self._reader.read([index], bool)
            self._maker.note(response)
            self._maker.stats.device_transforms -= response.seconds  # this runs inside of that stage
            yield from response.items or ()

    def stop(self, error: BaseException | None = None) -> None:
        guess, self._guess = self._guess, None
        if guess is not None:
            guess.stop(error)

    def drop(self) -> None:
        if self._guess is not None:
            self._left_with = {name: value for name, value in self._guess.taken.items() if ":" in name}
            self._guess.background.drop()
        self.stop()


def _set_generators(kept: Kept, plan: Plan, run: Run) -> Marks:
    """Put the user's own generators where the epoch starts, and return the marks that were resumed.

    They go on from epoch to epoch. But on other ranks than 0, each epoch must stand alone.
    """
    start, marks = run.start, run.start.marks.get(0, {})
    is_as_left = rank() and list(map(id, kept.seeded)) == list(map(id, plan.lasting_generators()))
    if start.version_1 is not None:
        kept.seed(plan, Seeds.of(run.seed))
        marks = marks_of_version_1(plan, start.version_1, run.seed, 1, start.discard is None)[0]
    elif (is_as_left or kept.checkpoints.needs_seeding) and not marks:
        kept.seed(plan, Seeds.of(run.seed, run.number))
    kept.checkpoints.needs_seeding = False
    run.apply_changes()
    restore(marks, plan.stateful)
    return marks


class Guess(Opaque):
    """A thread that makes batches with copies of the known steps, supposing that the loop changes nothing.

    The user's own generators count as advanced when the loop takes a batch. Their `own_tails` serve where tails run in
    the loop's thread.

    Attributes:
        taken: where all that the thread changes stood after the last batch that the loop took.
        served: how many it has.
    """

    def __init__(self, wiring: Wiring, reader: Reader, own_tails: Tails, tasks: Tasks, watch: ItemWatch) -> None:
        self._plan = plan = reader.plan
        self._with_tails, self._prepare = not wiring.maker.in_the_loop, wiring.prepare
        self._settings, self._tracks = plan.settings(self._with_tails), get_track_meta()
        self._copies, self._watch, self._seen = Copies(plan, self._settings), watch, deque[Seen]()
        self._is_checked = not wiring.is_stream  # whose items cannot be read again
        self.taken, self.served = plan.shared.states() | plan.shared.numbers(), 0
        reader.begin(self._copies, {})
        workers, tails = InlineWorkers(reader), Tails(plan, self._copies, {}) if self._with_tails else own_tails
        self.background = wiring.background(workers, tasks.guesses(), lambda _: tails, prepare=self._dealt)

    def _dealt(self, task: Task) -> Task:
        self._seen.append(self._watch.look(task))
        return task if self._prepare is None else self._prepare(task)

    def take(self, task: Task) -> tuple[Any] | None:
        """The batch of `task`, or None if the guess was wrong."""
        if self._is_checked and not self._holds(task):
            return None
        try:
            response, rest = self.background.take()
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
        self.background.refill()
        return (batch,)

    def _holds(self, task: Task) -> bool:
        guess = next(iter(self.background.waiting.values()), ())
        is_same = task is guess or repr(task) == repr(guess) if task and type(task[0]) is not int else task == guess
        is_same = is_same and self._watch.is_unchanged(task, self._seen.popleft())
        return is_same and self._plan.is_current() and self._tracks == get_track_meta()

    def _is_unchanged(self, number: int) -> bool:
        chain, origins = self._plan.chains[number], self._copies.origins
        slots = chain.stateful_of(chain.whole if self._with_tails else chain.head).slots
        return not self._settings[number].changed() and all(
            own_state(slot.generator) == self.taken.get(name, origins[name])
            for name, slot in slots.items()
            if name in origins
        )

    def stop(self, error: BaseException | None) -> None:
        """Take back what was drawn for batches that the loop will not get, and hand the copies' attributes over."""
        plan, is_ahead = self._plan, not self.background.is_over
        self.background.stop(error)
        keepers = {name: one for name, one in plan.stateful.keepers.items() if name not in plan.shared.keepers}
        restore(self.taken, Stateful(plan.shared.slots if is_ahead else {}, keepers))
