"""What a chain returns when it has stopped at its boundary."""

from __future__ import annotations

import copy
import dis
import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

import numpy as np
import torch

from monai_gpu.integrations.private import register_container
from monai_gpu.utils import mapped
from monai_gpu.utils.arrays import is_numeric, plain_torch
from monai_gpu.utils.caching import Lazy
from monai_gpu.utils.objects import leaves, map_leaves, rebuilt

_BUFFER_BYTES = 1 << 30  # anything larger is a source that the user's code looked up, not a buffer that it fills


@dataclass(slots=True, eq=False)
class Item:
    """An output of a head, or a part of one, such as the mask.

    Attributes:
        index: the one that it was read for. A part has none.
        tail: the number of the chain whose tail it has yet to go through, if any.
        seed: what the dataset seeded that chain with for it.
        order: tells in which order the chains returned the parts.
    """

    sample: Any
    index: Any = None
    tail: int | None = None
    seed: int | None = None
    order: int = 0


class Waiting(Lazy):
    """What a hand-written dataset gets of an `item`. Its first use runs the tail."""

    item: Item


class WaitingDict(Waiting, dict[Any, Any]):
    """One sample."""


class WaitingList(Waiting, list[Any]):
    """A sample's patches."""


# torchvision's transforms go by the exact class, and would pass these by.
register_container(
    WaitingDict, lambda one: (list(one.values()), list(one)), lambda values, keys: dict(zip(keys, values, strict=True))
)
register_container(WaitingList, lambda one: (list(one), None), lambda values, _: list(values))


def substituted(data: Any, function: Callable[[Any], Any]) -> Any:
    """`data` with `function` applied to each `Waiting` and `Item` in its plain containers. It touches none.

    A container that holds none is returned as it is.
    """
    if isinstance(data, Waiting | Item):
        return function(data)
    if not (type(data) in (dict, list, tuple) or (isinstance(data, tuple) and hasattr(data, "_make"))):
        return data
    before = list(data.values() if type(data) is dict else data)
    after = [substituted(part, function) for part in before]
    if all(map(operator.is_, before, after)):
        return data
    return dict(zip(data, after, strict=True)) if type(data) is dict else rebuilt(data, after)


def detached(sample: Any) -> Any:
    """`sample` as it is now. What the user's code later writes to its containers or buffers does not reach this."""

    def own(leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray):
            is_buffer = leaf.flags.writeable and not isinstance(leaf, np.memmap) and leaf.nbytes <= _BUFFER_BYTES
            return leaf.copy(order="K") if is_buffer else leaf
        if not isinstance(leaf, torch.Tensor):
            return leaf
        with plain_torch():
            if leaf.layout is not torch.strided or _is_source(leaf):
                return leaf
            twin = leaf.clone().as_subclass(type(leaf))
        vars(twin).update({name: copy.copy(value) for name, value in vars(leaf).items()})
        return twin

    return map_leaves(own, substituted(sample, lambda one: one.plain() if isinstance(one, Waiting) else one))


def _is_source(tensor: torch.Tensor) -> bool:
    is_shared = tensor.nbytes >= mapped.HUGE and tensor.is_cpu and tensor.is_shared()
    return is_shared or tensor.nbytes > _BUFFER_BYTES or mapped.region_of_tensor(tensor) is not None


def size_of(sample: Any) -> int:
    """The bytes of its arrays."""
    with plain_torch():
        return sum(leaf.nbytes for leaf in leaves(sample) if is_numeric(leaf))


def is_guarded(frame: FrameType | None, until: str) -> bool:
    """Whether the user's code in `frame`, or in its callers up to the module `until`, is inside a `try` or `with`."""
    while frame is not None and (module := str(frame.f_globals.get("__name__"))) != until:
        if not module.startswith(("monai.", "monai_gpu.", "torch.")) and _has_handler(frame.f_code, frame.f_lasti):
            return True
        frame = frame.f_back
    return False


@lru_cache(256)
def _has_handler(code: CodeType, offset: int) -> bool:
    listing = dis.Bytecode(code)
    if hasattr(listing, "exception_entries"):
        return any(entry.start <= offset < entry.end for entry in listing.exception_entries)
    return any(one.opname.startswith("SETUP_") and one.offset < offset < (one.argval or 0) for one in listing)
