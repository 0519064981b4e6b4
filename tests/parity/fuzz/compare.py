"""Runs a case through `BatchCompose` and stock MONAI, and raises where they differ."""

import contextlib
import copy
import itertools
import random
import warnings
from functools import partial
from unittest import mock

import monai
import monai.transforms as mt
import numpy as np
import torch
from monai.data import decollate_batch, get_track_meta, list_data_collate, set_track_meta
from monai.transforms.spatial.functional import zoom

from monai_gpu import BatchCompose, CopyToDevice, CopyToDeviced
from monai_gpu.checks.quirks import remove_quirks
from tests.parity import harness
from tests.parity.fuzz import functions
from tests.parity.fuzz.cases import candidates
from tests.parity.fuzz.samples import make_samples
from tests.parity.harness import assert_same, assert_same_but_for_ties, independent, plain

# The rows of each batch. The second shows whether the first used up as many draws as MONAI's, or left anything behind.
BATCHES = (slice(None), slice(None, -4, -1))


class Refused(Exception):
    """MONAI has no batch for this case."""


def comparison_for(seed, device=None, backend=None):
    """The comparison for the first of the seed's cases that MONAI can run."""
    for case in itertools.islice(candidates(seed), 200):
        with contextlib.suppress(Refused):
            return Comparison(case, device, backend)
    raise AssertionError(f"MONAI runs no case of seed {seed}")


class Comparison:
    """MONAI's batches for a case. With a `device`, our chain starts with a copy to it."""

    def __init__(self, case, device=None, backend=None):
        self.case, self.device, self.backend = case, device, backend
        plain_inputs = any(image.container != "MetaTensor" for sample in case.samples for image in sample.values())
        if monai.__version__.startswith("1.5") and plain_inputs and case.mentions("RandGridDistortiond"):
            raise Refused("where the step does not fire, it makes MetaTensors of other keys: a known difference")
        try:
            with (
                mock.patch.object(mt.spatial.array, "zoom", _zoom_unless_flat),
                mock.patch.object(mt.RandHistogramShift, "__call__", _shift_unless_whole),
                mock.patch.object(mt.KSpaceSpikeNoise, "__call__", _spike_unless_whole),
            ):
                self.stock, self.want = self.run_stock()
        except Exception as error:
            set_track_meta(True)  # MONAI 1.5's RandSimulateLowResolution leaves it off when it raises
            raise Refused from error

    def check(self):
        assert get_track_meta(), "no history would be compared"
        inputs = self.inputs()
        ours, got = self.run_ours(inputs)
        copies = independent(got), copy.deepcopy(got)  # before anything has read the history
        assert_same(inputs, self.inputs(), "input", values=_assert_equal)
        try:
            assert_same(got, self.want, values=_assert_close)
        except AssertionError:
            self.check_step_by_step(got)
        for name, twin in zip(("pickled", "deep copy"), copies, strict=True):
            assert_same(twin, got, name, values=_assert_equal)
        self.check_inverse(ours, got[0])

    def check_step_by_step(self, got):
        """Allow for ties, and for rounding that a later step magnifies, as a threshold or a cast does.

        Each of MONAI's steps is given our voxels from before that step, and must then give ours from after it.
        """
        ours = {"batches": got}
        for index in range(len(self.case.steps) - 1):
            seen = ours[f"after step {index}"] = []
            self.run_ours(self.inputs(), {index: partial(_note, seen)})

        def stock():
            theirs = {name: [] for name in ours if name != "batches"}
            swaps = [partial(_note_and_swap, seen, iter(ours[name])) for name, seen in theirs.items()]
            return theirs | {"batches": self.run_stock(dict(enumerate(swaps)))[1]}

        assert_same_but_for_ties(ours, stock, "", _assert_close)

    def check_inverse(self, ours, batch):
        """Send the same voxels of one sample back through each side's history, if MONAI can."""
        rows = decollate_batch(self.want[0])
        row = self.case.seed % len(rows)
        mine = decollate_batch(batch)[row]
        _write_voxels(mine, _voxels(rows[row]))

        def stock():
            sample = rows[row]  # the keys that MONAI makes of others share records, which inverses write to
            apart = {key: independent(item) for key, item in sample.items()} if isinstance(sample, dict) else None
            with _quiet():
                return self.stock.inverse(apart or independent(sample))

        try:
            stock()
        except Exception:
            return
        with _quiet():
            assert_same_but_for_ties(ours.inverse(mine), stock, "inverse", _assert_close)

    def inputs(self):
        samples = make_samples(self.case, ordinary=self.case.collated)
        return [list_data_collate(samples[rows]) if self.case.collated else samples[rows] for rows in BATCHES]

    def run_ours(self, inputs, after=None):
        steps, sharing = _build(self.case, after)
        if self.device:
            keys = sorted({key for sample in self.case.samples for key in sample})
            by_key = CopyToDeviced(keys, self.device, allow_missing_keys=True)
            steps.insert(0, CopyToDevice(self.device) if self.case.array_form else by_key)
        chain = BatchCompose(steps, backend=self.backend)
        with _quiet(), _seeded(self.case.seed, chain, sharing), _empty_tensors_filled(not self.device):
            return chain, [chain(samples) for samples in inputs]

    def run_stock(self, after=None):
        with _quiet():
            steps, sharing = _build(self.case, after)
            chain = mt.Compose(harness.with_patches_apart(steps))
            _forget_affines(chain)
            remove_quirks(chain, lambda _: None)
            tensors = bool(self.device) or self.case.collated
            with _seeded(self.case.seed, chain, sharing):
                inputs = [make_samples(self.case, True, tensors)[rows] for rows in BATCHES]
                return chain, [_collate([chain(sample) for sample in samples]) for samples in inputs]


def _zoom_unless_flat(image, factors, keep_size, mode, padding_mode, align_corners, *more, **options):
    size = list(image.shape[1:])
    if align_corners and 1 in size and size == [int(side * one) for side, one in zip(size, factors, strict=False)]:
        raise Refused("a side of one voxel gets a spacing of 0 although nothing changes: a known difference")
    return zoom(image, factors, keep_size, mode, padding_mode, align_corners, *more, **options)


def _shift_unless_whole(step, img, *more, _shift=mt.RandHistogramShift.__call__, **options):
    if not torch.as_tensor(img[:0].copy() if isinstance(img, np.ndarray) else img).is_floating_point():
        raise Refused("it casts its control points to integers: a known difference")
    return _shift(step, img, *more, **options)


def _spike_unless_whole(step, img, _spike=mt.KSpaceSpikeNoise.__call__):
    if not img.is_floating_point() and img.dtype is not torch.bool:
        raise Refused("it casts floats outside the range of the integers: a known difference")
    return _spike(step, img)


def _build(case, after):
    """The steps, each followed by its function in `after`, and those that are to draw from one generator."""
    sharing, steps = [], []
    names = vars(mt) | vars(functions) | {"with_shared_generator": lambda step: sharing.append(step) or step}
    for index, source in enumerate(case.steps):
        with _quiet():
            steps.append(eval(source, names))
        if after and index in after:
            steps.append(after[index])
    return steps, sharing


def _collate(results):
    rows = [row for result in results for row in (result if isinstance(result, list) else [result])]
    kinds = [{key: type(item) for key, item in _items(row).items()} for row in rows]
    if any(kind != kinds[0] for kind in kinds):
        raise Refused("what MONAI collates from samples with other keys or types depends on which comes first")
    return list_data_collate(results)


def _forget_affines(transform):
    """A RandAffine that does not fire would record its last matrix: a known difference."""
    for step in getattr(transform, "transforms", ()):
        _forget_affines(step)
    if isinstance(transform, mt.RandAffine | mt.RandAffined):
        grid, randomize = getattr(transform, "rand_affine", transform).rand_affine_grid, transform.randomize

        def forget_and_randomize(data=None):
            grid.affine = torch.eye(4, dtype=torch.float64)
            randomize(data)

        transform.randomize = forget_and_randomize


@contextlib.contextmanager
def _seeded(seed, chain, sharing):
    chain.set_random_state(seed)
    shared = np.random.RandomState(seed)
    for step in sharing:
        step.set_random_state(state=shared)
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    random.seed(seed), np.random.seed(seed), torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        random.setstate(states[0]), np.random.set_state(states[1]), torch.set_rng_state(states[2])


@contextlib.contextmanager
def _quiet():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.filterwarnings("error", "monai_gpu")
        yield


@contextlib.contextmanager
def _empty_tensors_filled(wanted):
    """In this mode `torch.empty` gives NaNs, so that a voxel which is never written shows."""
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(wanted or before, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before)


def _items(sample):
    return sample if isinstance(sample, dict) else {"image": sample}


def _voxels(sample):
    images = {key: item for key, item in _items(sample).items() if getattr(item, "ndim", 0)}
    return {key: plain(torch.as_tensor(copy.deepcopy(item))) for key, item in images.items()}


def _write_voxels(sample, voxels):
    for key, item in _items(sample).items():
        if isinstance(item, torch.Tensor) and key in voxels and item.shape == voxels[key].shape:
            item.as_subclass(torch.Tensor).copy_(voxels[key])


def _note(seen, sample):
    seen.append(_voxels(sample))
    return sample


def _note_and_swap(seen, ours, sample):
    sample = copy.deepcopy(_note(seen, sample))
    _write_voxels(sample, next(ours, {}))
    return sample


def _assert_equal(got, want, name, tied):
    assert not harness.wrong_voxels(got, want, 0)[0].any(), f"{name}: voxels differ"


def _assert_close(got, want, name, tied):
    """As `harness.assert_values`, for images that may be tiny, all but constant, or of halves."""
    limit, values = 0, plain(want).double()
    if want.is_floating_point() and values.numel():
        rounding = max(2e-5, 2 * torch.finfo(want.dtype).eps) * float(values.nan_to_num(0, 0, 0).abs().max())
        limit = max(harness.VALUE_TOLERANCE * harness.finite_range(values), rounding, 1e-5)
    wrong, unexplained = harness.wrong_voxels(got, want, limit, [one for one in tied if one.shape == want.shape])
    gaps = (plain(got).double() - values).abs()[unexplained]
    assert not len(gaps), f"{name}: {len(gaps)} of {wrong.numel()} voxels differ at no tie, by up to {gaps.max():.3g}"
    if wrong.any():
        points = wrong.any(1 if name.startswith("['batches']") else 0)  # a tie moves all channels
        assert points.sum() <= max(2, harness.TIE_SHARE * points.numel()), f"{name}: too many voxels differ at ties"
