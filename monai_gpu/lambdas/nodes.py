"""What is recorded of a function: the arrays that it makes, each with the call that makes it."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field
from typing import Any

import torch

from monai_gpu.core.rows import Each, distinct, each, first, shared
from monai_gpu.core.tensors import split_shape
from monai_gpu.tracing.reading import Uneven
from monai_gpu.tracing.registry import Decline
from monai_gpu.utils.nested import leaves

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


def parents(node: Node) -> list[Node]:
    return list(dict.fromkeys(one for one in leaves((node.arguments, node.keywords)) if type(one) is Node))
