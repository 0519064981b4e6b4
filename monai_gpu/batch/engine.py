"""Runs a chain on a list of samples and collates the results."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import monai.transforms as mt
import numpy as np
import torch
from monai.data import get_track_meta, list_data_collate

from monai_gpu import backends
from monai_gpu.batch.collate import Collator
from monai_gpu.batch.materialize import materialize
from monai_gpu.batch.mixing.mixer import Mixer, flattened, regrouped, stages
from monai_gpu.batch.steps import Step, bind
from monai_gpu.batch.tracer import Tracer
from monai_gpu.tracing.context import Call, Context, volumes_in
from monai_gpu.tracing.volume import Volume
from monai_gpu.utils import transfer
from monai_gpu.utils.arrays import plain_torch
from monai_gpu.utils.devices import supported_dtype

_MEMORY_FORMATS = (None, torch.contiguous_format, torch.channels_last, torch.channels_last_3d)


@dataclass(frozen=True)
class Options:
    """The options of `BatchCompose`, which the loaders share."""

    lazy: bool = False
    strict: bool = False
    backend: str | None = None
    track_meta: bool | None = None
    memory_format: torch.memory_format | None = None

    def __post_init__(self) -> None:
        if self.backend is not None and self.backend not in backends.NAMES:
            raise ValueError(f"backend={self.backend!r} is unknown. Use one of {backends.NAMES}, or None for the best.")
        if self.memory_format not in _MEMORY_FORMATS:
            raise ValueError(f"memory_format={self.memory_format!r} is unknown. Use one of {_MEMORY_FORMATS}.")


class Engine:
    """One pass of a batch through a chain. It draws from the chain's own transforms, and never reseeds them.

    Args:
        chain: the transforms.
        options: how to run them.
        describe: names a sample in errors, given its index.
    """

    def __init__(self, chain: mt.Compose, options: Options, describe: Callable[[int], str] | None = None) -> None:
        self.chain, self.options = chain, options
        self.describe = describe or "sample {}".format
        self.tracks = get_track_meta() if options.track_meta is None else bool(options.track_meta)
        lazy = options.lazy or chain.lazy
        context = Context(options.backend, self.tracks or get_track_meta(), self.tracks, lazy is not False)
        context.overrides = chain.overrides
        self.tracer = Tracer(context, options.strict, lazy)
        self.mixer = Mixer(self.tracer)
        root = bind(chain)
        self._mixes = root.mixes
        self.steps: Sequence[Step] = (root.children or ()) if type(chain) is mt.Compose else [root]

    def draw(self, samples: Sequence[Any], before: Callable[[int], object] | None = None) -> list[Any]:
        """Each sample with its ops waiting, or a list where a step made patches of it.

        `before` is called with each sample's index before anything is drawn for it, and again after a mixing step.
        """
        if not self._mixes:
            return self._each(self.steps, samples, before, self._sample)
        first, later = stages(self.steps)
        results = self._each(first, samples, before, self._sample)
        for stage in later:
            results = (
                self._each(stage, results, before, self._resume)
                if isinstance(stage, list)
                else self._mix(stage, results)
            )
        return results

    def _each(
        self,
        steps: Sequence[Step],
        samples: Sequence[Any],
        before: Callable[[int], object] | None,
        run: Callable[..., Any],
    ) -> list[Any]:
        results = []
        for index, sample in enumerate(samples):
            if before:
                before(index)
            self.tracer.label = partial(self.describe, index)
            results.append(run(steps, sample))
        return results

    def _sample(self, steps: Sequence[Step], sample: Any) -> Any:
        is_pair = isinstance(sample, tuple) and sample and self.chain.map_items
        return self._pair(steps, sample) if is_pair else self.tracer(steps, self.chain, sample)

    def _resume(self, steps: Sequence[Step], result: Any) -> Any:
        """Go on after a mixing step. By then, a pair may have become a list of them."""
        if isinstance(result, list) and result and isinstance(result[0], tuple):
            return [row for pair in result for row in _patches(self._sample(steps, pair))]
        return self._sample(steps, result)

    def _mix(self, step: Step, results: list[Any]) -> list[Any]:
        origins = [index for index, result in enumerate(results) for _ in flattened(result)]
        if not origins:
            return results
        rows = iter(self.mixer(step, flattened(results), self._collator(origins)))
        return [regrouped(result, rows) for result in results]

    def _collator(self, origins: Sequence[int]) -> Collator:
        def label(row: int) -> str:
            return self.describe(origins[row])

        context, layout = self.tracer.context, self.options.memory_format
        return Collator(context, self.tracks, layout, label, self.tracer.resized_by, self.mixer.stacked)

    def _pair(self, steps: Sequence[Step], sample: tuple[Any, ...]) -> Any:
        """Run `(image, class, ...)`. The chain is for the image; MONAI would try it on the class too."""
        make, run = getattr(sample, "_make", tuple), partial(self.tracer, steps, self.chain)
        if any(map(_is_image, sample[1:])) and _is_random(self.chain):
            raise ValueError(
                f"{self.tracer.label()} is a tuple of several images, and a random chain would draw anew for each, so "
                "they would no longer line up. Use dictionaries and dictionary transforms."
            )
        first, rest = run(sample[0]), [run(item) if _is_image(item) else item for item in sample[1:]]
        if not isinstance(first, list):
            return make([first, *rest])
        patches = [item if isinstance(item, list) and volumes_in(item) else [item] * len(first) for item in rest]
        return [make(row) for row in zip(first, *patches, strict=True)]

    def collate(self, results: Sequence[Any], collate_fn: Callable[..., Any] | None = None) -> Any:
        """The batch of what `draw` gave, in memory of its own. `list_data_collate` is fused with the chain."""
        context = self.tracer.context
        if collate_fn not in (None, list_data_collate):
            return collate_fn([materialize(result, context, "", self.tracks) for result in results])
        rows, origins = list(results), list(range(len(results)))
        if isinstance(results[0], list):
            origins = [index for index, result in enumerate(results) for _ in _patches(result)]
            rows = [row for result in results for row in _patches(result)]
        if not rows:
            raise ValueError("The chain left no sample in this batch: it returned an empty list for each.")
        batch = self._collator(origins)(rows)
        return _beside_images(batch) if isinstance(rows[0], tuple) else batch


def run_alone(
    lowering: Callable[..., None], transform: Any, sample: Any, finish: Callable[..., Any] = materialize
) -> Any:
    """Apply one of our own transforms to one sample through its `lowering`. Other keys are passed on as they are."""
    call = Call(transform, sample, Context())
    lowering(transform, call)
    if call.keys is None:
        return finish(call.data, call.context)

    def finished(data: dict[Any, Any]) -> dict[Any, Any]:
        return {key: finish(item, call.context) if type(item) is Volume else item for key, item in data.items()}

    return [finished(patch) for patch in call.data] if isinstance(call.data, list) else finished(call.data)


def _patches(result: Any) -> list[Any]:
    return result if isinstance(result, list) else [result]


def _is_image(item: Any) -> bool:
    with plain_torch():
        return isinstance(item, torch.Tensor | np.ndarray | Volume) and item.ndim > 2


def _is_random(transform: Any) -> bool:
    if type(transform) is mt.Compose:
        return any(map(_is_random, transform.transforms))
    return isinstance(transform, mt.Randomizable)


def _beside_images(columns: Any) -> Any:
    """Move the classes of an `(image, class)` batch to the device of its images."""
    images = columns[0].values() if isinstance(columns[0], Mapping) else columns[:1]
    with plain_torch():
        device = next((one.device for one in images if isinstance(one, torch.Tensor) and not one.is_cpu), None)
    if device is None:
        return columns

    def moved(column: Any) -> Any:
        if not isinstance(column, torch.Tensor):
            return column
        column = column.to(supported_dtype(column.dtype, device))
        return transfer.upload([column], device)[0] if type(column) is torch.Tensor else column.to(device)

    return getattr(columns, "_make", list)([columns[0], *map(moved, columns[1:])])
