"""Makes and loads a loader's state, and says how each epoch starts. docs/resuming.md describes the format."""

from __future__ import annotations

import logging
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import IterableDataset

from monai_gpu.data.datasets.marks import UNMARKED, Marks, restore
from monai_gpu.data.datasets.plan import Plan
from monai_gpu.data.datasets.seeding import draw_seed, rank
from monai_gpu.data.epoch import Progress
from monai_gpu.data.resuming.changes import Changes, Restarts
from monai_gpu.data.resuming.fit import FORMAT, VERSION, check_format, describe, misfit
from monai_gpu.data.resuming.version_1 import upgraded
from monai_gpu.data.sampling import Tasks, is_sequential
from monai_gpu.utils.generators import Turn, global_states, globals_at
from monai_gpu.utils.objects import Opaque


@dataclass
class Start:
    """How an epoch starts.

    Attributes:
        state: the loaded one, if this is the rest of its epoch.
        discard: how many steps of that to make anew and drop, where the marks cannot serve. With None they do.
        workers: how many the stored epoch had, where its batches depend on that.
        seed, marks: where the stored workers stood.
        shares_tails: whether all of them use the first one's tails.
        version_1: the marks of a state of that version.
    """

    state: Mapping[str, Any] | None = None
    discard: int | None = None
    workers: int | None = None
    seed: int | None = None
    marks: Mapping[int, Marks] = field(default_factory=dict)
    shares_tails: bool = False
    version_1: Mapping[str, Any] | None = None


class Run(Progress, Opaque):
    """One epoch, as far as another process must know it.

    Attributes:
        number: how many epochs have begun, with this one.
        seed: that of its workers, or its own if it has none.
        seeding: `number` if its workers were started earlier but are seeded anew, else 0.
        marks_at_start: for an iterable dataset, which is read again from there.
    """

    def __init__(self, owner: Checkpoints, start: Start, in_order: bool, repeats: int, may_draw: bool) -> None:
        self._stored = stored = None if start.state is None else start.state["epoch"]
        if stored is None or start.discard is not None:
            super().__init__(in_order, repeats=repeats if stored is None else 0)
        else:
            super().__init__(in_order, stored["batches"], stored["early"], stored["repeats"])
        self._owner, self._changes, self.start, self.in_order = weakref.ref(owner), owner.changes, start, in_order
        states = owner.restarts.look(may_draw)
        stand_ins = owner.restarts.stand_ins(states) if stored is None else stored["globals"]
        self._globals, self._first_changes = states | stand_ins, owner.changes.store(within_epoch=True)
        self._suspect, self.number = owner.restarts.suspect, owner.restarts.epochs
        self.around: Turn = globals_at(stand_ins)
        self.marks: Callable[[], Mapping[int, Marks]] = dict
        self.marks_at_start: Mapping[int, Marks] = {}
        self.fit: dict[str, Any] | None = None
        self._before_repeats: dict[str, Any] = {}

    @contextmanager
    def drawing(self, loader: Any, workers: int, seed: int | None, guessing: bool = False) -> Iterator[None]:
        """Make the draws with which torch's loader begins an epoch, given the `seed` of workers that have one.

        The block may draw the first tasks.
        """
        stored, seed = self._stored, self.start.seed if seed is None else seed
        self.workers, self._lasts = workers, not workers or bool(loader.persistent_workers)
        self._calls = stored["calls"] if stored else 0 if seed is not None else 2 if workers else 1
        with self.around:
            self.tasks = Tasks(loader, guessing)
            drawn = draw_seed(loader.generator) if self._calls else None
            self.seed: int = drawn if seed is None else seed  # type: ignore[assignment]
            self.seeding = self.number if rank() and not self._calls else 0
            if self._calls > 1:
                self.tasks.restart()
            if stored is not None and self.start.discard is None:
                with globals_at(stored["first globals"]):
                    self.tasks.skip(stored)
        if stored is not None and self.start.discard is None:
            self.caught_up()
        with self.around:
            yield

    def caught_up(self) -> None:
        """The stored draws have been made again. Only global generators that the script has not put back need ours."""
        assert self._stored is not None
        is_own = self.start.state is not None and self.start.state["rank"] == rank()
        states = self.around.states | (self._stored["last globals"] if is_own else {})
        self.around = globals_at({name: states[name] for name in self._suspect})

    def apply_changes(self) -> None:
        """Once the workers have the user's objects as the epoch found them, give those what they have become."""
        if self.start.state is not None and self.start.discard is None:
            self._changes.go_on(self.start.state["changes"], own_rank=True, order=False)

    def started(self, marks: Callable[[], Mapping[int, Marks]]) -> None:
        self.marks = marks
        self.on_step()

    def on_step(self) -> None:
        if (owner := self._owner()) is not None and owner.runs[-1:] != [self]:
            owner.runs = [*(run for run in owner.runs if run.is_open and run is not self), self]

    def before_batch(self) -> None:
        self._before_repeats = self._standing()

    def store(self, length: int | None) -> dict[str, Any]:
        """The parts of a state that tell of this epoch. A batch that is still to be repeated will be made again."""
        stored = self._before_repeats if self.repeats and self._before_repeats else self._standing()
        is_complete = not self.repeats and (self.complete or self.batches == length)
        epoch = stored["epoch"] | {"repeats": self.repeats, "complete": is_complete}
        return stored | {"epoch": None if self.finished else epoch}

    def _standing(self) -> dict[str, Any]:
        marks = {worker: dict(own) for worker, own in self.marks().items()} if self._lasts or not self.finished else {}
        workers = {"count": self.workers, "seed": self.seed, "last": self._lasts, "marks": marks}
        epoch = {
            "globals": self._globals or global_states(),
            "first globals": self.tasks.first_globals,
            "last globals": global_states() | self.around.states,
            "changes": self._first_changes,
            "marks": dict(self.marks_at_start),
            "calls": self._calls,
            "shares tails": self.start.shares_tails,
            "drawn": self.tasks.drawn,
            "checksum": self.tasks.checksum,
            "batches": self.batches,
            "early": sorted(self.early),
        }
        return {"changes": self._changes.store(within_epoch=False), "workers": workers, "epoch": epoch}


class Checkpoints(Opaque):
    """What a loader notes down so that it can be resumed. It holds no reference to the loader.

    Attributes:
        loaded: the state that the next epoch starts from.
        runs: the epochs whose iterators can go on, and last the one that was used last.
        needs_seeding: whether the user's own generators may be where an earlier process had them.
    """

    def __init__(self) -> None:
        self.loaded: Mapping[str, Any] | None = None
        self.changes, self.restarts = Changes(), Restarts()
        self.runs: list[Run] = []
        self.needs_seeding = False
        self._plan: Plan | None = None
        self._misfit: str | None = None
        self._next = Start()

    def follow(self, loader: Any, plan: Plan) -> None:
        """Take up the loader's samplers, and the user's objects in `plan`."""
        if plan is not self._plan:
            self._plan = plan
            self.changes.follow(loader, plan)

    def state(self, loader: Any) -> dict[str, Any]:
        assert self._plan is not None
        if self.loaded is not None:
            return dict(self.loaded)
        if run := self._current():
            fit = run.fit = (None if run.finished else run.fit) or describe(loader, self._plan)
            stored = run.store(_length(loader))
        else:
            marks = {} if loader.num_workers or self.needs_seeding else {0: self._plan.stateful.states()}
            fit, workers = describe(loader, self._plan), {"count": 0, "seed": 0, "last": bool(marks), "marks": marks}
            stored = {"changes": self.changes.store(within_epoch=False), "workers": workers, "epoch": None}
        return {"format": FORMAT, "version": VERSION, "rank": rank(), "fit": fit, "run": self.restarts.store()} | stored

    def _current(self) -> Run | None:
        """The epoch that was used last, unless that was a glance from inside one that goes on."""
        *earlier, last = self.runs or [None]  # type: ignore[list-item]
        outer = [run for run in earlier if run.is_open and not last.is_open and run.batches >= last.batches]
        return outer[-1] if outer else last

    def load(self, loader: Any, state: Mapping[str, Any], may_move_on: bool) -> None:
        """With `may_move_on`, it is not known yet whether the stored epoch will be asked for."""
        assert self._plan is not None
        check_format(state)
        given, state = state, upgraded(state)
        epoch, own_rank = state["epoch"], state["rank"] == rank()
        self._misfit = misfit(state["fit"], fit := describe(loader, self._plan), own_rank)
        if self._misfit and epoch is not None and epoch["complete"]:
            given, epoch = {**given, "epoch": None}, None
        if epoch is not None and not may_move_on:
            self._check_fit()
        if epoch is None or epoch["complete"] or self._misfit:
            self.changes.go_on(state["changes"], own_rank)
        else:
            self.changes.go_back(epoch["changes"], own_rank)
        workers = state["workers"]
        goes_on = own_rank and workers["last"] and state["fit"].get("random steps") == fit["random steps"]
        self.needs_seeding, self._next = not goes_on or bool(workers["count"]), Start()
        if not self.needs_seeding and (epoch is None or epoch["complete"] or may_move_on):
            restore(workers["marks"].get(0, {}), self._plan.stateful)
        elif goes_on and loader.persistent_workers and workers["count"] == loader.num_workers:
            self._next = Start(seed=workers["seed"], marks={} if rank() else workers["marks"])
        elif workers["last"] and loader.persistent_workers and rank():
            self._next = Start(seed=workers["seed"])
        self.loaded, self.runs = dict(given), []
        self.restarts.load(state["run"], own_rank)

    def _check_fit(self) -> None:
        if self._misfit:
            raise ValueError(
                f"This state is from the middle of an epoch that this loader cannot finish: {self._misfit}. Build the "
                "loader as it was, or resume from the end of an epoch, or leave the loader's state out."
            )

    def catch_up(self, loader: Any, epochs: int) -> None:
        """Go on with a run that has had so many `epochs`, if this loader has no state of them all."""
        if self.restarts.epochs < epochs:
            for _ in range(0 if loader.generator is None or self.restarts.epochs else epochs):
                draw_seed(loader.generator)
            self.restarts.catch_up(epochs)
            self.needs_seeding, self._next = True, Start()

    def next_start(self, loader: Any, trained: int | None) -> Start | None:
        """Use up the loaded state. None says that nothing is left of its epoch.

        A trainer knows how many steps of the epoch it has `trained`.
        """
        state = self.loaded and upgraded(self.loaded)
        if not state or (epoch := state["epoch"]) is None:
            self.loaded = None
            return Start()
        own_rank, workers = state["rank"] == rank(), state["workers"]
        steps = (epoch["batches"] + len(epoch["early"])) * loader.repeats + epoch["repeats"]
        moved_on = (trained == 0 and (steps or self._misfit)) or self.changes.have_moved_on(epoch["changes"])
        if not moved_on:
            self._check_fit()
        self.loaded = None
        # Without workers, the sampler has yet to be run to its end, for which it may draw.
        is_run_out = workers["count"] or not own_rank or "version 1" in epoch
        if moved_on or (epoch["complete"] and is_run_out):
            self.changes.go_on(state["changes"], own_rank)
            self.restarts.look(is_needed=False)
            return Start() if moved_on else None
        self.changes.go_back(epoch["changes"], own_rank, steps=False)
        is_unmarked = not workers["last"] and any(UNMARKED in marks for marks in workers["marks"].values())
        self._next, reads_again = Start(), is_unmarked or isinstance(loader.dataset, IterableDataset)
        start = Start(state, seed=workers["seed"], shares_tails=epoch["shares tails"], version_1=epoch.get("version 1"))
        if own_rank and (reads_again or state["fit"].get("random steps") or any(workers["marks"].values())):
            start.workers, start.marks = workers["count"], epoch["marks"] if reads_again else workers["marks"]
        if reads_again or not own_rank:
            start.discard = min(steps, trained or steps)  # Lightning reads one ahead of a loader without a length
            logging.getLogger("monai_gpu").warning(
                "To resume, the loader makes %d batches again and drops them.", start.discard
            )
        return start

    def begin(self, loader: Any, start: Start, in_order: bool, repeats: int) -> Run:
        """A new epoch leaves out so many `repeats` of its first batch."""
        start, self._next = start if start.state is not None else self._next, Start()
        may_draw = not is_sequential(loader) or self._plan is None or self._plan.reads_users_code
        return Run(self, start, in_order, repeats, may_draw)


def _length(loader: Any) -> int | None:
    with suppress(TypeError, NotImplementedError):
        if not isinstance(loader.dataset, IterableDataset):
            return len(loader.sampler if loader.batch_sampler is None else loader.batch_sampler)
    return None
