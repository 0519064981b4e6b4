"""The host memory that a cached dataset takes on a machine with several ranks."""

from __future__ import annotations

import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import monai.data as md
import monai.transforms as mt
import torch
from torch.utils.data import DistributedSampler

from monai_gpu.bench.comparing import Bench, Table
from monai_gpu.bench.memory import MB, SEES_HOST_MEMORY, free_unused, proportional_mb
from monai_gpu.checks.synthetic import KEYS, ct, write_scan
from monai_gpu.data.dataloader import DataLoader

RANKS, EPOCHS = 2, 3
_IN_MEMORY, _MAPPED = "MONAI, CacheDataset", "monai_gpu, PersistentDataset"


def ranks(bench: Bench) -> Table:
    count, shape, patch = (4, (48, 48, 32), 16) if bench.small else (24, (256, 256, 96), 64)
    table = Table(f"host memory of {RANKS} ranks after {EPOCHS} epochs over {count} scans of {shape}")
    if not SEES_HOST_MEMORY:
        return Table(table.title, notes=["Not measured: only Linux tells the PSS."])
    table.notes.append("ranks_mb is the rise of their PSS. Of the cache's files, the system holds one copy at most.")
    with tempfile.TemporaryDirectory() as folder:
        files, cache = write_scan(folder, "scan.nii.gz", ct(shape)), Path(folder, "cache")
        records = [files | {"case": number} for number in range(count)]
        for way in _IN_MEMORY, _MAPPED:
            own = sum(_run_ranks(way, records, cache, patch))
            shared = sum(file.stat().st_size for file in cache.glob("*.pt")) / MB
            table.rows.append({"contender": way, "ranks_mb": own, "files_mb": shared, "machine_mb": own + shared})
    return table


def _run_ranks(*arguments: Any) -> list[float]:
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(RANKS, context) as pool:
        barrier = manager.Barrier(RANKS)
        return [one.result() for one in [pool.submit(_rank, rank, barrier, *arguments) for rank in range(RANKS)]]


def _rank(rank: int, barrier: Any, way: str, records: list[Any], cache: Path, patch: int) -> float:
    """How far this rank's PSS rises. Ranks measure together, as each shared page is divided among them."""

    def measure() -> float:
        free_unused()
        barrier.wait()
        size = proportional_mb(os.getpid())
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
