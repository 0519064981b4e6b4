"""The two ends of a pool: the thread that fills it from workers, and the draws that an epoch makes from it."""

from __future__ import annotations

import atexit
import os
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np
import torch

from monai_gpu.data.device.streams import SideStreams
from monai_gpu.data.resident.item import Resident, is_out_of_memory
from monai_gpu.data.resident.packing import Placement, Request
from monai_gpu.data.resident.pool import Member, Pool
from monai_gpu.data.stats import PoolStats
from monai_gpu.data.workers.pausing import defer_pauses
from monai_gpu.data.workers.prefetch import ThreadState, join_threads, start_thread
from monai_gpu.data.workers.reader import Cancelled, Item, Response, Task
from monai_gpu.data.workers.threads import Marks, Workers, dispatch
from monai_gpu.utils.errors import add_context
from monai_gpu.utils.profiling import interpreter_seconds

POLL = 0.05  # seconds between a waiting thread's checks that it should still wait
GRACE = 5.0  # seconds for a read to end
_DEPTH = 2  # samples on order with each worker, so that it never waits for the next order
_MOST_GAPS = 10_000  # items in a row that are None
_BAR = 24  # characters

_running: set[Refill] = set()


class Refill:
    """Keeps ``workers`` producing, and a thread copying their samples into ``pool``, until it is stopped.

    The copies are queued on the stream that makes the batches, so neither needs to wait for the other.
    """

    def __init__(self, pool: Pool, workers: Workers, streams: SideStreams, device: torch.device) -> None:
        self._pool, self._workers, self._streams, self._device = pool, workers, streams, device
        self._stopping = threading.Event()
        self._threads: list[threading.Thread] = []
        self._gaps = 0
        self._owner = os.getpid()
        _running.add(self)

    def start(self, seed: int, indices: Iterator[int], placements: list[Placement], timeout: float) -> None:
        def request(index: int) -> Request:
            task = Request([index], placements)
            task.wanted = {0}
            return task

        self._workers.begin(seed, {})
        tasks, cancelled = map(request, indices), self._stopping.is_set
        responses = dispatch(
            self._workers, tasks, depth=_DEPTH, in_order=False, timeout=timeout, poll=POLL, cancelled=cancelled
        )
        self._threads.append(start_thread("monai_gpu-producer-pool", self._fill, responses, ThreadState()))

    @property
    def stopped(self) -> bool:
        return self._stopping.is_set()

    def stop(self, grace: float = GRACE) -> None:
        """End the thread and the workers, giving samples in the making ``grace`` seconds. The pool stays."""
        if os.getpid() != self._owner:  # a forked child only has a picture of it
            return
        try:
            _running.remove(self)
        except KeyError:
            return
        deadline = time.monotonic() + grace
        try:
            self._stopping.set()
            self._workers.cancel()
            join_threads(self._threads, grace)
        except BaseException:
            deadline = 0
            raise
        finally:
            self._workers.close(max(deadline - time.monotonic(), 0))

    def _fill(self, responses: Iterator[Response], state: ThreadState) -> None:
        try:
            with state.applied():
                while not self.stopped:
                    if self._pool.wait_for_room(POLL) and not self._add(next(responses, None)):
                        self._pool.end()
                        break
        except Cancelled:
            pass
        except BaseException as error:
            if not self.stopped:  # stopping closes the workers' pipes, which is no news
                self._pool.end(error)
        finally:
            self._workers.cancel()

    def _add(self, response: Response | None) -> bool:
        if response is None or not response.items:
            return False
        (item,) = response.items
        if response.deferred:
            raise ValueError(
                f"The source calls {type(response.deferred[0]).__name__} itself, so the steps after it would run only "
                "once for each sample. Take the copy and those steps out, and pass the steps as device_transform=."
            )
        self._gaps = self._gaps + 1 if item.sample.sample is None else 0
        if self._gaps >= _MOST_GAPS:
            raise ValueError(f"The source gave None {_MOST_GAPS:,} times in a row. Give None only for an item to skip.")
        if self._gaps:
            return True
        start = interpreter_seconds()
        self._pool.make_room()  # before the copy, so that the device never holds one more
        try:
            with defer_pauses(uses_device=True), self._streams.running(self._device, item.sample, only_copies=True):
                resident = Resident(item.sample.sample, self._device)
        except Exception as error:
            if is_out_of_memory(error):
                add_context(error, "The pool of ContinuousDataLoader does not fit: lower max_data_size.")
            raise
        self._pool.add(
            Member(resident, item.index, item.tail),
            response.seconds,
            response.interpreter + interpreter_seconds() - start,
        )
        return True


@atexit.register  # after the epochs' handler, and so run before it waits for all threads
def _stop_all() -> None:
    for refill in list(_running):
        refill.stop()


class Draws:
    """The pool in the role of an epoch's only worker: it answers each task with that many samples.

    Args:
        on_close: called with the grace left if the epoch does not hand this back in good order.
    """

    size = 1

    def __init__(self, pool: Pool, stats: PoolStats, progress: bool, on_close: Callable[[float], Any]) -> None:
        self._pool, self._stats, self._on_close = pool, stats, on_close
        self._progress = progress and not stats.uses
        self._shown = -1
        self._counts: list[int] = []

    def begin(self, seed: int, marks: Marks) -> None:
        self._rng = np.random.default_rng([seed, 1])  # the source's order comes from the seed alone

    def send(self, worker: int, task: Task) -> None:
        self._counts.append(len(task))

    def receive(self, workers: Collection[int], timeout: float) -> tuple[int, Response] | None:
        try:
            drawn = self._pool.draw(self._counts[0], self._rng, timeout)
        finally:
            self._pool.report(self._stats)
            self._show_progress()
        if drawn is None:
            return None
        del self._counts[0]
        members, (seconds, interpreter) = drawn
        items = [Item(one.resident.sample(), one.index, one.tail) for one in members]
        return 0, Response(items, None, [], seconds, interpreter)

    def cancel(self) -> None:
        """Nothing runs here."""

    def close(self, grace: float) -> None:
        if self._progress and self._shown >= 0:
            sys.stderr.write("\n")
        self._on_close(grace)

    def _show_progress(self) -> None:
        total = self._pool.minimum
        done = min(self._pool.produced, total)
        if self._progress and done != self._shown:
            self._shown, self._progress = done, done < total
            bar, end = "#" * (_BAR * done // total), "" if self._progress else "\n"
            sys.stderr.write(f"\rFilling the pool |{bar:<{_BAR}}| {done}/{total}{end}")
            sys.stderr.flush()
