"""A pool of samples on the device, which a thread fills from workers while another draws batches from it."""

from __future__ import annotations

import threading
from collections.abc import Iterator

import numpy as np

from monai_gpu.data.datasets.unfinished import Item
from monai_gpu.data.device.batch_maker import BatchMaker
from monai_gpu.data.resident.item import PackedItem, Resident, is_out_of_memory
from monai_gpu.data.stats import PoolStats
from monai_gpu.data.workers.tasks import Producer, Response, Workers
from monai_gpu.data.workers.threads import defer_pauses
from monai_gpu.utils.errors import add_context
from monai_gpu.utils.profiling import interpreter_seconds

POLL = 0.05  # seconds between a waiting thread's checks that it should still wait
_DEPTH = 2  # samples on order with each worker, so that it never waits for the next order
_MOST_GAPS = 10_000  # items in a row that are None


class Pool:
    """Deals its samples in shuffled rounds, so that all are used about as often, and none twice in a batch.

    Each is an `Item` of a `Resident`. No method blocks for longer than its ``timeout``.

    Attributes:
        error: what the source raised. Every draw raises it, until it is reset.
        ended: whether the source has run out.
    """

    def __init__(self, minimum: int, maximum: int, max_uses: int | None) -> None:
        self.minimum, self.maximum, self.max_uses = minimum, maximum, max_uses
        self.error: BaseException | None = None
        self.ended = False
        self._changed = threading.Condition()
        self._samples: list[Item] = []  # oldest first
        self._uses = np.zeros(0, np.int64)
        self._due = np.zeros(0, bool)  # not yet dealt in this round
        self.totals = PoolStats()
        self._next = Response()  # with the times of the samples that were added since the last draw

    def wait_for_room(self, timeout: float) -> bool:
        """Whether a sample can be added without throwing away one that was never used."""
        with self._changed:
            return bool(self._changed.wait_for(lambda: len(self._samples) < self.maximum or self._uses.any(), timeout))

    def make_room(self) -> None:
        """If the pool is full, drop the most-used sample, and of several the oldest."""
        with self._changed:
            if len(self._samples) >= self.maximum:
                self._remove([int(self._uses.argmax())])

    def add(self, item: Item, seconds: float, interpreter: float) -> None:
        """Add a sample that took ``seconds`` to produce, and this process's interpreter for some time."""
        with self._changed:
            self.make_room()
            self._samples.append(item)
            self._uses, self._due = np.append(self._uses, 0), np.append(self._due, True)
            self.totals.produced += 1
            self.totals.pool_bytes += item.sample.nbytes
            self._next.seconds += seconds
            self._next.interpreter += interpreter
            self._changed.notify_all()

    def end(self, error: BaseException | None = None) -> None:
        """Note that the source has run out, or failed."""
        with self._changed:
            self.error, self.ended = error, error is None
            self._changed.notify_all()

    def draw(self, count: int, rng: np.random.Generator, timeout: float) -> Response | None:
        """``count`` samples, or None if there are too few yet."""
        with self._changed:
            self._changed.wait_for(lambda: self._has(count) or self.ended or self.error, timeout)
            if self.error is not None:
                raise self.error
            if not self._has(count):
                if self.ended:
                    raise RuntimeError(self._shortage(count))
                return None
            picks = self._deal(count, rng)
            response, self._next = self._next, Response()
            response.items = [self._samples[pick] for pick in picks]
            self._uses[picks] += 1
            uses = self._uses[picks]
            self.totals.uses += count
            self.totals.used += int((uses == 1).sum())
            self.totals.most_uses = max(self.totals.most_uses, int(uses.max()))
            if self.max_uses is not None:
                self._remove(picks[uses >= self.max_uses].tolist())
            self._changed.notify_all()
            return response

    def report(self, stats: PoolStats) -> None:
        with self._changed:
            for name in ("pool_bytes", "produced", "used", "uses", "most_uses"):
                setattr(stats, name, getattr(self.totals, name))
            stats.pool_items, stats.source_ended = len(self._samples), self.ended

    def close(self) -> None:
        with self._changed:
            self._remove(list(range(len(self._samples))))

    def _has(self, count: int) -> bool:
        return self.totals.produced >= self.minimum and len(self._samples) >= count

    def _deal(self, count: int, rng: np.random.Generator) -> np.ndarray:
        due = np.flatnonzero(self._due)
        if len(due) >= count:
            picks = rng.choice(due, count, replace=False)
        else:  # the rest of this round, and the first of the next
            picks = rng.choice(np.flatnonzero(~self._due), count - len(due), replace=False)
            self._due[:] = True
        self._due[picks] = False
        return picks if len(picks) == count else rng.permutation(np.concatenate([due, picks]))

    def _remove(self, places: list[int]) -> None:
        for place in sorted(places, reverse=True):
            self.totals.pool_bytes -= self._samples.pop(place).sample.nbytes
        self._uses, self._due = np.delete(self._uses, places), np.delete(self._due, places)

    def _shortage(self, count: int) -> str:
        ended = f"The source ended after {self.totals.produced} samples"
        if self.totals.produced < self.minimum:
            return f"{ended}, but min_data_size is {self.minimum}. Lower min_data_size, or use a longer source."
        return (
            f"{ended}, and with max_uses={self.max_uses} only {len(self._samples)} of them may be used again: too few "
            f"for a batch of {count}. Raise max_uses, train for fewer steps, or use a longer source."
        )


class Refill(Producer):
    """Keeps ``workers`` producing, and a thread copying their samples into ``pool``, until it is stopped.

    The copies are queued on the stream that makes the batches, so neither needs to wait for the other.
    """

    def __init__(self, pool: Pool, workers: Workers, indices: Iterator[int], maker: BatchMaker, timeout: float) -> None:
        tasks = ([index] for index in indices)
        super().__init__(workers, tasks, POLL, timeout=timeout, in_order=False, prepare=lambda one: [PackedItem(*one)])
        assert maker.target is not None
        self._pool, self._streams, self._device = pool, maker.streams, maker.target
        self._gaps = 0
        self.start("monai_gpu-producer-pool", self._run, self._fail)

    close = Producer.stop  # the pool stays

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
                resident = Resident(item.sample, self._device)
        except Exception as error:
            if is_out_of_memory(error):
                add_context(error, "The pool of ContinuousDataLoader does not fit: lower max_data_size.")
            raise
        interpreter = response.interpreter + interpreter_seconds() - start
        self._pool.add(Item(resident, item.index, item.tail), response.seconds, interpreter)
