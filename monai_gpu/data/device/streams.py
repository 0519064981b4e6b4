"""Order the producer's CUDA work against the training loop's, without making the host wait for the latest of it."""

from __future__ import annotations

import gc
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import attrgetter
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from monai_gpu.tracing.reading import Stored
from monai_gpu.utils.arrays import plain_torch

_QUEUED_STEPS = 2  # enough that the device never runs out of work while the host waits
_ATOMS = frozenset({str, int, float, bool, type(None)})
_streams: dict[tuple[torch.device, str], torch.cuda.Stream] = {}


class SideStreams:
    """A loader's use of the side stream of each CUDA device, where its work overlaps with training."""

    def __init__(self) -> None:
        self._streams: dict[torch.device, torch.cuda.Stream] = {}
        self._caught_up: set[torch.device] = set()
        self._steps: deque[tuple[torch.device, torch.cuda.Event]] = deque()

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
        with torch.cuda.device(device):  # leaving a stream would otherwise make a context on the thread's own device
            side, loop = _stream(device, "batches"), torch.cuda.current_stream(device)
            self._streams[device] = side
            borrowed = borrowed_tensors(inputs, device)
            if borrowed or not (only_copies or device in self._caught_up):
                side.wait_stream(loop)
            if not only_copies:
                self._caught_up.add(device)
            for tensor in borrowed:
                tensor.record_stream(side)
            with torch.cuda.stream(side):
                yield

    @contextmanager
    def in_the_loop(self, device: torch.device, inputs: Any) -> Iterator[None]:
        """Run the block on the loop's stream, where it may read the items in ``inputs`` that the side stream stored."""
        if device.type != "cuda":
            yield
            return
        with torch.cuda.device(device):
            loop = torch.cuda.current_stream(device)
            if device in self._streams:
                loop.wait_stream(self._streams[device])
                for tensor in cuda_tensors(inputs, opens=None):
                    tensor.record_stream(loop)
            yield

    def limit_queued_steps(self) -> None:
        """Mark the end of a step in the loop's thread, and wait for the device to finish all but the last few.

        A dropped batch keeps its memory until the device has read it, so a loop that never waits would fill the device.
        """
        if not self._streams:
            return
        for device in list(self._streams):
            ended = torch.cuda.current_stream(device).record_event(torch.cuda.Event(blocking=True))
            self._steps.append((device, ended))
        while len(self._steps) > _QUEUED_STEPS * len(self._streams):
            device, ended = self._steps.popleft()
            with torch.cuda.device(device):
                ended.synchronize()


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
    """The tensors on ``device`` in ``inputs`` that the side stream has not made itself, as it has the `Stored` ones.

    The metadata of a tensor on the host is there too.
    """
    found = cuda_tensors(inputs, opens=attrgetter("is_cuda"), skips=(Stored,))
    return [tensor for tensor in found if tensor.device == device]


def _stream(device: torch.device, use: str) -> torch.cuda.Stream:
    """One stream for the whole process, because memory that a stream has freed serves only that stream.

    It comes from torch's high-priority pool, as every 32nd `torch.cuda.Stream()` would be the same ordinary one.
    """
    if (device, use) not in _streams:
        _streams.setdefault((device, use), torch.cuda.Stream(device, priority=-1))
    return _streams[device, use]


def lasting_memory(size: int, device: torch.device) -> Tensor:
    """Bytes for the current stream that are no part of what batches have freed, whose rest they would tie up."""
    with torch.cuda.device(device), torch.inference_mode(False):  # they may be filled outside inference mode
        user, owner = torch.cuda.current_stream(device), _stream(device, "lasting")
        with torch.cuda.stream(owner):
            memory = torch.empty(size, dtype=torch.uint8, device=device)
        user.wait_stream(owner)
        memory.record_stream(user)
    return memory


def _uses_cuda() -> bool:
    return torch.cuda.is_initialized()


def cuda_tensors(
    obj: Any, opens: Callable[[Tensor], bool] | None = lambda tensor: True, skips: tuple[type, ...] = ()
) -> list[Tensor]:
    """Every CUDA tensor that `obj` refers to, also in the metadata and history of the MetaTensors that it `opens`."""
    found: list[Tensor] = []
    seen: set[int] = set()
    todo, closed = [obj] if _uses_cuda() else [], _ATOMS.union(skips)
    with plain_torch():
        for item in todo:
            if (kind := type(item)) in closed or id(item) in seen:
                continue
            seen.add(id(item))
            if kind is dict:
                todo += item.values()
            elif isinstance(item, Tensor):
                if item.is_cuda and item.layout == torch.strided:
                    found.append(item if kind is Tensor else item.as_subclass(Tensor))
                if opens and opens(item):
                    todo += vars(item).values()
            elif kind is list or kind is tuple:
                todo += item
            else:
                todo += _referents(item)
    return found


def _referents(item: Any) -> Any:
    if isinstance(item, np.ndarray):
        return item.flat if item.dtype == object else ()
    if isinstance(item, FunctionType):
        return item.__closure__, item.__defaults__
    return () if isinstance(item, type | ModuleType) else gc.get_referents(item)
