"""What the loaders share: their state between epochs, and how workers and an epoch are started."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, Generic, TypeVar

from monai_gpu.data.datasets.split import SplitDataset
from monai_gpu.data.device.batch_maker import BatchMaker
from monai_gpu.data.epoch import Pipeline
from monai_gpu.data.progress import Made
from monai_gpu.data.workers.pausing import paused
from monai_gpu.data.workers.prefetch import Prefetcher, join_overdue
from monai_gpu.data.workers.processes import ProcessWorkers
from monai_gpu.data.workers.reader import Reader, Response, Task
from monai_gpu.data.workers.threads import InitFn, InlineWorker, Marks, ThreadWorkers, Workers, dispatch

Session = TypeVar("Session")
Self = TypeVar("Self", bound="Loader[Any]")


class Loader(Generic[Session]):
    """Holds what lasts between epochs in `_session`, which is neither pickled nor copied with the loader."""

    _session: Session

    def _renew(self) -> None:
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError

    def paused(self) -> AbstractContextManager[None]:
        """Keep the threads of all loaders in this process away from CUDA, as capturing a CUDA graph needs.

        Entering the block waits for the batch in the making. The epoch goes on afterwards, with the same batches.
        """
        return paused(whole_batches=True)

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_session"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._renew()


def check_timeout(timeout: float, num_workers: int) -> None:
    if timeout and not num_workers:
        raise ValueError("timeout limits the wait for a worker: set num_workers too, or leave timeout out.")


def start_workers(
    reader: Callable[[SplitDataset], Reader],
    split: SplitDataset,
    count: int,
    in_threads: bool,
    init_fn: InitFn,
    context: Any,
    persistent: bool = False,
) -> Workers:
    """`count` workers, or with 0 the producer thread itself. Further threads get a split of their own."""
    join_overdue()  # a dataset need not bear two readers at once
    if count == 0:
        return InlineWorker(reader(split))
    if in_threads:
        splits = [split, *(split.again() for _ in range(count - 1))]
        return ThreadWorkers([reader(one) for one in splits], init_fn)
    return ProcessWorkers(reader(split), count, init_fn, context, persistent)


def start_producer(
    pipeline: Pipeline,
    maker: BatchMaker,
    tasks: Iterator[Task],
    seed: int,
    slots: int,
    poll: float,
    depth: int = 1,
    in_order: bool = True,
    timeout: float = 0,
    first: int = 0,
    marks: Marks | None = None,
) -> None:
    """Start the workers' epoch, and the thread that makes a batch of their response to each of `tasks`.

    A resumed epoch has the number of its `first` task, and `marks` to go on from.
    """

    def make(response: Response) -> Made:
        handoff, marks = maker(response), {"tail": maker.mark()}
        if response.mark is not None:
            marks[str(response.worker)] = response.mark
        return Made(handoff, response.number, marks)

    try:
        maker.begin(seed, (marks or {}).get("tail"))
        pipeline.workers.begin(seed, marks or {})
        cancelled = pipeline.stopping.is_set
        responses = dispatch(
            pipeline.workers,
            tasks,
            depth=depth,
            in_order=in_order,
            timeout=timeout,
            poll=poll,
            cancelled=cancelled,
            first=first,
        )
        # Not `map`, through which a `StopIteration` from the user's code would pass for the epoch's end.
        pipeline.prefetcher = Prefetcher((make(response) for response in responses), slots, poll)
    except BaseException as error:
        pipeline.stop(error)
        raise
