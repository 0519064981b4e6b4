"""Holds `BatchCompose` to its promise: for the same seed, the batch that stock MONAI gives."""

import copy
import copyreg
import io
import pickle
from functools import partial

import monai.transforms as mt
import numpy as np
import torch
from monai.data import MetaTensor, decollate_batch, list_data_collate

from monai_gpu import BatchCompose, CopyToDevice, CopyToDeviced
from monai_gpu.checks import compare
from monai_gpu.checks.compare import TIE_SHARE, VALUE_TOLERANCE, finite_range  # noqa: F401
from monai_gpu.engine.engine import Chain, Engine
from monai_gpu.engine.inputs import Samples

KEYS = ("image", "label")
SIZES = {2: (23, 18), 3: (13, 18, 11)}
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


def with_patches_apart(steps):
    """MONAI's patches share their volume, so a step that writes in place hits overlaps twice: a known difference."""
    return [one for step in steps for one in ([step, _apart] if _makes_patches(step) else [step])]


def _makes_patches(step):
    return isinstance(step, mt.MultiSampleTrait) and not isinstance(step, mt.FgBgToIndices)


def _apart(patch):
    return copy.deepcopy(patch)


_storages = {}


def _take_storage(key):
    return _storages.pop(key)


def _put_storage(storage):
    twin = storage._deepcopy({})
    _storages[id(twin)] = twin
    return _take_storage, (id(twin),)


def independent(data):
    """A copy that shares nothing. A MetaTensor's deep copy shares the arrays in its metadata, and its records."""
    pickler = pickle.Pickler(file := io.BytesIO())
    # A storage would pickle itself through `torch.save`, which takes a quarter of a parity test's time.
    pickler.dispatch_table = copyreg.dispatch_table | {torch.storage.TypedStorage: _put_storage}
    pickler.dump(data)
    return pickle.loads(file.getvalue())


def stock_batch(chain, samples, collate=list_data_collate):
    results = []
    for sample in samples:
        _forget_last_affine(chain)
        results.append(chain(independent(sample)))
    return collate(results)


def plain(tensor):
    return tensor.as_subclass(torch.Tensor).cpu()


def with_ties_moved(function):
    return list(compare.with_ties_moved(function))


def wrong_voxels(got, want, limit, tied=()):
    """The voxels that are more than `limit` off, and those of them that none of the `tied` results explains."""
    voxels = compare.Voxels(got, want, limit, tied)
    return voxels.wrong, voxels.unexplained


def assert_values(got, want, name="", tied=()):
    """Equal to a share of the range, and labels exactly. `tied` holds `want` as `with_ties_moved` gives it."""
    problem = compare.Voxels(got, want, compare.tolerance(want), tied).problem
    assert problem is None, f"{name}: {problem}"


def assert_same(got, want, name="batch", histories=True, tied=(), values=assert_values):
    """Values, dtypes, shapes, metadata and history, through any nesting. `values` compares two tensors' voxels."""

    def assert_part(key):
        assert_same(got[key], want[key], f"{name}[{key!r}]", histories, [other[key] for other in tied], values)

    if isinstance(want, dict):
        assert set(got) == set(want), f"{name}: keys differ by {set(got) ^ set(want)}"
        for key in want:
            if str(key).endswith("_transforms"):  # the history of an item that is no MetaTensor
                _assert_close(got[key], want[key], f"{name}[{key!r}]")
            else:
                assert_part(key)
    elif isinstance(want, list | tuple):
        assert len(got) == len(want), name
        for index in range(len(want)):
            assert_part(index)
    elif isinstance(want, np.ndarray):
        np.testing.assert_allclose(got, want, atol=1e-4, err_msg=name)
    elif isinstance(want, torch.Tensor):
        assert type(got) is type(want), f"{name}: {type(got).__name__}, not {type(want).__name__}"
        assert (got.shape, got.dtype) == (want.shape, want.dtype), f"{name}: {_form(got)}, not {_form(want)}"
        values(got, want, name, tied)
        if isinstance(want, MetaTensor):
            assert got.is_batch == want.is_batch, f"{name}.is_batch"
            assert got.affine.dtype == torch.float64, f"{name}.affine.dtype"
            _assert_close(got.meta, want.meta, f"{name}.meta")
            if histories:
                _assert_close(got.applied_operations, want.applied_operations, f"{name}.applied_operations")
    else:
        assert got == want or (got != got and want != want), name


def assert_same_but_for_ties(got, stock, name="batch", values=assert_values):
    """Compare with what `stock()` returns, which must be the same at each call."""
    want = stock()
    try:
        assert_same(got, want, name, values=values)
    except AssertionError:
        assert_same(got, want, name, tied=with_ties_moved(stock), values=values)


def _form(tensor):
    return f"{tuple(tensor.shape)} {tensor.dtype}"


def _assert_close(got, want, name):
    if isinstance(want, dict):
        assert set(got) == set(want), f"{name}: keys differ by {set(got) ^ set(want)}"
        for key in want.keys() - {"id"}:  # inverses check the ids
            _assert_close(got[key], want[key], f"{name}[{str(key)!r}]")
    elif isinstance(want, list | tuple):
        assert len(got) == len(want), f"{name}: {len(got)} items, not {len(want)}"
        for index, pair in enumerate(zip(got, want, strict=True)):
            _assert_close(*pair, f"{name}[{index}]")
    elif want is None or isinstance(want, str):
        assert got == want, f"{name}: {got!r}, not {want!r}"
    elif not (type(want) in (bool, int, float) and type(got) is type(want) and got == want):
        got, want = (plain(torch.as_tensor(one)).detach().double() for one in (got, want))
        if name.endswith("['extra_info']['affine']") and got.shape != want.shape:  # see _forget_last_affine
            want = torch.eye(len(got), dtype=torch.float64)
        assert got.shape == want.shape, f"{name}: {_form(got)}, not {_form(want)}"
        assert torch.allclose(got, want, atol=1e-3, rtol=1e-4, equal_nan=True), f"{name}: {got}, not {want}"


def assert_untouched(samples, before):
    for now, then in zip(samples, before, strict=True):
        assert_same(now, then, "input")
        for key in then if isinstance(then, dict) else [...]:
            if not isinstance(then, str) and isinstance(then[key], torch.Tensor):
                torch.testing.assert_close(plain(now[key]), plain(then[key]), atol=0, rtol=0, equal_nan=True)


def run_chain(chain, samples, options, collate_fn=None):
    """Run a chain as the loaders do."""
    engine = Engine(options)
    engine.trace(Chain(chain), Samples.of(samples, bool(chain.map_items)))
    return engine.collate(collate_fn)


def check_parity(make, samples, seeds=(0, 1), backend=None, device="cpu", strict=True, inverse=False):
    """Compare two chains from `make()`, one run by MONAI and one by us, over two batches for each seed."""
    before = independent(samples)
    boundary = CopyToDeviced(KEYS, device) if isinstance(samples[0], dict) else CopyToDevice(device)

    def results(chain, run):
        batches = {"first": run(samples), "second": run(samples)}
        if inverse:
            batches["inverse"] = chain.inverse(independent(decollate_batch(batches["second"])[-1]))
        return batches

    def stock(seed):
        chain = mt.Compose(with_patches_apart(make())).set_random_state(seed)
        return results(chain, partial(stock_batch, chain))

    for seed in seeds:
        steps = make() if device == "cpu" else [boundary, *make()]
        ours = BatchCompose(steps, strict=strict, backend=backend).set_random_state(seed)
        got = results(ours, ours)
        assert_same_but_for_ties(got, partial(stock, seed), f"seed {seed}: batch")
    assert_untouched(samples, before)
    return got["second"]
