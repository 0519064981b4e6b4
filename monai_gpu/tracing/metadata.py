"""A MetaTensor's metadata, kept beside a plain tensor while ops pile up and put back in one go."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, reduce
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from monai.transforms import Resize
from monai.utils import SpaceKeys, TraceKeys
from torch.utils.data import default_collate

from monai_gpu.core.ops import View
from monai_gpu.utils.arrays import plain_torch

Record = dict[str, Any]

_BLANK = vars(MetaTensor(torch.empty(1, 1, 1, 1)))
_IDENTITY = _BLANK["_meta"]["affine"]


class Metadata:
    """What a MetaTensor arrived with, which is never written to, and what has happened to it since."""

    __slots__ = ("attributes", "kind", "meta", "moves", "records")

    def __init__(self, attributes: dict[str, Any] = _BLANK, kind: type[MetaTensor] = MetaTensor) -> None:
        self.attributes, self.kind = attributes, kind
        self.meta: dict[Any, Any] = attributes.get("_meta") or {"space": SpaceKeys.RAS}
        self.moves: list[View | np.ndarray] = []  # index maps from each step's output to its input
        self.records: list[Record] = []

    @staticmethod
    def blank(rank: int) -> Metadata:
        """What `MetaTensor(tensor)` would give a tensor with `rank` spatial axes."""
        metadata = Metadata()
        metadata.replace_attribute("_spatial_ndim", max(1, min(rank, 3)))
        return metadata

    def fork(self) -> Metadata:
        twin = Metadata(self.attributes, self.kind)
        twin.meta, twin.moves, twin.records = self.meta, self.moves.copy(), [_copy_record(one) for one in self.records]
        return twin

    def replace_attribute(self, name: str, value: Any) -> None:
        if self.attributes.get(name, value) != value:
            self.attributes = {**self.attributes, name: value}

    def annotate(self, **items: Any) -> None:
        self.meta = {**self.meta, **items}

    def replace_history(self, records: list[Record]) -> None:
        self.attributes, self.records = {**self.attributes, "_applied_operations": records}, []

    def set_affine(self, affine: np.ndarray) -> None:
        self.meta, self.moves = self._current_meta(self.affine()), []
        self.annotate(affine=torch.from_numpy(affine))

    @property
    def rank(self) -> int:
        """The most spatial axes that this metadata can follow."""
        shape = self.meta.get("affine", _IDENTITY).shape
        return min(shape[0] - 1, self.attributes.get("_spatial_ndim", 3)) if len(shape) == 2 else 0

    def affine(self) -> np.ndarray:
        """The current affine, in memory of its own."""
        affine: np.ndarray = _affines([self])[0]
        return affine

    def history(self) -> list[Record]:
        # Inverses write to the records that they pop, and the old ones may belong to a cache.
        earlier = self.attributes.get("_applied_operations")
        return [*map(_copy_record, earlier), *self.records] if earlier and isinstance(earlier, list) else self.records

    def _current_meta(self, affine: np.ndarray) -> dict[Any, Any]:
        if not (self.moves and "pixdim" in self.meta and _monai_updates_pixdim()):
            return self.meta
        pixdim = _copy_item(self.meta["pixdim"])
        spacing = np.sqrt((affine[:3, :3] ** 2).sum(0))
        spacing[spacing == 0] = 1
        pixdim[1:4] = torch.from_numpy(spacing) if isinstance(pixdim, torch.Tensor) else spacing
        return {**self.meta, "pixdim": pixdim}

    def wrap(self, tensor: torch.Tensor) -> MetaTensor:
        affine = self.affine()
        meta = {name: _copy_item(value) for name, value in self._current_meta(affine).items() if name != "affine"}
        meta["affine"] = torch.from_numpy(affine)
        return _dress(tensor, self, meta, self.history(), is_batch=False)


def wrap_batch(tensor: torch.Tensor, rows: Sequence[Metadata]) -> MetaTensor:
    """`tensor` with the metadata that MONAI's collation would make of `rows`."""
    affines = _affines(rows)
    metas = [row._current_meta(affines[i]) if "pixdim" in row.meta else row.meta for i, row in enumerate(rows)]
    shared = set(metas[0]).intersection(*metas) - {"affine"}
    meta = {name: _collate([one[name] for one in metas]) for name in metas[0] if name in shared}
    meta["affine"] = torch.from_numpy(affines)
    batch = _dress(tensor, rows[0], meta, [row.history() or TraceKeys.NONE for row in rows], is_batch=True)
    if "_spatial_ndim" in _BLANK:
        ranks = [row.attributes.get("_spatial_ndim", 3) for row in rows]
        vars(batch)["_spatial_ndim"] = min(*ranks, max(tensor.ndim - 1, 1))
    return batch


def _dress(
    tensor: torch.Tensor, like: Metadata, meta: dict[Any, Any], history: list[Any], is_batch: bool
) -> MetaTensor:
    wrapped = tensor.as_subclass(like.kind)
    state = {"_meta": meta, "_applied_operations": history, "_pending_operations": [], "_is_batch": is_batch}
    wrapped.__dict__ = like.attributes | state
    return wrapped


def _affines(rows: Sequence[Metadata]) -> np.ndarray:
    """The current affines of `rows`, worked out together."""
    stored = [row.meta.get("affine", _IDENTITY) for row in rows]
    with plain_torch():
        stacked = torch.stack([one if type(one) is torch.Tensor else torch.as_tensor(one) for one in stored])
        affines = stacked.numpy(force=True).astype(np.float64, copy=False)
    by_size: dict[int, dict[int, np.ndarray]] = {}
    for index, row in enumerate(rows):
        if row.moves:
            total = reduce(np.ndarray.dot, [move.matrix if isinstance(move, View) else move for move in row.moves])
            by_size.setdefault(len(total), {})[index] = total
    for size, totals in by_size.items():
        moves, moved = np.array(list(totals.values())), list(totals)
        if size != affines.shape[-1]:  # a 2D image with a 3D affine
            widen, rest = _embedding(size, affines.shape[-1])
            moves = widen @ moves @ widen.T + rest
        affines[moved] = affines[moved] @ moves
    return affines


@cache
def _embedding(small: int, large: int) -> tuple[np.ndarray, np.ndarray]:
    """A matrix that puts the leading axes and the homogeneous one in a larger space, and the identity on the others."""
    widen = np.eye(large)[:, [*range(small - 1), -1]]
    return widen, np.eye(large) - widen.dot(widen.T)


def _collate(values: list[Any]) -> Any:
    """`default_collate`, many times faster on the small arrays of an image header."""
    first = values[0]
    if isinstance(first, str):
        return values
    if type(first) is np.ndarray and first.dtype.kind in "iuf" and first.dtype.isnative:
        shape, dtype = first.shape, first.dtype
        if all(type(one) is np.ndarray and one.shape == shape and one.dtype == dtype for one in values):
            return torch.from_numpy(np.array(values))
    return default_collate(values)


def _copy_item(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.clone()
    return value.copy() if isinstance(value, np.ndarray | list | dict) else value


def _copy_record(record: Any) -> Any:
    if type(record) is not dict:
        return record
    return {name: _copy_record(value) if type(value) is dict else value for name, value in record.items()}


@cache
def _monai_updates_pixdim() -> bool:
    """Whether this MONAI keeps a header's `pixdim` in step with the affine."""
    image = MetaTensor(torch.empty(1, 2, 2, 2, device="cpu"), meta={"pixdim": np.ones(8)})
    moved = Resize.track_transform_meta(image, affine=np.diag([2.0, 2.0, 2.0, 1.0]))
    return bool(moved.meta["pixdim"][1] == 2)
