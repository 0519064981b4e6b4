"""The user's ``collate_fn``, adapted to where it runs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from monai.data import MetaTensor, list_data_collate, pad_list_data_collate
from monai.data.utils import no_collation
from torch import Tensor
from torch.utils.data import default_collate, default_convert

from monai_gpu.core.rows import Each
from monai_gpu.data.workers.transport import SMALL, Stack, is_dense
from monai_gpu.integrations import private
from monai_gpu.tracing.metadata import Metadata
from monai_gpu.tracing.wrapping import wrap_batch
from monai_gpu.utils.arrays import plain_torch

Collate = Callable[[list[Any]], Any]
_KNOWN = (list_data_collate, pad_list_data_collate, no_collation, default_collate, default_convert)


@dataclass
class Unbatched:
    """Applies ``collate_fn`` as ``batch_size=None`` asks: to the item, not to a list of items."""

    collate_fn: Collate

    def __call__(self, samples: list[Any]) -> Any:
        (item,) = samples
        nothing_to_collate = self.collate_fn is list_data_collate and not isinstance(item, list)
        return default_convert(item) if nothing_to_collate else self.collate_fn(item)


def is_users(collate: Collate) -> bool:
    function = collate.collate_fn if isinstance(collate, Unbatched) else collate
    return not any((function.func if type(function) is partial else function) is one for one in _KNOWN)


def collate_quickly(items: list[Any], to_send: bool) -> Any:
    """``list_data_collate``, which spends most of its time on metadata. A process's batch is only there `to_send`."""
    if isinstance(items[0], Mapping) and type(items[0]) is not dict:  # of which only MONAI's makes a plain dictionary
        return list_data_collate(items)
    try:
        return _collated([one for item in items for one in item] if isinstance(items[0], list) else items, to_send)
    except Exception:
        return list_data_collate(items)  # for its error


def _collated(values: Sequence[Any], to_send: bool) -> Any:
    kind = type(values[0]) if len(set(map(type, values))) == 1 else None
    if kind is dict:
        return {key: _collated([value[key] for value in values], to_send) for key in values[0]}
    if kind is tuple:
        return [_collated(column, to_send) for column in zip(*values, strict=True)]
    if kind is Tensor:
        return (to_send and Stack.of(values)) or torch.stack(list(values))
    if kind in (int, float, str):
        return default_collate(values)  # type: ignore[arg-type]
    if kind is not MetaTensor or any(value.is_batch or value.pending_operations for value in values):
        return list_data_collate([{None: value} for value in values])[None]
    with plain_torch():
        stack = Stack.of(values) if to_send else None
        voxels = values[0][None] if stack else torch.stack(list(values))  # the metadata needs only its rank
    batch = wrap_batch(voxels, [Metadata.of(Each(map(vars, values)), MetaTensor)], [])
    return replace(stack, state=vars(batch)) if stack else batch


def stack_small_tensors_privately() -> None:
    """In a worker process, torch would make a shared-memory file for each field of an image's header."""
    stock = private.collate_functions[Tensor]

    def stack(tensors: list[Tensor], **kwargs: Any) -> Any:
        small = is_dense(tensors[0]) and tensors[0].nbytes * len(tensors) <= SMALL
        return torch.stack(tensors) if small else stock(tensors, **kwargs)

    private.collate_functions[Tensor] = stack
