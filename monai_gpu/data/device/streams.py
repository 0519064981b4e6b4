"""Order the producer's CUDA work against the training loop's, without making the host wait."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor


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
        borrowed = [tensor for tensor in cuda_tensors(inputs) if tensor.device == device]
        if borrowed or not (only_copies or device in self._caught_up):
            side.wait_stream(torch.cuda.current_stream(device))
        if not only_copies:
            self._caught_up.add(device)
        for tensor in borrowed:
            tensor.record_stream(side)
        with torch.cuda.stream(side):
            yield


class Handoff:
    """A batch on its way between two threads. Make it on the stream that made the batch, after the last kernel."""

    def __init__(self, batch: Any, device: torch.device | None = None) -> None:
        self._batch = batch
        self._tensors = cuda_tensors(batch)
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


def cuda_tensors(obj: Any) -> list[Tensor]:
    """Every CUDA tensor in containers, attributes, and the metadata and history of MetaTensors."""
    found: list[Tensor] = []
    seen: set[int] = set()
    todo = [obj] if torch.cuda.is_initialized() else []
    while todo:
        item = todo.pop()
        if isinstance(item, str | int | float) or id(item) in seen:
            continue
        seen.add(id(item))
        if isinstance(item, Tensor):
            plain = item if type(item) is Tensor else item.as_subclass(Tensor)
            if plain.is_cuda and plain.layout == torch.strided:
                found.append(plain)
        if isinstance(item, Mapping):
            todo.extend(item.values())
        elif isinstance(item, list | tuple):
            todo.extend(item)
        elif hasattr(item, "__dict__") and not callable(item):
            todo.extend(vars(item).values())
    return found
