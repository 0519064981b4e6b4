"""The parts of the benchmark, by name."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from monai_gpu.cli.bench import copies, epochs, host, huge, race, scaling, startup, transport, workloads
from monai_gpu.cli.bench.tables import Settings, Table


def _given(settings: Settings) -> dict[str, int]:
    return {"rounds": settings.rounds} if settings.rounds else {}


def _transport(settings: Settings) -> Table:
    sizes = {"batches": 6} if settings.small else {}
    title = f"per batch of crops from {transport.WORKERS} workers, for MONAI's ThreadDataLoader and ours, on the CPU"
    return Table.of(title, transport.transport(**sizes, **_given(settings)))


def _overlap(settings: Settings) -> Table:
    options = _given(settings) | ({"batches": 6} if settings.small else {})
    rows = [{"read_latency_ms": ms, **transport.overlap(latency=ms / 1e3, **options)} for ms in (0, 20)]
    return Table("the share of the loading that hides behind a training step that takes as long, on the CPU", rows)


SECTIONS: dict[str, Callable[[Settings], Table]] = {
    **{name: partial(race.race, name) for name in workloads.NAMES},
    "epochs": epochs.epochs,
    "host": host.host_work,
    "launches": host.launches,
    "threads": scaling.threads,
    "scaling": scaling.batch_size,
    "startup": startup.startup,
    "copies": copies.copies,
    "transport": _transport,
    "overlap": _overlap,
    "huge": huge.huge,
}
