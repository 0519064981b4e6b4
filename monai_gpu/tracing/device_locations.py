"""`Locations` in the labels of a batch that is on a device, for one wait."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from functools import partial

import numpy as np
import torch

from monai_gpu import backends
from monai_gpu.core.ops import Selection
from monai_gpu.core.searches import Masks, Search
from monai_gpu.tracing.locations import Locations, PackedMask
from monai_gpu.utils import transfer
from monai_gpu.utils.profiling import unlocked

_MOST_BYTES = 64 << 20  # of a copy into pinned memory


def device_of(search: Search, backend: str | None) -> torch.device | None:
    """Where `DeviceMasks` would look at `search`. None if that is work for the host."""
    label, image, _ = search
    if not label.is_cpu:
        return label.device
    if image is not None and not image.is_cpu:
        return image.device
    return label.device if backends.provider(backend)(label.device).always_packs else None


class DeviceMasks:
    """The masks of `searches`, made on `device`. One copy brings their counts to the host, and their bits with them.

    Bits of more than `_MOST_BYTES` stay on the device, unless they are needed `whole`. A lookup then waits for its
    block, unless `fetch` has brought it.
    """

    def __init__(
        self,
        searches: Sequence[Search],
        selections: Sequence[Selection],
        device: torch.device,
        backend: str | None,
        whole: bool,
    ) -> None:
        moved = iter(transfer.upload([one for search in searches for one in search[:2] if one is not None], device))
        searches = [Search(next(moved), None if one.image is None else next(moved), one.threshold) for one in searches]
        masks = self._masks = Masks(searches, selections)
        backends.provider(backend)(device).pack(masks)
        self.is_whole = whole or masks.memory.nbytes <= _MOST_BYTES
        self._bits: dict[int, np.ndarray] | np.ndarray = {}
        if self.is_whole:
            self._bits, self._counts = (part.numpy() for part in masks.split(download(masks.memory)))
        else:
            self._counts = download(masks.counts).numpy()

    def locate(self, search: int) -> list[Locations]:
        first, end = self._masks.starts[search : search + 2]
        return [
            Locations(counts, self._masks.block, partial(self._mask, first, selection))
            for selection, counts in enumerate(self._counts[first:end].T)
        ]

    def pack(self, search: int) -> list[PackedMask]:
        """What `locate` finds, in a form that is small enough to keep."""
        first, end = self._masks.starts[search : search + 2]
        packed, nothing = [PackedMask(self._masks.block) for _ in self._masks.selections], np.zeros(0, bool)
        for (block, selection), count in np.ndenumerate(self._counts[first:end]):
            packed[selection].append(self._mask(first, selection, block) if count else nothing)
        return packed

    def fetch(self, places: Iterable[tuple[int, int]]) -> None:
        """Bring some blocks to the host in one copy. Each place is the number of a search and of a block in it."""
        self._fetch([self._masks.starts[search] + block for search, block in places])

    def _fetch(self, blocks: list[int]) -> None:
        if isinstance(self._bits, dict) and (missing := [one for one in set(blocks) if one not in self._bits]):
            bits = self._masks.bits
            found = bits.index_select(0, transfer.upload_array(np.array(missing, np.int64), bits.device))
            self._bits.update(zip(missing, download(found).numpy(), strict=True))

    def _mask(self, first: int, selection: int, block: int) -> np.ndarray:
        self._fetch([first + block])
        return self._masks.unpack(self._bits[first + block], selection)


def download(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor` on the host. This waits for the current stream of its device, and for no other."""
    pinned = tensor.is_cuda and tensor.nbytes <= _MOST_BYTES  # torch keeps what it pins
    with unlocked, torch.cuda.device(tensor.device) if pinned else nullcontext():  # pinning needs a context
        copy = tensor.to("cpu", non_blocking=pinned)
        if pinned:
            torch.cuda.current_stream(tensor.device).record_event().synchronize()
    return copy
