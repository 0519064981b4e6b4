"""The numbers that a transform would draw for a group's rows in turn, from its own generator.

Each function leaves a transform's attributes as the last row's draws would.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from monai_gpu.core.ops import RandomStream
from monai_gpu.core.rows import Each, Shape, Subset, as_array, each, listed
from monai_gpu.core.views import contiguous_strides
from monai_gpu.tracing.registry import Decline
from monai_gpu.utils.caching import array_cache

_ENDS = operator.itemgetter(0, 1)
Ranges = tuple[tuple[float, ...], tuple[float, ...]]  # their lows, and their lengths


def ranges(*pairs: Sequence[Any]) -> Ranges:
    """What uniform numbers are drawn from. Declines those that NumPy would refuse."""
    try:
        return _ranges(*map(float, itertools.chain.from_iterable(map(_ENDS, pairs))))
    except (TypeError, IndexError):
        raise Decline(f"{pairs} are not pairs of numbers") from None


@lru_cache(256)
def _ranges(*ends: float) -> Ranges:
    lows, lengths = ends[::2], tuple(map(operator.sub, ends[1::2], ends[::2]))
    if not all(map(math.isfinite, lengths)):
        raise Decline(f"the ranges {tuple(zip(lows, ends[1::2], strict=True))} are not finite")
    return lows, lengths


def to_ranges(numbers: np.ndarray, bounds: Ranges) -> np.ndarray:
    """Take the last columns of `numbers` from [0, 1) to `bounds`, in place."""
    lows, lengths = _in_full(bounds, numbers.shape)
    numbers *= lengths
    numbers += lows
    return numbers


@array_cache(256)
def _in_full(bounds: Ranges, shape: Shape) -> tuple[np.ndarray, ...]:
    """NumPy takes twice as long where it has to broadcast."""
    return tuple(np.tile((0.0,) * (shape[1] - len(one)) + one, (shape[0], 1)) for one in bounds)


@array_cache(64)
def everyone(count: int) -> Subset:
    return Subset(np.ones(count, bool))


def gate(t: Any, count: int) -> Subset:
    """The rows for which `t` fires, if that is all that it draws."""
    numbers, prob = t.R.random_sample(count), t.prob
    t._do_transform = numbers.item(-1) < prob
    return everyone(count) if prob >= 1 else Subset.of(numbers < prob)


def uniforms(t: Any, count: int, bounds: Ranges) -> tuple[Subset, np.ndarray]:
    """The rows for which `t` fires, and for each of those the uniform numbers that it then draws."""
    width, draw, prob = len(bounds[0]), t.R.random_sample, t.prob
    if prob >= 1:
        t._do_transform = True
        return everyone(count), to_ranges(draw((count, 1 + width)), bounds)[:, 1:]
    # Where a row's gate lies among the numbers depends on the earlier gates. No more are drawn than are surely needed.
    numbers: list[float] = []
    flags, starts, place = [], [], 0
    for left in range(count, 0, -1):
        if place >= len(numbers):
            numbers += draw(place + left - len(numbers)).tolist()
        flags.append(fires := numbers[place] < prob)
        if fires:
            starts.append(place + 1)
            place += width
        place += 1
    numbers += draw(place - len(numbers)).tolist()
    t._do_transform = flags[-1]
    drawn = np.array([numbers[start : start + width] for start in starts]).reshape(len(starts), width)
    return Subset.of(np.array(flags)), to_ranges(drawn, bounds)


def fire(t: Any, inner: Any, count: int, bounds: Ranges) -> tuple[Subset, np.ndarray]:
    """`uniforms` of an array transform (`t` is `inner`), or of a dictionary one whose gate comes before `inner`."""
    if t is inner or (outer := gate(t, count)).is_all:
        return uniforms(inner, count, bounds)
    if not outer.mask:
        return outer, np.empty((0, len(bounds[0])))
    fired, numbers = uniforms(inner, len(outer.rows), bounds)
    return outer.within(fired), numbers


def fire_after_drawing(t: Any, inner: Any, count: int, bounds: Ranges) -> tuple[Subset, np.ndarray, np.ndarray]:
    """Like `fire`, where a dictionary transform has `inner` draw for every row. All that it drew comes last."""
    outer = None if t is inner else gate(t, count)
    fired, numbers = uniforms(inner, count, bounds)
    if outer is None or outer.is_all:
        return fired, numbers, numbers
    both = Subset.of(outer.flags & fired.flags)
    return both, numbers[fired.places[both.rows]], numbers


def fire_each(t: Any, inner: Any, count: int, draw: Callable[..., Any], *arguments: Any) -> tuple[Subset, Each]:
    """Like `fire`, for draws that need a loop: `draw` makes all that `inner` does for a row's `arguments`.

    Returns what it gave for the rows that fired.
    """
    flags = [True] * count if t is inner else gate(t, count).flags.tolist()
    drawn = Each()
    for row, is_open, *own in zip(range(count), flags, *[listed(one, count) for one in arguments], strict=True):
        if is_open:
            result = draw(*own)
            flags[row] = inner._do_transform
            if inner._do_transform:
                drawn.append(result)
    return everyone(count) if len(drawn) == count else Subset.of(np.array(flags, bool)), drawn


def open_gate(t: Any) -> bool:
    """Draw one row's gate."""
    t._do_transform = t.R.random_sample() < t.prob
    return bool(t._do_transform)


def integers(generator: np.random.RandomState, stop: Any) -> Callable[[], int]:
    """A quicker `generator.randint(stop)`. NumPy has frozen how that masks and rejects words."""
    bits = getattr(generator, "_bit_generator", None) if type(generator) is np.random.RandomState else None
    if type(bits) is not np.random.MT19937 or type(stop) is not int or not 1 < stop < 1 << 63:
        return lambda: int(generator.randint(stop, dtype=np.int64))
    mask, word = (1 << (stop - 1).bit_length()) - 1, bits.random_raw
    words: Callable[[], int] = (lambda: word() << 32 | word()) if mask >> 32 else word

    def draw() -> int:
        while (number := words() & mask) >= stop:
            pass
        return number

    return draw


def keep_last(t: Any, names: str, numbers: np.ndarray) -> None:
    """Set an attribute of `t` to each of the last row's `numbers`."""
    if len(numbers):
        vars(t).update(zip(names.split(), numbers[-1].tolist(), strict=False))


def seed(generator: np.random.RandomState) -> int:
    """The 62 bits that one row's dense random field is made from."""
    return integers(generator, 1 << 62)()


def stream(seeds: Sequence[int] | int, shape: Shape | Each) -> RandomStream:
    """Random numbers for arrays of `shape`, from the `seed` of each row or of the only one."""
    bits = seeds if isinstance(seeds, int) else np.array(seeds, np.int64)
    return RandomStream(bits >> 30, bits % (1 << 30) << 32, as_array(each(contiguous_strides, shape)))
