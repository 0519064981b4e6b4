"""Order the producer's CUDA work against the training loop's, without making the host wait."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from monai_gpu.utils.arrays import plain_torch

_ATOMS = frozenset({str, int, float, bool, type(None)})


class SideStreams:
    """A loader's own stream on each CUDA device that it uses, so that its work overlaps with training."""

    def __init__(self) -> None:
        self._streams: dict[torch.device, torch.cuda.Stream] = {}
        self._caught_up: set[torch.device] = set()

    def begin(self) -> None:
        """Start an epoch. Its first batch waits for what the loop has queued, such as a transform's new weights."""
        self._caught_up = set()

    @contextmanager
    def running(self, device: torch.device, inputs: Any, only_copies: bool = False) -> Iterator[None]:
        """Run the block on the side stream of ``device``, where it may read the device tensors in ``inputs``.

        A block that ``only_copies`` runs no transform, and leaves the wait that starts an epoch to one that does.
        """
        if device.type != "cuda":
            yield
            return
        if device not in self._streams:
            self._streams.setdefault(device, torch.cuda.Stream(device))  # two threads must end up with the same one
        side = self._streams[device]
        borrowed = borrowed_tensors(inputs, device)
        if borrowed or not (only_copies or device in self._caught_up):
            side.wait_stream(torch.cuda.current_stream(device))
        if not only_copies:
            self._caught_up.add(device)
        for tensor in borrowed:
            tensor.record_stream(side)
        with torch.cuda.stream(side):
            yield


class Handoff:
    """A batch on its way between two threads. Make it on the stream that made the batch, after the last kernel.

    Args:
        in_metadata: all that the batch's metadata may hold on a device. Without it, the metadata is searched.
    """

    def __init__(self, batch: Any, device: torch.device | None = None, in_metadata: list[Any] | None = None) -> None:
        self._batch = batch
        self._tensors = cuda_tensors(batch) if in_metadata is None else cuda_tensors([batch, in_metadata], opens=None)
        devices = {tensor.device for tensor in self._tensors}
        if device is not None and device.type == "cuda":
            devices.add(device)
        self._ready = {device: torch.cuda.current_stream(device).record_event() for device in devices}

    def accept(self) -> Any:
        """Make the batch safe to use, and to drop, on the calling thread's current streams."""
        streams = {device: torch.cuda.current_stream(device) for device in self._ready}
        for device, event in self._ready.items():
            streams[device].wait_event(event)
        for tensor in self._tensors:
            tensor.record_stream(streams[tensor.device])
        return self._batch


def borrowed_tensors(inputs: Any, device: torch.device) -> list[Tensor]:
    """The tensors on ``device`` in ``inputs``. The metadata of a tensor on the host is there too."""
    return [tensor for tensor in cuda_tensors(inputs, opens=attrgetter("is_cuda")) if tensor.device == device]


def _uses_cuda() -> bool:
    return torch.cuda.is_initialized()


def cuda_tensors(obj: Any, opens: Callable[[Tensor], bool] | None = lambda tensor: True) -> list[Tensor]:
    """Every CUDA tensor in containers, attributes, and the metadata and history of the MetaTensors that it `opens`."""
    found: list[Tensor] = []
    seen: set[int] = set()
    todo = [obj] if _uses_cuda() else []
    with plain_torch():
        for item in todo:
            if (kind := type(item)) in _ATOMS or id(item) in seen:
                continue
            seen.add(id(item))
            if kind is dict:
                todo += item.values()
            elif isinstance(item, Tensor):
                if item.is_cuda and item.layout == torch.strided:
                    found.append(item if kind is Tensor else item.as_subclass(Tensor))
                if opens and opens(item):
                    todo += vars(item).values()
            elif isinstance(item, list | tuple):
                todo += item
            elif isinstance(item, Mapping):
                todo += item.values()
            elif hasattr(item, "__dict__") and not callable(item):
                todo += vars(item).values()
    return found
