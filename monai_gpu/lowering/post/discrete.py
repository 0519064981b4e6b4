"""Argmax, one-hot, thresholds and rounding."""

from __future__ import annotations

from functools import partial
from typing import Any

import monai.transforms as mt
import torch
from monai.networks import one_hot

from monai_gpu.core.ops import Apply, Code, Pointwise
from monai_gpu.core.rows import each
from monai_gpu.lowering.utility.items import own_argument
from monai_gpu.tracing.arguments import dtype_or_none
from monai_gpu.tracing.call import Call
from monai_gpu.tracing.registry import Decline, lowers
from monai_gpu.utils.errors import add_context


@lowers(mt.AsDiscrete, mt.AsDiscreted)
def as_discrete(t: Any, call: Call) -> None:
    kwargs, cases = getattr(t, "converter", t).kwargs, []
    if kwargs.get("dim", 0) != 0 or not kwargs.get("keepdim", True):
        raise Decline(f"{kwargs} is not fused")
    for image in call.images():
        argmax, count, threshold, rounding = (
            own_argument(t, name, image.slot) for name in ("argmax", "to_onehot", "threshold", "rounding")
        )
        if count is not None and not (isinstance(count, int) and (argmax or image.channels[0] == 1)):
            raise Decline("to_onehot needs a whole number and a label of one channel")
        if rounding is not None and (rounding != "torchrounding" or threshold is not None):
            raise Decline(f"rounding={rounding!r} is not fused here")
        cases.append((image, argmax, count, threshold, rounding))
    for image, argmax, count, threshold, rounding in cases:
        if argmax:
            image.apply(Apply(partial(torch.argmax, dim=0, keepdim=True), each((1,).__add__, image.size), torch.int64))
        if count is not None:
            image.apply(
                Apply(partial(_one_hot, count=count, key=image.key), each((count,).__add__, image.size), torch.uint8)
            )
        if threshold is not None:
            if image.dtype in (torch.float16, torch.bfloat16):  # torch rounds the threshold to the image's dtype
                threshold = torch.tensor(threshold, dtype=image.dtype, device="cpu")
            image.compute(Pointwise(Code.THRESHOLD, float(threshold)))
        if rounding is not None and image.dtype.is_floating_point:
            image.compute(Pointwise(Code.ROUND))
        image.cast(dtype_or_none(kwargs.get("dtype", torch.float32)))


def _one_hot(label: torch.Tensor, count: int, key: Any) -> torch.Tensor:
    try:
        return one_hot(label, count, torch.uint8, dim=0)
    except RuntimeError as error:
        add_context(error, f"AsDiscrete(to_onehot={count}) needs the labels of key {key!r} to be 0 to {count - 1}.")
        raise
