"""`BatchCompose`."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import torch
from monai.transforms import Compose, InvertibleTransform, Randomizable

from monai_gpu.batch import collector
from monai_gpu.batch.engine import Engine, Options
from monai_gpu.batch.explain import explain_chain
from monai_gpu.batch.inputs import split
from monai_gpu.batch.steps import walk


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

    def __call__(self, data: Any) -> Any:
        """Return the collated batch for a list of samples, whose shapes may differ, or for a collated batch.

        A list of plain arrays with one number of axes is a list of samples. Pass `[images, masks]` as a dictionary.
        """
        samples, shared = split(data)
        with collector.patient(len(samples)):
            return self._run(samples, shared)

    def _run(self, samples: Sequence[Any], shared: dict[Hashable, Any]) -> Any:
        run = Engine(self._chain, self._options)
        results = run.draw(samples)
        named = {key for _, step in walk(run.steps) for key in getattr(step.transform, "keys", ())} if shared else ()
        passed = _take_shared(results, {key: item for key, item in shared.items() if key not in named})
        return run.collate(results) | passed if passed else run.collate(results)

    def explain(self, data: Any) -> str:
        """Tell which steps are fused, which share a pass, and which fall back and why. No draws are used up."""
        return explain_chain(self._chain, split(data)[0], self._options)

    def inverse(self, data: Any) -> Any:
        """Undo the chain for one sample of a batch, as `Compose.inverse` does."""
        return self._chain.inverse(data)


def _take_shared(results: list[Any], shared: dict[Hashable, Any]) -> dict[Hashable, Any]:
    """Take a collated batch's items that belong to no one sample out of `results`, and return those still there."""
    rows = [row for result in results for row in (result if isinstance(result, list) else [result])] if shared else []
    kept = {key: item for key, item in shared.items() if all(isinstance(row, dict) and key in row for row in rows)}
    for key, item in kept.items():
        if len(rows) != len(results) and (isinstance(item, list | tuple) or getattr(item, "ndim", 0) > 0):
            raise ValueError(
                f"The chain makes several patches of each sample, but key {key!r} of the collated batch has no row for "
                "each sample to repeat with them. Pass a list of samples instead."
            )
        for row in rows:
            del row[key]
    return kept
