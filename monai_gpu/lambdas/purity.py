"""Proves from its bytecode, without calling it, that a function only computes a result from its argument.

Nobody can tell how often such a function runs, so it may run once for many samples.
"""

from __future__ import annotations

import argparse
import builtins
import dis
import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import lru_cache, partial
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from monai.data import MetaTensor
from torch.nn import functional

from monai_gpu.lambdas.calls import NAMES
from monai_gpu.tracing.registry import Decline

# None of these has a side effect on an array, a plain value or one of the modules.
ATTRIBUTES = NAMES | set(
    """shape ndim dtype size dim nn functional pi e inf nan newaxis
    Tensor FloatTensor LongTensor ndarray is_tensor isin device
    bool_ uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 get items keys values index count lower upper
    strip lstrip rstrip split rsplit join replace startswith endswith removeprefix removesuffix""".split()  # noqa: SIM905
)
_BUILTINS = """abs all any bool dict enumerate float int isinstance len list max min range round slice sorted str sum
    tuple zip"""
_MODULES = (torch, torch.nn, functional, np, math)
_KNOWN = {
    id(one): one
    for one in (
        *_MODULES,
        *(vars(module)[name] for module in _MODULES for name in ATTRIBUTES & vars(module).keys()),
        *(getattr(builtins, name) for name in _BUILTINS.split()),
        ValueError,
        MetaTensor,
    )
}
_SCALARS = {type(None), bool, int, float, str, torch.dtype, np.bool_, np.int32, np.int64, np.float32, np.float64}
_WRITES = ("STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR", "INPLACE_")
_CATCHES = ("PUSH_EXC_INFO", "SETUP_")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_CLASSES = ("MATCH_", "LOAD_BUILD_CLASS")
_READERS = {"items", "keys", "values", "get", "index", "count"}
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
    if proof.writes and proof.writable:
        raise Decline(f"its function may write to `{proof.writable[0]}`")
    return Pure(key, function, tuple(proof.variables), proof.writes)


def is_known(value: Any) -> bool:
    """Whether `value` is a part of a library that has no side effects."""
    return id(value) in _KNOWN


def reached_by(function: Any) -> dict[str, Any]:
    """The global and enclosing variables of `function`.

    Of a namespace, and of a dictionary such as a bundle's references, there are only the entries that it names.
    """
    code, reading = function.__code__, _read(function.__code__)
    try:
        outer = function.__globals__
        named = {name: outer[name] if name in outer else function.__builtins__[name] for name in reading.globals}
        named |= zip(code.co_freevars, [cell.cell_contents for cell in function.__closure__ or ()], strict=True)
        for name, uses in reading.uses.items():
            value, ways = named[name], {use.way for use in uses}
            if type(value) is dict and ways == {"entry"}:
                named[name] = {use.name: value[use.name] for use in uses}
            elif type(value) in (SimpleNamespace, argparse.Namespace) and ways == {"attribute"}:
                named[name] = SimpleNamespace(**{use.name: vars(value)[use.name] for use in uses})
            elif type(value) is SimpleNamespace:
                raise Decline(f"its function uses `{name}` as a whole")
    except (KeyError, ValueError):
        raise Decline("its function uses a name that has no value") from None
    return named


def is_plain(value: Any) -> bool:
    """Whether `value` is a number, a string or None, or a list, tuple or dictionary of those."""
    if type(value) in (list, tuple, torch.Size, dict):
        return all(map(is_plain, value.items() if type(value) is dict else value))
    return type(value) in _SCALARS


class _Proof:
    def __init__(self) -> None:
        self.variables: list[str] = []
        self.writable: list[str] = []
        self.writes = False
        self._parts = 0
        self._open: list[FunctionType] = []

    def key(self, value: Any, name: str, only_read: bool = False) -> Hashable:
        """A key for the value of the variable `name`. If that is `only_read`, the function cannot write to it."""
        kind: Any = type(value)
        self._parts += 1
        if self._parts > _MOST_PARTS or len(self._open) > 8:
            raise Decline("its function reaches too much to be followed")
        if kind in _SCALARS:
            return kind, str(value)  # which tells 0.0 from -0.0
        if is_known(value):
            return id(value)
        if kind in (tuple, list, dict):
            self.variables += [name] * (kind is not tuple)
            self.writable += [name] * (kind is not tuple and not only_read)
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
        named, refusals, only_read = reached_by(function), [], set()
        for name, uses in reading.uses.items():
            if type(named[name]) is SimpleNamespace:
                named[name] = vars(named[name])
                only_read.add(name)
                continue
            refusals += [_unknown(use.name) for use in uses if use.way == "attribute" and use.name not in ATTRIBUTES]
            if all(use.name in _READERS if use.way == "attribute" else use.way != "any" for use in uses):
                only_read.add(name)
        self.variables += [name for name, value in named.items() if type(value) in _SCALARS or type(value) is tuple]
        defaults = zip(code.co_varnames[: code.co_argcount][::-1], (function.__defaults__ or ())[::-1], strict=False)
        self._open.append(function)
        keys = [(name, self.key(one, name, name in only_read)) for name, one in named.items()]
        keys += [(name, self.key(one, name)) for name, one in (*defaults, *(function.__kwdefaults__ or {}).items())]
        self._open.pop()
        if refusal := next(iter(refusals), reading.refusal):
            raise Decline(f"its function {refusal}")
        return code, *keys


class _Use(NamedTuple):
    """What is done with a variable: an "attribute" or an "entry" is named, its items are "read", or "any" thing."""

    way: str
    name: Any = None


def _use(after: list[dis.Instruction]) -> _Use:
    """What the instructions `after` the one that loads a variable do with it."""
    one, two = after[0], after[-1]
    if one.is_jump_target:  # another branch may have loaded another value
        return _Use("any")
    if one.opname in _ATTRIBUTE_LOADS:
        return _Use("attribute", one.argval)
    if two.opname == "BINARY_SUBSCR" or (two.opname, two.argrepr) == ("BINARY_OP", "[]"):
        if one.opname == "LOAD_CONST" and type(one.argval) is str:
            return _Use("entry", one.argval)
        if one.opname in ("LOAD_CONST", "LOAD_SMALL_INT", "LOAD_FAST", "LOAD_FAST_BORROW"):
            return _Use("read")
    return _Use("read" if one.opname in ("GET_ITER", "CONTAINS_OP") else "any")


def _unknown(attribute: str) -> str:
    return f"uses `.{attribute}`, which has no fused form"


class _Reading(NamedTuple):
    globals: tuple[str, ...]
    uses: dict[str, list[_Use]]  # of its global and enclosing variables
    writes: bool
    refusal: str | None


@lru_cache(1024)
def _read(code: CodeType) -> _Reading:
    """What `code` and the functions inside it do."""
    names, writes, refusals, todo = [], False, [], [code]
    for part in todo:
        todo += [constant for constant in part.co_consts if isinstance(constant, CodeType)]
    uses: dict[str, list[_Use]] = {}
    shadowed = {name for part in todo for name in part.co_cellvars}
    for part in todo:
        instructions = list(dis.get_instructions(part))
        use: _Use | None = None
        for place, one in enumerate(instructions):
            opname, name, use_before, use = one.opname, one.argval, use, None
            writes |= opname.startswith(_WRITES) or (opname == "BINARY_OP" and one.argrepr.endswith("="))
            if opname == "LOAD_GLOBAL" or (opname == "LOAD_DEREF" and name in code.co_freevars):
                names += [name] * (opname == "LOAD_GLOBAL")
                use = _Use("any") if name in shadowed else _use(instructions[place + 1 : place + 3])
                uses.setdefault(name, []).append(use)
            elif opname in _ATTRIBUTE_LOADS:  # those of outer variables are checked by `_Proof`
                refusals += [_unknown(name)] * (name not in ATTRIBUTES and use_before != _Use("attribute", name))
            elif one.opcode in dis.hasname or (opname in ("STORE_DEREF", "DELETE_DEREF") and name in code.co_freevars):
                refusals.append(f"{'imports' if opname.startswith('IMPORT') else 'assigns to'} `{name}`")
            elif opname.startswith(_CATCHES + _CLASSES):
                refusals.append("has a `try`, `with`, `match` or `class` statement")
    return _Reading(tuple(dict.fromkeys(names)), uses, writes, refusals[0] if refusals else None)
