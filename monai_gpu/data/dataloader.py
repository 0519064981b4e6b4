"""The loader that takes the place of MONAI's `DataLoader`, and finds the boundary itself."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils.data import default_collate, default_convert

from monai_gpu.data.datasets.cuts import Placing
from monai_gpu.data.device.tail import DeviceTransform
from monai_gpu.data.loader import ThreadDataLoader
from monai_gpu.data.placement import Placer
from monai_gpu.utils.bundles import without_short_name
from monai_gpu.utils.devices import DeviceLike


class DataLoader(ThreadDataLoader):
    """MONAI's `DataLoader`, with the chain fused. Given `device`, its batches arrive there.

    Reading, cached steps and steps that cannot be fused stay in the workers. A crop goes where the least data travels,
    and the rest runs on whole batches on the device. `explain()` says where the boundary is, and why. A `CopyToDeviced`
    in the chain, or `device_transform`, puts it there instead.

    Args:
        dataset: any map-style or iterable dataset.
        num_workers: how many processes read items.
        device: where the batches go. With None, and no `CopyToDeviced` in the chain, they stay on the host.
        device_transform: as in `ThreadDataLoader`, like the other named options.
        **kwargs: the arguments of `torch.utils.data.DataLoader`.

    Example:
        >>> from monai.data import Dataset
        >>> from monai.transforms import Compose, RandFlipd
        >>> dataset = Dataset([{"image": torch.rand(1, 8, 8)} for _ in range(4)], Compose([RandFlipd("image", 0.5)]))
        >>> [tuple(batch["image"].shape) for batch in DataLoader(dataset, batch_size=2, device="cpu")]
        [(2, 1, 8, 8), (2, 1, 8, 8)]
    """

    _warns_of_slow_steps = True

    def __init__(
        self,
        dataset: Any,
        num_workers: int = 0,
        *,
        device: DeviceLike = None,
        device_transform: DeviceTransform = None,
        device_cache: int | float | str | None = None,
        buffer_size: int = 1,
        buffer_timeout: float = 0.01,
        repeats: int = 1,
        use_thread_workers: bool = False,
        lazy: bool = False,
        strict: bool = False,
        backend: str | None = None,
        track_meta: bool | None = None,
        memory_format: torch.memory_format | None = None,
        **kwargs: Any,
    ) -> None:
        if kwargs.get("collate_fn", ...) is None:  # MONAI leaves this to torch
            batches = kwargs.get("batch_size", 1) is not None or kwargs.get("batch_sampler") is not None
            kwargs["collate_fn"] = default_collate if batches else default_convert
        super().__init__(
            dataset, buffer_size, buffer_timeout, repeats, use_thread_workers, num_workers=num_workers, device=device,
            device_transform=device_transform, device_cache=device_cache, lazy=lazy, strict=strict, backend=backend,
            track_meta=track_meta, memory_format=memory_format, **kwargs,
        )  # fmt: skip

    def _placing(self) -> Placing | None:
        if self.device is None or self.device_transform is not None:
            return None
        return Placer(bool(self._cache_bytes()), self._init_fn() is None, self.lazy, self._session.tried)


__dir__ = without_short_name(globals(), "DataLoader")
