"""What `ThreadDataLoader` keeps between epochs."""

from __future__ import annotations

import weakref
from typing import Any

from monai_gpu.data.datasets.snapshot import Snapshot
from monai_gpu.data.device.batch_maker import BatchMaker
from monai_gpu.data.device.streams import SideStreams
from monai_gpu.data.epoch import Pipeline
from monai_gpu.data.resident.cache import CacheEpoch, DeviceCache
from monai_gpu.data.resuming.checkpoints import Checkpoints
from monai_gpu.data.stats import LoaderStats
from monai_gpu.data.workers.processes import ProcessWorkers
from monai_gpu.data.workers.threads import Workers


class Session:
    """The statistics, device cache, checkpoints and idle workers. It is neither pickled nor copied with the loader."""

    def __init__(self) -> None:
        self.stats = LoaderStats()
        self.streams = SideStreams()
        self.reported: set[str] = set()
        self.tried: dict[int, tuple[Any, str | None]] = {}
        self.checkpoints = Checkpoints()
        self.cache: DeviceCache | None = None
        self.pipelines: weakref.WeakSet[Pipeline] = weakref.WeakSet()
        self._idle: list[tuple[ProcessWorkers, Snapshot]] = []
        weakref.finalize(self, _dismiss, self._idle)

    def open_cache(self, budget: int, dataset: Any, maker: BatchMaker) -> CacheEpoch | None:
        """Put the device cache in ``maker``'s way: the last epoch's, unless what it was made from has changed."""
        fresh = DeviceCache(budget, dataset, maker.tails) if budget else None
        if not (self.cache and fresh and self.cache.matches(fresh)):
            if self.cache or fresh:
                _dismiss(self._idle)  # their readers may be of the other kind
            self.cache = fresh
        if self.cache is None:
            return None
        epoch = CacheEpoch(self.cache, dataset, maker.tails, maker.stats)
        maker.through = epoch.make_batch
        return epoch

    def keep(self, workers: Workers, snapshot: Snapshot | None) -> bool:
        if snapshot is None or self._idle or not isinstance(workers, ProcessWorkers):
            return False
        self._idle.append((workers, snapshot))
        return True

    def take(self, snapshot: Snapshot | None, count: int) -> Workers | None:
        """The idle workers, unless they are dead or hold a dataset that has changed since."""
        if self._idle and snapshot is not None:
            workers, known = self._idle[0]
            if workers.size == count and workers.alive() and known.matches(snapshot):
                return self._idle.pop(0)[0]
        _dismiss(self._idle)
        return None

    def close(self) -> None:
        for pipeline in list(self.pipelines):
            pipeline.stop()
        _dismiss(self._idle)
        if self.cache is not None:
            self.cache.clear()
            self.cache = None


def _dismiss(idle: list[tuple[ProcessWorkers, Snapshot]]) -> None:
    while idle:
        idle.pop()[0].close(grace=5)
