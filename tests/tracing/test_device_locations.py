"""A label crop on a device finds MONAI's voxels with a fixed number of launches and one wait."""

import json
import math
import os
import subprocess
import sys
import warnings
from functools import partial
from pathlib import Path
from unittest import mock

import monai.transforms as mt
import numpy as np
import pytest
import torch
from monai.transforms.utils import map_binary_to_indices, map_classes_to_indices
from torch.utils._python_dispatch import TorchDispatchMode

from monai_gpu import BatchCompose
from monai_gpu.backends import fallback
from monai_gpu.backends.torch_backend import labels as torch_labels
from monai_gpu.core import searches
from monai_gpu.core.searches import Masks, Search
from monai_gpu.tracing import locations
from monai_gpu.tracing.origins import Origin
from monai_gpu.tracing.reading import Stored
from tests.backends.engines import ENGINES, TRITON_PARAM, needs_triton
from tests.data.simulated_cuda import simulated_gpu
from tests.parity.harness import KEYS, stock_batch
from tests.tracing.test_locations import assert_lists, volume

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton.runtime.interpreter")
each_engine = pytest.mark.parametrize("engine", [one for one in ENGINES if one.id != "numba"])
with_triton = pytest.mark.parametrize("engine", [TRITON_PARAM])


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    """Small labels span several blocks, and several of torch's slabs."""
    monkeypatch.setattr(searches, "_LARGEST_BLOCK", 2 * torch_labels.TILE_VOXELS)
    monkeypatch.setattr(torch_labels, "_SLAB", 4 * torch_labels.TILE_VOXELS)


def check(engine, pairs, threshold=0.0, classes=4):
    """Both kinds of crop, for each label with its image."""
    label, image = pairs[0]
    searches = [
        Search(
            label.to(engine.device),
            None if image is None else image.to(engine.device),
            0.0 if image is None else locations.rounded_down(threshold, image.dtype),
        )
        for label, image in pairs
    ]
    facts = len(label), image is not None
    for selections, stock in [
        (locations.foreground_and_background(*facts), map_binary_to_indices),
        (locations.classes(*facts, classes), lambda label, *rest: map_classes_to_indices(label, classes, *rest)),
    ]:
        for kept in False, True:
            found = locations.on_device(searches, selections, engine.device, engine.name, [kept] * len(pairs))
            for own, (label, image) in zip(found, pairs, strict=True):
                assert_lists(own, stock(label.double(), None if image is None else image.double(), threshold))


@each_engine
@pytest.mark.parametrize(("label_channels", "image_channels"), [(1, 0), (1, 2), (3, 0), (3, 1)])
def test_channels_of_labels_with_different_shapes_and_strides(engine, label_channels, image_channels):
    def pair(size):
        label = volume(label_channels, torch.float32, [0, 0, 0, -0.0, 1, 2, 3, 4, -1, 0.5, math.nan, math.inf], size)
        return label, volume(image_channels, torch.float32, [0, 0.1, 0.2, math.nan], size, seed=1)

    (turned, _), (_, sliced), (line, image) = pair((17, 15, 19)), pair((19, 30, 18)), pair((1, 1, 5))
    pairs = [
        (turned.permute(0, 3, 2, 1), sliced[:, :, ::2, 1:]),
        (line.expand(-1, 2, 3, -1), image.expand(-1, 2, 3, -1)),
    ]
    check(engine, [(label, image if image_channels else None) for label, image in pairs], 0.1)


@each_engine
def test_planes_and_whole_blocks(engine):
    check(engine, [(volume(1, torch.uint8, [0, 1, 3], size), None) for size in [(32, 64), (1, 1100)]])


@each_engine
def test_more_classes_than_a_byte_holds(engine):
    check(engine, [(volume(1, torch.int16, [0, 1, 255, 256, 299, 300], (5, 6, 7)), None)], classes=300)


@pytest.mark.slow
@each_engine
@pytest.mark.parametrize("threshold", [0.3, -1.5, 70_000.0])
def test_every_dtype_in_one_batch(engine, threshold):
    dtypes = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.uint16, torch.int32, torch.int64]
    dtypes += [torch.float16, torch.bfloat16, torch.float32, torch.float64]
    pairs = [
        (volume(1, label, [0, 0, 1, 2], (9, 8)), volume(1, image, [0, 0.3, 1, 2], (9, 8), seed=1))
        for label, image in zip(dtypes, dtypes[::-1], strict=True)
    ]
    check(engine, pairs, threshold)


@each_engine
def test_wide_integers_and_what_only_torch_reads(engine):
    label = volume(1, torch.int64, [0, 1, 2**32, 2**32 + 1], (9, 8))
    image = volume(1, torch.int32, [2**24, 2**24 + 1], (9, 8), seed=1)
    check(engine, [(label, image)], 2.0**24)
    check(engine, [(label.to(torch.uint64), image.to(torch.uint32))], 2.0**24)
    check(engine, [(torch._neg_view(-label.double()), None)])


def samples_of(count, dtypes=(torch.uint8,), channels=1):
    def sample(n):
        size = (9 + n % 3, 11, 12 + 9 * (n % 2))
        label = volume(channels, dtypes[n % len(dtypes)], [0, 0, 0, 1, 2], size[::-1], seed=n).permute(0, 3, 2, 1)
        return {"image": volume(1, torch.float32, [0, 1, 2], size, seed=100 + n), "label": label}

    return [sample(n) for n in range(count)]


def pos_neg(num_samples=3, **options):
    return mt.RandCropByPosNegLabeld(KEYS, "label", 3, num_samples=num_samples, **options)


def by_class(num_samples=3, classes=4, **options):
    return mt.RandCropByLabelClassesd(KEYS, "label", 3, None, classes, num_samples, warn=False, **options)


def moved(samples, device):
    return [{key: item.to(device) for key, item in sample.items()} for sample in samples]


def assert_crops(got, want):
    for key in KEYS:
        assert torch.equal(got[key].cpu(), want[key])
        centres = [[axis.tolist() for axis in batch[key].meta["crop_center"]] for batch in (got, want)]
        assert centres[0] == centres[1]


CHAINS = {
    "sides": (lambda: [pos_neg()], {}),
    "sides of an image": (lambda: [pos_neg(image_key="image", image_threshold=1)], {}),
    "one-hot sides": (lambda: [pos_neg()], {"channels": 3, "dtypes": [torch.float32]}),
    "classes": (lambda: [by_class(image_key="image", max_samples_per_class=7)], {}),
    "one-hot classes": (lambda: [by_class(image_key="image")], {"channels": 3}),
    "several dtypes": (lambda: [pos_neg()], {"dtypes": [torch.float32, torch.uint8, torch.int64]}),
    "after fused steps": (
        lambda: [mt.RandFlipd(KEYS, 0.5), mt.ShiftIntensityd("image", -1), pos_neg(image_key="image")],
        {},
    ),
}


@pytest.mark.parametrize("count", [2, 5])
@pytest.mark.parametrize("limit", [locations._MOST_BYTES, 0])
@pytest.mark.parametrize(("make", "options"), CHAINS.values(), ids=CHAINS)
def test_one_wait_for_a_batch_and_beyond_the_limit_a_copy_for_each_patch(make, options, count, limit, monkeypatch):
    monkeypatch.setattr(locations, "_MOST_BYTES", limit)
    samples = samples_of(count, **options)
    stock = mt.Compose(make()).set_random_state(0)
    expected = [stock_batch(stock, samples) for _ in range(2)]
    with simulated_gpu() as gpu:
        resident, ours = moved(samples, "cuda"), BatchCompose(make(), strict=True, backend="torch").set_random_state(0)
        for want in expected:
            before = gpu.host_waits
            got = ours(resident)
            assert gpu.host_waits - before == 1 + (0 if limit else len(want["label"]))
            assert_crops(got, want)
    assert not gpu.races


@pytest.mark.parametrize("limit", [locations._MOST_BYTES, 0])
def test_kept_labels_wait_once_for_a_batch_and_then_never(limit, monkeypatch):
    monkeypatch.setattr(locations, "_MOST_BYTES", limit)
    samples, stock = samples_of(3), mt.Compose([pos_neg(image_key="image")]).set_random_state(0)
    expected = [stock_batch(stock, samples) for _ in range(2)]
    with simulated_gpu() as gpu:
        kept = [
            {key: Stored(item, item.dtype, torch.Tensor, origin=Origin()) for key, item in sample.items()}
            for sample in moved(samples, "cuda")
        ]
        ours = BatchCompose(pos_neg(image_key="image"), strict=True, backend="torch").set_random_state(0)
        for want, waits in zip(expected, (1, 0), strict=True):
            before = gpu.host_waits
            got = ours(kept)
            assert gpu.host_waits - before == waits
            assert_crops(got, want)


def test_beyond_the_limit_monai_still_warns_once_and_raises(monkeypatch):
    monkeypatch.setattr(locations, "_MOST_BYTES", 0)
    (sample,) = samples_of(1)
    sample["label"].zero_()
    with pytest.warns(UserWarning, match="Num foregrounds 0"):
        want = stock_batch(mt.Compose([pos_neg(image_key="image")]).set_random_state(0), [sample])
    with simulated_gpu():
        ours = BatchCompose(pos_neg(image_key="image"), strict=True, backend="torch").set_random_state(0)
        with pytest.warns(UserWarning, match="Num foregrounds 0") as caught:
            assert_crops(ours(moved([sample], "cuda")), want)
        assert len(caught) == 1
        sample["image"].zero_()
        with pytest.raises(ValueError, match="No sampling location"):
            ours(moved([sample], "cuda"))


class Work(TorchDispatchMode):
    """Notes torch's operations on voxels and Triton's launches, but not what its interpreter does for those."""

    def __init__(self, monkeypatch):
        from monai_gpu.backends.triton_backend.counting import count

        super().__init__()
        self.names, with_grid, download = [], type(count).__getitem__, locations.download
        monkeypatch.setattr(
            type(count), "__getitem__", lambda kernel, grid: partial(self.note, "kernel", with_grid(kernel, grid))
        )
        monkeypatch.setattr(locations, "download", partial(self.note, "download", download))

    def note(self, name, function, *args, **kwargs):
        before = self.names.copy()
        result = function(*args, **kwargs)
        self.names = [*before, name]
        return result

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if not (func.is_view or "empty" in func.name()):
            self.names.append(func.name())
        return func(*args, **(kwargs or {}))


@with_triton
@pytest.mark.parametrize("make", [pos_neg, by_class])
def test_launches_do_not_grow_with_the_batch_the_patches_or_the_classes(engine, make, monkeypatch):
    work, seen = Work(monkeypatch), []
    for count, patches, classes in [(2, 2, 3), (2, 2, 3), (4, 3, 100)]:  # the first also checks the kernel
        crop = partial(make, patches, image_key="image", **({"classes": classes} if make is by_class else {}))
        samples, ours = samples_of(count), BatchCompose(crop(), strict=True, backend="triton").set_random_state(0)
        resident, work.names = moved(samples, engine.device), []
        with work:
            got = ours(resident)
        seen.append(work.names.copy())
        assert_crops(got, stock_batch(mt.Compose([crop()]).set_random_state(0), samples))
    assert seen[1] == seen[2]
    assert (seen[1].count("kernel"), seen[1].count("download")) == (3, 1)  # the count, and a crop for each key
    assert not {"aten::nonzero", "aten::_local_scalar_dense"} & set(seen[1])


@each_engine
def test_torchs_default_device_does_not_matter(engine):
    label = volume(1, torch.int32, [0, 1, 2], (9, 8)).to(engine.device)
    for selections in (locations.classes(1, True, 3), locations.foreground_and_background(1, True)):
        with torch.device("meta"):
            (found,) = locations.on_device([Search(label, label, 0.0)], selections, engine.device, engine.name, [False])
        assert sum(map(len, found)) == label.count_nonzero()


@pytest.mark.cuda
@pytest.mark.parametrize("backend", [None, "torch"])
@pytest.mark.parametrize(("make", "options"), CHAINS.values(), ids=CHAINS)
def test_a_gpu_is_waited_for_once(make, options, backend, monkeypatch):
    samples, stock = samples_of(5, **options), mt.Compose(make()).set_random_state(0)
    resident, ours = moved(samples, "cuda"), BatchCompose(make(), strict=True, backend=backend).set_random_state(0)
    with torch.device("cuda"):
        first = ours(resident)  # checks the kernels, which waits
    assert_crops(first, stock_batch(stock, samples))
    monkeypatch.setattr(locations, "download", download := mock.Mock(wraps=locations.download))
    torch.cuda.set_sync_debug_mode("error")  # it sees every wait but that for an event
    try:
        got = ours(resident)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert download.call_count == 1
    assert_crops(got, stock_batch(stock, samples))


@with_triton
@pytest.mark.backend_falls_back
@pytest.mark.parametrize("fault", ["does not compile", "miscounts"])
def test_a_faulty_kernel_gives_way_to_torch_with_one_warning(engine, fault, monkeypatch):
    from monai_gpu.backends.triton_backend import counting as kernel

    def enqueue(masks, groups, real=kernel._enqueue):
        if fault == "does not compile":
            raise RuntimeError("ptxas failed")
        real(masks, groups)
        masks.counts[-1, -1] += 1

    monkeypatch.setattr(kernel, "_enqueue", enqueue)
    monkeypatch.setattr(fallback, "_failed", set())
    kernel._check.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", "monai_gpu")
        for dtype in (torch.uint8, torch.float32):
            check(engine, [(volume(1, dtype, [0, 1, 2], (9, 8)), None)])
    (warning,) = caught
    assert ("ptxas failed" if fault == "does not compile" else "differs from torch") in str(warning.message)


@needs_triton
@pytest.mark.slow
def test_the_kernel_compiles_once_for_a_pair_of_dtypes_without_spills():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.tracing.compile_counting"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, check=False)
    assert done.returncode == 0, done.stderr.decode()
    report = json.loads(done.stdout)
    assert {capability: len(kernels) for capability, kernels in report.items()} == {"80": 3, "90": 3}
    assert [one for kernels in report.values() for one in kernels if one["spilled"]] == []


@pytest.mark.parametrize(("classes", "megabytes"), [(0, 19.7), (100, 69.8)])
def test_the_bytes_for_a_whole_ct(classes, megabytes, monkeypatch):
    monkeypatch.undo()
    ct = torch.empty(1, 512, 512, 300, device="meta")
    selections = locations.classes(1, True, classes) or locations.foreground_and_background(1, True)
    masks = Masks([Search(ct, ct, 0.0)], selections)
    assert np.round(masks.memory.nbytes / 1e6, 1) == megabytes
    assert masks.counts.nbytes < 1e6
