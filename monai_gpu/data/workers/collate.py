"""The user's ``collate_fn``, adapted to where it runs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from monai.data import MetaTensor, list_data_collate
from torch import Tensor
from torch.utils.data import default_collate, default_convert

from monai_gpu.core.rows import Each
from monai_gpu.data.datasets.known import is_known_collate
from monai_gpu.data.workers.transport import CAN_SEND_FILES, SMALL, Stack, is_dense
from monai_gpu.integrations import private
from monai_gpu.tracing.metadata import Metadata
from monai_gpu.tracing.wrapping import wrap_batch
from monai_gpu.utils.arrays import plain_torch

Collate = Callable[[list[Any]], Any]


@dataclass
class Unbatched:
    """Applies ``collate_fn`` as ``batch_size=None`` asks: to the item, not to a list of items."""

    collate_fn: Collate

    def __call__(self, samples: list[Any]) -> Any:
        (item,) = samples
        nothing_to_collate = self.collate_fn is list_data_collate and not isinstance(item, list)
        return default_convert(item) if nothing_to_collate else self.collate_fn(item)


def is_users(collate: Collate) -> bool:
    return not is_known_collate(collate.collate_fn if isinstance(collate, Unbatched) else collate)


def quicker(collate: Collate | None) -> Collate | None:
    """What a reader in the main process should collate with."""
    return _collate_quickly if collate is list_data_collate else collate


def _collate_quickly(items: list[Any]) -> Any:
    """``list_data_collate``, which spends most of its time on the metadata of MetaTensors."""
    if isinstance(items[0], Mapping) and type(items[0]) is not dict:  # of which only MONAI's makes a plain dictionary
        return list_data_collate(items)
    try:
        return _collated([one for item in items for one in item] if isinstance(items[0], list) else items)
    except Exception:
        return list_data_collate(items)  # for its error


def _collated(values: Sequence[Any]) -> Any:
    kind = type(values[0]) if len(set(map(type, values))) == 1 else None
    if kind is dict:
        return {key: _collated([value[key] for value in values]) for key in values[0]}
    if kind is tuple:
        return list(map(_collated, zip(*values, strict=True)))
    if kind is Tensor:
        return torch.stack(list(values))
    if kind in (int, float, str):
        return default_collate(values)  # type: ignore[arg-type]
    if kind is not MetaTensor or any(value.is_batch or value.pending_operations for value in values):
        return list_data_collate([{None: value} for value in values])[None]
    with plain_torch():
        voxels = torch.stack(list(values))
    return wrap_batch(voxels, [Metadata.of(Each(map(vars, values)), MetaTensor)], [])


def collating_to_send(collate: Collate | None) -> Collate | None:
    """Prepare a worker process, whose batches go straight to ``transport``, and return what it should collate with."""
    stock = private.collate_functions[Tensor]

    def stack(tensors: list[Tensor], **kwargs: Any) -> Any:
        # In a worker, torch would make a shared-memory file for each field of an image's header.
        small = is_dense(tensors[0]) and tensors[0].nbytes * len(tensors) <= SMALL
        return torch.stack(tensors) if small else stock(tensors, **kwargs)

    private.collate_functions[Tensor] = stack
    return _collate_without_voxels if collate is list_data_collate and CAN_SEND_FILES else collate


def _collate_without_voxels(items: list[Any]) -> Any:
    """``list_data_collate``, but large tensors are only stacked as they are sent, which saves a copy."""
    samples = [sample for item in items for sample in item] if isinstance(items[0], list) else items
    if not samples or not all(isinstance(sample, Mapping) for sample in samples):
        return list_data_collate(items)
    stacks = {key: Stack(parts) for key in samples[0] if (parts := _stackable([s.get(key) for s in samples]))}
    batch = list_data_collate([{k: _stand_in(v) if k in stacks else v for k, v in s.items()} for s in samples])
    for key, stack in stacks.items():
        stack.state = vars(batch[key]) if isinstance(batch[key], MetaTensor) else None
    return batch | stacks


def _stackable(values: list[Any]) -> list[Tensor] | None:
    if {type(value) for value in values} not in ({Tensor}, {MetaTensor}):
        return None
    parts = [value.as_subclass(Tensor) if type(value) is MetaTensor else value for value in values]
    if not all(is_dense(part) and not part.requires_grad for part in parts):
        return None
    alike = len({(part.shape, part.dtype) for part in parts}) == 1
    return parts if alike and parts[0].nbytes * len(parts) > SMALL else None


def _stand_in(tensor: Tensor) -> Tensor:
    voxel = torch.zeros([1] * tensor.ndim, dtype=torch.uint8, device="cpu")
    if isinstance(tensor, MetaTensor):
        voxel = voxel.as_subclass(MetaTensor)
        vars(voxel).update(vars(tensor))
    return voxel
