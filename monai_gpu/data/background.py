"""The producer thread of an epoch, which makes batches of its workers' responses while the loop trains."""

from __future__ import annotations

import queue
from collections.abc import Callable
from dataclasses import dataclass, replace

from monai_gpu.data.datasets.marks import Marks
from monai_gpu.data.device.batch_maker import BatchMaker, Rest
from monai_gpu.data.device.tail import Tails
from monai_gpu.data.workers.kinds import ProcessWorkers
from monai_gpu.data.workers.tasks import GRACE, Producer, Response
from monai_gpu.data.workers.threads import defer_pauses
from monai_gpu.utils.errors import stop_iteration_is_an_error
from monai_gpu.utils.profiling import interpreter_seconds

_DROPPED_GRACE = 1.0  # seconds for a thread whose iterator was dropped, as Ctrl-C in the training step does too
CLOSED = "This epoch was closed or has failed, and cannot go on. Iterate over the loader anew."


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
