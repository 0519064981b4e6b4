"""Hold a batch against the one that stock MONAI made, to the tolerance that the package promises."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor

VALUE_TOLERANCE = 1e-3  # of the value range
TIE_SHARE = 1e-3  # voxels that nearest-neighbour rounding may settle the other way
AFFINE_TOLERANCE = 1e-3
_ROUNDING = 1e-6  # of the largest magnitude, for images with next to no range


@dataclass(frozen=True)
class Difference:
    """How one entry of a batch differs. ``problem`` is None while that is within the tolerance."""

    name: str
    problem: str | None = None
    largest: float = 0.0
    value_range: float = 0.0
    share: float = 0.0  # of voxels beyond the tolerance

    def __str__(self) -> str:
        if self.problem and not self.largest:
            return f"{self.name}: {self.problem}"
        if not self.largest:
            return f"{self.name}: identical"
        size = f"largest difference {self.largest:.2g} in a range of {self.value_range:.4g}"
        ties = f"; {100 * self.share:.2g}% of voxels are beyond rounding, {TIE_SHARE:.1%} may be" if self.share else ""
        return f"{self.name}: {self.problem}; {size}" if self.problem else f"{self.name}: {size}{ties}"


def compare(got: Any, want: Any, name: str = "batch") -> Iterator[Difference]:
    """Yield a difference for every array in the batch, and for any other entry that is unequal."""
    if isinstance(want, Mapping) and isinstance(got, Mapping):
        if set(got) != set(want):
            yield Difference(name, f"has the keys {sorted(map(str, got))}, not {sorted(map(str, want))}")
        for key in filter(got.__contains__, want):
            yield from compare(got[key], want[key], str(key) if name == "batch" else f"{name}[{key}]")
    elif isinstance(want, (list, tuple)) and isinstance(got, (list, tuple)):
        if len(got) != len(want):
            yield Difference(name, f"has {len(got)} items, not {len(want)}")
        for index, (ours, stock) in enumerate(zip(got, want, strict=False)):
            yield from compare(ours, stock, f"{name}[{index}]")
    elif isinstance(want, torch.Tensor) and isinstance(got, torch.Tensor):
        problem = _form_problem(got, want)
        yield Difference(name, problem) if problem else _compare_values(got, want, name)
    elif isinstance(want, torch.Tensor) or isinstance(got, torch.Tensor):
        yield Difference(name, f"is a {type(got).__name__}, not a {type(want).__name__}")
    elif not _equal(got, want):
        yield Difference(name, f"is {got!r:.80}, not {want!r:.80}")


def _equal(got: Any, want: Any) -> bool:
    try:
        np.testing.assert_equal(got, want)  # unlike ==, this takes arrays and holds NaN equal to NaN
    except AssertionError:
        return False
    return True


def _form_problem(got: torch.Tensor, want: torch.Tensor) -> str | None:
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


def _compare_values(got: torch.Tensor, want: torch.Tensor, name: str) -> Difference:
    ours, stock = (_real(tensor) for tensor in (got, want))
    finite = stock.isfinite()
    if not finite.all() or not ours.isfinite().all():
        if not torch.equal(ours.isfinite(), finite) or not _equal(ours[~finite].numpy(), stock[~finite].numpy()):
            return Difference(name, "has NaNs or infinities in other places")
        ours, stock = ours[finite], stock[finite]
    if not stock.numel():
        return Difference(name)
    errors, value_range = (ours - stock).abs_(), float(stock.max() - stock.min())
    is_label = torch.equal(stock, stock.round())
    limit = 0.0 if is_label else max(VALUE_TOLERANCE * value_range, _ROUNDING * float(stock.abs().max()))
    share = int((errors > limit).sum()) / errors.numel()
    problem = None
    if share > TIE_SHARE:
        problem = f"{share:.2%} of voxels differ"
    elif is_label and not torch.equal(ours, ours.round()):
        problem = "whole numbers were blended"
    return Difference(name, problem, float(errors.max()), value_range, share)


def _real(tensor: torch.Tensor) -> torch.Tensor:
    plain = tensor.as_subclass(torch.Tensor).detach().cpu()
    return (torch.view_as_real(plain) if plain.is_complex() else plain).double()
