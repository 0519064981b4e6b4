"""The voxels of a NIfTI file whose header nibabel has read, with `isal` to inflate them."""

from __future__ import annotations

import math
import os
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
import torch
from isal import igzip, isal_zlib
from nibabel.arrayproxy import ArrayProxy

from monai_gpu.integrations import private
from monai_gpu.utils.memory import allocate

_MOST_INFLATION = 1032  # the highest ratio that deflate can reach


def is_unread(image: Any) -> bool:
    """Whether `image` is a NIfTI file's, with voxels that are still in the file."""
    return isinstance(image, nibabel.Nifti1Image) and type(image.dataobj) is ArrayProxy and 0 not in image.shape


def read_voxels(image: Any) -> np.ndarray:
    """The voxels as the file holds them, without its scaling. Those of an uncompressed file are only mapped."""
    stored, name = image.dataobj, image.get_filename()
    if not name.lower().endswith(".gz"):
        return stored.get_unscaled()
    size = math.prod(stored.shape) * stored.dtype.itemsize
    try:
        if not 0 <= size <= _MOST_INFLATION * Path(name).stat().st_size:
            raise EOFError(f"it is too small for the {stored.shape} voxels that its header names")
        memory = allocate((size,), torch.uint8, torch.device("cpu")).numpy()
        _inflate(name, stored.offset, memory)
    except (EOFError, igzip.BadGzipFile, isal_zlib.error) as error:  # type: ignore[misc]
        raise OSError(f"{name} is damaged: {error}. Copy or export it again.") from error
    return memory.view(stored.dtype).reshape(stored.shape, order=stored.order)


def _inflate(name: str, offset: int, memory: np.ndarray) -> None:
    """Fill `memory` from `offset` on, and read on to the checksum, which nibabel does not reach."""
    with Path(name).open("rb", buffering=0) as file:
        inflated = private.open_gzip(file)
        try:
            inflated.seek(offset, os.SEEK_SET)
            if inflated.readinto(memory.data) < len(memory):
                raise EOFError("it ends too early")
            inflated.seek(0, os.SEEK_END)
        except (EOFError, igzip.BadGzipFile) as error:  # like nibabel, allow other bytes after the compressed ones
            is_no_gzip = isinstance(error, EOFError) or str(error).startswith("Not a gzipped file")
            if not (is_no_gzip and inflated.tell() == offset + len(memory)):
                raise
