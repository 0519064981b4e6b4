"""The harness must reject what the promise rules out."""

import copy

import monai.transforms as mt
import pytest
import torch

from monai_gpu import BatchCompose
from tests.data.simulated_cuda import simulated_gpu
from tests.parity import harness
from tests.parity.harness import KEYS, assert_same, assert_values, check_parity, plain, scan, with_ties_moved

SIZE = (90, 80)  # of which 0.1% are several voxels


@pytest.fixture
def spoil(monkeypatch):
    """Have the harness see each of our batches after `change` has written to it."""

    def install(change):
        class Spoilt(BatchCompose):
            def __call__(self, data):
                batch = super().__call__(data)
                change(batch)
                return batch

        monkeypatch.setattr(harness, "BatchCompose", Spoilt)

    return install


def rotation(mode):
    return [mt.RandRotated(KEYS, (0.3, 0.3), prob=1.0, mode=mode)]


@pytest.mark.parametrize("key", KEYS)
@pytest.mark.parametrize("mode", ["bilinear", "nearest"])
def test_one_wild_voxel_is_rejected(mode, key, spoil):
    check_parity(lambda: rotation(mode), [scan(SIZE)], seeds=(0,))
    spoil(lambda batch: batch[key][0, 0, 40, 40].add_(1))
    with pytest.raises(AssertionError, match=rf"'{key}'\]: 1 of \d+ voxels differ, at no tie"):
        check_parity(lambda: rotation(mode), [scan(SIZE)], seeds=(0,))


@pytest.mark.parametrize("wild", [50.0, torch.nan, torch.inf])
def test_one_wild_voxel_is_rejected_beside_an_infinity(wild):
    want = plain(scan(SIZE)["image"])
    want[0, 5, 5] = torch.inf
    got = want.clone()
    assert_values(got, want)
    got[1, 40, 40] += wild
    with pytest.raises(AssertionError, match="at no tie"):
        assert_values(got, want)


def test_a_voxel_may_take_its_neighbour_only_at_a_tie(spoil):
    sample = scan(SIZE, channels=1)
    want, *tied = (
        plain(one["image"])
        for one in [rotation("nearest")[0](sample), *with_ties_moved(lambda: rotation("nearest")[0](sample))]
    )
    ties = (tied[0] != want).nonzero().tolist()
    assert 0 < len(ties) < 0.005 * want.numel()
    tie, elsewhere, beside = tuple(ties[0]), (0, 40, 40), (0, 40, 41)

    def check(place, value):
        spoil(lambda batch: batch["image"][(0, *place)].fill_(value))
        check_parity(lambda: rotation("nearest"), [sample], seeds=(0,))

    check(tie, tied[0][tie])
    for place, value in [(tie, (tied[0][tie] + want[tie]) / 2), (elsewhere, want[beside])]:
        with pytest.raises(AssertionError, match="at no tie"):
            check(place, value)


def test_too_many_ties_are_rejected():
    want = torch.zeros(2000)
    got = want.clone()
    got[:2] = 1
    assert_values(got, want, tied=[want + 1])
    got[2] = 1
    with pytest.raises(AssertionError, match="differ at ties"):
        assert_values(got, want, tied=[want + 1])


FAULTS = {
    "dtype": lambda image: image.double(),
    "type": plain,
    "affine": lambda image: image.affine[0, 3].add_(0.1),
    "header": lambda image: image.meta.update(filename_or_obj="other.nii"),
    "no record": lambda image: image.applied_operations.clear(),
    "record": lambda image: image.applied_operations[0].update(orig_size=(1, 2)),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_other_differences_are_rejected(fault):
    want = mt.Flip(0)(scan((5, 6))["image"])
    got = harness.independent(want)
    assert_same(got, want)
    changed = FAULTS[fault](got)
    with pytest.raises(AssertionError):
        assert_same(changed if fault in ("dtype", "type") else got, want)


def test_a_write_to_the_metadata_of_an_input_is_rejected(spoil):
    sample = scan((5, 6))
    spoil(lambda batch: sample["label"].affine.mul_(2))
    with pytest.raises(AssertionError, match=r"input\['label'\].meta\['affine'\]"):
        check_parity(lambda: [mt.SelectItemsd("image")], [sample])


def test_history_is_compared_on_an_accelerator(spoil):
    def check():
        steps = [mt.Flipd(KEYS, 0), mt.NormalizeIntensityd("label", 2.0, 4.0, nonzero=True)]
        with simulated_gpu():
            batch = check_parity(lambda: copy.deepcopy(steps), [scan((9, 8))], (0,), "torch", "cuda")
            assert batch["label"].is_cuda

    check()
    spoil(lambda batch: batch["image"].applied_operations[0][0].update(orig_size=(1, 2)))
    with pytest.raises(AssertionError, match="orig_size"):
        check()
