"""Runs a user's function on the stacked rows of a group."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any

import torch

from monai_gpu.core.rows import Each
from monai_gpu.core.tensors import Tensors
from monai_gpu.extend.images import tensors_of
from monai_gpu.tracing.call import Call
from monai_gpu.tracing.reading import Uneven
from monai_gpu.tracing.volumes import Volumes
from monai_gpu.utils.arrays import plain_torch
from monai_gpu.utils.default_device import users_default_device
from monai_gpu.utils.errors import name_step


def call_with_batch(function: Callable[..., Any], transform: Any, call: Call) -> None:
    columns = tensors_of(call, _named_keys(transform, call))
    for volumes in columns.values():
        if type(volumes.size) is Each:
            raise Uneven(volumes.size)
    call.context.end_runs(call.group.volumes())
    given = {key: _stacked(volumes, call) for key, volumes in columns.items()}
    own = {tensor.untyped_storage().data_ptr() for tensor in given.values()}
    with users_default_device():
        batch = given[None] if call.keys is None else given.copy()
        result = call.on_batch(name_step(transform), partial(function, transform), batch)
    if call.keys is not None and not isinstance(result, Mapping):
        raise TypeError(
            f"The function of extend.on_batch must return a dictionary of tensors, not {_describe(result)}."
        )
    for key, tensor in (given | ({None: result} if call.keys is None else dict(result))).items():
        like = columns.get(key) or next(iter(columns.values()))
        volumes = Volumes(Tensors.of_batch(_rows(key, tensor, call.count, own)))
        volumes.metadata, volumes.resized_by = like.metadata and like.metadata.copy(), like.resized_by
        if volumes.shape != like.shape:
            volumes.resized_by = transform
        volumes.to(like.device)
        call.put(key, call.volumes(like.slot, key, volumes))


def _named_keys(transform: Any, call: Call) -> list[Hashable]:
    """The samples' keys that attributes such as `source_key` name."""
    named = [value for name, value in vars(transform).items() if name.endswith("_key") and isinstance(value, Hashable)]
    return [] if call.keys is None else [key for key in named if key in call.group.data]


def _stacked(volumes: Volumes, call: Call) -> torch.Tensor:
    if call.context.watch:
        call.context.watch(volumes, f"{name_step(call.transform)} takes the whole batch")
    ((_, tensors),) = call.context.compute(volumes)
    return tensors.stacked()


def _rows(key: Hashable, tensor: Any, count: int, own: set[int]) -> torch.Tensor:
    """A result as a plain tensor. Unless it lies in the memory that was handed over, the function may reuse it."""
    with plain_torch():
        if not isinstance(tensor, torch.Tensor) or tensor.shape[:1] != (count,):
            raise ValueError(
                f"The function of extend.on_batch got {count} samples, and must return a tensor with a row for each, "
                f"but gave {_describe(tensor)}{'' if key is None else f' for {key!r}'}."
            )
        tensor = tensor.as_subclass(torch.Tensor)
    return tensor if tensor.untyped_storage().data_ptr() in own else tensor.clone()


def _describe(value: Any) -> str:
    return f"one of shape {tuple(value.shape)}" if isinstance(value, torch.Tensor) else f"a {type(value).__name__}"
