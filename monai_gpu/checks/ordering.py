"""Verify every voxel of many batches on the device, while its memory is reused as fast as possible.

With a stalled loader, a missing wait shows as a batch read too early. With a stalled loop, a missing ``record_stream``
or a pinned buffer reused too soon shows as a batch that was overwritten.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import monai.transforms as mt
import torch
from monai.data import Dataset
from torch import Tensor

from monai_gpu.data.dataloader import ThreadDataLoader
from monai_gpu.integrations import private
from monai_gpu.tracing.registry import lowers
from monai_gpu.transforms.device import CopyToDeviced

NO_STREAMS = " (threads only: this device has no streams)"
_STALL_CYCLES = 4_000_000  # about two milliseconds of GPU time, so that the host runs well ahead
_BATCHES = {"cuda": 500}
_BATCH_SIZE = 2


def _stall(image: Tensor) -> Tensor:
    if image.is_cuda:
        with torch.cuda.device(image.device):
            private.find("torch.cuda:_sleep")(_STALL_CYCLES)
    return image


class _Stalling(mt.Transform):
    """A step of ours, and so one that runs on the loader's stream, that makes the kernels after it late."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def __call__(self, data: Any) -> Any:
        _stall(torch.empty(0, device=self.device))
        return data


lowers(_Stalling)(lambda step, call: step(None))


@dataclass(slots=True)
class _Slotted:
    image: Tensor

    @staticmethod
    def collate(samples: list[dict[str, Tensor]]) -> _Slotted:
        return _Slotted(torch.stack([sample["image"] for sample in samples]))

    def __getitem__(self, key: str) -> Any:
        return getattr(self, key)


class _Case(NamedTuple):
    stalls_loader: bool = False  # or else the loop
    collate_fn: Callable[..., Any] | None = None


CASES = {
    "a slow loader": _Case(stalls_loader=True),
    "a slow loop": _Case(),
    "a batch of the user's own type": _Case(collate_fn=_Slotted.collate),
}


def check_ordering(case: str, device: torch.device) -> tuple[str, bool]:
    (stalls_loader, collate_fn), count = CASES[case], _BATCHES.get(device.type, 30)
    pattern = torch.arange(32**3, dtype=torch.float32, device="cpu").reshape(1, 32, 32, 32)
    wanted = pattern.flip(1).to(device)
    steps = [CopyToDeviced("image", device), *[_Stalling(device)] * stalls_loader, mt.Flipd("image", 0)]
    dataset = Dataset(range(count * _BATCH_SIZE), mt.Compose([lambda i: {"image": pattern + i}, *steps]))
    wrong, received = torch.zeros((), dtype=torch.int64, device=device), 0
    with ThreadDataLoader(dataset, 4, batch_size=_BATCH_SIZE, collate_fn=collate_fn, track_meta=False) as loader:
        for batch in loader:
            image = batch["image"] if stalls_loader else _stall(batch["image"])
            offsets = torch.arange(received * _BATCH_SIZE, (received + 1) * _BATCH_SIZE, device=device)
            wrong += (image != wanted + offsets.view(-1, 1, 1, 1, 1)).any()
            received += 1
            del batch, image
            for _ in range(4):  # take whatever was just freed, and spoil it
                torch.full((_BATCH_SIZE, *pattern.shape), -1.0, device=device)
    bad = int(wrong) + abs(count - received)
    outcome = f"{bad} of {count} batches were wrong or missing" if bad else f"{count} batches arrived intact"
    return f"{case}: {outcome}{'' if device.type == 'cuda' else NO_STREAMS}", not bad
