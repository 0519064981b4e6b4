"""Reads a dataset's own `__getitem__`, to tell whether it returns what its chains give and does nothing afterwards.

Only a few plain forms are accepted. All else is `Unsure`, and the dataset is then left whole.
"""

from __future__ import annotations

import ast
import inspect
import textwrap
from collections.abc import Iterator, Sequence
from functools import cache
from types import MethodType
from typing import Any, NamedTuple

import numpy as np
import torch

from monai_gpu.batch.steps import is_plain

_CONVERSIONS = frozenset(
    {"int", "float", "str", "torch.tensor", "torch.as_tensor", "torch.from_numpy", "np.array", "np.asarray"}
)
_DATA = (list, tuple, dict, np.ndarray, torch.Tensor)
_CASTS = frozenset({"long", "float", "int", "item", "astype"})
_PLAIN_NODES = (ast.Name, ast.Constant, ast.Subscript, ast.Tuple, ast.List, ast.Dict, ast.expr_context, ast.keyword)


class Unsure(Exception):
    """Says what the method does that a split could change."""


class Returned(NamedTuple):
    """The attributes whose chains have the last word.

    Attributes:
        is_whole: whether one's result is the whole item.
        tested: those that stand in an `if` as they are. That calls `Compose.__len__`, which seeds all steps anew.
    """

    names: tuple[str, ...]
    is_whole: bool
    tested: frozenset[str]


class _Attributes(NamedTuple):
    """A dataset's attributes by what they hold. Its `data` are lists and arrays, which can be read at any time."""

    chains: frozenset[str]
    data: frozenset[str]
    absent: frozenset[str]
    methods: frozenset[tuple[str, str]]


def returned_chains(dataset: Any) -> Returned | str:
    """How `dataset` ends its items, or why that is not certain."""
    own = vars(dataset).items()
    kind: type = type(dataset)
    attributes = _Attributes(
        frozenset(name for name, value in own if is_plain(value) and value.transforms),
        frozenset(name for name, value in own if isinstance(value, _DATA)),
        frozenset(name for name, value in own if value is None),
        frozenset((name, one.__name__) for name, one in own if type(one) is MethodType and one.__self__ is dataset),
    )
    return _read(kind, attributes) if attributes.chains else "it has no Compose of its own"


@cache
def _read(kind: type, own: _Attributes) -> Returned | str:
    try:
        method = _parse(kind, "__getitem__")
        others = list(_methods_used(kind, method, dict(own.methods), set()))
        for other in others:
            if names := own.chains & _attributes(other):
                raise Unsure(f"its {other.name} is called for an item, and uses self.{min(names)} too")
        nodes = [node for one in (method, *others) for node in ast.walk(one) if isinstance(node, ast.Attribute)]
        absent = own.absent - {node.attr for node in nodes if not isinstance(node.ctx, ast.Load)}
        return _Reading(method.args.args[0].arg, own._replace(absent=absent)).result(method.body)
    except Unsure as reason:
        return str(reason)


def _parse(kind: type, name: str) -> ast.FunctionDef:
    function = inspect.getattr_static(kind, name, None)
    function = function.fget if isinstance(function, property) else getattr(function, "__func__", function)
    try:
        method = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]  # type: ignore[arg-type]
    except (OSError, TypeError, SyntaxError) as error:
        raise Unsure(f"the source of its {name} cannot be read") from error
    if not isinstance(method, ast.FunctionDef) or hasattr(function, "__wrapped__") or not name.endswith(method.name):
        raise Unsure(f"its {name} is wrapped in other code")
    names = [node for node in ast.walk(method) if isinstance(node, ast.Name)]
    owners = {id(node.value) for node in ast.walk(method) if isinstance(node, ast.Attribute)}
    lengths = {id(node.args[0]) for node in ast.walk(method) if _calls(node, "len")}  # type: ignore[attr-defined]
    own = {"super", *(argument.arg for argument in method.args.args[:1] if not _is_static(kind, name))}
    if any(node.id in own and id(node) not in owners | lengths for node in names):
        raise Unsure(f"its {name} hands the dataset to other code")
    if any("seed" in word for word in _attributes(method) | {node.id for node in names}):
        raise Unsure(f"its {name} sets a seed")
    return method


def _is_static(kind: type, name: str) -> bool:
    return isinstance(inspect.getattr_static(kind, name), staticmethod)


def _calls(node: ast.AST, name: str) -> bool:
    return isinstance(node, ast.Call) and bool(node.args) and ast.unparse(node.func).rpartition(".")[2] == name


def _attributes(node: ast.AST) -> set[str]:
    return {part.attr for part in ast.walk(node) if isinstance(part, ast.Attribute)}


def _methods_used(
    kind: type, method: ast.FunctionDef, stored: dict[str, str], seen: set[str]
) -> Iterator[ast.FunctionDef]:
    """All that `method` may call, also by a private name or through an attribute in which one is `stored`."""
    names = _attributes(method)
    for _ in range(2):  # both an attribute's name and its method's may be private
        names |= {f"_{base.__name__.lstrip('_')}{name}" for base in kind.__mro__ for name in names if name[:2] == "__"}
        names |= {stored[name] for name in names & stored.keys()}
    for name in sorted(names):
        found = inspect.getattr_static(kind, name, None)
        if name not in seen and (inspect.isroutine(found) or isinstance(found, property) or name in stored.values()):
            seen.add(name)
            yield (other := _parse(kind, name))
            yield from _methods_used(kind, other, stored, seen)


class _Reading:
    """Follows the method's statements. `_held` has, for each variable with a chain's result, that chain."""

    def __init__(self, owner: str, own: _Attributes) -> None:
        self._owner, self._chains, self._data, self._absent = owner, own.chains, own.data, own.absent
        self._tested: set[str] = set()
        self._held: dict[str, str] = {}
        self._called: list[str] = []

    def result(self, statements: Sequence[ast.stmt]) -> Returned:
        if not statements:
            raise Unsure("its __getitem__ does not end by returning what its chain gives")
        first, *rest = statements
        if isinstance(first, ast.If) and (truth := self._truth(first.test)) is not None:
            return self.result([*(first.body if truth else first.orelse), *rest])
        if isinstance(first, ast.Return) and first.value is not None:
            return self._returned(first.value)
        self._step(first)
        return self.result(rest)

    def _step(self, statement: ast.stmt) -> None:
        targets = statement.targets if isinstance(statement, ast.Assign) else [getattr(statement, "target", None)]
        value = getattr(statement, "value", None) if isinstance(statement, ast.Assign | ast.AnnAssign) else None
        name = targets[0].id if len(targets) == 1 and isinstance(targets[0], ast.Name) else None
        if name and value and name not in self._held and (chain := self._call(value)):
            self._held[name] = chain
        elif self._called:
            if not (name and value and name not in self._held and self._is_plain(value)):
                raise Unsure(f"its __getitem__ works on after the chain, at `{_quote(statement)}`")
        elif self._chains & _attributes(statement) or any(isinstance(n, ast.Return) for n in ast.walk(statement)):
            raise Unsure(f"its __getitem__ may not always end in the chain, at `{_quote(statement)}`")

    def _returned(self, value: ast.expr) -> Returned:
        parts = value.values if isinstance(value, ast.Dict) else getattr(value, "elts", [value])
        if isinstance(value, ast.List) or (isinstance(value, ast.Dict) and None in value.keys):
            parts = []
        found = []
        for part in parts:
            chain = self._held.get(part.id) if isinstance(part, ast.Name) else self._call(part)
            if chain:
                found.append(chain)
            elif not self._is_plain(part):
                raise Unsure(f"its __getitem__ works on after the chain, at `{_quote(part)}`")
        if not found or sorted(found) != sorted(self._called) or len(set(found)) < len(found):
            raise Unsure(f"its __getitem__ does not return each chain's result once, at `{_quote(value)}`")
        return Returned(tuple(found), parts[0] is value, frozenset(self._tested))

    def _chain(self, node: ast.expr) -> str | None:
        return self._own(node, self._chains)

    def _own(self, node: ast.expr, names: frozenset[str]) -> str | None:
        is_own = isinstance(node, ast.Attribute) and ast.unparse(node.value) == self._owner and node.attr in names
        return node.attr if is_own else None  # type: ignore[attr-defined]

    def _truth(self, test: ast.expr) -> bool | None:
        """The value of a test for whether there is a chain."""
        if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
            return None if (truth := self._truth(test.operand)) is None else not truth
        if isinstance(test, ast.Compare) and list(map(ast.unparse, test.comparators)) == ["None"]:
            name = self._own(test.left, self._chains | self._absent)
            return (name in self._chains) == isinstance(test.ops[0], ast.IsNot | ast.NotEq) if name else None
        if (chain := self._chain(test)) and chain not in self._called:
            self._tested.add(chain)
            return True
        return False if self._own(test, self._absent) else None

    def _call(self, node: ast.expr) -> str | None:
        """The chain that `node` calls, if it is nothing but that call."""
        if isinstance(node, ast.IfExp) and (truth := self._truth(node.test)) is not None:
            return self._call(node.body if truth else node.orelse)
        if not isinstance(node, ast.Call) or node.keywords:
            return None
        function, *arguments = node.args if _calls(node, "apply_transform") else [node.func, *node.args]
        if len(arguments) != 1 or isinstance(arguments[0], ast.Starred) or not (chain := self._chain(function)):
            return None
        if self._chains & _attributes(arguments[0]) or (self._called and not self._is_plain(arguments[0])):
            return None
        self._called.append(chain)
        return chain

    def _is_plain(self, node: ast.AST) -> bool:
        """Whether an expression only looks up and converts data, and so can neither see nor change a chain's work."""
        if isinstance(node, ast.Name):
            return node.id not in self._held
        if isinstance(node, ast.Attribute):
            return bool(self._own(node, self._data)) or ast.unparse(node.value) in ("torch", "np")
        if isinstance(node, ast.Call):
            function = node.func
            casts = isinstance(function, ast.Attribute) and function.attr in _CASTS and self._is_plain(function.value)
            known = casts or ast.unparse(function) in _CONVERSIONS
            return known and all(map(self._is_plain, [*node.args, *node.keywords]))
        return isinstance(node, _PLAIN_NODES) and all(map(self._is_plain, ast.iter_child_nodes(node)))


def _quote(node: Any) -> str:
    return ast.unparse(node).splitlines()[0][:60]
