"""`SaveImage(d)` for NIfTI files. MONAI names the file and makes its header, nibabel writes it, and `isal` deflates.

A file appears by a rename once it is whole, so a killed job or a full disk leaves no half of one under its name.
"""

from __future__ import annotations

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import monai.transforms as mt
import nibabel
import numpy as np
import torch
from isal import igzip
from monai.data import ImageWriter, ITKWriter, NibabelWriter
from monai.utils import get_equivalent_dtype

from monai_gpu.core.rows import Each
from monai_gpu.lowering.io.loading import WORTH_A_KERNEL, read_voxels
from monai_gpu.tracing.context import Context
from monai_gpu.tracing.reading import trace
from monai_gpu.tracing.volumes import Volumes
from monai_gpu.utils.arrays import from_numpy, plain_torch

_SUFFIXES = ".nii", ".nii.gz"
_LEVEL = 1
_NARROW = {torch.uint8: np.uint8, torch.int8: np.int8, torch.int16: np.int16}  # float32 holds all their values


def save(step: Any, *data: Any) -> Any:
    """Call a `SaveImage(d)`."""
    return _with_our_writers(step)(*data)


def _with_our_writers(step: Any) -> Any:
    """`step`, or for one that saves NIfTI files a twin with our writers. The two share all their attributes."""
    kind = _TWINS.get(type(step))
    if kind is None or vars(step).get("saver", step).output_ext not in _SUFFIXES:
        return step
    twin: Any = object.__new__(kind)
    twin.__dict__ = vars(step)
    return twin


@contextmanager
def _replacing(name: Any, suffix: str = "") -> Iterator[Path]:
    """A hidden file to write to, which then takes the place of the file `name`, or of the one that it links to."""
    final = Path(name).expanduser()
    final = final.resolve() if final.is_symlink() else final
    partial = final.with_name(f".{secrets.token_hex(8)}.partial{suffix}")
    if (exists := final.exists()) and not os.access(final, os.W_OK):
        raise PermissionError(f"{final} is write-protected. Save under another name, or allow writing to it.")
    try:
        yield partial
        if exists:
            partial.chmod(final.stat().st_mode)
        partial.replace(final)
    except BaseException:
        partial.unlink(missing_ok=True)
        raise


def _in_file_order(array: np.ndarray) -> np.ndarray:
    """`array` in Fortran order. nibabel would gather each slice from the whole of its memory."""
    if array.size < WORTH_A_KERNEL or array.ndim not in (3, 4) or array.dtype.kind not in "iuf" or np.isfortran(array):
        return np.asfortranarray(array)
    turned = array.T if array.ndim == 4 else array.T[None]
    volumes = trace(Each([from_numpy(turned)]))
    assert isinstance(volumes, Volumes)
    return Context().tensors(volumes)[0].numpy().reshape(array.T.shape).T


class _WholeImage(nibabel.Nifti1Image):
    def to_filename(self, filename: Any, **options: Any) -> None:
        if not (name := os.fspath(filename)).endswith(_SUFFIXES):  # the user's layout chose another format
            return super().to_filename(filename, **options)
        self._dataobj = _in_file_order(np.asarray(self._dataobj))
        with _replacing(name) as path, path.open("wb") as file:
            if name.endswith(".gz"):
                with igzip.IGzipFile("", "wb", _LEVEL, file, mtime=0) as deflating:
                    self.to_stream(deflating, **options)
            else:
                self.to_stream(file, **options)
        return self.set_filename(name)


class _NibabelWriter(NibabelWriter):
    def set_metadata(self, meta_dict: Any, resample: bool = True, **options: Any) -> None:
        """Without resampling, all that MONAI does to the voxels is to copy them as float32, so it meets only a few."""
        whole = self.data_obj
        if resample or not isinstance(whole, torch.Tensor) or whole.numel() < WORTH_A_KERNEL or whole.is_complex():
            return super().set_metadata(meta_dict, resample, **options)
        self.data_obj = whole[(slice(2),) * whole.ndim]
        super().set_metadata(meta_dict, resample, **options)
        with plain_torch():
            whole = whole.detach().as_subclass(torch.Tensor).cpu()
        is_exact = whole.dtype in _NARROW and np.can_cast(
            _NARROW[whole.dtype], get_equivalent_dtype(self.output_dtype, np.ndarray)
        )
        self.data_obj = whole if is_exact else whole.float()
        return None

    @classmethod
    def create_backend_obj(cls, *args: Any, **kwargs: Any) -> Any:
        image = super().create_backend_obj(*args, **kwargs)
        image.__class__ = _WholeImage
        return image


class _ITKWriter(ITKWriter):
    """MONAI turns to it when nibabel fails, as on a full disk."""

    def write(self, filename: Any, verbose: bool = False, **options: Any) -> None:
        suffix = next((one for one in _SUFFIXES if os.fspath(filename).endswith(one)), None)
        if suffix is None:
            return super().write(filename, verbose, **options)
        ImageWriter.write(self, filename, verbose)
        with _replacing(filename, suffix) as path:
            super().write(str(path), False, **options)
            read_voxels(nibabel.load(path))  # ITK raises nothing if it could not write
        return None


class _Saver(mt.SaveImage):
    @property
    def writers(self) -> list[Any]:  # type: ignore[override]
        return [_WRITERS.get(writer, writer) for writer in vars(self)["writers"]]


class _Saverd(mt.SaveImaged):
    @property
    def saver(self) -> Any:  # type: ignore[override]
        return _with_our_writers(vars(self)["saver"])


_WRITERS = {NibabelWriter: _NibabelWriter, ITKWriter: _ITKWriter}
_TWINS: dict[type, type] = {mt.SaveImage: _Saver, mt.SaveImaged: _Saverd}
