"""Batches from workers, each of which has generators of its own on both sides of the boundary."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from torch.utils.data import IterableDataset

from monai_gpu.data.background import Background, Pace
from monai_gpu.data.datasets.copies import Copies
from monai_gpu.data.datasets.marks import Marks
from monai_gpu.data.datasets.plan import Plan
from monai_gpu.data.datasets.seeding import APART, Seeds, derive, worker_globals
from monai_gpu.data.datasets.snapshot import Snapshot
from monai_gpu.data.device.batch_maker import BatchMaker
from monai_gpu.data.device.tail import Tails
from monai_gpu.data.workers.dealing import Begin, Dealer, InitFn, Workers
from monai_gpu.data.workers.prefetch import join_overdue
from monai_gpu.data.workers.processes import ProcessWorkers
from monai_gpu.data.workers.reader import Reader, Response, Task
from monai_gpu.data.workers.running import GRACE
from monai_gpu.data.workers.threads import InlineWorkers, ThreadWorkers
from monai_gpu.utils.generators import GLOBAL, State
from monai_gpu.utils.objects import Opaque, reach


class Team(Opaque):
    """The workers of an epoch or, if they are persistent, of several, with what the main process keeps for each.

    Args:
        plan: made when they start. The settings that its steps have then are theirs for good.
        size: how many there are.
        seed: the one that torch would give them.
        owns_globals: whether the user's code after the boundary gets their global generators.

    Attributes:
        marks: for each, where it stood after the last batch that the loop took.
        made_from: set if they are persistent.
        source: their latest epoch.
        shares_tails: whether all use the first one's tails, as in a state of version 1.
    """

    def __init__(self, plan: Plan, size: int, seed: int, owns_globals: bool) -> None:
        self.plan, self.size, self.seed, self._owns_globals = plan, size, seed, owns_globals
        self._settings = plan.settings()
        self.workers: Workers | None = None
        self.kind = ""
        self.made_from: Snapshot | None = None
        self.source: FromWorkers | None = None
        self.marks: dict[int, Marks] = {}
        self.shares_tails = False
        self._begin: Begin | None = None

    def reseed(self, seeds: Seeds, marks: Mapping[int, Marks]) -> None:
        """Have the next epoch start from `seeds`, and then from `marks`."""
        _ = self.plan.seeder  # it looks at the user's generators, so this thread makes it
        self._seeds, self.marks = seeds, {k: dict(marks.get(k, {})) for k in range(self.size)}
        self._begin = Begin(self.seed, seeds, marks)
        own = [worker_globals(seeds.own, k) if self._owns_globals else None for k in range(self.size)]
        self._tails = [Tails(self.plan, self.copies(k), self.marks[k], own[k]) for k in range(self.size)]

    def copies(self, worker: int) -> Copies:
        return Copies(self.plan, self._settings, self._seeds, worker)

    def tails(self, worker: int) -> Tails:
        return self._tails[0 if self.shares_tails else worker]

    def hire(self, reader: Callable[[Plan], Reader], kind: str, init_fn: InitFn, context: Any) -> None:
        """Start workers of this `kind`: "process", "thread", or "none" for a stand-in that only looks items up."""
        if self.workers is not None:
            self.workers.close(GRACE)
            self._begin = Begin(self.seed, self._seeds, self.marks)
        self.kind = kind
        join_overdue()  # a dataset need not bear two readers at once
        plan, appended = self.plan, self.plan.appended
        if kind == "none":
            (stand_in := reader(plan).stand_in()).begin(Copies(plan))
            self.workers = InlineWorkers(stand_in, self.size)
        elif kind == "thread":
            self.workers = ThreadWorkers([reader(plan) for _ in range(self.size)], self.copies, init_fn)
        else:
            if appended and set(map(id, reach(init_fn))).isdisjoint(map(id, appended.steps[appended.start :])):
                plan = plan.without_appended_steps()
            self.workers = ProcessWorkers(reader(plan), self.size, init_fn, context, self.made_from is not None)

    def begin(self) -> Workers:
        assert self.workers is not None
        begin, self._begin = self._begin or Begin(self.seed, None, {}), None
        self.workers.begin(begin)
        return self.workers

    def note(self, response: Response) -> None:
        """Take in what a worker's reading changed, before the rest of its batch is made."""
        marks, starts = self.marks[response.worker], response.starts
        if self._owns_globals and GLOBAL.keys().isdisjoint(marks) and not GLOBAL.keys().isdisjoint(response.marks):
            # The head has begun to draw from the global generators, and the tail must not repeat its numbers.
            starts = tail_globals(derive(self._seeds.own, APART), response.worker)
        self.tails(response.worker).start_globals(starts)
        marks |= response.marks

    def is_fit(self, size: int, snapshot: Snapshot) -> bool:
        """Whether these workers can serve another epoch. It lets them finish what was dealt in the last one."""
        if self.made_from is None or size != self.size or self.shares_tails or not self.made_from.matches(snapshot):
            return False
        is_drained = self.source is None or self.source.drain()
        return is_drained and (not isinstance(self.workers, ProcessWorkers) or self.workers.alive())

    def close(self) -> None:
        source, workers, self.source, self.workers = self.source, self.workers, None, None
        if source is not None:
            source.hand_over()
        if workers is not None:
            workers.close(GRACE)


def tail_globals(seed: int, worker: int) -> dict[str, State]:
    return {f"tail {name}": state for name, state in worker_globals(seed, worker).items()}


class FromWorkers(Opaque):
    """One epoch of a team.

    Persistent workers finish what was dealt to them when an epoch is left early, as torch's do, and the next epoch's
    draws follow from that.

    Args:
        first: the number of the first task in the epoch.
        prepare: makes what is sent of a task.
    """

    def __init__(
        self,
        team: Team,
        maker: BatchMaker,
        tasks: Iterator[Task],
        pace: Pace,
        in_order: bool = True,
        first: int = 0,
        prepare: Callable[[Task], Task] | None = None,
    ) -> None:
        self._team, self._tasks, self._marks = team, tasks, team.marks
        self.left: Iterator[Task] | None = None
        self._has_failed = False
        self._skips_failures = in_order and not isinstance(team.plan.dataset, IterableDataset)
        workers = team.begin()
        self._background = Background(
            workers, Dealer(workers, tasks, in_order, first, prepare), maker, team.tails, pace
        )
        team.source = self if team.made_from is not None else None

    def marks(self) -> dict[int, Marks]:
        return self._marks

    def take(self) -> tuple[Any, int]:
        first = next(iter(self._background.dealer.waiting), None)
        try:
            return self._take()
        except Exception:
            if first is not None and self._skips_failures:
                self._background.dealer.waiting.pop(first, None)
                self._note_what_is_left()
            raise

    @property
    def can_go_on(self) -> bool:
        return self._skips_failures and (self.left is not None or self.is_over)

    def _take(self) -> tuple[Any, int]:
        background, team = self._background, self._team
        while True:
            response, rest = background.take()
            team.note(response)
            batch, marks = rest()
            team.marks[0 if team.shares_tails else response.worker] |= marks
            if background.is_over:  # Lightning and ignite count batches, and never ask for the end
                background.stop(keeps_workers=team.made_from is not None)
            background.refill()
            if not response.has_ended:
                return batch, response.number

    @property
    def is_over(self) -> bool:
        return self._background.is_over

    def stop(self, error: BaseException | None = None) -> None:
        self._has_failed |= error is not None or not self.is_over
        self._background.stop(error)

    def drop(self) -> None:
        if self._team.source is self:
            self._background.abandon()
        else:
            self._background.drop()

    def hand_over(self) -> None:
        """Give up the workers. An iterator that is still used goes on with others, from the tasks that are `left`."""
        self._note_what_is_left()
        self.stop()

    def drain(self) -> bool:
        """Finish and drop all that was dealt, and say whether the workers are in good order."""
        if not (self._has_failed or self.is_over):
            self._note_what_is_left()
            self._background.abandon()
            self._background.dealer.error = None
            try:
                with suppress(StopIteration):
                    while True:
                        self._take()
            except Exception as error:  # torch drops those too
                self.stop(error)
        return not self._has_failed

    def _note_what_is_left(self) -> None:
        if self.left is None and not (self._has_failed or self.is_over):
            self._marks = {worker: dict(marks) for worker, marks in self._marks.items()}
            self.left = itertools.chain(list(self._background.dealer.waiting.values()), self._tasks)
            if isinstance(self._team.plan.dataset, IterableDataset):
                self.left = _taken_over()


def _taken_over() -> Iterator[Task]:
    raise RuntimeError(
        "A later epoch has taken over this one's persistent workers, and an iterable dataset cannot go on with others. "
        "Use one iterator at a time, or persistent_workers=False."
    )
    yield
