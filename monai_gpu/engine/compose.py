"""`BatchCompose`."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from monai.transforms import Compose, InvertibleTransform, Randomizable

from monai_gpu.engine.engine import Chain, Engine, Options
from monai_gpu.engine.explain import explain_chain
from monai_gpu.engine.inputs import Samples, read_batch
from monai_gpu.engine.materialize import as_patches
from monai_gpu.engine.single.samples import can_undo, is_sound, undo_samples
from monai_gpu.tracing.group import opened
from monai_gpu.utils.devices import without_default_device


class BatchCompose(Randomizable, InvertibleTransform):
    """Runs a MONAI chain on a whole batch, in as few passes over memory as its steps allow.

    For the same seed it returns what `list_data_collate` makes of `Compose(transforms)` applied to each sample in
    turn. Steps without a fused form run one sample at a time, on a copy. The input is never written to.

    Args:
        transforms: the steps, or a `Compose`, which is used as it is and not reseeded.
        lazy: merge neighbouring geometry into one resampling. That is faster and blurs less, but changes results.
        strict: raise an error where a step would run one sample at a time.
        backend: "torch", "numba" (for the CPU) or "triton" (for CUDA). None takes the best for the data's device.
        track_meta: whether to return MetaTensors. None follows `monai.data.set_track_meta`.
        memory_format: `torch.channels_last` or `torch.channels_last_3d` to have the images written that way.

    Example:
        >>> from monai.transforms import RandFlipd, RandSpatialCropd
        >>> augment = BatchCompose([RandSpatialCropd("image", 8), RandFlipd("image", 0.5)]).set_random_state(0)
        >>> augment([{"image": torch.rand(1, 20, 30)}, {"image": torch.rand(1, 12, 9)}])["image"].shape
        torch.Size([2, 1, 8, 8])
    """

    _bound: Chain | None = None

    def __init__(
        self,
        transforms: Sequence[Callable[..., Any]] | Callable[..., Any] | None,
        lazy: bool = False,
        strict: bool = False,
        backend: str | None = None,
        track_meta: bool | None = None,
        memory_format: torch.memory_format | None = None,
    ) -> None:
        self._options = Options(lazy, strict, backend, track_meta, memory_format)
        self._chain = transforms if isinstance(transforms, Compose) else Compose(transforms)

    @property
    def transforms(self) -> tuple[Callable[..., Any], ...]:
        """The steps of the chain."""
        return tuple(self._chain.transforms)

    def set_random_state(self, seed: int | None = None, state: np.random.RandomState | None = None) -> BatchCompose:
        """Seed the steps as `Compose` would."""
        self._chain.set_random_state(seed, state)
        return self

    @without_default_device()
    def __call__(self, data: Any) -> Any:
        """Return the collated batch for a list of samples, whose shapes may differ, or for a collated batch.

        A list of plain arrays with one number of axes is a list of samples. Pass `[images, masks]` as a dictionary.
        """
        return self._run(data, Engine.trace)

    def _run(self, data: Any, trace: Callable[[Engine, Chain, Samples], None]) -> Any:
        if self._bound is None or not self._bound.is_current():
            self._bound = Chain(self._chain)
        samples, shared = read_batch(data, bool(self._chain.map_items))
        engine = Engine(self._options, reported=self._bound.reported)
        trace(engine, self._bound, samples)
        passed = shared and _take_shared(engine.traced, shared, self._bound.keys)
        return engine.collate() | passed if passed else engine.collate()

    def explain(self, data: Any) -> str:
        """Tell which steps are fused, which share a pass, and which fall back and why. No draws are used up."""
        return explain_chain(self._chain, lambda: read_batch(data, bool(self._chain.map_items))[0], self._options)

    def inverse(self, data: Any) -> Any:
        """Undo the chain for a collated batch, a sample or a list of samples, and return the same kind of thing.

        Each sample is what `Compose.inverse` makes of it, but the input keeps its history.
        """
        items = data.values() if isinstance(data, Mapping) else data if isinstance(data, list | tuple) else [data]
        if any(isinstance(item, MetaTensor) and item.is_batch for item in items) and is_sound(data):
            with without_default_device():
                return self._run(data, Engine.trace_inverse)
        if can_undo(self._chain, data):
            return undo_samples(self._chain, data, self._options.backend)
        return self._chain.inverse(data)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_bound"}


def _take_shared(traced: Samples, shared: dict[Hashable, Any], named: set[Hashable]) -> dict[Hashable, Any]:
    """Take a collated batch's items that belong to no one sample out of the rows, unless a step has `named` them."""
    traced.groups = groups = opened(as_patches(traced.groups))
    kept = {key: shared[key] for key in shared if key not in named and all(key in one.columns() for one in groups)}
    numbers = [path[0] for group in groups for path in group.paths]
    for key, item in kept.items():
        if len(numbers) != len(set(numbers)) and (isinstance(item, list | tuple) or getattr(item, "ndim", 0) > 0):
            raise ValueError(
                f"The chain makes several patches of each sample, but key {key!r} of the collated batch has no row for "
                "each sample to repeat with them. Pass a list of samples instead."
            )
        for group in groups:
            del group.data[key]
    return kept
