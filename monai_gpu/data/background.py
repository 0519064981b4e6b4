"""The producer thread of an epoch, which makes batches of its workers' responses while the loop trains."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from monai_gpu.data.datasets.marks import Marks
from monai_gpu.data.device.batch_maker import BatchMaker, Rest
from monai_gpu.data.device.tail import Tails
from monai_gpu.data.workers.dealing import Dealer, Workers
from monai_gpu.data.workers.pausing import defer_pauses
from monai_gpu.data.workers.prefetch import Prefetcher
from monai_gpu.data.workers.processes import ProcessWorkers
from monai_gpu.data.workers.reader import Response
from monai_gpu.data.workers.running import GRACE, Running
from monai_gpu.utils.profiling import interpreter_seconds

_DROPPED_GRACE = 1.0  # seconds for a thread whose iterator was dropped, as Ctrl-C in the training step does too
CLOSED = "This epoch was closed or has failed, and cannot go on. Iterate over the loader anew."


class Pace(NamedTuple):
    """How far an epoch runs ahead of the loop.

    Attributes:
        tasks: how many are dealt out and not yet taken by the loop.
        batches: how many of those may be finished or in the making.
        poll: seconds between a waiting thread's checks that it should still wait.
        timeout: the longest wait for a worker, or 0.
    """

    tasks: int
    batches: int
    poll: float
    timeout: float = 0


class Background(Running):
    """It refers to no iterator and no loader, so dropping those can stop it.

    Args:
        tails: gives those of a worker.
    """

    def __init__(
        self, workers: Workers, dealer: Dealer, maker: BatchMaker, tails: Callable[[int], Tails], pace: Pace
    ) -> None:
        super().__init__(workers)
        self.dealer, self._maker, self._tails = dealer, maker, tails
        self._prefetcher: Prefetcher[tuple[Response, Rest]] | None = None
        self._is_abandoned = False
        try:
            for _ in range(pace.tasks):
                dealer.deal()
            responses = dealer.responses(pace.timeout, pace.poll, self.stopping.is_set, lambda k: tails(k).reached)
            self._prefetcher = Prefetcher(self._made(responses), pace.batches, pace.poll)
        except BaseException as error:
            self.stop(error)
            raise

    def _made(self, responses: Iterator[Response]) -> Iterator[tuple[Response, Rest]]:
        maker, spent = self._maker, 0.0  # the thread is as old as the epoch
        for response in responses:
            with defer_pauses(uses_device=True):
                rest = maker(response, self._tails(response.worker))
                if self._is_abandoned and not (maker.in_the_loop or maker.collates_in_the_loop):
                    rest = _no_batch(rest()[1])
            before, spent = spent, interpreter_seconds()
            maker.stats.interpreter += spent - before
            yield replace(response, items=None, batch=None), rest
            del response, rest

    @property
    def is_over(self) -> bool:
        """Whether the loop has taken everything."""
        return not self.dealer.waiting and self.dealer.error is None

    def take(self) -> tuple[Response, Rest]:
        """The next response, without its items, and what gives its batch. Call `refill` when that is done."""
        if self.is_over:
            raise StopIteration
        if self.stopping.is_set() or self._prefetcher is None:
            raise RuntimeError(CLOSED)
        if not self.dealer.waiting and self.dealer.error is not None:
            raise self.dealer.error
        response, rest = self._prefetcher.take()
        self.dealer.done(response.worker, response.number, response.has_ended)
        return response, rest

    def refill(self) -> None:
        if self._prefetcher is not None:
            self._prefetcher.refill()

    def abandon(self) -> None:
        """Deal no more, and let the thread finish what was dealt. It keeps only the marks."""
        self._is_abandoned = True
        self.dealer.close()
        if self._prefetcher is not None:
            self._prefetcher.refill(len(self.dealer.waiting) + 1)

    def drop(self) -> None:
        """Stop, as the iterator was dropped."""
        self.stop(grace=GRACE if isinstance(self.workers, ProcessWorkers) else _DROPPED_GRACE)

    def _end_thread(self, grace: float) -> bool:
        self.dealer.close()
        if self._prefetcher is None:
            return True
        self._prefetcher.stop()
        return self._prefetcher.join(grace)


def _no_batch(marks: Marks) -> Rest:
    return lambda: (None, marks)
