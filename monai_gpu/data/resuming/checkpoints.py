"""Makes and loads a loader's state, and says how each epoch starts. docs/resuming.md describes the format."""

from __future__ import annotations

import logging
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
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
from monai_gpu.data.resuming.tasks import Tasks
from monai_gpu.utils.generators import State, global_states, globals_at, seeded_state

_KEPT_STARTS = 3000  # three for each epoch; a restarted script would replay the first epochs


@dataclass
class Start:
    """How an epoch starts.

    Attributes:
        stored: the stored epoch that it is, if any.
        discard: how many steps to make anew and drop, where the marks cannot serve.
        skipped: the stored epoch, if it leaves out the consumed tasks and goes on from the marks.
        workers: how many the stored epoch had, where its batches depend on that.
    """

    stored: Mapping[str, Any] | None = None
    discard: int = 0
    skipped: Mapping[str, Any] | None = None
    workers: int | None = None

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
        self._epochs = 0
        self._starts: list[int] = []
        self._used: set[int] | None = set()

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
                "marks": {**epoch.marks, **{name: mark.stored() for name, mark in progress.marks.items()}},
            }
        return {
            "format": FORMAT,
            "version": VERSION,
            "rank": rank(),
            "fit": fit,
            "epochs": self._epochs,
            "starts": list(self._starts),
            "changes": self._changes.store(within_epoch=False),
            "epoch": stored,
        }

    def load(self, loader: Any, state: Mapping[str, Any]) -> None:
        check_format(state)
        epoch, own_rank = state["epoch"], state["rank"] == rank()
        reason = misfit(state["fit"], describe(loader, self._random_steps), own_rank)
        if reason and epoch is not None:
            raise ValueError(
                f"This state is from the middle of an epoch that this loader cannot finish: {reason}. Build the loader "
                "as it was, or resume from the end of an epoch."
            )
        if epoch is not None:
            self._changes.restore(epoch["changes"], own_rank, within_epoch=True)
        else:
            self._changes.restore(state["changes"], own_rank, within_epoch=False, fits=not reason)
        self.loaded, self._epoch = dict(state), None
        self._epochs, self._starts = state["epochs"], list(state["starts"])
        # A start that comes twice is of a generator that nothing draws from, or that the script rewinds on purpose.
        self._used = {start for start, count in Counter(self._starts).items() if count == 1}

    def catch_up(self, loader: Any, epochs: int) -> None:
        """Go on with a run that has had so many `epochs`. If it left no state, any start may be one of theirs."""
        if self.loaded is None and not self._epochs and epochs:
            self._epochs, self._used = epochs, None
            for _ in range(0 if loader.generator is None else epochs):
                draw_epoch_seed(loader.generator)

    def next_start(self, loader: Any, new_epoch: bool) -> Start:
        """Use up the loaded state, before the epoch's clones are made. The caller may insist on a `new_epoch`."""
        state, self.loaded = self.loaded, None
        if state is None or (epoch := state["epoch"]) is None:
            return Start()
        own_rank, marks = state["rank"] == rank(), epoch["marks"]
        begun = epoch["batches"] or epoch["early"] or epoch["repeats"]
        if (new_epoch and begun) or self._changes.have_moved_on(epoch["changes"]):
            self._changes.restore(state["changes"], own_rank, within_epoch=False)
            return Start()
        self._changes.restore(epoch["changes"], own_rank, within_epoch=True, steps=False)
        if own_rank and not isinstance(loader.dataset, IterableDataset):
            drew = any(any(mark.values()) for name, mark in marks.items() if name.isdigit())
            return Start(epoch, skipped=epoch, workers=epoch["workers"] if drew else None)
        batches = epoch["batches"] + len(epoch["early"])
        logging.getLogger("monai_gpu").warning("To resume, the loader makes %d batches again and drops them.", batches)
        return Start(epoch, batches * loader.repeats + epoch["repeats"], workers=epoch["workers"] if own_rank else None)

    @contextmanager
    def starting(self, start: Start, workers: int, tasks: Tasks, progress: Progress) -> Iterator[Callable[[], None]]:
        """Around the draws that begin an epoch: its seed, and the sampler's first tasks.

        It gives a function to call for each batch. Of two epochs at once, the state is of the one that called last.
        """
        if start.stored is not None:
            states = swapped = start.stored["globals"]
        else:
            # A script that is restarted with its old seed would get its first epochs again.
            states = global_states()
            swapped = {
                name: seeded_state(name, (_checksum(state) + self._epochs) % 2**32)
                for name, state in states.items()
                if self._used is None or _checksum(state) in self._used
            }
            states |= swapped
            self._epochs += 1
            self._starts += list(map(_checksum, states.values()))[: _KEPT_STARTS - len(self._starts)]
        changes = self._changes.store(within_epoch=True)
        self._epoch = epoch = _Epoch(states, changes, workers, tasks, progress, start.marks)
        with globals_at(swapped):
            yield partial(setattr, self, "_epoch", epoch)


def _checksum(state: State) -> int:
    return zlib.crc32(repr(state[1]).encode() if isinstance(state[1], dict) else state[1])
