"""Take a private copy of a user's chain apart into numbered steps."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from monai.transforms import Compose, LoadImage, LoadImaged, RandomizableTrait

from monai_gpu.engine.steps import is_plain
from monai_gpu.tracing.chains import steps_in
from monai_gpu.tracing.clone import clone_chain
from monai_gpu.transforms.device import Boundary
from monai_gpu.utils.devices import DeviceLike, resolve_device
from monai_gpu.utils.errors import InputError, name_step, one_line

Step = Callable[..., Any]
READERS = (LoadImage, LoadImaged)


def flat_copy(transforms: Step | Sequence[Step]) -> Compose:
    """A copy of the chain that runs eagerly, with plain nested ``Compose`` objects opened."""
    chain = clone_chain(transforms if callable(transforms) else list(transforms))
    if not is_plain(chain):
        chain = Compose(chain)
    chain = as_monais(chain)
    chain.lazy = False
    return with_steps(chain, _open(chain))


def as_monais(step: Any) -> Any:
    """A private `step` with MONAI's ``Compose`` wherever it has ours, or both sides of a check would be fused."""
    if not isinstance(step, Compose):
        return step
    steps = tuple(map(as_monais, step.transforms))
    if is_plain(step) and type(step) is not Compose:
        step = Compose(None, step.map_items, step.unpack_items, step.log_stats, step.lazy, step.overrides)
    step.transforms = steps
    return step


def _open(chain: Compose) -> Iterator[Step]:
    for step in chain.transforms:
        if is_plain(step) and (step.map_items, step.unpack_items) == (chain.map_items, chain.unpack_items):
            yield from _open(step)
        else:
            yield step


def with_steps(chain: Compose, steps: Iterable[Step]) -> Compose:
    """A chain with the options of ``chain`` and other steps. Constructing one would reseed them."""
    other = clone_chain(chain)
    other.transforms = tuple(steps)
    return other


def map_steps(step: Any, change: Callable[[Step], Step]) -> Any:
    """``step`` with ``change`` applied to each step inside it, in new chains."""
    if isinstance(step, Compose):
        return with_steps(step, (map_steps(inner, change) for inner in step.transforms))
    return change(step)


def first_random(chain: Compose) -> int:
    """Where MONAI's caches stop: at the first random step or boundary, else at the end."""
    index = chain.get_index_of_first(lambda step: isinstance(step, RandomizableTrait))
    return len(chain.transforms) if index is None else index


def place_boundaries(chain: Compose, device: DeviceLike) -> torch.device:
    """Point the chain's boundaries at ``device``, or at the first one's own if that is None, and return it."""
    boundaries = [step for step in steps_in(chain) if isinstance(step, Boundary)]
    try:
        device = resolve_device(boundaries[0].device if device is None and boundaries else device)
    except RuntimeError as error:
        raise InputError(
            f"{name_step(boundaries[0], with_keys=False)}: {one_line(error)} The device option overrides it."
        ) from error
    for boundary in boundaries:
        boundary.device = device
    return device


def run_steps(chain: Compose, data: Any, where: str, start: int = 0, end: int | None = None) -> list[Any]:
    """Return the samples that some steps make in MONAI. A failure names ``where`` and the step."""
    for index in range(len(chain.transforms))[start:end]:
        try:
            data = chain(data, start=index, end=index + 1)
        except Exception as error:  # a user's step can raise anything
            step = name_step(chain.transforms[index], with_keys=False)
            is_unread = _file_of(data) and not any(isinstance(one, READERS) for one in steps_in(chain))
            hint = "; if that is an image, start with LoadImaged" if is_unread else ""
            raise InputError(f"{where}: step {index}, {step}, fails on it: {one_line(error)}{hint}") from error
    return data if isinstance(data, list) else [data]


def describe_item(item: Any, index: int) -> str:
    """The item's first file, else its position."""
    return _file_of(item) or f"item {index}"


def _file_of(item: Any) -> str | None:
    values = item.values() if isinstance(item, Mapping) else [item]
    parts = (part for value in values for part in (value if isinstance(value, (list, tuple)) else [value]))
    return next((str(part) for part in parts if isinstance(part, (str, os.PathLike))), None)
