"""The steps from the boundary on, as the main process runs them for one worker."""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from importlib.util import find_spec
from typing import Any

import torch

from monai_gpu.data.datasets.chains import DatasetChain, leaves_of
from monai_gpu.data.datasets.copies import Copies
from monai_gpu.data.datasets.marks import Marker, Marks, Stateful, restore
from monai_gpu.data.datasets.plan import Plan
from monai_gpu.engine.engine import Chain
from monai_gpu.tracing.reading import can_trace
from monai_gpu.tracing.registry import LOWERINGS
from monai_gpu.transforms.device import Boundary, CopyToDevice, CopyToDeviced
from monai_gpu.utils.arrays import is_numeric
from monai_gpu.utils.devices import DeviceLike, resolve_device
from monai_gpu.utils.errors import add_context
from monai_gpu.utils.generators import GLOBAL_SLOTS, State, Turn, own_state
from monai_gpu.utils.objects import Opaque

TAIL_GLOBALS = {f"tail {name}": slot for name, slot in GLOBAL_SLOTS.items()}


class Tails(Opaque):
    """The tails of all chains, with one worker's settings and generators.

    Args:
        plan: the epoch's.
        copies: the steps.
        marks: to go on from. With None, no marks are made either.
        own_globals: the states that the global generators have for the user's code after the boundary. With None,
            that shares them with the loop.

    Attributes:
        turn: to enter around the user's code, and only in the loop's thread.
        reached: all marks so far, which may be ahead of the loop.
    """

    def __init__(
        self, plan: Plan, copies: Copies, marks: Marks | None = None, own_globals: Mapping[str, State] | None = None
    ) -> None:
        self._plan, self._copies, self._marker = plan, copies, None if marks is None else Marker()
        self._starts, self.reached = dict(marks or {}), dict(marks or {})
        self._begun: set[str] = set()
        self._prepared: dict[int, Stateful] = {}
        self._chains: dict[tuple[int, Hashable], Chain] = {}
        self._globals = Stateful({} if own_globals is None else dict(TAIL_GLOBALS))
        shared = Stateful().add(self._globals)
        for chain in plan.cut_chains if copies.seeds else ():
            for place in chain.tail:
                shared.add(Stateful() if chain.copied[place] else chain.stateful[place])
        self.turn = Turn(shared.slots, {f"tail {name}": state for name, state in (own_globals or {}).items()})
        self.start_globals(self._starts)

    def start_globals(self, states: Mapping[str, State]) -> None:
        self.turn.states |= {name: states[name] for name in self._globals.slots if name in states}

    def start_from(self, starts: Marks) -> None:
        """Take the states that the worker's own tails had when they first stopped."""
        self._starts |= {name: state for name, state in starts.items() if name not in self.reached}

    def stateful(self, number: int) -> Stateful:
        """What may change in a tail. The first call seeds it."""
        if number not in self._prepared:
            chain = self._plan.chains[number]
            own = self._copies.stateful(chain, chain.tail)  # the user's own keepers serve all workers, and need no mark
            keepers = {name: one for name, one in own.keepers.items() if one is not self._plan.stateful.keepers[name]}
            stateful = self._prepared[number] = Stateful(own.slots, keepers)
            names = [*stateful.slots, *(name for name in list(self._starts) if stateful.keepers and ":" in name)]
            restore(
                {name: self._starts[name] for name in names if name in self._starts and name not in self._begun},
                stateful,
            )
            self._begun.update(stateful.slots)
            if self._marker is not None:
                self._marker.follow(stateful)
        return self._prepared[number]

    def mark(self, numbers: Iterable[int]) -> Marks:
        """What has changed in these tails."""
        marks: Marks = {}
        for number in numbers if self._marker is not None else ():
            marks |= self._marker(self.stateful(number))  # type: ignore[misc]
        self.reached |= marks
        return marks

    def mark_globals(self) -> Marks:
        return {name: self.turn.states[name] for name in self._globals.slots}

    def checkpoint(self, numbers: Iterable[int]) -> Callable[[], None]:
        """A function that takes the generators of these tails back to where they are now."""
        stateful = Stateful({name: slot for number in numbers for name, slot in self.stateful(number).slots.items()})
        states = {name: own_state(slot.generator) for name, slot in stateful.slots.items()}
        return lambda: restore(states, stateful)

    def seed_item(self, number: int, seed: int) -> None:
        chain = self._plan.chains[number]
        self._copies.span(chain, chain.tail).set_random_state(seed=seed)

    def chain(self, number: int | None, samples: list[Any], device: torch.device) -> tuple[Chain, list[Any]]:
        """The chain that finishes `samples` on `device`, and the samples as it takes them.

        With `number` None they are of a member without a boundary, and are only copied so that they join the batch.
        """
        chain = self._plan.cut_chains[0] if number is None else self._plan.chains[number]
        assert chain.cut is not None
        is_automatic, boundary = chain.cut.is_automatic, chain.boundary
        if number is not None and is_automatic and chain.tail and chain.compose.map_items and not chain.cut.with_class:
            samples = [list(one) if isinstance(one, tuple) else one for one in samples]  # as MONAI's steps take it
        if boundary is not None or (is_automatic and device.type == "cpu"):
            keys = getattr(boundary, "keys", None)
        else:
            keys = _keys_to_copy(samples, chain)
        key = -1 if number is None else number, (keys, device)
        if key not in self._chains or not self._chains[key].is_current():
            if number is not None:
                self.stateful(number)
            twin = copy.copy(self._copies.span(chain, chain.tail))
            steps = list(twin.transforms[chain.start :]) if number is not None else []
            if steps and boundary is not None:
                steps[0] = copy.copy(steps[0])
                steps[0].device = device
            elif not (is_automatic and device.type == "cpu"):
                steps.insert(0, CopyToDeviced(keys, device, allow_missing_keys=True) if keys else CopyToDevice(device))
                steps[0].keeps_arrays = is_automatic
            twin.transforms = tuple(steps)
            self._chains[key] = Chain(twin)
        return self._chains[key], samples


def runs_in_the_loop(chain: DatasetChain) -> bool:
    """Whether the tail holds the user's code, or may call CuPy, which works on the default stream."""
    steps = [leaf for place in chain.tail for leaf in leaves_of(chain.steps[place])]
    lowerings = [LOWERINGS.get(type(step)) for step in steps]
    may_call_cupy = any(_may_call_cupy(step) for step in steps) and find_spec("cupy") is not None
    return not chain.has_copied_tail or any(one and one.on_batch for one in lowerings) or may_call_cupy


def _may_call_cupy(step: Any) -> bool:
    """MONAI has CuPy resample by splines, whose modes are numbers, and cuCIM do what SciPy does on the host."""
    modes = getattr(step, "mode", ())
    has_splines = any(isinstance(mode, int) for mode in (modes if isinstance(modes, tuple | list) else [modes]))
    return has_splines or type(step) not in LOWERINGS or ".post." in type(step).__module__


def choose_device(boundaries: Sequence[Boundary], device: DeviceLike) -> torch.device:
    """The one device that the boundaries and the loader's ``device`` argument name. None leaves it to the others."""
    named = {type(boundary).__name__: boundary.device for boundary in boundaries if boundary.device is not None}
    asked = [boundary.device for boundary in boundaries] + [device]
    try:
        devices = {resolve_device(one) for one in dict.fromkeys(asked) if one is not None} or {resolve_device(None)}
    except RuntimeError as error:
        add_context(error, f"in {', '.join(named) or 'the loader'}")
        raise
    if len(devices) > 1:
        raise ValueError(
            f"A loader fills one device, but {' and '.join(sorted(map(str, devices)))} were asked for. Name the device "
            "once, in the chain's CopyToDevice step or as the loader's `device`, and leave the others None."
        )
    return devices.pop()


def _keys_to_copy(samples: Sequence[Any], chain: DatasetChain) -> tuple[Hashable, ...] | None:
    """The keys under which `samples` hold arrays, or None if they are no dictionaries."""
    if not (flat := [sample for item in samples for sample in (item if isinstance(item, list) else [item])]):
        return None
    if isinstance(flat[0], Mapping):
        # Precomputed crop centres ("label_fg_indices") are for the host to choose from.
        found = {key: None for sample in flat for key, value in sample.items() if can_trace(value) or is_numeric(value)}
        keys = tuple(key for key in found if not str(key).endswith("_indices"))
        if not (keys or (chain.cut and chain.cut.is_automatic)):
            raise ValueError(f"device_transform needs tensors or arrays, but none of {list(flat[0])} is one.")
        return keys
    if isinstance(flat[0], tuple) and chain.tail and not (chain.cut and chain.cut.with_class):
        image, *others = (tuple(getattr(part, "shape", ())) for part in flat[0])
        if len(image) == 3 and image[1:] in others:  # a 2D mask without a channel axis would pass for a class
            raise ValueError(
                "device_transform applies to the image in a tuple, so the mask beside it would no longer match. Return "
                'dictionaries such as {"image": ..., "label": ...} and use dictionary transforms.'
            )
    return None
