"""What the loaders share: their options, and what lasts from one epoch to the next."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Mapping
from contextlib import AbstractContextManager
from functools import cache, cached_property
from typing import Any, TypeVar

import torch

from monai_gpu.data.datasets.plan import DeviceTransform
from monai_gpu.data.device.streams import SideStreams
from monai_gpu.data.epoch import Epoch
from monai_gpu.data.stats import LoaderStats
from monai_gpu.data.workers.threads import paused
from monai_gpu.engine.engine import Options
from monai_gpu.utils import transfer
from monai_gpu.utils.devices import DeviceLike, parse_device
from monai_gpu.utils.objects import Opaque

Self = TypeVar("Self", bound="Loader")


class Lifetime(Opaque):
    """What a loader keeps between epochs. It is neither pickled nor copied with the loader.

    Attributes:
        reported: what was warned of.
        closing: what must be closed with the loader, or when that is dropped. None of it refers to the loader.
    """

    def __init__(self) -> None:
        self.stats = LoaderStats()
        self.streams = SideStreams()
        self.reported: set[str] = set()
        self.epochs: weakref.WeakSet[Epoch] = weakref.WeakSet()
        self.closing: dict[str, Any] = {}
        weakref.finalize(self, _close, self.closing).atexit = False  # the threads have a handler of their own for that

    def keep(self, name: str, kept: Any) -> None:
        """Close what was kept under `name`, unless that is `kept`."""
        if (before := self.closing.pop(name, None)) is not None and before is not kept:
            before.close()
        if kept is not None:
            self.closing[name] = kept

    def close(self) -> None:
        for epoch in list(self.epochs):
            epoch.close()
        _close(self.closing)


def _close(closing: dict[str, Any]) -> None:
    while closing:
        closing.popitem()[1].close()


class Loader(Opaque):
    """Each option is an attribute, with its default here. Lightning rebuilds a loader from those."""

    device: DeviceLike = None
    device_transform: DeviceTransform = None
    use_thread_workers: bool = False
    buffer_size: int = 1
    lazy: bool = False
    strict: bool = False
    backend: str | None = None
    track_meta: bool | None = None
    memory_format: torch.memory_format | None = None

    @classmethod
    @cache
    def option_names(cls) -> list[str]:
        ours = (base for base in reversed(cls.__mro__) if base.__module__.startswith("monai_gpu."))
        return [name for base in ours for name in inspect.get_annotations(base)]

    @cached_property
    def _lifetime(self) -> Lifetime:
        return Lifetime()

    def _take_options(self, given: dict[str, Any]) -> None:
        """Move the options out of `given`."""
        vars(self).update({name: given.pop(name, getattr(type(self), name)) for name in self.option_names()})

    def _options(self) -> Options:
        return Options(self.lazy, self.strict, self.backend, self.track_meta, self.memory_format)

    def _check_options(self, counts: Mapping[str, Any], timeout: float, num_workers: int) -> None:
        for name, value in {"buffer_size": self.buffer_size, **counts}.items():
            if isinstance(value, bool) or not hasattr(value, "__index__") or value < 1:
                raise ValueError(f"{name} must be a whole number of at least 1, not {value!r}.")
        if timeout and not num_workers:
            raise ValueError("timeout limits the wait for a worker: set num_workers too, or leave timeout out.")
        parse_device(self.device)
        self._options()

    def close(self) -> None:
        """Stop all epochs and workers, and free kept items and pinned memory. Iterating starts anew."""
        self._lifetime.close()
        transfer.release_pinned_memory()

    def paused(self) -> AbstractContextManager[None]:
        """Keep the threads of all loaders in this process away from CUDA, as capturing a CUDA graph needs.

        Entering the block waits for the batch in the making. The epoch goes on afterwards, with the same batches.
        """
        return paused(whole_batches=True)

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_lifetime"}


def with_options(kind: type[Self]) -> type[Self]:
    """Name the options that a loader's constructor takes through `**kwargs` in its signature, where frameworks look."""
    signature = inspect.signature(kind.__init__)
    *named, rest = signature.parameters.values()
    names = [name for name in kind.option_names() if name not in signature.parameters]
    options = [inspect.Parameter(name, rest.KEYWORD_ONLY, default=getattr(kind, name)) for name in names]
    kind.__init__.__signature__ = signature.replace(parameters=[*named, *options, rest])  # type: ignore[attr-defined]
    return kind
