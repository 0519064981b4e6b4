"""Store whole numbers in as few bytes as hold them."""

from __future__ import annotations

import torch
from torch import Tensor

_NARROW = (torch.uint8, torch.int8, torch.int16, torch.uint16, torch.int32)
_BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
_WIDE = (torch.int16, torch.int32, torch.int64, torch.float16, torch.bfloat16, torch.float32, torch.float64)
_CHUNK = 1 << 18  # voxels: they stay in the cache, and an image with fractions is given up at the first that has one


def narrowed(tensor: Tensor) -> Tensor:
    """``tensor`` in the smallest integer dtype that converts back to the very same bits, or else as it is.

    A fraction, NaN, an infinity or -0.0 anywhere rules that out.
    """
    if tensor.dtype not in _WIDE or not tensor.is_cpu or tensor.numel() == 0 or tensor.requires_grad:
        return tensor
    order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    ordered = tensor.permute(order)
    flat = ordered.reshape(-1)
    low, high = (bound.item() for bound in torch.aminmax(flat))
    smaller = (dtype for dtype in _NARROW if dtype.itemsize < tensor.dtype.itemsize)
    dtype = next((one for one in smaller if torch.iinfo(one).min <= low and high <= torch.iinfo(one).max), None)
    if dtype is None:
        return tensor
    result, bits = torch.empty(len(flat), dtype=dtype, device="cpu"), _BITS[tensor.dtype.itemsize]
    for wide, narrow in zip(flat.split(_CHUNK), result.split(_CHUNK), strict=True):
        if not torch.equal(narrow.copy_(wide).to(wide.dtype).view(bits), wide.view(bits)):
            return tensor
    return result.view(ordered.shape).permute([order.index(axis) for axis in range(tensor.ndim)])
