"""The states of random generators of every kind, as plain values that can be compared and stored."""

from __future__ import annotations

import ctypes
import random
import struct
from array import array
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch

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
