"""Reads ahead without workers, on a guess that is checked."""

from __future__ import annotations

import operator
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from monai.data import CacheDataset, get_track_meta
from torch.utils.data import IterableDataset

from monai_gpu.data.background import Background, Pace
from monai_gpu.data.datasets.copies import Copies
from monai_gpu.data.datasets.cuts import Stateful
from monai_gpu.data.datasets.marks import restore, standing
from monai_gpu.data.datasets.members import holds_in_memory, locate_all, opened
from monai_gpu.data.device.batch_maker import BatchMaker
from monai_gpu.data.device.tail import Tails
from monai_gpu.data.sampling import Tasks
from monai_gpu.data.workers.dealing import Dealer
from monai_gpu.data.workers.reader import Reader
from monai_gpu.data.workers.tasks import Task
from monai_gpu.data.workers.threads import InlineWorkers
from monai_gpu.utils.arrays import plain_torch
from monai_gpu.utils.generators import own_state
from monai_gpu.utils.objects import Opaque, attributes_of


class Guess(Opaque):
    """A thread that makes batches with copies of the known steps, supposing that the loop changes nothing.

    The user's own generators count as advanced when the loop takes a batch.

    Args:
        own_tails: the user's own, for where they run in the loop's thread.
        prepare: makes what the reader gets of a task.

    Attributes:
        taken: where all that the thread changes stood after the last batch that the loop took.
        served: how many it has.
    """

    def __init__(
        self,
        reader: Reader,
        maker: BatchMaker,
        own_tails: Tails,
        tasks: Tasks,
        prepare: Callable[[Task], Task] | None,
        pace: Pace,
    ) -> None:
        plan, self._prepare = reader.plan, prepare
        self._plan, self._with_tails = plan, not maker.in_the_loop
        self._settings, self._tracks = plan.settings(self._with_tails), get_track_meta()
        self._copies = Copies(plan, self._settings)
        self._is_checked = not isinstance(plan.dataset, IterableDataset)  # whose items cannot be read again
        self._lists = {id(one): found for one in plan.members if self._is_checked and (found := _records(one))}
        self._opens = not all(map(_is_cache, plan.members))  # a cache's items are not the user's to edit
        self._records: deque[list[Any]] = deque()
        self.taken, self.served = standing(plan.shared), 0
        reader.begin(self._copies, {})
        tails = Tails(plan, self._copies, {}) if self._with_tails else own_tails
        dealer = Dealer(InlineWorkers(reader), tasks.guesses(), prepare=self._dealt)
        self._background = Background(dealer, maker, lambda _: tails, pace)

    def _dealt(self, task: Task) -> Task:
        self._records.append(self._records_of(task))
        return task if self._prepare is None else self._prepare(task)

    def _records_of(self, task: Task) -> list[Any]:
        """What tells whether one of these items was replaced or edited."""
        try:
            places = locate_all(self._plan.dataset, task) if (lists := self._lists) else ()
            records = [lists[id(one)][k] for one, k in places if id(one) in lists]
        except (LookupError, TypeError):  # the dataset will say what is wrong
            return []
        if not self._opens:
            return [None, *records]
        parts = [part for record in records for part in opened(record)]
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


def _is_cache(member: Any) -> bool:
    return isinstance(member, CacheDataset) and holds_in_memory(member) and not member.hash_as_key


def _records(member: Any) -> list[Any] | None:
    """The list that a member makes its items from as they are read, if it has one."""
    records = member if type(member) is list else attributes_of(member).get("_cache" if _is_cache(member) else "data")
    return records if type(records) is list else None


def _is_same(task: Task, guess: Task) -> bool:
    return task is guess or repr(task) == repr(guess) if task and type(task[0]) is not int else task == guess
