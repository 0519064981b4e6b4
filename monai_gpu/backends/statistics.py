"""From the moments that kernels gather to the statistics that pointwise ops read.

The spread of several parts is that within them plus that between their means (Chan's formula). Unlike a difference of
squared sums, this loses no digits to a large mean.
"""

from __future__ import annotations

import torch


def summarise(moments: torch.Tensor, channel_wise: bool) -> torch.Tensor:
    """Turn (probe, channel, part, moment) into (probe, channel or 1, `Statistic`), on the same device."""
    if not channel_wise:
        moments = moments.flatten(1, 2).unsqueeze(1)
    count, total, within = moments[..., :3].sum(2).unbind(-1)
    poison = within.clamp(max=0)  # NaN if any voxel is, else 0
    low, high = moments[..., 3].amin(2) + poison, moments[..., 4].amax(2) + poison
    flat = low >= high  # also without voxels
    size = count.clamp(min=1)
    mean = total / size
    counts, totals = moments[..., 0], moments[..., 1]
    between = ((totals - counts * mean.unsqueeze(2)).square() / counts.clamp(min=1)).sum(2)
    spread = (within + between).masked_fill_(flat, 0)
    span, std = high - low, (spread / size).sqrt_()
    columns = (
        *(low, high, span, mean, std, (spread / (count - 1)).sqrt_()),
        *(span.masked_fill(flat, 1), std.masked_fill(std == 0, 1), torch.where(flat, low, poison + 1)),
    )
    return torch.stack(columns, -1)
