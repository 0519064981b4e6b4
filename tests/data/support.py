"""Small datasets and comparisons for the loader's tests."""

import multiprocessing
import threading
import time

import monai.data
import nibabel as nib
import numpy as np
import torch
from monai.data import MetaTensor
from monai.transforms import Compose, RandFlipd, RandShiftIntensityd, RandSpatialCropd

from monai_gpu import CopyToDeviced
from monai_gpu.utils.generators import generators_kept

KEYS = ("image", "label")
_THREADS = ("monai_gpu-producer", "monai_gpu-worker")


class Hooked(torch.utils.data.Dataset):
    """Calls ``hook(i)`` before it returns item ``i``."""

    def __init__(self, n, hook=None):
        self.n, self.hook = n, hook

    def __len__(self):
        return self.n

    def __getitem__(self, i):
        if self.hook:
            self.hook(i)
        return {"i": i, "x": torch.zeros(1, 2, 2)}


def zeros(n):
    return [{"i": i, "x": torch.zeros(1, 2, 2)} for i in range(n)]


def shift(key="x"):
    """A step whose draw can be read off a zero image."""
    return RandShiftIntensityd(key, offsets=1.0, prob=1.0)


def ids(batches):
    return [int(i) for batch in batches for i in batch["i"]]


def draws(batches, key="x"):
    return [float(value) for batch in batches for value in batch[key].flatten(1)[:, 0]]


def volumes(n=6, shape=(1, 9, 8, 7)):
    generator = torch.Generator().manual_seed(n)
    return [
        {
            "i": i,
            "image": MetaTensor(torch.rand(shape, generator=generator)),
            "label": MetaTensor(torch.randint(3, shape, generator=generator).float()),
        }
        for i in range(n)
    ]


def write_scans(folder, n=4, shape=(9, 8, 7)):
    rng = np.random.default_rng(0)
    files = [{key: str(folder / f"{key}{i}.nii.gz") for key in KEYS} for i in range(n)]
    for pair in files:
        affine = np.diag([1.0, 2.0, 3.0, 1.0])
        nib.save(nib.Nifti1Image(rng.random(shape, np.float32), affine), pair["image"])
        nib.save(nib.Nifti1Image(rng.integers(0, 3, shape, np.uint8), affine), pair["label"])
    return files


def chain(*first, random_head=True):
    """Random steps on both sides of the boundary, none of which hides being skipped or applied twice."""
    crop, boundary = RandSpatialCropd(KEYS, 5), CopyToDeviced(KEYS, "cpu")
    middle = [crop, boundary] if random_head else [boundary, crop]
    return Compose([*first, *middle, RandFlipd(KEYS, prob=0.5, spatial_axis=0), shift("image")])


def stock_epoch(dataset, seed=0, **kwargs):
    """The first epoch of MONAI's own loader."""
    return list(monai.data.DataLoader(dataset, generator=seeded(seed), **kwargs))


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def assert_same(ours, theirs):
    """Equal in structure, values, dtypes and affines."""
    if isinstance(theirs, torch.Tensor):
        assert isinstance(ours, MetaTensor) == isinstance(theirs, MetaTensor)
        torch.testing.assert_close(ours.as_subclass(torch.Tensor), theirs.as_subclass(torch.Tensor), equal_nan=True)
        if isinstance(theirs, MetaTensor):
            torch.testing.assert_close(ours.affine, theirs.affine)
    elif isinstance(theirs, dict):
        assert ours.keys() == theirs.keys()
        for key in theirs:
            assert_same(ours[key], theirs[key])
    elif isinstance(theirs, list | tuple):
        for one, other in zip(ours, theirs, strict=True):
            assert_same(one, other)
    else:
        assert ours == theirs


def assert_alike(loader, plain):
    """An epoch of `loader` equals one of `plain`, which may draw from the same steps."""
    with generators_kept(plain.dataset, plain.device_transform):
        want = list(plain)
    assert_identical(list(loader), want)


def stored_bytes(device, *sizes):
    """What arrays of these sizes in bytes take on `device`. CUDA's allocator rounds each up."""
    granule = 512 if device == "cuda" else 1
    return sum(-(-size // granule) * granule for size in sizes)


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def running():
    """The loader's threads, and all child processes."""
    threads = {thread for thread in threading.enumerate() if thread.name.startswith(_THREADS)}
    return threads | set(multiprocessing.active_children())


def scanned(n=6, shape=(1, 9, 8, 7)):
    """Whole numbers in float32, as `LoadImaged` makes of CT and its labels."""
    generator = torch.Generator().manual_seed(n)
    return [
        {
            "i": i,
            "image": MetaTensor(torch.randint(-1000, 1000, shape, generator=generator).float()),
            "label": MetaTensor((torch.randint(12, shape, generator=generator) - 9).clamp(0).float()),
        }
        for i in range(n)
    ]


def assert_identical(ours, theirs):
    """Equal to the last bit, in metadata too."""
    assert type(ours) is type(theirs)
    if isinstance(theirs, torch.Tensor | np.ndarray):
        plain = [torch.as_tensor(one).as_subclass(torch.Tensor) for one in (ours, theirs)]
        torch.testing.assert_close(*plain, rtol=0, atol=0, equal_nan=True)
        if isinstance(theirs, MetaTensor):
            assert_identical(ours.meta, theirs.meta)
            assert_identical(list(ours.applied_operations), list(theirs.applied_operations))
    elif isinstance(theirs, dict):
        assert ours.keys() == theirs.keys()
        assert_identical([ours[key] for key in theirs], list(theirs.values()))
    elif isinstance(theirs, list | tuple):
        for one, other in zip(ours, theirs, strict=True):
            assert_identical(one, other)
    else:
        assert repr(ours) == repr(theirs)  # NaN equals NaN
