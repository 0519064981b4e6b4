"""The class with the highest score at each voxel, a few classes at a time."""

from __future__ import annotations

from typing import Any

import torch

from monai_gpu.core.stages import Contest, Ties

_COMPARABLE = {torch.bool: torch.uint8, torch.uint16: torch.int32, torch.uint32: torch.int64}  # for torch's argmax


def argmax(scores: torch.Tensor, contest: Contest) -> torch.Tensor | None:
    return None


def compete(scores: torch.Tensor, first: int, winners: torch.Tensor, best: torch.Tensor | None, ties: Ties) -> None:
    scores = scores.to(_COMPARABLE.get(scores.dtype, scores.dtype))
    if best is None and not any(ties):
        winners[0] = scores.argmax(0)
        return
    (share, gap), top = ties, scores.amax(0) if len(scores) > 1 else scores[0]
    floor = torch.minimum(top * (1 - share), top * (1 + share)).sub_(gap) if any(ties) else top
    found: Any = first + ((scores >= floor) | scores.isnan()).byte().argmax(0) if len(scores) > 1 else first
    if first and best is not None:
        held = best.to(top.dtype)
        winners.copy_(torch.where((held >= floor) | held.isnan(), winners, found))
        best.copy_(torch.maximum(held, top, out=held))
    else:
        winners[0] = found
        if best is not None:
            best.copy_(top)
