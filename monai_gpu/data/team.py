"""Workers, each of which has generators of its own on both sides of the boundary."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from monai_gpu.data.datasets.copies import Copies
from monai_gpu.data.datasets.marks import Marks
from monai_gpu.data.datasets.plan import Plan
from monai_gpu.data.datasets.seeding import APART, Seeds, derive, worker_globals
from monai_gpu.data.device.tail import Tails
from monai_gpu.data.workers.dealing import Begin, InitFn, Workers
from monai_gpu.data.workers.processes import ProcessWorkers
from monai_gpu.data.workers.reader import Reader
from monai_gpu.data.workers.running import GRACE, join_overdue
from monai_gpu.data.workers.tasks import Response
from monai_gpu.data.workers.threads import InlineWorkers, ThreadWorkers
from monai_gpu.utils.generators import GLOBAL
from monai_gpu.utils.objects import Opaque, reach


class Team(Opaque):
    """The workers of an epoch or, if they are persistent, of several, with what the main process keeps for each.

    Args:
        plan: made when they start. The settings that its steps have then are theirs for good.
        size: how many there are.
        seed: the one that torch would give them.
        owns_globals: whether the user's code after the boundary gets their global generators.
        shares_tails: whether all use the first one's tails, as in a state of version 1.

    Attributes:
        marks: for each, where it stood after the last batch that the loop took.
    """

    def __init__(
        self,
        plan: Plan,
        size: int,
        seed: int,
        owns_globals: bool,
        is_persistent: bool = False,
        shares_tails: bool = False,
    ) -> None:
        self.plan, self.size, self.seed, self._owns_globals = plan, size, seed, owns_globals
        self.is_persistent, self.shares_tails = is_persistent, shares_tails
        self._settings = plan.settings()
        self.workers: Workers | None = None
        self.kind = ""
        self.marks: dict[int, Marks] = {}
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
            self.close()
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
            self.workers = ProcessWorkers(reader(plan), self.size, init_fn, context, self.is_persistent)

    def begin(self) -> Workers:
        assert self.workers is not None
        begin, self._begin = self._begin or Begin(self.seed, None, {}), None
        self.workers.begin(begin)
        return self.workers

    def note(self, response: Response) -> None:
        """Take in what a worker's reading changed, before the rest of its batch is made."""
        marks, starts = self.marks[response.worker], response.starts
        if self._owns_globals and (begun := (GLOBAL.keys() & response.marks) - marks.keys()):
            # The head has begun to draw from these, and the tail must not repeat its numbers.
            apart = worker_globals(derive(self._seeds.own, APART), response.worker)
            starts = starts | {f"tail {name}": apart[name] for name in begun}
        self.tails(response.worker).start_globals(starts)
        marks |= response.marks

    def close(self) -> None:
        if self.workers is not None:
            self.workers.close(GRACE)
