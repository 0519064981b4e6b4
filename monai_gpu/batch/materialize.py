"""Turns a sample with waiting ops back into what MONAI works on."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from monai_gpu.tracing.context import Context, can_unwrap, unwrap
from monai_gpu.utils import mapped
from monai_gpu.utils.arrays import HostArray, from_numpy
from monai_gpu.utils.nested import map_leaves


def materialize(data: Any, context: Context, reason: str = "", keep_metadata: bool = True) -> Any:
    """`data` with all its ops applied. Its arrays and containers are new, so whoever gets it may write to them."""
    return map_leaves(lambda leaf: _materialize(leaf, context, reason, keep_metadata), data)


def _materialize(data: Any, context: Context, reason: str, keep_metadata: bool) -> Any:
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
    return data.clone() if isinstance(data, torch.Tensor) else data
