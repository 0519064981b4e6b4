"""The steps from the boundary on, as one epoch's private, seeded chains."""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from monai.transforms import Compose

from monai_gpu.batch.chain import Chain
from monai_gpu.batch.global_draws import GlobalDraws
from monai_gpu.batch.single.compose import fusing
from monai_gpu.batch.steps import bind, is_plain
from monai_gpu.data.datasets.cuts import Cut
from monai_gpu.data.datasets.seeding import Place, Seeder
from monai_gpu.data.datasets.split import SplitDataset
from monai_gpu.tracing.clone import Cloner
from monai_gpu.tracing.reading import can_trace
from monai_gpu.transforms.device import Boundary, CopyToDevice, CopyToDeviced
from monai_gpu.utils.arrays import is_numeric
from monai_gpu.utils.devices import DeviceLike, resolve_device
from monai_gpu.utils.errors import add_context

DeviceTransform = Callable[..., Any] | Sequence[Callable[..., Any]] | None


class Tail:
    """A clone of the steps of a chain from ``cut.start`` on. They get the seeds they would get in the whole chain.

    Args:
        cut: the chain. If the tail does not start with a boundary, one is made to fit each batch.
        device: where it runs.
        number: tells this tail's random streams from those of the dataset and of other tails.
        clone: the one that all tails of the epoch use.

    Attributes:
        shares: whether it has a random step of an earlier tail.
        pairs: the user's transforms that it cloned, with their clones.
        R: stands in for the global generators. It is restored or seeded in place, never replaced.
    """

    def __init__(self, cut: Cut, device: torch.device, number: int, clone: Cloner) -> None:
        self.cut, known = cut, len(clone.pairs)
        self._whole = clone(cut.chain)
        self.shares, self.pairs = clone.shares, clone.pairs[known:]
        self.steps = tuple(self._whole.transforms[cut.start :])
        self._seeder = Seeder([(self._whole, cut.place)], salt=number + 1)
        self.boundary = self.steps[0] if self.steps and isinstance(self.steps[0], Boundary) else None
        self.map_items = int(self._whole.map_items)
        self.device, self._number = device, number
        self.R = np.random.RandomState(0)
        self._global_draws = GlobalDraws(self.R)
        self._chains: dict[tuple[Hashable, ...] | None, Chain] = {}
        if self.boundary is not None:
            self.boundary.device = self.device

    def seed_epoch(self, seed: int) -> None:
        self._seeder.seed(seed)
        self.R.seed([*divmod(seed, 1 << 32), self._number])

    def seed_item(self, seed: int) -> None:
        self._seeded_by_items.set_random_state(seed=seed)

    @cached_property
    def _seeded_by_items(self) -> Compose:
        return fusing(self._whole).flatten() if self.cut.reseeds else self._whole

    def inputs(self, samples: list[Any]) -> list[Any]:
        """What the steps get. In a chain that the loader cut, they take a tuple for a list, as in MONAI."""
        if self.cut.reason and self.steps and self.map_items and not self.cut.adds_class:
            return [list(sample) if isinstance(sample, tuple) else sample for sample in samples]
        return samples

    def chain(self, samples: Sequence[Any], spares: bool = False) -> Chain:
        """The boundary and the steps after it. With `spares`, NumPy arrays that no step names stay as they are."""
        if spares and not self.steps:
            return self._unbounded
        keys = None if self.boundary is not None else _keys_to_copy(samples, bool(self.steps), self.cut)
        if spares and keys and (named := self._unbounded.keys):
            arrays = {key for sample in _flat(samples) for key, value in sample.items() if type(value) is np.ndarray}
            keys = tuple(key for key in keys if key in named or key not in arrays)
        if keys not in self._chains or not self._chains[keys].is_current():
            steps = self.steps if self.boundary is not None else (self._copy_of(keys), *self.steps)
            self._chains[keys] = Chain(_with_steps(self._whole, steps), self._global_draws)
        return self._chains[keys]

    @cached_property
    def _unbounded(self) -> Chain:
        return Chain(_with_steps(self._whole, self.steps), self._global_draws)

    @cached_property
    def copy_only(self) -> Chain:
        """A chain that moves what this one moves, and does nothing else."""
        keys = self.boundary.keys if isinstance(self.boundary, CopyToDeviced) else None
        return Chain(_with_steps(self._whole, (self._copy_of(keys),)))

    def _copy_of(self, keys: tuple[Hashable, ...] | None) -> Boundary:
        return CopyToDeviced(keys, self.device, allow_missing_keys=True) if keys else CopyToDevice(self.device)


def tails_for(split: SplitDataset, device_transform: DeviceTransform, device: DeviceLike) -> list[Tail]:
    """One tail for each cut, all on the device that is meant in the calling thread."""
    cuts = cuts_for(split, device_transform)
    boundaries = [step for cut in cuts for step in cut.chain.transforms[cut.start :][:1] if isinstance(step, Boundary)]
    clone = Cloner()
    return [Tail(cut, choose_device(boundaries, device), number, clone) for number, cut in enumerate(cuts)]


def must_take_turns(tails: Sequence[Tail]) -> bool:
    """Whether tails must get a batch's items in order, to draw as MONAI does. One that mixes needs all at once."""
    return any(tail.shares for tail in tails) and not any(bind(step).mixes for tail in tails for step in tail.steps)


def cuts_for(split: SplitDataset, device_transform: DeviceTransform) -> list[Cut]:
    """The split's cuts, or the one that makes ``device_transform`` the end of the dataset's chain."""
    if device_transform is None:
        return split.cuts
    if split.cuts:
        raise ValueError(
            "The dataset's chain has a CopyToDevice step and device_transform is given too, so it is unclear where the "
            "device's steps start. Put them all after the CopyToDevice step, or all in device_transform."
        )
    if is_plain(device_transform):
        chain, steps = device_transform, tuple(device_transform.transforms)
    else:
        chain = Compose()  # `Compose(steps)` would reseed the user's objects
        steps = tuple(device_transform) if isinstance(device_transform, list | tuple) else (device_transform,)
    if not all(map(callable, steps)):
        raise TypeError(f"device_transform must be a transform, a Compose or a list of them, not {device_transform!r}.")
    head: tuple[Any, ...] = ()
    place = Place(offset=None) if split.chains else Place()
    if len(split.chains) == 1 and is_plain(split.chains[0][0]):
        head, place = tuple(split.chains[0][0].transforms), split.chains[0][1]
    return [Cut(_with_steps(chain, (*head, *steps)), len(head), place)]


def choose_device(boundaries: Sequence[Boundary], device: DeviceLike) -> torch.device:
    """The one device that the boundaries and the loader's ``device`` argument name. None leaves it to the others."""
    named = {type(boundary).__name__: boundary.device for boundary in boundaries if boundary.device is not None}
    asked = [boundary.device for boundary in boundaries] + [device]
    try:
        devices = {resolve_device(one) for one in asked if one is not None} or {resolve_device(None)}
    except RuntimeError as error:
        add_context(error, f"in {', '.join(named) or 'ThreadDataLoader'}")
        raise
    if len(devices) > 1:
        raise ValueError(
            f"A loader fills one device, but {' and '.join(sorted(map(str, devices)))} were asked for. Name the device "
            "once, in the chain's CopyToDevice step or as the loader's `device`, and leave the others None."
        )
    return devices.pop()


def _with_steps(chain: Compose, steps: tuple[Any, ...]) -> Compose:
    twin = copy.copy(chain)
    twin.transforms = steps
    return twin


def _flat(samples: Sequence[Any]) -> list[Any]:
    return [sample for item in samples for sample in (item if isinstance(item, list) else [item])]


def _keys_to_copy(samples: Sequence[Any], has_steps: bool, cut: Cut) -> tuple[Hashable, ...] | None:
    """The keys under which `samples` hold arrays, or None if they are no dictionaries."""
    if not (flat := _flat(samples)):
        return None
    if isinstance(flat[0], Mapping):
        # Precomputed crop centres ("label_fg_indices") are for the host to choose from.
        found = {key: None for sample in flat for key, value in sample.items() if can_trace(value) or is_numeric(value)}
        keys = tuple(key for key in found if not str(key).endswith("_indices"))
        if not keys and cut.reason is None:
            raise ValueError(f"device_transform needs tensors or arrays, but none of {list(flat[0])} is one.")
        return keys
    if isinstance(flat[0], tuple) and has_steps:
        image, *others = (tuple(getattr(part, "shape", ())) for part in flat[0])
        if len(image) == 3 and image[1:] in others:  # a 2D mask without a channel axis would pass for a class
            raise ValueError(
                "device_transform applies to the image in a tuple, so the mask beside it would no longer match. Return "
                'dictionaries such as {"image": ..., "label": ...} and use dictionary transforms.'
            )
    return None
