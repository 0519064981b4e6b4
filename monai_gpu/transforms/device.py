"""The boundary of a chain: where data leaves the CPU workers for the device."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from monai.config import KeysCollection
from monai.data import MetaTensor
from monai.transforms import EnsureType, MapTransform, RandomizableTrait, Transform

from monai_gpu.core.rows import Each, each
from monai_gpu.integrations.private import in_worker_process
from monai_gpu.tracing.call import Call, present_keys
from monai_gpu.tracing.reading import Uneven
from monai_gpu.tracing.registry import lowers
from monai_gpu.tracing.volumes import Volumes
from monai_gpu.transforms.checks import per_key, title
from monai_gpu.utils.arrays import from_numpy, is_numeric, plain_torch, torch_dtype
from monai_gpu.utils.devices import DeviceLike, default_device_type, parse_device, resolve_device, supported_dtype
from monai_gpu.utils.errors import add_context
from monai_gpu.utils.objects import map_leaves

_deferred: ContextVar[list[Boundary] | None] = ContextVar("deferred", default=None)


@contextmanager
def defer_copies() -> Iterator[list[Boundary]]:
    """Make boundaries in this thread leave data on the CPU. Each one that is called adds itself to the list."""
    called: list[Boundary] = []
    token = _deferred.set(called)
    try:
        yield called
    finally:
        _deferred.reset(token)


def copy_to_device(obj: Any, device: DeviceLike = None) -> Any:
    """Copy every tensor and numeric array in `obj` to a device.

    Args:
        obj: a tensor, a NumPy array, or dicts, lists and (named) tuples of them. Other values pass through.
        device: where to. None is the current accelerator, else the CPU.

    Returns:
        The same structure. MetaTensors keep their metadata, arrays become tensors, and a tensor that is on the
        device already is not copied.

    Example:
        >>> copy_to_device({"image": np.ones((1, 2)), "name": "ct"}, "cpu")
        {'image': tensor([[1., 1.]], dtype=torch.float64), 'name': 'ct'}
    """
    return _move(obj, _target(device, "copy_to_device"), None)


def _target(device: DeviceLike, caller: str) -> torch.device:
    kind = (parse_device(device) or torch.device(default_device_type())).type
    if kind not in ("cpu", "meta") and in_worker_process():
        raise RuntimeError(
            f'{caller} cannot copy to "{kind}" inside a DataLoader worker process. Load with '
            "monai_gpu.DataLoader, which keeps the workers on the CPU and copies in the main process."
        )
    try:
        return resolve_device(device)
    except RuntimeError as error:
        add_context(error, f"in {caller}")
        raise


def _move(item: Any, device: torch.device, dtype: torch.dtype | None) -> Any:
    def move(leaf: Any) -> Any:
        if not is_numeric(leaf):
            return leaf
        tensor = from_numpy(leaf) if isinstance(leaf, np.ndarray) else leaf
        with plain_torch():
            moved = tensor.to(supported_dtype(tensor.dtype, device)).to(device).to(dtype)
            if moved is tensor or not isinstance(tensor, MetaTensor):
                return moved
            wrapped = moved.as_subclass(type(tensor))
        return wrapped.copy_meta_from(tensor)

    return map_leaves(move, item, subclasses=True)


class Boundary(Transform, RandomizableTrait):
    """What `CopyToDevice` and `CopyToDeviced` share.

    The bare `RandomizableTrait` makes caching datasets stop before the boundary. Being a full `Randomizable` would
    shift the seed of every later step.
    """

    backend = EnsureType.backend
    keeps_arrays = False  # set on a boundary that a loader adds, so that the steps see what they would in MONAI

    def __init__(self, device: DeviceLike = None, dtype: Any = None) -> None:
        try:
            parse_device(device)
        except ValueError as error:
            add_context(error, f"in {title(self)}")
            raise
        dtypes = tuple(None if one is None else torch_dtype(one) for one in per_key(self, "dtype", dtype))
        self.device = device
        self.dtype: Any = dtypes if isinstance(self, MapTransform) else dtypes[0]

    def _destination(self) -> torch.device:
        if (called := _deferred.get()) is None:
            return _target(self.device, title(self))
        called.append(self)
        return torch.device("cpu")


class CopyToDevice(Boundary):
    """Copy an image to a device, and mark where a chain's work leaves the CPU workers.

    Our loaders run the steps before it in workers, and the copy and the steps after it on whole batches in
    the main process. Caching datasets cache only the steps before it.

    Args:
        device: where to. None is the accelerator that is current when the copy happens, else the CPU.
        dtype: applied after the copy, so that data travels in its stored, narrower type.

    Example:
        >>> CopyToDevice("cpu", dtype=torch.float32)(np.ones((1, 4, 4), np.int16)).dtype
        torch.float32
    """

    def __call__(self, img: Any) -> Any:
        return _move(img, self._destination(), self.dtype)


class CopyToDeviced(Boundary, MapTransform):
    """The dictionary form of `CopyToDevice`.

    Args:
        keys: the items to copy. Others stay where they are.
        device: where to. None is the accelerator that is current when the copy happens, else the CPU.
        dtype: one dtype or one for each key, applied after the copy. None keeps an item's own.
        allow_missing_keys: skip keys that a sample lacks.

    Example:
        >>> boundary = CopyToDeviced(["image", "label"], "cpu", dtype=(torch.float32, None))
        >>> boundary({"image": np.ones((1, 4), np.int16), "label": np.ones((1, 4), np.uint8)})["label"].dtype
        torch.uint8
    """

    def __init__(
        self, keys: KeysCollection, device: DeviceLike = None, dtype: Any = None, allow_missing_keys: bool = False
    ) -> None:
        MapTransform.__init__(self, keys, allow_missing_keys)
        Boundary.__init__(self, device, dtype)

    def __call__(self, data: Mapping[Hashable, Any]) -> MutableMapping[Hashable, Any]:
        present = present_keys(self, data)
        device, result = self._destination(), dict(data)
        for index, key in present:
            result[key] = _move(data[key], device, self.dtype[index])
        return result


@lowers(CopyToDevice, CopyToDeviced)
def _lower(t: Boundary, call: Call) -> None:
    device = call.context.devices.get(t.device)
    if device is None or _deferred.get() is not None:
        device = call.context.devices[t.device] = t._destination()
    kinds = list(map(type, call.group.data)) if type(call.group.data) is Each else []
    if dict in kinds and len(set(kinds)) > 1:
        raise Uneven(kinds)
    call.take_all_keys()
    for slot, key, item in call.items():
        dtype = t.dtype[slot] if isinstance(t, MapTransform) else t.dtype
        if type(item) is Volumes:
            (item if t.keeps_arrays and item.arrays else call.volumes(slot, key, item)).to(device, dtype)
        elif not t.keeps_arrays and not set(map(type, item)) <= {str, int, float, bool}:
            call.put(key, each(_move, item, device, dtype))


CopyToDeviceD = CopyToDeviceDict = CopyToDeviced
