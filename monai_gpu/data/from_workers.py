"""An epoch with workers, each of which has generators of its own on both sides of the boundary."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from monai.data import get_track_meta

from monai_gpu.data.datasets.copies import Copies
from monai_gpu.data.datasets.marks import Marks
from monai_gpu.data.datasets.plan import Plan
from monai_gpu.data.datasets.seeding import APART, Seeds, derive, worker_globals
from monai_gpu.data.datasets.snapshot import Snapshot
from monai_gpu.data.device.tail import Tails
from monai_gpu.data.epoch import Source
from monai_gpu.data.placement import plan_for
from monai_gpu.data.resuming.checkpoints import Run
from monai_gpu.data.resuming.version_1 import marks_of_version_1
from monai_gpu.data.stats import SlowSteps
from monai_gpu.data.wiring import Wiring
from monai_gpu.data.workers.collate import is_users
from monai_gpu.data.workers.kinds import InlineWorkers, ProcessWorkers, ThreadWorkers
from monai_gpu.data.workers.reader import Reader
from monai_gpu.data.workers.tasks import GRACE, Begin, InitFn, Response, Task, Workers
from monai_gpu.data.workers.threads import join_overdue
from monai_gpu.utils.generators import GLOBAL
from monai_gpu.utils.objects import Opaque, reach


@dataclass(eq=False)
class Team(Opaque):
    """The workers of an epoch or, if they are persistent, of several, with what the main process keeps for each.

    Attributes:
        plan: made when they start. The settings that its steps have then are theirs for good.
        seed: the one that torch would give them.
        owns_globals: whether the user's code after the boundary gets their global generators.
        shares_tails: whether all use the first one's tails, as in a state of version 1.
        marks: for each, where it stood after the last batch that the loop took.
    """

    plan: Plan
    size: int
    seed: int
    owns_globals: bool
    is_persistent: bool = False
    shares_tails: bool = False

    def __post_init__(self) -> None:
        self._settings, self.workers, self.kind = self.plan.settings(), Workers(), ""

    def reseed(self, seeds: Seeds, marks: Mapping[int, Marks]) -> None:
        """Have the next epoch start from `seeds`, and then from `marks`."""
        _ = self.plan.seeder  # it looks at the user's generators, so this thread makes it
        self._seeds, self.marks = seeds, {k: dict(marks.get(k, {})) for k in range(self.size)}
        self._goes_on = False
        own = [worker_globals(seeds.own, k) if self.owns_globals else None for k in range(self.size)]
        self._tails = [Tails(self.plan, self.copies(k), self.marks[k], own[k]) for k in range(self.size)]

    def copies(self, worker: int) -> Copies:
        return Copies(self.plan, self._settings, self._seeds, worker)

    def tails(self, worker: int) -> Tails:
        return self._tails[0 if self.shares_tails else worker]

    def hire(self, reader: Callable[[Plan], Reader], kind: str, init_fn: InitFn, context: Any) -> None:
        """Start workers of this `kind`: "process", "thread", or "none" for a stand-in that only looks items up."""
        self.workers.close(GRACE)
        self.kind, self._goes_on = kind, False
        join_overdue()  # a dataset need not bear two readers at once
        plan, appended = self.plan, self.plan.appended
        if kind == "none":
            (stand_in := reader(plan).stand_in()).begin(Copies(plan))
            self.workers = InlineWorkers(stand_in, self.size)
        elif kind == "thread":
            self.workers = ThreadWorkers([reader(plan) for _ in range(self.size)], self.copies, init_fn)
        else:
            if appended and set(map(id, reach(init_fn))).isdisjoint(map(id, appended.steps[appended.start :])):
                plan = plan.replaced(appended_steps=[])  # workers do not run those, so they need not pickle
            self.workers = ProcessWorkers(reader(plan), self.size, init_fn, context, self.is_persistent)

    def begin(self) -> Workers:
        for worker, marks in self.marks.items():
            begin = Begin(self.seed, None, {}) if self._goes_on else Begin(self.seed, self._seeds, dict(marks))
            self.workers.send(worker, begin)
        self._goes_on = True
        return self.workers

    def note(self, response: Response) -> None:
        """Take in what a worker's reading changed, before the rest of its batch is made."""
        marks, starts = self.marks[response.worker], response.starts
        if self.owns_globals and (begun := (GLOBAL.keys() & response.marks) - marks.keys()):
            # The head has begun to draw from these, and the tail must not repeat its numbers.
            apart = worker_globals(derive(self._seeds.own, APART), response.worker)
            starts = starts | {f"tail {name}": apart[name] for name in begun}
        self.tails(response.worker).start_globals(starts)
        marks |= response.marks


class FromWorkers(Source):
    """One epoch of a team. If that is persistent, the loader keeps this until the next epoch takes the team over.

    Persistent workers finish what was dealt to them when an epoch is left early, as torch's do, and the next epoch's
    draws follow from that. An epoch that has lost its workers, to an error or a later epoch, goes on with new ones.

    Args:
        team: that of the last epoch, or None for `size` new workers.
    """

    def __init__(self, wiring: Wiring, plan: Plan, run: Run, size: int, team: Team | None) -> None:
        self._wiring, self._kept = wiring, wiring.kept.closing
        self._run: Run = weakref.proxy(run)
        self._skips_failures = run.in_order and not wiring.is_stream
        with run.drawing(wiring.loader, size, team.seed if team else None):
            if team is None:
                team = _new_team(wiring, plan, run, size)
            elif run.seeding:
                team.reseed(Seeds.of(team.seed, run.seeding), {})
            self._marks = team.marks
            run.marks_at_start = {worker: dict(marks) for worker, marks in team.marks.items() if wiring.is_stream}
            self._deal(team, run.tasks, run.apply_changes)
        if team.is_persistent:
            self._made_from, self._kept["workers"] = _snapshot(wiring), self

    def _deal(self, team: Team, tasks: Iterator[Task], when_hired: Callable[[], None]) -> None:
        wiring, loader, run = self._wiring, self._wiring.loader, self._run
        self._team, self._tasks, self._has_failed = team, tasks, False
        self._left: Iterator[Task] | None = None
        wiring.equip(team.plan)
        if not wiring.in_a_thread:
            wiring.maker.slow_steps = SlowSteps(team.size, wiring.stats, wiring.kept.reported)
        if team.kind != (kind := wiring.kind_of_workers()):
            reader = partial(wiring.reader, collates=kind != "none")
            team.hire(reader, kind, wiring.init_fn, loader.multiprocessing_context)
        wiring.stats.starts_workers = kind == "process" and not loader.persistent_workers
        when_hired()
        # As many tasks as torch deals, and as MONAI's `ThreadDataLoader` holds besides.
        queued = (loader.prefetch_factor or 2) * team.size - (0 if wiring.in_a_thread else 2)
        options = {"in_order": run.in_order, "first": run.batches, "timeout": loader.timeout, "prepare": wiring.prepare}
        self._background = wiring.background(team.begin(), tasks, team.tails, queued=queued, **options)

    def marks(self) -> dict[int, Marks]:
        return self._marks

    @property
    def is_over(self) -> bool:
        return self._background.is_over

    @property
    def can_go_on(self) -> bool:
        return self._skips_failures and (self._left is not None or self.is_over)

    @property
    def _is_kept(self) -> bool:
        return self._kept.get("workers") is self

    def take(self) -> tuple[Any, int]:
        if self._left is not None:
            self._go_on_with_others(self._left)
        first = next(iter(self._background.waiting), None)
        try:
            return self._take()
        except Exception:
            if first is not None and self._skips_failures:
                self._background.waiting.pop(first, None)
                self._note_what_is_left()
            raise

    def _take(self) -> tuple[Any, int]:
        background, team = self._background, self._team
        while True:
            response, rest = background.take()
            team.note(response)
            batch, marks = rest()
            team.marks[0 if team.shares_tails else response.worker] |= marks
            if background.is_over:  # Lightning and ignite count batches, and never ask for the end
                background.stop(keeps_workers=self._is_kept)
            background.refill()
            if not response.has_ended:
                return batch, response.number

    def _go_on_with_others(self, tasks: Iterator[Task]) -> None:
        wiring, run, size = self._wiring, self._run, self._team.size
        if wiring.is_stream:
            raise RuntimeError(
                "A later epoch has taken over this one's persistent workers, and an iterable dataset cannot go on with "
                "others. Use one iterator at a time, or persistent_workers=False."
            )
        if self._is_kept:
            wiring.kept.keep("workers", None)
        team = Team(plan_for(wiring, size), size, derive(run.seed, APART, run.number, run.batches), owns_globals=True)
        team.reseed(Seeds.of(team.seed), {})
        self._deal(team, tasks, lambda: None)

    def _note_what_is_left(self) -> None:
        if self._left is None and not (self._has_failed or self.is_over):
            self._marks = {worker: dict(marks) for worker, marks in self._marks.items()}
            self._left = itertools.chain(list(self._background.waiting.values()), self._tasks)

    def stop(self, error: BaseException | None = None) -> None:
        self._has_failed |= error is not None or not self.is_over
        self._background.stop(error)

    def drop(self) -> None:
        if self._is_kept:
            self._background.abandon()
        else:
            self._background.drop()

    def close(self) -> None:
        """End the persistent workers."""
        self._note_what_is_left()
        self.stop()
        self._team.workers.close(GRACE)

    def pass_on(self, wiring: Wiring, size: int) -> Team | None:
        """The persistent workers, once they have finished all that was dealt, if they can serve another epoch."""
        team = self._team
        if size != team.size or team.shares_tails or not self._made_from.matches(_snapshot(wiring)):
            return None
        if not (self._has_failed or self.is_over):
            self._note_what_is_left()
            self._background.abandon()
            self._background.error = None
            try:
                with suppress(StopIteration):
                    while True:
                        self._take()
            except Exception as error:  # torch drops those too
                self.stop(error)
        return team if not self._has_failed and self._background.workers.is_alive() else None


def idle_team(wiring: Wiring, size: int) -> Team | None:
    """The loader's persistent workers, if it has any that fit. Others are ended."""
    last: FromWorkers | None = wiring.kept.closing.get("workers")
    if (team := last.pass_on(wiring, size) if last else None) is None:
        wiring.kept.keep("workers", None)
    return team


def _new_team(wiring: Wiring, plan: Plan, run: Run, size: int) -> Team:
    loader, start, marks = wiring.loader, run.start, run.start.marks
    runs_users_code = is_users(wiring.collate) or not all(chain.has_copied_tail for chain in plan.cut_chains)
    owns_globals = runs_users_code and (not loader.use_thread_workers or wiring.has_drawing_tails(plan))
    is_persistent = loader.persistent_workers and not loader.use_thread_workers and size == loader.num_workers
    team = Team(plan, size, run.seed, owns_globals, is_persistent, start.shares_tails)
    if start.version_1 is not None:
        marks = marks_of_version_1(plan, start.version_1, run.seed, size, start.discard is None)
    team.reseed(Seeds.of(run.seed, run.seeding)._replace(common=run.seed), marks)
    return team


def _snapshot(wiring: Wiring) -> Snapshot:
    loader, steps = wiring.loader, wiring.loader.device_transform
    own = [wiring.collate_fn, *(steps if type(steps) is list else [steps])]
    settings = loader.device, wiring.options, wiring.budget, get_track_meta()
    return Snapshot(loader.dataset, indices=True, records=True, settings=settings, objects=own)
