"""Reads ahead without workers, on a guess that is checked."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Any

from monai.data import get_track_meta
from torch.utils.data import IterableDataset

from monai_gpu.data.background import Background, Pace
from monai_gpu.data.datasets.copies import Copies
from monai_gpu.data.datasets.cuts import Stateful
from monai_gpu.data.datasets.marks import restore, standing
from monai_gpu.data.datasets.snapshot import ItemWatch, Seen
from monai_gpu.data.device.batch_maker import BatchMaker
from monai_gpu.data.device.tail import Tails
from monai_gpu.data.sampling import Tasks
from monai_gpu.data.workers.dealing import Dealer
from monai_gpu.data.workers.reader import Reader
from monai_gpu.data.workers.tasks import Task
from monai_gpu.data.workers.threads import InlineWorkers
from monai_gpu.utils.generators import own_state
from monai_gpu.utils.objects import Opaque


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
        watch: ItemWatch,
    ) -> None:
        plan, self._prepare = reader.plan, prepare
        self._plan, self._with_tails = plan, not maker.in_the_loop
        self._settings, self._tracks = plan.settings(self._with_tails), get_track_meta()
        self._copies = Copies(plan, self._settings)
        self._is_checked = not isinstance(plan.dataset, IterableDataset)  # whose items cannot be read again
        self._watch, self._seen = watch, deque[Seen]()
        self.taken, self.served = standing(plan.shared), 0
        reader.begin(self._copies, {})
        tails = Tails(plan, self._copies, {}) if self._with_tails else own_tails
        dealer = Dealer(InlineWorkers(reader), tasks.guesses(), prepare=self._dealt)
        self._background = Background(dealer, maker, lambda _: tails, pace)

    def _dealt(self, task: Task) -> Task:
        self._seen.append(self._watch.look(task))
        return task if self._prepare is None else self._prepare(task)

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
        is_same = self._watch.is_unchanged(task, self._seen.popleft())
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


def _is_same(task: Task, guess: Task) -> bool:
    return task is guess or repr(task) == repr(guess) if task and type(task[0]) is not int else task == guess
