"""Samples from their descriptions, in awkward memory for us and in ordinary memory for MONAI."""

import ctypes
import mmap
import os
from typing import NamedTuple

import numpy as np
import torch
from monai.data import MetaTensor

from tests.parity.harness import AFFINE

DTYPES = ("float32",) * 5 + ("uint8", "int16", "int64", "float16", "float64", "bool", "int32", "int8")
CONTAINERS = ("MetaTensor",) * 4 + ("tensor", "array")
TENSOR_LAYOUTS = ("plain", "plain", "fortran", "channels last", "strided", "expanded", "page start", "page end")
ARRAY_LAYOUTS = ("plain", "fortran", "reversed", "read-only")


class Image(NamedTuple):
    shape: tuple
    dtype: str
    container: str
    layout: str


def make_samples(case, ordinary=False, tensors=False):
    """The samples of `case`. They have the same values with `ordinary` memory, and with `tensors` for arrays."""
    samples = []
    for row, images in enumerate(case.samples):
        sample = {}
        for key, image in images.items():
            values = _values(image, key == "label", np.random.RandomState([case.seed, row, sum(key.encode())]))
            if image.container == "array" and not tensors:
                sample[key] = values if ordinary else _array(values, image.layout)
                continue
            tensor = torch.from_numpy(values) if ordinary else _tensor(values, image.layout)
            sample[key] = _with_header(tensor, row, case) if image.container == "MetaTensor" else tensor
        if not case.mentions("RandGridDistortion"):  # where it does not fire, MONAI 1.5 makes tensors of numbers
            sample["grade"] = row
        samples.append(sample["image"] if case.array_form else sample | {"name": f"case {row}"})
    return samples


def _values(image, is_label, rng):
    if is_label:
        values = rng.randint(0, 4, image.shape)
    else:
        values = rng.uniform(0 if image.dtype == "uint8" else -20, 80, image.shape) * (rng.rand(*image.shape) > 0.2)
    if image.layout == "expanded":
        values[1:] = values[:1]
    return values > (0 if is_label else 30) if image.dtype == "bool" else (values + 0.0).astype(image.dtype)


def _with_header(tensor, row, case):
    header = {"filename_or_obj": f"{row}.nii"}
    if not case.mentions(
        "num_samples", "CopyItems", "Split", "Concat"
    ):  # MONAI's patches and copies all write to this one array
        header["pixdim"] = np.ones(8, np.float32)
    affine = AFFINE.clone()
    affine[:3] *= 1 + row / 8
    return MetaTensor(tensor, affine=affine, meta=header)


def _array(values, layout):
    if layout == "fortran":
        return np.asfortranarray(values)
    if layout == "reversed":
        return values[:, ::-1, ::-1].copy()[:, ::-1, ::-1]
    values.flags.writeable = layout != "read-only"
    return values


def _tensor(values, layout):
    tensor = torch.from_numpy(np.asfortranarray(values) if layout == "fortran" else values)
    if layout == "channels last":
        return tensor.movedim(0, -1).contiguous().movedim(-1, 0)
    if layout == "expanded":
        return tensor[:1].clone().expand(tensor.shape)
    if layout == "strided":
        filler = torch.nan if tensor.is_floating_point() else 111
        larger = torch.full([2 * side + 3 for side in tensor.shape], filler, dtype=tensor.dtype)
        return larger[tuple(slice(1, 2 * side + 1, 2) for side in tensor.shape)].copy_(tensor)
    if layout.startswith("page") and os.name == "posix":
        return torch.from_numpy(_between_guard_pages(values, layout == "page end"))
    return tensor


def _between_guard_pages(values, at_end):
    """`values` in read-only pages, beside one that cannot be read, so that an overrun or a write is a crash."""
    page = mmap.PAGESIZE
    room = -(-values.nbytes // page) * page
    memory = mmap.mmap(-1, room + 2 * page)
    offset = page + (room - values.nbytes if at_end else 0)
    array = np.frombuffer(memory, values.dtype, values.size, offset).reshape(values.shape)
    array[...] = values
    address, protect = array.ctypes.data - offset, ctypes.CDLL(None).mprotect
    for start, length, access in ((0, page, 0), (page, room, mmap.PROT_READ), (page + room, page, 0)):
        assert protect(ctypes.c_void_p(address + start), ctypes.c_size_t(length), access) == 0
    return array
