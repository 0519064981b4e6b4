"""The loaders' CUDA stream, and the tensors that cross from it to another."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from monai_gpu.utils.arrays import plain_torch

_ATOMS = frozenset({str, int, float, bool, type(None)})
_streams: dict[tuple[torch.device, str], torch.cuda.Stream] = {}


def _stream(device: torch.device, use: str) -> torch.cuda.Stream:
    """One stream for the whole process, because memory that a stream has freed serves only that stream.

    It comes from torch's high-priority pool, as every 32nd `torch.cuda.Stream()` would be the same ordinary one.
    """
    if (device, use) not in _streams:
        _streams.setdefault((device, use), torch.cuda.Stream(device, priority=-1))
    return _streams[device, use]


@contextmanager
def on_side_stream(device: torch.device) -> Iterator[tuple[torch.cuda.Stream, torch.cuda.Stream]]:
    """Make the loaders' stream on `device` current. Gives it, and the one that was current there."""
    with torch.cuda.device(device):  # leaving a stream would otherwise make a context on the thread's own device
        side, outer = _stream(device, "batches"), torch.cuda.current_stream(device)
        with torch.cuda.stream(side):
            yield side, outer


def lasting_memory(size: int, device: torch.device) -> Tensor:
    """Bytes for the current stream that are no part of what batches have freed, whose rest they would tie up."""
    with torch.cuda.device(device), torch.inference_mode(False):  # they may be filled outside inference mode
        user, owner = torch.cuda.current_stream(device), _stream(device, "lasting")
        with torch.cuda.stream(owner):
            memory = torch.empty(size, dtype=torch.uint8, device=device)
        user.wait_stream(owner)
        memory.record_stream(user)
    return memory


def refuse_capture() -> None:
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "monai_gpu's transforms cannot be captured in a CUDA graph: they draw and plan on the host for each batch, "
            "which a replay would not do. Call them outside the capture, and copy their result to the graph's input."
        )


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
