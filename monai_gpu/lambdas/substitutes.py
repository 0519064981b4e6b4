"""Some calls, such as `np.array(x)` and `isinstance`, do not ask their argument what to do.

So a stand-in goes to a copy of the user's function, in which their names mean the substitutes that are defined here.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial, reduce
from types import CellType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from monai_gpu.lambdas.purity import is_known, is_plain, reached_by
from monai_gpu.lambdas.recording import OWN_DEVICE, Opaque, StandIn, convert
from monai_gpu.tracing.registry import Decline
from monai_gpu.utils.nested import map_leaves


def with_substitutes(value: Any) -> Any:
    """A copy of a pure function, or of a value that one reaches."""
    if id(value) in _SUBSTITUTES:
        return partial(_SUBSTITUTES[id(value)], value)
    if value is np or value is torch:
        return _Module(value)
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


class _Module:
    def __init__(self, module: ModuleType) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return with_substitutes(getattr(self._module, name))


def _make_array(function: Any, data: Any, /, *arguments: Any, **keywords: Any) -> Any:
    if keywords.get("device") is OWN_DEVICE:
        del keywords["device"]
    if type(data) is not StandIn:
        return function(data, *arguments, **keywords)
    return convert(function.__name__, function, data, arguments, keywords)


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
