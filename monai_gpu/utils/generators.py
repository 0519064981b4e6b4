"""The states of random generators of every kind, as plain values that can be compared and stored."""

from __future__ import annotations

import ctypes
import random
import struct
from array import array
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from monai_gpu.utils.objects import attributes_of, by_name, map_leaves, reach

State = tuple[Any, ...]
"""The kind of generator, and then what that kind needs."""

GLOBAL: dict[str, Any] = {
    "random": random.seed.__self__,  # type: ignore[attr-defined]
    "numpy.random": np.random.random_sample.__self__,  # type: ignore[attr-defined]
    "torch": torch.default_generator,
}
_KINDS = frozenset({random.Random, np.random.RandomState, np.random.Generator, torch.Generator})
_TWISTER = struct.Struct("<624Ii")  # MT19937's key and position
_SPARE = struct.Struct("<i4xd")  # whether `RandomState` has a normal deviate left over, and its value
_NO_SPARE = _SPARE.pack(0, 0.0)
_Twister = ctypes.c_char * _TWISTER.size


def is_generator(value: Any) -> bool:
    return type(value) in _KINDS


def state_of(generator: Any) -> State:
    if isinstance(generator, torch.Generator):
        device = () if generator.device.type == "cpu" else (generator.device.type,)
        return "torch", generator.get_state().numpy().tobytes(), *device
    if isinstance(generator, random.Random):
        version, words, spare = generator.getstate()
        return "random", array("I", words).tobytes(), version, spare
    if isinstance(generator, np.random.Generator):
        return "Generator", _with_lists(generator.bit_generator.state)
    state = generator.get_state(legacy=False)
    if state["bit_generator"] != "MT19937":
        return "RandomState", _with_lists(state)
    twister = state["state"]["key"].tobytes() + struct.pack("<i", state["state"]["pos"])
    return "MT19937", twister, _SPARE.pack(1, state["gauss"]) if state["has_gauss"] else _NO_SPARE


def own_state(generator: Any) -> State:
    """`state_of` a generator that no other thread uses, in a tenth of the time that NumPy's `get_state` takes.

    The twister is read through NumPy's ctypes interface.
    """
    if (twister := _twister_of(generator)) is None:
        return state_of(generator)
    if (spare := _take_spare(generator, twister)) is None:
        return "MT19937", twister.raw, _NO_SPARE
    set_state(generator, state := ("MT19937", twister.raw, _SPARE.pack(1, spare)))
    return state


def _take_spare(generator: np.random.RandomState, twister: Any) -> float | None:
    """Normal deviates are made in pairs. One that leaves the twister unmoved was left over."""
    key, deviate = twister.raw, generator.standard_normal()
    if twister.raw == key:
        return deviate
    generator.standard_normal()
    twister.raw = key
    return None


def set_state(generator: Any, state: State) -> None:
    kind, data, *rest = state
    if kind == "torch":
        generator.set_state(torch.frombuffer(bytearray(data), dtype=torch.uint8))
    elif kind == "random":
        generator.setstate((rest[0], tuple(array("I", data)), rest[1]))
    elif kind == "Generator":
        generator.bit_generator.state = data
    elif kind == "RandomState":
        generator.set_state(data)
    elif rest[0] == _NO_SPARE and (twister := _twister_of(generator)) is not None:
        _take_spare(generator, twister)
        twister.raw = data
    else:
        *key, position = _TWISTER.unpack(data)
        generator.set_state((kind, key, position, *_SPARE.unpack(rest[0])))


def _twister_of(generator: Any) -> Any:
    bits = getattr(generator, "_bit_generator", None) if type(generator) is np.random.RandomState else None
    if type(bits) is not np.random.MT19937 or generator is GLOBAL["numpy.random"]:
        return None
    return _Twister.from_address(bits.ctypes.state_address)


def from_state(state: State) -> Any:
    """A new generator that is in `state`."""
    kind, data, *rest = state
    generator: Any
    if kind in ("Generator", "RandomState"):
        bits = getattr(np.random, data["bit_generator"])()
        generator = np.random.Generator(bits) if kind == "Generator" else np.random.RandomState(bits)
    elif kind == "MT19937":
        generator = np.random.RandomState(np.random.MT19937(_NoSeed()))  # type: ignore[arg-type]
    else:
        generator = torch.Generator(*rest) if kind == "torch" else random.Random()
    set_state(generator, state)
    return generator


def copy_of(generator: Any) -> Any:
    """A generator that draws what this one would. A global one is not copied."""
    return generator if holds_global_generator(generator) else from_state(state_of(generator))


class _NoSeed(np.random.bit_generator.ISeedSequence):
    """Saves the time of seeding a generator whose state is set next."""

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> Any:
        return [1] * n_words


def reseed(generator: Any, seed: int) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    else:
        generator.seed(seed)


def seeded_state(name: str, seed: Any) -> State:
    """The state that seeding would give the global generator `name`."""
    reseed(generator := type(GLOBAL[name])(), seed)
    return state_of(generator)


def global_states() -> dict[str, State]:
    return {name: state_of(generator) for name, generator in GLOBAL.items()}


class Slot(NamedTuple):
    """Where a generator is held: in an attribute, which seeding may give another one, or with `key` None as it is."""

    holder: Any
    key: str | None

    @property
    def generator(self) -> Any:
        return self.holder if self.key is None else getattr(self.holder, self.key)

    @property
    def is_own(self) -> bool:
        """False for a transform that still has the generator of its class."""
        return self.key is None or self.key in vars(self.holder)


Slots = Mapping[str, Slot]
GLOBAL_SLOTS: Slots = {name: Slot(generator, None) for name, generator in GLOBAL.items()}
_GLOBAL_IDS = frozenset(map(id, GLOBAL.values()))


def slots_in(parts: Iterable[Any]) -> dict[str, Slot]:
    """The generators among `parts` and their attributes, but for the global ones, by names such as "RandFlip 2.R"."""
    parts = list(parts)
    held = {id(part): keys for part in parts if (keys := generator_keys(part))}
    named = by_name(part for part in parts if id(part) in held)
    slots = {f"{name}.{key}": Slot(part, key) for name, part in named.items() for key in held[id(part)]}
    known = {id(slot.generator) for slot in slots.values()} | _GLOBAL_IDS
    loose = by_name(part for part in parts if is_generator(part) and id(part) not in known)
    return slots | {name: Slot(generator, None) for name, generator in loose.items()}


def generator_keys(part: Any) -> list[str]:
    """The attributes of `part` that are generators. Until it is seeded, a MONAI transform has its class's `R`."""
    attributes = attributes_of(part)
    keys = [key for key, value in attributes.items() if type(value) in _KINDS and id(value) not in _GLOBAL_IDS]
    return [*keys, "R"] if "R" not in attributes and is_generator(getattr(type(part), "R", None)) else keys


def holds_global_generator(part: Any) -> bool:
    return id(part) in _GLOBAL_IDS


class Turn:
    """Puts the generators in `slots` into `states` of its own for each `with` block, and afterwards back.

    Attributes:
        states: where they were when the last block ended. Those without one start from where they are.
    """

    def __init__(self, slots: Slots, states: Mapping[str, State] | None = None) -> None:
        self.slots, self.states = dict(slots), dict(states or {})

    def __enter__(self) -> None:
        self._outer = [(slot, slot.generator, state_of(slot.generator)) for slot in self.slots.values()]
        for name, state in self.states.items():
            set_state(self.slots[name].generator, state)

    def __exit__(self, *error: object) -> None:
        self.states = {name: state_of(slot.generator) for name, slot in self.slots.items()}
        for slot, generator, state in self._outer:
            if slot.generator is not generator:
                setattr(slot.holder, str(slot.key), generator)
            set_state(generator, state)


def globals_at(states: Mapping[str, State]) -> Turn:
    """Put the named global generators into `states` for a block, and then back."""
    return Turn({name: GLOBAL_SLOTS[name] for name in states}, states)


def generators_kept(*roots: Any) -> Turn:
    """Put the global generators, and all that `roots` reach, back as they were after the block."""
    return Turn({**GLOBAL_SLOTS, **slots_in(reach(roots))})


def _with_lists(state: Any) -> Any:
    return map_leaves(lambda part: part.tolist() if isinstance(part, np.ndarray | np.generic) else part, state)
