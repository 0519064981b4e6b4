"""Where an epoch's time went."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass
class LoaderStats:
    """Seconds spent in the current or last epoch, by the host's clock: nothing waits for the device to measure them.

    Attributes:
        batches: how many the loop has received.
        elapsed: from ``iter(loader)`` to the last batch received.
        waiting: the part of ``elapsed`` that the loop spent inside the loader.
        startup: the part of ``waiting`` up to the first batch, which includes starting workers and compiling.
        workers: reading items and running the head, summed over all workers.
        copy: packing data and queueing its copy to the device.
        device_transforms: planning and queueing the tail. On the CPU, that includes running it.
    """

    batches: int = 0
    elapsed: float = 0.0
    waiting: float = 0.0
    startup: float = 0.0
    workers: float = 0.0
    copy: float = 0.0
    device_transforms: float = 0.0

    @property
    def waiting_fraction(self) -> float:
        """The share of the epoch that a faster loader could save."""
        return self.waiting / self.elapsed if self.elapsed else 0.0

    def __str__(self) -> str:
        if not self.batches:
            return "no batches yet"
        stages = {"workers": self.workers, "copy": self.copy, "device transforms": self.device_transforms}
        per_batch = ", ".join(f"{name} {1e3 * seconds / self.batches:.1f} ms" for name, seconds in stages.items())
        return (
            f"{self.batches} batches in {self.elapsed:.2f} s; the loop waited {self.waiting:.2f} s "
            f"({self.waiting_fraction:.0%}), {self.startup:.2f} s of it for the first batch\nper batch: {per_batch}"
        )
