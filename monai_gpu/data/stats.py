"""Where an epoch's time went."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from monai_gpu.utils.memory import format_size

_NEGLIGIBLE = 0.05  # of an epoch
_REPORT = "slow steps after the boundary"
_LEAST_SECONDS = 0.05


@dataclass
class LoaderStats:
    """Seconds spent in the current or last epoch, by the host's clock: nothing waits for the device to measure them.

    Attributes:
        batches: how many the loop has received.
        elapsed: from ``iter(loader)`` to the last batch received.
        waiting: the part of ``elapsed`` that the loop spent inside the loader.
        startup: the part of ``waiting`` up to the first batch, which includes starting workers and compiling.
        workers: reading items and running the steps before the boundary, summed over all workers.
        copy: packing data and queueing its copy to the device.
        device_transforms: planning and queueing the steps after it. On the CPU, that includes running them.
        interpreter: how long the loader's threads held Python's interpreter, which the loop needs to launch its
            kernels. It is their CPU time less our own CPU kernels', so it includes other libraries' native code.
        starts_workers: whether the epoch started worker processes that could have been persistent.
        cache_hits: items that came from the device cache. ``cache_misses`` counts those that were read.
        cache_items: how many items the cache holds now.
        cache_bytes: their size, which counts against the budget.
        location_bytes: the host memory that their foreground locations take.
    """

    batches: int = 0
    elapsed: float = 0.0
    waiting: float = 0.0
    startup: float = 0.0
    workers: float = 0.0
    copy: float = 0.0
    device_transforms: float = 0.0
    cache_hits: int = 0
    cache_misses: int = 0
    cache_items: int = 0
    cache_bytes: int = 0
    location_bytes: int = 0
    interpreter: float = 0.0
    starts_workers: bool = False

    @property
    def waiting_fraction(self) -> float:
        """The share of the epoch that the loop spent waiting for batches. See also `interpreter_fraction`."""
        return self.waiting / self.elapsed if self.elapsed else 0.0

    @property
    def interpreter_fraction(self) -> float:
        """The share of the epoch in which the loop could run no Python. A launch-bound loop loses that much."""
        return min(self.interpreter / self.elapsed, 1.0) if self.elapsed else 0.0

    def __str__(self) -> str:
        if not self.batches:
            return "no batches yet"
        stages = {"workers": self.workers, "copy": self.copy, "device transforms": self.device_transforms}
        per_batch = ", ".join(f"{name} {1e3 * seconds / self.batches:.1f} ms" for name, seconds in stages.items())
        return (
            f"{self.batches} batches in {self.elapsed:.2f} s; the loop waited {self.waiting:.2f} s "
            f"({self.waiting_fraction:.0%}), {self.startup:.2f} s of it for the first batch; the loader held the "
            f"interpreter for {self.interpreter:.2f} s ({self.interpreter_fraction:.0%})\nper batch: {per_batch}"
            f"{self._kept()}\n{self._advice()}"
        )

    def _advice(self) -> str:
        """What limits the job, and what to try."""
        later = self.waiting - self.startup
        if max(self.waiting, self.interpreter) <= _NEGLIGIBLE * self.elapsed:
            return "The training step limits this job, so there is nothing to gain in the loader."
        if self.interpreter > 2 * max(later, self.startup):
            return (
                "The loader's Python limits this job if the GPU waits for the loop's launches: move steps that fall "
                "back (see loader.explain()) to worker processes, or try track_meta=False or CUDA graphs."
            )
        if self.startup > later:
            remedy = "persistent_workers=True or longer epochs" if self.starts_workers else "longer epochs"
            return f"Starting the epoch limits this job: the first one also compiles, and for later ones try {remedy}."
        if self.copy + self.device_transforms < 0.5 * (self.elapsed - self.startup):
            return f"Reading limits this job: {self._to_read_faster()}."
        if self.copy > self.device_transforms:
            return "Copying to the device limits this job: try device_cache, or a narrower dtype before the copy."
        return (
            "The steps after the copy limit this job: move those that fall back (see loader.explain()) before it, or "
            "try lazy=True or track_meta=False."
        )

    def _to_read_faster(self) -> str:
        if self.cache_misses:
            return "try more workers, or a device_cache that holds every item"
        return "try more workers, device_cache or a CacheDataset, or move steps to after the copy"

    def _kept(self) -> str:
        if not self.cache_hits + self.cache_misses:
            return ""
        return (
            f"\ndevice cache: {self.cache_hits} hits, {self.cache_misses} misses; it holds {self.cache_items} items "
            f"in {format_size(self.cache_bytes)}, and {format_size(self.location_bytes)} of locations on the host"
        )


@dataclass
class PoolStats(LoaderStats):
    """`LoaderStats` for the current or last epoch, and what the pool has done up to its latest batch.

    Attributes:
        pool_items: how many samples the pool holds, in ``pool_bytes`` bytes.
        produced: samples that have entered it, in all epochs.
        used: how many of them have been in a batch.
        uses: how many times, all together.
        most_uses: the most for any one sample.
        source_ended: whether the source has run out.
    """

    pool_items: int = 0
    pool_bytes: int = 0
    produced: int = 0
    used: int = 0
    uses: int = 0
    most_uses: int = 0
    source_ended: bool = False

    @property
    def reuse(self) -> float:
        """In how many batches a sample has been, on average. 1 means that the source keeps up."""
        return self.uses / self.used if self.used else 0.0

    def _to_read_faster(self) -> str:
        return "try more workers, or a higher max_uses"

    def _kept(self) -> str:
        return (
            f"\npool: {self.pool_items} samples in {format_size(self.pool_bytes)}, of {self.produced} produced"
            f"{' before the source ended' if self.source_ended else ''}; each was used {self.reuse:.1f} times on "
            f"average, and {self.most_uses} at most"
        )


class SlowSteps:
    """Warns once if steps that fall back after the boundary are what limits a loader with so many `workers`."""

    def __init__(self, workers: int, stats: LoaderStats, reported: set[str]) -> None:
        self._workers, self._stats, self._reported = workers, stats, reported
        self._seconds: Counter[str] = Counter()
        self._batches = 0

    def add(self, seconds: Mapping[str, float]) -> None:
        """Take the time of each such step in one batch."""
        self._batches += 1
        if not seconds or _REPORT in self._reported:
            return
        self._seconds.update(seconds)
        total, stats = self._seconds.total(), self._stats
        reading = stats.workers / max(self._workers, 1)
        dominates = total > max(_LEAST_SECONDS, reading, (stats.copy + stats.device_transforms) / 2)
        if dominates and stats.waiting - stats.startup > stats.elapsed / 5:
            self._reported.add(_REPORT)
            warnings.warn(
                f"{self._seconds.most_common(1)[0][0]} limits this loader. Steps that cannot be fused take "
                f"{1e3 * total / self._batches:.0f} ms a batch after the copy to the device, where one thread runs "
                "them. Move them before CopyToDeviced, where the workers share them, or leave CopyToDeviced out and "
                "pass device=.",
                stacklevel=1,
            )
