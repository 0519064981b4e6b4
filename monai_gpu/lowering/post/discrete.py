"""Argmax, one-hot, thresholds and rounding."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import monai.transforms as mt
import torch
from monai.networks import one_hot

from monai_gpu.core.ops import Apply, Code, Pointwise
from monai_gpu.core.rows import Each, Shape, distinct, each, shared
from monai_gpu.core.tensors import split_shape
from monai_gpu.lowering.post.activations import axis_of, scores
from monai_gpu.lowering.post.argmax import argmax
from monai_gpu.lowering.utility.items import own_argument
from monai_gpu.tracing.arguments import dtype_or_none
from monai_gpu.tracing.call import Call
from monai_gpu.tracing.reading import Uneven
from monai_gpu.tracing.registry import Decline, lowers
from monai_gpu.tracing.volumes import Volumes
from monai_gpu.utils.errors import add_context


class _Request(NamedTuple):
    """What one key is asked for. The shapes are those after the argmax and after the one-hot, or None without."""

    axis: int
    reduced: Any
    expanded: Any
    threshold: Any
    rounds: bool


def _with_length(shape: Shape, axis: int, *length: int) -> Shape:
    return (*shape[:axis], *length, *shape[axis + 1 :])


def _request(t: Any, volumes: Volumes, dim: Any, keepdim: bool) -> _Request:
    reduces, count, threshold, rounding = (
        own_argument(t, name, volumes.slot) for name in ("argmax", "to_onehot", "threshold", "rounding")
    )
    if rounding is not None and (rounding != "torchrounding" or threshold is not None or volumes.dtype is torch.bool):
        raise Decline(f"rounding={rounding!r} is not fused here")
    if not (threshold is None or isinstance(threshold, int | float) or getattr(threshold, "shape", None) == ()):
        raise Decline("its threshold is no number")
    axis = axis_of(dim, volumes) if reduces or (count is not None and (volumes.ndim or dim)) else 0
    shape = reduced = expanded = None
    if reduces:
        shape = reduced = shared(each(_with_length, volumes.shape, axis, *[1][:keepdim]))
    if count is not None:
        shape = volumes.shape if shape is None else shape
        if type(count) is not int or count < 1 or (reduces and not keepdim and dim):
            raise Decline(f"to_onehot={count} is not fused here")
        if any(one[axis : axis + 1] not in ((), (1,)) for one in distinct(shape)):
            raise Decline("to_onehot needs a label of one channel")
        expanded = shared(each(_with_length, shape, axis, count))
    for one in reduced, expanded:
        if type(one) is Each and type(shared(each(lambda shape: split_shape(shape)[0], one))) is Each:
            raise Uneven(one)  # a spatial axis becomes the channels
    return _Request(axis, reduced, expanded, threshold, rounding is not None)


@lowers(mt.AsDiscrete, mt.AsDiscreted)
def as_discrete(t: Any, call: Call) -> None:
    kwargs = getattr(t, "converter", t).kwargs
    dim, keepdim, dtype = kwargs.get("dim", 0), bool(kwargs.get("keepdim", True)), kwargs.get("dtype", torch.float32)
    for volumes, how in [(volumes, _request(t, volumes, dim, keepdim)) for volumes in scores(call)]:
        result = dtype_or_none(dtype) or volumes.dtype
        if how.reduced is not None:
            _reduce(volumes, how.axis, keepdim, how.reduced, call.context.backend)
        if how.expanded is not None:
            count = own_argument(t, "to_onehot", volumes.slot)
            function = partial(_one_hot, count=count, dim=how.axis, key=volumes.key)
            volumes.apply(Apply(function, how.expanded, torch.uint8))
        if (threshold := how.threshold) is not None:
            if volumes.dtype in (torch.float16, torch.bfloat16):  # torch rounds the threshold to the image's dtype
                threshold = torch.as_tensor(threshold, dtype=volumes.dtype, device="cpu")
            volumes.compute(Pointwise(Code.THRESHOLD, float(threshold)))
        if how.rounds and volumes.dtype.is_floating_point:
            volumes.compute(Pointwise(Code.ROUND))
        volumes.cast(result)


def _reduce(volumes: Volumes, axis: int, keepdim: bool, shape: Any, backend: str | None) -> None:
    if axis or not 2 < volumes.ndim < 5:
        volumes.apply(Apply(partial(torch.argmax, dim=axis, keepdim=keepdim), shape, torch.int64))
        return
    argmax(volumes, backend)
    if not keepdim:
        volumes.apply(Apply(partial(torch.squeeze, dim=0), shape, volumes.dtype, free=True))


def _one_hot(label: torch.Tensor, count: int, dim: int, key: Any) -> torch.Tensor:
    try:
        return one_hot(label, count, torch.uint8, dim)
    except RuntimeError as error:
        add_context(error, f"AsDiscrete(to_onehot={count}) needs the labels of key {key!r} to be 0 to {count - 1}.")
        raise
