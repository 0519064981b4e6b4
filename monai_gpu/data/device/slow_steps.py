"""Tells when steps that fall back after the boundary are what limits a loader."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Mapping

from monai_gpu.data.stats import LoaderStats

_REPORT = "slow steps after the boundary"
_LEAST_SECONDS = 0.05


class SlowSteps:
    """Adds up their time over an epoch that has so many `workers`, and warns once for a loader."""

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
