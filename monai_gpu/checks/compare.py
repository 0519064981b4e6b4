"""Hold a batch against the one that stock MONAI made, to the tolerance that the package promises, and report on it.

Values may differ by rounding, and whole numbers not at all. Beyond that a voxel may differ only where a tie explains
it: its coordinate lies halfway between two nearest neighbours, and it has the value of the other one.
"""

from __future__ import annotations

import itertools
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from monai.data import MetaTensor
from torch.nn.functional import grid_sample
from torch.overrides import TorchFunctionMode

from monai_gpu.utils.arrays import from_numpy, is_numeric

VALUE_TOLERANCE = 1e-3  # of the value range
TIE_SHARE = 1e-3  # of the voxels, which may lie at ties
TIE_WIDTH = 1e-3  # in voxels: how near to halfway between two voxels a coordinate counts as a tie
TIE_DIRECTIONS = tuple(itertools.product((-1, 1), repeat=3))
AFFINE_TOLERANCE = 1e-3
_ROUNDING = 1e-6  # of the largest magnitude, for images with next to no range

T = TypeVar("T")
Path = tuple[Any, ...]


class Replacing(TorchFunctionMode):
    """Calls `replacement` in place of one of torch's functions."""

    def __init__(self, function: Callable[..., Any], replacement: Callable[..., Any]) -> None:
        super().__init__()
        self._function, self._replacement = function, replacement

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self._replacement if func is self._function else func)(*args, **(kwargs or {}))


def moving_ties(signs: Sequence[float]) -> Replacing:
    """Moves nearest-neighbour warps by `TIE_WIDTH` along each axis, so that only voxels from a tie change."""
    return Replacing(grid_sample, partial(_sample_moved, signs))


def _sample_moved(signs: Sequence[float], image: torch.Tensor, grid: torch.Tensor, **options: Any) -> torch.Tensor:
    if options["mode"] == "nearest":
        spans = [max(side - bool(options["align_corners"]), 1) for side in reversed(image.shape[2:])]
        grid = grid + grid.new_tensor([2 * TIE_WIDTH * sign / span for sign, span in zip(signs, spans, strict=False)])
    return grid_sample(image, grid, **options)


def with_ties_moved(function: Callable[[], T]) -> Iterator[T]:
    """What `function()` returns for each way to settle the ties."""
    for signs in TIE_DIRECTIONS:
        with moving_ties(signs):
            result = function()
        yield result


class Voxels:
    """The voxels of `got` that are more than `limit` from those of `want`, and those of them that no tie explains."""

    def __init__(self, got: Any, want: Any, limit: float, tied: Iterable[Any] = ()) -> None:
        self._got, self._limit = got, limit
        self.wrong = self.unexplained = self._differ(want)
        for other in tied:
            self.explain(other)

    def _differ(self, other: Any) -> torch.Tensor:
        ours, stock = _wide(self._got), _wide(other)
        return ~torch.isclose(ours, stock.to(ours.dtype), rtol=0, atol=self._limit, equal_nan=True)

    def explain(self, tied: Any) -> None:
        """Excuse those that equal `tied`, which is `want` with its ties moved."""
        self.unexplained = self.unexplained & self._differ(tied)

    @property
    def are_few(self) -> bool:
        return int(self.wrong.sum()) <= TIE_SHARE * self.wrong.numel()

    @property
    def problem(self) -> str | None:
        if count := int(self.unexplained.sum()):
            return f"{count} of {self.wrong.numel()} voxels differ, at no tie"
        return None if self.are_few else f"{self.wrong.double().mean():.2%} of voxels differ at ties"


def finite_range(values: Any) -> float:
    finite = _finite(values)
    return float(finite.max() - finite.min()) if len(finite) else 0.0


def tolerance(want: Any, rounding: float = 0.0) -> float:
    """0 for whole numbers. Else a share of the range, and at least the share `rounding` of the largest magnitude."""
    finite = _finite(want)
    if torch.equal(finite, finite.round()):
        return 0.0
    return max(VALUE_TOLERANCE * float(finite.max() - finite.min()), rounding * float(finite.abs().max()))


def _wide(array: Any) -> torch.Tensor:
    plain = from_numpy(array) if isinstance(array, np.ndarray) else array.as_subclass(torch.Tensor).detach().cpu()
    return plain.to(torch.complex128 if plain.is_complex() else torch.float64)


def _finite(array: Any) -> torch.Tensor:
    values = _wide(array)
    values = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
    return values[values.isfinite()]


@dataclass(frozen=True)
class Difference:
    """How the entry at `path` in a batch differs. `problem` is None while that is within the tolerance."""

    path: Path
    problem: str | None = None
    largest: float = 0.0
    value_range: float = 0.0
    ties: int = 0

    @property
    def name(self) -> str:
        first, *others = self.path if self.path and not isinstance(self.path[0], int) else ("batch", *self.path)
        return str(first) + "".join(f"[{key}]" for key in others)

    def __str__(self) -> str:
        if not self.largest:
            return f"{self.name}: {self.problem or 'identical'}"
        size = f"largest difference {self.largest:.2g} in a range of {self.value_range:.4g}"
        if self.problem:
            return f"{self.name}: {self.problem}; {size}"
        return f"{self.name}: {size}{f'; voxels that took the other side of a tie: {self.ties}' if self.ties else ''}"


def compare(got: Any, want: Any, tied: Iterable[Any] = ()) -> list[Difference]:
    """A difference for every array in the batch, and for any other entry that is unequal.

    `tied` gives `want` with its ties moved in each way. It is read only as far as that may explain something.
    """
    found, arrays = [], {}
    for path, ours, stock in _pairs(got, want):
        if problem := _form_problem(ours, stock):
            found.append(Difference(path, problem))
        elif is_numeric(stock):
            arrays[path] = ours, stock, Voxels(ours, stock, tolerance(stock, _ROUNDING))
    doubtful = {path: voxels for path, (_, _, voxels) in arrays.items() if voxels.problem and voxels.are_few}
    for other in tied if doubtful else ():
        for path, ours, stock in _pairs(got, other):
            if path in doubtful and getattr(stock, "shape", None) == ours.shape:
                doubtful[path].explain(stock)
        if not any(voxels.problem for voxels in doubtful.values()):
            break
    for path, (ours, stock, voxels) in arrays.items():
        errors, count = _finite((_wide(ours) - _wide(stock)).abs()), int(voxels.wrong.sum())
        problem = voxels.problem if voxels.are_few else f"{count / voxels.wrong.numel():.2%} of voxels differ"
        found.append(Difference(path, problem, float(errors.max()) if len(errors) else 0.0, finite_range(stock), count))
    return found


def _pairs(got: Any, want: Any, path: Path = ()) -> Iterator[tuple[Path, Any, Any]]:
    """The entries that stand in the same place, down to containers whose keys or lengths differ."""
    if isinstance(want, Mapping) and isinstance(got, Mapping) and set(got) == set(want):
        for key in want:
            yield from _pairs(got[key], want[key], (*path, key))
    elif isinstance(want, list | tuple) and isinstance(got, list | tuple) and len(got) == len(want):
        for index, (ours, stock) in enumerate(zip(got, want, strict=True)):
            yield from _pairs(ours, stock, (*path, index))
    else:
        yield path, got, want


def _form_problem(got: Any, want: Any) -> str | None:
    """Any difference but that of voxels."""
    if isinstance(want, Mapping) and isinstance(got, Mapping):
        return f"has the keys {sorted(map(str, got))}, not {sorted(map(str, want))}"
    if isinstance(want, list | tuple) and isinstance(got, list | tuple):
        return f"has {len(got)} items, not {len(want)}"
    if not (is_numeric(got) or is_numeric(want)):
        with suppress(AssertionError):
            np.testing.assert_equal(got, want)  # unlike ==, this takes arrays and holds NaN equal to NaN
            return None
        return f"is {got!r:.80}, not {want!r:.80}"
    if not (is_numeric(got) and is_numeric(want)) or isinstance(got, np.ndarray) != isinstance(want, np.ndarray):
        return f"is a {type(got).__name__}, not a {type(want).__name__}"
    if got.shape != want.shape or got.dtype != want.dtype:
        return f"is {tuple(got.shape)} {got.dtype}, not {tuple(want.shape)} {want.dtype}"
    if not isinstance(want, MetaTensor):
        return None
    if not isinstance(got, MetaTensor) or got.affine.shape != want.affine.shape:
        return "has no affine for each sample"
    if not torch.allclose(got.affine.cpu().double(), want.affine.cpu().double(), atol=AFFINE_TOLERANCE):
        return "has another affine"
    if _history(got.applied_operations) != _history(want.applied_operations):
        return "records other steps for its inverse"
    return None


def _history(records: Any) -> Any:
    if isinstance(records, list):
        return [_history(record) for record in records]
    return records.get("class") if isinstance(records, Mapping) else []  # MONAI collates no history into a marker


class Line(NamedTuple):
    """One finding. ``passed`` is None for a plain fact, and for what could not be checked."""

    topic: str
    text: str
    passed: bool | None = None

    def __str__(self) -> str:
        mark = {True: "ok", False: "FAIL", None: ""}[self.passed]
        start = f"{mark:<5}{self.topic:<10}"
        return start + textwrap.indent(self.text, " " * len(start)).lstrip()


@dataclass(repr=False)
class Report:
    """The result of ``check``: print it to read it. It is true only if everything passed.

    Attributes:
        speedup: stock MONAI's time over ours.
        advice: the change to a loader that gained most, if one did.
        plan: what the loader's ``explain()`` says.
    """

    lines: list[Line] = field(default_factory=list)
    speedup: float | None = None
    advice: str | None = None
    plan: str | None = None

    def add(self, topic: str, text: str, passed: bool | None = None) -> None:
        self.lines.append(Line(topic, text, passed))

    @property
    def passed(self) -> bool:
        return all(line.passed is not False for line in self.lines)

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return "\n".join([*map(str, self.lines), "PASSED" if self.passed else "FAILED"])
