"""Sigmoid, softmax and other activations."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import monai.transforms as mt
import torch
from torch.nn import functional

from monai_gpu.core.ops import CHANNEL_SOFTMAX, Apply
from monai_gpu.core.rows import distinct, each, listed
from monai_gpu.tracing.arguments import values_of
from monai_gpu.tracing.call import Call, require_even
from monai_gpu.tracing.reading import trace
from monai_gpu.tracing.registry import Decline, NoKeys, declines, lowers
from monai_gpu.tracing.volumes import Volumes

_ELEMENTWISE = (
    *(torch.sigmoid, torch.tanh, torch.relu, torch.exp, torch.abs),
    *(functional.sigmoid, functional.tanh, functional.relu, functional.softplus),
)


def scores(call: Call) -> list[Volumes]:
    """The transform's items as real tensors of any shape: images, the scores of classes, or numbers."""
    found = []
    for slot, key, item in call.items():
        if type(item) is not Volumes:
            if not all(type(one) in (int, float, bool) for one in item):
                raise Decline("an item is no array or number")
            call.put(key, item := trace(each(partial(torch.tensor, device="cpu"), item)))
        require_even(item)
        if item.dtype.is_complex or any(0 in shape for shape in listed(item.shape, 1)):
            raise Decline("an item is complex or empty")
        found.append(call.tensors(slot, key, item, call.context.follows))
    if not found:
        raise NoKeys("the sample has none of its keys")
    return found


def axis_of(dim: Any, volumes: Volumes) -> int:
    if type(dim) is not int or not -volumes.ndim <= dim < volumes.ndim:
        raise Decline(f"dim={dim} is no axis of {next(iter(distinct(volumes.shape)))}")
    return dim % volumes.ndim


def _functions(t: Any, volumes: Volumes) -> list[Callable[..., torch.Tensor]]:
    converter = getattr(t, "converter", t)
    sigmoid, softmax, other = converter.sigmoid, converter.softmax, converter.other
    if t is not converter:
        if t.sigmoid[volumes.slot] and t.softmax[volumes.slot]:
            raise Decline("it is asked for both sigmoid and softmax")
        sigmoid, softmax = sigmoid or t.sigmoid[volumes.slot], softmax or t.softmax[volumes.slot]
        other = other if t.other[volumes.slot] is None else t.other[volumes.slot]
    functions: list[Any] = [torch.sigmoid] if sigmoid else []
    if softmax:
        axis = axis_of(converter.kwargs.get("dim", 0), volumes)
        functions.append(partial(torch.softmax, dim=axis) if axis else CHANNEL_SOFTMAX)
    return functions if other is None else [*functions, other]


def _has_unknown_function(t: Any) -> bool:
    return any(one not in _ELEMENTWISE for one in values_of(t, "other"))


@lowers(mt.Activations, mt.Activationsd)
@declines("`other` is a function that may do anything", _has_unknown_function)
def activations(t: Any, call: Call) -> None:
    for volumes, functions in [(volumes, _functions(t, volumes)) for volumes in scores(call)]:
        own = volumes.dtype
        volumes.cast(torch.float32)
        for function in functions:
            activates = function is CHANNEL_SOFTMAX or function in _ELEMENTWISE
            volumes.apply(Apply(function, volumes.shape, torch.float32, activates=activates))
        volumes.cast(own)
