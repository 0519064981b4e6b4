"""`statistics.summarise` as one call, which costs a tenth of its many small torch ones."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
import torch

from monai_gpu.backends import statistics
from monai_gpu.backends.numba_backend.compiling import piece
from monai_gpu.backends.numba_backend.memory import pointer
from monai_gpu.core.backend import MOMENTS
from monai_gpu.core.ops import Statistic

_COLUMNS = len(Statistic)


@piece
def summariser() -> Callable[..., None]:
    def summary(moments_at: int, results_at: int, lines: int, parts: int) -> None:
        """Write a row of `Statistic`s, in their order, from each `parts` rows of moments."""
        for line in range(lines):
            count = total = within = between = 0.0
            low, high = math.inf, -math.inf
            for part in range(line * parts, (line + 1) * parts):
                row = pointer(moments_at, "float64", "float64") + part * MOMENTS
                count, total, within = count + row[0], total + row[1], within + row[2]
                low, high = min(low, row[3]), max(high, row[4])
            flat, size = low >= high, max(count, 1.0)
            mean = total / size
            for part in range(line * parts, (line + 1) * parts):
                row = pointer(moments_at, "float64", "float64") + part * MOMENTS
                between += (row[1] - row[0] * mean) ** 2 / max(row[0], 1.0)
            spread = 0.0 if flat else within + between
            std, span = math.sqrt(spread / size), high - low
            plain = (low, high, span, mean, std, math.sqrt(spread / (count - 1)))
            guarded = (1.0 if flat else span, 1.0 if std == 0 else std, low if flat else 1.0)
            result = pointer(results_at, "float64", "float64") + line * _COLUMNS
            for column, value in enumerate(plain + guarded):
                result[column] = math.nan if math.isnan(within) else value

    return summary


def summarise(moments: torch.Tensor, channel_wise: bool) -> torch.Tensor:
    if moments.requires_grad:
        return statistics.summarise(moments, channel_wise)
    moments = moments.contiguous()
    probes, channels, parts, _ = moments.shape
    rows = channels if channel_wise else 1
    results = torch.from_numpy(np.empty((probes, rows, _COLUMNS)))
    summariser().ctypes(moments.data_ptr(), results.data_ptr(), probes * rows, parts * channels // rows)
    return results
