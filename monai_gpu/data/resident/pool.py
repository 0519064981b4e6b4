"""Samples on the device that one thread adds to and another draws batches from."""

from __future__ import annotations

import threading
from dataclasses import dataclass
from typing import Any

import numpy as np

from monai_gpu.data.resident.item import Resident
from monai_gpu.data.stats import PoolStats


@dataclass
class Pooled:
    """A sample in the pool, with its index in the source and the number of its tail."""

    resident: Resident
    index: Any
    tail: int | None


class Pool:
    """Deals its samples in shuffled rounds, so that all are used about as often, and none twice in a batch.

    No method blocks for longer than its ``timeout``.

    Attributes:
        error: what the source raised. Every draw raises it, until it is reset.
        ended: whether the source has run out.
    """

    def __init__(self, minimum: int, maximum: int, max_uses: int | None) -> None:
        self.minimum, self.maximum, self.max_uses = minimum, maximum, max_uses
        self.error: BaseException | None = None
        self.ended = False
        self._changed = threading.Condition()
        self._samples: list[Pooled] = []  # oldest first
        self._uses = np.zeros(0, np.int64)
        self._due = np.zeros(0, bool)  # not yet dealt in this round
        self._totals = PoolStats()
        self._seconds = np.zeros(2)

    @property
    def produced(self) -> int:
        return self._totals.produced

    def wait_for_room(self, timeout: float) -> bool:
        """Whether a sample can be added without throwing away one that was never used."""
        with self._changed:
            return bool(self._changed.wait_for(lambda: len(self._samples) < self.maximum or self._uses.any(), timeout))

    def make_room(self) -> None:
        """If the pool is full, drop the most-used sample, and of several the oldest."""
        with self._changed:
            if len(self._samples) >= self.maximum:
                self._remove([int(self._uses.argmax())])

    def add(self, sample: Pooled, seconds: float, interpreter: float = 0.0) -> None:
        """Add a sample that took ``seconds`` to produce, and this process's interpreter for some time."""
        with self._changed:
            self.make_room()
            self._samples.append(sample)
            self._uses, self._due = np.append(self._uses, 0), np.append(self._due, True)
            self._totals.produced += 1
            self._totals.pool_bytes += sample.resident.nbytes
            self._seconds += seconds, interpreter
            self._changed.notify_all()

    def end(self, error: BaseException | None = None) -> None:
        """Note that the source has run out, or failed."""
        with self._changed:
            self.error, self.ended = error, error is None
            self._changed.notify_all()

    def draw(self, count: int, rng: np.random.Generator, timeout: float) -> tuple[list[Pooled], list[float]] | None:
        """``count`` samples and the two times of `add` since the last draw, or None if there are too few yet."""
        with self._changed:
            self._changed.wait_for(lambda: self._has(count) or self.ended or self.error, timeout)
            if self.error is not None:
                raise self.error
            if not self._has(count):
                if self.ended:
                    raise RuntimeError(self._shortage(count))
                return None
            picks = self._deal(count, rng)
            samples = [self._samples[pick] for pick in picks]
            self._uses[picks] += 1
            uses = self._uses[picks]
            self._totals.uses += count
            self._totals.used += int((uses == 1).sum())
            self._totals.most_uses = max(self._totals.most_uses, int(uses.max()))
            if self.max_uses is not None:
                self._remove(picks[uses >= self.max_uses].tolist())
            seconds, self._seconds = self._seconds.tolist(), np.zeros(2)
            self._changed.notify_all()
            return samples, seconds

    def report(self, stats: PoolStats) -> None:
        with self._changed:
            for name in ("pool_bytes", "produced", "used", "uses", "most_uses"):
                setattr(stats, name, getattr(self._totals, name))
            stats.pool_items, stats.source_ended = len(self._samples), self.ended

    def close(self) -> None:
        with self._changed:
            self._remove(list(range(len(self._samples))))

    def _has(self, count: int) -> bool:
        return self.produced >= self.minimum and len(self._samples) >= count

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
        if places:
            for place in sorted(places, reverse=True):
                self._totals.pool_bytes -= self._samples.pop(place).resident.nbytes
            self._uses, self._due = np.delete(self._uses, places), np.delete(self._due, places)

    def _shortage(self, count: int) -> str:
        if self.produced < self.minimum:
            return (
                f"The source ended after {self.produced} samples, but min_data_size is {self.minimum}. Lower "
                "min_data_size, or use a longer source."
            )
        return (
            f"The source ended after {self.produced} samples, and with max_uses={self.max_uses} only "
            f"{len(self._samples)} of them may be used again: too few for a batch of {count}. Raise max_uses, train "
            "for fewer steps, or use a longer source."
        )
