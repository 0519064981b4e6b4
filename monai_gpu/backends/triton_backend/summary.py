"""`torch_backend.summarise` as one launch."""

import math

import torch
import triton
import triton.language as tl

from monai_gpu.backends import fallback, torch_backend
from monai_gpu.backends.triton_backend import launch
from monai_gpu.core import backend
from monai_gpu.core.ops import Statistic

_PARTS = 128  # summed at a time


@triton.jit(do_not_specialize=["parts"])
def summary(
    moments: tl.tensor, results: tl.tensor, parts: tl.tensor, COLUMNS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """Write a row of `Statistic`s, in their order, from each `parts` rows of moments."""
    line = tl.program_id(0).to(tl.int64)
    counts, totals = tl.full((BLOCK,), 0, tl.float64), tl.full((BLOCK,), 0, tl.float64)
    spreads = tl.full((BLOCK,), 0, tl.float64)
    lows, highs = tl.full((BLOCK,), math.inf, tl.float64), tl.full((BLOCK,), -math.inf, tl.float64)
    done = line * 0
    while done < parts:
        part = done + tl.arange(0, BLOCK)
        row, live = moments + (line * parts + part) * backend.MOMENTS, part < parts
        counts += tl.load(row, live, 0)
        totals += tl.load(row + 1, live, 0)
        spreads += tl.load(row + 2, live, 0)
        lows = tl.minimum(lows, tl.load(row + 3, live, math.inf))
        highs = tl.maximum(highs, tl.load(row + 4, live, -math.inf))
        done += BLOCK
    count, total, within = tl.sum(counts, 0), tl.sum(totals, 0), tl.sum(spreads, 0)
    low, high = tl.min(lows, 0), tl.max(highs, 0)
    flat, size = low >= high, tl.maximum(count, 1.0)
    mean = total / size
    done = line * 0
    while done < parts:
        part = done + tl.arange(0, BLOCK)
        row, live = moments + (line * parts + part) * backend.MOMENTS, part < parts
        counts = tl.load(row, live, 0)
        excess = tl.load(row + 1, live, 0) - counts * mean
        spreads += excess * excess / tl.maximum(counts, 1.0)
        done += BLOCK
    spread = tl.where(flat, 0.0, tl.sum(spreads, 0))
    std = tl.sqrt(spread / size)
    poison = tl.where(within == within, 0.0, within)
    result = results + line * COLUMNS
    tl.store(result, low + poison)
    tl.store(result + 1, high + poison)
    tl.store(result + 2, high - low + poison)
    tl.store(result + 3, mean + poison)
    tl.store(result + 4, std + poison)
    tl.store(result + 5, tl.sqrt(spread / (count - 1)) + poison)
    tl.store(result + 6, tl.where(flat, 1.0, high - low) + poison)
    tl.store(result + 7, tl.where(std == 0, 1.0, std) + poison)
    tl.store(result + 8, tl.where(flat, low, 1.0) + poison)


def summarise(moments: torch.Tensor, channel_wise: bool) -> torch.Tensor:
    if moments.requires_grad:
        return torch_backend.summarise(moments, channel_wise)
    probes, channels, parts, _ = moments.shape
    rows = channels if channel_wise else 1
    results = moments.new_empty((probes, rows, len(Statistic)))

    def enqueue() -> None:
        with launch.launching_on(moments.device):
            summary[(probes * rows,)](
                moments.contiguous(), results, parts * channels // rows, COLUMNS=len(Statistic), BLOCK=_PARTS
            )

    return results if fallback.attempt("summary", enqueue) else torch_backend.summarise(moments, channel_wise)
