"""The host memory that a cached dataset takes on a machine with several ranks."""

from __future__ import annotations

import ctypes
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import monai.data as md
import monai.transforms as mt
import torch
from torch.utils.data import DistributedSampler

from monai_gpu.bench.peak import MB, proportional_bytes
from monai_gpu.bench.scans import write_scan
from monai_gpu.bench.tables import Settings, Table
from monai_gpu.bench.workloads import KEYS
from monai_gpu.data.dataloader import DataLoader

RANKS, EPOCHS = 2, 3
_IN_MEMORY, _MAPPED = "MONAI, CacheDataset", "monai_gpu, PersistentDataset"


def ranks(settings: Settings) -> Table:
    count, shape, patch = (4, (48, 48, 32), 16) if settings.small else (24, (256, 256, 96), 64)
    table = Table(f"host memory of {RANKS} ranks after {EPOCHS} epochs over {count} scans of {shape}")
    table.notes = [
        "ranks_mb is the rise of the processes' PSS, summed. files_mb is the size of the cache's files, of which the",
        "system keeps at most one copy in memory for all ranks.",
    ]
    if proportional_bytes(os.getpid()) is None:
        return Table(table.title, notes=["Only Linux tells the PSS."])
    with tempfile.TemporaryDirectory() as folder:
        files, cache = write_scan(Path(folder), shape), Path(folder, "cache")
        records = [files | {"case": number} for number in range(count)]
        for way in _IN_MEMORY, _MAPPED:
            own = sum(_run_ranks(way, records, cache, patch)) / MB
            shared = sum(file.stat().st_size for file in cache.glob("*.pt")) / MB
            table.rows.append({"way": way, "ranks_mb": own, "files_mb": shared, "machine_mb": own + shared})
    return table


def _run_ranks(*arguments: Any) -> list[int]:
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(RANKS, context) as pool:
        barrier = manager.Barrier(RANKS)
        return [one.result() for one in [pool.submit(_rank, rank, barrier, *arguments) for rank in range(RANKS)]]


def _rank(rank: int, barrier: Any, way: str, records: list[Any], cache: Path, patch: int) -> int:
    """How far this rank's PSS rises. Ranks measure together, as each shared page is divided among them."""

    def measure() -> int:
        with suppress(AttributeError):
            ctypes.CDLL(None).malloc_trim(0)
        barrier.wait()
        size = proportional_bytes(os.getpid()) or 0
        barrier.wait()
        return size

    try:
        torch.set_num_threads(1)
        before = measure()
        steps = [mt.LoadImaged(KEYS, ensure_channel_first=True), mt.RandSpatialCropd(KEYS, patch)]
        sampler: Any = DistributedSampler(records, RANKS, rank)  # type: ignore[arg-type]
        if way == _IN_MEMORY:
            loader: Any = md.DataLoader(md.CacheDataset(records, steps, progress=False), batch_size=2, sampler=sampler)
        else:
            loader = DataLoader(
                md.PersistentDataset(records, steps, cache), batch_size=2, sampler=sampler, device="cpu"
            )
        for epoch in range(EPOCHS):
            sampler.set_epoch(epoch)
            for _ in loader:
                pass
        return measure() - before
    except BaseException:
        barrier.abort()  # or the other rank would wait for ever
        raise
