"""Moves the affines of many rows, with products that round as MONAI's of two matrices do.

MONAI moves an affine with torch in some steps and with NumPy in the others, and its last digit settles the ties of a
later resampling. NumPy's BLAS fuses each multiplication with its addition. What MKL does depends on the CPU.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, reduce
from typing import Any

import numpy as np
import torch

_FEW_ROWS = 4
Product = Callable[[np.ndarray, np.ndarray], np.ndarray]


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
        right = np.eye(size, dtype=dtype)[None].repeat(len(left), 0)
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
