"""HoVer-Net's targets: where each pixel lies in its instance, from -1 to 1 along each axis."""

from __future__ import annotations

import copy
from functools import partial
from typing import Any

import monai.transforms as mt
import torch

from monai_gpu.core.ops import Apply
from monai_gpu.core.rows import each
from monai_gpu.lowering.utility.items import array_items
from monai_gpu.tracing.arguments import check_dtype, working_dtype
from monai_gpu.tracing.call import Call
from monai_gpu.tracing.registry import Decline, foresees, lowers


@lowers(mt.ComputeHoVerMaps, mt.ComputeHoVerMapsd)
@foresees(check_dtype)
def hover_maps(t: Any, call: Call) -> None:
    dtype, items = working_dtype(getattr(t, "transform", t).dtype, torch.float64), array_items(call)
    for _, _, mask in items:
        is_whole = mask.dtype in (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
        if not is_whole or mask.channels != (1,) or mask.rank != 2:
            raise Decline("its mask is not one channel of whole numbers in 2D")
    for slot, key, mask in items:
        name, maps = key if call.keys is None else f"{t.new_key_prefix or ''}{key}", copy.deepcopy(mask)
        maps.metadata = None
        call.tensors(slot, name, maps, call.context.follows)
        maps.apply(Apply(partial(_maps, dtype), each((2,).__add__, maps.size), dtype))
        call.put(name, maps)


def _maps(dtype: torch.dtype, mask: torch.Tensor) -> torch.Tensor:
    """All instances at once. They are numbered by a sort, as counting them would wait for the device."""
    flat, width = mask.flatten(), mask.shape[-1]
    pixels = (flat > 0).nonzero()[:, 0] if mask.is_cpu else torch.arange(len(flat), device=mask.device)
    labels, places = flat[pixels], torch.stack([pixels % width, pixels // width])
    instances = torch.searchsorted(labels.sort().values, labels).expand(2, -1)

    def of_instance(values: torch.Tensor, how: str) -> torch.Tensor:
        return (
            torch.zeros_like(values).scatter_reduce_(1, instances, values, how, include_self=False).gather(1, instances)
        )

    offsets = places * of_instance(torch.ones_like(places), "sum") - of_instance(places, "sum")  # times the area
    reach = torch.where(offsets < 0, -of_instance(offsets, "amin"), of_instance(offsets, "amax")).clamp_(min=1)
    values = torch.where(labels > 0, offsets.to(dtype) / reach, labels.to(dtype))
    return flat.to(dtype).repeat(2, 1).index_copy_(1, pixels, values).view(2, *mask.shape[1:])
