"""Calls a pure function with a stand-in for an array, and notes what it does to that.

Each call is also made on a tiny array of the real class and dtype. So MONAI, torch and NumPy themselves say what class
and dtype it gives, and whether it is an error.
"""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable
from functools import partial, partialmethod, reduce
from types import CellType, FunctionType, SimpleNamespace
from typing import Any, NoReturn

import numpy as np
import torch
from monai.data import MetaTensor
from monai.utils import get_equivalent_dtype

from monai_gpu.core.rows import Each, each, first, shared
from monai_gpu.lambdas import calls
from monai_gpu.lambdas.calls import Node
from monai_gpu.lambdas.purity import ATTRIBUTES, is_known, is_plain, reached_by
from monai_gpu.tracing.reading import Uneven
from monai_gpu.tracing.registry import Decline
from monai_gpu.utils.objects import leaves, map_leaves

NEEDS_VALUES = "its function needs the values of the voxels"
_NUMPY = (np.ndarray, np.generic)


class StandIn:
    """What the function takes for an array of class `kind`, or a NumPy scalar. What cannot be recorded raises."""

    def __init__(self, node: Node, kind: type) -> None:
        self.node, self.kind = node, kind
        self.is_shared = False  # whether another stand-in may have the same memory

    def example(self) -> Any:
        ones = torch.ones([min(size, 2) for size in first(self.node.shape)], dtype=self.node.dtype, device="cpu")
        if self.kind is np.generic:
            return ones.numpy()[()]
        return ones.numpy() if self.kind is np.ndarray else MetaTensor(ones) if self.kind is MetaTensor else ones

    def __getattr__(self, name: str) -> Any:
        if name in ("shape", "size"):
            if type(self.node.shape) is Each:
                raise Uneven(self.node.shape)
            shape = self.node.shape
            return getattr(np.broadcast_to(0, shape) if self.kind in _NUMPY else _hollow(shape), name)
        if name in ("ndim", "dim", "dtype"):
            return getattr(self.example(), name)
        if name == "device" and self.kind not in _NUMPY:
            return OWN_DEVICE
        if name not in calls.NAMES or not callable(getattr(self.kind, name, None)):
            raise AttributeError(name)
        if name in calls.IN_PLACE:
            return partial(self._update, name[:-1], partial(_call_method, name[:-1]))
        return partial(_record, name, partial(_call_method, name), self)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _record(function.__name__, function, *args, **kwargs or {})

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return _record(function.__name__.removesuffix("_"), function, *args, **kwargs)  # NumPy 1.24's `round_`

    def __array_ufunc__(self, function: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        # A NumPy scalar before an operator comes here too, which it would not for a plain tensor.
        if method != "__call__" or any(one.kind is torch.Tensor for one in _stand_ins(args)):
            raise Decline(f"its function calls NumPy's `{function.__name__}` on a tensor")
        return _record(function.__name__, function, *args, **kwargs)

    def __setitem__(self, mask: Any, value: Any) -> None:
        is_mask = type(mask) is StandIn and (mask.node.dtype, mask.node.shape) == (torch.bool, self.node.shape)
        if not is_mask or type(value) not in (bool, int, float):
            raise Decline("its function assigns something other than a number to the voxels of a mask")
        example = self.example()
        example[mask.example()] = value
        node, value = self.node, example.flatten()[0].item()
        self._write(Node("masked_fill", node.shape, node.dtype, torch.masked_fill, (node, mask.node, value)))

    def _update(self, name: str, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> StandIn:
        result = _record(name, function, self, *arguments, **keywords)
        if self.kind is np.generic:  # which is never written to
            return result
        if (result.kind, result.node.dtype, result.node.shape) != (self.kind, self.node.dtype, self.node.shape):
            raise Decline("its function writes a result of another dtype or shape in place")
        self._write(result.node)
        return self

    def _write(self, node: Node) -> None:
        if self.is_shared:
            raise Decline("its function writes to an array of which it has a view")
        self.node = node

    def __len__(self) -> int:
        return int(self.shape[0]) if self.shape else _refuse()


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise Decline(NEEDS_VALUES)


class Opaque:
    """Stands for something that the function can pass on, but not look at."""

    def __init__(self, what: str) -> None:
        self._what = what

    def refuse(self, *_: Any) -> NoReturn:
        raise Decline(f"its function looks at {self._what}")

    __eq__ = __hash__ = __repr__ = __bool__ = __getattr__ = __getitem__ = refuse


OWN_DEVICE = Opaque("the device")  # `x.device`, which is good for making a constant there


def _define_operators() -> None:
    def define(method: str, name: str, reflected: bool = False) -> None:
        function = getattr(operator, f"__{name}__")
        setattr(StandIn, method, lambda *both: _record(name, function, *both[:: -1 if reflected else 1]))

    for name in calls.ARITHMETIC | calls.COMPARISONS | {"neg", "abs", "invert", "getitem"}:
        define(f"__{name}__", name)
    for name in calls.ARITHMETIC:
        define(f"__r{name}__", name, reflected=True)
        setattr(StandIn, f"__i{name}__", partialmethod(StandIn._update, name, getattr(operator, f"__{name}__")))
    for name in ("bool", "int", "float", "index", "iter", "reversed", "contains", "array", "repr", "format", "hash"):
        setattr(StandIn, f"__{name}__", _refuse)


def _call_method(name: str, data: Any, /, *arguments: Any, **keywords: Any) -> Any:
    return getattr(data, name)(*arguments, **keywords)


def _hollow(shape: tuple[int, ...]) -> torch.Tensor:
    return torch.empty(shape, device="meta")


def _stand_ins(data: Any) -> list[StandIn]:
    return [leaf for leaf in leaves(data) if type(leaf) is StandIn]


def _with(change: Callable[[StandIn], Any], data: Any) -> Any:
    return map_leaves(lambda leaf: change(leaf) if type(leaf) is StandIn else leaf, data)


def _record(name: str, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> StandIn:
    name, given = calls.ALIASES.get(name, name), _stand_ins((arguments, keywords))
    writes = name in calls.IN_PLACE or keywords.get("inplace")
    if name not in calls.NAMES or writes or keywords.keys() & {"out", "rounding_mode", "device"}:
        raise Decline(f"its function calls `{name}` in a way that has no fused form")
    is_numpys = function is vars(np).get(getattr(function, "__name__", ""))
    in_numpy = is_numpys or any(one.kind is np.ndarray for one in given)
    if name in calls.REARRANGEMENTS or name in calls.CONVERSIONS:
        if len(given) > 1 or given[0] is not arguments[0]:
            raise Decline("its function picks voxels by their values, or converts one array to be like another")
        if given[0].kind is np.generic:
            raise Decline(f"its function calls `{name}` on a single value")
        record = _convert if name in calls.CONVERSIONS else partial(_rearrange, in_numpy)
        return record(name, function, arguments[0], *copy.deepcopy((arguments[1:], keywords)))
    arguments, keywords = map_leaves(partial(_with_constant, given[0].node), (arguments, keywords))
    given = _stand_ins((arguments, keywords))
    if not all(type(one) in (StandIn, type) or is_plain(one) for one in leaves((arguments, keywords))):
        raise Decline("its function computes with an array of its own")
    if {one.kind for one in given} >= {torch.Tensor, np.ndarray}:  # NumPy computes, and torch then makes bytes of bools
        raise Decline("its function computes with both a tensor and a NumPy array")
    examples, named = _with(StandIn.example, (arguments, keywords))
    result = function(*examples, **named)
    if any(result is one for one in leaves((examples, named))):
        raise Decline(f"its function's `{name}` returns one of its operands")
    kind, dtype = _form(name, result)
    in_numpy |= kind in _NUMPY
    if not in_numpy and any(one.kind is np.generic for one in given) and len({one.node.dtype for one in given}) > 1:
        raise Decline("its function hands torch a NumPy scalar of another dtype")
    shapes = [one.node.shape for one in given]
    nodes, keywords = _with(operator.attrgetter("node"), (arguments, keywords))
    if name in calls.ELEMENTWISE:
        shape = shared(each(np.broadcast_shapes, *shapes)) if len(shapes) > 1 else shapes[0]
        if any(type(one) in (list, tuple) for one in (*nodes, *keywords.values())):
            raise Decline("its function computes with a list")
        common = dtype
        if name in calls.COMPARISONS or name.startswith(("logical_", "isnan")):
            common = _common_dtype(in_numpy, [*examples, *named.values()])
        if in_numpy:
            nodes, keywords = calls.numpy_operands(name, common, nodes, keywords), {}
            function = partial(calls.as_numpy_does, name, common)
        node = Node(name, shape, dtype, function, nodes, keywords, common)
    elif name in calls.JOINS and not (in_numpy and any(one.node.dtype is not dtype for one in given)):
        shape = each(lambda *own: calls.joined_shape(name, list(own), *arguments[1:], **keywords), *shapes)
        node = Node(name, shared(shape), dtype, getattr(torch, name), nodes, keywords)
    elif len(given) == 1 and name in calls.REDUCTIONS:
        if in_numpy and dtype is torch.float16 and name in ("sum", "mean", "std"):
            raise Decline(f"its function calls NumPy's `{name}` in half precision, which rounds each step")
        function = partial(calls.reduce_as_numpy_does, name, dtype) if in_numpy else function
        shape = each(lambda own: calls.reduced_shape(own, *arguments[1:], **keywords), shapes[0])
        node = Node(name, shared(shape), dtype, function, nodes, keywords)
    else:
        raise Decline(f"its function calls `{name}` in a way that has no fused form")
    _try_in_torch(node, result.shape)
    return StandIn(node, kind)


def _with_constant(like: Node, operand: Any) -> Any:
    """A stand-in for an `operand` such as `torch.tensor(1.0)`, which is made on the device of `like`."""
    if type(operand) is not torch.Tensor or operand.ndim or operand.requires_grad or not operand.is_cpu:
        return operand
    make = partial(torch.Tensor.new_full, size=(), fill_value=operand.item(), dtype=operand.dtype)
    return StandIn(Node("constant", (), operand.dtype, make, (like,)), torch.Tensor)


def _form(name: str, result: Any) -> tuple[type, torch.dtype]:
    kind = np.generic if isinstance(result, np.generic) else type(result)
    if kind not in (MetaTensor, torch.Tensor, *_NUMPY):
        raise Decline(f"its function's `{name}` gives a {kind.__name__}")
    return kind, get_equivalent_dtype(result.dtype, torch.Tensor)


def _common_dtype(in_numpy: bool, operands: list[Any]) -> torch.dtype:
    if not in_numpy:
        return torch.result_type(operands[0], operands[-1])
    arrays = [one.numpy() if isinstance(one, torch.Tensor) else one for one in operands]
    dtype: torch.dtype = get_equivalent_dtype(np.result_type(*arrays), torch.Tensor)
    return dtype


def _try_in_torch(node: Node, shape: Any) -> None:
    """Make sure that the call works on plain tensors, which have no kernels for some of NumPy's dtypes."""
    result = node.compute({one: StandIn(one, torch.Tensor).example() for one in calls.parents(node)})
    if (result.dtype, result.shape, result.ndim) != (node.dtype, shape, len(first(node.shape))):
        raise Decline(f"its function's `{node.name}` gives another dtype or shape in torch")


def _convert(name: str, function: Any, source: StandIn, arguments: Any, keywords: dict[str, Any]) -> StandIn:
    """Record a call that changes at most the class and the dtype of `source`."""
    values = [*arguments, *keywords.values()]
    if keywords.keys() - {"dtype"} or len(values) > 1 or (values and name not in calls.TAKE_A_DTYPE):
        raise Decline(f"its function calls `{name}` with more than a dtype")
    if name in ("to", "type") and not all(type(one) is torch.dtype for one in values):
        raise Decline(f"its function calls `{name}` with something other than a dtype")
    example, before = source.example(), source.node
    result = function(example, *arguments, **keywords)
    kind, dtype = _form(name, result)
    converted = StandIn(Node("cast", before.shape, dtype, torch.Tensor.to, (before, dtype)), kind)
    if result.ndim != example.ndim:
        raise Decline(f"its function's `{name}` adds an axis")
    if result is example and name != "contiguous":
        return source
    if dtype is before.dtype and name not in calls.COPIES:
        source.is_shared = converted.is_shared = True
    return converted


def _rearrange(in_numpy: bool, name: str, function: Any, source: StandIn, arguments: Any, keywords: Any) -> StandIn:
    def rearrange(data: Any) -> Any:
        return function(data, *arguments, **keywords)

    before, replay = source.node, rearrange
    if name == "getitem":
        head, *rest = arguments[0] if type(arguments[0]) is tuple and arguments[0] else [arguments[0]]
        if type(head) is list and {*map(type, head)} == {int} and all(type(one) is slice or one is ... for one in rest):
            name, replay = "pick", partial(calls.pick, head, tuple(rest))
        elif not all(type(one) in (int, slice) or one is None or one is ... for one in (head, *rest)):
            raise Decline("its function has an index other than numbers, slices, or a list for the first axis")
    elif not is_plain((arguments, keywords)) or (in_numpy and source.kind is torch.Tensor):
        raise Decline(f"its function calls `{name}` in a way that has no fused form")
    elif name == "flip" and before.dtype is torch.uint16:
        raise Decline("its function flips uint16, which torch can do only for some strides")
    elif in_numpy:
        replay = calls.numpy_rearrangement(name, rearrange, len(first(before.shape)), arguments, keywords)
        if name != "reshape":
            rearrange(source.example())  # a MetaTensor may refuse it

    def shape_of(shape: tuple[int, ...]) -> tuple[int, ...]:
        if name == "pick":
            return len(head), *[_hollow(shape)[index][tuple(rest)] for index in head][0].shape  # noqa: RUF015
        return tuple(replay(_hollow(shape)).shape)

    shape = shared(each(shape_of, before.shape))
    if in_numpy and not first(shape):
        raise Decline("its function picks a single voxel")
    kind = np.ndarray if in_numpy else type(source.example()[...])
    result = StandIn(Node(name, shape, before.dtype, replay, (before,)), kind)
    source.is_shared = result.is_shared = True
    return result


_define_operators()


def with_substitutes(value: Any) -> Any:
    """A copy of a pure function, or of a value that one reaches, for a stand-in to go to.

    Calls such as `np.array(x)` and `isinstance` do not ask their argument what to do, so their names mean substitutes.
    """
    if id(value) in _SUBSTITUTES:
        return partial(_SUBSTITUTES[id(value)], value)
    if value is np or value is torch:
        known = {name: vars(value)[name] for name in ATTRIBUTES & vars(value).keys()}
        return SimpleNamespace(**with_substitutes(known))
    if type(value) in (tuple, list, dict):
        return map_leaves(with_substitutes, value)
    if type(value) is SimpleNamespace:
        return SimpleNamespace(**with_substitutes(vars(value)))
    if type(value) is partial:
        return partial(with_substitutes(value.func), *with_substitutes(value.args), **with_substitutes(value.keywords))
    if type(value) is not FunctionType or is_known(value):
        return value
    named = with_substitutes(reached_by(value))
    cells = tuple(CellType(named[name]) for name in value.__code__.co_freevars)
    twin = FunctionType(value.__code__, named, value.__name__, with_substitutes(value.__defaults__), cells)
    twin.__kwdefaults__ = with_substitutes(value.__kwdefaults__)
    return twin


def _make_array(function: Any, data: Any, /, *arguments: Any, **keywords: Any) -> Any:
    if keywords.get("device") is OWN_DEVICE:
        del keywords["device"]
    if type(data) is not StandIn:
        return function(data, *arguments, **keywords)
    return _convert(function.__name__, function, data, arguments, keywords)


def _ask_class(function: Any, data: Any, /, *classes: Any) -> Any:
    if type(data) is Opaque:
        data.refuse()
    return function(data.example() if type(data) is StandIn else data, *classes)


def _is_in(function: Any, data: Any, values: Any, **keywords: Any) -> Any:
    """An equality for each of the `values`."""
    if type(data) is not StandIn:
        return function(data, values, **keywords)
    numbers = values.tolist() if type(values) in (torch.Tensor, np.ndarray) else values
    numbers = list(numbers) if type(numbers) in (range, list, tuple) else [numbers]
    if keywords or not numbers or not is_plain(numbers) or data.node.dtype is torch.bool:
        raise Decline("its function calls `isin` with more than an image and some numbers")
    kind = type(function(data.example(), values))
    # Every dtype in which the call may compare has to hold them.
    for dtype in (torch.float32, data.node.dtype):
        if torch.tensor(numbers, dtype=torch.float64, device="cpu").to(dtype).tolist() != numbers:
            raise Decline(f"its function calls `isin` with a number that does not fit {dtype}")
    if not data.node.dtype.is_floating_point and not all(type(one) is int for one in numbers):
        raise Decline("its function calls `isin` on integers with floats")
    plain = StandIn(data.node, torch.Tensor)
    return StandIn(reduce(operator.or_, [plain == one for one in numbers]).node, kind)


_SUBSTITUTES: dict[int, Callable[..., Any]] = {
    **dict.fromkeys(map(id, (np.array, np.asarray, torch.tensor, torch.as_tensor, torch.from_numpy)), _make_array),
    **dict.fromkeys(map(id, (isinstance, torch.is_tensor)), _ask_class),
    **dict.fromkeys(map(id, (np.isin, torch.isin)), _is_in),
}
