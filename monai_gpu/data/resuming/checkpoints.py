"""Makes and loads a loader's state, and says how each epoch starts. docs/resuming.md describes the format."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch.utils.data import IterableDataset

from monai_gpu.data.datasets.attributes import by_name
from monai_gpu.data.datasets.marks import may_keep_state
from monai_gpu.data.datasets.seeding import draw_epoch_seed, draws, rank
from monai_gpu.data.progress import Progress
from monai_gpu.data.resuming.changes import Changes, Stored
from monai_gpu.data.resuming.fit import FORMAT, VERSION, check_format, describe, misfit
from monai_gpu.data.resuming.restarts import Restarts
from monai_gpu.data.resuming.tasks import Tasks
from monai_gpu.utils.generators import State, globals_at


@dataclass
class Start:
    """How an epoch starts.

    Attributes:
        stored: the stored epoch that it is, if any.
        discard: how many steps to make anew and drop, where the marks cannot serve. With None they do.
        workers: how many the stored epoch had, where its batches depend on that.
    """

    stored: Mapping[str, Any] | None = None
    discard: int | None = None
    workers: int | None = None

    @property
    def skipped(self) -> Mapping[str, Any] | None:
        """The stored epoch, if its consumed tasks are left out."""
        return self.stored if self.discard is None else None

    @property
    def marks(self) -> Mapping[str, Any]:
        return {} if self.skipped is None else self.skipped["marks"]

    def worker_count(self, own: int) -> int:
        return own if self.workers is None or max(self.workers, 1) == own else self.workers

    def progress(self, in_order: bool, repeats: int) -> Progress:
        """Where it starts to count. A new epoch leaves out so many `repeats` of its first batch."""
        if self.skipped is None:
            return Progress(in_order, repeats=repeats)
        return Progress(in_order, *(self.skipped[name] for name in ("batches", "early", "repeats")))


@dataclass
class _Epoch:
    globals: dict[str, State]
    changes: Stored
    workers: int
    tasks: Tasks
    progress: Progress
    marks: Mapping[str, Any]
    fit: dict[str, Any] | None = None


class Checkpoints:
    """What a loader notes down so that it can be resumed. It holds no reference to the loader.

    Attributes:
        loaded: the state that the next epoch starts from.
    """

    def __init__(self) -> None:
        self.loaded: Mapping[str, Any] | None = None
        self._changes = Changes()
        self._random_steps: list[str] = []
        self._epoch: _Epoch | None = None
        self._restarts = Restarts()
        self._misfit: str | None = None

    def follow(self, loader: Any, steps: Sequence[Any]) -> None:
        """Take up the loader's samplers, and `steps`: all the transforms that it clones."""
        self._changes.follow(loader, filter(may_keep_state, steps))
        leaves = (step for step in steps if draws(step) and not hasattr(step, "transforms"))
        self._random_steps = [type(step).__name__ for step in by_name(leaves).values()]

    def state(self, loader: Any) -> dict[str, Any]:
        if self.loaded is not None:
            return dict(self.loaded)
        epoch, stored = self._epoch, None
        if epoch is None or epoch.progress.finished:
            fit = describe(loader, self._random_steps)
        else:
            fit = epoch.fit = epoch.fit or describe(loader, self._random_steps)
            progress = epoch.progress
            stored = {
                "globals": epoch.globals,
                "changes": epoch.changes,
                "workers": epoch.workers,
                "drawn": epoch.tasks.drawn,
                "checksum": epoch.tasks.checksum,
                "batches": progress.batches,
                "early": sorted(progress.early),
                "repeats": progress.repeats,
                "complete": progress.complete,
                "marks": {**epoch.marks, **{name: mark.stored() for name, mark in progress.marks.items()}},
            }
        return {
            "format": FORMAT,
            "version": VERSION,
            "rank": rank(),
            "fit": fit,
            "run": self._restarts.store(),
            "changes": self._changes.store(within_epoch=False),
            "epoch": stored,
        }

    def load(self, loader: Any, state: Mapping[str, Any], may_move_on: bool) -> None:
        """With `may_move_on`, it is not known yet whether the stored epoch will be asked for."""
        check_format(state)
        epoch, own_rank = state["epoch"], state["rank"] == rank()
        self._misfit = misfit(state["fit"], describe(loader, self._random_steps), own_rank)
        if self._misfit and epoch is not None and epoch["complete"]:
            state, epoch = {**state, "epoch": None}, None
        if epoch is not None and not may_move_on:
            self._check_fit()
        if epoch is None or epoch["complete"] or self._misfit:
            self._changes.go_on(state["changes"], own_rank)
        else:
            self._changes.go_back(epoch["changes"], own_rank)
        self.loaded, self._epoch = dict(state), None
        self._restarts.load(state["run"], own_rank)

    def _check_fit(self) -> None:
        if self._misfit:
            raise ValueError(
                f"This state is from the middle of an epoch that this loader cannot finish: {self._misfit}. Build the "
                "loader as it was, or resume from the end of an epoch, or leave the loader's state out."
            )

    def catch_up(self, loader: Any, epochs: int) -> None:
        """Go on with a run that has had so many `epochs`, if this loader has no state of them all."""
        if self._restarts.epochs < epochs:
            for _ in range(0 if loader.generator is None or self._restarts.epochs else epochs):
                draw_epoch_seed(loader.generator)
            self._restarts.catch_up(epochs)

    def next_start(self, loader: Any, trained: int | None) -> Start | None:
        """Use up the loaded state, before the epoch's clones are made. None says that nothing is left of its epoch.

        A trainer knows how many steps of the epoch it has `trained`.
        """
        state = self.loaded
        if state is None or (epoch := state["epoch"]) is None:
            self.loaded = None
            return Start()
        own_rank = state["rank"] == rank()
        steps = (epoch["batches"] + len(epoch["early"])) * loader.repeats + epoch["repeats"]
        moved_on = (trained == 0 and (steps or self._misfit)) or self._changes.have_moved_on(epoch["changes"])
        if not moved_on:
            self._check_fit()
        self.loaded = None
        if moved_on or epoch["complete"]:
            self._changes.go_on(state["changes"], own_rank)
            return Start() if moved_on else None
        self._changes.go_back(epoch["changes"], own_rank, steps=False)
        if own_rank and not isinstance(loader.dataset, IterableDataset):
            drew = any(any(mark.values()) for name, mark in epoch["marks"].items() if name.isdigit())
            return Start(epoch, workers=epoch["workers"] if drew else None)
        if loader.persistent_workers and self._restarts.epochs > 1 and isinstance(loader.dataset, IterableDataset):
            warnings.warn(
                "What an iterable dataset remembers in persistent workers, as a ShuffleBuffer does its seed, is not "
                "stored. If its order depends on that, the rest of this epoch repeats some items and misses others.",
                stacklevel=1,
            )
        steps = min(steps, trained or steps)  # Lightning reads one ahead of a loader without a length
        logging.getLogger("monai_gpu").warning("To resume, the loader makes %d batches again and drops them.", steps)
        return Start(epoch, steps, epoch["workers"] if own_rank else None)

    @contextmanager
    def starting(self, start: Start, workers: int, tasks: Tasks, progress: Progress) -> Iterator[Callable[[], None]]:
        """Around the draws that begin an epoch: its seed, and the sampler's first tasks.

        It gives a function to call for each batch. Of two epochs at once, the state is of the one that called last.
        """
        states = self._restarts.look()
        stand_ins = self._restarts.stand_ins(states) if start.stored is None else start.stored["globals"]
        changes = self._changes.store(within_epoch=True)
        self._epoch = epoch = _Epoch(states | stand_ins, changes, workers, tasks, progress, start.marks)
        with globals_at(stand_ins), tasks.drawing_at_once() if stand_ins else nullcontext():
            yield partial(setattr, self, "_epoch", epoch)
