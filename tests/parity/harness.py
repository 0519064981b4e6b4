"""Holds `BatchCompose` to its promise: for the same seed, the batch that stock MONAI gives."""

import copy

import monai.transforms as mt
import numpy as np
import torch
from monai.data import MetaTensor, decollate_batch, list_data_collate

from monai_gpu import BatchCompose, CopyToDevice, CopyToDeviced
from monai_gpu.batch.engine import Run

KEYS = ("image", "label")
SIZES = {2: (23, 18), 3: (13, 18, 11)}
VALUE_TOLERANCE = 1e-3  # of the range
TIE_SHARE = 1e-3  # of the voxels, which nearest-neighbour rounding may settle the other way
AFFINE = torch.tensor([[0.1, -1.5, 0, 30], [2, 0.2, 0.1, -12], [0, 0.3, 3, 7], [0, 0, 0, 1]], dtype=torch.float64)


def scan(size, seed=0, channels=2, dtype=torch.float32):
    """A noisy image with a background of zeros and a blocky uint8 label, each with an oblique affine and a header."""
    generator = torch.Generator().manual_seed(seed)
    image = torch.rand(channels, *size, generator=generator) * 100 - 20
    image[:, :2] = 0
    coarse = torch.randint(0, 4, (1, 1, *[5] * len(size)), generator=generator).float()
    label = torch.nn.functional.interpolate(coarse, size)[0].to(torch.uint8)
    header = {"pixdim": np.ones(8, np.float32), "filename_or_obj": f"scan{seed}.nii", "spatial_shape": np.array(size)}
    return {
        "image": MetaTensor(image.to(dtype), affine=AFFINE.clone(), meta=copy.deepcopy(header)),
        "label": MetaTensor(label, affine=AFFINE.clone(), meta=copy.deepcopy(header)),
        "name": f"case {seed}",
        "grade": seed,
    }


def _forget_last_affine(transform):
    """A RandAffine that does not fire reuses its last matrix for the metadata: MONAI's bug, and a known difference."""
    for step in getattr(transform, "transforms", ()):
        _forget_last_affine(step)
    if isinstance(transform, mt.RandAffine | mt.RandAffined):
        getattr(transform, "rand_affine", transform).rand_affine_grid.affine = torch.eye(4, dtype=torch.float64)


def _with_patches_apart(steps):
    """MONAI's patches share their volume, so a step that writes in place hits overlaps twice: a known difference."""
    return [one for step in steps for one in ([step, _apart] if isinstance(step, mt.MultiSampleTrait) else [step])]


def _apart(patch):
    return copy.deepcopy(patch)


def stock_batch(chain, samples, collate=list_data_collate):
    results = []
    for sample in samples:
        _forget_last_affine(chain)
        results.append(chain(copy.deepcopy(sample)))
    return collate(results)


def plain(tensor):
    return tensor.as_subclass(torch.Tensor).cpu()


def assert_values(got, want, name=""):
    a, b = plain(got).double(), plain(want).double()
    assert torch.equal(a.isnan(), b.isnan()), f"{name}: NaNs in other places"
    a, b = a.nan_to_num(), b.nan_to_num()
    is_label = bool((b == b.round()).all())
    wrong = (a - b).abs() > (0 if is_label else VALUE_TOLERANCE * (b.max() - b.min()))
    assert wrong.double().mean() <= TIE_SHARE, f"{name}: {wrong.double().mean():.2%} of voxels differ"
    assert not is_label or bool((a == a.round()).all()), f"{name}: labels were blended"


def assert_same(got, want, name="batch", histories=True):
    """Values, dtypes, shapes, metadata and history, through any nesting."""
    if isinstance(want, dict):
        assert set(got) == set(want), name
        for key in want:
            assert_same(got[key], want[key], f"{name}[{key!r}]", histories)
    elif isinstance(want, list | tuple):
        assert len(got) == len(want), name
        for index, pair in enumerate(zip(got, want, strict=True)):
            assert_same(*pair, f"{name}[{index}]", histories)
    elif isinstance(want, np.ndarray):
        np.testing.assert_allclose(got, want, atol=1e-4, err_msg=name)
    elif isinstance(want, torch.Tensor):
        assert (type(got), got.shape, got.dtype) == (type(want), want.shape, want.dtype), name
        assert_values(got, want, name)
        if isinstance(want, MetaTensor):
            assert got.is_batch == want.is_batch, name
            assert got.affine.dtype == torch.float64, name
            _assert_close(got.meta, want.meta, f"{name}.meta")
            if histories:
                _assert_close(got.applied_operations, want.applied_operations, f"{name}.applied_operations")
    else:
        assert got == want, name


def _assert_close(got, want, name):
    if isinstance(want, dict):
        assert set(got) == set(want), name
        for key in set(want) - {"id"}:  # inverses check the ids
            _assert_close(got[key], want[key], f"{name}[{key!r}]")
    elif isinstance(want, list | tuple):
        assert len(got) == len(want), name
        for index, pair in enumerate(zip(got, want, strict=True)):
            _assert_close(*pair, f"{name}[{index}]")
    elif want is None or isinstance(want, str):
        assert got == want, name
    else:
        got, want = (torch.as_tensor(one).cpu().double() for one in (got, want))
        if name.endswith("['affine']") and got.shape != want.shape:  # see _forget_last_affine
            want = torch.eye(len(got), dtype=torch.float64)
        torch.testing.assert_close(
            plain(got), plain(want), atol=1e-3, rtol=1e-4, equal_nan=True, msg=lambda m: name + m
        )


def assert_untouched(samples, before):
    for now, then in zip(samples, before, strict=True):
        assert_same(now, then, "input")
        for key in then if isinstance(then, dict) else [...]:
            if isinstance(then[key], torch.Tensor):
                torch.testing.assert_close(plain(now[key]), plain(then[key]), atol=0, rtol=0, equal_nan=True)


def run_chain(chain, samples, options, collate_fn=None):
    """Run a chain as the loaders do."""
    run = Run(chain, options)
    return run.collate(run.draw(samples), collate_fn)


def check_parity(make, samples, seeds=(0, 1), backend=None, device="cpu", strict=True, inverse=False):
    """Compare two chains from `make()`, one run by MONAI and one by us, over two batches for each seed."""
    before = copy.deepcopy(samples)
    boundary = CopyToDeviced(KEYS, device) if isinstance(samples[0], dict) else CopyToDevice(device)
    for seed in seeds:
        stock = mt.Compose(_with_patches_apart(make())).set_random_state(seed)
        steps = make() if device == "cpu" else [boundary, *make()]
        ours = BatchCompose(steps, strict=strict, backend=backend).set_random_state(seed)
        for _ in range(2):
            got, want = ours(samples), stock_batch(stock, samples)
            assert_same(got, want, f"seed {seed}: batch", histories=device == "cpu")
        if inverse:
            mine, theirs = decollate_batch(got)[-1], decollate_batch(want)[-1]
            assert_same(ours.inverse(mine), stock.inverse(theirs), f"seed {seed}: inverse")
    assert_untouched(samples, before)
    return got
