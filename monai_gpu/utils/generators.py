"""The states of random generators of every kind, as plain values that can be compared and stored."""

from __future__ import annotations

import ctypes
import random
import struct
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch

from monai_gpu.utils.objects import attributes_of, by_name, reach

State = tuple[Any, ...]
"""The kind of generator, and then what that kind needs."""

GLOBAL: dict[str, Any] = {
    "random": random._inst,
    "numpy.random": np.random.mtrand._rand,
    "torch": torch.default_generator,
}
_KINDS = frozenset({random.Random, np.random.RandomState, np.random.Generator, torch.Generator})
_TWISTER = struct.Struct("<624Ii")  # MT19937's key and position
_SPARE = struct.Struct("<i4xd")  # whether `RandomState` has a normal deviate left over, and its value


def is_generator(value: Any) -> bool:
    return type(value) in _KINDS


def state_of(generator: Any) -> State:
    if isinstance(generator, torch.Generator):
        return "torch", generator.get_state().numpy().tobytes()
    if isinstance(generator, random.Random):
        version, words, spare = generator.getstate()
        return "random", array("I", words).tobytes(), version, spare
    if isinstance(generator, np.random.Generator):
        return "Generator", _with_lists(generator.bit_generator.state)
    state = generator.get_state(legacy=False)
    if state["bit_generator"] != "MT19937":
        return "RandomState", _with_lists(state)
    twister = state["state"]["key"].tobytes() + struct.pack("<i", state["state"]["pos"])
    return "MT19937", twister, _SPARE.pack(state["has_gauss"], state["gauss"])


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
    else:
        *key, position = _TWISTER.unpack(data)
        generator.set_state((kind, key, position, *_SPARE.unpack(rest[0])))


def from_state(state: State) -> Any:
    """A new generator that is in `state`."""
    kind, data = state[:2]
    generator: Any
    if kind in ("Generator", "RandomState"):
        bits = getattr(np.random, data["bit_generator"])()
        generator = np.random.Generator(bits) if kind == "Generator" else np.random.RandomState(bits)
    else:
        generator = {"torch": torch.Generator, "random": random.Random, "MT19937": np.random.RandomState}[kind]()
    set_state(generator, state)
    return generator


def seeded_state(name: str, seed: int) -> State:
    """The state that seeding would give the global generator `name`."""
    kind = type(GLOBAL[name])
    return state_of(kind().manual_seed(seed) if name == "torch" else kind(seed))


def global_states() -> dict[str, State]:
    return {name: state_of(generator) for name, generator in GLOBAL.items()}


@contextmanager
def globals_at(states: Mapping[str, State]) -> Iterator[None]:
    """Put the named global generators into `states` for the block, and then back."""
    before = {name: state_of(GLOBAL[name]) for name in states}
    try:
        for name, state in states.items():
            set_state(GLOBAL[name], state)
        yield
    finally:
        for name, state in before.items():
            set_state(GLOBAL[name], state)


class Slot(NamedTuple):
    """Where a generator is held: in an attribute, which seeding may give another one, or with `key` None as it is."""

    holder: Any
    key: str | None

    @property
    def generator(self) -> Any:
        return self.holder if self.key is None else getattr(self.holder, self.key)


def slots_in(parts: Iterable[Any]) -> dict[str, Slot]:
    """The generators among `parts` and their attributes, but for the global ones, by names such as "RandFlip 2.R"."""
    parts = list(parts)
    held = {id(part): keys for part in parts if (keys := generator_keys(part))}
    named = by_name(part for part in parts if id(part) in held)
    slots = {f"{name}.{key}": Slot(part, key) for name, part in named.items() for key in held[id(part)]}
    known = {id(slot.generator) for slot in slots.values()}.union(map(id, GLOBAL.values()))
    loose = by_name(part for part in parts if is_generator(part) and id(part) not in known)
    return slots | {name: Slot(generator, None) for name, generator in loose.items()}


def generator_keys(part: Any) -> list[str]:
    """The attributes of `part` that are generators. Until it is seeded, a MONAI transform has its class's `R`."""
    attributes = attributes_of(part)
    keys = [key for key, value in attributes.items() if type(value) in _KINDS and value not in GLOBAL.values()]
    return [*keys, "R"] if "R" not in attributes and is_generator(getattr(type(part), "R", None)) else keys


@contextmanager
def generators_kept(*roots: Any) -> Iterator[None]:
    """Put the global generators, and all that `roots` reach, back as they were after the block."""
    slots = [(slot, slot.generator, state_of(slot.generator)) for slot in slots_in(reach(roots)).values()]
    try:
        with globals_at(global_states()):
            yield
    finally:
        for slot, generator, state in slots:
            if slot.generator is not generator:
                setattr(slot.holder, str(slot.key), generator)
            set_state(generator, state)


def state_reader(generator: Any) -> Callable[[], State]:
    """`state_of(generator)` for every batch: it copies a `RandomState`'s memory, as `get_state` is very slow."""
    bits: Any = generator._bit_generator if type(generator) is np.random.RandomState else None
    if type(bits) is not np.random.MT19937 or (offset := _spare_offset()) is None:
        return lambda: state_of(generator)
    twister = (ctypes.c_char * _TWISTER.size).from_address(bits.ctypes.state_address)
    spare = (ctypes.c_char * _SPARE.size).from_address(id(generator) + offset)

    def read(owners: Any = (generator, bits)) -> State:
        return "MT19937", twister.raw, spare.raw

    return read


@cache
def _spare_offset() -> int | None:
    """Where a `RandomState` keeps its spare deviate, if its memory reads as `state_of` says."""
    probe = np.random.RandomState(0)
    probe.standard_normal()
    _, twister, spare = state_of(probe)
    offset = ctypes.string_at(id(probe), type(probe).__basicsize__).find(spare)
    readable = ctypes.string_at(probe._bit_generator.ctypes.state_address, _TWISTER.size) == twister
    return offset if readable and offset >= 0 else None


def _with_lists(state: Any) -> Any:
    if isinstance(state, dict):
        return {name: _with_lists(part) for name, part in state.items()}
    return state.tolist() if isinstance(state, np.ndarray | np.generic) else state
