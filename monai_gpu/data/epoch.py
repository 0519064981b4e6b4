"""One pass over a loader: the iterator that the training loop holds, and the clean-up behind it."""

from __future__ import annotations

import atexit
import os
import queue
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from monai_gpu.data.device.streams import SideStreams
from monai_gpu.data.progress import Made, Progress
from monai_gpu.data.stats import LoaderStats
from monai_gpu.data.workers.pausing import pausing_threads
from monai_gpu.data.workers.prefetch import Prefetcher, join_all
from monai_gpu.data.workers.reader import Cancelled, Task
from monai_gpu.data.workers.threads import InlineWorker, ThreadWorkers, Workers, WorkerTimeout
from monai_gpu.utils.profiling import profiled

_GRACE = 5.0  # seconds for a read to end, so that stopping does not cut a cache file short
_SHORT_GRACE = 0.2  # the same, when the user or a timeout has given up on it
_DROPPED_GRACE = 1.0  # the same for a thread whose iterator was dropped, as Ctrl-C in the training step does too
_CLOSED = "This epoch was closed or has failed, and cannot go on. Iterate over the loader anew."

_interrupted = threading.Event()
_running: set[Pipeline] = set()


class TaskFeed:
    """Runs the sampler in the training loop's thread, a fixed number of batches ahead of it.

    Samplers draw from generators that the loop shares. In the producer, what they get would depend on timing.
    """

    def __init__(self, tasks: Iterator[Task], ahead: int) -> None:
        self._tasks: Iterator[Task] | None = tasks
        self._queue: queue.SimpleQueue[Task | BaseException | None] = queue.SimpleQueue()
        self._unanswered = 0
        for _ in range(ahead):
            self._draw()

    def advance(self) -> bool:
        """Note that the loop has received a batch, and say whether more are to come."""
        self._unanswered -= 1
        self._draw()
        return self._unanswered > 0

    @property
    def done(self) -> bool:
        """Whether the loop has received every batch."""
        return not self._unanswered

    def _draw(self) -> None:
        if self._tasks is None:
            return
        task: Task | BaseException | None
        try:
            task = next(self._tasks, None)
        except Exception as error:
            task = error
        if task is None or isinstance(task, BaseException):
            self._tasks = None
        self._unanswered += task is not None
        self._queue.put(task)

    def cancel(self) -> None:
        self._queue.put(Cancelled())

    def __iter__(self) -> Iterator[Task]:
        while (task := self._queue.get()) is not None:
            if isinstance(task, BaseException):
                raise task
            yield task


class Pipeline:
    """Everything that runs during an epoch. It refers to no iterator, so dropping the iterator can stop it.

    Args:
        keep: is offered the workers if they end the epoch in good order, and says whether it takes them.
    """

    def __init__(self, workers: Workers, feed: TaskFeed, keep: Callable[[Workers], bool]) -> None:
        self.workers, self.feed, self._keep = workers, feed, keep
        self.in_threads = isinstance(workers, InlineWorker | ThreadWorkers)
        self.stopping = threading.Event()
        self.prefetcher: Prefetcher[Made] | None = None
        self._owner = os.getpid()
        _running.add(self)
        _interrupted.clear()

    def stop(self, error: BaseException | None = None, grace: float = _GRACE) -> None:
        if os.getpid() != self._owner:  # a forked child only has a picture of it
            return
        try:
            _running.remove(self)
        except KeyError:
            return
        if isinstance(error, KeyboardInterrupt):
            _interrupted.set()
        grace = _SHORT_GRACE if isinstance(error, KeyboardInterrupt | WorkerTimeout) else grace
        deadline = time.monotonic() + grace
        kept = False
        try:
            self.stopping.set()
            self.feed.cancel()
            if self.prefetcher is not None:
                self.prefetcher.stop()
            self.workers.cancel()
            ended = self.prefetcher is None or self.prefetcher.join(grace)
            kept = ended and error is None and self._keep(self.workers)
        except BaseException:
            deadline = 0
            raise
        finally:
            if not kept:
                self.workers.close(max(deadline - time.monotonic(), 0))


@atexit.register
def _stop_all() -> None:
    interrupted = _interrupted.is_set() or isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)
    for pipeline in list(_running):
        pipeline.stop(grace=_SHORT_GRACE if interrupted else _GRACE)
    join_all(interrupted)


class Epoch:
    """The iterator over one epoch's batches. It stops everything when it ends, fails, is closed or is dropped.

    It counts what it hands out in `progress`, and calls `on_step` each time.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        progress: Progress,
        repeats: int,
        stats: LoaderStats,
        streams: SideStreams,
        started: float,
        owner: Any,
        on_step: Callable[[], None] = lambda: None,
    ) -> None:
        self._streams, self._progress, self._on_step = streams, progress, on_step
        self._pipeline, self._repeats, self._stats, self._started = pipeline, repeats, stats, started
        self._owner = owner  # keeps the loader, and its persistent workers, alive
        self._repeated: list[Any] = []
        self._ended = False
        stats.waiting = time.perf_counter() - started

    def __iter__(self) -> Epoch:
        return self

    def __len__(self) -> int:
        return len(self._owner)

    def __next__(self) -> Any:
        if self._ended and not self._repeated:
            self._progress.finished |= self._progress.complete
            raise StopIteration
        if threading.get_ident() in pausing_threads():
            raise RuntimeError("A paused loader makes no batches. Take the batch before `with loader.paused()`.")
        self._streams.limit_queued_steps()  # a wait for the loop's own work, and so not one for the loader
        start = time.perf_counter()
        try:
            with profiled("monai_gpu.wait"):
                batch = self._next_batch()
            self._stats.batches += 1
            if self._pipeline.prefetcher is not None:
                self._pipeline.prefetcher.refill()
            return batch
        except StopIteration:
            self._ended = self._progress.finished = True
            self._pipeline.stop()
            raise
        except BaseException as error:
            self._pipeline.stop(error)
            raise
        finally:
            now = time.perf_counter()
            self._stats.waiting += now - start
            self._stats.elapsed = now - self._started
            self._stats.startup = self._stats.startup or self._stats.waiting

    def _next_batch(self) -> Any:
        if not self._repeated:
            self._take()
        self._progress.repeats += 1
        if len(self._repeated) == 1:
            self._progress.consume(*self._taken)
            self._progress.complete = self._last
        self._on_step()
        return self._repeated.pop()

    def _take(self) -> None:
        if self._pipeline.stopping.is_set() or self._pipeline.prefetcher is None:
            self._ended = True  # said once, so that a loop which skips over errors still ends
            raise RuntimeError(_CLOSED)
        handoff, number, marks = self._pipeline.prefetcher.take()
        self._taken = number, marks
        self._repeated = [handoff.accept()] * (self._repeats - self._progress.repeats)
        self._last = not self._pipeline.feed.advance()
        if self._last:  # Lightning and ignite count batches, and never ask for the end
            self._ended = True
            self._pipeline.stop()

    def close(self) -> None:
        """Stop the epoch's thread and workers."""
        self._pipeline.stop()

    def __del__(self) -> None:
        self._pipeline.stop(grace=_DROPPED_GRACE if self._pipeline.in_threads else _GRACE)


class ResumedEpoch:
    """An epoch that starts with its first batch. Lightning makes the iterator before it tells samplers their epoch."""

    def __init__(self, start: Callable[[], Epoch | None], owner: Any) -> None:
        self._start, self._owner = start, owner
        self._batches: Iterator[Any] | None = None
        self._closed = False

    def __iter__(self) -> ResumedEpoch:
        return self

    def __len__(self) -> int:
        return len(self._owner)

    def __next__(self) -> Any:
        if self._batches is None:
            if self._closed:
                raise RuntimeError(_CLOSED)
            self._closed = True  # in case it fails to start
            epoch = self._start()
            self._batches = iter(()) if epoch is None else epoch
        return next(self._batches)

    def close(self) -> None:
        self._closed = True
        if isinstance(self._batches, Epoch):
            self._batches.close()
