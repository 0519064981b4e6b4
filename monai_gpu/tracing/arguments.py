"""MONAI's many spellings of sizes, modes and dtypes. Those that no op covers make a lowering decline."""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from monai import config
from monai.transforms import Transform
from monai.utils import fall_back_tuple

from monai_gpu.core.ops import Padding
from monai_gpu.core.rows import Shape
from monai_gpu.tracing.registry import Decline
from monai_gpu.utils.arrays import torch_dtype

LINEAR = ("linear", "bilinear", "trilinear")
_WARP_PADDINGS = {"zeros": Padding.ZEROS, "border": Padding.BORDER, "reflection": Padding.REFLECTION}
_WARP_PADDINGS |= {"constant": Padding.ZEROS, "nearest": Padding.BORDER, "reflect": Padding.REFLECTION}
_PAD_MODES = {"replicate": "edge", "circular": "wrap"}
_PAD_MODES |= {name: name for name in ("constant", "edge", "reflect", "symmetric", "wrap")}


def fit(wanted: Any, size: Shape) -> Shape:
    """`wanted` for each axis of `size`, which stands in where it is None or not positive."""
    if isinstance(wanted, list):
        wanted = tuple(wanted)
    return (_fit if wanted is None or isinstance(wanted, int | tuple) else _fit.__wrapped__)(wanted, size)


@lru_cache(4096)
def _fit(wanted: Any, size: Shape) -> Shape:
    if np.ndim(wanted) == 1 and len(wanted) != len(size):
        hint = "If the image lacks its channel axis, add that first, with EnsureChannelFirst(d). " * (
            len(wanted) > len(size)
        )
        raise ValueError(
            f"The size {wanted} does not suit an image of spatial size {size}. {hint}Give one for each axis."
        )
    lengths = fall_back_tuple(wanted, size)
    if any(0 < length < 1 for length in lengths):
        raise ValueError(f"The size {wanted} is less than a voxel. Give it in voxels, and `prob` by its name.")
    return tuple(map(int, lengths))


def warp_mode(mode: Any, rank: int) -> str:
    """One of "nearest", "linear" and "bicubic"."""
    if mode in LINEAR:
        return "linear"
    if mode == "nearest" or (mode == "bicubic" and rank == 2):
        return str(mode)
    raise Decline(f"mode={mode!r} is not fused" + f" in {rank}D" * (mode == "bicubic"))


def warp_padding(mode: Any) -> Padding:
    if mode not in _WARP_PADDINGS:
        raise Decline(f"padding_mode={mode!r} is not fused")
    return _WARP_PADDINGS[mode]


def warp_overrides(given: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of a `Warp` that one key's entry in `Compose(overrides=...)` sets."""
    fields: dict[str, Any] = {}
    try:
        if "mode" in given:
            fields["linear"] = given["mode"] != 0 and (given["mode"] == 1 or warp_mode(given["mode"], 3) == "linear")
        if "padding_mode" in given:
            padding = given["padding_mode"]
            fields["padding"] = warp_padding("border" if padding in ("edge", "replicate") else padding)
    except Decline as reason:
        raise ValueError(f"Compose(overrides={given}) cannot be followed: {reason}. Use lazy=False.") from None
    return fields


def resize_mode(mode: Any, align_corners: Any, rank: int) -> str:
    """One of "nearest", "nearest-exact", "area", "linear" and "bicubic"."""
    if mode in ("nearest", "nearest-exact", "area") and align_corners is None:
        return str(mode)
    if mode in LINEAR or (mode == "bicubic" and rank == 2):
        return warp_mode(mode, rank)
    raise Decline(f"mode={mode!r} with align_corners={align_corners} is not fused in {rank}D")


def pad_mode(mode: Any) -> str:
    """NumPy's name for a padding that only copies voxels or a constant."""
    if mode not in _PAD_MODES:
        raise Decline(f"padding by mode={mode!r} is not fused")
    return _PAD_MODES[mode]


def dtype_or_none(dtype: Any) -> torch.dtype | None:
    return None if dtype is None else torch_dtype(dtype)


def working_dtype(dtype: Any, own: torch.dtype) -> torch.dtype:
    """The dtype in which a transform computes: its `dtype` argument, else the image's `own`."""
    found = own if dtype is None else torch_dtype(dtype)
    if found is not torch.float32 and found is not torch.float64:
        raise Decline(f"MONAI would compute in {found}, and the kernels compute in float32 or float64")
    return found


def for_key(t: Any, inner: Any, slot: int, *names: str) -> list[Any]:
    """The arguments with these `names`: those of a dictionary transform `t` for one key, or else of its `inner` one."""
    if not hasattr(t, "keys"):
        return [getattr(inner, name) for name in names]
    return [getattr(inner, name) if (own := getattr(t, name)[slot]) is None else own for name in names]


def values_of(t: Any, name: str) -> list[Any]:
    """What `t` was given as `name`, for any key. Where that is None, the values of its inner transforms."""
    value = getattr(t, name, None)
    own = [one for one in (value if type(value) is tuple else [value]) if one is not None]
    return own or [one for inner in vars(t).values() if isinstance(inner, Transform) for one in values_of(inner, name)]


def check_dtype(t: Any) -> None:
    for dtype in values_of(t, "dtype"):
        working_dtype(dtype, torch.float32)


def check_warp_modes(t: Any) -> None:
    for mode in values_of(t, "mode"):
        warp_mode(mode, 2)
    for mode in values_of(t, "padding_mode"):
        warp_padding(mode)


def check_uncompiled(_: Any = None) -> None:
    if config.USE_COMPILED:
        raise Decline("MONAI's compiled resampler is in use")
