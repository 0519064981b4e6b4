"""From what was recorded of a function to ops: pointwise ones where they give the very same values, else torch's."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Hashable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from monai.data import get_track_meta

from monai_gpu.core.ops import Apply, Cast, Code, Pointwise
from monai_gpu.core.rows import Each, first, shared
from monai_gpu.lambdas import calls
from monai_gpu.lambdas.calls import Node, parents
from monai_gpu.lambdas.purity import Pure, is_plain
from monai_gpu.lambdas.recording import Opaque, StandIn, with_substitutes
from monai_gpu.tracing.reading import Uneven
from monai_gpu.tracing.registry import Decline
from monai_gpu.utils.arrays import value_range

_EXACT = 1 << 24  # float32 holds all whole numbers up to here
_FLOATS = (torch.float32, torch.float64)
_VIEWS = calls.REARRANGEMENTS - {"reshape", "repeat", "repeat_interleave", "flip"}
_NEGATE, _COMPLEMENT = Pointwise(Code.SCALE, c=-1.0), Pointwise(Code.SCALE, c=-1.0, d=1.0)
_INF = math.inf
Ops = list[Pointwise | Cast | Apply]


class Translation(NamedTuple):
    """What a function makes of an array: one of class `kind` by way of `ops`, or a plain `value` if that is None."""

    kind: type | None
    ops: Ops
    value: Any = None
    touches_argument: bool = False  # whether it writes to its argument, or returns it


Outputs = dict[Hashable, tuple[Hashable, Translation | None]]
"""For each key of a function's result, the key of the item that it is made of, and how. None passes that on."""


class Array(NamedTuple):
    """What a stand-in is made from."""

    kind: type
    dtype: torch.dtype
    shapes: tuple[tuple[int, ...], ...]  # one for all rows, or one for each


def translate(pure: Pure, form: Array | tuple[tuple[Hashable, Any], ...]) -> Any:
    """The `Translation` of what a function does to an array, or the `Outputs` of what it does to a sample.

    The `form` of a sample pairs each key with an `Array`, with None or a bool as itself, or with `...` for what can
    only be passed on.
    """
    result = _result_or_reason(pure, form, get_track_meta(), torch.get_default_dtype())
    if isinstance(result, str):
        raise Decline(result)
    return result


@lru_cache(256)
def _result_or_reason(pure: Pure, form: Any, *_settings: Hashable) -> Any:
    """What a call of the function on stand-ins shows, or the reason why it cannot be followed."""
    try:
        with np.errstate(all="ignore"):
            return (_on_array if type(form) is Array else _on_sample)(with_substitutes(pure.function), form)
    except Uneven:
        raise
    except Decline as declined:
        return str(declined)
    except Exception as error:  # which the real call raises again, unless it is due to the stand-in
        return f"its function cannot be followed ({type(error).__name__}: {str(error).partition(chr(10))[0]})"


def _on_array(function: Callable[[Any], Any], array: Array) -> Translation:
    argument = _stand_in(array)
    start, result = argument.node, function(argument)
    return _translation_of(result)._replace(touches_argument=result is argument or argument.node is not start)


def _on_sample(function: Callable[[Any], Any], forms: tuple[tuple[Hashable, Any], ...]) -> Outputs:
    sample = {key: _stand_in(form) for key, form in forms}
    starts = {one.node: key for key, one in sample.items() if type(one) is StandIn}
    opaque = {id(one): key for key, one in sample.items() if type(one) is Opaque}
    if type(result := function(dict(sample))) is not dict or not is_plain(list(result)):
        raise Decline("its function takes the whole sample, and returns no dictionary")
    found: Outputs = {}
    arrays = [one for one in result.values() if type(one) is StandIn]
    if len(set(map(id, arrays))) < len(arrays):
        raise Decline("its function returns one array under two keys")
    for key, one in result.items():
        if id(one) in opaque:
            found[key] = opaque[id(one)], None
        elif type(one) is StandIn:
            start = one.node
            while start.name:
                start = _since_one_array(start)[0]
            found[key] = starts[start], None if one.node is start else _translation_of(one)
        else:
            found[key] = None, _translation_of(one)
    return found


def _stand_in(form: Any) -> Any:
    if type(form) is Array:
        return StandIn(Node("", shared(Each(form.shapes)), form.dtype), form.kind)
    return Opaque("an item that is no array") if form is ... else form


def _translation_of(result: object) -> Translation:
    if is_plain(result):
        return Translation(None, [], value=copy.deepcopy(result))
    if type(result) is not StandIn:
        raise Decline(f"its function returns a {type(result).__name__} of its own")
    if result.kind is np.generic:
        raise Decline("its function returns a NumPy scalar")
    return Translation(result.kind, _lower(result.node).then(result.node.dtype).ops)


class _Chain(NamedTuple):
    """Ops that give a node's values. Whole numbers within known `bounds` may be `held` in another dtype than its."""

    ops: Ops
    held: torch.dtype
    bounds: tuple[float, float] | None

    def then(self, dtype: torch.dtype, *ops: Pointwise, bounds: tuple[float, float] | None = None) -> _Chain:
        return _Chain([*self.ops, *[Cast(dtype)] * (dtype is not self.held), *ops], dtype, bounds)


def _limits(dtype: torch.dtype) -> tuple[float, float] | None:
    return None if dtype.is_floating_point else value_range(dtype)


def _fits(dtype: torch.dtype, *numbers: float) -> bool:
    """Whether both `dtype` and float32 hold these whole numbers."""
    low, high = _limits(dtype) or ((-_EXACT, _EXACT) if dtype in _FLOATS else (0, 1))
    return all(max(low, 1 - _EXACT) <= one <= min(high, _EXACT - 1) and one == int(one) for one in numbers)


def _lower(node: Node) -> _Chain:
    if not node.name:
        return _Chain([], node.dtype, _limits(node.dtype))
    between = _since_one_array(node)
    chain, source = _lower(between[0]), between[0]
    if node.name == "cast":
        if chain.bounds and _fits(node.dtype, *chain.bounds):
            return chain
        return chain.then(source.dtype).then(node.dtype, bounds=_limits(node.dtype))
    if len(first(source.shape)) in (3, 4) and node.shape == source.shape and (done := _pointwise(node, source, chain)):
        return done
    last_uses = {parent: one for one in between[1:] for parent in parents(one)}
    steps = [(one, [parent for parent in parents(one) if last_uses[parent] is one]) for one in between[1:]]
    apply = Apply(partial(_replay, source, steps), node.shape, node.dtype, free=node.name in _VIEWS)
    return _Chain([*chain.then(source.dtype).ops, apply], node.dtype, _limits(node.dtype))


def _since_one_array(node: Node) -> list[Node]:
    """The latest node that all of `node` is computed from, and then those up to `node`, each after its parents."""
    done, waiting = [node], set(parents(node))
    while len(waiting) > 1:
        done.append(latest := max(waiting, key=lambda one: one.number))
        if not latest.name:
            raise Decline("its function computes with two items of the sample")
        waiting = waiting - {latest} | set(parents(latest))
    return [*waiting, *done[::-1]]


def _replay(source: Node, steps: list[tuple[Node, list[Node]]], data: torch.Tensor) -> torch.Tensor:
    """Compute each node of `steps`, and free those that come with it."""
    values = {source: data}
    for node, done in steps:
        values[node] = node.compute(values)
        for one in done:
            del values[one]
    return values[node]


def _pointwise(node: Node, source: Node, chain: _Chain) -> _Chain | None:
    """`chain`, which gives `source`, with the pointwise ops that make `node` of that. None if there are none."""
    name, dtype, operands = node.name, node.common or node.dtype, _operands(node)
    if name in ("or", "logical_or") or name in calls.COMPARISONS:
        return _compare(node, source, chain)
    if name in ("where", "masked_fill") and len(operands) == 3:
        mask, new, old = operands if name == "where" else (operands[1], operands[2], operands[0])
        return _select(node, source, chain, mask, new, old)
    if name in ("invert", "logical_not") and source.dtype is torch.bool:
        return chain.then(_work(chain.held), _COMPLEMENT, bounds=(0, 1))
    numbers = [_number(dtype, one) for one in operands if one is not source and one is not None]
    if None in numbers or len(numbers) + operands.count(None) != len(operands) - 1:
        return None
    given: Any = numbers
    is_first, low, high = operands[0] is source, *(chain.bounds or (-_INF, _INF))
    if name in calls.FILLS:
        low = high = given[0] if given else float(name == "ones_like")
        op = Pointwise(Code.REPLACE, -_INF, _INF, 1.0, low)
    elif name in ("clamp", "clamp_min", "clamp_max", "relu") and is_first:
        floor = 0.0 if name == "relu" else -_INF if name == "clamp_max" or operands[1] is None else given[0]
        ceiling = given[-1] if name == "clamp_max" or (name == "clamp" and operands[2] is not None) else _INF
        op = Pointwise(Code.CLAMP, min(floor, ceiling), ceiling)
        low, high = (min(max(one, floor), ceiling) for one in (low, high))
    elif name == "truediv" and is_first and given[0]:
        op = Pointwise(Code.SCALE, b=given[0])
    elif name in ("add", "sub", "mul", "neg") and len(given) == (name != "neg") and dtype is not torch.bool:
        factor = given[0] if name == "mul" else -1.0 if name == "neg" or (name == "sub" and not is_first) else 1.0
        shift = -0.0 if name in ("mul", "neg") else -given[0] if name == "sub" and is_first else given[0]
        op = Pointwise(Code.SCALE, c=factor, d=shift)
        if not (dtype in _FLOATS or _fits(torch.float32, low, high)):
            return None
        low, high = sorted([low * factor + shift, high * factor + shift])
    else:
        return None
    if dtype in _FLOATS:
        return chain.then(dtype, op)
    is_whole = not (dtype.is_floating_point or source.dtype.is_floating_point) and _fits(dtype, low, high)
    return chain.then(_work(chain.held), op, bounds=(low, high)) if is_whole else None


def _operands(node: Node) -> list[Any]:
    """Its arguments in their order. Keywords that change what it does stay as a last one, which is no number."""
    operands, keywords = list(node.arguments), node.keywords.copy()
    if node.name == "clamp":
        operands += [keywords.pop(key, None) for key in ("min", "max")[max(len(operands) - 1, 0) :]]
    keywords.pop("inplace", None)
    return [*operands, keywords] if keywords else operands


def _work(held: torch.dtype) -> torch.dtype:
    return held if held in _FLOATS else torch.float32


def _number(dtype: torch.dtype, operand: Any) -> float | None:
    """`operand` as a call in `dtype` takes it, if it is a finite number that ops can take as well."""
    if type(operand) not in (bool, int, float) or not abs(operand) < 1e38:
        return None
    if dtype in _FLOATS:
        return float(np.float32(operand) if dtype is torch.float32 else operand)
    return float(operand) if not dtype.is_floating_point and _fits(dtype, operand) else None


def _comparison(node: Any, source: Node) -> tuple[str, float, torch.dtype] | None:
    """How `node` compares `source` with a number, the number, and the dtype in which ops can do so."""
    if type(node) is not Node or node.name not in calls.COMPARISONS or node.keywords or node.arguments[0] is not source:
        return None
    assert node.common is not None
    number = _number(node.common, node.arguments[1])
    return None if number is None else (node.name, number, _work(node.common))


def _compare(node: Node, source: Node, chain: _Chain) -> _Chain | None:
    """One comparison with a number, or any of some equalities."""
    parts = [node]
    while either := [
        one for one in parts if type(one) is Node and one.name in ("or", "logical_or") and one is not source
    ]:
        parts = [one for one in parts if one is not either[0]] + _operands(either[0])
    found: Any = [_comparison(one, source) for one in parts]
    if None in found or (len(found) > 1 and {(name, dtype) for name, _, dtype in found} != {("eq", found[0][2])}):
        return None
    name, number, dtype = found[0]
    if name in ("eq", "ne"):
        marks = [Pointwise(Code.REPLACE, one, one, 0.0, _INF) for _, one, _ in found]
        ops = [Pointwise(Code.REPLACE, _INF, _INF, 0.0, -_INF), *marks, Pointwise(Code.THRESHOLD, _INF)]
        ops += [_COMPLEMENT] * (name == "ne")
    else:
        ops, number = ([_NEGATE], -number) if name in ("lt", "le") else ([], number)
        ops += [Pointwise(Code.REPLACE, number, number, 0.0, -_INF)] * (name in ("lt", "gt"))
        ops.append(Pointwise(Code.THRESHOLD, number))
    return chain.then(dtype, *ops, bounds=(0, 1))


def _select(node: Node, source: Node, chain: _Chain, mask: Any, new: Any, old: Any) -> _Chain | None:
    """Two whole numbers for a mask, or a number in the place of the voxels that a comparison finds."""
    dtype = node.dtype
    if mask is source and source.dtype is torch.bool:
        yes, no = _number(dtype, new), _number(dtype, old)
        if yes is None or no is None or not _fits(torch.float32, yes, no, yes - no):
            return None
        op = Pointwise(Code.SCALE, c=yes - no, d=no)
        return chain.then(_work(chain.held), op, bounds=(min(yes, no), max(yes, no)))
    keeps = new is source  # so the others are replaced, and NaN with them
    found, fill = _comparison(mask, source), _number(dtype, old if keeps else new)
    if found is None or fill is None or source.dtype is not dtype or not (keeps or old is source):
        return None
    name, number, work = found
    name = {"gt": "le", "ge": "lt", "lt": "ge", "le": "gt", "eq": "ne", "ne": "eq"}[name] if keeps else name
    bounds = chain.bounds and (min(chain.bounds[0], fill), max(chain.bounds[1], fill))
    if name == "ne" or not (work is dtype or (bounds and _fits(dtype, *bounds))):
        return None
    if name in ("lt", "gt") and fill != number:  # a range of voxels that are replaced includes its ends
        scalar = np.float32 if work is torch.float32 else np.float64
        number = float(np.nextafter(scalar(number), scalar(_INF if name == "gt" else -_INF)))
        if abs(number) < 1e-37:  # a processor may flush so small a number to 0
            return None
    low, high = -_INF if name in ("lt", "le") else number, _INF if name in ("gt", "ge") else number
    op = Pointwise(Code.REPLACE, low, high, float(keeps and name != "eq"), fill)
    return chain.then(work, op, bounds=None if dtype.is_floating_point else bounds)
