"""The parts of the benchmark, by name."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from monai_gpu.bench import (
    artefacts,
    copies,
    epochs,
    fusing,
    host,
    huge,
    jobs,
    kernels,
    mixing,
    nnunet,
    placement,
    race,
    ranks,
    resident,
    scaling,
    scans,
    startup,
    training,
    transport,
    workloads,
)
from monai_gpu.bench.peers import is_usable
from monai_gpu.bench.tables import Settings, Table
from monai_gpu.bench.timing import using_threads


def _options(settings: Settings, rounds: str = "rounds", **when_small: Any) -> dict[str, Any]:
    """What replaces a function's own defaults. `rounds` is its name for that option."""
    return ({rounds: settings.rounds} if settings.rounds else {}) | (when_small if settings.small else {})


def _at_each_thread_count(title: str, settings: Settings, measure: Callable[[], dict[str, float]]) -> Table:
    rows: dict[str, dict[str, Any]] = {}
    for threads in settings.threads:
        with using_threads(threads):
            for name, value in measure().items():
                rows.setdefault(name, {"figure": name})[f"value@{threads}"] = value
    return Table(title, list(rows.values()))


def _mixing(settings: Settings) -> Table:
    rivals = [mixing.against_monai, *([mixing.against_torchvision] if is_usable("torchvision") else [])]
    figures = [rival(settings.device, **_options(settings)) for rival in rivals]
    names = ["volumes", "pictures"]
    merged = {f"{kind}: {name}": one[name] for kind, one in zip(names, figures, strict=False) for name in one}
    return Table.of(f"per collated batch of volumes {mixing.VOLUMES} and of pictures {mixing.PICTURES}", merged)


def _artefacts(settings: Settings) -> Table:
    table, options = Table("deformations and MRI artefacts on the CPU, one step at a time"), _options(settings, size=24)
    for name in artefacts.STEPS:
        for threads in settings.threads:
            with using_threads(threads):
                table.rows.append({"step": name, "threads": threads, **artefacts.artefact(name, **options)})
    return table


def _nnunet(settings: Settings) -> Table:
    title = "nnU-Net's augmentation on the CPU; the peer is batchgeneratorsv2, and times are means per batch"
    return _at_each_thread_count(title, settings, partial(nnunet.nnunet, **_options(settings, "batches", size=32)))


def _device_cache(settings: Settings) -> Table:
    figures = resident.device_cache(settings.device, **_options(settings, scans=2))
    return Table.of("later epochs of the BTCV chain from .nii.gz files, against MONAI's CacheDataset", figures)


def _continuous(settings: Settings) -> Table:
    figures = resident.continuous(settings.device, **_options(settings, "epochs", steps=10))
    return Table.of("ContinuousDataLoader on a source that is 20 times slower than the training step", figures)


def _transport(settings: Settings) -> Table:
    title = f"per batch of crops from {transport.WORKERS} workers, for MONAI's ThreadDataLoader and ours, on the CPU"
    return Table.of(title, transport.transport(**_options(settings, batches=6)))


def _overlap(settings: Settings) -> Table:
    options = _options(settings, batches=6)
    rows = [{"read_latency_ms": ms, **transport.overlap(latency=ms / 1e3, **options)} for ms in (0, 20)]
    return Table("the share of the loading that hides behind a training step that takes as long, on the CPU", rows)


SECTIONS: dict[str, Callable[[Settings], Table]] = {
    **{name: partial(race.race, name) for name in workloads.NAMES},
    "jobs": jobs.jobs,
    "epochs": epochs.epochs,
    "placement": placement.placement,
    "training": training.training,
    "fusing": fusing.fusing,
    "small": fusing.small_chains,
    "host": host.host_work,
    "launches": host.launches,
    "kernels": kernels.kernels,
    "threads": scaling.threads,
    "scaling": scaling.batch_size,
    "startup": startup.startup,
    "copies": copies.copies,
    "transport": _transport,
    "overlap": _overlap,
    "device_cache": _device_cache,
    "continuous": _continuous,
    "ranks": ranks.ranks,
    "scans": scans.scans,
    "huge": huge.huge,
    "artefacts": _artefacts,
    "nnunet": _nnunet,
    "mixing": _mixing,
}
