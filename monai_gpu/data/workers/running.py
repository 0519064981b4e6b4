"""Stopping a thread together with its workers."""

from __future__ import annotations

import atexit
import os
import sys
import threading
import time

from monai_gpu.data.workers.dealing import Workers, WorkerTimeout
from monai_gpu.data.workers.prefetch import join_all
from monai_gpu.utils.objects import Opaque

GRACE = 5.0  # seconds for a read to end, so that stopping does not cut a cache file short
_SHORT_GRACE = 0.2  # the same, when the user or a timeout has given up on it

_interrupted = threading.Event()
_running: set[Running] = set()


class Running(Opaque):
    """A thread with its workers. It is stopped once, by the process that made it, and at the latest when that exits."""

    def __init__(self, workers: Workers) -> None:
        self.workers, self.stopping, self._owner = workers, threading.Event(), os.getpid()
        _running.add(self)
        _interrupted.clear()

    def stop(self, error: BaseException | None = None, grace: float = GRACE, keeps_workers: bool = False) -> None:
        """End the thread and the workers, giving what they are reading `grace` seconds."""
        if os.getpid() != self._owner or self not in _running:  # a forked child only has a picture of it
            return
        _running.discard(self)
        if isinstance(error, KeyboardInterrupt):
            _interrupted.set()
        grace = _SHORT_GRACE if isinstance(error, KeyboardInterrupt | WorkerTimeout) else grace
        deadline, is_kept = time.monotonic() + grace, False
        try:
            self.stopping.set()
            self.workers.cancel()
            is_kept = self._end_thread(grace) and keeps_workers
        except BaseException:
            deadline = 0
            raise
        finally:
            if not is_kept:
                self.workers.close(max(deadline - time.monotonic(), 0))

    def _end_thread(self, grace: float) -> bool:
        """Say whether it has ended. A thread cannot be killed."""
        raise NotImplementedError


@atexit.register
def _stop_all() -> None:
    interrupted = _interrupted.is_set() or isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)
    for running in list(_running):
        running.stop(grace=_SHORT_GRACE if interrupted else GRACE)
    join_all(interrupted)
