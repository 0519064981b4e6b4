"""The calls on arrays that can be recorded: the node that each becomes, its shape, and its form in plain torch."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch

from monai_gpu.core.rows import Each, distinct, each, first, shared
from monai_gpu.core.tensors import split_shape
from monai_gpu.tracing.reading import Uneven
from monai_gpu.tracing.registry import Decline
from monai_gpu.utils.arrays import value_range
from monai_gpu.utils.objects import leaves


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


ALIASES = {"clip": "clamp", "absolute": "abs", "negative": "neg", "concatenate": "cat", "concat": "cat"}
ALIASES |= {"subtract": "sub", "multiply": "mul", "divide": "truediv", "true_divide": "truediv", "div": "truediv"}
ALIASES |= {"greater": "gt", "greater_equal": "ge", "less": "lt", "less_equal": "le", "equal": "eq", "not_equal": "ne"}
ALIASES |= {"bitwise_and": "and", "bitwise_or": "or", "bitwise_xor": "xor", "bitwise_not": "invert", "power": "pow"}
ALIASES |= {"moveaxis": "movedim", "expand_dims": "unsqueeze"}

COMPARISONS = _names("gt ge lt le eq ne")
ARITHMETIC = _names("add sub mul truediv floordiv mod pow and or xor")
FILLS = _names("ones_like zeros_like full_like")
# In these NumPy and torch agree, once the operands have one dtype.
_SHARED = COMPARISONS | ARITHMETIC - {"floordiv", "mod"}
_SHARED |= _names("neg abs invert clamp where maximum minimum logical_and logical_or logical_not isnan sqrt exp log")
_UNARY = _names("ones_like zeros_like round nan_to_num")  # their other arguments differ between torch and NumPy
_SHARED |= _UNARY | _names("log1p tanh floor ceil")
ELEMENTWISE = _SHARED | ARITHMETIC | FILLS
ELEMENTWISE |= _names("clamp_min clamp_max sigmoid relu sign square masked_fill softmax")
REDUCTIONS = _names("sum mean std min max amin amax argmax any all")
JOINS = _names("cat stack")
REARRANGEMENTS = _names("getitem squeeze unsqueeze permute transpose movedim reshape repeat repeat_interleave flip")
COPIES = _names("clone copy array tensor")
TAKE_A_DTYPE = _names("to type astype array asarray tensor as_tensor")
CONVERSIONS = COPIES | TAKE_A_DTYPE | _names("float double half long int short byte bool contiguous numpy from_numpy")
CONVERSIONS |= {"detach"}
IN_PLACE = frozenset(f"{name}_" for name in ELEMENTWISE | {"clip", "div"} if hasattr(torch.Tensor, f"{name}_"))
NAMES = ELEMENTWISE | REDUCTIONS | JOINS | REARRANGEMENTS | CONVERSIONS | IN_PLACE | ALIASES.keys()

_PROMOTES_BY_VALUE = np.lib.NumpyVersion(np.__version__) < "2.0.0"


def reduced_shape(
    shape: tuple[int, ...], dim: Any = None, keepdim: bool = False, axis: Any = None, keepdims: bool = False
) -> tuple[int, ...]:
    return tuple(torch.empty(shape, device="meta").sum(axis if dim is None else dim, keepdim or keepdims).shape)


def joined_shape(name: str, shapes: list[tuple[int, ...]], dim: int = 0, axis: int = 0) -> tuple[int, ...]:
    if name == "stack":
        shapes = [np.expand_dims(np.broadcast_to(0, shape), dim or axis).shape for shape in shapes]
    place = (dim or axis) % len(shapes[0])
    ((before, after),) = {(shape[:place], shape[place + 1 :]) for shape in shapes}
    return *before, sum(shape[place] for shape in shapes), *after


def pick(indices: list[int], rest: tuple[Any, ...], data: torch.Tensor) -> torch.Tensor:
    """`data[indices, *rest]`, without sending the list to the device."""
    return torch.stack([data[index][rest] for index in indices])


def as_numpy_does(name: str, common: torch.dtype, *operands: Any) -> torch.Tensor:
    """NumPy's elementwise function `name` in torch, for operands that it would convert to `common`."""
    like = next(one for one in operands if isinstance(one, torch.Tensor))

    def convert(one: Any) -> Any:
        if isinstance(one, torch.Tensor):
            return one.to(common)
        return None if one is None else like.new_full((), one, dtype=common)

    function = getattr(torch, name, None) or getattr(operator, f"__{name}__")
    first = operands[0].bool() if name == "where" else convert(operands[0])
    result: torch.Tensor = function(first, *map(convert, operands[1:]))
    return result


def numpy_operands(name: str, common: torch.dtype, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """All operands of an elementwise call of NumPy's that computes in `common`, in their order."""
    keywords = {key.removeprefix("a_"): value for key, value in keywords.items()}
    if name == "clamp":
        arguments += tuple(keywords.pop(key, None) for key in ("min", "max")[len(arguments) - 1 :])
    if name not in _SHARED or keywords or len(arguments) > (1 if name in _UNARY else 3):
        raise Decline(f"its function calls NumPy's `{name}` in a way that has no fused form")
    operands = tuple(one.item() if isinstance(one, np.generic) else one for one in arguments)
    if not common.is_floating_point:
        low, high = value_range(common)
        if name == "pow" or any(type(one) in (int, float) and not low <= one <= high for one in operands):
            raise Decline(f"its function calls NumPy's `{name}` with a number that may not fit {common}")
    if _PROMOTES_BY_VALUE and {one.dtype for one in operands if type(one) is Node and not first(one.shape)} - {common}:
        raise Decline("its function hands NumPy a single value as an array")
    return operands


def reduce_as_numpy_does(
    name: str, dtype: torch.dtype, data: torch.Tensor, /, axis: Any = None, *, keepdims: bool = False
) -> torch.Tensor:
    """NumPy's reduction `name` in torch, where that gives `dtype`."""
    if name == "argmax":
        return data.argmax(axis, keepdims)
    function = getattr(torch, {"min": "amin", "max": "amax"}.get(name, name))
    options = {"correction": 0} if name == "std" else {}
    axes = tuple(range(data.ndim)) if axis is None else axis
    result: torch.Tensor = function(data.to(dtype), dim=axes, keepdim=keepdims, **options)
    return result


def numpy_rearrangement(
    name: str, rearrange: Callable[[Any], Any], ndim: int, arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> Callable[..., torch.Tensor]:
    """The torch function that does what a call of NumPy's does, whose arguments may have other names."""
    if name == "permute" or any(type(one) is str for one in (*arguments, *keywords.values())):
        raise Decline(f"its function calls NumPy's `{name}` in a way that has no fused form")
    if name == "flip":
        axis = keywords.get("axis", *arguments[:1])
        return partial(torch.flip, dims=np.ravel(range(ndim) if axis is None else axis).tolist())
    if name == "repeat":
        given = dict(zip(("repeats", "axis"), arguments, strict=False)) | keywords
        return partial(torch.repeat_interleave, repeats=given["repeats"], dim=given.get("axis"))
    if name in ("movedim", "transpose"):
        order = rearrange(np.broadcast_to(0, range(2, 2 + ndim))).shape
        return partial(torch.permute, dims=[size - 2 for size in order])
    return lambda data: data.reshape(rearrange(np.broadcast_to(0, data.shape)).shape)


_DTYPES = {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.uint16}
_DTYPES |= {torch.float16, torch.bfloat16, torch.float32, torch.float64}


@dataclass(eq=False)
class Node:
    """An array that `function` makes of plain tensors, which nodes stand for among its `arguments` and `keywords`.

    Attributes:
        name: of the call, whichever way it was spelled. The function's own argument has none.
        shape: for all rows, or for each.
        common: the dtype in which an elementwise call computes.
        number: is above those of the nodes that it is made of.
    """

    name: str
    shape: Any
    dtype: torch.dtype
    function: Any = None
    arguments: tuple[Any, ...] = ()
    keywords: dict[str, Any] = field(default_factory=dict)
    common: torch.dtype | None = None
    number: int = field(default_factory=itertools.count().__next__)

    def __post_init__(self) -> None:
        if self.dtype not in _DTYPES or any(0 in shape for shape in distinct(self.shape)):
            raise Decline(f"its function meets an array of {self.dtype} and shape {first(self.shape)}")
        if type(forms := shared(each(lambda shape: (len(shape), split_shape(shape)[0]), self.shape))) is Each:
            raise Uneven(forms)

    def compute(self, values: dict[Node, torch.Tensor]) -> Any:
        """The array, given the `values` of its parents."""

        def look_up(one: Any) -> Any:
            return values[one] if type(one) is Node else list(map(look_up, one)) if type(one) in (list, tuple) else one

        keywords = {name: look_up(one) for name, one in self.keywords.items()}
        return self.function(*map(look_up, self.arguments), **keywords)


def parents(node: Node) -> list[Node]:
    return list(dict.fromkeys(one for one in leaves((node.arguments, node.keywords)) if type(one) is Node))
