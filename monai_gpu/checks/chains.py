"""Take a private copy of a user's chain apart into numbered steps."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from monai.transforms import Compose, LoadImage, LoadImaged, RandomizableTrait

from monai_gpu.engine.steps import is_plain
from monai_gpu.tracing.chains import steps_in
from monai_gpu.tracing.clone import clone_chain
from monai_gpu.transforms.device import Boundary
from monai_gpu.utils.devices import DeviceLike, resolve_device
from monai_gpu.utils.errors import InputError, name_step, one_line
from monai_gpu.utils.nested import leaves

Step = Callable[..., Any]
READERS = (LoadImage, LoadImaged)


def flat_copy(transforms: Step | Sequence[Step]) -> Compose:
    """A copy of the chain that runs eagerly, with plain nested ``Compose`` objects opened."""
    chain = clone_chain(transforms if callable(transforms) else list(transforms))
    chain = as_monais(chain if is_plain(chain) else Compose(chain))
    chain.lazy = False
    return with_steps(chain, _open(chain))


def as_monais(step: Any) -> Any:
    """`step` with MONAI's ``Compose`` wherever it has ours, or both sides of a check would be fused."""
    if not isinstance(chain := step, Compose):
        return step
    if is_plain(step) and type(step) is not Compose:
        chain = Compose(None, step.map_items, step.unpack_items, step.log_stats, step.lazy, step.overrides)
    return with_steps(chain, map(as_monais, step.transforms))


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


def place_boundaries(steps: Iterable[Step], device: DeviceLike) -> torch.device:
    """Point the boundaries among `steps` at ``device``, or at the first one's own if that is None, and return it."""
    boundaries = [step for step in steps if isinstance(step, Boundary)]
    try:
        device = resolve_device(boundaries[0].device if device is None and boundaries else device)
    except RuntimeError as error:
        name = type(boundaries[0]).__name__
        raise InputError(f"{name}: {one_line(error)} The device option overrides it.") from error
    for boundary in boundaries:
        boundary.device = device
    return device


def run_steps(chain: Compose, data: Any, where: str, end: int | None = None) -> list[Any]:
    """Return the samples that the steps before `end` make in MONAI. A failure names ``where`` and the step."""
    for index in range(len(chain.transforms))[:end]:
        try:
            data = chain(data, start=index, end=index + 1)
        except Exception as error:  # a user's step can raise anything
            step = name_step(chain.transforms[index], with_keys=False)
            is_unread = file_of(data) and not any(isinstance(one, READERS) for one in steps_in(chain))
            hint = "; if that is an image, start with LoadImaged" if is_unread else ""
            raise InputError(f"{where}: step {index}, {step}, fails on it: {one_line(error)}{hint}") from error
    return data if isinstance(data, list) else [data]


def file_of(item: object) -> str | None:
    """The first file that an item of a dataset names."""
    return next((str(part) for part in leaves(item, subclasses=True) if isinstance(part, str | os.PathLike)), None)
