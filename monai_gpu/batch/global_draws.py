"""Keeps a loader's steps off the global generators, which the training loop uses too, or tells that it cannot."""

from __future__ import annotations

import dis
import inspect
import pickle
import random
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import lru_cache, partial
from types import BuiltinMethodType, CodeType, FrameType, MethodType
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from monai_gpu.batch.order import draws_as_stock, is_monais, reach
from monai_gpu.batch.own_generators import OwnGenerators, draws_globally, redirect_libraries
from monai_gpu.utils.errors import name_step

_WATCHED_CALLS = 64  # of each of the user's steps
_TRACED_CALLS = 16  # of those, once the state of NumPy's or Python's generator has changed during one
_NUMPY, _PYTHON = np.random.rand.__self__, random.random.__self__  # type: ignore[attr-defined]


@dataclass(slots=True)
class _Step:
    """What is known of a step. It is held, so that its `id` stays its own."""

    transform: Any
    is_stock: bool
    to_watch: int
    to_trace: int | None = None


class GlobalDraws:
    """Stock steps that would use a global generator draw from `source`. The user's own code may rely on seeding one.

    Args:
        source: the only random state that outlasts a call.

    Attributes:
        found: a message for each step that was seen to use a global generator.
    """

    def __init__(self, source: np.random.RandomState) -> None:
        self.source = source
        self.found: list[str] = []
        self._steps: dict[int, _Step] = {}

    def around(self, transform: Any, reported: set[str]) -> AbstractContextManager[Any]:
        """The context for one call of `transform`. It warns of a global generator, unless that was `reported`."""
        if (step := self._steps.get(id(transform))) is None:
            step = self._steps[id(transform)] = _examine(transform)
        if step.is_stock:
            return OwnGenerators(self.source)
        return _watched(step, partial(self._warn, name_step(transform), reported)) if step.to_watch else nullcontext()

    def _warn(self, name: str, reported: set[str], owners: set[str]) -> None:
        if (topic := f"the draws of {name}") not in reported:
            reported.add(topic)
            self.found.append(
                f"{name} draws from {' and '.join(sorted(owners))} global generator. After the copy to the device it "
                "shares that with the training loop, so the draws of both depend on timing, and ranks with one seed "
                "get the same ones. Subclass MONAI's RandomizableTransform and draw from `self.R`, or move the step "
                "before the copy, where worker processes run it."
            )
            warnings.warn(self.found[-1], stacklevel=1)


def _examine(transform: Any) -> _Step:
    parts = list(filter(callable, reach(transform)))
    if draws_as_stock(parts):
        redirect_libraries()
        return _Step(transform, True, 0)
    return _Step(transform, False, 0 if all(map(is_monais, parts)) else _WATCHED_CALLS)


@contextmanager
def _watched(step: _Step, report: Callable[[set[str]], object]) -> Iterator[None]:
    """A changed state proves nothing, as another thread may have drawn. So the next calls are followed line by line."""
    found: set[str] = set()
    before = _states() if step.to_trace is None else None
    with _TorchDraws(found), _traced(found) if step.to_trace else nullcontext():
        yield
    if step.to_trace is None:
        step.to_trace = None if _states() == before else _TRACED_CALLS
    elif step.to_trace:
        step.to_trace -= 1
    step.to_watch = 0 if found else max(step.to_watch - 1, bool(step.to_trace))
    if found:
        report(found)


def _states() -> tuple[Any, ...]:
    return pickle.dumps(_NUMPY.get_state(legacy=False)), _PYTHON.getstate()


class _TorchDraws(TorchFunctionMode):
    def __init__(self, found: set[str]) -> None:
        super().__init__()
        self._found = found

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch.compiler.is_compiling() and draws_globally(func, kwargs or {}):
            self._found.add("torch's")
        return func(*args, **kwargs or {})


@contextmanager
def _traced(found: set[str]) -> Iterator[None]:
    """Note the global generators whose methods are named in the lines that this thread runs."""
    seen: set[tuple[CodeType, int]] = set()

    def trace(frame: FrameType, event: str, _: Any) -> Any:
        if event == "line" and (line := (frame.f_code, frame.f_lineno)) not in seen:
            seen.add(line)
            for name, *attributes in _dotted_names(frame.f_code).get(frame.f_lineno, ()):
                value = frame.f_locals.get(name, frame.f_globals.get(name))
                for attribute in attributes:
                    if _owner(value):
                        break
                    is_generator = value is _NUMPY or value is _PYTHON
                    value = (getattr if is_generator else inspect.getattr_static)(value, attribute, None)
                found.update(filter(None, [_owner(value)]))
        return None if str(frame.f_globals.get("__name__")).startswith(("torch.", "monai_gpu.")) else trace

    outer = sys.gettrace()
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(outer)


def _owner(value: Any) -> str | None:
    owner = value.__self__ if type(value) in (MethodType, BuiltinMethodType) else None
    return "NumPy's" if owner is _NUMPY else "Python's" if owner is _PYTHON else None


@lru_cache(1024)
def _dotted_names(code: CodeType) -> dict[int | None, list[list[str]]]:
    """For each line of `code`, the variables that it reads, each followed by its attributes."""
    starts, line = dict(dis.findlinestarts(code)), None
    names: dict[int | None, list[list[str]]] = {}
    last: list[str] = []
    for one in dis.get_instructions(code):
        line = starts.get(one.offset, line)
        if one.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            last.append(one.argval)
        elif one.opname.startswith(("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FAST", "LOAD_DEREF")):
            for name in one.argval if type(one.argval) is tuple else [one.argval]:
                names.setdefault(line, []).append(last := [name])
        elif one.opname != "EXTENDED_ARG":
            last = []
    return names
