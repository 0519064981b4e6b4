"""The metadata of a group's MetaTensors, kept beside their voxels while ops pile up.

Affines move by products that round as MONAI's do, since their last digit settles the ties of a later resampling. MONAI
uses torch in some steps and NumPy in the others. NumPy's BLAS fuses each multiplication with its addition, and what MKL
does depends on the CPU.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, reduce
from itertools import repeat
from operator import contains
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from monai.transforms import Resize
from monai.utils import SpaceKeys

from monai_gpu.core.rows import Each, Entry, each, identities, join_values, listed, take, take_entries, take_mask
from monai_gpu.utils.arrays import count_rows, plain_torch, unbind

State = dict[str, Any]
"""The attributes of a MetaTensor. They may belong to a cache, and are never written to."""

BLANK = vars(MetaTensor(torch.empty(1, 1, 1, 1, device="cpu")))
_IDENTITY = BLANK["_meta"]["affine"]
_FEW_ROWS = 4  # for so few affines, the way with the fewest calls is the quickest
_NO_META: dict[Any, Any] = {"space": SpaceKeys.RAS}
Product = Callable[[np.ndarray, np.ndarray], np.ndarray]


def meta_of(state: State) -> dict[Any, Any]:
    return state.get("_meta") or _NO_META


def affine_of(state: State) -> Any:
    return meta_of(state).get("affine", _IDENTITY)


def attribute(states: Iterable[State], name: str, default: Any = None) -> list[Any]:
    """That of each of `states`."""
    return list(map(dict.get, states, repeat(name), repeat(default)))


def _metas(states: Iterable[State]) -> list[dict[Any, Any]]:
    metas = attribute(states, "_meta")
    return metas if all(metas) else [meta or _NO_META for meta in metas]


class Metadata:
    """What the MetaTensors of `count` rows arrived with, and what has happened to them since.

    Attributes:
        kind: their class.
        collated: the attributes of the batch that they are the rows of, until something needs those of each row.
        affines: before the `moves`, which lead from each step's output indices to its input's. Each has the
            function that multiplies by it.
        moved: the mask of the rows that any move was for.
        rank: the most spatial axes that they can follow.
        notes: items that were added to each row's `meta`, until something needs the attributes of each row.
        records: of the steps since, each with a template for `history.fill`.
    """

    __slots__ = ("_states", "affines", "collated", "count", "kind", "moved", "moves", "notes", "rank", "records")

    def __init__(self, count: int, kind: type[MetaTensor], states: Any, affines: np.ndarray, rank: int) -> None:
        self.count, self.kind, self._states, self.affines = count, kind, states, affines
        self.rank = min(rank, affines.shape[1] - 1) if affines.ndim == 3 else 0
        self.collated: State | None = None
        self.moves: list[tuple[np.ndarray, Product]] = []
        self.moved = 0
        self.records: list[Entry] = []
        self.notes: dict[str, Each] = {}

    @staticmethod
    def of(states: Each, kind: type[MetaTensor]) -> Metadata:
        affines = [meta.get("affine", _IDENTITY) for meta in _metas(states)]
        if set(map(type, affines)) != {torch.Tensor}:
            affines = [torch.as_tensor(affine) for affine in affines]
        with plain_torch():
            if len(affines) > _FEW_ROWS:
                stacked = torch.stack(affines).numpy(force=True).astype(np.float64, copy=False)
            else:
                stacked = np.array(list(map(torch.Tensor.tolist, affines)), np.float64)
        return Metadata(len(states), kind, states, stacked, min(attribute(states, "_spatial_ndim", 3)))

    @staticmethod
    def of_batch(batch: MetaTensor, count: int) -> Metadata:
        state = vars(batch)
        with plain_torch():
            affines = torch.as_tensor(affine_of(state)).numpy(force=True).astype(np.float64, copy=False)
        if affines.ndim == 2:
            affines = affines[None].repeat(count, 0)
        metadata = Metadata(count, type(batch), None, affines, state.get("_spatial_ndim", 3))
        metadata.collated = state
        return metadata

    @staticmethod
    def blank(count: int, rank: int) -> Metadata:
        """What `MetaTensor(tensor)` would give tensors with `rank` spatial axes."""
        state = with_attribute(BLANK, "_spatial_ndim", max(1, min(rank, 3)))
        return Metadata(
            count, MetaTensor, state, _IDENTITY.numpy()[None].repeat(count, 0), state.get("_spatial_ndim", 3)
        )

    @property
    def states(self) -> Any:
        """The attributes of all rows, or of each, without the moves and the records."""
        if self.collated is not None:
            self._states, self.collated = _row_states(self.collated, self.count), None
        if self.notes:
            self._states, self.notes = each(_annotated, self._states, tuple(self.notes), *self.notes.values()), {}
        return self._states

    def edit(self, function: Any, *arguments: Any) -> None:
        """Replace each row's state by what `function` makes of it and of that row's `arguments`."""
        self._states = each(function, self.states, *arguments)

    def annotate(self, name: str, values: Each) -> None:
        self.notes = self.notes | {name: values}

    def replace_history(self, records: list[Any]) -> None:
        """With one list for all rows, or an `Each` of lists."""
        self.edit(lambda state, own: {**state, "_applied_operations": own}, records)
        self.records = []

    def move(self, matrix: np.ndarray, mask: int, product: Product = np.matmul) -> None:
        if (axes := self.affines.shape[-1] - 1) > 3:  # as MONAI does
            warnings.warn(f"Only 2d and 3d affine are supported, got {axes}d input.", stacklevel=1)
        self.moves.append((matrix, product))
        self.moved |= mask

    def apply_moves(self) -> np.ndarray:
        """The current affines, not to be written to."""
        if self.moves:
            self.affines, self.moves = self.current_affines(), []
        return self.affines

    def current_affines(self) -> np.ndarray:
        """In memory of their own. They move step by step as in MONAI, whose rounding settles later ties."""
        return (after_moves(self.affines, self.moves) if self.moves else self.affines).copy()

    def current_metas(self, affines: np.ndarray) -> list[dict[Any, Any]]:
        """Each row's `meta` for its current affine, but for the affine itself. They are not to be written to."""
        metas = _metas(listed(self.states, self.count))
        if not (self.moved and any(map(contains, metas, repeat("pixdim"))) and _monai_updates_pixdim()):
            return metas
        spacings = np.sqrt((affines[:, :3, :3] ** 2).sum(1))
        spacings[spacings == 0] = 1
        return [
            _with_pixdim(meta, spacings[row]) if self.moved >> row & 1 and "pixdim" in meta else meta
            for row, meta in enumerate(metas)
        ]

    def set_affines(self, affines: np.ndarray, spatial_ndim: int | None) -> None:
        metas = Each(self.current_metas(self.current_affines()))
        self.edit(lambda state, meta: {**state, "_meta": meta}, metas)
        if spatial_ndim is not None:
            self.edit(with_attribute, "_spatial_ndim", spatial_ndim)
            self.rank = min(affines.shape[1] - 1, spatial_ndim if "_spatial_ndim" in BLANK else 3)
        self.affines, self.moves, self.moved = affines, [], 0

    def copy(self) -> Metadata:
        twin = Metadata(self.count, self.kind, self._states, self.affines, self.rank)
        twin.collated, twin.moves, twin.moved = self.collated, self.moves.copy(), self.moved
        twin.records, twin.notes = self.records.copy(), self.notes
        return twin

    def for_rows(self, rows: np.ndarray) -> Metadata:
        self.apply_moves()  # once for all the parts that this is split into
        twin = Metadata(len(rows), self.kind, take(self.states, rows), self.affines.take(rows, 0), self.rank)
        twin.moved, twin.records = take_mask(self.moved, self.count, rows), take_entries(self.records, self.count, rows)
        return twin

    @staticmethod
    def join(parts: Sequence[Metadata]) -> Metadata:
        counts, affines = [part.count for part in parts], np.concatenate([part.current_affines() for part in parts])
        states = join_values([part.states for part in parts], counts)
        whole = Metadata(sum(counts), parts[0].kind, states, affines, parts[0].rank)
        whole.records = Entry.join([part.records for part in parts], counts)
        for part in reversed(parts):
            whole.moved = whole.moved << part.count | part.moved
        return whole


def _annotated(state: State, names: tuple[str, ...], *values: Any) -> State:
    return {**state, "_meta": {**meta_of(state), **dict(zip(names, values, strict=True))}}


def with_attribute(state: State, name: str, value: Any) -> State:
    """`state` with another value of an attribute, if this version of MONAI has it."""
    return state if state.get(name, value) == value else {**state, name: value}


def copy_item(value: Any) -> Any:
    """A copy of one of the items of a `meta`."""
    if isinstance(value, torch.Tensor):
        return value.clone()
    return value.copy() if isinstance(value, np.ndarray | list | dict) else value


def uncollate(item: Any, count: int, split: Callable[[Any], list[Any]] = unbind) -> Each | None:
    """What collation made `item` of, or None if it cannot have. `split` takes a tensor apart. Nothing is copied."""
    if isinstance(item, torch.Tensor | np.ndarray):
        if count_rows(item) != count:
            return None
        return Each([item[row, ...] for row in range(count)] if isinstance(item, np.ndarray) else split(item))
    if isinstance(item, list | tuple) and len(item) == count and all(isinstance(one, str | bytes) for one in item):
        return Each(item)
    if isinstance(item, Mapping | list | tuple) and item:
        columns = [uncollate(one, count, split) for one in (item.values() if isinstance(item, Mapping) else item)]
        if all(columns):
            rows = zip(*columns, strict=True)
            return Each(dict(zip(item, row, strict=True)) if isinstance(item, Mapping) else list(row) for row in rows)
    return None


def _row_states(batch: State, count: int) -> Each:
    columns = {name: uncollate(value, count) or [value] * count for name, value in meta_of(batch).items()}
    histories = batch.get("_applied_operations", ())
    return Each(
        {**batch, "_meta": dict(zip(columns, values, strict=True)), "_applied_operations": history, "_is_batch": False}
        for history, *values in zip(
            histories if len(histories) == count else [[]] * count, *columns.values(), strict=True
        )
    )


def _with_pixdim(meta: dict[Any, Any], spacing: np.ndarray) -> dict[Any, Any]:
    pixdim = copy_item(meta["pixdim"])
    pixdim[1:4] = torch.from_numpy(spacing) if isinstance(pixdim, torch.Tensor) else spacing
    return {**meta, "pixdim": pixdim}


@cache
def _monai_updates_pixdim() -> bool:
    """Whether this MONAI keeps a header's `pixdim` in step with the affine."""
    image = MetaTensor(torch.empty(1, 2, 2, 2, device="cpu"), meta={"pixdim": np.ones(8)})
    moved = Resize.track_transform_meta(image, affine=np.diag([2.0, 2.0, 2.0, 1.0]))
    return bool(moved.meta["pixdim"][1] == 2)


def torch_product(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """`left @ right` in the dtype of `left`, which has a matrix for each row. `right` has one for all or for each."""
    return _product_for(left.dtype, left.shape[1])(left, right.astype(left.dtype, copy=False))


def flip_product(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """`torch_product` with flips of one axis. Only one term of each sum rounds, so a quicker product may serve."""
    return _product_for(left.dtype, left.shape[1], True)(left, right.astype(left.dtype, copy=False))


def _unfused(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    if len(left) <= _FEW_ROWS:
        return np.add.reduce(left[..., None] * right[..., None, :, :], 2)
    # With the rows last, NumPy's inner loops are long.
    terms = left.T.copy()[:, None] * right.reshape(-1, *right.shape[-2:]).transpose(1, 2, 0).copy()[:, :, None]
    product: np.ndarray = np.add.reduce(terms).T.copy()
    return product


def _row_by_row(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    rights = np.broadcast_to(right, (len(left), *right.shape[-2:]))
    with torch.autocast("cpu", enabled=False):
        return torch.stack(list(map(torch.mm, torch.from_numpy(left.copy()), torch.from_numpy(rights.copy())))).numpy()


@cache
def _product_for(dtype: np.dtype, size: int, flips: bool = False) -> Product:
    """The quickest that rounds as torch does on this CPU."""
    left, right = np.sin(np.arange(16 * size**2)).astype(dtype).reshape(2, -1, size, size)
    if flips:
        left = np.concatenate([left, right] * (size - 1))
        right = identities(len(left), size - 1, dtype.type).copy()
        for row, flip in enumerate(right):
            flip[row // 16, [row // 16, -1]] = -1, 2 * row + 3
    wanted = _row_by_row(left, right)
    return next((one for one in (np.matmul, _unfused) if np.array_equal(one(left, right), wanted)), _row_by_row)


def _moved(affines: np.ndarray, step: tuple[np.ndarray, Product]) -> np.ndarray:
    move, product = step
    if move.shape[-1] == affines.shape[-1]:
        return product(affines, move)
    affines, columns = affines.copy(), [*range(move.shape[-1] - 1), -1]  # 2D images with 3D affines
    affines[..., columns] = product(affines[..., columns], move)
    return affines


_last_moves: list[tuple[Any, Any, Any]] = [(None, None, None)]


def after_moves(affines: np.ndarray, moves: list[tuple[np.ndarray, Product]]) -> np.ndarray:
    """Not to be written to. An image and its label mostly ask for the same, so the last result is kept."""
    question = affines.tobytes(), affines.shape, [(id(move), by) for move, by in moves]
    asked, _, answer = _last_moves[0]
    if asked != question:
        answer = reduce(_moved, moves, affines)
        _last_moves[0] = question, moves.copy(), answer  # which keeps their identities from being used again
    return answer
