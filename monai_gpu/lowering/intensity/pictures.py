"""Pictures that still lack their channel axis. Many chains scale them first, and add that later."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch
from monai.utils import TraceKeys

from monai_gpu.core.ops import Apply
from monai_gpu.core.rows import distinct, each
from monai_gpu.lowering.utility.channel_first import move_axis
from monai_gpu.tracing.call import Call, require_even
from monai_gpu.tracing.registry import Decline
from monai_gpu.tracing.volumes import Volumes

Lowering = Callable[[Any, Call], None]


def takes_pictures(lowering: Lowering) -> Lowering:
    """Have the `lowering` of a step that treats all voxels alike meet such pictures as images of one channel."""

    @wraps(lowering)
    def lowered(t: Any, call: Call) -> None:
        try:
            return lowering(t, call)
        except Decline:
            items = [one for one in call.items() if _is_picture(one[2])]
            if not items or any(getattr(one, "channel_wise", False) for one in (t, *vars(t).values())):
                raise
        for _, _, item in items:
            require_even(item)
        pictures = [call.tensors(*item, call.context.follows) for item in items]
        counts = [len(picture.metadata.records) if picture.metadata else 0 for picture in pictures]
        for picture in pictures:
            move_axis(picture, None, each((1,).__add__, picture.size))
            picture.checked = True
        try:
            return lowering(t, call)
        finally:
            for picture, count in zip(pictures, counts, strict=True):
                _drop_channel(picture, count)

    return lowered


def _is_picture(item: Any) -> bool:
    if type(item) is not Volumes or item.ndim != 2:
        return False
    return all(map(all, distinct(item.size))) and not any(dtype.is_complex for dtype in distinct(item.dtype))


def _drop_channel(picture: Volumes, earlier_records: int) -> None:
    picture.apply(Apply(partial(torch.squeeze, dim=0), picture.size, picture.dtype, free=True))
    picture.checked = False
    for entry in picture.metadata.records[earlier_records:] if picture.metadata else ():
        entry.op[TraceKeys.ORIG_SIZE] = each(lambda size: size[1:], picture.size)
