"""Tells the first difference between what two runs noted."""

from collections.abc import Mapping

import monai.data as md
import numpy as np
import torch


def first_difference(got, want):
    """Both are lists of pairs: when something was noted, and what. None if they agree."""
    for (when, one), (due, other) in zip([*got, ("the end", None)], [*want, ("the end", None)], strict=False):
        if when != due:
            return f"{when} came where {due} was due"
        for (path, part), (other_path, other_part) in zip(_parts(one), _parts(other), strict=False):
            if path != other_path or not _agree(part, other_part):
                return f"at {when}:\n got {path}: {_shown(part)}\nwant {other_path}: {_shown(other_part)}"
    return None


def _parts(value, path=""):
    """All that must agree, with containers and their lengths before their contents."""
    yield f"the class of {path or 'it'}", type(value).__name__
    if isinstance(value, Mapping):
        yield f"the keys of {path or 'it'}", list(value)
        for key, part in value.items():
            if key != "pixdim":  # MONAI's spatial steps write to it in place, also in the header that was loaded
                yield from _parts(part, f"{path}[{key!r}]")
    elif isinstance(value, list | tuple):
        yield f"the length of {path or 'it'}", len(value)
        for index, part in enumerate(value):
            yield from _parts(part, f"{path}[{index}]")
    elif isinstance(value, torch.Tensor | np.ndarray):
        yield f"{path}.dtype", value.dtype
        yield f"{path}.shape", tuple(value.shape)
        yield path, value if isinstance(value, np.ndarray) else value.as_subclass(torch.Tensor).numpy()
        if isinstance(value, md.MetaTensor):
            yield f"{path}.is_batch", value.is_batch
            yield f"{path}.affine", np.asarray(value.affine)
            yield f"the files of {path}", value.meta.get("filename_or_obj")
    else:
        yield path, value


def _agree(one, other):
    if not isinstance(one, np.ndarray):
        return one == other or (one != one and other != other)  # a header may hold NaN
    if one.shape != other.shape or one.dtype.kind != "f":
        return np.array_equal(one, other)
    # Voxels reach about 100, and a wrong draw moves them by far more than this.
    return np.allclose(one, other, rtol=2e-3 if one.dtype == np.float16 else 1e-5, atol=1e-3, equal_nan=True)


def _shown(part):
    if isinstance(part, np.ndarray) and part.ndim > 2:
        return f"sums {np.array2string(part.reshape(len(part), -1).sum(1, dtype=float), precision=4)}"
    return repr(part)
