"""Lets code that was written for the CPU work on device tensors.

Trying a step and running it again on the host would repeat its draws and side effects. A single torch operation that
is refused has had none, so that is what runs again.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable
from functools import cache
from typing import Any

import numpy as np
import torch
from monai.transforms import Resample
from monai.utils import optional_import
from torch import Tensor
from torch.overrides import TorchFunctionMode

from monai_gpu.utils.arrays import plain_torch
from monai_gpu.utils.objects import leaves, map_leaves

_CPU = torch.device("cpu")
_RESAMPLING = Resample.__call__.__code__  # it asks `is_cuda` to choose between CuPy's splines and SciPy's


def accelerator_of(item: Any) -> torch.device | None:
    """The device that `item` is, or is on, if values can be copied from there to the host."""
    with plain_torch():
        device = item.device if isinstance(item, Tensor) else item
    return device if isinstance(device, torch.device) and device.type not in ("cpu", "meta") else None


class _HostCopy:
    """A device tensor's values on the host. On the CPU the two would be one, so a write to either reaches the other."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.copy = tensor, tensor.cpu()
        with plain_torch():
            self._bytes = torch.empty(0, dtype=torch.uint8, device=_CPU).set_(self.copy.untyped_storage())
        self._known = self._bytes.clone()

    def to_device(self) -> None:
        if not torch.equal(self._bytes, self._known):
            with plain_torch():
                self.tensor.detach().copy_(self.copy)
            self._known.copy_(self._bytes)

    def to_host(self) -> None:
        with plain_torch():
            self.copy.detach().copy_(self.tensor)
        self._known.copy_(self._bytes)


class HostWhenRefused(TorchFunctionMode):
    """Runs on the host each operation that torch refuses on a device: `numpy()`, a host operand, a missing kernel.

    Attributes:
        reason: torch's message for the first such operation.
    """

    def __init__(self) -> None:
        super().__init__()
        self.reason: str | None = None
        self._arrays: dict[Hashable, _HostCopy] = {}  # the copies that NumPy arrays were made of

    def __exit__(self, *exc_info: Any) -> None:
        super().__exit__(*exc_info)
        while self._arrays:
            self._arrays.popitem()[1].to_device()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        if getattr(func, "__name__", "") == "__get__":
            if func.__self__ is Tensor.is_cuda and sys._getframe(1).f_code is _RESAMPLING and not _has_cupy():
                self.reason = self.reason or "spline orders need CuPy there"
                return False
            return func(*args, **kwargs)
        shared = self._arrays_of((args, kwargs)) if self._arrays else []
        for one in shared:
            one.to_device()
        try:
            result, refusal = func(*args, **kwargs), None
        except (TypeError, RuntimeError) as error:
            if isinstance(error, torch.cuda.OutOfMemoryError) or not any(map(accelerator_of, leaves((args, kwargs)))):
                raise
            refusal = str(error).strip().partition("\n")[0]
        if refusal is not None:
            result = self._on_host(func, args, kwargs)
            self.reason = self.reason or refusal
        for one in shared:
            one.to_host()
        return result

    def _arrays_of(self, arguments: Any) -> list[_HostCopy]:
        storages = {_storage(leaf) for leaf in leaves(arguments) if isinstance(leaf, Tensor) and accelerator_of(leaf)}
        return [one for one in self._arrays.values() if _storage(one.tensor) in storages]

    def _on_host(self, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        copies: dict[Hashable, _HostCopy] = {}
        device = next(filter(None, map(accelerator_of, leaves((args, kwargs)))))

        def to_host(leaf: Any) -> Any:
            if not (accelerator_of(leaf) and isinstance(leaf, Tensor)):
                return _CPU if accelerator_of(leaf) else leaf
            if (key := _elements(leaf)) not in copies:
                copies[key] = self._arrays.get(key) or _HostCopy(leaf)
            return copies[key].copy

        def to_device(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor) or any(leaf is given for given in leaves((args, kwargs))):
                return leaf
            original = next((one.tensor for one in copies.values() if one.copy is leaf), None)
            return leaf.to(device) if original is None else original

        host_args, host_kwargs = map_leaves(to_host, (args, kwargs))
        result = func(*host_args, **host_kwargs)
        for one in copies.values():
            one.to_device()
        if isinstance(result, np.ndarray):
            self._arrays |= copies
        return map_leaves(to_device, result, subclasses=True)


@cache
def _has_cupy() -> bool:
    return optional_import("cupyx.scipy.ndimage")[1]


def _storage(tensor: Tensor) -> int:
    with plain_torch():
        return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else id(tensor)


def _elements(tensor: Tensor) -> Hashable:
    with plain_torch():
        return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, type(tensor)
