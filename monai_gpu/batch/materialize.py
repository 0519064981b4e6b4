"""Turns a sample with waiting ops back into what MONAI works on."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np
import torch

from monai_gpu.tracing.context import Context, can_unwrap, unwrap
from monai_gpu.utils import mapped
from monai_gpu.utils.arrays import HostArray, from_numpy


def materialize(data: Any, context: Context, reason: str = "", keep_metadata: bool = True) -> Any:
    """`data` with all its ops applied. Its arrays and containers are new, so whoever gets it may write to them."""
    if isinstance(data, np.ndarray):
        return mapped.private_copy(data)
    if can_unwrap(data):
        volume = unwrap(data)
        if context.watch:
            context.watch(volume, reason)
        if isinstance(volume.stored, HostArray) and not volume.ops and volume.device.type == "cpu":
            tensor = from_numpy(mapped.private_copy(volume.stored.array))
        else:
            tensor = volume.compute_on(volume.device, context.backend)
        return volume.metadata.wrap(tensor) if volume.metadata and keep_metadata else tensor
    if isinstance(data, dict):
        result = copy.copy(data)
        result.update({key: materialize(item, context, reason, keep_metadata) for key, item in data.items()})
        return result
    if type(data) in (list, tuple) or hasattr(data, "_make"):
        items = [materialize(item, context, reason, keep_metadata) for item in data]
        return getattr(data, "_make", type(data))(items)
    return data.clone() if isinstance(data, torch.Tensor) else data
