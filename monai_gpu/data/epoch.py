"""One pass over a loader: the iterator that the training loop holds, and the thread that makes batches meanwhile."""

from __future__ import annotations

import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

from monai_gpu.data.datasets.marks import Marks
from monai_gpu.data.device.batch_maker import BatchMaker, Rest
from monai_gpu.data.device.tail import Tails
from monai_gpu.data.stats import LoaderStats
from monai_gpu.data.workers.kinds import ProcessWorkers
from monai_gpu.data.workers.tasks import GRACE, Producer, Response
from monai_gpu.data.workers.threads import defer_pauses, pausing_threads
from monai_gpu.utils.errors import raise_late_errors, stop_iteration_is_an_error
from monai_gpu.utils.objects import Opaque
from monai_gpu.utils.profiling import interpreter_seconds, profiled

_DROPPED_GRACE = 1.0  # seconds for a thread whose iterator was dropped, as Ctrl-C in the training step does too
CLOSED = "This epoch was closed or has failed, and cannot go on. Iterate over the loader anew."


class Source(Opaque):
    """Where an epoch's batches come from. This one has none."""

    @property
    def is_over(self) -> bool:
        """Whether it is known to have no more."""
        return False

    @property
    def can_go_on(self) -> bool:
        """Whether it has the batches after one that failed."""
        return False

    def take(self) -> tuple[Any, int]:
        """The next batch, with the number of its task if batches may come out of order, or else `StopIteration`."""
        raise StopIteration

    def stop(self, error: BaseException | None = None) -> None:
        """End whatever runs."""

    def drop(self) -> None:
        """Like `stop`, for an iterator that the loop has let go of."""
        self.stop()


class Progress:
    """How much of an epoch the loop has consumed. It starts at 0, or where an earlier process stopped.

    Attributes:
        batches: how many of the epoch's first batches it has taken.
        early: the numbers of later ones that it has, as `in_order=False` allows.
        repeats: how often it has had the last one, if that is to come again.
        complete: whether it is known to have had all.
        finished: whether it has been told so.
        is_open: whether its iterator can go on.
        around: to enter around taking a batch.
    """

    def __init__(self, in_order: bool = True, batches: int = 0, early: Iterable[int] = (), repeats: int = 0) -> None:
        self.batches, self.early, self.repeats = batches, set(early), repeats
        self.complete = self.finished = False
        self.is_open = True
        self.around: AbstractContextManager[Any] = nullcontext()
        self._in_order, self._first, self._skipped = in_order, batches, sorted(self.early)

    def before_batch(self) -> None:
        """Called before a batch is taken that will be repeated."""

    def on_step(self) -> None:
        """Called whenever the loop gets a batch."""

    def consume(self, number: int) -> None:
        if self._in_order:
            self.batches += 1
            return
        number += self._first
        for skipped in self._skipped:
            number += skipped <= number
        self.early.add(number)
        while self.batches in self.early:
            self.early.remove(self.batches)
            self.batches += 1


class Epoch(Opaque, Iterator[Any]):
    """The iterator over one epoch's batches. It stops everything when it ends, fails, is closed or is dropped.

    Args:
        owner: the loader, which this keeps alive, and with it any persistent workers.
        start: calls `begin` at the first batch. Lightning makes the iterator before it tells samplers their epoch.
    """

    def __init__(self, owner: Any, start: Callable[[Epoch], None] | None = None) -> None:
        self._owner, self._start, self._started = owner, start, time.perf_counter()
        self._source, self._progress, self._streams = Source(), Progress(), owner._lifetime.streams
        self._repeated: list[Any] = []
        self._ended = self._has_failed = self._progress.is_open = False

    def begin(self, source: Source, progress: Progress, stats: LoaderStats, repeats: int = 1) -> None:
        self._source, self._progress, self._stats, self._repeats = source, progress, stats, repeats
        stats.waiting = time.perf_counter() - self._started
        self._owner._lifetime.epochs.add(self)

    def __len__(self) -> int:
        return len(self._owner)

    def __next__(self) -> Any:
        if self._start is not None:
            begin, self._start, self._started = self._start, None, time.perf_counter()
            begin(self)
        if self._ended:
            raise StopIteration
        progress = self._progress
        if not (progress.is_open or progress.complete):
            self._ended = True  # said once, so that a loop which skips over errors still ends
            raise RuntimeError(CLOSED)
        if threading.get_ident() in pausing_threads():
            raise RuntimeError("A paused loader makes no batches. Take the batch before `with loader.paused()`.")
        self._streams.limit_queued_steps()  # a wait for the loop's own work, and so not one for the loader
        start, stats = time.perf_counter(), self._stats
        try:
            if not self._repeated:
                self._take()
            progress.repeats = self._repeats - len(self._repeated) + 1 if len(self._repeated) > 1 else 0
            progress.on_step()
            stats.batches += 1
            return self._repeated.pop()
        except StopIteration:
            self._ended = progress.complete = progress.finished = True
            self.close()
            raise_late_errors(wait=True)
            raise
        except BaseException as error:
            self._source.stop(error)
            progress.is_open = self._has_failed = isinstance(error, Exception) and self._source.can_go_on
            raise
        finally:
            now = time.perf_counter()
            stats.waiting += now - start
            stats.elapsed = now - self._started
            stats.startup = stats.startup or stats.waiting

    def _take(self) -> None:
        progress = self._progress
        if self._has_failed:  # as in MONAI, the loop may skip a batch that failed
            self._has_failed = False
            progress.consume(progress.batches)
        if self._repeats > 1:
            progress.before_batch()
        with profiled("monai_gpu.wait"), progress.around:
            batch, number = self._source.take()
        self._repeated = [batch] * (self._repeats - progress.repeats)
        progress.consume(number)
        progress.complete = self._source.is_over

    def close(self) -> None:
        """Stop the epoch's thread and workers."""
        self._start, self._progress.is_open = None, False
        self._source.stop()

    def __del__(self) -> None:
        self._progress.is_open = False
        self._source.drop()


@dataclass(eq=False)
class Background(Producer):
    """Batches and an error travel through one queue, so they arrive in the order in which they happened.

    It refers to no iterator and no loader, so dropping those can stop it.

    Attributes:
        tails: gives those of a worker.
        batches: how many may be finished or in the making.
        queued: how many more tasks than that are dealt out and not yet taken by the loop.
    """

    maker: BatchMaker
    tails: Callable[[int], Tails]
    batches: int
    queued: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        # Simple queues, because the garbage collector may call `stop` in the middle of anything.
        self._slots: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._results: queue.SimpleQueue[tuple[Response, Rest] | BaseException] = queue.SimpleQueue()
        self._is_abandoned = False
        try:
            for _ in range(self.batches + self.queued):
                self.deal()
            self.start("monai_gpu-producer", self._run, self._results.put)
            self.refill(self.batches)
        except BaseException as error:
            self.stop(error)
            raise

    @stop_iteration_is_an_error
    def _run(self) -> None:
        maker, spent = self.maker, 0.0  # the thread is as old as the epoch
        self._slots.get()
        for response in self.responses(lambda worker: self.tails(worker).reached):
            with defer_pauses(uses_device=True):
                rest = maker(response, self.tails(response.worker))
                if self._is_abandoned and not (maker.in_the_loop or maker.collates_in_the_loop):
                    rest = _no_batch(rest()[1])
            before, spent = spent, interpreter_seconds()
            maker.stats.interpreter += spent - before
            self._results.put((replace(response, items=None, batch=None), rest))
            del response, rest
            self._slots.get()

    @property
    def is_over(self) -> bool:
        """Whether the loop has taken everything."""
        return not self.waiting and self.error is None

    def take(self) -> tuple[Response, Rest]:
        """The next response, without its items, and what gives its batch. Call `refill` when that is done."""
        if self.is_over:
            raise StopIteration
        if not (self.waiting or self.is_stopped) and self.error is not None:
            raise self.error
        if isinstance(result := self._next_result(), BaseException):
            try:
                raise result
            finally:
                del result  # or the traceback and this frame would keep each other, and the batches, alive
        response, rest = result
        self.done(response.worker, response.number, response.has_ended)
        return response, rest

    def _next_result(self) -> tuple[Response, Rest] | BaseException:
        while not self.is_stopped:
            was_alive = self._threads[0].is_alive()
            try:
                return self._results.get(timeout=self.poll)
            except queue.Empty:
                if not was_alive:
                    break
        raise RuntimeError(CLOSED)

    def refill(self, count: int = 1) -> None:
        """Let the thread make so many more batches. Do this last, as it competes for the interpreter."""
        for _ in range(count):
            self._slots.put(None)

    def abandon(self) -> None:
        """Deal no more, and let the thread finish what was dealt. It keeps only the marks."""
        self._is_abandoned = True
        self.deal_no_more()
        self.refill(len(self.waiting) + 1)

    def drop(self) -> None:
        """Stop, as the iterator was dropped."""
        self.stop(grace=GRACE if isinstance(self.workers, ProcessWorkers) else _DROPPED_GRACE)

    def _join(self, grace: float) -> bool:
        self.refill()
        has_ended = super()._join(grace)
        self._results = queue.SimpleQueue()
        return has_ended


def _no_batch(marks: Marks) -> Rest:
    return lambda: (None, marks)
