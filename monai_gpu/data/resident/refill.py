"""The two ends of a pool: the thread that fills it from workers, and the draws that an epoch makes from it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import numpy as np
from tqdm import tqdm

from monai_gpu.data.device.batch_maker import BatchMaker
from monai_gpu.data.resident.item import Resident, is_out_of_memory
from monai_gpu.data.resident.packing import Request
from monai_gpu.data.resident.pool import Pool, Pooled
from monai_gpu.data.stats import PoolStats
from monai_gpu.data.workers.tasks import Item, Producer, Response, Task, Workers
from monai_gpu.data.workers.threads import defer_pauses
from monai_gpu.utils.errors import add_context
from monai_gpu.utils.profiling import interpreter_seconds

POLL = 0.05  # seconds between a waiting thread's checks that it should still wait
_DEPTH = 2  # samples on order with each worker, so that it never waits for the next order
_MOST_GAPS = 10_000  # items in a row that are None


class Refill(Producer):
    """Keeps ``workers`` producing, and a thread copying their samples into ``pool``, until it is stopped.

    The copies are queued on the stream that makes the batches, so neither needs to wait for the other.
    """

    def __init__(self, pool: Pool, workers: Workers, indices: Iterator[int], maker: BatchMaker, timeout: float) -> None:
        super().__init__(workers, map(_request, indices), POLL, timeout=timeout, in_order=False)
        assert maker.target is not None
        self._pool, self._streams, self._device = pool, maker.streams, maker.target
        self._gaps = 0
        self.start("monai_gpu-producer-pool", self._run, self._fail)

    def close(self) -> None:
        """The pool stays."""
        self.stop()

    def _run(self) -> None:
        for _ in range(_DEPTH * self.workers.size):
            self.deal()
        responses = self.responses()
        while not self.is_stopped:
            if self._pool.wait_for_room(POLL):
                if (response := next(responses, None)) is None:
                    self._pool.end(self.error)
                    break
                self.done(response.worker, response.number, response.has_ended)
                self._add(response)
        self.workers.cancel()

    def _fail(self, error: BaseException) -> None:
        if not self.is_stopped:  # stopping closes the workers' pipes, which is no news
            self._pool.end(error)
        self.workers.cancel()

    def _add(self, response: Response) -> None:
        if not response.items:
            return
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
            return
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
            Pooled(resident, item.index, item.tail),
            response.seconds,
            response.interpreter + interpreter_seconds() - start,
        )


def _request(index: int) -> Request:
    request = Request([index])
    request.wanted = {0}
    return request


class Draws(Workers):
    """The pool in the role of an epoch's only worker: it answers each task with that many samples.

    Args:
        on_close: called with the grace left if the epoch does not hand this back in good order.
    """

    def __init__(
        self, pool: Pool, seed: int, stats: PoolStats, progress: bool, on_close: Callable[[float], None]
    ) -> None:
        self._pool, self._stats, self._on_close = pool, stats, on_close
        self._rng = np.random.default_rng([seed, 1])  # the source's order comes from the seed alone
        self._bar = tqdm(desc="Filling the pool", total=pool.minimum, disable=not progress or bool(stats.uses))
        self._counts: list[int] = []

    def send(self, worker: int, task: Task) -> None:
        self._counts.append(len(task))

    def receive(self, workers: Sequence[int], timeout: float) -> tuple[int, Response] | None:
        try:
            drawn = self._pool.draw(self._counts[0], self._rng, timeout)
        finally:
            self._pool.report(self._stats)
            self._bar.update(min(self._pool.produced, self._pool.minimum) - self._bar.n)
        if drawn is None:
            return None
        self._bar.close()
        del self._counts[0]
        samples, (seconds, interpreter) = drawn
        items = [Item(one.resident.sample(), one.index, one.tail) for one in samples]
        return 0, Response(items, seconds=seconds, interpreter=interpreter)

    def close(self, grace: float) -> None:
        self._bar.close()
        self._on_close(grace)
