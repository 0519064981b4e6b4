"""Proves from its bytecode, without calling it, that a function only computes a result from its argument.

Nobody can tell how often such a function runs, so it may run once for many samples.
"""

from __future__ import annotations

import builtins
import dis
import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import lru_cache, partial
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional

from monai_gpu.tracing.functions.calls import NAMES
from monai_gpu.tracing.registry import Decline

# None of these has a side effect on an array, a plain value or one of the modules.
_ATTRIBUTES = NAMES | set(
    """shape ndim dtype size dim nn functional pi e inf nan newaxis
    tensor as_tensor array asarray Tensor FloatTensor LongTensor
    bool_ uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 get items keys values index count lower upper
    strip lstrip rstrip split rsplit join replace startswith endswith removeprefix removesuffix""".split()  # noqa: SIM905
)
_BUILTINS = "abs all any bool dict enumerate float int len list max min range round slice sorted str sum tuple zip"
_MODULES = (torch, torch.nn, functional, np, math)
_KNOWN = {
    id(one): one
    for one in (
        *_MODULES,
        *(vars(module)[name] for module in _MODULES for name in _ATTRIBUTES & vars(module).keys()),
        *(getattr(builtins, name) for name in _BUILTINS.split()),
        ValueError,
    )
}
_SCALARS = {type(None), bool, int, float, str, torch.dtype, np.bool_, np.int32, np.int64, np.float32, np.float64}
_WRITES = ("STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR", "INPLACE_")
_CATCHES = ("PUSH_EXC_INFO", "SETUP_")
_CLASSES = ("MATCH_", "LOAD_BUILD_CLASS")
_MOST_PARTS = 512


@dataclass(frozen=True)
class Pure:
    """A pure function. Two are equal if they have the same code and reach the same values.

    Attributes:
        variables: the names of the values that it reads from outside, to which other code could assign.
        writes: whether it may write to its argument.
    """

    key: Hashable
    function: Callable[[Any], Any] = field(compare=False)
    variables: tuple[str, ...] = field(compare=False)
    writes: bool = field(compare=False)


def prove(function: Any) -> Pure:
    """`function` with the values that it reaches at this moment. Declines unless it is certainly pure."""
    proof = _Proof()
    key = proof.key(function, "")
    if proof.writes and proof.containers:
        raise Decline(f"its function may write to `{proof.containers[0]}`")
    return Pure(key, function, (*proof.variables, *proof.containers), proof.writes)


def is_plain(value: Any) -> bool:
    """Whether `value` is a number, a string or None, or a list, tuple or dictionary of those."""
    if type(value) in (list, tuple, torch.Size, dict):
        return all(map(is_plain, value.items() if type(value) is dict else value))
    return type(value) in _SCALARS


class _Proof:
    def __init__(self) -> None:
        self.variables: list[str] = []
        self.containers: list[str] = []
        self.writes = False
        self._parts = 0
        self._open: list[FunctionType] = []

    def key(self, value: Any, name: str) -> Hashable:
        """What stands for `value`, which the function knows by `name`."""
        kind: Any = type(value)
        self._parts += 1
        if self._parts > _MOST_PARTS or len(self._open) > 8:
            raise Decline("its function reaches too much to be followed")
        if kind in _SCALARS:
            return kind, str(value)  # which tells 0.0 from -0.0
        if id(value) in _KNOWN:
            return id(value)
        if kind in (tuple, list, dict):
            self.containers += [name] * (kind is not tuple)
            return kind, *[self.key(one, name) for one in (value.items() if kind is dict else value)]
        if kind is partial and not vars(value):
            return kind, self.key((value.func, value.args, tuple(value.keywords.items())), name)
        if kind is FunctionType and not vars(value):  # an attribute is state
            return self._function(value)
        own = f"`{value.__name__}`" if hasattr(value, "__name__") else f"an object of class {kind.__name__}"
        what = f"uses `{name}`" if name else f"is {own}"
        raise Decline(f"its function {what}, which may have state or side effects")

    def _function(self, function: Any) -> Hashable:
        code, reading = function.__code__, _read(function.__code__)
        self.writes |= reading.writes
        try:
            outer = function.__globals__
            named = {name: outer[name] if name in outer else function.__builtins__[name] for name in reading.globals}
            named |= zip(code.co_freevars, [cell.cell_contents for cell in function.__closure__ or ()], strict=True)
        except (KeyError, ValueError):
            raise Decline("its function uses a name that has no value") from None
        self.variables += [name for name, value in named.items() if type(value) in _SCALARS or type(value) is tuple]
        named |= zip(code.co_varnames[: code.co_argcount][::-1], (function.__defaults__ or ())[::-1], strict=False)
        self._open.append(function)
        keys = [(name, self.key(one, name)) for name, one in (*named.items(), *(function.__kwdefaults__ or {}).items())]
        self._open.pop()
        if reading.refusal:
            raise Decline(f"its function {reading.refusal}")
        return code, *keys


class _Reading(NamedTuple):
    globals: tuple[str, ...]
    writes: bool
    refusal: str | None


@lru_cache(1024)
def _read(code: CodeType) -> _Reading:
    """What `code` and the functions inside it do."""
    names, writes, refusals, todo = [], False, [], [code]
    for part in todo:
        todo += [constant for constant in part.co_consts if isinstance(constant, CodeType)]
        for one in dis.get_instructions(part):
            opname, name = one.opname, one.argval
            writes |= opname.startswith(_WRITES) or (opname == "BINARY_OP" and one.argrepr.endswith("="))
            if opname == "LOAD_GLOBAL":
                names.append(name)
            elif opname in ("LOAD_ATTR", "LOAD_METHOD"):
                refusals += [f"uses `.{name}`, which has no fused form"] * (name not in _ATTRIBUTES)
            elif one.opcode in dis.hasname or (opname in ("STORE_DEREF", "DELETE_DEREF") and name in code.co_freevars):
                refusals.append(f"{'imports' if opname.startswith('IMPORT') else 'assigns to'} `{name}`")
            elif opname.startswith(_CATCHES + _CLASSES):
                refusals.append("has a `try`, `with`, `match` or `class` statement")
    return _Reading(tuple(dict.fromkeys(names)), writes, refusals[0] if refusals else None)
